"""Decides whether the checkpoint in a folder belongs to this call of `fit`, and where that goes on."""

import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from tfpar.checkpoints import descriptions, experiments
from tfpar.checkpoints.saving import Checkpoints
from tfpar.data.batch_shards import checksum
from tfpar.data.digests.fingerprints import Fingerprint
from tfpar.data.stream import Position, Stream
from tfpar.runtime.runner import Runner
from tfpar.runtime.variables.inventory import Inventory
from tfpar.training import callback_state
from tfpar.training.callbacks import Callbacks
from tfpar.training.inference import Evaluation

_VALIDATION = "other validation data"
# The folders of the calls that each model has finished in this process.
_finished: weakref.WeakKeyDictionary[keras.Model, set[Path]] = weakref.WeakKeyDictionary()


class Resumption:
    """It is made before any callback has run, when a restarted program is where the first one was."""

    def __init__(
        self,
        model: keras.Model,
        runner: Runner,
        checkpoints: Checkpoints,
        stream: Stream,
        validation: Evaluation | None,
        hooks: Callbacks,
        class_weight: Mapping[Any, float] | None,
        arguments: Mapping[str, object],
    ) -> None:
        """`arguments` are those of `fit` that decide its result, and that neither the data nor the step shows."""
        self.checkpoints = checkpoints
        self._model, self._stream, self._validation, self._hooks = model, stream, validation, hooks
        self.settings = checkpoints.job.broadcast(callback_state.settings(hooks.members))
        self._fingerprint = checkpoints.identify(
            experiments.of_data(stream.source) | _fingerprint(model, class_weight, validation)
        )
        cut = {"batch_size": stream.source.batch_size, "steps_per_epoch": stream.epoch_length}
        checkpoints.experiment = experiments.Experiment(runner, model.train_step, {**arguments, **cut})
        checkpoints.late_hints = lambda: self._first_validated() if validation and validation.stream.has_yielded else {}
        self._is_earlier_call = False

    def load(self, first: int, epochs: int) -> dict[str, Any] | None:
        """The newest checkpoint, with the data moved on to it. One of another run is refused here."""
        checkpoints = self.checkpoints
        saved, checkpoints.experiment.first_epoch = checkpoints.load(), first
        if not saved:
            return None
        progress = saved["progress"]
        progress["stopped"] &= first <= progress["epoch"]  # a later `initial_epoch` asks for more
        may_change = callback_state.may_precede_the_trace(self._hooks.members) or bool(progress.get("compiled in"))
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
        self._is_earlier_call = done > epochs and epochs <= experiment.get("first epoch", epochs)
        if self._is_earlier_call:
            _warn(f"The run in {path} has gone on to epoch {done}, so this call gives those weights and that History.")
            return
        proved = [f"{done} epochs trained (now epochs={epochs})"] * (done > epochs)
        suspected = self._fingerprint.differences(saved.get("run", {}), hints=True)
        if _VALIDATION in suspected:
            proved.append(_VALIDATION)
        first = checkpoints.job.broadcast(self._first_validated())
        suspected += Fingerprint(hints=first).differences(saved.get("run", {}), hints=True)
        acting, own = callback_state.differences(
            saved["progress"].get("callback settings", self.settings), self.settings
        )
        if experiment.get("versions") == descriptions.VERSIONS:  # a callback's digest changes with them
            proved += acting
        checkpoints.answer_for(saved, when, proved, suspected + acting + own)

    def _first_validated(self) -> dict[str, int]:
        """Of Python's batches, which Keras first asks for after an epoch. They may be random, and so prove nothing."""
        source = self._validation and self._validation.stream.source
        return {f"{_VALIDATION}/first batch": checksum(source.sample())} if source and source.runs_python else {}

    def _judge_callbacks(self, progress: dict[str, Any], epochs: int) -> None:
        """Takes out of `progress` what this call's callbacks would not have done."""
        before = progress.get("callback settings", self.settings)
        for key in callback_state.changed(before, self.settings, progress["callbacks"]):
            watches_another = before[key].get("monitored") != self.settings[key].get("monitored")
            if watches_another:
                del progress["callbacks"][key]
            outcome = "starts afresh" if watches_another else "goes on with the new ones"
            _warn(f"{key.split()[0]} had other settings before the checkpoint, and {outcome}.")
        if progress["stopped"] and progress["epoch"] + 1 < epochs:
            progress["stopped"] = before == self.settings
            outcome = "no more is trained" if progress["stopped"] else "the callbacks have changed, so it goes on"
            _warn(
                f"A callback stopped the run in {self.checkpoints.path} after epoch {progress['epoch'] + 1}, and "
                f"{outcome}."
            )


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)


def _fingerprint(
    model: keras.Model, class_weight: Mapping[Any, float] | None, validation: Evaluation | None
) -> Fingerprint:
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
