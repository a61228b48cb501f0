"""The collectives that each replica puts into its graph, and what their implementations share."""

import abc

import tensorflow as tf

from tfpar.backends.devices import CPU

REDUCTIONS = ("sum", "max", "min")


class Collectives(abc.ABC):
    """One replica's collectives, on vectors of float32, float64, int32 or int64 of any length.

    `site` names a call: it is unique within a step and equal on all replicas. Collectives have no gradient.
    Calls may be made in conditions, in nested functions, and in loops that have `parallel_iterations=1`.
    All replicas must make them in the same order, and best in the order in which their inputs get ready.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def all_reduce(self, values: tf.Tensor, site: str, op: str = "sum", is_short: bool = False) -> tf.Tensor:
        """The "sum", "max" or "min" over all replicas. A sum also takes the backend's `compressed_types`.

        All replicas pass `is_short` for values so few that their rounds of messages cost more than their bytes.
        """
        if op not in REDUCTIONS:
            raise ValueError(f"Unknown op {op!r}. Choose one of: {', '.join(REDUCTIONS)}.")
        values = _vector(values)
        if self.size == 1:
            return values
        total = self._short_sum(values, site) if is_short and op == "sum" else self._all_reduce(values, site, op)
        return tf.ensure_shape(total, values.shape)

    def all_gather(self, values: tf.Tensor, lengths: tf.Tensor, site: str) -> tf.Tensor:
        """All replicas' values, joined in rank order. `lengths` has the length of each."""
        values, lengths = _vector(values), _vector(lengths)
        known = tf.get_static_value(lengths)
        total = None if known is None else int(known.sum())
        return values if self.size == 1 else tf.ensure_shape(self._all_gather(values, lengths, site), [total])

    def reduce_scatter(self, values: tf.Tensor, lengths: tf.Tensor, site: str) -> tf.Tensor:
        """This replica's shard of the sum. `lengths` has the length of each replica's shard."""
        values, lengths = _vector(values), _vector(lengths)
        known = tf.get_static_value(lengths)
        own = None if known is None else int(known[self.rank])
        return values if self.size == 1 else tf.ensure_shape(self._reduce_scatter(values, lengths, site), [own])

    def broadcast(self, values: tf.Tensor, root: int, site: str) -> tf.Tensor:
        """The values of replica `root`. The others pass any values of the same length."""
        values = _vector(values)
        return values if self.size == 1 else tf.ensure_shape(self._broadcast(values, root, site), values.shape)

    def all_to_all(self, values: tf.Tensor, site: str) -> tf.Tensor:
        """Cuts the values into `size` equal shards, and returns shard `rank` of every replica, in rank order."""
        values = _vector(values)
        return values if self.size == 1 else tf.ensure_shape(self._all_to_all(values, site), values.shape)

    def _short_sum(self, values: tf.Tensor, site: str) -> tf.Tensor:
        return self._all_reduce(values, site, "sum")

    @abc.abstractmethod
    def _all_reduce(self, values: tf.Tensor, site: str, op: str) -> tf.Tensor: ...

    @abc.abstractmethod
    def _all_gather(self, values: tf.Tensor, lengths: tf.Tensor, site: str) -> tf.Tensor: ...

    @abc.abstractmethod
    def _reduce_scatter(self, values: tf.Tensor, lengths: tf.Tensor, site: str) -> tf.Tensor: ...

    @abc.abstractmethod
    def _broadcast(self, values: tf.Tensor, root: int, site: str) -> tf.Tensor: ...

    @abc.abstractmethod
    def _all_to_all(self, values: tf.Tensor, site: str) -> tf.Tensor: ...


def pad_shards(values: tf.Tensor, lengths: tf.Tensor, width: tf.Tensor, order: list[int]) -> tf.Tensor:
    """Cuts the values by `lengths`, pads each shard to `width`, and joins them in `order`."""
    gaps = width - lengths
    shards = tf.split(values, lengths, num=len(order))
    zeros = tf.split(tf.zeros([tf.reduce_sum(gaps)], values.dtype), gaps, num=len(order))
    return tf.concat([each for rank in order for each in (shards[rank], zeros[rank])], 0)


def unpad_shards(padded: tf.Tensor, lengths: tf.Tensor, width: tf.Tensor, order: list[int]) -> tf.Tensor:
    """Undoes `pad_shards`."""
    with tf.device(CPU):  # a GPU would hold the result, which the host needs
        ordered = tf.gather(lengths, order)
    with_gaps = tf.split(padded, tf.reshape(tf.stack([ordered, width - ordered], 1), [-1]), num=2 * len(order))
    shards = dict(zip(order, with_gaps[::2], strict=True))
    return tf.concat([shards[rank] for rank in range(len(order))], 0)


def _vector(values: tf.Tensor) -> tf.Tensor:
    values = tf.convert_to_tensor(values)
    if values.shape.rank != 1:
        values = tf.ensure_shape(values, [None])
    return tf.stop_gradient(values) if values.dtype.is_floating else values
