"""The memory and the traffic of a step with each value of `shard`."""

import math
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from tfpar.compiler.analysis import costs
from tfpar.diagnostics.explanation import Choice
from tfpar.options import Shard
from tfpar.runtime.step import Compilation
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.inventory import Inventory, storage

ShardOption = str | Sequence[str] | Shard | None
Compiler = Callable[[ShardOption], Compilation]


def compare(compiled: Compiler, given: ShardOption, replicas: int) -> tuple[Choice, ...]:
    """Tensor-parallel layers are offered where moving their activations sends less than gathering their weights."""
    layers = given if isinstance(given, tuple) else _tensor_parallel_layers(compiled(Shard.CHEAPEST))
    offered = None, "optimizer", *filter(None, [layers]), "all"
    return tuple(_choice(shard, compiled(shard), replicas) for shard in offered)


def whole_bytes(variables: Iterable[tf.Variable]) -> int:
    return sum((each.shape.num_elements() or 0) * each.dtype.size for each in variables)


def _tensor_parallel_layers(compilation: Compilation) -> tuple[str, ...]:
    handles = compilation.partitioned.tensor_parallel
    weights = {id(each) for each in compilation.variables if id(each.handle) in handles and sharding.is_large(each)}
    layers = compilation.trace.inventory.layers
    outermost_first = sorted(layers, key=lambda layer: -len(Inventory([layer]).layers))
    owners = {id(storage(each)): layer for layer in outermost_first for each in layer.weights}
    chosen = {id(layer) for key, layer in owners.items() if key in weights}
    return tuple(dict.fromkeys(layer.name for layer in layers if id(layer) in chosen))


def _choice(shard: str | tuple[str, ...] | None, compilation: Compilation, replicas: int) -> Choice:
    optimizers = compilation.trace.inventory.optimizers
    of_optimizers = {id(storage(each)) for optimizer in optimizers for each in optimizer.variables}
    held = [0, 0]
    for variable, axis in compilation.axes:
        fraction = 1 if axis is None else math.ceil(variable.shape[axis] / replicas) / variable.shape[axis]
        held[id(variable) in of_optimizers] += round(fraction * whole_bytes([variable]))
    step, name = compilation.partitioned.step, list(shard) if isinstance(shard, tuple) else shard
    return Choice(name, held[0], held[1], costs.peak_bytes(step, replicas), costs.sent_bytes(step, replicas))
