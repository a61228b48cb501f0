"""Sends tensors of any type and shape through collectives that take vectors of four types."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from tfpar.compiler.ir import ops

_SENT_AS_THEY_ARE = (tf.float32, tf.float64, tf.int32, tf.int64)
GATHERED_BY_SUMS = (tf.float32, tf.int32, tf.int64)


class Collectives(Protocol):
    """What a graph needs of a backend. `site` names a call, and is the same on all replicas."""

    rank: int
    size: int

    def all_reduce(self, values: tf.Tensor, site: str, op: str = "sum", is_short: bool = False) -> tf.Tensor: ...

    def all_gather(self, values: tf.Tensor, lengths: tf.Tensor, site: str) -> tf.Tensor: ...

    def reduce_scatter(self, values: tf.Tensor, lengths: tf.Tensor, site: str) -> tf.Tensor: ...

    def broadcast(self, values: tf.Tensor, root: int, site: str) -> tf.Tensor: ...


class Cut(NamedTuple):
    """A tensor of this shape, of whose `axis` each replica holds so many indices."""

    shape: tuple[int, ...]
    axis: int
    counts: list[int]

    def shard_shape(self, rank: int) -> list[int]:
        return [self.counts[rank] if axis == self.axis else length for axis, length in enumerate(self.shape)]


def wire_type(dtype: tf.DType) -> tf.DType:
    if dtype.is_complex:
        return dtype.real_dtype
    if dtype in _SENT_AS_THEY_ARE:
        return dtype
    return tf.float32 if dtype.is_floating else tf.int32 if dtype.size < 4 else tf.int64


def all_reduce(
    peers: Collectives, tensors: Sequence[tf.Tensor], site: str, op: str, sent_as: tf.DType, is_short: bool = False
) -> list[tf.Tensor]:
    """Combines several tensors in one message."""
    vectors = [_flat(tensor) for tensor in tensors]
    joined = tf.concat(vectors, 0) if len(vectors) > 1 else vectors[0]
    if op == "sum" or not joined.dtype.is_floating:
        is_short &= sent_as == joined.dtype  # no gather takes bfloat16
        joined = tf.cast(peers.all_reduce(tf.cast(joined, sent_as), site, op, is_short), joined.dtype)
    else:  # whether a backend's maximum keeps a NaN depends on the order of its operands
        sign = 1 if op == "max" else -1
        both = peers.all_reduce(tf.concat([joined, sign * tf.cast(tf.math.is_nan(joined), joined.dtype)], 0), site, op)
        joined, has_nan = tf.split(both, 2)
        joined = tf.where(has_nan != 0, tf.constant(math.nan, joined.dtype), joined)
    sizes = [tf.size(each) if each.shape[0] is None else each.shape[0] for each in vectors]
    chunks = tf.split(joined, tf.stack(sizes), num=len(sizes)) if len(sizes) > 1 else [joined]
    return [_unflat(chunk, tensor.dtype, _shape(tensor)) for chunk, tensor in zip(chunks, tensors, strict=True)]


def sum_and_gather(
    peers: Collectives, tensors: Sequence[tf.Tensor], counts: dict[int, tf.Tensor], site: str
) -> list[tf.Tensor]:
    """One sum in float32, which gathers the tensors whose index has `counts`: each is zero in others' rows."""
    partials = list(tensors)
    for index, rows in counts.items():
        shard = partials[index]
        if shard.dtype.is_integer:  # float32 holds 16 bits exactly
            shard = tf.cast(tf.bitcast(shard, tf.int16), tf.float32)
        others = [tf.reduce_sum(rows[: peers.rank]), tf.reduce_sum(rows[peers.rank + 1 :])]
        partials[index] = ops.pad_along(shard, 0, others[0], others[1], -0.0)  # adding +0 would turn -0 into +0
    sums = all_reduce(peers, partials, site, "sum", tf.float32)
    for index in (index for index in counts if tensors[index].dtype.is_integer):
        sums[index] = tf.bitcast(tf.cast(sums[index], tf.int16), tensors[index].dtype)
    return sums


def all_gather(peers: Collectives, shard: tf.Tensor, counts: tf.Tensor, site: str) -> tf.Tensor:
    """Joins the shards along their first axis, where their lengths are `counts`."""
    row = tf.shape(shard)[1:]
    shape = tf.concat([tf.reduce_sum(counts, keepdims=True), row], 0)
    sizes = counts * tf.reduce_prod(row)
    if shard.dtype != tf.string:
        return _unflat(peers.all_gather(_flat(shard), sizes * (1 + shard.dtype.is_complex), site), shard.dtype, shape)
    own_lengths, codes = _encoded(shard)
    text_lengths = peers.all_gather(own_lengths, sizes, f"{site}/lengths")
    totals = tf.stack([tf.reduce_sum(each) for each in tf.split(text_lengths, sizes, num=peers.size)])
    return tf.reshape(_decoded(text_lengths, peers.all_gather(codes, totals, site)), shape)


def reduce_scatter(peers: Collectives, partial: tf.Tensor, counts: tf.Tensor, site: str) -> tf.Tensor:
    row = tf.shape(partial)[1:]
    own = peers.reduce_scatter(_flat(partial), counts * tf.reduce_prod(row), site)
    return _unflat(own, partial.dtype, tf.concat([counts[peers.rank : peers.rank + 1], row], 0))


def gather_weights(
    peers: Collectives, shards: Sequence[tf.Tensor], cuts: Sequence[Cut], site: str, after: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Joins the shards of several tensors, in one message, once the tensors `after` have been computed."""
    sizes, zeros = _shard_sizes(cuts, peers.size), list(map(_zero_from, after))
    with tf.control_dependencies(zeros):
        own = tf.concat([_flat(tf.identity(shard)) for shard in shards], 0)
    joined = peers.all_gather(own, sum(zeros, tf.constant(list(map(sum, sizes)))), site)
    if len(cuts) == 1 and cuts[0].axis == 0:
        return [_unflat(joined, shards[0].dtype, list(cuts[0].shape))]
    chunks = tf.split(joined, [size for row in sizes for size in row])
    gathered = []
    for index, (shard, cut) in enumerate(zip(shards, cuts, strict=True)):
        by_rank = enumerate(chunks[index :: len(cuts)])
        gathered.append(tf.concat([_unflat(v, shard.dtype, cut.shard_shape(rank)) for rank, v in by_rank], cut.axis))
    return gathered


def scatter_weights(peers: Collectives, partials: list[tf.Tensor], cuts: Sequence[Cut], site: str) -> list[tf.Tensor]:
    """This replica's shards of several sums, in one message."""
    sizes = _shard_sizes(cuts, peers.size)
    if len(cuts) == 1 and cuts[0].axis == 0:
        joined = _flat(partials[0])
    else:
        chunks = [tf.split(partial, cut.counts, cut.axis) for partial, cut in zip(partials, cuts, strict=True)]
        joined = tf.concat([_flat(each[rank]) for rank in range(peers.size) for each in chunks], 0)
    own = tf.split(peers.reduce_scatter(joined, tf.constant(list(map(sum, sizes))), site), sizes[peers.rank])
    return [_unflat(v, t.dtype, cut.shard_shape(peers.rank)) for v, t, cut in zip(own, partials, cuts, strict=True)]


def _zero_from(tensor: tf.Tensor) -> tf.Tensor:
    """A mere control dependency lets oneDNN fuse the tensor's op with a later one, which would wait for itself."""
    return tf.size(tf.where(tf.math.is_nan(tf.reshape(tensor, [-1])[:1]))) // 2


def _shard_sizes(cuts: Sequence[Cut], replicas: int) -> list[list[int]]:
    return [[math.prod(cut.shard_shape(rank)) for cut in cuts] for rank in range(replicas)]


def broadcast(peers: Collectives, tensor: tf.Tensor, site: str) -> tf.Tensor:
    """The first replica's tensor. The others need not know its shape, or even its rank."""

    def sent(values: tf.Tensor, length: ops.Index, name: str) -> tf.Tensor:
        values = values if peers.rank == 0 else ops.pad_along(values[:0], 0, 0, length)
        return peers.broadcast(values, 0, f"{site}/{name}")

    rank = sent(tf.rank(tensor)[None], 1, "rank")[0]
    shape = sent(_after(tf.shape(tensor), rank), rank, "shape")
    size = tf.reduce_prod(shape)
    if tensor.dtype != tf.string:
        values = sent(_after(_flat(tensor), size), size * (1 + tensor.dtype.is_complex), "values")
        return _unflat(values, tensor.dtype, shape)
    text_lengths, codes = _encoded(tensor)
    text_lengths = sent(_after(text_lengths, size), size, "lengths")
    total = tf.reduce_sum(text_lengths)
    return tf.reshape(_decoded(text_lengths, sent(_after(codes, total), total, "codes")), shape)


def _after(tensor: tf.Tensor, earlier: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([earlier]):
        return tf.identity(tensor)


def _shape(tensor: tf.Tensor) -> "list[int] | tf.Tensor":
    return tensor.shape.as_list() if tensor.shape.is_fully_defined() else tf.shape(tensor)


def _flat(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype.is_complex:
        tensor = tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], -1)
    tensor = tf.cast(tensor, wire_type(tensor.dtype))
    return tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1])


def _unflat(vector: tf.Tensor, dtype: tf.DType, shape: "list[int] | tf.Tensor") -> tf.Tensor:
    vector = tf.complex(vector[::2], vector[1::2]) if dtype.is_complex else tf.cast(vector, dtype)
    return vector if isinstance(shape, list) and len(shape) == 1 else tf.reshape(vector, tf.cast(shape, tf.int32))


def _encoded(texts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The length of each text, and all their bytes."""
    texts = tf.reshape(texts, [-1])
    return tf.strings.length(texts), tf.cast(tf.io.decode_raw(tf.strings.reduce_join(texts), tf.uint8), tf.int32)


def _decoded(text_lengths: tf.Tensor, codes: tf.Tensor) -> tf.Tensor:
    joined = tf.strings.reduce_join(tf.gather([bytes([code]) for code in range(256)], codes))
    return tf.strings.substr(joined, tf.cumsum(text_lengths, exclusive=True), text_lengths)
