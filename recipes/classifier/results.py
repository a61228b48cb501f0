"""A run's folder: what claims it, and what is written to it."""

import dataclasses
import hashlib
import json
import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from absl import flags
from tfpar.recipes import command, locations
from tfpar.recipes.classifier import exporting, report
from tfpar.recipes.classifier.backbones import Backbone
from tfpar.recipes.classifier.datasets import Data
from tfpar.recipes.classifier.scores import Scores
from tfpar.recipes.classifier.selection import Selection
from tfpar.recipes.classifier.settings import FORMAT, Settings, as_stored, difference, read_run, refusal

import tfpar

BEST = "best_epoch.npz"  # while the run trains


class Run:
    """The output folder of one recipe with one set of settings and one data set. Only the chief reads or writes it.

    Attributes:
        earlier: The metrics with which the run finished before it was given more epochs, or None.
    """

    def __init__(self, recipe: str, settings: Settings, data: Data, backbone: Backbone | None) -> None:
        self._settings, self._data, self._job = settings, data, tfpar.init()
        exporting.require_tools()
        identity = {"format": FORMAT, "recipe": recipe, **dataclasses.asdict(settings)}
        identity |= {"class_names": data.class_names, "steps_per_epoch": len(data.train.batches)}
        digest = hashlib.sha256(json.dumps(as_stored(identity)).encode()).hexdigest()[:6]
        name = re.sub(r"[^\w.-]", "_", f"{Path(settings.dataset).name}-{settings.model}-{digest}")
        self.folder = locations.as_path(flags.FLAGS.output_dir or Path("runs", name))
        self.earlier = read_metrics(self.folder)
        if problem := self._job.broadcast(self._claim(identity, backbone) if self._job.is_chief else None):
            raise refusal(self.folder, problem)
        if self.earlier and self.earlier["epochs"] == settings.epochs:
            self._conclude(self.earlier, is_new=False)
            raise SystemExit(0)
        self.first_epoch = len(self.earlier["history"]["loss"]) if self.earlier else 0
        checkpoints = self.folder / (f"checkpoints-after-{self.first_epoch}" if self.earlier else "checkpoints")
        self.checkpoints = {"checkpoint_dir": checkpoints, "checkpoint_every": flags.FLAGS.checkpoint_every}
        classes = f"{len(data.class_names)} classes{', several for an image' * data.is_multi_label}"
        counts = f"{classes}, {self._job.num_replicas} replica(s)"
        command.say(f"Training {settings.model} on {settings.dataset}: {counts}, {settings.precision}")

    def log_epoch(self, epoch: int, logs: dict[str, float]) -> None:
        """Writes the logs for TensorBoard, which need not be installed for that."""
        if not self._job.is_chief:
            return
        values = [tf.compat.v1.Summary.Value(tag=name, simple_value=value) for name, value in logs.items()]
        with tempfile.TemporaryDirectory() as scratch:  # TensorFlow cannot write to every store
            writer = tf.summary.create_file_writer(scratch)
            with writer.as_default():
                tf.summary.experimental.write_raw_pb(tf.compat.v1.Summary(value=values).SerializeToString(), epoch + 1)
            writer.close()
            for file in Path(scratch).iterdir():
                locations.write(self.folder / "tensorboard" / file.name, file.read_bytes())

    def finish(
        self, model: keras.Model, test: Scores, curves: dict[str, list[float]], selection: Selection, seconds: float
    ) -> None:
        """`curves` are those of the epochs from `first_epoch`."""
        accuracy = "binary_accuracy" if test.is_multi_label else "accuracy"
        model.compile(
            "sgd", f"{'binary' if test.is_multi_label else 'sparse_categorical'}_crossentropy", None, [accuracy]
        )
        tfpar.save(model, self.folder / "model.keras")
        if not self._job.is_chief:
            return
        before, epochs = self.earlier["history"] if self.earlier else {}, len(curves["loss"])
        curves = curves | {"val_score": selection.scores[self.first_epoch : self.first_epoch + epochs].tolist()}
        history = {
            name: [*before.get(name, [None] * self.first_epoch), *(None if math.isnan(x) else x for x in values)]
            for name, values in curves.items()
        }
        best = self.first_epoch + epochs - 1 if selection.best_epoch is None else selection.best_epoch
        images = epochs * len(self._data.train.batches) * self._settings.batch_size
        metrics = {"test_accuracy": test.accuracy, "balanced_accuracy": test.balanced_accuracy}
        metrics |= {"mean_average_precision": test.mean_average_precision} if test.is_multi_label else {}
        metrics |= {
            "test_images": len(test.labels),
            "per_class": test.per_class(self._data.class_names),
            "epochs": self._settings.epochs,
            "best_epoch": best + 1,
            "validation_accuracy": history["val_accuracy"][best],
            "validation_score": history["val_score"][best] or history["val_accuracy"][best],
            "train_seconds": seconds,
            "images_per_second": None if self._resumed else images / seconds,
            "history": history,
        }
        for name, content in report.files(self._settings, self._data, metrics, test).items():
            locations.write(self.folder / name, content)
        _write_json(self.folder / "metrics.json", metrics)  # last: it marks the run as finished
        (self.folder / BEST).unlink(missing_ok=True)
        self._conclude(metrics, is_new=True)

    def _conclude(self, metrics: Mapping[str, Any], is_new: bool) -> None:
        if not self._job.is_chief:
            return
        exporting.export(self.folder, self._data.test.batches, renews=is_new)
        for line in report.summary(metrics):
            command.say(line)
        accuracy, seconds = metrics["test_accuracy"], metrics["train_seconds"]
        command.say(f"Test accuracy {accuracy:.2%} after {seconds:.0f} s of training. The results are in {self.folder}")

    def _claim(self, identity: dict[str, Any], backbone: Backbone | None) -> str | None:
        """Marks an unused folder as this run's. Returns why the folder cannot be used, if so."""
        stored, now = read_run(self.folder), contents(self._data, backbone)
        self._resumed = stored is not None
        if stored is None:
            if any(locations.has_contents(self.folder / name) for name in ("run.json", "model.keras", "metrics.json")):
                return "holds other results"  # empty files do not count, since a kill may have left one
        else:
            is_finished = self.earlier and self.earlier["epochs"] == stored.get("epochs")
            gets_more = is_finished and identity["epochs"] > self.earlier["epochs"]
            compared = identity | {"epochs": stored["epochs"]} if gets_more else identity
            problem = difference(stored, compared) or other_contents(stored, now)
            if not problem and not stored["contents"]:
                command.say(f"The run in {self.folder} has no record of its images, so only its settings are compared.")
            if problem or not gets_more:
                return problem
            (self.folder / BEST).unlink(missing_ok=True)
        used = "".join(f"--{name}={value}\n" for name, value in dataclasses.asdict(self._settings).items())
        locations.write(self.folder / "flags.txt", used.encode())
        _write_json(self.folder / "class_names.json", self._data.class_names)
        _write_json(self.folder / "run.json", as_stored(identity) | {"contents": now})
        return None


def read_metrics(folder: Path) -> dict[str, Any] | None:
    """The metrics of a finished run, on every worker. A run that kept its last epoch has no figures about that."""
    job = tfpar.init()
    stored = job.broadcast(locations.read_json(folder / "metrics.json") if job.is_chief else None)
    if not stored or "history" not in stored:
        return None
    epochs = len(stored["history"]["loss"])
    return {"epochs": epochs, "best_epoch": epochs, "validation_score": stored["validation_accuracy"]} | stored


def contents(data: Data, backbone: Backbone | None) -> dict[str, str | None]:
    return {**data.digests(), "pretrained weights": backbone and backbone.digest}


def other_contents(stored: Mapping[str, Any], now: dict[str, str | None]) -> str | None:
    """What to say of a run.json that was written for other images, labels or weights."""
    changed = [name for name, before in stored["contents"].items() if before != now[name]]
    return f"holds a run with other {' and other '.join(changed)}" if changed else None


def _write_json(path: Path, value: object) -> None:
    locations.write(path, f"{json.dumps(value, indent=2)}\n".encode())
