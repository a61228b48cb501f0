"""Keeps a step's variables in sync across replicas.

Between epochs they are replicated. During one, a variable that the step only adds to, such as a metric's or a gradient
accumulator, may be *partial*: each replica holds a partial sum, and they are all-reduced when somebody reads it.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfpar.backends import devices
from tfpar.backends.communicator import Communicator
from tfpar.backends.streaming import broadcast_arrays
from tfpar.data.batch_shards import Replicas, checksum
from tfpar.runtime.variables import derived, mirrors, sharding
from tfpar.runtime.variables.inventory import Entry, Inventory, lengths_of, storage

Values = list[np.ndarray]  # one array for each variable of a selection
_WORTH_A_ROUND_BYTES = 64 << 10
_WORTH_AN_OP_BYTES = 256 << 10


class State:
    """Variables are known by their index. Those of the inventory come first, and are the ones that are saved."""

    def __init__(self, job: Communicator, inventory: Inventory) -> None:
        self.inventory = inventory
        self._job, self._replicas = job, Replicas.of(job)
        self._entries: list[Entry] = []
        self._copies: list[list[tf.Variable]] = []
        self._index_of: dict[int, int] = {}
        self.partial: list[int] = []
        self._shown: dict[int, int] = {}  # the checksums of the sums that `all_reduced` shows
        self._watched: dict[int, np.ndarray] = {}
        self._rounds_alike = True  # whether the replicas have been equal bit for bit at every look
        self._compiled_spread = tf.function(self._spread, autograph=False)
        self._add(inventory.entries)

    @classmethod
    def before_tracing(cls, job: Communicator, inventory: Inventory) -> "State":
        """The variables that exist so far; or none, while some workers have built more of them than others."""
        is_alike = len(set(map(repr, job.exchange("variable shapes", _shapes(inventory.entries))))) == 1
        return cls(job, inventory if is_alike else Inventory(()))

    def track(self, variables: Iterable[tf.Variable]) -> list[int]:
        """Takes in the variables that are not known yet, and gives their indices."""
        known = len(self._entries)
        self._add(Entry(each.name, each) for each in variables)
        return list(range(known, len(self._entries)))

    def is_sharded(self, index: int) -> bool:
        return sharding.is_sharded(self._entries[index].variable)

    def held(self, index: int) -> list[tf.Variable]:
        """Where each local replica has its copy of a variable, or its shard."""
        return sharding.local_shards(self._entries[index].variable) if self.is_sharded(index) else self._copies[index]

    def read(self, indices: Iterable[int], local: int = 0) -> Values:
        return [self._copies[index][local].numpy() for index in indices]

    def write(self, indices: Iterable[int], values: Values, local: int = 0) -> None:
        for index, value in zip(indices, values, strict=True):
            self._copies[index][local].assign(value)

    def settings(self) -> list[tf.Variable]:
        """The optimizers' scalars that a callback may set, such as the learning rate."""
        variables = (storage(v) for optimizer in self.inventory.optimizers for v in optimizer.variables)
        scalars = (v for v in variables if v.shape.rank == 0 and v.dtype.is_floating)
        return [v for v in scalars if id(v) in self._index_of and self._index_of[id(v)] not in self.partial]

    def require_alike(self) -> None:
        """Refuses workers whose models or optimizers differ."""
        shapes = _shapes(self._entries)
        everyones = self._job.exchange("variable shapes", shapes)
        for index in range(max(map(len, everyones))):
            if len({tuple(each[index : index + 1]) for each in everyones}) > 1:
                mine = f"{shapes[index]} ({self._entries[index].name})" if index < len(shapes) else "none"
                self._job.require_same("variable shapes", {f"their models, at variable {index}": mine})

    def sync(self, source: int = 0, indices: Sequence[int] | None = None) -> None:
        """Gives every replica the values of worker `source`."""
        indices = self._replicated if indices is None else [index for index in indices if not self.is_sharded(index)]
        if self._job.num_workers > 1 and (differing := self._differing(indices, locals_too=False)):
            variables = [self._entries[index].variable for index in differing]
            sizes = list(map(_bytes, variables))
            values = broadcast_arrays(self._job, sizes, lambda place: np.asarray(variables[place].value()), source)
            with derived.following(self._job, self.inventory):
                for index, value in zip(differing, values, strict=True):
                    if self._job.rank != source:
                        self.write([index], [value])
        self._spread(indices)

    def repair(self, source: int) -> None:
        """After an exception within an epoch."""
        self.keep_partial([])
        self.sync(source)

    def watch(self) -> None:
        """After an epoch: lets the next `sync` skip the large variables that nobody writes to until then.

        A variable's memory moves if it is written to while somebody holds its value.
        """
        if self._job.num_workers > 1 and self._rounds_alike:
            large = (index for index in self._replicated if _bytes(self._entries[index].variable) >= _WORTH_AN_OP_BYTES)
            pairs = ((index, self._entries[index].variable) for index in large)
            self._watched = {index: np.asarray(each.value()) for index, each in pairs if "CPU" in each.device}

    def spread(self) -> None:
        """Copies what a callback may have changed to this process's other replicas."""
        if len(self._replicas.local) > 1:
            self._compiled_spread(tuple(self._replicated))

    def keep_partial(self, variables: Iterable[tf.Variable]) -> None:
        """Makes just these variables partial, and all others replicated."""
        wanted = sorted(self._index_of[id(each)] for each in variables)
        if wanted == self.partial:
            return
        if ended := [index for index in self.partial if index not in wanted]:
            self.write(ended, self._sums(ended))
            self._spread(ended)
        self._split([index for index in wanted if index not in self.partial])
        self.partial = wanted

    def partial_sums(self) -> list[Values]:
        """Every replica's values of the partial variables, from all workers."""
        mine = [self.read(self.partial, local) for local in range(len(self._replicas.local))]
        return [values for worker in self._job.exchange("partial variables", mine) for values in worker]

    def set_partial_sums(self, indices: list[int], partials: Iterable[np.ndarray]) -> None:
        """`partials` has each replica's partial sum of the first variable, then of the second, and so on."""
        places = itertools.product(indices, range(self._replicas.count))
        for (index, replica), partial in zip(places, partials, strict=True):
            if replica in self._replicas.local:
                self.write([index], [partial], self._replicas.local.index(replica))
        self.partial = indices

    @contextlib.contextmanager
    def all_reduced(self) -> Iterator[None]:
        """Shows the totals for a while. The partial sums come back unrounded, so looking changes no result."""
        indices, self.partial = self.partial, []
        if not indices:
            yield
            return
        partials, sums = self.read(indices), self._sums(indices)
        self.write(indices, sums)
        self._shown = dict(zip(indices, map(checksum, sums), strict=True))
        try:
            yield
        finally:
            rewritten, self._shown = self.rewritten(), {}
            self._split(rewritten)
            for index, partial in zip(indices, partials, strict=True):
                if index not in rewritten:
                    self.write([index], [partial])
            self.partial = indices

    def rewritten(self) -> list[int]:
        """In `all_reduced`: the partial variables that a callback has set or reset."""
        return [index for index, before in self._shown.items() if checksum(self.read([index])) != before]

    def take_rewritten(self, everyones: Sequence[list[int]]) -> None:
        """Where only some workers have set one, all take the value of the first of them."""
        for index in sorted(set().union(*everyones)):
            if not all(index in each for each in everyones):
                source = next(rank for rank, each in enumerate(everyones) if index in each)
                self.write([index], self._job.broadcast(self.read([index]), source))

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Puts every value back after the block."""
        saved = [(each, each.numpy()) for index in range(len(self._entries)) for each in self.held(index)]
        try:
            yield
        finally:
            for variable, value in saved:
                variable.assign(value)

    def refuse_drift(self, steps: int) -> None:
        """Raises if variables differ by more than unlike processors' rounding over `steps` explains."""
        differing = self._differing(self._replicated, locals_too=True) if self._replicas.count > 1 else []
        if not differing:
            return
        self._rounds_alike = False
        chiefs = self._job.broadcast(self.read(differing) if self._job.is_chief else [])
        tolerance = 1e-5 + 2e-6 * steps**0.5
        drifted = {
            self._entries[index].name
            for local in range(len(self._replicas.local))
            for index, chief, own in zip(differing, chiefs, self.read(differing, local), strict=True)
            if not _close(chief, own, tolerance)
        }
        self.write(differing, chiefs)
        self._spread(differing)
        if names := sorted(set().union(*self._job.exchange("drift", drifted))):
            raise ValueError(
                f"These variables have come to differ between replicas: {', '.join(names[:5])}"
                f"{' and more' * (len(names) > 5)}. Change variables with TensorFlow's ops inside the step, not from a "
                "Python call in it, and let a callback change them alike on every worker."
            )

    @property
    def _replicated(self) -> list[int]:
        partial = set(self.partial)
        return [index for index in range(len(self._entries)) if index not in partial and not self.is_sharded(index)]

    def _add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if self._index_of.setdefault(id(entry.variable), len(self._entries)) == len(self._entries):
                self._entries.append(entry)
                self._copies.append(mirrors.replicas_of(entry.variable, self._job.backend.devices))

    def _sums(self, indices: list[int]) -> Values:
        own = [self.read(indices, local) for local in range(len(self._replicas.local))]
        partials = [np.sum(each, axis=0, dtype=each[0].dtype) for each in zip(*own, strict=True)]
        is_sent = [True] * len(partials)
        if sum(each.nbytes for each in partials) > _WORTH_A_ROUND_BYTES:  # accumulators hold zeros after an update
            is_sent = list(np.any(self._job.exchange("nonzero partial sums", [each.any() for each in partials]), 0))
        sums = iter(self._job.all_reduce(list(itertools.compress(partials, is_sent))) if any(is_sent) else ())
        pairs = zip(partials, is_sent, strict=True)
        return [np.asarray(next(sums), each.dtype) if sent else np.zeros_like(each) for each, sent in pairs]

    def _split(self, indices: list[int]) -> None:
        """The first replica keeps the value, and the others get zeros."""
        for local, replica in enumerate(self._replicas.local):
            if replica:
                self.write(indices, list(map(np.zeros_like, self.read(indices, local))), local)

    def _differing(self, indices: Sequence[int], locals_too: bool) -> list[int]:
        local_count = len(self._replicas.local) if locals_too else 1
        watched, self._watched = self._watched, {}
        mine = [
            [_checksum_of(self._copies[index][local], watched.get(index)) for index in indices]
            for local in range(local_count)
        ]
        sums = np.concatenate(self._job.exchange("variable checksums", np.array(mine, np.uint32)))
        return [index for index, column in zip(indices, sums.T, strict=True) if (column != column[0]).any()]

    def _spread(self, indices: Iterable[int]) -> None:
        for index in indices:
            original, *copies = self._copies[index]
            for copy in copies:
                copy.assign(original)


def _shapes(entries: Iterable[Entry]) -> list[str]:
    return [f"{entry.variable.dtype.name}{lengths_of(entry.variable)}" for entry in entries]


def _bytes(variable: tf.Variable) -> int:
    return (variable.shape.num_elements() or 0) * variable.dtype.size


def _checksum_of(variable: tf.Variable, earlier: np.ndarray | None) -> int:
    """0 if it still is the `earlier` value. For a large one, TensorFlow's hash is quicker, and needs no copy."""
    value = variable.value()
    if earlier is not None and np.may_share_memory(earlier, np.asarray(value)):
        return 0
    if _bytes(variable) < _WORTH_AN_OP_BYTES:
        return checksum(np.asarray(value))
    with tf.device(devices.CPU):
        return checksum(tf.fingerprint(tf.reshape(value, [1, -1])))


def _close(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    if first.dtype.kind not in "fV":  # bfloat16 is "V"
        return np.array_equal(first, second)
    first, second = first.astype(np.float64), second.astype(np.float64)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=tolerance * scale, equal_nan=True)
