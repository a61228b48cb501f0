"""Takes back what tracing or running a step does. Tracing builds models, optimizers, losses and metrics."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from tfpar import _private
from tfpar.runtime.variables import sharding

_CONTAINERS = (collections.OrderedDict, dict, list, set)


class Snapshot:
    """The attributes of all Keras objects that `roots` lead to. It does not save the values of variables."""

    def __init__(self, roots: Iterable[object]) -> None:
        containers = _containers([*roots, _private.keras_globals()])
        self._saved = [(container, kind, _items(container, kind)) for container, kind in containers]

    def restore(self) -> None:
        # The built-in methods, since Keras's lists would tell their layer of each change.
        for container, kind, items in self._saved:
            if list(map(id, _items(container, kind))) == list(map(id, items)):
                continue  # the input's threads may be using it
            kind.clear(container)
            if issubclass(kind, dict):
                kind.update(container, zip(items[::2], items[1::2], strict=True))
            else:
                (kind.extend if kind is list else kind.update)(container, items)


@contextlib.contextmanager
def keeping_values(variables: Iterable[tf.Variable]) -> Iterator[None]:
    saved = [(each, each.numpy()) for each in variables]
    try:
        yield
    finally:
        for variable, value in saved:
            if not sharding.is_sharded(variable):  # a job that has lost a worker leaves it sharded
                variable.assign(value)


def _items(container: object, kind: Any) -> list[object]:
    """For a dict, keys and values alternate."""
    if issubclass(kind, dict):
        return [each for pair in list(kind.items(container)) for each in pair]
    return list(kind.__iter__(container))


def _containers(pending: list[object]) -> Iterator[tuple[Any, Any]]:
    seen: dict[int, object] = {}
    while pending:
        each = pending.pop()
        if id(each) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, (*_CONTAINERS, tuple)):
            pending.extend(each.values() if isinstance(each, dict) else each)
        if kind := next((kind for kind in _CONTAINERS if issubclass(type(each), kind)), None):
            yield each, kind
        if _holds_state(each):
            pending += [vars(each), getattr(each, "__wrapped__", None)]  # TensorFlow puts a proxy around a dict


def _holds_state(value: object) -> bool:
    """Keras's objects, and TensorFlow's modules with the containers that they track."""
    modules = (kind.__module__ for kind in type(value).__mro__) if hasattr(value, "__dict__") else ()
    return any(name.startswith("keras.") or name.endswith((".module", ".data_structures")) for name in modules)
