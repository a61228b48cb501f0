"""What Keras's own callbacks remember from one epoch to the next, for checkpoints."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tfpar import _private

_ATTRIBUTES = (
    "best",
    "best_epoch",
    "best_weights",
    "wait",
    "stopped_epoch",
    "cooldown_counter",
    *_private.CALLBACK_COUNTERS,
)


def collect(callbacks: Sequence[Any]) -> dict[str, dict[str, Any]]:
    return {
        key: {name: vars(callback)[name] for name in _ATTRIBUTES if name in vars(callback)}
        for key, callback in _keyed(callbacks)
    }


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


def _keyed(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each callback by its Keras class and its number among those, so that adding others moves none."""
    seen: collections.Counter[str] = collections.Counter()
    for callback in callbacks:
        base = next((each for each in type(callback).__mro__ if each.__module__.startswith("keras.")), None)
        if base not in (None, keras.callbacks.Callback):
            seen[base.__name__] += 1
            yield f"{base.__name__} {seen[base.__name__]}", callback
