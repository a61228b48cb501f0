"""What Keras's own callbacks remember from one epoch to the next, for checkpoints."""

import collections
import inspect
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tfpar import _private
from tfpar.checkpoints import descriptions
from tfpar.training.callbacks import only_writes

_ATTRIBUTES = (
    "best",
    "best_epoch",
    "best_weights",
    "wait",
    "stopped_epoch",
    "cooldown_counter",
    *_private.CALLBACK_COUNTERS,
)
_ACTING = ("EarlyStopping", "LearningRateScheduler", "ReduceLROnPlateau", "SwapEMAWeights")


def collect(callbacks: Sequence[Any]) -> dict[str, dict[str, Any]]:
    return {
        key: {name: vars(callback)[name] for name in _ATTRIBUTES if name in vars(callback)}
        for key, callback in _keyed(callbacks)
    }


def settings(callbacks: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """Digests of the arguments of each callback that remembers something or may stop training."""
    keys = {id(callback): key for key, callback in _keyed(callbacks)}
    found = {}
    for callback in callbacks:
        if not only_writes(callback) or hasattr(callback, "monitor"):
            given = {name: getattr(callback, name, None) for name in inspect.signature(type(callback)).parameters}
            # Paths often hold the time, and Keras changes the sign of `min_delta` as it runs.
            plain = {
                n: abs(v) if isinstance(v, numbers.Real) else v for n, v in given.items() if not isinstance(v, str)
            }
            found[keys.get(id(callback), type(callback).__name__)] = {
                "monitored": descriptions.digest([given.get("monitor"), given.get("mode")]),
                "others": descriptions.digest({name: each for name, each in plain.items() if name != "verbose"}),
            }
    return found


def changed(before: dict[str, Any], now: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    """The keys of those of Keras's callbacks that act on training, and have other settings now."""
    return [
        key for key in saved if not key.startswith("Lambda") and key in now and before.get(key, now[key]) != now[key]
    ]


def differences(before: dict[str, Any], now: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Between two `settings`: in those of Keras's callbacks that change the result, and in the program's own."""
    kinds = sorted({key.split()[0] for key in before.keys() | now.keys() if before.get(key) != now.get(key)})
    own = [kind for kind in kinds if kind == "LambdaCallback" or not hasattr(keras.callbacks, kind)]
    acting = [kind for kind in kinds if kind in _ACTING]
    return [f"other callbacks ({', '.join(acting)})"] * bool(acting), [f"other callbacks ({', '.join(own)})"] * bool(
        own
    )


def may_precede_the_trace(callbacks: Sequence[Any]) -> bool:
    """Whether the program's own code runs between `on_train_begin` and the first step, unlike in a restart."""
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(keras.callbacks.Callback, hook)
        for callback in filter(is_programs_own, callbacks)
        for hook in ("on_epoch_begin", "on_train_batch_begin", "on_batch_begin")
    )


def restore(callbacks: Sequence[Any], saved: dict[str, dict[str, Any]]) -> None:
    for key, callback in _keyed(callbacks):
        vars(callback).update(saved.get(key, {}))


def restore_history(
    callbacks: Sequence[Any], epochs: list[int], history: dict[str, list[Any]], logs: list[dict[str, Any]]
) -> None:
    """Call it after `on_train_begin`, in which History forgets its epochs and CSVLogger empties its file."""
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.History):
            callback.epoch, callback.history = list(epochs), history
        elif isinstance(callback, keras.callbacks.CSVLogger) and not callback.append:
            for epoch, each in zip(epochs, logs, strict=True):
                callback.on_epoch_end(epoch, each)


def is_programs_own(callback: Any) -> bool:
    return isinstance(callback, keras.callbacks.LambdaCallback) or not type(callback).__module__.startswith("keras.")


def _keyed(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each callback by its Keras class and its number among those, so that adding others moves none."""
    seen: collections.Counter[str] = collections.Counter()
    for callback in callbacks:
        base = next((each for each in type(callback).__mro__ if each.__module__.startswith("keras.")), None)
        if base not in (None, keras.callbacks.Callback):
            seen[base.__name__] += 1
            yield f"{base.__name__} {seen[base.__name__]}", callback
