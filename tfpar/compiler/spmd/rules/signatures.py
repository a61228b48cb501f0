"""Sharding rules as data: which axes of an op's inputs and outputs go together, as in an einsum string."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from tfpar.compiler.ir import lengths
from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.ir.lengths import Length
from tfpar.compiler.spmd.placements import REPLICATED, Partial, Reserve, Sharded
from tfpar.compiler.spmd.rules.base import RULES, Dims, OutputDims, Plan, Rule

Labels = Sequence[Hashable]  # one for each axis; None for an axis that cannot be sharded
Known = dict[Hashable, Length | None]  # lengths by label
Adapter = Callable[[Plan, Any, Sharded], Plan | None]  # amends a plan, given the sharded label and its placement
RESERVE: Labels = ("reserve",)  # stands for a tensor that only the op's gradient understands


class ShapeOf(tuple[Hashable, ...]):
    """The labels of the elements of an input that holds a shape."""


@dataclasses.dataclass
class Signature(Rule):
    """Axes with the same label are sharded together. An output that lacks the label is `Partial(combine)`."""

    inputs: Sequence[Labels]  # those that are left out are needed replicated
    outputs: Sequence[Labels]
    combine: str | None = None
    unsharded: Collection[Hashable] = ()  # labels that cannot be sharded
    known: Known = dataclasses.field(default_factory=dict)  # lengths that no input shows
    adapt: Adapter | None = None
    needs_rows: bool = False
    is_heavy: bool = False
    is_optional: bool = False
    loose: Collection[Hashable] = ()  # labels whose lengths may differ at run time, by broadcasting

    def dims(self, node: Node) -> OutputDims:
        found: Known = {}
        for value, labels in zip(node.inputs, self.inputs, strict=False):
            for label, length in zip(labels, _labelled(value, isinstance(labels, ShapeOf)) or (), strict=False):
                if found.get(label) is None and not (isinstance(length, int) and length < 0):
                    found[label] = length
        found |= self.known | {None: None}
        return [None if labels is RESERVE else [found.get(label) for label in labels] for labels in self.outputs]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        labels = self.inputs[index] if index < len(self.inputs) else ()
        return None if isinstance(labels, ShapeOf) else self._plan(node, labels, placement)

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        return self._plan(node, self.outputs[index], placement)

    def _plan(self, node: Node, labels: Labels, placement: Sharded) -> Plan | None:
        label = labels[placement.axis] if labels is not RESERVE and placement.axis < len(labels) else None
        if label is None or label in self.unsharded or any(list(each).count(label) > 1 for each in self.inputs):
            return None
        plan = Plan([REPLICATED] * len(node.inputs), [], needs_rows=self.needs_rows)
        totals = []

        def fitted(dims: Sequence[Length] | None, axis: int) -> Sharded | None:
            if label not in self.loose:
                return placement.on(axis)
            return placement.on(axis).stretched(dims[axis]) if dims else None

        for index, (value, each) in enumerate(zip(node.inputs, self.inputs, strict=False)):
            if each is RESERVE:
                plan.inputs[index] = Reserve(placement.segments)
            elif label in each:
                axis, dims = each.index(label), _labelled(value, isinstance(each, ShapeOf))
                own = fitted(dims, axis)
                if dims is None or own is None or (isinstance(each, ShapeOf) and dims[axis] != own.total):
                    return None
                plan.inputs[index] = Dims.replacing(dims, axis, own.length) if isinstance(each, ShapeOf) else own
                totals.append(own.total)
        if not totals:  # an axis of one that no input gives, as in a fixed batch of one row
            return None
        plan.broadcast = list(dict.fromkeys(totals))
        for value, each in zip(node.outputs, self.outputs, strict=True):
            if each is RESERVE:
                plan.outputs.append(Reserve(placement.segments))
            elif list(each).count(label) == 1:
                own = fitted(value.dims, each.index(label))
                if own is None:
                    return None
                plan.outputs.append(own)
            elif self.combine and label not in each:
                plan.outputs.append(Partial(self.combine))
            else:
                return None
        if label in self.loose and not _line_up([*plan.inputs, *plan.outputs]):
            return None
        return self.adapt(plan, label, placement) if self.adapt else plan


def _labelled(value: Value, is_shape: bool) -> Sequence[Length] | None:
    """The lengths that an operand's labels stand for."""
    return value.lengths() if is_shape else value.dims


def _line_up(placements: Sequence[object]) -> bool:
    sharded = [each.on(0) for each in placements if isinstance(each, Sharded)]
    return all(first.lines_up_with(second) for first, second in itertools.combinations(sharded, 2))


def define(ops: str, text: str, **options: object) -> None:
    """Registers a signature in the notation of `parse`."""
    RULES.update(dict.fromkeys(ops.split(), lambda node: parse(node, text, **options)))


def parse(node: Node, text: str, **options: Any) -> Signature | None:
    """Reads a signature such as "...mK, ...Kn -> ...mn". None if the node's ranks do not fit it.

    A small letter is an axis that may be sharded, a capital one that may not, and "_" one that may not and has no
    partner. "..." stands for axes that are broadcast, and "~" for any number of "_".
    An operand that starts with "#" holds a shape, and "?" is one that only the op's gradient understands.
    """
    inputs, outputs = _tokens(text)
    shapes = [_labelled(value, tokens[:1] == ["#"]) for value, tokens in zip(node.inputs, inputs, strict=False)]
    spans: dict[int, Sequence[Length]] = {}
    for index, (dims, tokens) in enumerate(zip(shapes, inputs, strict=False)):
        if dims is None and tokens != ["?"]:  # only the kernel knows a reserve's rank
            return None
        if dims is not None and "..." in tokens:
            axes = tokens[tokens[0] == "#" :]
            start = axes.index("...")
            spans[index] = dims[start : len(dims) - (len(axes) - start - 1)]
    broadcast, known, loose = broadcast_labels(list(spans.values()))
    dots, ranks = dict(zip(spans, broadcast, strict=True)), [len(dims or ()) for dims in shapes]
    taken = [_labels(inputs[index], dots.get(index, ()), rank) for index, rank in enumerate(ranks)]
    if any(labels is not RESERVE and len(labels) != rank for labels, rank in zip(taken, ranks, strict=True)):
        return None
    given = [_labels(each, list(known), value.shape.rank) for value, each in zip(node.outputs, outputs, strict=True)]
    if any("~" in labels for labels in given):
        return None
    return Signature(taken, given, unsharded=re.findall("[A-Z]", text), known=known, loose=loose, **options)


def broadcast_labels(shapes: Sequence[Sequence[Length]]) -> tuple[list[Labels], Known, set[Hashable]]:
    """Labels for shapes that are broadcast together, the result's length for each label, and the loose labels."""
    known: Known = {}
    loose: set[Hashable] = set()
    for axis in range(-max(map(len, shapes), default=0), 0):
        seen = list(dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1))
        known[axis] = _broadcast(seen)
        if len(seen) != 1:
            loose.add(axis)
    return [[None if shape[axis] == 1 else axis for axis in range(-len(shape), 0)] for shape in shapes], known, loose


def _broadcast(seen: Sequence[Length]) -> Length | None:
    """Lengths with nothing in common get a new symbol, which is cheaper than a chain of derived ones."""
    result: Length = 1
    for length in seen:
        if not isinstance(result, int) and not isinstance(length, int) and lengths.common_factor(result, length) == 1:
            return None
        result = lengths.broadcast(result, length)
    return result


def labels_of(rank: int) -> list[Any]:
    return list(range(rank))


def without(labels: Labels, axes: Collection[int], stand_in: Labels = ()) -> list[Any]:
    """The labels, with `stand_in` in the place of each of `axes`."""
    return [new for axis, label in enumerate(labels) for new in (stand_in if axis in axes else [label])]


def natural(length: Length) -> Length | None:
    """The length, or None if it may be the -1 that stands for any."""
    is_any = length < 0 if isinstance(length, int) else not lengths.follow_from_shapes([length])
    return None if is_any else length


@functools.cache
def _tokens(text: str) -> list[list[list[str]]]:
    return [[re.findall(r"\.\.\.|\S", operand) for operand in side.split(",")] for side in text.split("->")]


def _labels(tokens: list[str], dots: Labels, rank: int | None) -> Labels:
    if tokens == ["?"]:
        return RESERVE
    labels = [each for token in tokens if token != "#" for each in (dots if token == "..." else [token])]
    if "~" in labels and rank is not None:
        labels = without(labels, [labels.index("~")], ["_"] * (rank - len(labels) + 1))
    labels = [None if label == "_" else label for label in labels]
    return ShapeOf(labels) if "#" in tokens else labels
