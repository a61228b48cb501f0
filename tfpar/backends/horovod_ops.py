"""Collectives on Horovod's ops, each of which raises if a worker has failed.

A worker that fails calls Horovod's `join`. It then takes part in all-reduces with zeros, and Horovod
rejects the other collectives, unless it has them in its cache.
"""

import hashlib
from collections.abc import Callable
from types import ModuleType

import tensorflow as tf

from tfpar.backends.collectives import Collectives, pad_shards
from tfpar.backends.devices import CPU

_ABSENT = "a worker has failed"
_REJECTED = "is not supported with Join"


class HorovodOps(Collectives):
    """This worker's collectives. Integers travel by the CPU, and floats by `device`.

    Horovod's ops count as pure, so the optimizer would fold one whose input is constant, merge two whose inputs
    are equal, and prune one whose result is empty or unused, perhaps on this worker alone. So each input ends
    in a mark that is read from a variable, and an assertion reads the last element of each result. With NCCL
    nobody joins, and that element goes into a variable instead, for which the host need not wait.
    """

    def __init__(self, hvd: ModuleType, device: str, on_nccl: bool = False) -> None:
        super().__init__(hvd.rank(), hvd.size())
        self._hvd, self._device = hvd, device
        with tf.device(CPU):
            self._mark = tf.Variable([1.0], trainable=False)
        with tf.device(device):
            self._sink = tf.Variable(0.0, trainable=False) if on_nccl else None

    def _all_reduce(self, values: tf.Tensor, site: str, op: str) -> tf.Tensor:
        if op == "max":  # a worker's absence would not show in a maximum
            flip = tf.negative if values.dtype.is_floating else tf.bitwise.invert
            return flip(self._all_reduce(flip(values), site, "min"))
        kind, mark = (self._hvd.Sum, self.size) if op == "sum" else (self._hvd.Min, 1)
        return self._checked(self._start(self._hvd.allreduce, values, site, op=kind), mark)[:-1]

    def _all_gather(self, values: tf.Tensor, lengths: tf.Tensor, site: str) -> tf.Tensor:
        joined = self._checked(self._start(self._hvd.allgather, self._after_barrier(values, site), site), 1)
        sizes = tf.reshape(tf.stack([lengths, tf.ones_like(lengths)], 1), [-1])
        return tf.concat(tf.split(joined, sizes, num=2 * self.size)[::2], 0)

    def _reduce_scatter(self, values: tf.Tensor, lengths: tf.Tensor, site: str) -> tf.Tensor:
        width = tf.reduce_max(lengths)
        rows = tf.reshape(pad_shards(values, lengths, width, list(range(self.size))), [self.size, width])
        if "GPU" in self._device and values.dtype.is_floating:
            shards = self._checked(self._start(self._hvd.reducescatter, rows, site, op=self._hvd.Sum), self.size)
        else:  # Gloo's reduce-scatter breaks the connection, or gives wrong numbers, from a few megabytes
            shards = self._checked(self._start(self._hvd.alltoall, self._after_barrier(rows, site), site), 1)
        return tf.reduce_sum(shards, 0)[: lengths[self.rank]]

    def _broadcast(self, values: tf.Tensor, root: int, site: str) -> tf.Tensor:
        return self._checked(self._start(self._hvd.broadcast, values, site, root_rank=root), 1)[:-1]

    def _all_to_all(self, values: tf.Tensor, site: str) -> tf.Tensor:
        rows = tf.reshape(values, [self.size, tf.size(values) // self.size])
        rows = self._checked(self._start(self._hvd.alltoall, self._after_barrier(rows, site), site), 1)
        return tf.reshape(rows[:, :-1], [-1])

    def _start(self, hvd_op: Callable[..., tf.Tensor], values: tf.Tensor, site: str, **options: object) -> tf.Tensor:
        """Marks a vector, or each row of a matrix, and starts a collective once those before it have started.

        Nothing cancels one, so two workers that fail after starting different ones would wait for each other.
        """
        device = self._device if values.dtype.is_floating else CPU
        with tf.control_dependencies([values]), tf.device(CPU):
            self._mark.assign([1.0], read_value=False)  # writes keep their order
            mark = tf.cast(self._mark.read_value(), values.dtype)
        # Horovod matches ops by name, and TensorFlow takes few characters in one.
        name = "tfpar_" + hashlib.sha1(f"{site} {hvd_op.__name__}".encode()).hexdigest()[:16]
        with tf.device(device), tf.name_scope(name):  # in a scope of its own, it gets no number appended
            marked = tf.concat([values, mark if values.shape.rank == 1 else tf.broadcast_to(mark, [self.size, 1])], -1)
            if hvd_op in (self._hvd.allreduce, self._hvd.reducescatter):
                options["device_dense"] = device
            return hvd_op(marked, name=name, ignore_name_scope=True, **options)

    def _after_barrier(self, values: tf.Tensor, site: str) -> tf.Tensor:
        """For the collectives that Horovod caches, which crash a worker that is in `join`."""
        if self._sink is not None:
            return values
        with tf.control_dependencies([values]):
            barrier = self._all_reduce(tf.zeros(0, tf.int32), f"{site} barrier", "sum")
        with tf.control_dependencies([barrier]):
            return tf.identity(values)

    def _checked(self, result: tf.Tensor, mark: int) -> tf.Tensor:
        """The result, once its last element has shown that all workers took part."""
        last = result[-1] if result.shape.rank == 1 else tf.reshape(result, [-1])[-1]
        if self._sink is not None:
            check = self._sink.assign(tf.cast(last, tf.float32), read_value=False)
        else:
            complete = tf.equal(tf.cast(last, tf.int32), mark)
            check = tf.raw_ops.Assert(condition=complete, data=[_ABSENT], name="tfpar_complete")
        with tf.control_dependencies([check]):
            return tf.identity(result)


def met_a_join(error: BaseException) -> bool:
    """Whether a collective raised `error` because another worker had failed."""
    return _ABSENT in str(error) or _REJECTED in str(error)
