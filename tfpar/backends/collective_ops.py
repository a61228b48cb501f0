"""Collectives on TensorFlow's collective ops, with keys that every replica derives alike.

A strategy numbers its collectives as they run. The numbers fall out of step after an error, and one
number cannot serve a loop whose tensor changes size.
"""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Hashable, Iterator

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends import devices
from tfpar.backends.collectives import Collectives, pad_shards, unpad_shards
from tfpar.backends.devices import CPU

# Only a worker that is receiving sees at once that its peer has died. In a ring of fewer elements, one only sends.
_SHORTEST = 64
# TensorFlow binds a key to one shape for good. So a vector is padded, by at most 1/64, to one of these
# lengths, each with its key. Static lengths are no exception: only some replicas may know them as such.
_LENGTHS = np.array([step << shift for shift in range(25) for step in range(_SHORTEST, 2 * _SHORTEST)], np.int32)
_EXACT = len(_LENGTHS)  # one more key of each site, for one large length that is not padded
_LARGE = 4096  # elements; copying fewer costs nothing
_SITE_KEYS = 2**31 - 2**27  # the rest of an int32 is for lengths and failures
_MERGE_OPS = {"sum": "Add", "max": "Max", "min": "Min"}
_NCCL_TYPES = {tf.bfloat16: tf.float32, tf.int32: tf.int64}  # NCCL lacks the first, and a GPU holds no int32
_group_keys = itertools.count(7_000_001)  # clear of those that strategies hand out


class Group:
    """`size` replicas, of which this process has those on `devices`. All processes make their groups in one order."""

    def __init__(self, devices: list[str], first_rank: int, size: int) -> None:
        self.key, self.size, self.is_local = next(_group_keys), size, len(devices) == size
        self._exact_lengths: dict[Hashable, tf.Variable] = {}
        with tf.init_scope():
            with tf.device(CPU):
                self.key_offset = tf.Variable(0, trainable=False)
            self.order = self._find_order(devices, first_rank) if size > 1 else [0]

    def renew_keys(self) -> None:
        """A cancelled collective may leave half a message behind, so each failure moves on to new keys."""
        self.key_offset.assign_add(_EXACT + 1)
        for length in self._exact_lengths.values():  # which perhaps only some workers have set
            length.assign(-1)

    def is_exact(self, call: Hashable, length: tf.Tensor) -> tf.Tensor:
        """Whether this is the first large length that the call has had. Gradients never have another."""
        if call not in self._exact_lengths:
            self._exact_lengths[call] = _private.create_eagerly(initial_value=-1, trainable=False)
        first = self._exact_lengths[call].read_value()
        first = tf.where((first < 0) & (length >= _LARGE), length, first)
        self._exact_lengths[call].assign(first, read_value=False)
        return tf.equal(first, length)

    def at(self, key: tf.Tensor | int, hint: str = "ring") -> dict[str, object]:
        """The arguments by which the members of one collective find each other."""
        return {"group_size": self.size, "group_key": self.key, "instance_key": key, "communication_hint": hint}

    def _find_order(self, devices: list[str], first_rank: int) -> list[int]:
        """The ranks as TensorFlow orders them: by the name of their task, and GPUs by their links."""

        def gather(rank: int, device: str) -> tf.Tensor:
            with tf.device(device):
                token = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name=f"tfpar_order_{rank}")
                # Without a token of its own, each gather would wait for the one before.
                return tf.raw_ops.CollectiveGatherV2(input=[float(rank)], ordering_token=[token], **self.at(2**31 - 1))

        ranks = tf.function(lambda: [gather(*each) for each in enumerate(devices, first_rank)], autograph=False)()
        return [int(rank) for rank in ranks[0].numpy()]


class CollectiveOps(Collectives):
    """One member of a `Group`.

    TensorFlow matches a collective by the name of the loop around it too, which may differ between replicas.
    So each is a call of a function that is never inlined, and so is in no loop. `tracing_step` makes an exception.
    """

    def __init__(self, group: Group, rank: int, device: str) -> None:
        super().__init__(rank, group.size)
        self._group, self._device, self._on_gpu = group, device, "GPU" in device.upper()
        self._on_nccl = self._on_gpu and devices.have_nccl()
        self._functions: dict[Hashable, Callable[..., tf.Tensor]] = {}
        self._step: tf.Graph | None = None
        with tf.init_scope(), tf.device(device):
            self._token = tf.Variable(0.0, trainable=False)

    @contextlib.contextmanager
    def tracing_step(self) -> Iterator[None]:
        """All replicas call the current graph from the same loop, so its all-reduces can save a call and two copies."""
        outer, self._step = self._step, None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        try:
            yield
        finally:
            self._step = outer

    def _all_reduce(self, values: tf.Tensor, site: str, op: str) -> tf.Tensor:
        if tf.compat.v1.get_default_graph() is not self._step:
            return self._call(self._reduce, site, [values], op)
        kind, length = ("inline", values.dtype.name, op), tf.size(values)
        site_key = self._key(site, kind)
        key, width = _rounded_up(site_key, length)
        if values.shape[0] is None or values.shape[0] >= _LARGE:
            with tf.device(CPU):
                exact = self._group.is_exact((site, kind), length)
                key, width = tf.where(exact, site_key + _EXACT, key), tf.where(exact, length, width)
        with tf.device(self._device):
            padded = _padded(self._sendable(values), width)
            return tf.cast(self._reduce_padded(key, padded, op, [self._token.handle])[:length], values.dtype)

    def _short_sum(self, values: tf.Tensor, site: str) -> tf.Tensor:
        """Between processes, a ring gathers in half the rounds in which it reduces."""
        if self._on_gpu or self._group.is_local:
            return super()._short_sum(values, site)
        if tf.compat.v1.get_default_graph() is not self._step:
            return self._call(self._sum_gathered, site, [values])
        with tf.device(self._device):
            return self._sum_gathered(self._key(site, ("inline short", values.dtype.name)), values, self._token.handle)

    def _all_gather(self, values: tf.Tensor, lengths: tf.Tensor, site: str) -> tf.Tensor:
        return self._call(self._gather, site, [values, lengths])

    def _reduce_scatter(self, values: tf.Tensor, lengths: tf.Tensor, site: str) -> tf.Tensor:
        return self._call(self._scatter_sum, site, [values, lengths])

    def _broadcast(self, values: tf.Tensor, root: int, site: str) -> tf.Tensor:
        return self._call(self._pick if self._group.is_local else self._send_from, site, [values], root)

    def _all_to_all(self, values: tf.Tensor, site: str) -> tf.Tensor:
        return self._call(self._transpose, site, [values])

    def _call(self, body: Callable[..., tf.Tensor], site: str, inputs: list[tf.Tensor], *options: object) -> tf.Tensor:
        """Calls `body(key, *inputs, *options)`, which is traced once for all sites and lengths."""
        dtype = inputs[0].dtype
        kind = (body.__name__, dtype.name, *options)
        if kind not in self._functions:

            def collective(key: tf.Tensor, values: tf.Tensor, *lengths: tf.Tensor) -> tf.Tensor:
                with tf.device(self._device):
                    # Calls that write one variable run in program order, which NCCL needs. Those that use none
                    # would be put in order too, across the replicas in one graph, and wait for each other.
                    if self._on_gpu:
                        self._token.assign(0.0, read_value=False)
                    else:
                        self._token.read_value()
                    return tf.cast(body(key, self._sendable(values), *lengths, *options), dtype)

            specs = [tf.TensorSpec([], tf.int32), *(tf.TensorSpec([None], each.dtype) for each in inputs)]
            with tf.init_scope(), tf.device(None):
                self._functions[kind] = _private.never_inlined(collective).get_concrete_function(*specs)
        key = self._key(site, kind)
        with tf.device(self._device):
            return self._functions[kind](key, *inputs)

    def _key(self, site: str, kind: Hashable) -> tf.Tensor:
        with tf.device(CPU):
            return self._group.key_offset + zlib.crc32(f"{site} {kind}".encode()) % _SITE_KEYS

    def _sendable(self, values: tf.Tensor) -> tf.Tensor:
        return tf.cast(values, _NCCL_TYPES.get(values.dtype, values.dtype)) if self._on_gpu else values

    def _reduce(self, key: tf.Tensor, values: tf.Tensor, op: str) -> tf.Tensor:
        key, width = _rounded_up(key, tf.size(values))
        return self._reduce_padded(key, _padded(values, width), op, [])[: tf.size(values)]

    def _reduce_padded(self, key: tf.Tensor, values: tf.Tensor, op: str, tokens: list[tf.Tensor]) -> tf.Tensor:
        return tf.raw_ops.CollectiveReduceV2(
            input=values, merge_op=_MERGE_OPS[op], final_op="Id", ordering_token=tokens, **self._where(key)
        )

    def _sum_gathered(self, key: tf.Tensor, values: tf.Tensor, *tokens: tf.Tensor) -> tf.Tensor:
        key, width = _rounded_up(key, tf.size(values))
        own = _padded(values, width)[None]
        everyones = tf.raw_ops.CollectiveGatherV2(input=own, ordering_token=list(tokens), **self._where(key))
        return tf.reduce_sum(everyones, 0)[: tf.size(values)]

    def _gather(self, key: tf.Tensor, values: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        key, width = _rounded_up(key, tf.reduce_max(lengths))
        shards = tf.raw_ops.CollectiveGatherV2(input=_padded(values, width), ordering_token=[], **self._where(key))
        return unpad_shards(shards, lengths, width, self._group.order)

    def _scatter_sum(self, key: tf.Tensor, values: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        # Across processes, the leader resolves NCCL's reduce-scatter without the hint, and finds no implementation.
        if self._on_nccl and not self._group.is_local:
            total = self._reduce(key, values, "sum")[tf.reduce_sum(lengths[: self.rank]) :]
        elif self._on_nccl:
            key, width = _rounded_up(key, tf.reduce_max(lengths))
            shards = pad_shards(values, lengths, width, self._group.order)
            total = tf.raw_ops.CollectiveReduceScatterV2(
                input=shards, merge_op="Add", final_op="Id", ordering_token=[], **self._where(key)
            )
        elif self.size == 2:  # they swap halves, which needs no barrier
            halves, other = tf.split(values, lengths, num=2), 1 - self.rank
            key, width = _rounded_up(key, tf.reduce_max(lengths))
            sent = _padded(halves[other], width)
            both = tf.raw_ops.CollectiveGatherV2(input=sent, ordering_token=[], **self._where(key))
            total = halves[self.rank] + both[self._group.order.index(other) * width :][: lengths[self.rank]]
        else:  # that op has no implementation but NCCL's; this sends the same bytes
            total = tf.reduce_sum(self._exchange_shards(key, values, lengths), 0)
        return total[: lengths[self.rank]]

    def _transpose(self, key: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        lengths = tf.fill([self.size], tf.size(values) // self.size)
        if self._on_nccl:  # its all-to-all reaches only this process's members, and orders them by GPU, not by rank
            everyones = tf.reshape(self._gather(key, values, self.size * lengths), [self.size, self.size, lengths[0]])
            return tf.reshape(everyones[:, self.rank], [-1])
        rows = self._exchange_shards(key, values, lengths)
        return unpad_shards(tf.reshape(rows, [-1]), lengths, tf.shape(rows)[1], self._group.order)

    def _exchange_shards(self, key: tf.Tensor, values: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """This replica's shard from each replica, as padded rows in the group's order."""
        # An all-to-all goes on waiting to send to a peer that has died, whereas a barrier raises.
        barrier = [] if self._group.is_local else [self._barrier(key)]
        key, width = _rounded_up(key + 1, tf.reduce_max(lengths))
        rows = tf.reshape(pad_shards(values, lengths, width, self._group.order), [self.size, -1])
        with tf.control_dependencies(barrier):
            return tf.raw_ops.CollectiveAllToAllV2(input=rows, ordering_token=[], **self._where(key))

    def _send_from(self, key: tf.Tensor, values: tf.Tensor, root: int) -> tf.Tensor:
        # Rank 0 waits beyond the reach of cancellation until all have entered a broadcast with a new key.
        # So it enters after a barrier, which the others pass while they are entering.
        barrier = self._barrier(key)
        key, width = _rounded_up(key + 1, tf.size(values))
        with tf.control_dependencies([barrier] if self.rank == 0 else []):
            if self.rank == root:
                sent = tf.raw_ops.CollectiveBcastSendV2(input=_padded(values, width), **self._where(key))
            else:
                sent = tf.raw_ops.CollectiveBcastRecvV2(T=values.dtype, shape=[width], **self._where(key))
        with tf.control_dependencies([sent]):  # unlike the other collectives, these are pruned where unused
            tf.raw_ops.Assert(condition=True, data=[0])
        return sent[: tf.size(values)]

    def _barrier(self, key: tf.Tensor) -> tf.Tensor:
        where = self._group.at(key, "ring")  # NCCL would take it out of order
        zeros = tf.zeros(_SHORTEST)
        return tf.raw_ops.CollectiveReduceV2(input=zeros, merge_op="Add", final_op="Id", ordering_token=[], **where)

    def _pick(self, key: tf.Tensor, values: tf.Tensor, root: int) -> tf.Tensor:
        """A broadcast within one process, where every member would wait as rank 0 does in `_send_from`."""
        with tf.device(CPU):
            lengths = tf.one_hot(root, self.size, tf.size(values), 0)
        return self._gather(key, values[: lengths[self.rank]], lengths)

    def _where(self, key: tf.Tensor) -> dict[str, object]:
        return self._group.at(key, "nccl" if self._on_nccl else "ring")


def local_collectives(devices: list[str]) -> list[Collectives]:
    """The collectives of one replica on each of this process's `devices`, all to be used in one graph."""
    return list(_local_members(tuple(devices)))


@functools.cache
def _local_members(devices: tuple[str, ...]) -> list[CollectiveOps]:
    group = Group(list(devices), 0, len(devices))
    return [CollectiveOps(group, rank, device) for rank, device in enumerate(devices)]


def _rounded_up(key: tf.Tensor, length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The key for a vector of this length, and the length to pad it to."""
    with tf.device(CPU):
        if (known := tf.get_static_value(length)) is not None:
            index = np.searchsorted(_LENGTHS, known)
            return key + int(index), tf.constant(_LENGTHS[index])
        index = tf.searchsorted(_LENGTHS, [length])[0]
        return key + index, tf.gather(_LENGTHS, index)


def _padded(values: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    return tf.pad(values, [[0, width - tf.size(values)]])  # no copy, if it adds nothing
