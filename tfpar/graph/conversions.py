"""Changes of layout. These are the only places where replicas talk."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfpar.graph import ops, shapes
from tfpar.graph.building import Builder
from tfpar.graph.ir import Value
from tfpar.graph.layouts import Layout, Partial, Segment, Sharded
from tfpar.graph.lengths import Length


def local_like(value: Value, layout: Layout) -> Value:
    """A new value for what a replica holds of `value`."""
    local = Value(value.dtype, shapes.static_shape(value, layout.axis if isinstance(layout, Sharded) else None))
    local.dims = value.dims
    return local


def all_reduce(builder: Builder, value: Value, term: Value, layout: Partial) -> Value:
    return builder.collective(
        "AllReduce", [term], value, op=layout.op, bytes=value.bytes, source=value.node or term.node
    )


def as_term(builder: Builder, value: Value, whole: Value, layout: Partial) -> Value:
    """The first replica keeps the value, and the others get zeros."""

    def keep_first(tensor: tf.Tensor, replica: tf.Tensor, *pieces: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.equal(replica + pieces[0] if pieces else replica, 0), tensor, tf.zeros([], tensor.dtype))

    if layout.op != "sum":
        return whole
    return builder.call("Term", keep_first, [whole, builder.replica, *builder.pieces[:1]], value)


def all_gather(builder: Builder, value: Value, share: Value, layout: Sharded) -> Value:
    axis, (first, *others) = layout.axis, layout.segments
    if axis == 0 and not others and first.outer == first.inner == 1:
        return builder.collective("AllGather", [share, builder.counts(first.rows)], value, bytes=value.bytes)

    def rows_first(tensor: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
        return tf.transpose(_segment(tensor, axis, place), [1, 0, 2])

    def join(shape: tf.Tensor, totals: tf.Tensor, *blocks: tf.Tensor) -> tf.Tensor:
        return _joined([tf.transpose(block, [1, 0, 2]) for block in blocks], shape, axis, totals)

    blocks = []
    offset: Length = 0
    for segment in layout.segments:
        place = builder.dims([offset, segment.outer, segment.own_rows, segment.inner])
        block = builder.call("Rearrange", rows_first, [share, place], Value(value.dtype, [None] * 3))
        size = value.bytes // len(layout.segments)
        blocks.append(builder.collective("AllGather", [block, builder.counts(segment.rows)], block, bytes=size))
        offset += segment.length
    totals = builder.dims([segment.total for segment in layout.segments])
    return builder.call("Rearrange", join, [builder.dims(_sized(value, axis)), totals, *blocks], value)


def reduce_scatter(builder: Builder, value: Value, term: Value, layout: Sharded) -> Value:
    """Only for whole rows on the first axis."""
    counts = builder.counts(layout.segments[0].rows)
    return builder.collective("ReduceScatter", [term, counts], local_like(value, layout), bytes=value.bytes)


def take_share(builder: Builder, value: Value, whole: Value, layout: Sharded) -> Value:
    axis, is_proved = layout.axis, value.dims is not None and value.dims[layout.axis] == layout.total

    def take(tensor: tf.Tensor, total: tf.Tensor, *places: tf.Tensor) -> tf.Tensor:
        if not is_proved:
            tensor = ops.with_rank(ops.requiring(tf.equal(tf.shape(tensor)[axis], total), tensor), value.rank)
        if layout.is_contiguous:
            return ops.slice_along(tensor, axis, places[0][4] * places[0][3], places[0][6])
        blocks = [ops.slice_along(_segment(tensor, axis, place), 1, place[4], place[5]) for place in places]
        return _joined(blocks, tf.shape(tensor), axis, tf.stack([place[6] for place in places]))

    places = []
    offset: Length = 0
    for segment in layout.segments:
        places.append(builder.dims([offset, *segment, segment.start, segment.own_rows, segment.length]))
        offset += segment.total
    return builder.call("Share", take, [whole, builder.length(layout.total), *places], local_like(value, layout))


def with_matching_lengths(builder: Builder, share: Value, totals: Sequence[Length], broadcasts: bool) -> Value:
    """The lengths of shares may fit where those of the whole tensors do not."""

    def check(tensor: tf.Tensor, totals: tf.Tensor) -> tf.Tensor:
        longest = tf.reduce_max(tf.where(tf.equal(totals, 1), 0, totals) if broadcasts else totals)
        return ops.requiring(tf.reduce_all(tf.equal(totals, longest) | (tf.equal(totals, 1) & broadcasts)), tensor)

    return builder.call("Share", check, [share, builder.dims(totals)], share)


def is_plain(layout: Sharded) -> bool:
    return layout.axis == 0 and layout.segments == (Segment(1, layout.total, 1),)


def _sized(value: Value, axis: int) -> list[Length]:
    return [0 if each == axis else length for each, length in enumerate(value.dims)]


def _segment(tensor: tf.Tensor, axis: int, place: tf.Tensor) -> tf.Tensor:
    """The stretch of `axis` at `place`, with all axes folded into three, of which the middle one has the rows."""
    offset, outer, rows, inner = tf.unstack(place[:4], 4)
    shape = tf.shape(tensor)
    folded = [tf.reduce_prod(shape[:axis]) * outer, rows, inner * tf.reduce_prod(shape[axis + 1 :])]
    return tf.reshape(ops.slice_along(tensor, axis, offset, outer * rows * inner), folded)


def _joined(blocks: Sequence[tf.Tensor], shape: Any, axis: int, sizes: tf.Tensor) -> tf.Tensor:
    pieces = [
        tf.reshape(block, tf.concat([shape[:axis], sizes[index : index + 1], shape[axis + 1 :]], 0))
        for index, block in enumerate(blocks)
    ]
    return tf.concat(pieces, axis) if len(pieces) > 1 else pieces[0]
