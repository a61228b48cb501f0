"""Slices: the gradient of those that lie side by side, such as a recurrent layer's gates, and their update."""

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.ir.patterns import Const, Op, rewrite

_BOUNDS = Const("begin"), Const("end"), Const("strides")
_PADDED = Op("StridedSliceGrad", "_", *_BOUNDS, "gradient", new_axis_mask=0, shrink_axis_mask=0)


@rewrite(Op("AddN", _PADDED, Op("StridedSliceGrad")))
def join_slice_gradients(new: NewOps, node: Node) -> Value | None:
    """AddN(StridedSliceGrad(a), StridedSliceGrad(b), ...) -> ConcatV2(a, b, ...), if the slices cover an axis."""
    if not all(spans := list(map(_span, node.inputs))):
        return None
    axes, starts, stops, gradients = zip(*sorted(spans, key=lambda span: span[:3]), strict=True)
    is_covered = len(set(axes)) == 1 and (*starts, node.inputs[0].shape[axes[0]]) == (0, *stops)
    return new("ConcatV2", *gradients, axes[0], N=len(gradients)) if is_covered else None


def _span(padded: Value) -> tuple[int, int, int, Value] | tuple[()]:
    """The one axis that was sliced, the slice's start and stop, and its gradient."""
    found, node = _PADDED.match(padded.node), padded.node
    if not found or padded.shape.rank is None or set(found["strides"]) != {1}:
        return ()
    cuts, skipped = [], 0
    for index, (begin, end) in enumerate(zip(found["begin"], found["end"], strict=True)):
        no_begin, no_end, is_ellipsis = (node.attr(f"{n}_mask", 0) >> index & 1 for n in ("begin", "end", "ellipsis"))
        if is_ellipsis:
            skipped = padded.shape.rank - len(found["begin"])
        elif not (no_begin and no_end):
            cuts.append((index + skipped, slice(None if no_begin else begin, None if no_end else end)))
    if len(cuts) != 1 or padded.shape[cuts[0][0]] is None:
        return ()
    axis, cut = cuts[0]
    start, stop, _ = cut.indices(padded.shape[axis])
    return (axis, start, stop, found["gradient"]) if start < stop else ()


@rewrite(Op("XlaDynamicUpdateSlice", where=lambda node: node.inputs[0].shape.rank))
def update_slices_in_place(new: NewOps, node: Node) -> Value:
    """Outside a cluster, XLA would compile that op by itself for each shape, and copy the tensor."""
    return new("UpdateSlice", *node.inputs)


@ops.kernel("UpdateSlice")
def _update_slice(node: Node, whole: tf.Tensor, update: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    size = tf.shape(update, start.dtype)
    start = tf.maximum(tf.minimum(start, tf.shape(whole, start.dtype) - size), 0)
    ones = tf.ones(node.inputs[0].shape.rank, start.dtype)
    return tf.raw_ops.TensorStridedSliceUpdate(input=whole, begin=start, end=start + size, strides=ones, value=update)
