"""The gradient of slices that lie side by side, such as a recurrent layer's gates."""

import functools

import tensorflow as tf

from tfpar.compiler.ir.graph import Graph, Value
from tfpar.compiler.ir.patterns import constant_of, is_plain, source


def join_gradients(graph: Graph) -> None:
    """Each slice's gradient is padded with zeros, and all are added. If they cover an axis, that is a concatenation."""
    for node in graph.walk():
        if is_plain(node, "AddN") and all(spans := [_span(value) for value in node.inputs]):
            spans.sort(key=lambda span: span[:3])
            axes, starts, stops, parts = zip(*spans, strict=True)
            if len(set(axes)) == 1 and (*starts, node.inputs[0].shape[axes[0]]) == (0, *stops):
                node.type, node.inputs, node.attrs = "ConcatV2", list(parts), {}
                node.function = functools.partial(_joined, axes[0])


def _span(padded: Value) -> tuple[int, int, int, Value] | tuple[()]:
    """The one axis that was sliced, the slice's start and stop, and its gradient."""
    node = source(padded, "StridedSliceGrad")
    if node is None or padded.shape.rank is None or node.attr("new_axis_mask", 0) or node.attr("shrink_axis_mask", 0):
        return ()
    begin, end, strides = map(constant_of, node.inputs[1:4])
    if None in (begin, end, strides) or set(strides) != {1}:
        return ()
    found, skipped = [], 0
    for index, bounds in enumerate(zip(begin, end, strict=True)):
        is_open = [node.attr(name, 0) >> index & 1 for name in ("begin_mask", "end_mask", "ellipsis_mask")]
        if is_open[2]:
            skipped = padded.shape.rank - len(begin)
        elif not all(is_open[:2]):
            found.append((index + skipped, slice(*(None if o else b for b, o in zip(bounds, is_open, strict=False)))))
    if len(found) != 1 or padded.shape[found[0][0]] is None:
        return ()
    axis, cut = found[0]
    start, stop, _ = cut.indices(padded.shape[axis])
    return (axis, start, stop, node.inputs[4]) if start < stop else ()


def _joined(axis: int, *parts: tf.Tensor) -> tf.Tensor:
    return tf.concat(parts, axis)
