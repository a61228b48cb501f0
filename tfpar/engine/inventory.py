"""Finds everything that a step's state consists of, and how each variable differs between replicas."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfpar import _private

_HOLDERS = (
    keras.Layer,
    keras.Optimizer,
    keras.Metric,
    keras.Loss,
    keras.random.SeedGenerator,
    tf.Module,
    tf.random.Generator,
)
_VARIABLES = (keras.Variable, tf.Variable)
_BATCH_NORM_STATISTICS = ("moving_mean", "moving_variance", "moving_stddev", "renorm_mean", "renorm_stddev")


class Kind(enum.Enum):
    SHARED = enum.auto()  # equal on all replicas after every step
    METRIC = enum.auto()  # each replica holds a part of the sum
    ACCUMULATOR = enum.auto()  # likewise, for gradients
    AVERAGE = enum.auto()  # each replica holds its own estimate
    SEED = enum.auto()  # each replica draws from its own stream


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    name: str
    variable: tf.Variable
    kind: Kind


class Inventory:
    """The Keras objects and variables reachable from `roots`, in an order that all workers share."""

    def __init__(self, roots: Iterable[Any], also_used: Iterable[tf.Variable] = ()) -> None:
        self.seed_generator = _private.global_seed_generator()
        found = list(_walk([*roots, self.seed_generator]))
        self.layers = [each for each in found if isinstance(each, keras.Layer)]
        self.optimizers = [each for each in found if isinstance(each, keras.Optimizer)]
        self.metrics = [each for each in found if isinstance(each, keras.Metric)]
        self.losses = [each for each in found if isinstance(each, keras.Loss)]
        kinds = {id(storage(variable)): kind for variable, kind in self._local_variables(found)}
        # The public lists come first: their order does not depend on when an object was built.
        listed = [v for owner in (*self.layers, *self.optimizers, *self.metrics) for v in owner.variables]
        entries: dict[int, Entry] = {}
        for variable in (*listed, *(each for each in found if isinstance(each, _VARIABLES)), *also_used):
            key, name = id(storage(variable)), getattr(variable, "path", None) or variable.name
            default = Kind.SEED if "seed_generator_state" in name else Kind.SHARED
            entries.setdefault(key, Entry(name, storage(variable), kinds.get(key, default)))
        self.entries = list(entries.values())

    def accumulates_locally(self, optimizer: keras.Optimizer) -> bool:
        """Whether replicas add up gradients on their own. One inside another optimizer gets them summed."""
        if not optimizer.gradient_accumulation_steps or not optimizer.built:
            return False
        wrapped = (
            inner
            for outer in self.optimizers
            for inner in (getattr(outer, "inner_optimizer", None), *getattr(outer, "optimizers", ()))
        )
        return not any(inner is optimizer for inner in wrapped)

    def _local_variables(self, found: list[Any]) -> Iterator[tuple[Any, Kind]]:
        for each in found:
            if isinstance(each, keras.Variable) and not each.trainable and each.aggregation == "mean":
                yield each, Kind.AVERAGE
            elif isinstance(each, tf.random.Generator):
                yield each.state, Kind.SEED
        for layer in self.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                kind = Kind.SHARED if layer.synchronized else Kind.AVERAGE
                statistics = (getattr(layer, name, None) for name in _BATCH_NORM_STATISTICS)
                yield from ((variable, kind) for variable in statistics if variable is not None)
        for optimizer in filter(self.accumulates_locally, self.optimizers):
            accumulators = _private.accumulation_state(optimizer)[1].values()
            yield from ((variable, Kind.ACCUMULATOR) for variable in accumulators)
        for metric in self.metrics:
            yield from ((variable, Kind.METRIC) for variable in metric.variables)
        for metric in filter(needs_whole_batch, self.metrics):
            yield from ((each, Kind.SHARED) for each in _walk([metric]) if isinstance(each, _VARIABLES))


def storage(variable: Any) -> tf.Variable:
    """The TensorFlow variable behind a Keras one."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def is_from_keras(function: Any) -> bool:
    return getattr(function, "__module__", type(function).__module__).startswith("keras.")


def needs_whole_batch(metric: keras.Metric) -> bool:
    """Keras's own metrics are sums over rows. Others may keep a maximum or a mean of batches."""
    return not is_from_keras(type(metric).update_state) and not getattr(metric, "sums_rows", False)


def require_state(objects: Iterable[Any]) -> None:
    for each in objects:
        if isinstance(each, list | tuple | Mapping):
            require_state(each.values() if isinstance(each, Mapping) else each)
        elif not isinstance(each, _HOLDERS + _VARIABLES):
            raise TypeError(
                f"`state` holds a {type(each).__name__}, which has no variables. List the Keras models, "
                "layers, optimizers, metrics and variables that the step uses."
            )


def refuse_stateful_layers(roots: Iterable[Any]) -> None:
    for each in _walk(list(roots)):
        if isinstance(each, keras.layers.RNN) and each.stateful:
            raise ValueError(
                f"The layer {each.name!r} is stateful: it keeps a state for each row of the batch, which replicas "
                "cannot divide. Pass the state in with the data, or train on one device."
            )


def _walk(roots: list[Any]) -> Iterator[Any]:
    pending, seen = roots[::-1], set()
    while pending:
        each = pending.pop()
        if not isinstance(each, (*_HOLDERS, *_VARIABLES, list, tuple, Mapping)) or id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, _VARIABLES):
            yield each
        elif isinstance(each, _HOLDERS):
            yield each
            pending.extend(reversed(vars(each).values()))
        else:
            pending.extend(list(each.values() if isinstance(each, Mapping) else each)[::-1])
