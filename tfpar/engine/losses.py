"""Makes each replica's loss count for what its rows are worth in the global batch.

A mean over rows needs nothing. Masks, ignored classes, sums and losses over a whole batch do.
"""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfpar import _private
from tfpar.engine import hooks
from tfpar.engine.inventory import Inventory, is_from_keras
from tfpar.engine.replica import Replica, acting_as, current, over, times

_PASSING_OPS = {"Identity", "Cast", "Neg", "Squeeze", "Reshape"}
_thread = threading.local()


def live_losses() -> list[keras.Loss]:
    """Every Keras loss in the process. They have no state, so nobody thinks of listing them in `state`."""
    return [each for each in gc.get_objects() if issubclass(type(each), keras.Loss)]


def loss_hooks(inventory: Inventory, losses: list[keras.Loss]) -> Iterator[hooks.Hook]:
    for loss in losses:
        if type(loss).__call__ is keras.Loss.__call__:
            yield _intercepted(loss)
    for model in inventory.layers:
        if isinstance(model, keras.Model):
            yield hooks.on_replicas(model, _private.ADDED_LOSS, _added_loss)
            yield hooks.on_replicas(model, _private.TOTAL_LOSS_OF_STOCK_STEP, _total_loss)


def gather_nest(replica: Replica, values: Any) -> Any:
    """A loss's or metric's arguments as they would be on one device."""

    def gather(value: Any) -> Any:
        if isinstance(value, tf.RaggedTensor):
            lengths = value.row_lengths()
            return tf.RaggedTensor.from_row_lengths(gather(value.values), replica.gather(lengths), validate=False)
        if not isinstance(value, tf.Tensor):
            return value
        if value.dtype == tf.string:
            return tf.strings.unicode_encode(gather(tf.strings.unicode_decode(value, "UTF-8")), "UTF-8")
        if value.shape.rank == 0:
            return replica.combine(value)
        whole = replica.gather(value)
        if (mask := _private.keras_mask(value)) is not None:
            _private.set_keras_mask(whole, replica.gather(mask))
        return whole

    return tf.nest.map_structure(gather, values)


@contextlib.contextmanager
def _intercepted(loss: keras.Loss) -> Iterator[None]:
    """Python looks `__call__` up on the class, so this one object gets a subclass for a while."""
    original: Any = type(loss)
    loss.__class__ = _subclass(original)
    try:
        yield
    finally:
        loss.__class__ = original


@functools.cache
def _subclass(base: Any) -> type:
    @tf.autograph.experimental.do_not_convert
    def call(self: keras.Loss, *args: Any, **kwargs: Any) -> Any:
        _thread.values = base.call(self, *args, **kwargs)
        return _thread.values

    @tf.autograph.experimental.do_not_convert
    def invoke(self: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        replica = current()
        with acting_as(None):  # a loss that this one calls is part of it
            value = base.__call__(self, y_true, y_pred, sample_weight)
            if replica is None:
                return value
            values = tf.convert_to_tensor(_thread.values) if not tf.is_tensor(_thread.values) else _thread.values
            if values.shape.rank == 0 and replica.is_piece and sample_weight is None:
                for reduction, part in ("Mean", replica.share), ("Sum", tf.constant(1.0)):
                    if _reduces_rows(values, reduction) and _keeps_rows_apart(values, y_true, y_pred):
                        return over(times(value, part), replica.weight)
            if values.shape.rank == 0 or _pairs_rows(self):
                # Nothing says how it combined its rows, so every replica computes it on all of them.
                whole = base.__call__(self, *gather_nest(replica, (y_true, y_pred, sample_weight)))
                return whole if replica.options.reduction == "mean" else whole * tf.cast(replica.share, whole.dtype)
        part = _part_of_whole(replica, self, values, y_true, y_pred, sample_weight)
        return value if part is None else over(times(value, part), replica.weight)

    return type(base.__name__, (base,), {"call": call, "__call__": invoke, "__module__": base.__module__})


def _pairs_rows(loss: keras.Loss) -> bool:
    """Of Keras's own losses with a value for each row, only Circle looks at the other rows."""
    return getattr(loss, "fn", None) is keras.losses.circle and loss.reduction not in (None, "none")


def _part_of_whole(
    replica: Replica, loss: keras.Loss, values: Any, y_true: Any, y_pred: Any, sample_weight: Any
) -> tf.Tensor | None:
    """The factor with which this replica's value adds to the global loss; None if that is `replica.weight`."""
    if loss.reduction in (None, "none"):
        return None
    if loss.reduction == "sum":
        return tf.constant(1.0)
    masks = [mask for mask in map(_private.keras_mask, (y_pred, values)) if mask is not None]
    counted = [tf.cast(mask, tf.float32) for mask in masks]
    if loss.reduction == "mean_with_sample_weight" and sample_weight is not None:
        counted.append(tf.cast(sample_weight, tf.float32))
    if counted:
        # Keras lines up a weight and a mask that differ by a last axis of size one.
        rank = min(each.shape.rank for each in counted if each.shape.rank) if len(counted) > 1 else None
        counted = [
            each[..., 0] if rank and each.shape.rank == rank + 1 and each.shape[-1] == 1 else each for each in counted
        ]
        divisor = tf.reduce_sum(functools.reduce(tf.multiply, counted))
    else:
        divisor = tf.cast(tf.size(values), tf.float32)
        stock = is_from_keras(getattr(loss, "fn", loss))
        if stock and isinstance(y_true, tf.Tensor) and any(y_true is leaf for leaf in tf.nest.flatten(replica.batch)):
            return None if replica.options.reduction == "mean" else replica.share
    own = tf.stop_gradient(tf.where(replica.has_rows, divisor, 0.0))
    return tf.math.divide_no_nan(own, replica.total_of(own))


def _added_loss(replica: Replica, original: Callable[..., Any], loss: Any) -> Any:
    """Keras sums what `add_loss` was given. A sum over rows must not be averaged over replicas."""
    value = original(loss)
    per_row = tf.is_symbolic_tensor(loss) and bool(loss.shape.rank) and _counts_rows(loss)
    if per_row or _reduces_rows(loss, "Sum"):
        return over(value, replica.weight)
    return value if replica.options.reduction == "mean" else over(times(value, replica.share), replica.weight)


def _counts_rows(tensor: tf.Tensor) -> bool:
    """Whether the first axis is the batch's: unlike a weight's, its length is not known in advance."""
    return not tensor.shape.rank or tensor.shape[0] is None


def _reduces_rows(tensor: Any, reduction: str) -> bool:
    """Whether a scalar is linear in reductions over rows that are all of one op type, "Sum" or "Mean"."""
    if not tf.is_symbolic_tensor(tensor):
        return False
    op, inputs = tensor.op, list(tensor.op.inputs)
    if op.type in _PASSING_OPS or (op.type in ("Sum", "Mean") and inputs[0].shape.rank == 0):
        return _reduces_rows(inputs[0], reduction)
    if op.type == reduction:
        return tensor.shape.rank == 0 and _counts_rows(inputs[0])
    if op.type in ("AddV2", "Sub", "AddN"):
        varying = [each for each in inputs if tf.get_static_value(each) is None]
        return bool(varying) and all(_reduces_rows(each, reduction) for each in varying)
    if op.type in ("Mul", "RealDiv", "DivNoNan"):
        orders = [inputs, inputs[::-1]] if op.type == "Mul" else [inputs]
        return any(_reduces_rows(a, reduction) and tf.get_static_value(b) is not None for a, b in orders)
    return False


def _keeps_rows_apart(loss: tf.Tensor, *arguments: Any) -> bool:
    """Whether nothing on the way from a loss's arguments selects rows, pairs them, or uses a value of all of them."""
    tensors = [each for each in tf.nest.flatten(arguments, expand_composites=True) if tf.is_symbolic_tensor(each)]
    open_axes = max((each.shape.as_list().count(None) for each in tensors if each.shape.rank), default=1)
    rows = {id(each) for each in tensors}
    reduced: set[int] = set()
    for op in loss.graph.get_operations():
        inputs = set(map(id, op.inputs))
        for output in op.outputs if not (rows | reduced).isdisjoint(inputs) and op.type != "Shape" else ():
            by_row = output.shape.rank != 0 and _counts_rows(output)
            paired = bool(output.shape.rank) and output.shape.as_list().count(None) > open_axes
            if op.type == "Where" or paired or (by_row and not reduced.isdisjoint(inputs)):
                return False
            (rows if by_row else reduced).add(id(output))
        if op is loss.op:
            break
    return True


def _total_loss(replica: Replica, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With reduction="none", Keras's own step takes the gradient of the rows' sum."""
    loss = original(*args, **kwargs)
    return replica.counted_in_full(loss) if loss.shape.rank else loss
