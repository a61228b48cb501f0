"""What `explain` returns: a step's costs by layer, as data and as a table."""

import dataclasses
import math
from typing import Any

from tfpar.diagnostics.capacities import USABLE
from tfpar.diagnostics.tables import size_text, table
from tfpar.diagnostics.waiting import Waits

FORMAT = 1
_TITLES = {"sum": "Summed", "gather": "Gathered", "broadcast": "Broadcast", "whole": "Computed whole"}
_MOST_ROWS = 8
_MOST_OPS = 3
_NEARLY = 1.05


@dataclasses.dataclass(frozen=True)
class Entry:
    """The tensors of one kind that belong to one layer and one phase of the step."""

    kind: str  # "sum", "gather", "broadcast" or "whole"
    layer: str | None  # None for the loss, the metrics and the step's own code
    phase: str  # "forward", "backward" or "optimizer"
    inside: str | None  # "loop" or "branch", whose bytes are counted once
    ops: tuple[str, ...]  # the one with the most bytes first
    bytes: int


@dataclasses.dataclass(frozen=True)
class Choice:
    """What one replica holds and sends with one value of `shard`, in bytes. `step` is an estimate of its peak."""

    shard: str | list[str] | None
    weights: int
    optimizer: int
    step: int
    sent: int

    @property
    def memory(self) -> int:
        return self.weights + self.optimizer + self.step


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
    choices: tuple[Choice, ...] = ()  # none for a small model
    capacity: float | None = None  # the memory of the device that they are judged for
    is_on_gpu: bool = False
    waited_collectives: int = 0  # those that do not overlap the backward pass
    waits: Waits | None = None  # None for CPUs without a measured link

    @property
    def advice(self) -> str | None:
        """To pass batch_norm="local", where that saves much of the step."""
        return self.waits.advice if self.waits else None

    @property
    def cheapest(self) -> Choice | None:
        """The choice that sends least among those that fit; and of those that send about as much, the first."""
        fitting = [each for each in self.choices if each.memory <= USABLE * (self.capacity or math.inf)]
        return next((each for each in fitting if each.sent <= _NEARLY * min(other.sent for other in fitting)), None)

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
        choices = [
            dataclasses.asdict(each) | {"memory": each.memory, "is_cheapest": each is self.cheapest}
            for each in self.choices
        ]
        rest = dataclasses.asdict(self) | {"entries": entries, "choices": choices, "advice": self.advice}
        return {"format": FORMAT, **totals, **rest}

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
        lines += self.waits.lines() if self.waits else []
        advice = choices_as_lines(self.as_dict()) if self.choices else []
        return "\n".join([*lines, *filter(None, [self.warning]), *advice])

    def _total(self, kind: str) -> int:
        return sum(entry.bytes for entry in self.entries if entry.kind == kind)


def choices_as_lines(explained: dict[str, Any]) -> list[str]:
    """From the result of `as_dict`."""
    choices, capacity, columns = (
        explained["choices"],
        explained["capacity"],
        ("weights", "optimizer", "step", "memory", "sent"),
    )
    rows = [[_option(each["shard"], _MOST_OPS), *(size_text(each[name]) for name in columns)] for each in choices]
    lines = [f"\nEstimated for each of {explained['replicas']} replicas", *table([["", *columns], *rows])]
    device = f"a device of {size_text(capacity)}" if capacity else "any device"
    best = next((each for each in choices if each["is_cheapest"]), None)
    if best is None:
        return [*lines, f"None fits {device}. Add replicas, or use recompute or micro_batch_size if the step is large."]
    lines.append(f"The cheapest that fits {device} is {_option(best['shard'], None)}.")
    if capacity and choices[0]["weights"] + choices[0]["optimizer"] > USABLE * capacity:
        lines.append("The model does not fit whole, so build it in `with tfpar.sharded():`.")
    return lines


def _option(shard: Any, most_names: int | None) -> str:
    is_cut = isinstance(shard, list) and len(shard[:most_names]) < len(shard)
    return f"shard={shard[:most_names]!r}".removesuffix("]") + ", ...]" if is_cut else f"shard={shard!r}"


def _row(entry: Entry) -> list[str]:
    phase = entry.phase + (f", in a {entry.inside}" if entry.inside else "")
    ops = ", ".join([*entry.ops[:_MOST_OPS], *["..."] * (len(entry.ops) > _MOST_OPS)])
    return [f"  {entry.layer or '(no layer)'}", phase, ops, size_text(entry.bytes)]
