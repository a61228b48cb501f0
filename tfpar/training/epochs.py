"""The epochs of one call of `fit`, and going on with them from a checkpoint."""

import dataclasses
import warnings
import weakref
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import keras

from tfpar import _private
from tfpar.checkpoints import descriptions, experiments
from tfpar.checkpoints.saving import Checkpoints, Watching
from tfpar.data.batch_shards import checksum
from tfpar.data.digests.fingerprints import Fingerprint
from tfpar.data.source import NO_BATCHES
from tfpar.data.stream import Position, Stream
from tfpar.runtime.driver import Driver, Observers
from tfpar.runtime.results import Totals
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.inventory import Inventory
from tfpar.training import callback_state, model_steps
from tfpar.training.callbacks import BatchHooks, Callbacks, Logs
from tfpar.training.inference import Evaluation, final_logs
from tfpar.training.model_steps import ClassWeight
from tfpar.training.profiling import Profiler

_HookCall = tuple[str, *tuple[object, ...]]  # a hook's name and its arguments
_IN_A_BATCH = "a batch's hook"
_VALIDATION = "other validation data"
# The folders of the calls that each model has finished in this process.
_finished: weakref.WeakKeyDictionary[keras.Model, set[Path]] = weakref.WeakKeyDictionary()


class Resumption:
    """Decides whether the checkpoint in a folder belongs to this call of `fit`, and where that goes on.

    It is made before any callback has run, when a restarted program is where the first one was.
    """

    def __init__(
        self,
        model: keras.Model,
        checkpoints: Checkpoints,
        stream: Stream,
        validation: Evaluation | None,
        hooks: Callbacks,
        class_weight: ClassWeight,
        arguments: Mapping[str, object],
    ) -> None:
        """`arguments` are those of `fit` that decide its result, and that neither the data nor the step shows."""
        self.checkpoints = checkpoints
        self._model, self._stream, self._validation, self._hooks = model, stream, validation, hooks
        self.settings = checkpoints.job.broadcast(callback_state.settings(hooks.members))
        own = experiments.of_data(stream.source) | _fingerprint(model, class_weight, validation)
        self._fingerprint = checkpoints.identify(own)
        cut = {"batch_size": stream.source.batch_size, "steps_per_epoch": stream.epoch_length}
        checkpoints.experiment = experiments.Experiment(checkpoints.runner, model.train_step, {**arguments, **cut})
        checkpoints.late_hints = lambda: self._first_validated() if validation and validation.stream.has_yielded else {}
        self._is_earlier_call = False

    def load(self, first: int, epochs: int) -> dict[str, Any] | None:
        """The newest checkpoint, with the data moved on to it. One of another run is refused here."""
        checkpoints = self.checkpoints
        saved, checkpoints.experiment.first_epoch = checkpoints.load(), first
        if not saved:
            return None
        progress = saved["progress"]
        if progress["callback settings"] is None:  # not known
            progress["callback settings"] = self.settings
        progress["stopped"] &= first <= progress["epoch"]  # a later `initial_epoch` asks for more
        may_change = callback_state.may_precede_the_trace(self._hooks.members) or bool(progress["compiled in"])
        checkpoints.experiment.callbacks_may_change_step = may_change
        is_between = progress["phase"] == "ended"
        has_epochs = progress["epoch"] + is_between < epochs
        if has_epochs:
            self._judge_callbacks(progress, epochs)
        if not has_epochs or (is_between and progress["stopped"]):
            self._judge_finished(saved, epochs)
        position = checkpoints.position(saved, between_passes=is_between)
        self._stream.resume(position, first, len(progress["epochs"]) + (progress["phase"] == "validating"))
        if self._validation and progress["validation"]:
            self._validation.stream.resume(Position(**progress["validation"]), 0, 0)
        return saved

    def note_finished(self) -> None:
        if not self._is_earlier_call:
            _finished.setdefault(self._model, set()).add(self.checkpoints.path.resolve())

    def _judge_finished(self, saved: dict[str, Any], epochs: int) -> None:
        checkpoints, when = self.checkpoints, "that has no epoch left to train"
        path, done, experiment = checkpoints.path, saved["progress"]["epoch"] + 1, saved["experiment"]
        if checkpoints.job.broadcast(path.resolve() in _finished.get(self._model, ())):
            raise ValueError(
                f"fit has just trained this model to epoch {done} with the checkpoint_dir {path}, so this call would "
                f"train nothing. Pass initial_epoch={done} and more epochs, or give each call a folder of its own."
            )
        checkpoints.refuse_another_run(saved, when)
        # A program may go on in one folder with `initial_epoch`. Its restart has to get past the earlier calls.
        self._is_earlier_call = done > epochs and epochs <= experiment["first epoch"]
        if self._is_earlier_call:
            _warn(f"The run in {path} has gone on to epoch {done}, so this call gives those weights and that History.")
            return
        proved = [f"{done} epochs trained (now epochs={epochs})"] * (done > epochs)
        suspected = self._fingerprint.differences(saved["run"], hints=True)
        if _VALIDATION in suspected:
            proved.append(_VALIDATION)
        first = checkpoints.job.broadcast(self._first_validated())
        suspected += Fingerprint(hints=first).differences(saved["run"], hints=True)
        acting, own = callback_state.differences(saved["progress"]["callback settings"], self.settings)
        if experiment["versions"] == descriptions.VERSIONS:  # a callback's digest changes with them
            proved += acting
        checkpoints.answer_for(saved, when, proved, suspected + acting + own)

    def _first_validated(self) -> dict[str, int]:
        """Of Python's batches, which Keras first asks for after an epoch. They may be random, and so prove nothing."""
        source = self._validation and self._validation.stream.source
        return {f"{_VALIDATION}/first batch": checksum(source.sample())} if source and source.runs_python else {}

    def _judge_callbacks(self, progress: dict[str, Any], epochs: int) -> None:
        """Takes out of `progress` what this call's callbacks would not have done."""
        before = progress["callback settings"]
        for key in callback_state.changed(before, self.settings, progress["callbacks"]):
            watches_another = before[key].get("monitored") != self.settings[key].get("monitored")
            if watches_another:
                del progress["callbacks"][key]
            outcome = "starts afresh" if watches_another else "goes on with the new ones"
            _warn(f"{key.split()[0]} had other settings before the checkpoint, and {outcome}.")
        if progress["stopped"] and (done := progress["epoch"] + 1) < epochs:
            progress["stopped"] = before == self.settings
            outcome = "no more is trained" if progress["stopped"] else "the callbacks have changed, so it goes on"
            _warn(f"A callback stopped the run in {self.checkpoints.path} after epoch {done}, and {outcome}.")


@dataclasses.dataclass
class Epochs:
    model: keras.Model
    driver: Driver
    stream: Stream
    hooks: Callbacks
    validation: Evaluation | None
    validation_freq: int | Container[int]
    resumption: Resumption | None
    profiler: Profiler | None

    def __post_init__(self) -> None:
        self._epoch, self._phase = 0, "training"  # then "validating", then "ended"
        self.runner = self.driver.runner
        self._logs: Logs = {}
        self._finished: list[Logs] = []
        self.checkpoints = self.resumption.checkpoints if self.resumption else None
        if self.checkpoints:
            self.checkpoints.progress = self._progress
        self._function = self.model.train_function
        self._compiled_in: list[_HookCall] = []  # those that compiled the model again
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

    def _call_back(self, hook: str, *arguments: object) -> None:
        self._note_compile(_IN_A_BATCH)
        with (
            self.runner.stopwatch.section("callbacks"),
            self.hooks.deciding(self.runner, "train"),
            sharding.accessing(sharding.GATHERING),  # a LearningRateScheduler's function may look at the model
        ):
            getattr(self.hooks.list, hook)(*arguments)
        self._note_compile(hook, *arguments)

    def _note_compile(self, hook: str, *arguments: object) -> None:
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
        rates = {name: values[-1] for name, values in model.history.history.items() if name.startswith("learning_rate")}
        self._finished.append(logs | rates)
        return True

    def _train(self, planned: int, resumed: Totals | None) -> bool:
        runner, stream = self.runner, self.stream
        self._phase = "training"
        observer = Observers(self.profiler, BatchHooks(self.hooks, runner, self.model, "train"), self.checkpoints)
        done = resumed.steps if resumed else 0
        totals = self.driver.run(stream, observer, planned, resumed)
        if not totals.steps and stream.has_yielded:  # data of unknown length ended just with the last epoch
            totals = self.driver.run(stream, observer, planned)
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

    def _progress(self, totals: Totals | None) -> dict[str, object]:
        self._note_compile(_IN_A_BATCH)
        logs = self._logs
        if totals:
            latest = self.runner.latest(totals)
            with self.runner.state.all_reduced():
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
        self._compile_again(progress["compiled in"], ("on_epoch_begin", progress["epoch"]) * is_within)
        if is_within:
            return int(progress["epoch"])
        self._restore(resuming=False)
        return epochs if progress["stopped"] else progress["epoch"] + 1

    def _compile_again(self, calls: list[_HookCall], still_to_come: tuple[object, ...]) -> None:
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


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)


def _fingerprint(model: keras.Model, class_weight: ClassWeight, validation: Evaluation | None) -> Fingerprint:
    layers, hints = Inventory([model]).layers, {}
    weights = {int(label): float(weight) for label, weight in (class_weight or {}).items() if weight != 1}
    if validation and not validation.stream.source.runs_python:
        held_out = validation.stream.source.fingerprint()
        hints = {f"{_VALIDATION}/{name}": value for name, value in held_out.facts.items()}
    facts = {
        "other class weights": descriptions.digest(weights),
        f"another loss/{descriptions.VERSIONS}": descriptions.of_losses(layers),
    }
    return Fingerprint(facts, hints)
