"""A run's folder: what claims it, and what is written to it."""

import dataclasses
import hashlib
import io
import json
import re
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import flags
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tfpar.recipes import command, locations, networks
from tfpar.recipes.datasets import Data
from tfpar.recipes.settings import FORMAT, Settings, difference, read_run, refusal

import tfpar

Listener = Callable[[int, dict[str, float]], None]  # gets each epoch's number and logs, as a sweep's pruner does
_MOST_LABELLED, _MOST_NUMBERED = 40, 20  # classes in the confusion matrix


class Run:
    """The output folder of one recipe with one set of settings and one data set. Only the chief reads or writes it."""

    def __init__(self, recipe: str, settings: Settings, data: Data, listener: Listener | None = None) -> None:
        self._settings, self._data, self._listener, self._job = settings, data, listener, tfpar.init()
        identity = {"format": FORMAT, "recipe": recipe, **dataclasses.asdict(settings)}
        identity |= {"class_names": data.class_names, "steps_per_epoch": len(data.train)}
        digest = hashlib.sha256(json.dumps(_as_stored(identity)).encode()).hexdigest()[:6]
        name = re.sub(r"[^\w.-]", "_", f"{Path(settings.dataset).name}-{settings.model}-{digest}")
        self.folder = locations.as_path(flags.FLAGS.output_dir or Path("runs", name))
        every = flags.FLAGS.checkpoint_every
        self.checkpoints = {"checkpoint_dir": self.folder / "checkpoints", "checkpoint_every": every}
        if problem := self._job.broadcast(self._claim(identity) if self._job.is_chief else None):
            raise refusal(self.folder, problem)
        if finished := read_metrics(self.folder):
            self._conclude(finished)
            raise SystemExit(0)
        counts = f"{len(data.class_names)} classes, {self._job.num_replicas} replica(s)"
        command.say(f"Training {settings.model} on {settings.dataset}: {counts}, {settings.precision}")

    def log_epoch(self, epoch: int, logs: dict[str, float]) -> None:
        if self._job.is_chief:
            self._write_events(epoch, logs)
        if self._listener:
            self._listener(epoch, logs)

    def _write_events(self, epoch: int, logs: dict[str, float]) -> None:
        """Writes the logs for TensorBoard, which need not be installed for that."""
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
        locations.write(self.folder / "curves.png", _draw_curves(history))
        locations.write(self.folder / "confusion_matrix.png", _draw_confusion(confusion, names))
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

    def _conclude(self, metrics: Mapping[str, object]) -> None:
        accuracy, seconds = metrics["test_accuracy"], metrics["train_seconds"]
        command.say(f"Test accuracy {accuracy:.2%} after {seconds:.0f} s of training. The results are in {self.folder}")

    def _claim(self, identity: dict[str, object]) -> str | None:
        """Marks an unused folder as this run's. Returns why the folder cannot be used, if so."""
        stored, now = read_run(self.folder), contents(self._data, self._settings.pretrained)
        self._resumed = stored is not None
        if stored is not None:
            problem = difference(stored, identity) or other_contents(stored, now)
            if not problem and not stored["contents"]:
                command.say(f"The run in {self.folder} has no record of its images, so only its settings are compared.")
            return problem
        if any(locations.has_contents(self.folder / name) for name in ("run.json", "model.keras", "metrics.json")):
            return "holds other results"  # empty files do not count, since a kill may have left one
        used = "".join(f"--{name}={value}\n" for name, value in dataclasses.asdict(self._settings).items())
        locations.write(self.folder / "flags.txt", used.encode())
        _write_json(self.folder / "class_names.json", self._data.class_names)
        _write_json(self.folder / "run.json", _as_stored(identity) | {"contents": now})
        return None


def read_metrics(folder: Path) -> dict[str, Any] | None:
    """The metrics of a finished run, on every worker."""
    job = tfpar.init()
    return job.broadcast(locations.read_json(folder / "metrics.json") if job.is_chief else None)


def contents(data: Data, weights: str) -> dict[str, str | None]:
    return {**data.digests(), "pretrained weights": networks.pretrained_digest(weights) if weights else None}


def other_contents(stored: Mapping[str, Any], now: dict[str, str | None]) -> str | None:
    """What to say of a run.json that was written for other images, labels or weights."""
    changed = [name for name, before in stored["contents"].items() if before != now[name]]
    return f"holds a run with other {' and other '.join(changed)}" if changed else None


def _as_stored(identity: dict[str, object]) -> dict[str, object]:
    """Format 1 leaves out batch_norm="global". The name of the default folder depends on that."""
    return {name: value for name, value in identity.items() if (name, value) != ("batch_norm", "global")}


def _write_json(path: Path, value: object) -> None:
    locations.write(path, f"{json.dumps(value, indent=2)}\n".encode())


def _draw_curves(history: dict[str, list[float]]) -> bytes:
    figure = Figure((9, 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for key, label in (name, "training"), (f"val_{name}", "validation"):
            axes.plot(range(1, len(history[key]) + 1), history[key], marker="o", markersize=3, label=label)
        axes.set(title=name.capitalize(), xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return _as_png(figure)


def _draw_confusion(counts: np.ndarray, names: list[str]) -> bytes:
    fractions = counts / np.maximum(1, counts.sum(1, keepdims=True))
    side = min(12, 4 + 0.3 * len(names))
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="fraction of the true class", shrink=0.8)
    axes.set(title="Test images", xlabel="predicted class", ylabel="true class")
    if len(names) <= _MOST_LABELLED:
        short = [name if len(name) <= 24 else name[:23] + "…" for name in names]
        axes.set_xticks(range(len(names)), short, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(len(names)), short, parse_math=False)
    for row, column in np.argwhere(counts) if len(names) <= _MOST_NUMBERED else ():
        colour = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize=8)
    return _as_png(figure)


def _as_png(figure: Figure) -> bytes:
    with warnings.catch_warnings(action="ignore"):  # about scripts that the font lacks
        figure.savefig(file := io.BytesIO(), format="png", dpi=120)
    return file.getvalue()
