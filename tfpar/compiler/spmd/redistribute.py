"""Gets a tensor from the placement that it has into the one that an op needs.

Partial to replicated is an all-reduce, partial to sharded a reduce-scatter, and sharded to replicated an all-gather.
Replicated to sharded is a slice. In this file `value` is a global tensor, and the other values are a replica's.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfpar.compiler.ir import ops, shapes
from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.ir.lengths import Length, Symbol
from tfpar.compiler.lowering.kernels.transfers import Cut
from tfpar.compiler.spmd import empty_shards, rules
from tfpar.compiler.spmd.builder import Builder
from tfpar.compiler.spmd.placements import REPLICATED, Partial, Placement, Replicated, Reserve, Sharded, weight_rows
from tfpar.compiler.spmd.rules.base import ELSEWHERE, Dims, Plan, Wanted, WithinShard
from tfpar.compiler.spmd.rules.pointwise import POINTWISE

_EXPANDING = {"OneHot", "BroadcastTo", "Tile", "Reshape", "Transpose", "EnsureShape", *POINTWISE}
_MOST_STEPS_UPSTREAM = 60
_LEAST_TO_SCATTER = 1 << 16  # bytes; a smaller tensor is better all-reduced in a bucket with others


class Placed(NamedTuple):
    placement: Placement
    local: Value


class Redistributor:
    """Knows each global tensor's placement and local value. It makes each conversion once, when it is first needed."""

    def __init__(self, replicas: int, has_micro_batches: bool, forced_replicated: set[Node]) -> None:
        self.builder = Builder(replicas, has_micro_batches, self._measure)
        self.placed: dict[Value, Placed] = {}
        self.local_nodes: dict[Node, Node] = {}
        self.forced_replicated = forced_replicated
        self.recomputable: set[Node] = set()  # pure nodes that ran replicated, and can run again for a shard
        self.batch_rows: set[Length] = set()  # those whose counts come with the batch
        self._consumer: Node | None = None
        self._steps_upstream = 0

    def enter(self, node: Node) -> None:
        """What is added from now on is made for this node."""
        self.builder.origin, self._consumer = node.origin, node

    def placement(self, value: Value) -> Placement:
        return self.placed[value].placement

    def is_gathered(self, value: Value) -> bool:
        return self.builder.cached((self.placed[value].local, REPLICATED)) is not None

    def is_expanded(self, value: Value, most_ops: int = 8) -> bool:
        """Whether a batch shard is computed from far smaller tensors, as one-hot labels are, and so cheap to redo."""
        node, placement = value.node, self.placement(value)
        if not most_ops or not isinstance(placement, Sharded) or weight_rows(placement) is not None:
            return False
        if node is None or node.type not in _EXPANDING or value.dtype == tf.variant:
            return False
        large = (each for each in node.inputs if each.size >= value.size and self.placement(each) != REPLICATED)
        return all(self.is_expanded(each, most_ops - 1) for each in large)

    def redistribute(self, value: Value, placement: Placement = REPLICATED) -> Value:
        current, local = self.placed[value]
        if current == placement:
            return local
        depth = max(value.depth, placement.depth if isinstance(placement, Sharded) else 0)
        return self.builder.once((local, placement), depth, lambda: self._convert(value, placement))

    def run(self, node: Node, plan: Plan) -> list[Value]:
        """Redistributes the node's inputs as `plan` wants them, and adds it to the replica's graph."""
        inputs = [self._input(value, wanted) for value, wanted in zip(node.inputs, plan.inputs, strict=True)]
        if len(plan.broadcast) > 1:
            index = next(index for index, wanted in enumerate(plan.inputs) if isinstance(wanted, Sharded))
            inputs[index] = _with_matching_lengths(self.builder, inputs[index], plan.broadcast, broadcasts=True)
        inputs += map(self.builder.length, plan.lengths)
        function = empty_shards.function_for(node, plan, self.batch_rows)
        return self.add_local(node, inputs, plan.outputs, function=function)

    def add_local(self, node: Node, inputs: list[Value], placements: list[Placement], **changes: Any) -> list[Value]:
        """Adds the replica's copy of a node, whose outputs have these placements."""
        outputs = [local_like(*pair) for pair in zip(node.outputs, placements, strict=True)]
        controls = tuple(self.local_nodes.get(each, each) for each in node.control_inputs)
        local = dataclasses.replace(node, inputs=inputs, outputs=outputs, control_inputs=controls, **changes)
        self.local_nodes[node] = self.builder.add(local)
        for value in outputs:
            value.is_uniform = isinstance(value.placement, Replicated)
        return outputs

    def _input(self, value: Value, wanted: Wanted) -> Value:
        builder = self.builder
        if isinstance(wanted, Dims):
            return builder.dims(wanted.lengths, value.dtype, value.dims)
        if isinstance(wanted, WithinShard):
            indices, placement = self.redistribute(value), wanted.placement
            return builder.once((indices, wanted), indices.depth, lambda: _within_shard(builder, indices, placement))
        return self.redistribute(value, wanted)

    def _convert(self, value: Value, wanted: Placement) -> Value:
        builder, (current, local) = self.builder, self.placed[value]
        is_cheap = weight_rows(wanted) is not None and self.is_expanded(value)
        may_recompute = value.node in self.recomputable if isinstance(current, Replicated) else is_cheap
        if may_recompute and isinstance(wanted, Sharded) and (shard := self._recomputed_as_shard(value, wanted)):
            return shard
        if value.dtype in (tf.variant, tf.resource) or isinstance(wanted, Reserve) or isinstance(current, Reserve):
            attrs = {"value": value, "consumer": self._consumer}
            return builder.add(Node("Stuck", [local], [value.like()], attrs, builder.origin)).output
        if isinstance(wanted, Partial):
            return _as_partial(builder, value, self.redistribute(value), wanted)
        if isinstance(wanted, Sharded):
            if isinstance(current, Sharded) and wanted.lines_up_with(current):
                return _with_matching_lengths(builder, local, [current.total, wanted.total], broadcasts=False)
            is_pending = current == Partial() and not self.is_gathered(value)
            if is_pending and (_cut(value, wanted) or (not builder.has_micro_batches and can_scatter(value, wanted))):
                return _reduce_scatter(builder, value, local, wanted)
            return _take_shard(builder, value, self.redistribute(value), wanted)
        if isinstance(current, Partial):
            return all_reduce(builder, value, local, current)
        assert isinstance(current, Sharded)
        if self._follows_from_replicated(value.node):
            return self.run(value.node, Plan.replicated(value.node))[0]
        return all_gather(builder, value, local, current)

    def _follows_from_replicated(self, node: Node | None, most_ops: int = 4) -> bool:
        """Whether it is quicker to compute than to gather, as the squares of rows that were gathered already are."""
        if not most_ops or node is None or node.type not in POINTWISE or node.output.dtype == tf.variant:
            return False

        def is_at_hand(value: Value) -> bool:
            placement = self.placement(value)
            if placement == REPLICATED or self.is_gathered(value):
                return True
            return isinstance(placement, Sharded) and self._follows_from_replicated(value.node, most_ops - 1)

        return all(map(is_at_hand, node.inputs))

    def _recomputed_as_shard(self, value: Value, placement: Sharded) -> Value | None:
        """Runs the value's node again for a shard, so that the global tensor is only made if another op needs it."""
        node = value.node
        if node in self.forced_replicated or self._steps_upstream >= _MOST_STEPS_UPSTREAM:
            return None
        if value.dtype != tf.variant and (value.dims is None or value.dims[placement.axis] != placement.total):
            return None
        index, rule = node.outputs.index(value), rules.find(node)
        plan = rule and rule.from_output(node, index, placement)
        if not plan or plan.outputs[index] != placement or any(isinstance(each, Reserve) for each in plan.inputs):
            return None
        consumer, self._consumer = self._consumer, node
        self._steps_upstream += 1
        outputs = self.run(node, plan)
        self._steps_upstream -= 1
        self._consumer = consumer
        return outputs[index]

    def _measure(self, symbol: Symbol) -> Value:
        """The symbol's value, read at run time from the tensor that it comes from."""
        builder, source, index = self.builder, symbol.source, symbol.index
        scalar = Value(tf.int32 if symbol.is_axis else source.dtype, [])
        if not symbol.is_axis:
            return builder.call("Dims", lambda x: tf.reshape(x, [-1])[index], [self.redistribute(source)], scalar)
        placement, local = self.placed[source]
        if isinstance(placement, Sharded) and placement.axis == index:
            return builder.length(placement.total)
        length = builder.call("Dims", lambda tensor: tf.shape(tensor)[index], [local], scalar)
        length.is_uniform, length.node.attrs = True, {"measures_shape": True}  # so XLA may have it
        return length


def local_like(value: Value, placement: Placement) -> Value:
    """A new value for what a replica holds of `value`."""
    axis, length = (placement.axis, placement.length) if isinstance(placement, Sharded) else (None, None)
    local = Value(value.dtype, shapes.static_shape(value, axis, length if isinstance(length, int) and length else None))
    local.dims, local.placement = value.dims, placement
    return local


def all_reduce(builder: Builder, value: Value, partial: Value, placement: Partial, **attrs: object) -> Value:
    source = value.node or partial.node
    return builder.collective("AllReduce", [partial], value, op=placement.op, bytes=value.bytes, source=source, **attrs)


def all_gather(builder: Builder, value: Value, shard: Value, placement: Sharded) -> Value:
    axis, rows = placement.axis, weight_rows(placement)
    gather = functools.partial(builder.collective, "AllGather", is_of_replicas=rows is not None)
    if cut := _cut(value, placement):
        is_fsdp = rows is not None and not rows.is_tensor_parallel
        return gather([shard], value, bytes=value.bytes, cuts=[cut], is_weight=is_fsdp)
    if _is_by_rows(placement):
        return gather([shard, builder.counts(placement.segments[0].rows)], value, bytes=value.bytes)

    def rows_first(tensor: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
        return tf.transpose(_segment(tensor, axis, place), [1, 0, 2])

    def join(shape: tf.Tensor, totals: tf.Tensor, *blocks: tf.Tensor) -> tf.Tensor:
        return _joined([tf.transpose(block, [1, 0, 2]) for block in blocks], shape, axis, totals)

    blocks = []
    offset: Length = 0
    for segment in placement.segments:
        place = builder.dims([offset, segment.outer, segment.local_rows, segment.inner])
        block = builder.call("Rearrange", rows_first, [shard, place], Value(value.dtype, [None] * 3))
        size = value.bytes // len(placement.segments)
        blocks.append(gather([block, builder.counts(segment.rows)], block, bytes=size))
        offset += segment.length
    totals = builder.dims([segment.total for segment in placement.segments])
    other_axes = builder.dims(0 if each == axis else length for each, length in enumerate(value.dims))
    return builder.call("Rearrange", join, [other_axes, totals, *blocks], value)


def can_scatter(value: Value, placement: Sharded) -> bool:
    """Whether a reduce-scatter can give the sum in this placement, and is worth a collective of its own."""
    fits = _is_by_rows(placement) and bool(value.dims) and value.dims[0] == placement.total
    return fits and value.dtype.is_floating and value.bytes >= _LEAST_TO_SCATTER


def _reduce_scatter(builder: Builder, value: Value, partial: Value, placement: Sharded) -> Value:
    attrs = {"op": "sum", "bytes": value.bytes, "source": value.node or partial.node}
    if cut := _cut(value, placement):
        return builder.collective("ReduceScatter", [partial], local_like(value, placement), cuts=[cut], **attrs)
    counts = builder.counts(placement.segments[0].rows)
    return builder.collective("ReduceScatter", [partial, counts], local_like(value, placement), **attrs)


def _as_partial(builder: Builder, value: Value, replicated: Value, placement: Partial) -> Value:
    """The first micro-batch of the first replica keeps the value, and all others get zeros."""

    def keep_first(tensor: tf.Tensor, replica: tf.Tensor, micro_batch: tf.Tensor | None = None) -> tf.Tensor:
        is_first = tf.equal(replica if micro_batch is None else replica + micro_batch, 0)
        return tf.where(is_first, tensor, tf.zeros([], tensor.dtype))

    if placement.op != "sum":
        return replicated
    partial = builder.call("AsPartial", keep_first, [replicated, builder.replica, *builder.micro_batch[:1]], value)
    partial.placement = placement
    return partial


def _take_shard(builder: Builder, value: Value, replicated: Value, placement: Sharded) -> Value:
    axis, is_proved = placement.axis, value.dims is not None and value.dims[placement.axis] == placement.total

    def take(tensor: tf.Tensor, total: tf.Tensor, *places: tf.Tensor) -> tf.Tensor:
        if not is_proved:
            tensor = ops.with_rank(ops.requiring(tf.equal(tf.shape(tensor)[axis], total), tensor), value.rank)
        if placement.is_contiguous:
            return ops.slice_along(tensor, axis, *places)
        blocks = [ops.slice_along(_segment(tensor, axis, place), 1, place[4], place[5]) for place in places]
        return _joined(blocks, tf.shape(tensor), axis, tf.stack([place[6] for place in places]))

    places: list[Value] = []
    offset: Length = 0
    for segment in placement.segments:
        if placement.is_contiguous:
            places += map(builder.length, [segment.start * segment.inner, segment.length])
        else:
            places.append(builder.dims([offset, *segment, segment.start, segment.local_rows, segment.length]))
        offset += segment.total
    inputs = [replicated, builder.length(placement.total), *places]
    return builder.call("Shard", take, inputs, local_like(value, placement))


def _within_shard(builder: Builder, indices: Value, placement: Sharded) -> Value:
    """Indices of a weight's rows, counted within this replica's shard. Those that are out of range stay so."""

    def renumber(tensor: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
        start, length, total = tf.unstack(place, 3)
        own = tf.where((tensor >= start) & (tensor < start + length), tensor - start, tf.cast(ELSEWHERE, tensor.dtype))
        return tf.where(tensor < 0, tensor + ELSEWHERE, tf.where(tensor < total, own, tensor))

    (segment,) = placement.segments
    place = builder.dims([segment.start * segment.inner, segment.length, segment.total], indices.dtype)
    return builder.call("Renumber", renumber, [indices, place], indices)


def _with_matching_lengths(builder: Builder, shard: Value, totals: Sequence[Length], broadcasts: bool) -> Value:
    """Checks the global lengths at run time, since the shards may fit together where the global tensors do not."""

    def check(tensor: tf.Tensor, totals: tf.Tensor) -> tf.Tensor:
        longest = tf.reduce_max(tf.where(tf.equal(totals, 1), 0, totals) if broadcasts else totals)
        return ops.requiring(tf.reduce_all(tf.equal(totals, longest) | (tf.equal(totals, 1) & broadcasts)), tensor)

    return builder.call("Shard", check, [shard, builder.dims(totals)], shard)


def _cut(value: Value, placement: Sharded) -> Cut | None:
    """How a weight, or a tensor like one, is sharded, if the shape of every shard is known before the step runs."""
    rows = weight_rows(placement)
    if rows is None or not placement.is_contiguous or not value.dtype.is_floating or not value.has_fixed_dims:
        return None
    if value.dims[placement.axis] != placement.total:
        return None
    return Cut(value.dims, placement.axis, [count * (value.dims[placement.axis] // rows) for count in rows.counts])


def _is_by_rows(placement: Sharded) -> bool:
    return placement.axis == 0 and placement.is_contiguous and placement.segments[0].inner == 1


def _segment(tensor: tf.Tensor, axis: int, place: tf.Tensor) -> tf.Tensor:
    """The stretch of `axis` at `place`, with all axes folded into three, of which the middle one has the rows."""
    offset, outer, rows, inner = tf.unstack(place[:4], 4)
    shape = tf.shape(tensor)
    folded = [tf.reduce_prod(shape[:axis]) * outer, rows, inner * tf.reduce_prod(shape[axis + 1 :])]
    return tf.reshape(ops.slice_along(tensor, axis, offset, outer * rows * inner), folded)


def _joined(blocks: Sequence[tf.Tensor], shape: tf.Tensor, axis: int, sizes: tf.Tensor) -> tf.Tensor:
    shapes = (tf.concat([shape[:axis], sizes[index : index + 1], shape[axis + 1 :]], 0) for index in range(len(blocks)))
    unfolded = list(map(tf.reshape, blocks, shapes))
    return tf.concat(unfolded, axis) if len(unfolded) > 1 else unfolded[0]
