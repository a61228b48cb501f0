"""The interface between any kind of input and the compiled loop."""

import abc
import dataclasses
from collections.abc import Hashable
from typing import Any, Protocol, TypeVar

import tensorflow as tf

from tfpar.backends import devices
from tfpar.backends.communicator import Communicator
from tfpar.data.batch_shards import Batch, BatchShards, Replicas, ShardRatios, Spec, spec_of
from tfpar.data.digests.fingerprints import THOROUGH, Fingerprint

Fixed = TypeVar("Fixed", contravariant=True)
Carry = TypeVar("Carry")
INDEX_SPEC = tf.TensorSpec([], tf.int32)
NO_BATCHES = "The data is empty: it has no batches. Check how it was loaded or filtered."
ANOTHER_ORDER = (
    "The data's order is not the one before the checkpoint, so this pass may see some examples twice and others not "
    "at all. Seed its shuffles, and keep its options as they were."
)


class Reader(Hashable, Protocol[Fixed, Carry]):
    """The part of a cursor that runs inside the graph. It holds no data, so equal readers share a trace.

    `fixed` stays the same during one graph call, and `carry` moves on with each step.
    """

    def ready(self, fixed: Fixed, carry: Carry) -> tf.Tensor: ...

    def read(self, fixed: Fixed, carry: Carry) -> BatchShards: ...

    def advance(self, fixed: Fixed, carry: Carry) -> Carry: ...


class Cursor(abc.ABC):
    """A position in one pass over the data.

    `fill` may change `reader` and `specs`. A reader that is not ready has not ended the pass: only `fill` tells.
    """

    reader: Reader
    fixed: Any = None
    carry: Any = None
    specs: tuple[Spec, Spec]  # of `fixed` and `carry`
    one_at_a_time = False  # whether `fill` must run before every step

    @abc.abstractmethod
    def fill(self) -> bool:
        """Makes the next batch ready; False at the end of the pass. All workers call it together."""

    def peek(self) -> BatchShards:
        with tf.device(devices.CPU):
            return self.reader.read(self.fixed, self.carry)

    def drop(self) -> None:
        with tf.device(devices.CPU):
            self.carry = self.reader.advance(self.fixed, self.carry)

    def allow(self, batches: int | None) -> None:  # noqa: B027 - matters only where reading uses data up
        """Says how many more batches will be asked for, so that none is read ahead and lost."""

    def ratios_changed(self) -> None:  # noqa: B027 - matters only where batches are sharded ahead
        """The source's shard ratios have changed."""

    def close(self) -> None:  # noqa: B027
        """Stops any reading ahead."""


@dataclasses.dataclass(frozen=True)
class _RepeatingReader:
    def ready(self, fixed: BatchShards, carry: tf.Tensor) -> tf.Tensor:
        return tf.constant(True)

    def read(self, fixed: BatchShards, carry: tf.Tensor) -> BatchShards:
        return fixed

    def advance(self, fixed: BatchShards, carry: tf.Tensor) -> tf.Tensor:
        return carry


class Repeated(Cursor):
    """One batch, again and again."""

    def __init__(self, shards: BatchShards, spec: BatchShards) -> None:
        self.reader, self.fixed, self.carry, self.specs = _RepeatingReader(), shards, first_index(), (spec, INDEX_SPEC)

    def fill(self) -> bool:
        return True


class Source(abc.ABC):
    """Global batches that can be passed over again and again."""

    length: int | None = None  # batches in a pass, where known
    batch_size: int | None = None
    endless = False
    caches = False  # whether the first pass may be slower than the later ones
    runs_python = False  # whether looking at a batch runs the user's Python code, or uses the batch up
    ratios: ShardRatios | None = None
    _job: Communicator

    @property
    def replicas(self) -> Replicas:
        return Replicas.of(self._job, self.ratios)

    def set_ratios(self, ratios: ShardRatios) -> None:
        """Sets the shards' relative sizes, before any other call."""
        self.ratios = ratios

    @abc.abstractmethod
    def facts(self) -> dict[str, object]:
        """What must be equal on every worker, by the name to use in an error."""

    @abc.abstractmethod
    def sample(self) -> Batch:
        """A batch to build the model on, or None if there is none. It is not used up."""

    @abc.abstractmethod
    def open(self, number: int, seed: int, skip: int) -> Cursor:
        """Starts pass `number` after its first `skip` batches. Any shuffling follows from `seed`."""

    @abc.abstractmethod
    def fingerprint(self, budget: int = THOROUGH) -> Fingerprint:
        """Tells this data from other data. Its sampled part reads `budget` bytes of each array. All workers call it."""

    def repeats_its_order(self) -> bool:
        """False if a pass is known to have another order after a restart, whatever its seed."""
        return True

    def own_order(self) -> dict[str, Any]:
        """Plain data on the current pass's order, as far as that does not follow from its seed."""
        return {}

    def restore_order(self, order: dict[str, Any]) -> None:  # noqa: B027
        """Gives the next pass the `own_order` of one that was interrupted."""

    def spec(self) -> Spec:
        """The type of a batch, or None if there is none."""
        sample = self.sample()
        return None if sample is None else spec_of(sample, any_rows=True)

    def sync(self) -> None:  # noqa: B027
        """Further checks and preparation that involve the other workers."""

    def skip_pass(self, batches: int) -> None:  # noqa: B027
        """Repeats the effect that a pass of `batches` batches, read before a restart, had on later passes."""

    def restart(self) -> None:  # noqa: B027
        """What Keras does once before `fit`, and before each evaluation."""

    def begin_epoch(self) -> None:  # noqa: B027
        pass

    def end_epoch(self) -> None:  # noqa: B027
        pass


def first_index() -> tf.Tensor:
    with tf.device(devices.CPU):
        return tf.constant(0)
