"""Finds everything that a step's state consists of."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private

_KERAS_HOLDERS = (keras.Layer, keras.Optimizer, keras.Metric, keras.Loss, keras.random.SeedGenerator)
_HOLDERS = (*_KERAS_HOLDERS, tf.Module, tf.random.Generator)
_VARIABLES = (keras.Variable, tf.Variable)
_WALKED = (list, tuple, *_HOLDERS, *_VARIABLES, Mapping)
_PLAIN = {type(None), bool, int, float, str}  # most attributes, for which `isinstance` would be slow


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    name: str
    variable: tf.Variable


class Inventory:
    """The Keras objects and variables reachable from `roots`, in an order that all workers share."""

    def __init__(self, roots: Iterable[object], also_used: Iterable[tf.Variable] = ()) -> None:
        found = list(walk([*roots, _private.global_seed_generator()]))
        self.layers = [each for each in found if isinstance(each, keras.Layer)]
        self.optimizers = [each for each in found if isinstance(each, keras.Optimizer)]
        self.metrics = [each for each in found if isinstance(each, keras.Metric)]
        # The public lists come first: their order does not depend on when an object was built.
        listed = [v for owner in (*self.layers, *self.optimizers, *self.metrics) for v in owner.variables]
        entries: dict[int, Entry] = {}
        for variable in (*listed, *(each for each in found if isinstance(each, _VARIABLES)), *also_used):
            key, name = id(storage(variable)), getattr(variable, "path", None) or variable.name
            entries.setdefault(key, Entry(name, storage(variable)))
        self.entries = list(entries.values())


def storage(variable: object) -> tf.Variable:
    """The TensorFlow variable behind a Keras one. Anything else is returned as it is."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def lengths_of(variable: tf.Variable) -> list[int | None] | None:
    """None for a variable whose rank may change."""
    return None if variable.shape.rank is None else variable.shape.as_list()


def is_finite(value: object) -> bool:
    array = np.asarray(value)
    return array.dtype.kind not in "fcV" or bool(np.isfinite(array).all())  # bfloat16 is "V"


def variables_of(layer: keras.Layer) -> list[tf.Variable]:
    """Also the plain TensorFlow variables, which `layer.variables` leaves out."""
    return [storage(each) for each in walk([layer]) if isinstance(each, _VARIABLES)]


def require_state(objects: Iterable[object]) -> None:
    for each in objects:
        if isinstance(each, list | tuple | Mapping):
            require_state(each.values() if isinstance(each, Mapping) else each)
        elif not isinstance(each, _HOLDERS + _VARIABLES):
            raise TypeError(
                f"`state` holds a {type(each).__name__}, which has no variables. List the Keras models, "
                "layers, optimizers, metrics and variables that the step uses."
            )


def walk(roots: Iterable[object]) -> Iterator[Any]:
    """The holders of state and the variables that `roots` lead to."""
    pending, seen = list(roots)[::-1], set()
    while pending:
        each = pending.pop()
        if type(each) in _PLAIN or id(each) in seen or not isinstance(each, _WALKED):
            continue
        seen.add(id(each))
        if isinstance(each, _VARIABLES):
            yield each
        elif isinstance(each, _HOLDERS):
            yield each
            pending.extend(reversed(vars(each).values()))
        else:
            pending.extend(list(each.values() if isinstance(each, Mapping) else each)[::-1])
