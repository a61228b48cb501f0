"""A run's folder: what claims it, and what is written to it."""

import dataclasses
import hashlib
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import flags
from tfpar.recipes import command, figures, locations, networks, pretrained
from tfpar.recipes.datasets import Data
from tfpar.recipes.settings import Settings, read_json

import tfpar

FORMAT = 1  # of run.json
after_each_epoch: list[Callable[[int, dict[str, float]], None]] = []  # a sweep's pruner listens here


class Run:
    """The output folder of one recipe with one set of settings and one data set. Only the chief reads or writes it."""

    def __init__(self, recipe: str, settings: Settings, data: Data) -> None:
        self._settings, self._data, self._job = settings, data, tfpar.init()
        identity = {
            "format": FORMAT,
            "recipe": recipe,
            **dataclasses.asdict(settings),
            "class_names": data.class_names,
            "steps_per_epoch": len(data.train),
        }
        if settings.batch_norm == "global":  # a run from before this flag keeps its folder, and resumes
            del identity["batch_norm"]
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:6]
        name = re.sub(r"[^\w.-]", "_", f"{Path(settings.dataset).name}-{settings.model}-{digest}")
        self.folder = locations.as_path(flags.FLAGS.output_dir or Path("runs", name))
        self.checkpoints = {
            "checkpoint_dir": self.folder / "checkpoints",
            "checkpoint_every": flags.FLAGS.checkpoint_every,
        }
        problem, finished = self._job.broadcast(self._claim(identity) if self._job.is_chief else None) or (
            None,
            None,
        )
        if problem:
            raise ValueError(f"{self.folder} {problem}, and is left as it is. Pass another --output_dir.")
        if finished:
            self._conclude(finished)
            raise SystemExit(0)
        command.say(
            f"Training {settings.model} on {settings.dataset}: {len(data.class_names)} classes, "
            f"{self._job.num_replicas} replica(s), {settings.precision}"
        )

    def log_epoch(self, epoch: int, logs: dict[str, float]) -> None:
        if self._job.is_chief:
            self._write_events(epoch, logs)
        for listener in after_each_epoch:
            listener(epoch, logs)

    def _write_events(self, epoch: int, logs: dict[str, float]) -> None:
        """For TensorBoard, which need not be installed to write them."""
        values = [tf.compat.v1.Summary.Value(tag=name, simple_value=value) for name, value in logs.items()]
        with tempfile.TemporaryDirectory() as scratch:  # TensorFlow cannot write to every store
            writer = tf.summary.create_file_writer(scratch)
            with writer.as_default():
                tf.summary.experimental.write_raw_pb(tf.compat.v1.Summary(value=values).SerializeToString(), epoch + 1)
            writer.close()
            for file in Path(scratch).iterdir():
                locations.write(self.folder / "tensorboard" / file.name, file.read_bytes())

    def finish(self, trained: keras.Model, history: dict[str, list[float]], seconds: float) -> None:
        """Scores the test set, once, with a float32 copy of the model, and saves that copy."""
        names = self._data.class_names
        model = networks.build(self._settings, self._data.channels, len(names))
        model.set_weights(trained.get_weights())
        model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
        counts = keras.metrics.MeanIoU(len(names), sparse_y_pred=False)  # its state is the confusion matrix
        tfpar.Loop(lambda batch: counts.update_state(batch[1], model(batch[0])), [model, counts]).run(self._data.test)
        confusion = counts.total_cm.numpy().astype(int)
        tfpar.save(model, self.folder / "model.keras")
        if not self._job.is_chief:
            return
        locations.write(self.folder / "curves.png", figures.curves(history))
        locations.write(self.folder / "confusion_matrix.png", figures.confusion_matrix(confusion, names))
        images = self._settings.epochs * len(self._data.train) * self._settings.batch_size
        metrics = {
            "test_accuracy": float(np.trace(confusion) / confusion.sum()),
            "test_images": int(confusion.sum()),
            "validation_accuracy": history["val_accuracy"][-1],
            "train_seconds": seconds,
            "images_per_second": None if self._resumed else images / seconds,
            "history": history,
        }
        _write_json(self.folder / "metrics.json", metrics)  # last: it marks the run as finished
        self._conclude(metrics)

    def _conclude(self, metrics: dict[str, Any]) -> None:
        command.say(
            f"Test accuracy {metrics['test_accuracy']:.2%} after {metrics['train_seconds']:.0f} s of training. "
            f"The results are in {self.folder}"
        )

    def _claim(self, identity: dict[str, Any]) -> tuple[str | None, Any]:
        """Why the folder cannot be used, if so, and the metrics of a finished run."""
        earlier = read_json(self.folder / "run.json")
        self._resumed, now = earlier is not None, contents(self._data, self._settings.pretrained)
        found = [self.folder / name for name in ("run.json", "model.keras", "metrics.json")]
        if earlier is None and any(map(locations.has_contents, found)):  # a kill may have left an empty one
            return "holds other results", None
        if earlier is not None:
            before, own = ({"batch_norm": "global"} | each for each in (earlier, identity))
            may_move = ("dataset", "pretrained") if "contents" in earlier else ()
            for name, value in own.items():
                if name not in may_move and before.get(name) != value:
                    return f"holds a different run ({name} was {before.get(name)!r}, and is now {value!r})", None
            if problem := other_contents(earlier, now):
                return problem, None
            if "contents" not in earlier:
                command.say(f"The run in {self.folder} has no record of its images, so only its settings are compared.")
        if earlier is None:
            used = "".join(f"--{name}={value}\n" for name, value in dataclasses.asdict(self._settings).items())
            locations.write(self.folder / "flags.txt", used.encode())
            _write_json(self.folder / "class_names.json", self._data.class_names)
            _write_json(self.folder / "run.json", identity | {"contents": now})
        return None, read_json(self.folder / "metrics.json")


def contents(data: Data, weights: str) -> dict[str, str | None]:
    return {**data.digests(), "pretrained weights": pretrained.digest(weights) if weights else None}


def other_contents(earlier: dict[str, Any], now: dict[str, str | None]) -> str | None:
    """What to say of a run.json that was written for other images, labels or weights."""
    changed = [name for name, before in earlier.get("contents", {}).items() if before != now[name]]
    return f"holds a run with other {' and other '.join(changed)}" if changed else None


def _write_json(path: Path, value: Any) -> None:
    locations.write(path, f"{json.dumps(value, indent=2)}\n".encode())
