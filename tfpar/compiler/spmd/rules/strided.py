"""Python's indexing, `x[a:b, ..., None]`, with its gradient and its update."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from tfpar.compiler.ir import lengths
from tfpar.compiler.ir.graph import Node
from tfpar.compiler.ir.lengths import Length
from tfpar.compiler.spmd.placements import Sharded
from tfpar.compiler.spmd.rules.base import Dims, Plan, Rule, rule
from tfpar.compiler.spmd.rules.slicing import joined


class _Span(NamedTuple):
    """What an index takes of one axis. None stands for unknown."""

    position: int | None  # in the index; None for an axis that is taken whole
    output_axis: int | None
    begin: Any
    end: Any


@dataclasses.dataclass
class _Indexing(Rule):
    """Relates the indexed tensor, of `shape`, to the part that the index takes."""

    shape: Sequence[Length]
    spans: list[_Span]
    part_dims: list[Any]

    def dims(self, node: Node) -> Any:
        return [self.part_dims if node.type == "StridedSlice" else self.shape]

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if index == 4:
            return self._from_part(node, placement)
        return self._plan(node, placement) if index == 0 and node.type != "StridedSliceGrad" else None

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if node.type != "StridedSlice":
            return self._plan(node, placement)
        plan = self._from_part(node, placement)
        source = plan and plan.inputs[0]
        return plan if isinstance(source, Sharded) and source.total == placement.total else None

    def _from_part(self, node: Node, part: Sharded) -> Plan | None:
        for axis, span in enumerate(self.spans):
            if span.output_axis == part.axis and span.begin is not None and span.end - span.begin == part.total:
                before, after = part.fitted_to(span.begin), part.fitted_to(self.shape[axis] - span.end)
                return self._plan(node, joined([before, part, after]).on(axis))
        return None

    def _plan(self, node: Node, placement: Sharded) -> Plan | None:
        span = self.spans[placement.axis]
        if span.output_axis is None or span.begin is None:
            return None
        is_all = (span.begin, span.end) == (0, placement.total)
        cut = (placement, 0) if is_all else placement.cut(span.begin, span.end)
        if cut is None:
            return None
        part, start = cut[0].on(span.output_axis), cut[1]
        inputs: dict[int, Any] = {0: placement, 4: part}
        if span.position is not None:
            for index, bound in (1, start), (2, start + part.length):
                inputs[index] = Dims.replacing(node.inputs[index].lengths(), span.position, bound)
        if node.type == "StridedSliceGrad":
            inputs[0] = Dims.replacing(self.shape, placement.axis, placement.length)
        elif node.type == "TensorStridedSliceUpdate" and node.inputs[4].dims != tuple(self.part_dims):
            return None  # the update is broadcast
        return Plan.of(node, inputs, part if node.type == "StridedSlice" else placement)


@rule("StridedSlice StridedSliceGrad TensorStridedSliceUpdate")
def indexing(node: Node) -> Rule | None:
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
    dims: list[Any] = []
    for position in range(len(begins) + ellipsis[-1] if skipped >= 0 else 0):
        if ellipsis[position]:
            for length in shape[len(spans) : len(spans) + skipped]:
                spans.append(_Span(None, len(dims), 0, length))
                dims.append(length)
        elif new[position]:
            dims.append(1)
        elif shrinks[position]:
            spans.append(_Span(position, None, None, None))
        else:
            length = shape[len(spans)]
            begin = 0 if from_start[position] else _bound(begins[position], length)
            end = length if to_end[position] else _bound(ends[position], length)
            is_proved = None not in (begin, end) and strides[position] == 1 and lengths.is_natural(end - begin)
            is_reversed = from_start[position] and to_end[position] and strides[position] == -1
            place = None if from_start[position] and to_end[position] else position
            spans.append(_Span(place, len(dims), *((begin, end) if is_proved else (None, None))))
            dims.append(end - begin if is_proved else length if is_reversed else None)
    return _Indexing(shape, spans, dims) if len(spans) == len(shape) else None


def _bound(index: Length, length: Length) -> Any:
    """The index counted from the start, if it provably lies within the axis."""
    bound = index + length if isinstance(index, int) and index < 0 else index
    return bound if lengths.is_natural(bound) and lengths.is_natural(length - bound) else None
