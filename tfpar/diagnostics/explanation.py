"""What `explain` returns: a step's costs by layer, as data and as a table."""

import dataclasses
from typing import Any

from tfpar.diagnostics.tables import size_text, table

FORMAT = 1
_TITLES = {"sum": "Summed", "gather": "Gathered", "broadcast": "Broadcast", "whole": "Computed whole"}
_MOST_ROWS = 8
_MOST_OPS = 3


@dataclasses.dataclass(frozen=True)
class Entry:
    """The tensors of one kind that belong to one layer and one phase of the step."""

    kind: str  # "sum", "gather", "broadcast" or "whole"
    layer: str | None  # None for the loss, the metrics and the step's own code
    phase: str  # "forward", "backward" or "optimizer"
    inside: str | None  # "loop" or "branch", whose bytes are counted once
    ops: tuple[str, ...]  # the one with the most bytes first
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Bytes are those of whole tensors, for one global batch. Print it for a table."""

    replicas: int
    batch_size: int
    collectives: int
    entries: tuple[Entry, ...]  # the largest first
    deferred_bytes: int  # of metrics and accumulators, which are summed only when they are read
    assumed_length: int | None  # of the axes whose length the data's type leaves open, if there are any
    warning: str | None  # the one that training would give

    @property
    def summed_bytes(self) -> int:
        return self._total("sum")

    @property
    def gathered_bytes(self) -> int:
        return self._total("gather")

    @property
    def broadcast_bytes(self) -> int:
        return self._total("broadcast")

    @property
    def whole_bytes(self) -> int:
        return self._total("whole")

    def as_dict(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        totals = {
            name: getattr(self, name) for name in ("summed_bytes", "gathered_bytes", "broadcast_bytes", "whole_bytes")
        }
        entries = [dataclasses.asdict(entry) | {"ops": list(entry.ops)} for entry in self.entries]
        return {"format": FORMAT, **totals, **dataclasses.asdict(self), "entries": entries}

    def __repr__(self) -> str:
        rows = []
        for kind, title in _TITLES.items():
            entries = [entry for entry in self.entries if entry.kind == kind]
            if entries or kind != "broadcast":
                rows.append([title, "", "", size_text(self._total(kind)) if entries else "nothing"])
            rows += map(_row, entries[:_MOST_ROWS])
            if rest := entries[_MOST_ROWS:]:
                rows.append([f"  {len(rest)} more", "", "", size_text(sum(entry.bytes for entry in rest))])
        lines = [
            f"One step on {self.replicas} replica(s), with a global batch of {self.batch_size}: "
            f"{self.collectives} collective(s).",
            *table(rows, text_columns=3),
        ]
        if self.deferred_bytes:
            lines.append(f"Metrics and accumulators of {size_text(self.deferred_bytes)} are summed only when read.")
        if any(entry.inside == "loop" for entry in self.entries):
            lines.append("What is in a loop is counted for one iteration.")
        if self.assumed_length:
            lines.append(f"Axes whose length the data leaves open are counted as {self.assumed_length} long.")
        return "\n".join([*lines, *filter(None, [self.warning])])

    def _total(self, kind: str) -> int:
        return sum(entry.bytes for entry in self.entries if entry.kind == kind)


def _row(entry: Entry) -> list[str]:
    phase = entry.phase + (f", in a {entry.inside}" if entry.inside else "")
    ops = ", ".join([*entry.ops[:_MOST_OPS], *["..."] * (len(entry.ops) > _MOST_OPS)])
    return [f"  {entry.layer or '(no layer)'}", phase, ops, size_text(entry.bytes)]
