"""What Keras's own callbacks remember from one epoch to the next, for checkpoints."""

import collections
import inspect
import numbers
from collections.abc import Iterator, Mapping, Sequence

import keras

from tfpar import _private
from tfpar.checkpoints import descriptions
from tfpar.training.callbacks import only_writes

_MONITORING = ("best", "best_epoch", "best_weights", "wait", "stopped_epoch", "cooldown_counter")
_ATTRIBUTES = (*_MONITORING, *_private.CALLBACK_COUNTERS)
_ACTING = ("EarlyStopping", "LearningRateScheduler", "ReduceLROnPlateau", "SwapEMAWeights")
Callbacks = Sequence[keras.callbacks.Callback]
ByKey = Mapping[str, Mapping[str, object]]  # what is kept of each callback, under its key from `_keyed`


def collect(callbacks: Callbacks) -> dict[str, dict[str, object]]:
    return {
        key: {name: vars(callback)[name] for name in _ATTRIBUTES if name in vars(callback)}
        for key, callback in _keyed(callbacks)
    }


def settings(callbacks: Callbacks) -> dict[str, dict[str, int]]:
    """Digests of the arguments of each callback that remembers something or may stop training."""
    keys = {id(callback): key for key, callback in _keyed(callbacks)}
    found = {}
    for callback in callbacks:
        if not only_writes(callback) or hasattr(callback, "monitor"):
            given = {name: getattr(callback, name, None) for name in inspect.signature(type(callback)).parameters}
            # Paths often hold the time, and Keras changes the sign of `min_delta` as it runs.
            plain = {name: each for name, each in given.items() if name != "verbose" and not isinstance(each, str)}
            unsigned = {name: abs(each) for name, each in plain.items() if isinstance(each, numbers.Real)}
            found[keys.get(id(callback), type(callback).__name__)] = {
                "monitored": descriptions.digest([given.get("monitor"), given.get("mode")]),
                "others": descriptions.digest(plain | unsigned),
            }
    return found


def changed(before: ByKey, now: ByKey, saved: ByKey) -> list[str]:
    """The keys of those of Keras's callbacks that act on training, and have other settings now."""
    compared = (key for key in saved if not key.startswith("Lambda") and key in before and key in now)
    return [key for key in compared if before[key] != now[key]]


def differences(before: ByKey, now: ByKey) -> tuple[list[str], list[str]]:
    """Between two `settings`: in those of Keras's callbacks that change the result, and in the program's own."""
    kinds = sorted({key.split()[0] for key in before.keys() | now.keys() if before.get(key) != now.get(key)})
    own = [kind for kind in kinds if kind == "LambdaCallback" or not hasattr(keras.callbacks, kind)]
    acting = [kind for kind in kinds if kind in _ACTING]
    in_keras, in_own = ([f"other callbacks ({', '.join(each)})"] if each else [] for each in (acting, own))
    return in_keras, in_own


def may_precede_the_trace(callbacks: Callbacks) -> bool:
    """Whether the program's own code runs between `on_train_begin` and the first step, unlike in a restart."""
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(keras.callbacks.Callback, hook)
        for callback in filter(is_programs_own, callbacks)
        for hook in ("on_epoch_begin", "on_train_batch_begin", "on_batch_begin")
    )


def restore(callbacks: Callbacks, saved: ByKey) -> None:
    for key, callback in _keyed(callbacks):
        vars(callback).update(saved.get(key, {}))


def restore_history(callbacks: Callbacks, epochs: list[int], history: object, logs: Sequence[object]) -> None:
    """Call it after `on_train_begin`, in which History forgets its epochs and CSVLogger empties its file."""
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.History):
            callback.epoch, callback.history = list(epochs), history
        elif isinstance(callback, keras.callbacks.CSVLogger) and not callback.append:
            for epoch, each in zip(epochs, logs, strict=True):
                callback.on_epoch_end(epoch, each)


def is_programs_own(callback: keras.callbacks.Callback) -> bool:
    return isinstance(callback, keras.callbacks.LambdaCallback) or not type(callback).__module__.startswith("keras.")


def _keyed(callbacks: Callbacks) -> Iterator[tuple[str, keras.callbacks.Callback]]:
    """Each callback by its Keras class and its number among those, so that adding others moves none."""
    seen: collections.Counter[str] = collections.Counter()
    for callback in callbacks:
        base = next((each for each in type(callback).__mro__ if each.__module__.startswith("keras.")), None)
        if base not in (None, keras.callbacks.Callback):
            seen[base.__name__] += 1
            yield f"{base.__name__} {seen[base.__name__]}", callback
