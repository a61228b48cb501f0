"""An NVIDIA DALI pipeline as input. Its reader runs on across epochs, so tfpar cuts out each pass's examples."""

import itertools
import math
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfpar.backends.communicator import Communicator, by_rank
from tfpar.data.adapters.iterables import PythonBatches, as_tensors
from tfpar.data.adapters.per_worker import JoinedBatches, alone
from tfpar.data.batch_shards import Batch, Replicas
from tfpar.data.digests.fingerprints import Fingerprint
from tfpar.data.source import Source
from tfpar.options import require_count


def is_dali(source: object) -> bool:
    library = sys.modules.get("nvidia.dali")
    return library is not None and isinstance(source, library.Pipeline)


class DaliPipeline:
    """Batches for `fit` and `Loop`, made by `pipeline`. Iterating over it gives one pass of this process's batches."""

    def __init__(self, pipeline: Any, batch_size: int | None, drop_remainder: bool) -> None:
        require_count("batch_size", batch_size)
        self._examples = _Examples(pipeline)
        self.shards = self._examples.shards
        self.batch_size: int = batch_size or pipeline.max_batch_size * self.shards
        if self.batch_size < self.shards:
            raise ValueError(f"batch_size is {batch_size}. Pass at least one row for each of the {self.shards} shards.")
        self._own_rows = int(Replicas(self.shards, ()).rows(self.batch_size)[self._examples.first_shard])
        self._fewest_rows = self._own_rows if drop_remainder else 1

    def __iter__(self) -> Iterator[np.ndarray | tuple[np.ndarray, ...]]:
        blocks = self._examples.next_pass(self._own_rows)
        return (_as_batch(block) for block in blocks if len(block[0]) >= self._fewest_rows)

    def __len__(self) -> int:
        if (length := self.length) is None:
            raise TypeError("Only reading tells this pipeline's length.")
        return length

    @property
    def length(self) -> int | None:
        """None without a reader, and where the passes differ."""
        sizes = {self._examples.count(number) for number in range(self.shards)}
        lengths = {None if size is None else (size - self._fewest_rows) // self._own_rows + 1 for size in sizes}
        return lengths.pop() if len(lengths) == 1 else None

    def first_batch(self) -> Batch:
        block = self._examples.peek(self._own_rows)
        return as_tensors(_as_batch(block)) if block else None

    def as_source(self, job: Communicator) -> Source:
        places = job.exchange("DALI's shards", (self._examples.first_shard, self.shards))
        if all(count == 1 for _, count in places):
            return _DaliBatches(job, self)
        if sorted(places) != [(rank, job.num_workers) for rank in range(job.num_workers)]:
            raise ValueError(
                f"The DALI readers have {by_rank(f'shard {shard} of {count}' for shard, count in places)}, which do "
                "not make up the data. Give each shard_id=job.rank and num_shards=job.num_workers."
            )
        return JoinedBatches(job, _DaliBatches(alone(job), self))


class _DaliBatches(PythonBatches):
    def __init__(self, job: Communicator, data: DaliPipeline) -> None:
        super().__init__(job, iter(()))
        self._data, self.length = data, data.length

    def sample(self) -> Batch:
        return self._data.first_batch()

    def skip_pass(self, batches: int) -> None:
        """Catching up would mean decoding every earlier epoch."""

    def repeats_its_order(self) -> bool:
        return False

    def fingerprint(self, budget: int = 0) -> Fingerprint:
        return Fingerprint()  # nothing tells whether its first batch is random


class _Examples:
    """Reads a pipeline in blocks. A block has one array for each of the pipeline's outputs, with the same examples."""

    def __init__(self, pipeline: Any) -> None:
        pipeline.build()
        readers = list(pipeline.reader_meta().values())
        if any(each != readers[0] for each in readers):
            raise ValueError(f"The DALI pipeline's readers differ: {readers}. Give them one length and one sharding.")
        self._pipeline, self._reader = pipeline, readers[0] if readers else {}
        self.first_shard, self.shards = self._reader.get("shard_id", 0), self._reader.get("number_of_shards", 1)
        self._waiting: list[np.ndarray] = []  # what has been read and not used
        self._passes = 0  # that have begun
        self._left: float = 0  # of the current pass, with its padding
        self._has_ended = False  # without a reader, whether the source has said so
        self._lock = threading.Lock()  # the thread of an earlier pass may still be reading

    def count(self, number: int) -> int | None:
        """How many examples that pass has. Unless told to stick to its shard, a reader moves on to the next."""
        if not self._reader:
            return None
        shard = (self.first_shard + number * (not self._reader["stick_to_shard"])) % self.shards
        total = self._reader["epoch_size"]
        return int(total * (shard + 1) // self.shards - total * shard // self.shards)

    def peek(self, rows: int) -> list[np.ndarray]:
        with self._lock:
            self._finish_pass()
            rows = self._read(min(rows, self.count(self._passes) or rows))
            return [each[:rows] for each in self._waiting] if rows else []

    def next_pass(self, rows: int) -> Iterator[list[np.ndarray]]:
        with self._lock:
            self._finish_pass()
            count, self._passes = self.count(self._passes), self._passes + 1
            self._left = math.inf if count is None else self._padded(count)
            number = self._passes
        for first in itertools.count(0, rows) if count is None else range(0, count, rows):
            with self._lock:
                if number != self._passes:  # a later pass has begun
                    return
                block = self._take(rows if count is None else min(rows, count - first))
            if not block:
                return
            yield block

    def _padded(self, count: int) -> int:
        if not self._reader["pad_last_batch"]:
            return count
        batch = self._pipeline.max_batch_size
        return int(math.ceil(self._reader["epoch_size_padded"] / self.shards / batch) * batch)

    def _finish_pass(self) -> None:
        """A source without a reader may never end, so it goes on where it is."""
        while self._reader and self._left:
            self._take(int(min(self._left, self._pipeline.max_batch_size)))
        if self._has_ended and not self._held:
            self._pipeline.reset()
            self._has_ended = False

    @property
    def _held(self) -> int:
        return len(self._waiting[0]) if self._waiting else 0

    def _take(self, rows: int) -> list[np.ndarray]:
        rows = self._read(rows)
        block, self._waiting = [each[:rows] for each in self._waiting], [each[rows:] for each in self._waiting]
        self._left -= rows
        return block if rows else []

    def _read(self, rows: int) -> int:
        """Runs the pipeline until `rows` examples are waiting, or it ends. Returns how many of them there are."""
        while self._held < rows and not self._has_ended:
            try:
                block = list(map(_as_array, self._pipeline.run()))
            except StopIteration:
                self._has_ended, self._left = True, 0
                break
            pairs = zip(self._waiting, block, strict=True)
            self._waiting = [np.concatenate(pair) for pair in pairs] if self._held else block
        return min(rows, self._held)


def _as_array(output: Any) -> np.ndarray:
    output = output.as_cpu() if hasattr(output, "as_cpu") else output
    if len(set(map(tuple, output.shape()))) > 1:
        raise ValueError("A DALI output has examples of several shapes. End it with fn.resize, fn.crop or fn.pad.")
    return np.array(output.as_array())  # DALI uses its buffer again


def _as_batch(block: list[np.ndarray]) -> np.ndarray | tuple[np.ndarray, ...]:
    return tuple(block) if len(block) > 1 else block[0]
