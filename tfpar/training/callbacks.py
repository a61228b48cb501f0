"""Keras callbacks on a cluster: which worker runs which, how often, and how their decisions spread."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import keras

from tfpar import _private
from tfpar.backends.communicator import Communicator
from tfpar.engine.observers import Observer
from tfpar.engine.results import Totals
from tfpar.engine.runner import Runner

_WRITERS = tuple(
    getattr(keras.callbacks, name)
    for name in (
        "BackupAndRestore",
        "CSVLogger",
        "ModelCheckpoint",
        "OrbaxCheckpoint",
        "ProgbarLogger",
        "RemoteMonitor",
        "TensorBoard",
    )
    if hasattr(keras.callbacks, name)
)
_BATCH_HOOKS = {
    "train": ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
    "predict": ("on_predict_batch_begin", "on_predict_batch_end"),
}
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class Callbacks:
    """The callbacks of one call. Those that write files or print progress run on the chief alone."""

    def __init__(
        self, job: Communicator, model: keras.Model, callbacks: Any, history: bool = False, **params: Any
    ) -> None:
        self._job, self._model = job, model
        self.members = _members(job, callbacks)
        is_list = isinstance(callbacks, keras.callbacks.CallbackList)  # Keras uses one as it is
        self.verbose = params["verbose"] != 0 and job.is_chief
        chosen = self.members
        if is_list and type(callbacks) is not keras.callbacks.CallbackList:
            chosen = [copy.copy(callbacks)]
            chosen[0].callbacks = self.members
        # Keras would run batch hooks on other threads, where they could meet the model in mid-step.
        self.list = keras.callbacks.CallbackList(
            (*chosen, _Synchronous()),
            add_history=history and not any(isinstance(each, keras.callbacks.History) for each in self.members),
            add_progbar=self.verbose and not is_list,
            model=model,
            **params | ((is_list and callbacks.params) or {}),
        )
        self.members = list({id(each): each for each in (*self.members, *self.list.callbacks)}.values())
        needs = {mode: max(_need(each, mode) for each in self.list.callbacks) for mode in _BATCH_HOOKS}
        everyones = job.exchange("the callbacks", needs)
        self._needs = {mode: max(each[mode] for each in everyones) for mode in needs}

    def every_batch(self, mode: str) -> bool:
        return self._needs[mode] == _EVERY_BATCH

    def any_batch(self, mode: str) -> bool:
        return self._needs[mode] != _NEVER

    @contextlib.contextmanager
    def deciding(self, runner: Runner, mode: str) -> Iterator[None]:
        """A stop, a new learning rate or a `compile` by any worker's callbacks in this block reaches all."""
        if self._job.num_workers == 1:
            yield
            runner.must_build |= runner.is_stale()
            return
        settings = runner.state.settings()
        before = [variable.numpy() for variable in settings]
        yield
        changes = {index: now for index, variable in enumerate(settings) if (now := variable.numpy()) != before[index]}
        decisions = self._job.exchange("the callbacks' decisions", (self.stopped(mode), runner.is_stale(), changes))
        setattr(self._model, _STOP_FLAGS[mode], any(stop for stop, *_ in decisions))
        runner.must_build |= any(is_stale for _, is_stale, _ in decisions)
        for *_, changes in decisions[::-1]:  # the chief's come last, and win
            for index, value in changes.items():
                settings[index].assign(value)

    def stopped(self, mode: str) -> bool:
        return bool(getattr(self._model, _STOP_FLAGS[mode], False))


class BatchHooks(Observer):
    """Calls the batch hooks of one mode around each graph call."""

    def __init__(self, callbacks: Callbacks, runner: Runner, model: keras.Model, mode: str) -> None:
        self._callbacks, self._runner, self._mode = callbacks, runner, mode
        self._begin, self._end = (getattr(callbacks.list, name) for name in _BATCH_HOOKS[mode][:2])
        self.stride = model.steps_per_execution if callbacks.every_batch(mode) else None
        self._stopped_early = callbacks.stopped(mode)  # at the epoch's start; Keras then makes one more step
        self.stride = 1 if self._stopped_early else self.stride

    def before(self, totals: Totals) -> None:
        self._began = totals.steps
        if self.stride is None:
            self._begin(totals.steps)
            return
        with self._callbacks.deciding(self._runner, self._mode):
            self._begin(totals.steps)
        self._runner.state.spread()

    def after(self, totals: Totals) -> bool:
        runner = self._runner
        if not self._callbacks.any_batch(self._mode):
            return self._stopped_early
        logs = runner.latest(totals)
        # A hook that sees every batch may save or evaluate the model, and so needs all of it.
        with (
            runner.state.whole() if self.stride else contextlib.nullcontext(),
            self._callbacks.deciding(runner, self._mode),
        ):
            self._end(self._began + self.stride - 1 if self.stride else totals.steps - 1, logs)
        if self.stride:
            runner.state.spread()
        return self._callbacks.stopped(self._mode)


def _members(job: Communicator, callbacks: Any) -> list[Any]:
    given = callbacks.callbacks if isinstance(callbacks, keras.callbacks.CallbackList) else callbacks
    own = (each for each in keras.tree.flatten(given or []) if not isinstance(each, _Synchronous))
    return [each for each in own if job.is_chief or not only_writes(each)]


def only_writes(callback: Any) -> bool:
    return isinstance(callback, _WRITERS)


class _Synchronous(keras.callbacks.Callback):
    """Its mere presence makes a CallbackList call every hook in the caller's thread."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        pass

    on_test_batch_end = on_predict_batch_end = on_train_batch_end


_NEVER, _NOW_AND_THEN, _EVERY_BATCH = range(3)


def _need(callback: keras.callbacks.Callback, mode: str) -> int:
    """How often a callback must see the batches of `mode`."""

    def inherits(base: type) -> bool:
        hooks = _BATCH_HOOKS[mode]
        return all(getattr(getattr(callback, name), "__func__", None) is getattr(base, name) for name in hooks)

    if isinstance(callback, _Synchronous) or inherits(keras.callbacks.Callback):
        return _NEVER
    if inherits(keras.callbacks.ProgbarLogger) or inherits(keras.callbacks.TerminateOnNaN):
        return _NOW_AND_THEN
    if inherits(keras.callbacks.ModelCheckpoint) or inherits(keras.callbacks.BackupAndRestore):
        return _NEVER if callback.save_freq == "epoch" else _EVERY_BATCH
    if inherits(keras.callbacks.TensorBoard):
        by_epoch = callback.update_freq == "epoch" and not callback.write_steps_per_second
        return _NEVER if by_epoch and not _private.profiles_batches(callback) else _EVERY_BATCH
    return _EVERY_BATCH
