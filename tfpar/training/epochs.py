"""The epochs of one call of `fit`, and going on with them from a checkpoint."""

import contextlib
import dataclasses
import warnings
from collections.abc import Container, Iterator
from typing import Any

import keras

from tfpar import _private
from tfpar.checkpoints import snapshots
from tfpar.checkpoints.saving import Checkpoints, Watching
from tfpar.data.source import NO_BATCHES
from tfpar.data.stream import Position, Stream
from tfpar.engine.observers import Observers
from tfpar.engine.results import Totals
from tfpar.engine.runner import Runner
from tfpar.training import callback_state
from tfpar.training.callbacks import BatchHooks, Callbacks
from tfpar.training.inference import Evaluation, final_logs
from tfpar.training.profiling import Profiler

Logs = dict[str, Any]


@dataclasses.dataclass
class Epochs:
    model: keras.Model
    runner: Runner
    stream: Stream
    hooks: Callbacks
    validation: Evaluation | None
    validation_freq: int | Container[int]
    checkpoints: Checkpoints | None
    profiler: Profiler | None

    def __post_init__(self) -> None:
        self._epoch, self._phase = 0, "training"  # then "validating", then "ended"
        self._logs: Logs = {}
        self._finished: list[Logs] = []

    def run(self, first: int, epochs: int) -> None:
        model, runner, hooks = self.model, self.runner, self.hooks
        saved = self._load(first)
        model.stop_training = False
        with runner.stopwatch.section("start-up"):
            runner.state.agree()
            with self._calling_back():
                hooks.list.on_train_begin()
        first = runner.job.broadcast(_private.restored_epoch(model)) or first
        if saved:
            first, saved = self._go_on(saved, epochs)
        for self._epoch in range(first, epochs):
            goes_on = self._run_epoch(epochs - self._epoch - 1, saved) and not model.stop_training
            if self.checkpoints:  # the last one precedes the finishing touches, so that more epochs can follow
                with runner.stopwatch.section("callbacks"):
                    self.checkpoints.offer(None, wanted=not goes_on or self._epoch == epochs - 1)
            if not goes_on:
                break
            saved = None
        if isinstance(model.optimizer, keras.Optimizer) and model.optimizer.built and epochs > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        with runner.stopwatch.section("callbacks"):
            hooks.list.on_train_end(self._finished[-1] if self._finished else None)
        runner.state.agree()

    @contextlib.contextmanager
    def _calling_back(self) -> Iterator[None]:
        with self.runner.stopwatch.section("callbacks"), self.hooks.deciding(self.runner, "train"):
            yield

    def _run_epoch(self, planned: int, saved: dict[str, Any] | None) -> bool:
        """False if the data has run out for good. `saved` is a checkpoint from within this epoch."""
        model, runner, hooks = self.model, self.runner, self.hooks
        model.reset_metrics()
        with self._calling_back():
            hooks.list.on_epoch_begin(self._epoch)
        totals = self._restore(saved) if saved else None  # only now, or a schedule would act twice
        if (totals or not saved) and not self._train(planned, totals):
            return False
        self._phase = "validating"
        logs, frequency, number = dict(self._logs), self.validation_freq, self._epoch + 1
        if self.validation and (number in frequency if isinstance(frequency, Container) else number % frequency == 0):
            with runner.stopwatch.section("validation"):
                results = self.validation.run(hooks, planned, self.checkpoints and Watching(self.checkpoints))
            logs |= {f"val_{name}": value for name, value in results.items()}
        with self._calling_back():
            hooks.list.on_epoch_end(self._epoch, logs)
        self._phase = "ended"
        self._finished.append(
            logs
            | {name: values[-1] for name, values in model.history.history.items() if name.startswith("learning_rate")}
        )
        return True

    def _train(self, planned: int, resumed: Totals | None) -> bool:
        runner, stream = self.runner, self.stream
        self._phase = "training"
        observer = Observers(self.profiler, BatchHooks(self.hooks, runner, self.model, "train"), self.checkpoints)
        done = resumed.steps if resumed else 0
        totals = runner.run(stream, observer, planned, resumed)
        if not totals.steps and stream.has_yielded:  # data of unknown length ended just with the last epoch
            totals = runner.run(stream, observer, planned)
        if not totals.steps:
            if not stream.has_yielded:
                raise ValueError(NO_BATCHES)
            warnings.warn(f"The data is used up, so training ends after {self._epoch} epoch(s).", stacklevel=2)
            self._epoch, self._phase = self._epoch - 1, "ended"
            return False
        stream.reopen_like_keras()
        if totals.steps > done:  # else the checkpoint was made after the epoch's last step, and has its logs
            self._logs = final_logs(self.model, runner, totals.logs)
        return True

    def _progress(self, totals: Totals | None) -> dict[str, Any]:
        logs = self._logs
        if totals:
            latest = self.runner.latest(totals)
            with self.runner.state.whole():
                logs = final_logs(self.model, self.runner, latest)
        return {
            "epoch": self._epoch,
            "phase": self._phase,
            "logs": logs,
            "stopped": bool(self.model.stop_training),
            "epochs": list(self.model.history.epoch),
            "history": {name: list(values) for name, values in self.model.history.history.items()},
            "finished": list(self._finished),
            "callbacks": callback_state.collect(self.hooks.list.callbacks),
            "validation": self.validation and dataclasses.asdict(self.validation.stream.position) | {"offset": 0},
        }

    def _load(self, first: int) -> dict[str, Any] | None:
        """The newest checkpoint, with the data moved on to it. One that does not fit is refused here."""
        if not self.checkpoints:
            return None
        self.checkpoints.progress = self._progress
        saved = self.checkpoints.load()
        if saved:
            progress = saved["progress"]
            epochs = len(progress["epochs"]) + (progress["phase"] == "validating")
            self.stream.resume(self.checkpoints.position(saved), first, epochs)
            if self.validation and progress["validation"]:
                self.validation.stream.resume(Position(**progress["validation"]), 0, 0)
        return saved

    def _go_on(self, saved: dict[str, Any], epochs: int) -> tuple[int, dict[str, Any] | None]:
        """The epoch to run next, and the checkpoint again if it was made within that epoch."""
        progress = saved["progress"]
        self._finished = list(progress["finished"])
        callback_state.restore_history(
            self.hooks.list.callbacks, progress["epochs"], progress["history"], self._finished
        )
        if self.runner.job.is_chief and self.hooks.list.params["verbose"]:
            print(f"Resuming from step {saved['steps']}, in epoch {progress['epoch'] + 1}.", flush=True)
        if progress["phase"] != "ended" and progress["epoch"] < epochs:
            return progress["epoch"], saved
        self._restore(saved, resuming=False)
        return (epochs if progress["stopped"] else progress["epoch"] + 1), None

    def _restore(self, saved: dict[str, Any], resuming: bool = True) -> Totals | None:
        callback_state.restore(self.hooks.list.callbacks, saved["progress"]["callbacks"])
        self._logs = saved["progress"]["logs"]
        return snapshots.restore(self.runner, saved["engine"], resuming)
