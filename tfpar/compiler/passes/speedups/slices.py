"""The gradient of slices that lie side by side, such as a recurrent layer's gates."""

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
