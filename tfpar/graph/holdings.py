"""What a replica holds of each tensor, and how it gets the tensor in another layout."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tfpar.graph import conversions, empty_shares, rules
from tfpar.graph.building import Builder
from tfpar.graph.ir import Effect, Node, Value
from tfpar.graph.layouts import REPLICATED, Layout, Own, Partial, Replicated, Sharded, weight_rows
from tfpar.graph.lengths import Length, Symbol
from tfpar.graph.rules.base import Dims, Plan, WithinPart
from tfpar.graph.rules.pointwise import POINTWISE

_WIDENING = {"OneHot", "BroadcastTo", "Tile", "Reshape", "Transpose", "EnsureShape", *POINTWISE}
_MOST_STEPS_UPSTREAM = 60
_LEAST_TO_SCATTER = 1 << 16  # bytes; a smaller sum is better sent along with others


class Held(NamedTuple):
    layout: Layout
    local: Value


class Holdings:
    def __init__(self, replicas: int, in_pieces: bool, banned: set[Node]) -> None:
        self.builder = Builder(replicas, in_pieces, self._measure)
        self.held: dict[Value, Held] = {}
        self.banned = banned  # nodes that must run whole
        self.repeatable: set[Node] = set()  # pure nodes that ran whole, and can run again for a share
        self.batch_rows: set[Length] = set()  # those whose counts come with the batch
        self.checks: dict[Node, Node] = {}
        self.consumer: Any = None  # the node that is being divided
        self._steps_upstream = 0

    def layout(self, value: Value) -> Layout:
        return self.held[value].layout

    def is_gathered(self, value: Value) -> bool:
        return self.builder.made((self.held[value].local, REPLICATED)) is not None

    def is_blown_up(self, value: Value, most_ops: int = 8) -> bool:
        """Whether these rows follow from far less than they are, as one-hot labels do. They can be made by class."""
        node, held = value.node, self.layout(value)
        if not most_ops or not isinstance(held, Sharded) or weight_rows(held) is not None:
            return False
        if node is None or node.type not in _WIDENING or value.dtype == tf.variant:
            return False
        large = (each for each in node.inputs if each.size >= value.size and self.layout(each) != REPLICATED)
        return all(self.is_blown_up(each, most_ops - 1) for each in large)

    def get(self, value: Value, layout: Layout = REPLICATED) -> Value:
        held = self.held[value]
        if held.layout == layout:
            return held.local
        depth = max(value.depth, layout.depth if isinstance(layout, Sharded) else 0)
        return self.builder.once((held.local, layout), depth, lambda: self._convert(value, held, layout))

    def run(self, node: Node, plan: Plan) -> list[Value]:
        """Adds the node to the replica's graph, as `plan` divides it."""
        builder = self.builder
        inputs = [self._input(value, wanted) for value, wanted in zip(node.inputs, plan.inputs, strict=True)]
        if len(plan.broadcast) > 1:
            index = next(index for index, wanted in enumerate(plan.inputs) if isinstance(wanted, Sharded))
            inputs[index] = conversions.with_matching_lengths(builder, inputs[index], plan.broadcast, broadcasts=True)
        inputs += map(builder.length, plan.lengths)
        outputs = [conversions.local_like(*pair) for pair in zip(node.outputs, plan.outputs, strict=True)]
        function = empty_shares.function_for(node, plan, self.batch_rows)
        checks = tuple(self.checks[check] for check in node.checks if check in self.checks)
        local = dataclasses.replace(node, inputs=inputs, outputs=outputs, function=function, checks=checks)
        self.checks[node] = builder.add(local)
        for value, layout in zip(outputs, plan.outputs, strict=True):
            value.is_uniform = isinstance(layout, Replicated)
        return outputs

    def _input(self, value: Value, wanted: Layout | Dims | WithinPart) -> Value:
        builder = self.builder
        if isinstance(wanted, Dims):
            return builder.dims(wanted.lengths, value.dtype, value.dims)
        if isinstance(wanted, WithinPart):
            whole, layout = self.get(value), wanted.layout
            return builder.once((whole, wanted), whole.depth, lambda: conversions.within_part(builder, whole, layout))
        return self.get(value, wanted)

    def _convert(self, value: Value, held: Held, layout: Layout) -> Value:
        builder = self.builder
        is_whole = isinstance(held.layout, Replicated)
        is_by_class = weight_rows(layout) is not None and self.is_blown_up(value)
        may_repeat = value.node in self.repeatable if is_whole else is_by_class
        if may_repeat and isinstance(layout, Sharded) and (share := self._computed_as_share(value, layout)):
            return share
        if value.dtype in (tf.variant, tf.resource) or isinstance(layout, Own) or isinstance(held.layout, Own):
            attrs = {"value": value, "consumer": self.consumer}
            return builder.add(Node("Stuck", [held.local], [value.like()], attrs, builder.origin)).output
        if isinstance(layout, Partial):
            return conversions.as_term(builder, value, self.get(value), layout)
        if isinstance(layout, Sharded):
            if isinstance(held.layout, Sharded) and layout.lines_up_with(held.layout):
                totals = [held.layout.total, layout.total]
                return conversions.with_matching_lengths(builder, held.local, totals, broadcasts=False)
            if self._is_worth_scattering(value, held, layout):
                return conversions.reduce_scatter(builder, value, held.local, layout)
            return conversions.take_share(builder, value, self.get(value), layout)
        if isinstance(held.layout, Partial):
            return conversions.all_reduce(builder, value, held.local, held.layout)
        assert isinstance(held.layout, Sharded)
        if self._follows_from_wholes(value.node):
            return self.run(value.node, whole_plan(value.node))[0]
        return conversions.all_gather(builder, value, held.local, held.layout)

    def _follows_from_wholes(self, node: Node | None, most_ops: int = 4) -> bool:
        """Whether it is quicker to compute than to gather, as the squares of rows that were gathered already are."""
        if not most_ops or node is None or node.type not in POINTWISE or node.output.dtype == tf.variant:
            return False

        def is_at_hand(value: Value) -> bool:
            layout = self.layout(value)
            if layout == REPLICATED or self.is_gathered(value):
                return True
            return isinstance(layout, Sharded) and self._follows_from_wholes(value.node, most_ops - 1)

        return all(map(is_at_hand, node.inputs))

    def _is_worth_scattering(self, value: Value, held: Held, layout: Sharded) -> bool:
        if held.layout != Partial() or self.is_gathered(value):
            return False
        return bool(conversions.cut_of(value, layout)) or (not self.builder.in_pieces and can_scatter(value, layout))

    def _computed_as_share(self, value: Value, layout: Sharded) -> Value | None:
        """Runs the value's node again for a share, so that the whole is never made unless something else needs it."""
        node = value.node
        if node in self.banned or self._steps_upstream >= _MOST_STEPS_UPSTREAM:
            return None
        if value.dtype != tf.variant and (value.dims is None or value.dims[layout.axis] != layout.total):
            return None
        index, rule = node.outputs.index(value), rules.find(node)
        plan = rule and rule.from_output(node, index, layout)
        if not plan or plan.outputs[index] != layout or any(isinstance(each, Own) for each in plan.inputs):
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
            return self.builder.call("Dims", lambda tensor: tf.reshape(tensor, [-1])[index], [self.get(source)], scalar)
        layout, local = self.held[source]
        if isinstance(layout, Sharded) and layout.axis == index:
            return self.builder.length(layout.total)
        length = self.builder.call("Dims", lambda tensor: tf.shape(tensor)[index], [local], scalar)
        length.is_uniform, length.node.attrs = True, {"measures_shape": True}  # so XLA may have it
        return length


def can_scatter(value: Value, layout: Sharded) -> bool:
    """Whether a reduce-scatter can give the sum in this layout, and is worth a collective of its own."""
    fits = conversions.is_plain(layout) and bool(value.dims) and value.dims[0] == layout.total
    return fits and value.dtype.is_floating and value.bytes >= _LEAST_TO_SCATTER


def whole_plan(node: Node) -> Plan:
    return Plan([REPLICATED] * len(node.inputs), [REPLICATED] * len(node.outputs))


def is_repeatable(node: Node) -> bool:
    return node.effect is Effect.NONE and not node.bodies
