"""Ops that join, cut, pad or repeat along an axis, which may be the divided one."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfpar.compiler.ir import lengths, ops
from tfpar.compiler.ir.graph import Node
from tfpar.compiler.ir.lengths import Length, quotient
from tfpar.compiler.spmd.placements import Sharded
from tfpar.compiler.spmd.rules.base import Dims, Plan, Rule, axis_in, rule
from tfpar.compiler.spmd.rules.signatures import Signature, labels_of, natural, without


def micro_batches_of(placement: Sharded, sizes: Sequence[Length]) -> list[Sharded] | None:
    """The layouts of consecutive pieces, if each is made of whole segments."""
    bounds = [0, *itertools.accumulate(sizes)]
    cuts = [placement.cut(begin, end) for begin, end in itertools.pairwise(bounds)]
    return [cut[0] for cut in cuts if cut] if all(cuts) else None


def joined(pieces: Sequence[Sharded]) -> Sharded:
    return Sharded.of(pieces[0].axis, [segment for piece in pieces for segment in piece.segments])


@dataclasses.dataclass
class _Concat(Rule):
    axis: int
    across: Signature  # for the other axes

    def dims(self, node: Node) -> Any:
        return self.across.dims(node)

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if placement.axis != self.axis:
            return self.across.from_input(node, index, placement)
        sizes = [value.dims[self.axis] for value in node.inputs[:-1]]
        pieces = [placement if size == placement.total else placement.fitted_to(size) for size in sizes]
        return self._plan(node, pieces) if all(piece.segments for piece in pieces) else None

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if placement.axis != self.axis:
            return self.across.from_output(node, index, placement)
        pieces = micro_batches_of(placement, [value.dims[self.axis] for value in node.inputs[:-1]])
        return self._plan(node, pieces) if pieces else None

    def _plan(self, node: Node, pieces: list[Sharded]) -> Plan:
        return Plan.of(node, dict(enumerate(pieces)), joined(pieces))


@rule("ConcatV2")
def concat(node: Node) -> Rule | None:
    *values, axis_value = node.inputs
    labels = labels_of(values[0].rank)
    axis = axis_in(axis_value, len(labels))
    if axis is None or any(value.rank != len(labels) for value in values):
        return None
    total = lengths.total(value.dims[axis] for value in values)
    return _Concat(axis, Signature([labels] * len(values), [labels], whole=[axis], known={axis: total}))


@dataclasses.dataclass
class _Split(Rule):
    source: int
    axis: int
    sizes: list[Any]

    def dims(self, node: Node) -> Any:
        return [without(node.inputs[self.source].dims, [self.axis], [size]) for size in self.sizes]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if index != self.source:
            return None
        if placement.axis != self.axis:
            return Plan.of(node, {index: placement}, *[placement] * len(self.sizes))
        pieces = None if None in self.sizes else micro_batches_of(placement, self.sizes)

        def split(*inputs: tf.Tensor) -> Any:
            return tf.split(inputs[index], tf.stack(inputs[len(node.inputs) :]), self.axis, len(self.sizes))

        if pieces is None:
            return None
        return Plan.of(node, {index: placement}, *pieces, function=split, lengths=[each.length for each in pieces])

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        return None if placement.axis == self.axis else self.from_input(node, self.source, placement)


@rule("Split SplitV")
def split(node: Node) -> Rule | None:
    source = int(node.type == "Split")
    dims, count = node.inputs[source].dims, len(node.outputs)
    axis = axis_in(node.inputs[0 if source else 2], len(dims))
    if axis is None:
        return None
    asked: Any = [quotient(dims[axis], count)] * count if source else node.inputs[1].lengths()
    asked = asked or [None] * count
    sizes = [None if size is None else natural(size) for size in asked]
    if sizes.count(None) == 1 and -1 in asked:
        sizes[sizes.index(None)] = dims[axis] - lengths.total(size for size in sizes if size is not None)
    return _Split(source, axis, sizes)


@dataclasses.dataclass
class _Slice(Rule):
    begins: list[Length]
    sizes: list[Length]

    def dims(self, node: Node) -> Any:
        rest = (length - begin for length, begin in zip(node.inputs[0].dims, self.begins, strict=True))
        return [[left if size == -1 else natural(size) for size, left in zip(self.sizes, rest, strict=True)]]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        axis = placement.axis
        cut = None if index else placement.cut(self.begins[axis], self.begins[axis] + node.output.dims[axis])
        if cut is None:
            return None
        piece, start = cut
        return Plan(
            [placement, Dims.replacing(self.begins, axis, start), Dims.replacing(self.sizes, axis, piece.length)],
            [piece],
        )

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        return self.from_input(node, 0, placement) if node.inputs[0].dims[placement.axis] == placement.total else None


@rule("Slice")
def slice_rule(node: Node) -> Rule | None:
    begins, sizes = (value.lengths() for value in node.inputs[1:])
    return _Slice(begins, sizes) if begins and sizes and len(begins) == len(sizes) == node.inputs[0].rank else None


@dataclasses.dataclass
class _Pad(Rule):
    widths: list[Length]  # before and after each axis

    def dims(self, node: Node) -> Any:
        return [[length + lengths.total(self._around(axis)) for axis, length in enumerate(node.inputs[0].dims)]]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        before, after = (placement.fitted_to(width) for width in self._around(placement.axis))
        return None if index else self._plan(node, [before, placement, after])

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        before, after = self._around(placement.axis)
        sizes = [before, node.inputs[0].dims[placement.axis], after]
        pieces = micro_batches_of(placement, [size for size in sizes if size != 0])
        if pieces is None:
            return None
        return self._plan(node, [pieces.pop(0) if size != 0 else Sharded(placement.axis, ()) for size in sizes])

    def _around(self, axis: int) -> list[Length]:
        return self.widths[2 * axis : 2 * axis + 2]

    def _plan(self, node: Node, pieces: list[Sharded]) -> Plan | None:
        before, source, after = pieces
        if node.type == "MirrorPad" and (before.segments or after.segments):
            return None
        widths = (*self.widths[: 2 * source.axis], before.length, after.length, *self.widths[2 * source.axis + 2 :])
        return Plan.of(node, {0: source, 1: Dims(widths)}, joined(pieces), needs_rows=node.type == "MirrorPad")


@rule("Pad PadV2 MirrorPad")
def pad(node: Node) -> Rule | None:
    widths = node.inputs[1].lengths()
    return _Pad(widths) if widths and len(widths) == 2 * node.inputs[0].rank else None


@rule("MirrorPadGrad")
def mirror_pad_gradient(node: Node) -> Rule | None:
    widths, dims = node.inputs[1].lengths(), node.inputs[0].dims
    if not widths:
        return None
    known: dict[Any, Any] = {axis: length - widths[2 * axis] - widths[2 * axis + 1] for axis, length in enumerate(dims)}
    padded = [axis for axis, length in enumerate(dims) if known[axis] != length]
    return Signature([list(known)], [list(known)], whole=padded, known=known, needs_rows=True)


@dataclasses.dataclass
class _Tile(Rule):
    times: list[Length]

    def dims(self, node: Node) -> Any:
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

    def dims(self, node: Node) -> Any:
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
