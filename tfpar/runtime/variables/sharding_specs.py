"""Turns the option `shard` into a ShardingSpec for each variable of a step."""

import tensorflow as tf

from tfpar.compiler.weight_sharding.plan import ShardingSpec, Strategy
from tfpar.options import Shard
from tfpar.runtime.tracing import hooks
from tfpar.runtime.tracing.trace import Trace
from tfpar.runtime.variables import derived, sharding
from tfpar.runtime.variables.inventory import storage, variables_of


def for_step(shard: object, trace: Trace, replicas: int) -> dict[int, ShardingSpec]:
    """By the id of the handle. A variable that was built or loaded sharded has one whatever `shard` is."""
    inventory, named = trace.inventory, _named(shard, trace)
    if replicas == 1 or not (shard or any(map(sharding.stays_sharded, trace.variables))):
        return {}
    is_for_all = isinstance(shard, str) or shard is Shard.CHEAPEST
    of_layers = {id(storage(each)) for layer in inventory.layers for each in layer.weights}
    of_optimizers = {id(storage(each)) for optimizer in inventory.optimizers for each in optimizer.variables}
    replicated = {id(each) for layer in filter(derived.derives, inventory.layers) for each in variables_of(layer)}
    replicated |= {id(storage(each)) for metric in inventory.metrics for each in metric.variables}

    def spec_of(variable: tf.Variable) -> ShardingSpec | None:
        key, stays_sharded = id(variable), sharding.stays_sharded(variable)
        if not sharding.can_be_sharded(variable) or (key in replicated and not stays_sharded):
            return None
        is_wanted = stays_sharded or (sharding.is_large(variable) and (is_for_all or key in named))
        if key in of_optimizers:
            use = Strategy.OPTIMIZER_STATE
        elif key in named or (stays_sharded and shard is Shard.TENSOR_PARALLEL):
            use = Strategy.TENSOR_PARALLEL
        elif stays_sharded or (is_wanted and (key in of_layers or variable.trainable)):
            use = Strategy.FSDP if isinstance(shard, str) else Strategy.AUTO
        else:
            return None
        axis = sharding.axis_of(variable) if stays_sharded else None
        axis = sharding.first_even_axis(variable.shape, replicas) if axis is None and is_wanted else axis
        return ShardingSpec(tuple(variable.shape), variable.dtype, use, axis)

    return {id(each.handle): found for each in trace.variables if (found := spec_of(each))}


def _named(shard: object, trace: Trace) -> set[int]:
    names = list(shard) if isinstance(shard, tuple) else []
    layers = hooks.layers_named(trace.inventory.layers, names, "shard") if names else []
    if layers and not any(map(variables_of, layers)):
        raise ValueError(f"shard names {names}, which have no weights. Name layers such as Dense or Embedding.")
    return {id(each) for layer in layers for each in variables_of(layer)}
