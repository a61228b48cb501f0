"""Sums gradients before an optimizer sees them, so that it clips, decays and checks as on one device."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.engine import hooks
from tfpar.engine.inventory import Inventory, storage
from tfpar.engine.replica import NotCompilable, Replica, acting_as, times, unflatten

# The first bucket is small so that sending starts early in the backward pass; later ones save latency.
FIRST_BUCKET_BYTES = 2**19
BUCKET_BYTES = 25 * 2**20
_NONLINEAR_OPS = {"Minimum", "Maximum", "ClipByValue", "Sign", "Sqrt", "Rsqrt", "Tanh"}


@dataclasses.dataclass
class Update:
    """One call of `optimizer.apply`."""

    optimizer: keras.Optimizer
    variables: list[Any]
    gradients: list[Any]
    weight: tf.Tensor  # with which the gradients count in the global batch's
    run: Callable[[list[Any]], None]
    graph: tf.Graph
    position: int  # how many ops the graph had at the call

    def require_unused_afterwards(self) -> None:
        """Refuses a step that would notice if this update came at its end."""
        graph = tf.compat.v1.get_default_graph()
        if self.graph is not graph:
            raise NotCompilable("it updates weights inside a condition, loop or nested function")
        changed = {id(storage(each).handle) for each in (*self.variables, *self.optimizer.variables)}
        inside = {id(placeholder) for outer, placeholder in graph.captures if id(outer) in changed}
        if any(id(tensor) in inside for op in graph.get_operations()[self.position :] for tensor in op.inputs):
            raise NotCompilable("it goes on to use weights that it has just updated")


def optimizer_hooks(inventory: Inventory, divided: bool) -> Iterator[hooks.Hook]:
    for optimizer in inventory.optimizers:
        yield hooks.on_replicas(optimizer, "apply", functools.partial(_apply, inventory, optimizer))
        if divided and isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            yield hooks.on_replicas(optimizer, "scale_loss", functools.partial(_scale_loss, optimizer))


def _scale_loss(optimizer: keras.Optimizer, replica: Replica, original: Callable[..., Any], loss: Any) -> Any:
    """A mean over a share has larger gradients per row, and in float16 would overflow sooner."""
    if replica.options.reduction == "sum":
        return original(loss)
    replica.scaled_optimizers.add(id(optimizer))
    scaled = original(loss)
    return scaled / tf.cast(replica.parts, scaled.dtype)


def _apply(
    inventory: Inventory,
    optimizer: keras.Optimizer,
    replica: Replica,
    original: Callable[..., Any],
    grads: Sequence[Any],
    trainable_variables: Sequence[Any] | None = None,
) -> None:
    variables = list(trainable_variables or _private.optimized_variables(optimizer))
    replica.has_updated = True

    def update(gradients: list[Any]) -> None:
        with acting_as(None):  # an optimizer inside this one must not sum again
            original(gradients, variables)

    def weight() -> tf.Tensor:
        return replica.weight * (replica.parts if id(optimizer) in replica.scaled_optimizers else 1)

    shared = replica.is_whole or (not tf.executing_eagerly() and _sum_before_clipping(replica, grads, weight()))

    def run(gradients: list[Any]) -> None:
        if replica.count > 1 and inventory.accumulates_locally(optimizer):
            gradients = _accumulated(replica, optimizer, gradients, variables, replica.share if shared else weight())
        elif not shared:
            gradients = _summed(replica, gradients, variables, weight())
        # Sparse gradients change size from step to step, and XLA would compile again for each.
        if replica.xla != "off" and not any(isinstance(each, tf.IndexedSlices) for each in gradients):
            tf.function(update, jit_compile=True, autograph=False)(gradients)
        else:
            update(gradients)

    if replica.postponed is None:
        run(list(grads))
    else:
        graph = tf.compat.v1.get_default_graph()
        replica.postponed.append(Update(optimizer, variables, list(grads), weight(), run, graph, graph.version))


def _summed(replica: Replica, gradients: list[Any], variables: list[Any], weight: tf.Tensor) -> list[Any]:
    result = list(gradients)
    buckets, vectors = list(_buckets(gradients, variables, replica.can_overlap)), []
    for bucket in buckets:
        flat = tf.concat([tf.reshape(gradients[index], [variables[index].shape.num_elements()]) for index in bucket], 0)
        wire = replica.options.compression or (flat.dtype if flat.dtype.size >= 4 else tf.float32)
        vectors.append(tf.cast(times(flat, weight), wire))
    for bucket, vector in zip(buckets, replica.sum_vectors(vectors), strict=True):
        total = tf.cast(vector, gradients[bucket[0]].dtype)
        for index, gradient in zip(bucket, unflatten(total, [variables[index] for index in bucket]), strict=True):
            result[index] = gradient
    for index, gradient in enumerate(gradients):
        if isinstance(gradient, tf.IndexedSlices):
            values, indices = replica.gather(times(gradient.values, weight)), replica.gather(gradient.indices)
            result[index] = tf.IndexedSlices(values, indices, gradient.dense_shape)
    return result


def _buckets(gradients: list[Any], variables: list[Any], start_early: bool) -> Iterator[list[int]]:
    """Groups dense gradients by type, in the order in which the backward pass finishes them."""
    waiting: dict[tf.DType, list[int]] = {}
    sizes: dict[tf.DType, int] = {}
    limit = FIRST_BUCKET_BYTES if start_early else BUCKET_BYTES
    for index in reversed(range(len(gradients))):
        if gradients[index] is None or isinstance(gradients[index], tf.IndexedSlices):
            continue
        dtype = tf.as_dtype(gradients[index].dtype)
        waiting.setdefault(dtype, []).append(index)
        sizes[dtype] = sizes.get(dtype, 0) + int(np.prod(variables[index].shape)) * dtype.size
        if sizes[dtype] >= limit:
            yield waiting.pop(dtype)
            sizes[dtype], limit = 0, BUCKET_BYTES
    yield from waiting.values()


def _accumulated(
    replica: Replica,
    optimizer: keras.Optimizer,
    gradients: list[Any],
    variables: list[Any],
    weight: tf.Tensor,
) -> list[Any]:
    """Lets each replica accumulate its own gradients, and sums them only on the step that updates."""
    calls, by_weight = _private.accumulation_state(optimizer)
    used = [index for index, gradient in enumerate(gradients) if gradient is not None]
    weights = [variables[index] for index in used]
    accumulators = [by_weight[id(variable)] for variable in weights]
    own = [times(tf.convert_to_tensor(gradients[index]), weight) for index in used]

    def everything() -> list[Any]:
        scale = optimizer.loss_scale_factor or 1  # the optimizer divides what it is given by this
        totals = [gradient + scale * saved.value for gradient, saved in zip(own, accumulators, strict=True)]
        for saved in accumulators:
            saved.assign(tf.zeros(saved.shape, saved.dtype))
        return _summed(replica, totals, weights, tf.constant(1.0))

    updates = tf.equal((calls.value + 1) % optimizer.gradient_accumulation_steps, 0)
    chosen = dict(zip(used, tf.cond(updates, everything, lambda: own), strict=True))
    return [chosen.get(index) for index in range(len(gradients))]


def _sum_before_clipping(replica: Replica, gradients: Sequence[Any], weight: tf.Tensor) -> bool:
    """If the step clips or normalises its gradients itself, makes it do so on their sum, and returns True."""
    ops = tf.compat.v1.get_default_graph().get_operations()
    backward = {op: index for index, op in enumerate(ops) if "gradient_tape/" in op.name}
    later = ops[max(backward.values(), default=len(ops)) + 1 :]
    raw = set(backward)
    for op in ops:  # the tape adds up a weight's gradients outside its name scope
        if op.type == "AddN" and any(each.op in raw for each in op.inputs):
            raw.add(op)
    needed = {each.op for each in tf.nest.flatten(list(gradients), True) if tf.is_symbolic_tensor(each)}
    changes: list[tf.Operation] = []
    for op in reversed(later):
        if op in needed and op not in raw:
            changes.insert(0, op)
            needed.update(each.op for each in op.inputs)
    if not any(op.type in _NONLINEAR_OPS and op.outputs[0].dtype.is_floating for op in changes):
        return False
    own = list({id(each): each for op in changes for each in op.inputs if each.op in raw}.values())
    if not all(isinstance(each, tf.Tensor | None) for each in gradients) or not all(
        each.shape.is_fully_defined() for each in own
    ):
        raise ValueError(
            "The step clips sparse gradients itself, and each replica would clip only its own part. Pass "
            "`clipnorm`, `global_clipnorm` or `clipvalue` to the optimizer instead."
        )
    totals = dict(zip(map(id, own), _summed(replica, own, own, weight), strict=True))
    for op in later:
        for position, tensor in enumerate(list(op.inputs)):
            if id(tensor) in totals and op not in raw:
                _private.replace_input(op, position, totals[id(tensor)])
    return True
