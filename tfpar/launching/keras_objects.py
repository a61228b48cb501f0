"""How Keras's and TensorFlow's objects are pickled: as they are, attribute by attribute, and without traced graphs."""

import collections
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

_BOUND_TO_THE_PROCESS = (
    tf.data.Dataset,
    tf.data.Iterator,
    tf.distribute.DistributedDataset,
    tf.distribute.DistributedValues,
    tf.distribute.Strategy,
    tf.Graph,
    tf.Operation,
    tf.types.experimental.ConcreteFunction,
    Communicator,
    Loop,
    Pipeline,
)
_STEP_FUNCTIONS = ("train_function", "test_function", "predict_function")
_TABLES = (tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable)
_CONTAINERS = (collections.OrderedDict, dict, list, set)
Step = tuple[Any, tuple[Any, ...]]  # a function that the receiver calls, and its arguments


class Reducer:
    """For one pickle."""

    def __init__(self) -> None:
        self.models: list[keras.Model] = []
        self._empty_nodes: list[Any] = []
        self._keyed: list[Any] = []  # what holds ids and keys that are valid only in this process
        self._variables: dict[str, tf.Variable] = {}

    def reduce(self, value: Any) -> Any:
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
        if isinstance(value, _BOUND_TO_THE_PROCESS):
            return None
        if isinstance(value, tf.Variable):
            self._variables[_private.variable_key(value)] = value
            settings = ("trainable", "constraint", "synchronization", "aggregation", "dtype", "shape")
            return _variable, (_whole(value), value.name, {name: getattr(value, name) for name in settings})
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            return _function, (value.python_function, value.input_signature, _private.asks_for_xla(value) or None)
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


def _attributes(value: Any) -> dict[str, Any]:
    fresh = dict.fromkeys(_STEP_FUNCTIONS) if isinstance(value, keras.Model) else {}
    if isinstance(value, keras.Layer):
        fresh |= {name: make() for name, make in _private.TRACED_ATTRIBUTES.items()}
    return vars(value) | fresh


def _set_attributes(copy: Any, attributes: dict[str, Any]) -> None:
    vars(copy).update(attributes)


def _fill(copy: Any, state: tuple[Any, Any, dict[str, Any]]) -> None:
    """With the built-in methods, since Keras's own would tell a layer that is not complete yet."""
    kind, items, attributes = state
    (kind.extend if kind is list else kind.update)(copy, items)
    _set_attributes(copy, attributes)


def _renew_keys(copies: list[Any], variables: dict[str, tf.Variable], name_counts: dict[str, int]) -> None:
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


def _whole(variable: tf.Variable) -> Any:
    if not (job := sharding.job_of(variable)):
        return variable.numpy()
    return np.concatenate([block for _, block in sharding.blocks(job, variable)])


def _variable(value: Any, name: str, settings: dict[str, Any]) -> tf.Variable:
    return tf.Variable(value, name=name.removesuffix(":0"), **settings)


def _function(function: Any, signature: Any, jit_compile: bool | None) -> Any:
    return tf.function(function, input_signature=signature, jit_compile=jit_compile)


class _NoEntries(tf.lookup.KeyValueTensorInitializer):
    def initialize(self, table: Any) -> None:
        """TensorFlow refuses to fill a table with nothing."""


def _table(is_static: bool, keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> Any:
    if is_static:
        initializer = tf.lookup.KeyValueTensorInitializer if len(keys) else _NoEntries
        return tf.lookup.StaticHashTable(initializer(keys, values), default)
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table
