"""Ops that join, cut, pad or repeat along an axis, which may be the sharded one."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfpar.compiler.ir import lengths, ops
from tfpar.compiler.ir.graph import Node
from tfpar.compiler.ir.lengths import Length, quotient
from tfpar.compiler.spmd.placements import REPLICATED, Sharded
from tfpar.compiler.spmd.rules.base import Dims, OutputDims, Plan, Rule, Wanted, axis_in, rule
from tfpar.compiler.spmd.rules.signatures import Known, Signature, labels_of, natural, without


def _sliced(placement: Sharded, sizes: Sequence[Length]) -> list[Sharded] | None:
    """The placements of consecutive slices, unless one would cut through a segment."""
    bounds = [0, *itertools.accumulate(sizes)]
    cuts = [placement.cut(begin, end) for begin, end in itertools.pairwise(bounds)]
    return [cut[0] for cut in cuts if cut] if all(cuts) else None


def _joined(slices: Sequence[Sharded]) -> Sharded:
    return Sharded.of(slices[0].axis, [segment for each in slices for segment in each.segments])


class _Concat(Signature):
    """The signature covers the other axes. Along the joined one, the output has its inputs' segments in a row."""

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if placement.axis not in self.unsharded:
            return super().from_input(node, index, placement)
        sizes = [value.dims[placement.axis] for value in node.inputs[:-1]]
        slices = [placement if size == placement.total else placement.fitted_to(size) for size in sizes]
        return Plan([*slices, REPLICATED], [_joined(slices)]) if all(each.segments for each in slices) else None

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if placement.axis not in self.unsharded:
            return super().from_output(node, index, placement)
        slices = _sliced(placement, [value.dims[placement.axis] for value in node.inputs[:-1]])
        return Plan([*slices, REPLICATED], [_joined(slices)]) if slices else None


@rule("ConcatV2")
def concat(node: Node) -> Rule | None:
    *values, axis_value = node.inputs
    labels = labels_of(values[0].rank)
    axis = axis_in(axis_value, len(labels))
    if axis is None or any(value.rank != len(labels) for value in values):
        return None
    total = sum(value.dims[axis] for value in values)
    return _Concat([labels] * len(values), [labels], unsharded=[axis], known={axis: total})


@dataclasses.dataclass
class _Split(Rule):
    source: int
    axis: int
    sizes: list[Any]  # a length, or None, for each output

    def dims(self, node: Node) -> OutputDims:
        return [without(node.inputs[self.source].dims, [self.axis], [size]) for size in self.sizes]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if index != self.source:
            return None
        if placement.axis != self.axis:
            return Plan.of(node, {index: placement}, *[placement] * len(self.sizes))
        if None in self.sizes or (slices := _sliced(placement, self.sizes)) is None:
            return None

        def split(*inputs: tf.Tensor) -> list[tf.Tensor]:
            return tf.split(inputs[index], tf.stack(inputs[len(node.inputs) :]), self.axis, len(self.sizes))

        return Plan.of(node, {index: placement}, *slices, function=split, lengths=[each.length for each in slices])

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        return None if placement.axis == self.axis else self.from_input(node, self.source, placement)


@rule("Split SplitV")
def split(node: Node) -> Rule | None:
    source = int(node.type == "Split")
    dims, count = node.inputs[source].dims, len(node.outputs)
    axis = axis_in(node.inputs[0 if source else 2], len(dims))
    if axis is None:
        return None
    asked = ([quotient(dims[axis], count)] * count if source else node.inputs[1].lengths()) or [None] * count
    sizes = [None if size is None else natural(size) for size in asked]
    if sizes.count(None) == 1 and -1 in asked:
        sizes[sizes.index(None)] = dims[axis] - sum(size for size in sizes if size is not None)
    return _Split(source, axis, sizes)


@dataclasses.dataclass
class _Slice(Rule):
    begins: list[Length]
    sizes: list[Length]

    def dims(self, node: Node) -> OutputDims:
        rest = (length - begin for length, begin in zip(node.inputs[0].dims, self.begins, strict=True))
        return [[left if size == -1 else natural(size) for size, left in zip(self.sizes, rest, strict=True)]]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        axis = placement.axis
        cut = None if index else placement.cut(self.begins[axis], self.begins[axis] + node.output.dims[axis])
        if cut is None:
            return None
        output, start = cut
        begins, sizes = Dims.replacing(self.begins, axis, start), Dims.replacing(self.sizes, axis, output.length)
        return Plan([placement, begins, sizes], [output])

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        return self.from_input(node, 0, placement) if node.inputs[0].dims[placement.axis] == placement.total else None


@rule("Slice")
def slice_rule(node: Node) -> Rule | None:
    begins, sizes = (value.lengths() for value in node.inputs[1:])
    return _Slice(begins, sizes) if begins and sizes and len(begins) == len(sizes) == node.inputs[0].rank else None


@rule("XlaDynamicUpdateSlice")
def update_slice(node: Node) -> Rule:
    """Keras's `slice_update`. Along an axis that the update fills, the op moves any start to 0, in a shard too."""
    whole, update, _ = node.inputs
    labels = labels_of(whole.rank)
    filled = [axis if whole.dims[axis] == update.dims[axis] else None for axis in labels]
    return Signature([labels, filled], [labels], unsharded=[axis for axis in labels if filled[axis] is None])


@dataclasses.dataclass
class _Pad(Rule):
    widths: list[Length]  # before and after each axis

    def dims(self, node: Node) -> OutputDims:
        return [[length + sum(self._around(axis)) for axis, length in enumerate(node.inputs[0].dims)]]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        before, after = (placement.fitted_to(width) for width in self._around(placement.axis))
        return None if index else self._plan(node, [before, placement, after])

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        before, after = self._around(placement.axis)
        sizes = [before, node.inputs[0].dims[placement.axis], after]
        slices = _sliced(placement, [size for size in sizes if size != 0])
        if slices is None:
            return None
        return self._plan(node, [slices.pop(0) if size != 0 else Sharded(placement.axis, ()) for size in sizes])

    def _around(self, axis: int) -> list[Length]:
        return self.widths[2 * axis : 2 * axis + 2]

    def _plan(self, node: Node, slices: list[Sharded]) -> Plan | None:
        before, source, after = slices
        if node.type == "MirrorPad" and (before.segments or after.segments):
            return None
        widths = (*self.widths[: 2 * source.axis], before.length, after.length, *self.widths[2 * source.axis + 2 :])
        return Plan.of(node, {0: source, 1: Dims(widths)}, _joined(slices), needs_rows=node.type == "MirrorPad")


@rule("Pad PadV2 MirrorPad")
def pad(node: Node) -> Rule | None:
    widths = node.inputs[1].lengths()
    return _Pad(widths) if widths and len(widths) == 2 * node.inputs[0].rank else None


@rule("MirrorPadGrad")
def mirror_pad_gradient(node: Node) -> Rule | None:
    widths, dims = node.inputs[1].lengths(), node.inputs[0].dims
    if not widths:
        return None
    known: Known = {axis: length - widths[2 * axis] - widths[2 * axis + 1] for axis, length in enumerate(dims)}
    padded = [axis for axis, length in enumerate(dims) if known[axis] != length]
    return Signature([list(known)], [list(known)], unsharded=padded, known=known, needs_rows=True)


@dataclasses.dataclass
class _Tile(Rule):
    times: list[Length]

    def dims(self, node: Node) -> OutputDims:
        return [[length * times for length, times in zip(node.inputs[0].dims, self.times, strict=True)]]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        times, (first, *others) = self.times[placement.axis], placement.segments
        if others:
            output = Sharded.of(placement.axis, placement.segments * times if isinstance(times, int) else ())
        else:
            output = Sharded.of(placement.axis, [first._replace(outer=first.outer * times)])
        return Plan.of(node, {0: placement}, output) if output.segments and not index else None

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        length = node.inputs[0].dims[placement.axis]
        if length == 1:
            return Plan.of(node, {1: Dims.replacing(self.times, placement.axis, placement.length)}, placement)
        plan = self.from_input(node, 0, placement if self.times[placement.axis] == 1 else placement.fitted_to(length))
        return plan if plan and plan.outputs == [placement] else None


@rule("Tile")
def tile(node: Node) -> Rule | None:
    times = node.inputs[1].lengths()
    return _Tile(times) if times and len(times) == node.inputs[0].rank else None


@dataclasses.dataclass
class _Batched(Rule):
    """SpaceToBatchND and its inverse, which dilated convolutions use: blocks of the image become copies of the rows."""

    blocks: int
    is_inverse: bool

    def dims(self, node: Node) -> OutputDims:
        rows, *others = node.inputs[0].dims
        return [[quotient(rows, self.blocks) if self.is_inverse else rows * self.blocks, *[None] * len(others)]]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if index or placement.axis or len(placement.segments) > 1:
            return None
        (segment,) = placement.segments
        outer = quotient(segment.outer, self.blocks) if self.is_inverse else segment.outer * self.blocks
        if outer is None:
            return None
        output = Sharded(0, (segment._replace(outer=outer),))

        def rearrange(tensor: tf.Tensor, blocks: tf.Tensor, edges: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
            spare = tf.cast(tf.equal(rows, 0), tf.int32) * (self.blocks if self.is_inverse else 1)
            (result,) = ops.run_op(node, [ops.pad_along(tensor, 0, 0, spare), blocks, edges])
            return result[:rows]

        return Plan.of(node, {0: placement}, output, function=rearrange, lengths=[output.length])


@rule("SpaceToBatchND BatchToSpaceND")
def space_to_batch(node: Node) -> Rule | None:
    blocks = node.inputs[1].constants()
    return _Batched(math.prod(blocks), node.type == "BatchToSpaceND") if blocks else None


class _Span(NamedTuple):
    """What a strided slice takes of one axis."""

    position: int | None  # in the index; None for an axis that is taken in full
    output_axis: int | None
    bounds: tuple[Length, Length] | None  # None for unknown


@dataclasses.dataclass
class _StridedSlice(Rule):
    """Python's indexing, `x[a:b, ..., None]`, of a tensor of `shape`; also its gradient and its update."""

    shape: Sequence[Length]
    spans: list[_Span]
    slice_dims: list[Length | None]

    def dims(self, node: Node) -> OutputDims:
        return [self.slice_dims if node.type == "StridedSlice" else self.shape]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if index == 4:
            return self._from_slice(node, placement)
        return self._plan(node, placement) if index == 0 and node.type != "StridedSliceGrad" else None

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if node.type != "StridedSlice":
            return self._plan(node, placement)
        plan = self._from_slice(node, placement)
        source = plan and plan.inputs[0]
        return plan if isinstance(source, Sharded) and source.total == placement.total else None

    def _from_slice(self, node: Node, sliced: Sharded) -> Plan | None:
        for axis, (_, output_axis, bounds) in enumerate(self.spans):
            if output_axis == sliced.axis and bounds and bounds[1] - bounds[0] == sliced.total:
                before, after = sliced.fitted_to(bounds[0]), sliced.fitted_to(self.shape[axis] - bounds[1])
                return self._plan(node, _joined([before, sliced, after]).on(axis))
        return None

    def _plan(self, node: Node, placement: Sharded) -> Plan | None:
        position, output_axis, bounds = self.spans[placement.axis]
        if output_axis is None or bounds is None:
            return None
        cut = (placement, 0) if bounds == (0, placement.total) else placement.cut(*bounds)
        if cut is None:
            return None
        sliced, start = cut[0].on(output_axis), cut[1]
        inputs: dict[int, Wanted] = {0: placement, 4: sliced}
        if position is not None:
            for index, bound in (1, start), (2, start + sliced.length):
                inputs[index] = Dims.replacing(node.inputs[index].lengths() or (), position, bound)
        if node.type == "StridedSliceGrad":
            inputs[0] = Dims.replacing(self.shape, placement.axis, placement.length)
        elif node.type == "TensorStridedSliceUpdate" and node.inputs[4].dims != tuple(self.slice_dims):
            return None  # the update is broadcast
        return Plan.of(node, inputs, sliced if node.type == "StridedSlice" else placement)


@rule("StridedSlice StridedSliceGrad TensorStridedSliceUpdate")
def strided_slice(node: Node) -> Rule | None:
    shape = node.inputs[0].lengths() if node.type == "StridedSliceGrad" else node.inputs[0].dims
    begins, ends, strides = (value.lengths() for value in node.inputs[1:4])
    if shape is None or begins is None or ends is None or strides is None:
        return None

    def marked(mask: str) -> list[bool]:
        return [bool(node.attr(f"{mask}_mask", 0) >> position & 1) for position in range(len(begins) + 1)]

    ellipsis, new, shrinks, from_start, to_end = map(marked, ("ellipsis", "new_axis", "shrink_axis", "begin", "end"))
    ellipsis[-1] = not any(ellipsis)
    skipped = len(shape) - sum(not (ellipsis[position] or new[position]) for position in range(len(begins)))
    spans: list[_Span] = []
    dims: list[Length | None] = []
    for position in range(len(begins) + ellipsis[-1] if skipped >= 0 else 0):
        if ellipsis[position]:
            for length in shape[len(spans) : len(spans) + skipped]:
                spans.append(_Span(None, len(dims), (0, length)))
                dims.append(length)
        elif new[position]:
            dims.append(1)
        elif shrinks[position]:
            spans.append(_Span(position, None, None))
        else:
            length, stride, is_open = shape[len(spans)], strides[position], from_start[position] and to_end[position]
            begin = 0 if from_start[position] else _bound(begins[position], length)
            end = length if to_end[position] else _bound(ends[position], length)
            is_proved = begin is not None and end is not None and stride == 1 and lengths.is_natural(end - begin)
            spans.append(_Span(None if is_open else position, len(dims), (begin, end) if is_proved else None))
            dims.append(end - begin if is_proved else length if is_open and stride == -1 else None)
    return _StridedSlice(shape, spans, dims) if len(spans) == len(shape) else None


def _bound(index: Length, length: Length) -> Any:
    """The index counted from the start, if it provably lies within the axis."""
    bound = index + length if isinstance(index, int) and index < 0 else index
    return bound if lengths.is_natural(bound) and lengths.is_natural(length - bound) else None
