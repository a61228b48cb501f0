"""Keras callbacks on a cluster: which worker runs which, how often, and how their decisions spread."""

import copy
import functools
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras.callbacks import Callback, CallbackList

from tfpar import _private
from tfpar.backends.communicator import Communicator
from tfpar.runtime.driver import Observer
from tfpar.runtime.results import Totals
from tfpar.runtime.runner import Runner
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.inventory import storage
from tfpar.training import porting, trackers


def _kinds(names: str) -> tuple[type, ...]:
    """Those that this version of Keras has."""
    return tuple(getattr(keras.callbacks, name) for name in names.split() if hasattr(keras.callbacks, name))


GivenCallbacks: TypeAlias = Sequence[Callback] | Callback | CallbackList | None
Logs: TypeAlias = dict[str, object]
_WRITERS = _kinds("BackupAndRestore CSVLogger ModelCheckpoint OrbaxCheckpoint ProgbarLogger RemoteMonitor TensorBoard")
_BATCH_HOOKS = {
    "train": ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
    "predict": ("on_predict_batch_begin", "on_predict_batch_end"),
}
_OTHER_HOOKS = [f"on_{what}_{when}" for what in ("train", "epoch", "test", "predict") for when in ("begin", "end")]
# Keras's callbacks that use no weights; those that do with these settings; and those that always do.
_BLIND = _kinds("CSVLogger History LearningRateScheduler ProgbarLogger ReduceLROnPlateau RemoteMonitor TerminateOnNaN")
_MAY_COPY_WEIGHTS = {
    keras.callbacks.EarlyStopping: ["restore_best_weights"],
    keras.callbacks.TensorBoard: ["histogram_freq", "embeddings_freq"],
}
_ALWAYS_COPY_WEIGHTS = _kinds("BackupAndRestore ModelCheckpoint SwapEMAWeights")
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
_NEVER, _NOW_AND_THEN, _EVERY_BATCH = range(3)


class Callbacks:
    """The callbacks of one call. Those that write files, print progress or feed a tracker run on the chief alone."""

    def __init__(
        self, job: Communicator, model: keras.Model, callbacks: GivenCallbacks, history: bool = False, **params: object
    ) -> None:
        self._job, self._model = job, model
        self.members = _members(job, callbacks)
        porting.require_plain_callbacks(self.members)
        given = callbacks if isinstance(callbacks, CallbackList) else None  # Keras uses such a list as it is
        self.verbose = params["verbose"] != 0 and job.is_chief
        chosen = _sharing_logs(job, self.members) if history else self.members
        if given is not None and type(given) is not CallbackList:
            own = copy.copy(given)
            own.callbacks, chosen = chosen, [own]
        # Keras would run batch hooks on other threads, where they could meet the model in mid-step.
        self.list = CallbackList(
            (*chosen, _Synchronous()),
            add_history=history and not any(isinstance(each, keras.callbacks.History) for each in self.members),
            add_progbar=self.verbose and given is None,
            model=model,
            **params | ((given is not None and given.params) or {}),
        )
        everything = {id(each): each for each in (*self.members, *self.list.callbacks)}
        self.members = [each for each in everything.values() if not isinstance(each, _ChiefsLogs)]
        needs = {mode: max(_need(each, mode) for each in self.list.callbacks) for mode in _BATCH_HOOKS}
        looks = [(type(each).__name__, hook) for each in self.members for hook in _hooks_that_look(each)]
        everyones, everyones_looks = zip(*job.exchange("the callbacks", (needs, looks)), strict=True)
        self.needs = {mode: max(each[mode] for each in everyones) for mode in needs}  # how often it must be called
        self.looking = {hook: name for each in everyones_looks for name, hook in each}  # hooks that may use weights
        for hook, name in self.looking.items():
            setattr(self.list, hook, functools.partial(_gathered, job, name, hook, getattr(self.list, hook)))
        if history and any(map(sharding.stays_sharded, map(storage, model.weights))):
            _refuse_copies_of_weights(self.members)

    @contextmanager
    def deciding(self, runner: Runner, mode: str) -> Iterator[None]:
        """A stop, a new learning rate or a `compile` by any worker's callbacks in this block reaches all."""
        if self._job.num_workers == 1:
            yield
            if runner.is_stale():
                runner.request_build()
            return
        settings = runner.state.settings()
        before = [variable.numpy() for variable in settings]
        yield
        changes = {index: now for index, variable in enumerate(settings) if (now := variable.numpy()) != before[index]}
        own = self.stopped(mode), runner.is_stale(), runner.state.rewritten(), changes
        decisions = self._job.exchange("the callbacks' decisions", own)
        setattr(self._model, _STOP_FLAGS[mode], any(stop for stop, *_ in decisions))
        if any(is_stale for _, is_stale, *_ in decisions):
            runner.request_build()
        runner.state.take_rewritten([rewritten for _, _, rewritten, _ in decisions])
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
        self.stride = model.steps_per_execution if callbacks.needs[mode] == _EVERY_BATCH else None
        self._stopped_early = callbacks.stopped(mode)  # at the epoch's start; Keras then makes one more step
        self.stride = 1 if self._stopped_early else self.stride

    def before(self, totals: Totals) -> None:
        self._began = totals.steps
        if self.stride is None:
            self._begin(totals.steps)
            return
        runner, looks = self._runner, _BATCH_HOOKS[self._mode][0] in self._callbacks.looking
        with runner.state.all_reduced() if looks else nullcontext(), self._callbacks.deciding(runner, self._mode):
            self._begin(totals.steps)
        runner.state.spread()

    def after(self, totals: Totals) -> bool:
        runner = self._runner
        if self._callbacks.needs[self._mode] == _NEVER:
            return self._stopped_early
        logs = runner.latest(totals)
        # A hook that sees every batch may save or evaluate the model, and so needs all of it.
        with runner.state.all_reduced() if self.stride else nullcontext(), self._callbacks.deciding(runner, self._mode):
            self._end(self._began + self.stride - 1 if self.stride else totals.steps - 1, logs)
        if self.stride:
            runner.state.spread()
        return self._callbacks.stopped(self._mode)


def _hooks_that_look(callback: Callback) -> list[str]:
    """Those in which it may use the model's variables."""
    is_blind = type(callback) in _BLIND or (type(callback) in _MAY_COPY_WEIGHTS and not _copies_weights(callback))
    is_blind |= trackers.only_logs_numbers(callback)
    if is_blind or type(callback) is CallbackList or isinstance(callback, _Synchronous):
        return []
    found = [
        hooks[end]
        for mode, hooks in _BATCH_HOOKS.items()
        for end in (0, 1)
        if _need(callback, mode) == _EVERY_BATCH and not _inherits(callback, Callback, hooks[end::2])
    ]
    return found + [hook for hook in _OTHER_HOOKS if not _inherits(callback, Callback, [hook])]


def _copies_weights(callback: Callback) -> bool:
    settings = (name for kind, names in _MAY_COPY_WEIGHTS.items() if isinstance(callback, kind) for name in names)
    return any(getattr(callback, name) for name in settings)


def _refuse_copies_of_weights(callbacks: list[Callback]) -> None:
    for callback in callbacks:
        if _copies_weights(callback) or isinstance(callback, _ALWAYS_COPY_WEIGHTS):
            raise ValueError(
                f"{type(callback).__name__} would gather all weights, but this model is always sharded. Pass "
                "checkpoint_dir instead, or call tfpar.save(model, path) from a callback of your own."
            )


def _gathered(job: Communicator, owner: str, name: str, hook: Callable, *args: object, **kwargs: object) -> None:
    if sharding.settle(job) and "train_batch" in name and job.is_chief:
        warnings.warn(
            f"{owner} may look at the model after every batch, so its sharded weights are gathered for each "
            "step. That is exact, but slow. Let it act once an epoch, or build the model in tfpar.sharded().",
            stacklevel=1,
        )
    with sharding.accessing(sharding.GATHERING):  # for a model that is always sharded
        hook(*args, **kwargs)


def _members(job: Communicator, callbacks: GivenCallbacks) -> list[Callback]:
    given = callbacks.callbacks if isinstance(callbacks, CallbackList) else callbacks
    own = (each for each in keras.tree.flatten(given or []) if not isinstance(each, _Synchronous))
    return [each for each in own if job.is_chief or not (only_writes(each) or trackers.is_chief_only(each))]


def only_writes(callback: Callback) -> bool:
    return isinstance(callback, _WRITERS) or trackers.is_a_trackers(callback)


class _Synchronous(Callback):
    """Its mere presence makes a CallbackList call every hook in the caller's thread."""

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        pass

    on_test_batch_end = on_predict_batch_end = on_train_batch_end


class _ChiefsLogs(_Synchronous):
    """Gives the callbacks after it what those before it have added to an epoch's logs on the chief."""

    def __init__(self, job: Communicator) -> None:
        super().__init__()
        self._job = job

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        shared = chiefs_logs(self._job, logs)
        logs.clear()
        logs.update(shared)


def _may_add_logs(callback: Callback) -> bool:
    is_own = not type(callback).__module__.startswith("keras.") or isinstance(callback, keras.callbacks.LambdaCallback)
    return is_own and not only_writes(callback) and not _inherits(callback, Callback, ["on_epoch_end"])


def _sharing_logs(job: Communicator, members: list[Callback]) -> list[Callback]:
    """Shares the logs after each of the program's own callbacks, or only after the last if the workers' differ."""
    writes = list(map(_may_add_logs, members))
    counts = job.exchange("the callbacks that log", sum(writes))
    if job.num_workers == 1 or not any(counts):
        return members
    if len(set(counts)) > 1:
        return [*members, _ChiefsLogs(job)]
    return [each for member, adds in zip(members, writes, strict=True) for each in [member, *[_ChiefsLogs(job)] * adds]]


def chiefs_logs(job: Communicator, logs: Logs) -> Logs:
    """Values that are not data, such as a figure, stay on the worker that has them."""
    data = job.broadcast({name: value for name, value in logs.items() if _is_data(value)})
    return dict(logs) if job.is_chief else data | {name: value for name, value in logs.items() if not _is_data(value)}


def _is_data(value: object) -> bool:
    arrays = np.ndarray | np.generic | tf.Tensor | tf.RaggedTensor | tf.SparseTensor
    return all(isinstance(leaf, numbers.Number | str | bytes | arrays | None) for leaf in tf.nest.flatten(value))


def _inherits(callback: Callback, base: type, hooks: Iterable[str]) -> bool:
    return all(getattr(getattr(callback, name), "__func__", None) is getattr(base, name) for name in hooks)


def _need(callback: Callback, mode: str) -> int:
    """How often a callback must see the batches of `mode`."""

    def inherits(base: type) -> bool:
        return _inherits(callback, base, _BATCH_HOOKS[mode])

    if isinstance(callback, _Synchronous) or inherits(Callback) or trackers.ignores_batches(callback):
        return _NEVER
    if inherits(keras.callbacks.ProgbarLogger) or inherits(keras.callbacks.TerminateOnNaN):
        return _NOW_AND_THEN
    if inherits(keras.callbacks.ModelCheckpoint) or inherits(keras.callbacks.BackupAndRestore):
        return _NEVER if callback.save_freq == "epoch" else _EVERY_BATCH
    if inherits(keras.callbacks.TensorBoard):
        by_epoch = callback.update_freq == "epoch" and not callback.write_steps_per_second
        return _NEVER if by_epoch and not _private.profiles_batches(callback) else _EVERY_BATCH
    return _EVERY_BATCH
