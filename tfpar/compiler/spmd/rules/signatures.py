"""Rules as data: which axes of an op's inputs and outputs go together, as in an einsum string."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from tfpar.compiler.ir import lengths
from tfpar.compiler.ir.graph import Node
from tfpar.compiler.spmd.placements import REPLICATED, Partial, Reserve, Sharded
from tfpar.compiler.spmd.rules.base import RULES, Dims, Plan, Rule

Labels = Sequence[Hashable]  # one for each axis; None for an axis that is needed whole
OWN: Labels = ("own",)  # stands for a tensor that only the op's gradient understands


class ShapeOf(tuple[Hashable, ...]):
    """The labels of the elements of an input that holds a shape."""


@dataclasses.dataclass
class Signature(Rule):
    """Inputs that are left out are needed whole. A label that an output lacks gives a partial, by `combine`."""

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    combine: str | None = None
    whole: Collection[Hashable] = ()  # labels that cannot be divided
    known: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # lengths that no input shows
    adapt: Callable[[Plan, Any, Sharded], Plan | None] | None = None  # gets the plan, its label and its layout
    needs_rows: bool = False
    is_heavy: bool = False
    is_optional: bool = False
    loose: Collection[Hashable] = ()  # labels whose lengths may differ at run time, by broadcasting

    def dims(self, node: Node) -> list[Sequence[Any] | None]:
        found: dict[Hashable, Any] = {}
        for value, labels in zip(node.inputs, self.inputs, strict=False):
            dims = value.lengths() if isinstance(labels, ShapeOf) else value.dims
            for label, length in zip(labels, dims or (), strict=False):
                if found.get(label) is None and not (isinstance(length, int) and length < 0):
                    found[label] = length
        found |= self.known | {None: None}
        return [None if labels is OWN else [found.get(label) for label in labels] for labels in self.outputs]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        labels = self.inputs[index] if index < len(self.inputs) else ()
        return None if isinstance(labels, ShapeOf) else self._plan(node, labels, placement)

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        return self._plan(node, self.outputs[index], placement)

    def _plan(self, node: Node, labels: Labels, placement: Sharded) -> Plan | None:
        label = labels[placement.axis] if labels is not OWN and placement.axis < len(labels) else None
        if label is None or label in self.whole or any(list(each).count(label) > 1 for each in self.inputs):
            return None
        plan = Plan([REPLICATED] * len(node.inputs), [], needs_rows=self.needs_rows)
        totals = []

        def fitted(dims: Any, axis: int) -> Sharded | None:
            return placement.on(axis) if label not in self.loose else dims and placement.on(axis).stretched(dims[axis])

        for index, (value, each) in enumerate(zip(node.inputs, self.inputs, strict=False)):
            if each is OWN:
                plan.inputs[index] = Reserve(placement.segments)
            elif label in each:
                axis, dims = each.index(label), value.lengths() if isinstance(each, ShapeOf) else value.dims
                own = fitted(dims, axis)
                if dims is None or own is None or (isinstance(each, ShapeOf) and dims[axis] != own.total):
                    return None
                plan.inputs[index] = Dims.replacing(dims, axis, own.length) if isinstance(each, ShapeOf) else own
                totals.append(own.total)
        if not totals:  # an axis of one that no input gives, as in a fixed batch of one row
            return None
        plan.broadcast = list(dict.fromkeys(totals))
        for value, each in zip(node.outputs, self.outputs, strict=True):
            if each is OWN:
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


def _line_up(placements: Sequence[Any]) -> bool:
    sharded = [each.on(0) for each in placements if isinstance(each, Sharded)]
    return all(first.lines_up_with(second) for first, second in itertools.combinations(sharded, 2))


def define(ops: str, text: str, **options: Any) -> None:
    """Registers a signature in the notation of `parse`."""
    RULES.update(dict.fromkeys(ops.split(), lambda node: parse(node, text, **options)))


def parse(node: Node, text: str, **options: Any) -> Signature | None:
    """Reads a signature such as "...mK, ...Kn -> ...mn". None if the node's ranks do not fit it.

    A small letter is an axis that may be divided, a capital one that is needed whole, and "_" one that is needed
    whole and has no partner. "..." stands for axes that are broadcast, and "~" for any number of "_".
    An operand that starts with "#" holds a shape, and "?" is one that only the op's gradient understands.
    """
    inputs, outputs = _terms(text)
    whole = {letter for letter in text if letter.isupper()}
    spans: dict[int, Sequence[Any]] = {}
    for index, (value, term) in enumerate(zip(node.inputs, inputs, strict=False)):
        dims = value.lengths() if term[:1] == ["#"] else value.dims
        if term == ["?"]:  # only the kernel knows a reserve's rank
            continue
        if dims is None:
            return None
        if "..." in term:
            axes = term[term[0] == "#" :]
            start = axes.index("...")
            spans[index] = dims[start : len(dims) - (len(axes) - start - 1)]
    broadcast, known, loose = broadcast_labels(list(spans.values()))
    dots = dict(zip(spans, broadcast, strict=True))
    taken = []
    for index, (value, term) in enumerate(zip(node.inputs, inputs, strict=False)):
        rank = len((value.lengths() if term[:1] == ["#"] else value.dims) or ())
        taken.append(_labels(term, dots.get(index, ()), rank))
        if taken[-1] is not OWN and len(taken[-1]) != rank:
            return None
    given = [_labels(term, list(known), value.shape.rank) for value, term in zip(node.outputs, outputs, strict=True)]
    if any("~" in labels for labels in given):
        return None
    return Signature(taken, given, whole=whole, known=known, loose=loose, **options)


def broadcast_labels(shapes: Sequence[Sequence[Any]]) -> tuple[list[Labels], dict[Hashable, Any], set[Hashable]]:
    """Labels for shapes that are broadcast together, the result's length for each label, and the loose labels."""
    known: dict[Hashable, Any] = {}
    loose: set[Hashable] = set()
    for axis in range(-max(map(len, shapes), default=0), 0):
        seen = list(dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1))
        known[axis] = functools.reduce(_broadcast, seen, 1)
        if len(seen) != 1:
            loose.add(axis)
    return [[None if shape[axis] == 1 else axis for axis in range(-len(shape), 0)] for shape in shapes], known, loose


def _broadcast(first: Any, second: Any) -> Any:
    """Lengths with nothing in common get a new symbol, which is cheaper than a chain of derived ones."""
    if first is None or isinstance(first, int) or isinstance(second, int):
        return None if first is None else lengths.broadcast(first, second)
    return None if lengths.common_factor(first, second) == 1 else lengths.broadcast(first, second)


def labels_of(rank: int) -> list[Any]:
    return list(range(rank))


def without(labels: Labels, axes: Collection[int], stand_in: Sequence[Any] = ()) -> list[Any]:
    """The labels, with `stand_in` in the place of each of `axes`."""
    return [new for axis, label in enumerate(labels) for new in (stand_in if axis in axes else [label])]


def natural(length: Any) -> Any:
    """The length, or None if it may be the -1 that stands for any."""
    is_any = length < 0 if isinstance(length, int) else not lengths.follow_from_shapes([length])
    return None if is_any else length


@functools.cache
def _terms(text: str) -> list[list[list[str]]]:
    return [[re.findall(r"\.\.\.|\S", term) for term in side.split(",")] for side in text.split("->")]


def _labels(term: list[str], dots: Labels, rank: int | None) -> Labels:
    if term == ["?"]:
        return OWN
    labels: list[Any] = [each for token in term if token != "#" for each in (dots if token == "..." else [token])]
    if "~" in labels and rank is not None:
        labels = without(labels, [labels.index("~")], ["_"] * (rank - len(labels) + 1))
    labels = [None if label == "_" else label for label in labels]
    return ShapeOf(labels) if "#" in term else labels
