"""Gets a tensor from the placement that it has into the one that an op needs. Only here do replicas communicate."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfpar.compiler.ir import ops, shapes
from tfpar.compiler.ir.graph import Effect, Node, Value
from tfpar.compiler.ir.lengths import Length, Symbol
from tfpar.compiler.lowering.kernels.transfers import Cut
from tfpar.compiler.spmd import empty_shards, rules
from tfpar.compiler.spmd.builder import Builder
from tfpar.compiler.spmd.placements import REPLICATED, Partial, Placement, Replicated, Reserve, Sharded, weight_rows
from tfpar.compiler.spmd.rules.base import ELSEWHERE, Dims, Plan, WithinShard
from tfpar.compiler.spmd.rules.pointwise import POINTWISE

_WIDENING = {"OneHot", "BroadcastTo", "Tile", "Reshape", "Transpose", "EnsureShape", *POINTWISE}
_MOST_STEPS_UPSTREAM = 60
_LEAST_TO_SCATTER = 1 << 16  # bytes; a smaller sum is better sent along with others


def local_like(value: Value, placement: Placement) -> Value:
    """A new value for what a replica holds of `value`."""
    axis, own = (placement.axis, placement.length) if isinstance(placement, Sharded) else (None, None)
    local = Value(value.dtype, shapes.static_shape(value, axis, own if isinstance(own, int) and own else None))
    local.dims, local.placement = value.dims, placement
    return local


def all_reduce(builder: Builder, value: Value, term: Value, placement: Partial, **attrs: Any) -> Value:
    return builder.collective(
        "AllReduce", [term], value, op=placement.op, bytes=value.bytes, source=value.node or term.node, **attrs
    )


def as_partial(builder: Builder, value: Value, whole: Value, placement: Partial) -> Value:
    """The first replica keeps the value, and the others get zeros."""

    def keep_first(tensor: tf.Tensor, replica: tf.Tensor, *pieces: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.equal(replica + pieces[0] if pieces else replica, 0), tensor, tf.zeros([], tensor.dtype))

    if placement.op != "sum":
        return whole
    partial = builder.call("AsPartial", keep_first, [whole, builder.replica, *builder.pieces[:1]], value)
    partial.placement = placement
    return partial


def all_gather(builder: Builder, value: Value, share: Value, placement: Sharded) -> Value:
    axis, (first, *others) = placement.axis, placement.segments
    rows = weight_rows(placement)
    gather = functools.partial(builder.collective, "AllGather", is_of_replicas=rows is not None)
    if cut := cut_of(value, placement):
        return gather(
            [share], value, bytes=value.bytes, cuts=[cut], is_weight=rows is not None and not rows.is_tensor_parallel
        )
    if axis == 0 and not others and first.outer == first.inner == 1:
        return gather([share, builder.counts(first.rows)], value, bytes=value.bytes)

    def rows_first(tensor: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
        return tf.transpose(_segment(tensor, axis, place), [1, 0, 2])

    def join(shape: tf.Tensor, totals: tf.Tensor, *blocks: tf.Tensor) -> tf.Tensor:
        return _joined([tf.transpose(block, [1, 0, 2]) for block in blocks], shape, axis, totals)

    blocks = []
    offset: Length = 0
    for segment in placement.segments:
        place = builder.dims([offset, segment.outer, segment.own_rows, segment.inner])
        block = builder.call("Rearrange", rows_first, [share, place], Value(value.dtype, [None] * 3))
        size = value.bytes // len(placement.segments)
        blocks.append(gather([block, builder.counts(segment.rows)], block, bytes=size))
        offset += segment.length
    totals = builder.dims([segment.total for segment in placement.segments])
    return builder.call("Rearrange", join, [builder.dims(_sized(value, axis)), totals, *blocks], value)


def reduce_scatter(builder: Builder, value: Value, term: Value, placement: Sharded) -> Value:
    """Only for a layout that `is_plain`, or that has a `cut_of`."""
    attrs = {"op": "sum", "bytes": value.bytes, "source": value.node or term.node}
    if cut := cut_of(value, placement):
        return builder.collective("ReduceScatter", [term], local_like(value, placement), cuts=[cut], **attrs)
    counts = builder.counts(placement.segments[0].rows)
    return builder.collective("ReduceScatter", [term, counts], local_like(value, placement), **attrs)


def cut_of(value: Value, placement: Sharded) -> Cut | None:
    """How a weight, or a tensor like one, is divided, if the shape of every part is known before the step runs."""
    rows = weight_rows(placement)
    if rows is None or not placement.is_contiguous or not value.dtype.is_floating or not value.has_fixed_dims:
        return None
    if value.dims[placement.axis] != placement.total:
        return None
    return Cut(value.dims, placement.axis, [count * (value.dims[placement.axis] // rows) for count in rows.counts])


def within_shard(builder: Builder, indices: Value, placement: Sharded) -> Value:
    """Indices of a weight's rows, counted within this replica's part. Those that are out of range stay so."""

    def renumber(tensor: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
        start, length, total = tf.unstack(place, 3)
        own = tf.where((tensor >= start) & (tensor < start + length), tensor - start, tf.cast(ELSEWHERE, tensor.dtype))
        return tf.where(tensor < 0, tensor + ELSEWHERE, tf.where(tensor < total, own, tensor))

    (segment,) = placement.segments
    place = builder.dims([segment.start * segment.inner, segment.length, segment.total], indices.dtype)
    return builder.call("Renumber", renumber, [indices, place], indices)


def take_shard(builder: Builder, value: Value, whole: Value, placement: Sharded) -> Value:
    axis, is_proved = placement.axis, value.dims is not None and value.dims[placement.axis] == placement.total

    def take(tensor: tf.Tensor, total: tf.Tensor, *places: tf.Tensor) -> tf.Tensor:
        if not is_proved:
            tensor = ops.with_rank(ops.requiring(tf.equal(tf.shape(tensor)[axis], total), tensor), value.rank)
        if placement.is_contiguous:
            return ops.slice_along(tensor, axis, places[0][4] * places[0][3], places[0][6])
        blocks = [ops.slice_along(_segment(tensor, axis, place), 1, place[4], place[5]) for place in places]
        return _joined(blocks, tf.shape(tensor), axis, tf.stack([place[6] for place in places]))

    places = []
    offset: Length = 0
    for segment in placement.segments:
        places.append(builder.dims([offset, *segment, segment.start, segment.own_rows, segment.length]))
        offset += segment.total
    return builder.call("Shard", take, [whole, builder.length(placement.total), *places], local_like(value, placement))


def with_matching_lengths(builder: Builder, share: Value, totals: Sequence[Length], broadcasts: bool) -> Value:
    """The lengths of shares may fit where those of the whole tensors do not."""

    def check(tensor: tf.Tensor, totals: tf.Tensor) -> tf.Tensor:
        longest = tf.reduce_max(tf.where(tf.equal(totals, 1), 0, totals) if broadcasts else totals)
        return ops.requiring(tf.reduce_all(tf.equal(totals, longest) | (tf.equal(totals, 1) & broadcasts)), tensor)

    return builder.call("Shard", check, [share, builder.dims(totals)], share)


def is_plain(placement: Sharded) -> bool:
    return placement.axis == 0 and placement.is_contiguous and placement.segments[0].inner == 1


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


class Placed(NamedTuple):
    placement: Placement
    local: Value


class Redistributor:
    def __init__(self, replicas: int, has_micro_batches: bool, banned: set[Node]) -> None:
        self.builder = Builder(replicas, has_micro_batches, self._measure)
        self.held: dict[Value, Placed] = {}
        self.banned = banned  # nodes that must run whole
        self.repeatable: set[Node] = set()  # pure nodes that ran whole, and can run again for a share
        self.batch_rows: set[Length] = set()  # those whose counts come with the batch
        self.control_inputs: dict[Node, Node] = {}
        self.consumer: Any = None  # the node that is being divided
        self._steps_upstream = 0

    def placement(self, value: Value) -> Placement:
        return self.held[value].placement

    def is_gathered(self, value: Value) -> bool:
        return self.builder.made((self.held[value].local, REPLICATED)) is not None

    def is_blown_up(self, value: Value, most_ops: int = 8) -> bool:
        """Whether these rows follow from far less than they are, as one-hot labels do. They can be made by class."""
        node, held = value.node, self.placement(value)
        if not most_ops or not isinstance(held, Sharded) or weight_rows(held) is not None:
            return False
        if node is None or node.type not in _WIDENING or value.dtype == tf.variant:
            return False
        large = (each for each in node.inputs if each.size >= value.size and self.placement(each) != REPLICATED)
        return all(self.is_blown_up(each, most_ops - 1) for each in large)

    def redistribute(self, value: Value, placement: Placement = REPLICATED) -> Value:
        held = self.held[value]
        if held.placement == placement:
            return held.local
        depth = max(value.depth, placement.depth if isinstance(placement, Sharded) else 0)
        return self.builder.once((held.local, placement), depth, lambda: self._convert(value, held, placement))

    def run(self, node: Node, plan: Plan) -> list[Value]:
        """Adds the node to the replica's graph, as `plan` divides it."""
        builder = self.builder
        inputs = [self._input(value, wanted) for value, wanted in zip(node.inputs, plan.inputs, strict=True)]
        if len(plan.broadcast) > 1:
            index = next(index for index, wanted in enumerate(plan.inputs) if isinstance(wanted, Sharded))
            inputs[index] = with_matching_lengths(builder, inputs[index], plan.broadcast, broadcasts=True)
        inputs += map(builder.length, plan.lengths)
        outputs = [local_like(*pair) for pair in zip(node.outputs, plan.outputs, strict=True)]
        function = empty_shards.function_for(node, plan, self.batch_rows)
        control_inputs = self.control_inputs_of(node)
        local = dataclasses.replace(
            node, inputs=inputs, outputs=outputs, function=function, control_inputs=control_inputs
        )
        self.control_inputs[node] = builder.add(local)
        for value, placement in zip(outputs, plan.outputs, strict=True):
            value.is_uniform = isinstance(placement, Replicated)
        return outputs

    def control_inputs_of(self, node: Node) -> tuple[Node, ...]:
        return tuple(self.control_inputs.get(each, each) for each in node.control_inputs)

    def _input(self, value: Value, wanted: Placement | Dims | WithinShard) -> Value:
        builder = self.builder
        if isinstance(wanted, Dims):
            return builder.dims(wanted.lengths, value.dtype, value.dims)
        if isinstance(wanted, WithinShard):
            whole, placement = self.redistribute(value), wanted.placement
            return builder.once((whole, wanted), whole.depth, lambda: within_shard(builder, whole, placement))
        return self.redistribute(value, wanted)

    def _convert(self, value: Value, held: Placed, placement: Placement) -> Value:
        builder = self.builder
        is_whole = isinstance(held.placement, Replicated)
        is_by_class = weight_rows(placement) is not None and self.is_blown_up(value)
        may_repeat = value.node in self.repeatable if is_whole else is_by_class
        if may_repeat and isinstance(placement, Sharded) and (share := self._computed_as_share(value, placement)):
            return share
        if (
            value.dtype in (tf.variant, tf.resource)
            or isinstance(placement, Reserve)
            or isinstance(held.placement, Reserve)
        ):
            attrs = {"value": value, "consumer": self.consumer}
            return builder.add(Node("Stuck", [held.local], [value.like()], attrs, builder.origin)).output
        if isinstance(placement, Partial):
            return as_partial(builder, value, self.redistribute(value), placement)
        if isinstance(placement, Sharded):
            if isinstance(held.placement, Sharded) and placement.lines_up_with(held.placement):
                totals = [held.placement.total, placement.total]
                return with_matching_lengths(builder, held.local, totals, broadcasts=False)
            if self._is_worth_scattering(value, held, placement):
                return reduce_scatter(builder, value, held.local, placement)
            return take_shard(builder, value, self.redistribute(value), placement)
        if isinstance(held.placement, Partial):
            return all_reduce(builder, value, held.local, held.placement)
        assert isinstance(held.placement, Sharded)
        if self._follows_from_wholes(value.node):
            return self.run(value.node, replicated_plan(value.node))[0]
        return all_gather(builder, value, held.local, held.placement)

    def _follows_from_wholes(self, node: Node | None, most_ops: int = 4) -> bool:
        """Whether it is quicker to compute than to gather, as the squares of rows that were gathered already are."""
        if not most_ops or node is None or node.type not in POINTWISE or node.output.dtype == tf.variant:
            return False

        def is_at_hand(value: Value) -> bool:
            placement = self.placement(value)
            if placement == REPLICATED or self.is_gathered(value):
                return True
            return isinstance(placement, Sharded) and self._follows_from_wholes(value.node, most_ops - 1)

        return all(map(is_at_hand, node.inputs))

    def _is_worth_scattering(self, value: Value, held: Placed, placement: Sharded) -> bool:
        if held.placement != Partial() or self.is_gathered(value):
            return False
        return bool(cut_of(value, placement)) or (not self.builder.has_micro_batches and can_scatter(value, placement))

    def _computed_as_share(self, value: Value, placement: Sharded) -> Value | None:
        """Runs the value's node again for a share, so that the whole is never made unless something else needs it."""
        node = value.node
        if node in self.banned or self._steps_upstream >= _MOST_STEPS_UPSTREAM:
            return None
        if value.dtype != tf.variant and (value.dims is None or value.dims[placement.axis] != placement.total):
            return None
        index, rule = node.outputs.index(value), rules.find(node)
        plan = rule and rule.from_output(node, index, placement)
        if not plan or plan.outputs[index] != placement or any(isinstance(each, Reserve) for each in plan.inputs):
            return None
        consumer, self.consumer = self.consumer, node
        self._steps_upstream += 1
        outputs = self.run(node, plan)
        self._steps_upstream -= 1
        self.consumer = consumer
        return outputs[index]

    def _measure(self, symbol: Symbol) -> Value:
        source, index = symbol.source, symbol.index
        scalar = Value(source.dtype if not symbol.is_axis else tf.int32, [])
        if not symbol.is_axis:
            return self.builder.call(
                "Dims", lambda tensor: tf.reshape(tensor, [-1])[index], [self.redistribute(source)], scalar
            )
        placement, local = self.held[source]
        if isinstance(placement, Sharded) and placement.axis == index:
            return self.builder.length(placement.total)
        length = self.builder.call("Dims", lambda tensor: tf.shape(tensor)[index], [local], scalar)
        length.is_uniform, length.node.attrs = True, {"measures_shape": True}  # so XLA may have it
        return length


def can_scatter(value: Value, placement: Sharded) -> bool:
    """Whether a reduce-scatter can give the sum in this layout, and is worth a collective of its own."""
    fits = is_plain(placement) and bool(value.dims) and value.dims[0] == placement.total
    return fits and value.dtype.is_floating and value.bytes >= _LEAST_TO_SCATTER


def replicated_plan(node: Node) -> Plan:
    return Plan([REPLICATED] * len(node.inputs), [REPLICATED] * len(node.outputs))


def is_repeatable(node: Node) -> bool:
    return node.effect is Effect.NONE and not node.bodies
