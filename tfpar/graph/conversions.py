"""Changes of layout. These are the only places where replicas talk."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfpar.graph import ops, shapes
from tfpar.graph.building import Builder
from tfpar.graph.ir import Value
from tfpar.graph.layouts import Layout, Partial, Sharded, weight_rows
from tfpar.graph.lengths import Length
from tfpar.graph.rules.base import ELSEWHERE
from tfpar.graph.transfers import Cut


def local_like(value: Value, layout: Layout) -> Value:
    """A new value for what a replica holds of `value`."""
    axis, own = (layout.axis, layout.length) if isinstance(layout, Sharded) else (None, None)
    local = Value(value.dtype, shapes.static_shape(value, axis, own if isinstance(own, int) and own else None))
    local.dims, local.is_share = value.dims, axis is not None
    return local


def all_reduce(builder: Builder, value: Value, term: Value, layout: Partial, **attrs: Any) -> Value:
    return builder.collective(
        "AllReduce", [term], value, op=layout.op, bytes=value.bytes, source=value.node or term.node, **attrs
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
    rows = weight_rows(layout)
    gather = functools.partial(builder.collective, "AllGather", is_of_replicas=rows is not None)
    if cut := cut_of(value, layout):
        return gather([share], value, bytes=value.bytes, cuts=[cut], is_weight=rows is not None and not rows.stays)
    if axis == 0 and not others and first.outer == first.inner == 1:
        return gather([share, builder.counts(first.rows)], value, bytes=value.bytes)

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
        blocks.append(gather([block, builder.counts(segment.rows)], block, bytes=size))
        offset += segment.length
    totals = builder.dims([segment.total for segment in layout.segments])
    return builder.call("Rearrange", join, [builder.dims(_sized(value, axis)), totals, *blocks], value)


def reduce_scatter(builder: Builder, value: Value, term: Value, layout: Sharded) -> Value:
    """Only for a layout that `is_plain`, or that has a `cut_of`."""
    attrs = {"op": "sum", "bytes": value.bytes, "source": value.node or term.node}
    if cut := cut_of(value, layout):
        return builder.collective("ReduceScatter", [term], local_like(value, layout), cuts=[cut], **attrs)
    counts = builder.counts(layout.segments[0].rows)
    return builder.collective("ReduceScatter", [term, counts], local_like(value, layout), **attrs)


def cut_of(value: Value, layout: Sharded) -> Cut | None:
    """How a weight, or a tensor like one, is divided, if the shape of every part is known before the step runs."""
    rows = weight_rows(layout)
    if rows is None or not layout.is_contiguous or not value.dtype.is_floating or not value.has_fixed_dims:
        return None
    if value.dims[layout.axis] != layout.total:
        return None
    return Cut(value.dims, layout.axis, [count * (value.dims[layout.axis] // rows) for count in rows.counts])


def within_part(builder: Builder, indices: Value, layout: Sharded) -> Value:
    """Indices of a weight's rows, counted within this replica's part. Those that are out of range stay so."""

    def renumber(tensor: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
        start, length, total = tf.unstack(place, 3)
        own = tf.where((tensor >= start) & (tensor < start + length), tensor - start, tf.cast(ELSEWHERE, tensor.dtype))
        return tf.where(tensor < 0, tensor + ELSEWHERE, tf.where(tensor < total, own, tensor))

    (segment,) = layout.segments
    place = builder.dims([segment.start * segment.inner, segment.length, segment.total], indices.dtype)
    return builder.call("Renumber", renumber, [indices, place], indices)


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
    return layout.axis == 0 and layout.is_contiguous and layout.segments[0].inner == 1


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
