"""What `explain` returns: a step's costs by layer, as data and as a table."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from tfpar._tables import size_text, table, time_text
from tfpar.diagnostics.capacities import USABLE

FORMAT = 1
_TITLES = {"sum": "All-reduced", "gather": "Gathered", "broadcast": "Broadcast", "whole": "Replicated compute"}
_TOTALS = ("summed_bytes", "gathered_bytes", "broadcast_bytes", "whole_bytes")
_MOST_ROWS, _MOST_NAMES = 8, 3
_NEARLY = 1.05
_WORTH_ANOTHER_RESULT = 0.1  # the fraction of a step's time from which local BatchNorm is advised


@dataclasses.dataclass(frozen=True)
class Entry:
    """The tensors of one kind that belong to one layer and one phase of the step."""

    kind: str  # "sum", "gather", "broadcast", or "whole" for replicated compute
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
    runtime: int = 0  # graphs and the network's buffers, which are in a CPU's memory but not in a GPU's
    unsharded: int = 0  # the peak while the model is built, or after the call; only `tfpar.sharded()` lowers it

    @property
    def in_a_step(self) -> int:
        return self.weights + self.optimizer + self.step + self.runtime

    @property
    def memory(self) -> int:
        return max(self.in_a_step, self.unsharded)


@dataclasses.dataclass(frozen=True)
class Waits:
    """The time that a step waits at its collectives, whatever their size."""

    count: int  # of the collectives that the step cannot go on without
    of_batch_norm: int  # those that batch_norm="local" removes
    seconds: float  # of each wait: the link's latency, and on GPUs the host's
    link: str
    compute_seconds: float  # of the step without them
    is_compute_estimated: bool

    @property
    def saving(self) -> float:
        """The fraction of the step's time that batch_norm="local" saves."""
        return self.of_batch_norm * self.seconds / (self.compute_seconds + self.count * self.seconds)

    @property
    def advice(self) -> str | None:
        if self.saving < _WORTH_ANOTHER_RESULT:
            return None
        return (
            f'batch_norm="local" would remove {self.of_batch_norm} of these waits, and save about {self.saving:.0%} of '
            "the step. It gives up the result of one device: each replica normalises its own rows."
        )

    def lines(self) -> list[str]:
        compute = "a rough estimate of " * self.is_compute_estimated + time_text(self.compute_seconds)
        waits = f"{self.count} collective(s), {time_text(self.seconds)} each ({self.link})"
        summary = f"The step waits at {waits}: {time_text(self.count * self.seconds)}, beside {compute} of computing."
        return [summary, *filter(None, [self.advice])]


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `tfpar.explain` returns. Print it for a table. Bytes are those of global tensors, for one global batch.

    Attributes:
        replicas: The number of replicas that the step is explained for.
        batch_size: The rows of the global batch.
        collectives: The number of collectives in one step.
        entries: The table's rows, the largest first. Each has `kind`, `layer`, `phase`, `inside`, `ops` and `bytes`.
        deferred_bytes: The size of the metrics and accumulators, which are all-reduced only when they are read.
        assumed_length: The length assumed for axes that the data's type leaves open, or None if there are none.
        warning: The warning about a costly gather that training would give, or None.
        choices: For each value of `shard`, one replica's bytes of `weights`, `optimizer`, `step`, `runtime`,
            `unsharded`, `memory` and `sent`.
            It is empty for variables of under 10 MB, unless `shard` or `device` was given.
        capacity: The bytes of memory of the device that the choices are judged for, if known.
        is_on_gpu: Whether the step is the one that GPUs get.
        waited_collectives: The number of collectives that do not overlap the backward pass.
        waits: The time spent at those: `count`, `of_batch_norm`, `seconds` for each, `link`, `compute_seconds` and
            `is_compute_estimated`. None for CPUs without a measured link.
    """

    replicas: int
    batch_size: int
    collectives: int
    entries: tuple[Entry, ...]
    deferred_bytes: int
    assumed_length: int | None
    warning: str | None
    choices: tuple[Choice, ...] = ()
    capacity: float | None = None
    is_on_gpu: bool = False
    waited_collectives: int = 0
    waits: Waits | None = None

    @property
    def advice(self) -> str | None:
        """The advice to pass `batch_norm="local"` if that saves a tenth of the step or more, or else None."""
        return self.waits.advice if self.waits else None

    @property
    def cheapest(self) -> Choice | None:
        """The first of the choices that fit the device and send within 5% of the least. None if none fits."""
        fitting = [each for each in self.choices if each.in_a_step <= USABLE * (self.capacity or math.inf)]
        return next((each for each in fitting if each.sent <= _NEARLY * min(other.sent for other in fitting)), None)

    @property
    def summed_bytes(self) -> int:
        """The bytes of the tensors in all-reduces and reduce-scatters, as they are sent."""
        return self._total("sum")

    @property
    def gathered_bytes(self) -> int:
        """The bytes of the tensors that are gathered on every replica."""
        return self._total("gather")

    @property
    def broadcast_bytes(self) -> int:
        """The bytes that the chief broadcasts from ops that it runs alone, such as Python calls."""
        return self._total("broadcast")

    @property
    def whole_bytes(self) -> int:
        """The bytes of replicated compute: the outputs of ops that every replica runs on the global batch."""
        return self._total("whole")

    def as_dict(self) -> dict[str, Any]:
        """Every attribute as plain data for JSON, with `"format": 1`. The cheapest choice has `is_cheapest`."""
        totals = {name: getattr(self, name) for name in _TOTALS}
        data: dict[str, Any] = {"format": FORMAT, **totals, **dataclasses.asdict(self)}
        entries = [vars(entry) | {"ops": list(entry.ops)} for entry in self.entries]
        for choice, each in zip(data["choices"], self.choices, strict=True):
            choice |= {"memory": each.memory, "is_cheapest": each is self.cheapest}
        return data | {"entries": entries, "choices": list(data["choices"]), "advice": self.advice}

    def __repr__(self) -> str:
        rows = []
        for kind, title in _TITLES.items():
            entries = [entry for entry in self.entries if entry.kind == kind]
            if entries or kind != "broadcast":
                rows.append([title, "", "", size_text(self._total(kind)) if entries else "nothing"])
            rows += map(_row, entries[:_MOST_ROWS])
            if rest := entries[_MOST_ROWS:]:
                rows.append([f"  {len(rest)} more", "", "", size_text(sum(entry.bytes for entry in rest))])
        step = f"One step on {self.replicas} replica(s), with a global batch of {self.batch_size}"
        lines = [f"{step}: {self.collectives} collective(s).", *table(rows, text_columns=3)]
        if self.deferred_bytes:
            lines.append(f"Metrics and accumulators of {size_text(self.deferred_bytes)} are reduced only when read.")
        if any(entry.inside == "loop" for entry in self.entries):
            lines.append("What is in a loop is counted for one iteration.")
        if self.assumed_length:
            lines.append(f"Axes whose length the data leaves open are counted as {self.assumed_length} long.")
        lines += self.waits.lines() if self.waits else []
        advice = choices_as_lines(self.as_dict()) if self.choices else []
        return "\n".join([*lines, *filter(None, [self.warning]), *advice])

    def _total(self, kind: str) -> int:
        return sum(entry.bytes for entry in self.entries if entry.kind == kind)


def choices_as_lines(explained: Mapping[str, Any]) -> list[str]:
    """The table of the values of `shard`, from the result of `as_dict`."""
    choices, capacity = explained["choices"], explained["capacity"]
    columns = "weights", "optimizer", "step", "runtime", "memory", "sent"
    rows = [[_option(each["shard"], _MOST_NAMES), *(size_text(each[name]) for name in columns)] for each in choices]
    lines = [f"\nEstimated for each of {explained['replicas']} replicas", *table([["", *columns], *rows])]
    device = f"a device of {size_text(capacity)}" if capacity else "any device"
    best = next((each for each in choices if each["is_cheapest"]), None)
    if best is None:
        return [*lines, f"None fits {device}. Add replicas, or use recompute or micro_batch_size if the step is large."]
    lines.append(f"The cheapest that fits {device} is {_option(best['shard'], None)}.")
    if capacity and best["memory"] > USABLE * capacity:
        lines.append("The model does not fit unsharded, so build it in `with tfpar.sharded():`.")
    return lines


def _option(shard: str | list[str] | None, most_names: int | None) -> str:
    if isinstance(shard, list) and len(shard[:most_names]) < len(shard):
        return f"shard={shard[:most_names]!r}".removesuffix("]") + ", ...]"
    return f"shard={shard!r}"


def _row(entry: Entry) -> list[str]:
    phase = entry.phase + (f", in a {entry.inside}" if entry.inside else "")
    ops = ", ".join([*entry.ops[:_MOST_NAMES], *["..."] * (len(entry.ops) > _MOST_NAMES)])
    return [f"  {entry.layer or '(no layer)'}", phase, ops, size_text(entry.bytes)]
