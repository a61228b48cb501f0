"""The memory and the traffic of a step with each value of `shard`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tfpar.compiler.analysis import costs
from tfpar.diagnostics.explanation import Choice
from tfpar.options import Shard
from tfpar.runtime.step import Compilation
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.inventory import Inventory, storage

Divide = Callable[[Any], Compilation]  # takes a value of `shard`


def compare(divide: Divide, given: Any, replicas: int) -> tuple[Choice, ...]:
    """Model-parallel layers are offered where moving their activations sends less than moving their weights."""
    layers = given if isinstance(given, tuple) else _staying_layers(divide(Shard.CHEAPEST))
    return tuple(
        _choice(shard, divide(shard), replicas) for shard in (None, "optimizer", *filter(None, [layers]), "all")
    )


def whole_bytes(variables: Iterable[tf.Variable]) -> int:
    return sum((each.shape.num_elements() or 0) * each.dtype.size for each in variables)


def _staying_layers(compilation: Compilation) -> tuple[str, ...]:
    staying = {
        id(each)
        for each in compilation.variables
        if id(each.handle) in compilation.partitioned.tensor_parallel and sharding.is_large(each)
    }
    layers = compilation.trace.inventory.layers
    outermost_first = sorted(layers, key=lambda layer: -len(Inventory([layer]).layers))
    owners = {id(storage(each)): layer for layer in outermost_first for each in layer.weights}
    chosen = {id(layer) for key, layer in owners.items() if key in staying}
    return tuple(dict.fromkeys(layer.name for layer in layers if id(layer) in chosen))


def _choice(shard: Any, compilation: Compilation, replicas: int) -> Choice:
    of_optimizers = {
        id(storage(v)) for optimizer in compilation.trace.inventory.optimizers for v in optimizer.variables
    }
    held = [0, 0]
    for variable, axis in compilation.axes:
        share = 1 if axis is None else math.ceil(variable.shape[axis] / replicas) / variable.shape[axis]
        held[id(variable) in of_optimizers] += round(share * whole_bytes([variable]))
    step, name = compilation.partitioned.step, list(shard) if isinstance(shard, tuple) else shard
    return Choice(name, held[0], held[1], costs.peak_bytes(step, replicas), costs.sent_bytes(step, replicas))
