"""Placements: how a global tensor, one of the one-device graph, is spread over the replicas."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from tfpar.compiler.ir import lengths
from tfpar.compiler.ir.lengths import Length, LocalRows

_MOST_REPEATS = 16  # of a segment, that are still looked at one by one


@dataclasses.dataclass(frozen=True)
class Replicated:
    """Every replica has the global tensor."""


@dataclasses.dataclass(frozen=True)
class Partial:
    """The global tensor is the "sum", "max" or "min" of the replicas' tensors. An all-reduce gives it."""

    op: str = "sum"


@dataclasses.dataclass(frozen=True)
class Reserve:
    """What a kernel on a shard leaves for its gradient. Only that kernel can read it, so it cannot be redistributed."""

    segments: tuple["Segment", ...]  # of that shard


class WeightRows(int):
    """The length of a weight's sharded axis. It is split evenly among the replicas, and never among micro-batches.

    A batch of the same length may be split otherwise, so this equals no plain number. With `is_tensor_parallel`, ops
    work on the weight shards. Without, the weight is all-gathered where it meets the batch, as in FSDP.
    """

    replicas: int
    is_tensor_parallel: bool

    def __new__(cls, rows: int, replicas: int, is_tensor_parallel: bool) -> "WeightRows":
        self = super().__new__(cls, rows)
        self.replicas, self.is_tensor_parallel = replicas, is_tensor_parallel
        return self

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, WeightRows) and self.is_tensor_parallel == other.is_tensor_parallel
        return is_alike and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((int(self), self.is_tensor_parallel))

    @property
    def counts(self) -> list[int]:
        return even_counts(int(self), self.replicas)


def even_counts(rows: int, replicas: int) -> list[int]:
    """The rows of each replica's shard: the larger ones first, as `ops.even_counts` has them."""
    return [(rows + later) // replicas for later in reversed(range(replicas))]


class Segment(NamedTuple):
    """A stretch of an axis that is `[outer, rows, inner]` flattened. Each replica holds a range of the rows.

    A graph splits a given number of rows in one way only, so equal segments hold the same indices.
    """

    outer: Length
    rows: Length
    inner: Length

    @property
    def total(self) -> Length:
        return self.outer * self.rows * self.inner

    @property
    def local_rows(self) -> Length:
        if isinstance(self.rows, WeightRows) and not self.rows % self.rows.replicas:
            return self.rows // self.rows.replicas
        return lengths.length_of(LocalRows(self.rows))

    @property
    def start(self) -> Length:
        return lengths.length_of(LocalRows(self.rows, is_start=True))

    @property
    def length(self) -> Length:
        return self.outer * self.local_rows * self.inner


@dataclasses.dataclass(frozen=True)
class Sharded:
    """Each replica has some indices of `axis`, in order; perhaps none. For a container, it describes the elements."""

    axis: int
    segments: tuple[Segment, ...]

    @classmethod
    def of(cls, axis: int, segments: Iterable[Segment]) -> "Sharded":
        """Merges equal neighbours, so that the same indices have the same placement."""
        merged: list[Segment] = []
        for segment in segments:
            if merged and merged[-1][1:] == segment[1:]:
                segment = segment._replace(outer=merged.pop().outer + segment.outer)
            merged += [segment] * (segment.total != 0)
        return cls(axis, tuple(merged))

    @classmethod
    def rows(cls, rows: Length, axis: int = 0) -> "Sharded":
        return cls(axis, (Segment(1, rows, 1),))

    @property
    def total(self) -> Length:
        """The global length of the axis."""
        return sum(segment.total for segment in self.segments)

    @property
    def length(self) -> Length:
        """The local length of the axis."""
        return sum(segment.length for segment in self.segments)

    @property
    def is_contiguous(self) -> bool:
        return len(self.segments) == 1 and self.segments[0].outer == 1

    @property
    def depth(self) -> int:
        return lengths.depth_of(length for segment in self.segments for length in segment)

    def on(self, axis: int) -> "Sharded":
        return Sharded(axis, self.segments)

    def unrolled(self) -> list[Segment]:
        """The segments, with a few repeats written out."""
        found: list[Segment] = []
        for segment in self.segments:
            if isinstance(segment.outer, int) and segment.outer <= _MOST_REPEATS:
                found += [segment._replace(outer=1)] * segment.outer
            else:
                found.append(segment)
        return found

    def cut(self, begin: Length, end: Length) -> tuple["Sharded", Length] | None:
        """The placement of a slice, and where it begins in a shard; None if it would cut through a segment."""
        segments = self.unrolled()
        bounds = [sum(each.total for each in segments[:index]) for index in range(len(segments) + 1)]
        if begin not in bounds or end not in bounds[bounds.index(begin) + 1 :]:
            return None
        first, last = bounds.index(begin), bounds.index(end)
        return Sharded.of(self.axis, segments[first:last]), sum(each.length for each in segments[:first])

    def stretched(self, total: Length) -> "Sharded | None":
        """The placement of the same rows on an axis whose length may be another, because the rows are wider."""
        if total == self.total:
            return self
        if len(self.segments) != 1:
            return None
        outer, rows, inner = self.segments[0]
        if (width := lengths.quotient(total, outer * rows)) is not None:
            return Sharded(self.axis, (Segment(outer, rows, width),))
        repeats = lengths.quotient(total, rows * inner)
        return None if repeats is None else Sharded(self.axis, (Segment(repeats, rows, inner),))

    def lines_up_with(self, other: object) -> bool:
        """Whether the two hold the same indices, given that their totals are equal at run time."""
        if self == other or not isinstance(other, Sharded) or self.axis != other.axis:
            return self == other
        if len(self.segments) != 1 or len(other.segments) != 1:
            return False
        first, second = self.segments[0], other.segments[0]
        return first.rows == second.rows and (first.outer == second.outer or first.inner == second.inner)

    def fitted_to(self, length: Length) -> "Sharded":
        """A placement for `length` rows that are joined to these: the same as theirs if they are as many."""
        for segment in self.segments:
            repeats = lengths.quotient(length, segment.rows * segment.inner)
            if repeats is not None:
                return Sharded.of(self.axis, [segment._replace(outer=repeats)])
        return Sharded.rows(length, self.axis)


Placement: TypeAlias = Replicated | Partial | Reserve | Sharded
REPLICATED = Replicated()


def weight_rows(placement: object) -> WeightRows | None:
    """The length of the sharded axis, if that is an axis of a weight."""
    rows = placement.segments[0].rows if isinstance(placement, Sharded) and placement.segments else None
    return rows if isinstance(rows, WeightRows) else None
