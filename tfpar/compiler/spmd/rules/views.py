"""Ops that give the same elements in another shape, or fill a shape."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfpar.compiler.ir import lengths
from tfpar.compiler.ir.graph import Node
from tfpar.compiler.ir.lengths import Length, quotient
from tfpar.compiler.spmd.placements import Segment, Sharded
from tfpar.compiler.spmd.rules.base import Dims, OutputDims, Plan, Rule, axes_in, axis_in, rule
from tfpar.compiler.spmd.rules.signatures import Labels, ShapeOf, Signature, labels_of, natural, without


@rule("Reshape")
@dataclasses.dataclass
class Reshape(Rule):
    node: Node

    def dims(self, node: Node) -> OutputDims:
        shape = node.inputs[1].lengths()
        if shape is None:
            return []
        dims = [natural(length) for length in shape]
        if dims.count(None) == 1 and -1 in shape and node.inputs[0].dims is not None:
            others = math.prod(length for length in dims if length is not None)
            dims[dims.index(None)] = quotient(math.prod(node.inputs[0].dims), others)
        return [dims]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        output = None if index else regrouped(placement, node.inputs[0].dims, node.output.dims or ())
        return self._plan(placement, output) if output else None

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        source = regrouped(placement, node.output.dims, node.inputs[0].dims)
        return self._plan(source, placement) if source else None

    def _plan(self, source: Sharded, output: Sharded) -> Plan | None:
        shape, dims = self.node.inputs[1].lengths(), self.node.output.dims
        if shape is None:
            return None
        # A length that only this op's output shows cannot be computed before it.
        is_new = [any(each.source is self.node.output for each in lengths.symbols([length])) for length in dims]
        if is_new[output.axis] or (any(is_new) and source.segments != output.segments):
            return None
        local = [asked if new else length for asked, length, new in zip(shape, dims, is_new, strict=True)]
        return Plan([source, Dims.replacing(local, output.axis, output.length)], [output])


def regrouped(placement: Sharded, old: Sequence[Length], new: Sequence[Length]) -> Sharded | None:
    """The placement of the same shard after a reshape, if its rows end up within one axis."""
    before, after = math.prod(old[: placement.axis]), math.prod(old[placement.axis + 1 :])
    for axis, length in enumerate(new):
        repeats, rest = math.prod(new[:axis]), math.prod(new[axis + 1 :])
        if len(placement.segments) == 1:
            outer, rows, inner = placement.segments[0]
            # The sizes are equal, so any two of the three factors prove the third.
            above, below = quotient(before * outer, repeats), quotient(inner * after, rest)
            choices: list[list[Any]] = [
                [(above, rows, None if above is None else quotient(length, above * rows))],
                [(None if below is None else quotient(length, rows * below), rows, below)],
            ]
        else:
            widened = [(outer, rows, quotient(inner * after, rest)) for outer, rows, inner in placement.segments]
            choices = [widened] * (repeats == before)
        for segments in choices:
            if not any(None in segment for segment in segments):
                found = Sharded.of(axis, (Segment(*segment) for segment in segments))
                if found.segments and found.total == length:
                    return found
    return None


@rule("Transpose ConjugateTranspose")
def transpose(node: Node) -> Rule | None:
    order = axes_in(node.inputs[1], node.inputs[0].rank)
    return None if order is None else Signature([labels_of(node.inputs[0].rank)], [order])


@rule("ExpandDims")
def expand(node: Node) -> Rule | None:
    labels = labels_of(node.inputs[0].rank)
    axis = axis_in(node.inputs[1], len(labels) + 1)
    return None if axis is None else _with_new_axis([labels], axis, 1)


@rule("Pack")
def stack(node: Node) -> Rule:
    labels = labels_of(node.inputs[0].rank)
    return _with_new_axis([labels] * len(node.inputs), node.attr("axis", 0) % (len(labels) + 1), len(node.inputs))


def _with_new_axis(inputs: Sequence[Labels], axis: int, length: int) -> Rule:
    return Signature(inputs, [[*inputs[0][:axis], "new", *inputs[0][axis:]]], unsharded=["new"], known={"new": length})


@rule("Unpack")
def unstack(node: Node) -> Rule:
    labels = labels_of(node.inputs[0].rank)
    return Signature([labels], [without(labels, [node.attr("axis", 0) % len(labels)])] * len(node.outputs))


@rule("Squeeze")
def squeeze(node: Node) -> Rule | None:
    """Without axes it drops whichever have length 1, and a shard's may where the global tensor's does not."""
    source = node.inputs[0]
    axes = [axis % source.rank for axis in node.attr("squeeze_dims", [])]
    if not axes and not all(isinstance(length, int) for length in source.dims):
        return None
    axes = axes or [axis for axis, length in enumerate(source.dims) if length == 1]

    def adapt(plan: Plan, *_: object) -> Plan:
        return dataclasses.replace(plan, function=lambda tensor: tf.squeeze(tensor, axes) if axes else tensor)

    return Signature([labels_of(source.rank)], [without(labels_of(source.rank), axes)], adapt=adapt)


@rule("Fill Empty")
def fill(node: Node) -> Rule | None:
    shape = node.inputs[0].lengths()
    return None if shape is None else Signature([ShapeOf(labels_of(len(shape)))], [labels_of(len(shape))])


@rule("BroadcastTo")
def broadcast_to(node: Node) -> Rule | None:
    dims, shape = node.inputs[0].dims, node.inputs[1].lengths()
    if shape is None or len(shape) < len(dims):
        return None
    labels, extra = labels_of(len(shape)), len(shape) - len(dims)
    kept = [None if length == 1 != shape[axis] else axis for axis, length in enumerate(dims, extra)]
    loose = [axis for axis, length in enumerate(dims, extra) if length not in (1, shape[axis])]
    return Signature([kept, ShapeOf(labels)], [labels], known=dict(enumerate(shape)), loose=loose)


@rule("Range")
def arange(node: Node) -> Rule | None:
    """Only proves the length. One number for each row is small, so a shard is sliced from the replicated range."""
    start, limit, step = (value.lengths() for value in node.inputs)
    if not (start and limit and step) or (isinstance(step[0], int) and step[0] <= 0):
        return None
    length = quotient(limit[0] - start[0], step[0])  # the op fails unless that is natural
    return Signature([], [["new"]], unsharded=["new"], known={"new": length})
