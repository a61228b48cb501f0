"""How Keras's and TensorFlow's objects are pickled: as they are, attribute by attribute, and without traced graphs."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends.communicator import Communicator
from tfpar.backends.job import Job, init
from tfpar.data import Pipeline
from tfpar.runtime.variables import sharding
from tfpar.training.loop import Loop

_DATASETS = (tf.data.Dataset, tf.data.Iterator, tf.distribute.DistributedDataset, Pipeline)
_GRAPHS = (tf.Graph, tf.Operation, tf.types.experimental.ConcreteFunction)
_OF_A_JOB = (tf.distribute.DistributedValues, tf.distribute.Strategy, Communicator, Loop)
_STEP_FUNCTIONS = ("train_function", "test_function", "predict_function")
_VARIABLE_SETTINGS = ("trainable", "constraint", "synchronization", "aggregation", "dtype", "shape")
_TABLES = (tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable)
_CONTAINERS = (collections.OrderedDict, dict, list, set)
Step = tuple[Callable[..., None], tuple[object, ...]]  # a function that the receiver calls, and its arguments


class Reducer:
    """Holds what one pickle has met so far."""

    def __init__(self) -> None:
        self.models: list[keras.Model] = []
        self._empty_nodes: list[object] = []
        self._keyed: list[object] = []  # what holds ids and keys that are valid only in this process
        self._variables: dict[str, tf.Variable] = {}

    def reduce(self, value: Any) -> object:
        """As `__reduce__`. None if the value cannot leave this process, and NotImplemented if it is of no concern."""
        if isinstance(value, _private.GraphNode):  # filled in later, or a deep model would exceed the recursion limit
            self._empty_nodes.append(value)
            return object.__new__, (type(value),)
        if isinstance(value, _private.Saveable | _private.Tracker):
            self._keyed.append(value)
            self.models += [value] * isinstance(value, keras.Model)
            return object.__new__, (type(value),), _attributes(value), None, None, _set_attributes
        if type(value).__module__.startswith("keras.") and _passes_on_attributes(type(value)):
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
        if isinstance(value, dict | tuple) and not issubclass(type(value), dict | tuple):
            # TensorFlow's checkpoints need this proxy, whose own pickle gives a copy of what it wraps.
            return type(value), (value.__wrapped__,)  # type: ignore[union-attr]
        if type(value) in _private.TRACKED_CONTAINERS:
            kind = next(kind for kind in _CONTAINERS if isinstance(value, kind))
            return type(value), (), (kind, kind(value), vars(value)), None, None, _fill
        if isinstance(value, tf.distribute.Strategy) and value is tf.distribute.get_strategy():
            return tf.distribute.get_strategy, ()
        if isinstance(value, Job):  # a notebook's `job` stands for the workers' own
            return init, ()
        if isinstance(value, _DATASETS + _GRAPHS + _OF_A_JOB):  # they are bound to this process
            return None
        if isinstance(value, tf.Variable):
            self._variables[_private.variable_key(value)] = value
            settings = {name: getattr(value, name) for name in _VARIABLE_SETTINGS}
            return functools.partial(tf.Variable, name=value.name.removesuffix(":0"), **settings), (_gathered(value),)
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            settings = {"input_signature": value.input_signature, "jit_compile": _private.asks_for_xla(value) or None}
            return functools.partial(tf.function, **settings), (value.python_function,)
        if type(value) in _TABLES:
            entries = value.export() if value.size() else (tf.zeros(0, value.key_dtype), tf.zeros(0, value.value_dtype))
            return _table, (type(value) is _TABLES[0], *entries, _private.table_default(value))
        if tf.is_symbolic_tensor(value):  # what a layer has kept of a graph, and which has no value here either
            return type(None), ()
        return NotImplemented

    def next_steps(self) -> list[Step]:
        """What completes the objects that have been pickled. Pickling that may bring more."""
        if self._empty_nodes:
            nodes, self._empty_nodes = self._empty_nodes, []
            return [(_set_attributes, (node, vars(node))) for node in nodes]
        keyed, self._keyed = self._keyed, []
        return [(_renew_keys, (keyed, self._variables, dict(_private.name_counts())))] if keyed else []


def _passes_on_attributes(kind: type) -> bool:
    """Pickle looks for `__setstate__` on the empty object, which such a class cannot answer."""
    return any("__getattr__" in vars(base) for base in kind.__mro__)


def _attributes(value: object) -> dict[str, object]:
    fresh: dict[str, object] = dict.fromkeys(_STEP_FUNCTIONS) if isinstance(value, keras.Model) else {}
    if isinstance(value, keras.Layer):
        fresh |= {name: make() for name, make in _private.TRACED_ATTRIBUTES.items()}
    return vars(value) | fresh


def _set_attributes(copy: object, attributes: dict[str, object]) -> None:
    vars(copy).update(attributes)


def _fill(copy: Any, state: tuple[Any, Any, dict[str, object]]) -> None:
    """With the built-in methods, since Keras's own would tell a layer that is not complete yet."""
    kind, items, attributes = state
    (kind.extend if kind is list else kind.update)(copy, items)
    _set_attributes(copy, attributes)


def _renew_keys(copies: list[object], variables: dict[str, tf.Variable], name_counts: dict[str, int]) -> None:
    keys = {old: _private.variable_key(variable) for old, variable in variables.items()}
    for copy in copies:
        _private.renew_ids(copy)
        for held in vars(copy).values() if isinstance(copy, keras.Optimizer) else ():
            if isinstance(held, dict | set):
                _rename(held, {old: keys[old] for old in held if old in keys})
    counts = _private.name_counts()  # or a new layer could get the name of one that has arrived
    counts.update({name: max(count, counts[name]) for name, count in name_counts.items()})


def _rename(held: Any, keys: dict[str, str]) -> None:
    """Key by key, because TensorFlow's proxy takes `clear` for a change behind its back."""
    entries = {new: held[old] if isinstance(held, dict) else None for old, new in keys.items()}
    for old in keys:
        (held.__delitem__ if isinstance(held, dict) else held.remove)(old)
    held.update(entries)


def _gathered(variable: tf.Variable) -> np.ndarray:
    if not (job := sharding.job_of(variable)):
        return variable.numpy()
    return np.concatenate([block for _, block in sharding.blocks(job, variable)])


class _NoEntries(tf.lookup.KeyValueTensorInitializer):
    def initialize(self, table: tf.lookup.StaticHashTable) -> None:
        """TensorFlow refuses to fill a table with nothing."""


def _table(is_static: bool, keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> object:
    if is_static:
        initializer = tf.lookup.KeyValueTensorInitializer if len(keys) else _NoEntries
        return tf.lookup.StaticHashTable(initializer(keys, values), default)
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table
