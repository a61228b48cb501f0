"""Keeps a step's variables in agreement across replicas.

Between passes every replica holds the same values. During one, metrics, moving statistics and seeds are
*split*: each replica has its own, and they are combined only when somebody looks.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar.backends.job import Job
from tfpar.data.shares import Layout, checksum
from tfpar.engine import mirrors
from tfpar.engine.inventory import Inventory, Kind, storage

LOCAL_KINDS = frozenset(Kind) - {Kind.SHARED}
_SEED_STRIDE = 1_000_003

Values = list[Any]  # one array for each variable of a selection


class State:
    def __init__(self, job: Job, inventory: Inventory) -> None:
        self.inventory = inventory
        self._job, self._layout = job, Layout.of(job)
        self._entries = inventory.entries
        self._replicas = [mirrors.replicas_of(entry.variable, job._backend.devices) for entry in self._entries]
        self._compiled_spread = tf.function(self._spread, autograph=False)

    def indices(self, kinds: Collection[Kind]) -> list[int]:
        return [index for index, entry in enumerate(self._entries) if entry.kind in kinds]

    def read(self, indices: Sequence[int], local: int = 0) -> Values:
        return [self._replicas[index][local].numpy() for index in indices]

    def write(self, indices: Sequence[int], values: Values, local: int = 0) -> None:
        for index, value in zip(indices, values, strict=True):
            self._replicas[index][local].assign(value)

    def settings(self) -> list[tf.Variable]:
        """The optimizers' scalars that a callback may set, such as the learning rate."""
        variables = (v for optimizer in self.inventory.optimizers for v in optimizer.variables)
        return [storage(v) for v in variables if not v.shape.rank and storage(v).dtype.is_floating]

    def require_alike(self) -> None:
        """Refuses workers whose models or optimizers differ."""
        shapes = [f"{entry.variable.dtype.name}{entry.variable.shape.as_list()}" for entry in self._entries]
        everyones = self._job._exchange("variable shapes", shapes)
        for index in range(max(map(len, everyones))):
            if len({tuple(each[index : index + 1]) for each in everyones}) > 1:
                mine = f"{shapes[index]} ({self._entries[index].name})" if index < len(shapes) else "none"
                self._job._require_same("variable shapes", {f"their models, at variable {index}": mine})

    def agree(self, source: int = 0) -> None:
        """Gives every replica the values of worker `source`."""
        if self._job.num_workers > 1:
            differing = self._differing(range(len(self._entries)), locals_too=False)
            if differing:
                mine = self.read(differing) if self._job.rank == source else []
                self.write(differing, self._job.broadcast(mine, source))
        self._spread()

    def spread_shared(self) -> None:
        """Copies what a callback may have changed to this process's other replicas."""
        if len(self._layout.local) > 1:
            self._compiled_spread(tuple(self.indices({Kind.SHARED})))

    def split(self, indices: Sequence[int] | None = None) -> None:
        """Makes the first local replica's values the whole, and gives each replica its part."""
        if self._layout.count == 1:
            return
        for index in self.indices(LOCAL_KINDS) if indices is None else indices:
            kind, (whole,) = self._entries[index].kind, self.read([index])
            for local, replica in enumerate(self._layout.local):
                self.write([index], [_part(kind, whole, replica)], local)

    def parts(self, indices: Sequence[int]) -> list[Values]:
        """Every replica's values, from all workers."""
        mine = [self.read(indices, local) for local in range(len(self._layout.local))]
        return [values for worker in self._job._exchange("replica state", mine) for values in worker]

    def combine(self, indices: Sequence[int], parts: list[Values], rows: np.ndarray) -> Values:
        """The whole values. `rows` is how many each replica has seen since the split."""
        return [
            _whole(self._entries[index].kind, [each[position] for each in parts], rows)
            for position, index in enumerate(indices)
        ]

    def merge(self, rows: np.ndarray) -> None:
        """Ends a split."""
        if self._layout.count > 1:
            indices = self.indices(LOCAL_KINDS)
            self.write(indices, self.combine(indices, self.parts(indices), rows))

    @contextlib.contextmanager
    def merged(self, kinds: Collection[Kind], rows: np.ndarray) -> Iterator[None]:
        """Shows whole values for a while. The parts come back unrounded, so looking changes no result."""
        if self._layout.count == 1:
            yield
            return
        indices = self.indices(kinds)
        parts = self.parts(indices)
        wholes = self.combine(indices, parts, rows)
        self.write(indices, wholes)
        try:
            yield
        finally:
            for position, (index, now) in enumerate(zip(indices, self.read(indices), strict=True)):
                if checksum(now) != checksum(wholes[position]):  # a callback has set or reset it
                    self.split([index])
                    continue
                for local, replica in enumerate(self._layout.local):
                    self.write([index], [parts[replica][position]], local)

    @contextlib.contextmanager
    def undoing(self, always: bool) -> Iterator[None]:
        """Puts every value back after the block, or only after an exception in it."""
        everything = range(len(self._entries))
        saved = [self.read(everything, local) for local in range(len(self._layout.local))]
        try:
            yield
        except BaseException:
            always = True
            raise
        finally:
            for local, values in enumerate(saved if always else ()):
                self.write(everything, values, local)

    def refuse_drift(self, steps: int) -> None:
        """Raises if shared variables differ by more than unlike processors' rounding over `steps` explains."""
        if self._layout.count == 1:
            return
        differing = self._differing(self.indices({Kind.SHARED}), locals_too=True)
        if not differing:
            return
        chiefs = self._job.broadcast(self.read(differing) if self._job.is_chief else [])
        tolerance = 1e-5 + 2e-6 * steps**0.5
        drifted = {
            self._entries[index].name
            for local in range(len(self._layout.local))
            for index, chief, own in zip(differing, chiefs, self.read(differing, local), strict=True)
            if not _close(chief, own, tolerance)
        }
        for local in range(len(self._layout.local)):
            self.write(differing, chiefs, local)
        names = sorted(set().union(*self._job._exchange("drift", drifted)))
        if names:
            raise ValueError(
                f"The step gives these variables a different value on each replica, so tfpar cannot keep them "
                f"in sync: {', '.join(names[:5])}{' and more' * (len(names) > 5)}. List every model, Keras "
                "optimizer and metric that it uses in `state`; change weights through such an optimizer; keep "
                'counts in a Keras metric; and create a running statistic with aggregation="mean".'
            )

    def _differing(self, indices: Sequence[int], locals_too: bool) -> list[int]:
        local_count = len(self._layout.local) if locals_too else 1
        mine = [[checksum(self.read([index], local)) for index in indices] for local in range(local_count)]
        sums = np.concatenate(self._job._exchange("variable checksums", np.array(mine, np.uint32)))
        return [index for index, column in zip(indices, sums.T, strict=True) if (column != column[0]).any()]

    def _spread(self, indices: Sequence[int] | None = None) -> None:
        for index in range(len(self._entries)) if indices is None else indices:
            original, *copies = self._replicas[index]
            for copy in copies:
                copy.assign(original)


def _part(kind: Kind, whole: Any, replica: int) -> Any:
    if replica == 0 or kind is Kind.AVERAGE:
        return whole
    if kind is Kind.SEED:  # Philox's key: first in Keras's state, last in tf.random.Generator's
        seed = np.array(whole)
        key = 0 if len(seed) == 2 else -1
        seed[key] = (int(seed[key]) + replica * _SEED_STRIDE) % 2**31
        return seed
    return np.zeros_like(whole)


def _whole(kind: Kind, parts: Values, rows: np.ndarray) -> Any:
    first = np.asarray(parts[0])
    if kind is Kind.SEED or (kind is Kind.AVERAGE and not rows.sum()):
        return first
    if kind is Kind.AVERAGE:  # as differences, so that a value nobody changed keeps its bits
        changes = (count / rows.sum() * (part - first) for count, part in zip(rows, parts, strict=True))
        return np.asarray(first + sum(changes), first.dtype)
    return np.asarray(np.sum(parts, axis=0), first.dtype)


def _close(first: Any, second: Any, tolerance: float) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    if first.dtype.kind not in "fV":  # bfloat16 is "V"
        return np.array_equal(first, second)
    first, second = first.astype(np.float64), second.astype(np.float64)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=tolerance * scale, equal_nan=True)
