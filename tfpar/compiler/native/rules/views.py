"""Ops that only measure, make or move elements. Most become other strides."""

import math

import numpy as np

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.native import tensors
from tfpar.compiler.native.builder import Builder
from tfpar.compiler.native.rules.base import Item, TensorList, numpy_type, require, rule
from tfpar.compiler.native.tensors import Index, Tensor

MEASURES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}


@rule("Shape ShapeN Size Rank", computes=False)
def _measure(builder: Builder, node: Node, *inputs: Tensor) -> list[Tensor]:
    found = [{"Size": each.size, "Rank": each.rank}.get(node.type, each.shape) for each in inputs]
    return [tensors.constant(np.array(each, numpy_type(node.output.dtype))) for each in found]


@rule("ZerosLike OnesLike", computes=False, takes_all=True)
def _like(builder: Builder, node: Node, x: Item) -> Item:
    if isinstance(x, TensorList):
        return TensorList(tuple(each and tensors.full(each.shape, 0, each.dtype) for each in x.items))
    return tensors.full(x.shape, node.type == "OnesLike", numpy_type(node.output.dtype))


@rule("Fill", computes=False)
def _fill(builder: Builder, node: Node, shape: Tensor, value: Tensor) -> Tensor:
    require(not value.rank)
    return _broadcast_to(builder, node, value, shape)


@rule("BroadcastTo", computes=False)
def _broadcast_to(builder: Builder, node: Node, x: Tensor, shape: Tensor) -> Tensor:
    is_larger = math.prod(shape.integers) > x.size
    return (builder.store(x) if is_larger and x.expression.arguments else x).broadcast(shape.integers)


@rule("Tile", computes=False)
def _tile(builder: Builder, node: Node, x: Tensor, multiples: Tensor) -> Tensor:
    pairs = list(zip(multiples.integers, x.shape, strict=True))
    require(all(times >= 0 for times, _ in pairs))
    x = builder.store(x) if x.expression.arguments else x
    repeated = x.indexed([each for axis, (times, n) in enumerate(pairs) for each in ((times, {}), (n, {axis: 1}))])
    return builder.reshape(repeated, [times * length for times, length in pairs])


@rule("Reshape", computes=False)
def _reshape(builder: Builder, node: Node, x: Tensor, shape: Tensor) -> Tensor:
    lengths, known = shape.integers, math.prod(each for each in shape.integers if each != -1)
    require(lengths.count(-1) <= (known > 0) and min(lengths, default=0) >= -1)
    return _reshaped(builder, x, [x.size // known if each == -1 else each for each in lengths])


def _reshaped(builder: Builder, x: Tensor, shape: list[int]) -> Tensor:
    return x.reshaped(shape) or (
        builder.reshape(x, shape) if x.array is None else tensors.constant(x.array.reshape(shape))
    )


@rule("ExpandDims", computes=False)
def _expand_dims(builder: Builder, node: Node, x: Tensor, axis: Tensor) -> Tensor:
    (place,) = axis.integers
    return x[None].moved(0, place)


@rule("Squeeze", computes=False)
def _squeeze(builder: Builder, node: Node, x: Tensor) -> Tensor:
    axes = list(map(x.axis, node.attr("squeeze_dims") or ())) or [axis for axis, n in enumerate(x.shape) if n == 1]
    return _reshaped(builder, x, [length for axis, length in enumerate(x.shape) if axis not in axes])


@rule("EnsureShape", computes=False)
def _ensure_shape(builder: Builder, node: Node, x: Tensor) -> Tensor:
    require(node.output.shape.is_compatible_with(x.shape))
    return x


@rule("Transpose", computes=False)
def _transpose(builder: Builder, node: Node, x: Tensor, order: Tensor) -> Tensor:
    return x.transposed(order.integers)


@rule("ReverseV2", computes=False)
def _reverse(builder: Builder, node: Node, x: Tensor, axes: Tensor) -> Tensor:
    chosen = list(map(x.axis, axes.integers))
    return x[tuple(slice(None, None, -1 if axis in chosen else 1) for axis in range(x.rank))]


@rule("Slice", computes=False)
def _slice(builder: Builder, node: Node, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    for axis, (start, length, total) in enumerate(zip(begin.integers, size.integers, x.shape, strict=True)):
        x = x.narrowed(axis, start, total - start if length == -1 else length)
    return x


def _key(node: Node, *bounds: Tensor) -> tuple[Index, ...]:
    """A strided slice as Python spells it."""

    def item(index: int, begin: int, end: int, stride: int) -> Index:
        names = "ellipsis", "new_axis", "shrink_axis", "begin", "end"
        is_ellipsis, is_new, is_shrunk, no_begin, no_end = (node.attr(f"{n}_mask", 0) >> index & 1 for n in names)
        span = slice(None if no_begin else begin, None if no_end else end, stride)
        return ... if is_ellipsis else None if is_new else begin if is_shrunk else span

    return tuple(item(index, *each) for index, each in enumerate(zip(*(b.integers for b in bounds), strict=True)))


@rule("StridedSlice", computes=False)
def _strided_slice(builder: Builder, node: Node, x: Tensor, *bounds: Tensor) -> Tensor:
    return x[_key(node, *bounds)]


@rule("StridedSliceGrad")
def _strided_slice_gradient(builder: Builder, node: Node, shape: Tensor, *bounds_and_gradient: Tensor) -> Tensor:
    *bounds, gradient = bounds_and_gradient
    part = (result := tensors.empty(shape.integers, gradient.dtype))[_key(node, *bounds)]
    require(part.shape == gradient.shape)
    if part.size < result.size:
        builder.write(result, 0)
    builder.write(part, gradient)
    return result


@rule("Split", computes=False)
def _split(builder: Builder, node: Node, axis: Tensor, x: Tensor) -> list[Tensor]:
    lengths = np.full(len(node.outputs), x.shape[x.axis(*axis.integers)] // len(node.outputs))
    return _split_v(builder, node, x, tensors.constant(lengths), axis)


@rule("SplitV", computes=False)
def _split_v(builder: Builder, node: Node, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    place, given = x.axis(*axis.integers), sizes.integers
    lengths = [x.shape[place] - sum(given) - 1 if each == -1 else each for each in given]
    require(sum(lengths) == x.shape[place])
    return [x.narrowed(place, sum(lengths[:index]), length) for index, length in enumerate(lengths)]


@rule("Unpack", computes=False)
def _unpack(builder: Builder, node: Node, x: Tensor) -> list[Tensor]:
    x = x.moved(node.attr("axis", 0), 0)
    return [x[index] for index in range(x.shape[0])]


@rule("ConcatV2")
def _concat(builder: Builder, node: Node, *inputs: Tensor) -> Tensor:
    return builder.concatenate(inputs[:-1], *inputs[-1].integers)


@rule("Pack")
def _pack(builder: Builder, node: Node, *inputs: Tensor) -> Tensor:
    return builder.concatenate([each[None].moved(0, node.attr("axis", 0)) for each in inputs], node.attr("axis", 0))


@rule("Pad PadV2")
def _pad(builder: Builder, node: Node, x: Tensor, paddings: Tensor, *filler: Tensor) -> Tensor:
    require(paddings.shape == (x.rank, 2) and min(widths := paddings.integers, default=0) >= 0)
    return builder.pad(x, list(zip(widths[::2], widths[1::2], strict=True)), *filler)
