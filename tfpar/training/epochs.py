"""The epochs of one call of `fit`, and going on with them from a checkpoint."""

import dataclasses
import warnings
from collections.abc import Container
from typing import Any

import keras

from tfpar import _private
from tfpar.checkpoints.saving import Watching
from tfpar.data.source import NO_BATCHES
from tfpar.data.stream import Stream
from tfpar.runtime.observers import Observers
from tfpar.runtime.results import Totals
from tfpar.runtime.runner import Runner
from tfpar.runtime.variables import sharding
from tfpar.training import callback_state, model_steps
from tfpar.training.callbacks import BatchHooks, Callbacks
from tfpar.training.inference import Evaluation, final_logs
from tfpar.training.profiling import Profiler
from tfpar.training.resuming import Resumption

Logs = dict[str, Any]
_IN_A_BATCH = "a batch's hook"


@dataclasses.dataclass
class Epochs:
    model: keras.Model
    runner: Runner
    stream: Stream
    hooks: Callbacks
    validation: Evaluation | None
    validation_freq: int | Container[int]
    resumption: Resumption | None
    profiler: Profiler | None

    def __post_init__(self) -> None:
        self._epoch, self._phase = 0, "training"  # then "validating", then "ended"
        self._logs: Logs = {}
        self._finished: list[Logs] = []
        self.checkpoints = self.resumption.checkpoints if self.resumption else None
        if self.checkpoints:
            self.checkpoints.progress = self._progress
        self._function = self.model.train_function
        self._compiled_in: list[tuple[Any, ...]] = []  # the hooks, with their arguments, that compiled the model again
        self._saved: dict[str, Any] | None = None  # until it is restored

    def run(self, first: int, epochs: int) -> None:
        model, runner, hooks = self.model, self.runner, self.hooks
        self._saved = self.resumption.load(first, epochs) if self.resumption else None
        model.stop_training = False
        with runner.stopwatch.section("start-up"):
            runner.state.sync()
            self._call_back("on_train_begin")
            first = runner.job.broadcast(_private.restored_epoch(model)) or first
            first = self._go_on(self._saved, epochs) if self._saved else first
        for self._epoch in range(first, epochs):
            goes_on = self._run_epoch(epochs - self._epoch - 1) and not model.stop_training
            if self.checkpoints:  # the last one precedes the finishing touches, so that more epochs can follow
                with runner.stopwatch.section("callbacks"):
                    self.checkpoints.offer(None, wanted=not goes_on or self._epoch == epochs - 1)
            if not goes_on:
                break
        with runner.stopwatch.section("start-up"):
            sharding.settle(runner.job)
        if isinstance(model.optimizer, keras.Optimizer) and model.optimizer.built and epochs > 0:
            with sharding.accessing(sharding.GATHERING):
                model.optimizer.finalize_variable_values(model.trainable_weights)
        with runner.stopwatch.section("callbacks"):
            hooks.list.on_train_end(self._finished[-1] if self._finished else None)
        runner.state.sync()
        if self.resumption:
            self.resumption.note_finished()

    def _call_back(self, hook: str, *arguments: Any) -> None:
        self._note_compile(_IN_A_BATCH)
        with (
            self.runner.stopwatch.section("callbacks"),
            self.hooks.deciding(self.runner, "train"),
            sharding.accessing(sharding.GATHERING),  # a LearningRateScheduler's function may look at the model
        ):
            getattr(self.hooks.list, hook)(*arguments)
        self._note_compile(hook, *arguments)

    def _note_compile(self, hook: str, *arguments: Any) -> None:
        function = model_steps.keras_function(self.model, "train")
        if function is not self._function and hook != "on_train_begin":
            self._compiled_in.append((hook, *arguments))
        self._function = function

    def _run_epoch(self, planned: int) -> bool:
        """False if the data has run out for good."""
        model, runner, hooks = self.model, self.runner, self.hooks
        model.reset_metrics()
        self._call_back("on_epoch_begin", self._epoch)
        is_resumed = self._saved is not None
        totals = self._restore(resuming=True) if is_resumed else None  # only now, or a schedule would act twice
        if (totals or not is_resumed) and not self._train(planned, totals):
            return False
        self._phase = "validating"
        logs, frequency, number = dict(self._logs), self.validation_freq, self._epoch + 1
        if self.validation and (number in frequency if isinstance(frequency, Container) else number % frequency == 0):
            with runner.stopwatch.section("validation"):
                results = self.validation.run(hooks, planned, self.checkpoints and Watching(self.checkpoints))
            logs |= {f"val_{name}": value for name, value in results.items()}
        self._call_back("on_epoch_end", self._epoch, logs)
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
        self._note_compile(_IN_A_BATCH)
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
            "callbacks": callback_state.collect(self.hooks.members),
            "callback settings": self.resumption and self.resumption.settings,
            "compiled in": list(self._compiled_in),
            "validation": self.validation and dataclasses.asdict(self.validation.stream.position) | {"offset": 0},
        }

    def _go_on(self, saved: dict[str, Any], epochs: int) -> int:
        """The epoch to run next. A checkpoint from within that epoch is restored once it has begun."""
        progress = saved["progress"]
        self._finished = list(progress["finished"])
        callback_state.restore_history(self.hooks.members, progress["epochs"], progress["history"], self._finished)
        if self.hooks.verbose:
            print(f"Resuming from step {saved['steps']}, in epoch {progress['epoch'] + 1}.", flush=True)
        is_within = progress["phase"] != "ended" and progress["epoch"] < epochs
        self._compile_again(progress.get("compiled in", []), ("on_epoch_begin", progress["epoch"]) * is_within)
        if is_within:
            return int(progress["epoch"])
        self._restore(resuming=False)
        return epochs if progress["stopped"] else progress["epoch"] + 1

    def _compile_again(self, calls: list[tuple[Any, ...]], still_to_come: tuple[Any, ...]) -> None:
        """Repeats the hooks in which the program's own callbacks compiled the model before the restart."""
        assert self.checkpoints
        repeated = [each for each in calls if each != still_to_come]
        for hook, *arguments in (each for each in repeated if each[0] != _IN_A_BATCH):
            for callback in filter(callback_state.is_programs_own, self.hooks.members):
                getattr(callback, hook)(*arguments)
            self._note_compile(hook, *arguments)
        self.checkpoints.misses_a_compile = self.runner.job.broadcast(len(self._compiled_in) < len(repeated))
        self._compiled_in = repeated  # for the next restart too

    def _restore(self, resuming: bool) -> Totals | None:
        saved, self._saved = self._saved, None
        assert saved and self.checkpoints
        with self.runner.stopwatch.section("start-up"):
            totals = self.checkpoints.restore(saved, resuming)
        callback_state.restore(self.hooks.members, saved["progress"]["callbacks"])
        self._logs, self._function = saved["progress"]["logs"], self.model.train_function
        return totals
