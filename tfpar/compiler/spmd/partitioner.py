"""Divides the graph of one device among replicas, op by op. An op without a rule gathers its inputs and runs whole."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfpar.compiler.ir import lengths, ops
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value, joined_values
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.passes import dead_code
from tfpar.compiler.spmd import planning, redistribute
from tfpar.compiler.spmd.partial_sums import SHAPE_OPS, PartialSums
from tfpar.compiler.spmd.placements import REPLICATED, Partial, Placement, Sharded, weight_rows
from tfpar.compiler.spmd.redistribute import Placed, Redistributor, is_repeatable, replicated_plan
from tfpar.compiler.spmd.rules.containers import EMPTY, element_dims
from tfpar.compiler.spmd.rules.random import RANDOM_OPS
from tfpar.compiler.weight_sharding import decompositions
from tfpar.compiler.weight_sharding.op_plans import Sharding

MEASURED = -1  # in the place of a group: each replica knows only its own number of rows


def partition(
    graph: Graph,
    groups: Sequence[int | None],
    replicas: int,
    has_micro_batches: bool,
    partial_sums: PartialSums,
    sharding: Sharding | None = None,
    results: Placement = REPLICATED,
) -> Graph:
    """The graph that each replica runs. Its results have the layout `results`.

    It takes a share of each parameter that has a group, and then a matrix of each group's rows on each replica.
    """
    banned: set[Node] = set()
    while True:
        partitioner = _Partitioner(replicas, has_micro_batches, partial_sums, sharding, banned)
        local = partitioner.divide(graph, groups, results)
        dead_code.prune(local)
        stuck = [node for node in local.walk() if node.type == "Stuck"]
        # Pieces take turns, so a loop or branch with a collective inside must run whole.
        coupled = {
            each for node in partitioner.communicating(graph, local) for each in node.walk() if has_micro_batches
        }
        if not stuck and coupled <= banned:
            return local
        before = len(banned)
        banned |= coupled
        for node in stuck:
            banned |= _sharing_containers(graph, node.attrs["value"]) | {node.attrs["consumer"]}
        assert len(banned) > before, "running whole must end every conflict"


def _sharing_containers(graph: Graph, start: Value) -> set[Node]:
    """A list cannot change its layout, so all ops on it, and on the lists that it leads to, must run whole."""
    links = [(node, [*node.inputs, *node.outputs]) for node in graph.walk() if not node.bodies]
    links += [(node, taken + given) for node in graph.walk() for taken, given in joined_values(node)]
    links = [
        (node, containers) for node, values in links if (containers := [v for v in values if v.dtype == tf.variant])
    ]
    values, nodes, size = {start}, {start.node}, 0
    while size != len(values):
        size = len(values)
        for node, containers in links:
            if not values.isdisjoint(containers):
                values.update(containers)
                nodes.add(node)
    return nodes


def _needs_whole_rows(node: Node) -> bool:
    return node.type in COLLECTIVES and not node.attr("is_of_replicas")


def _is_proved(value: Value) -> bool:
    return value.content is not None and lengths.follow_from_shapes(value.content.flat)


class _Partitioner:
    def __init__(
        self,
        replicas: int,
        has_micro_batches: bool,
        partial_sums: PartialSums,
        sharding: Sharding | None,
        banned: set[Node],
    ) -> None:
        self._sharding = sharding
        self._redistributor = Redistributor(replicas, has_micro_batches, banned)
        self._builder, self._held, self._partial_sums = (
            self._redistributor.builder,
            self._redistributor.held,
            partial_sums,
        )
        self._of_rows: set[Value] = set()  # whole values that come from a draw or from gathered rows

    def divide(self, graph: Graph, groups: Sequence[int | None], results: Placement) -> Graph:
        local, counts = self._builder.graph, Value(tf.int32, [None, self._builder.replicas])
        local.params = [*(self._take(*pair, counts) for pair in zip(graph.params, groups, strict=True)), counts]
        self._visit(graph)
        self._builder.origin = dataclasses.replace(self._builder.origin, name="the step's result", tags=(), op=None)
        local.results = [self._redistributor.redistribute(value, results) for value in graph.results]
        return local

    def communicating(self, graph: Graph, local: Graph) -> list[Node]:
        """The loops and branches of `graph` that have a collective of pieces inside in `local`."""
        found = {node for node in local.nodes if node.bodies and any(map(_needs_whole_rows, node.walk()))}
        return [node for node in graph.nodes if self._redistributor.control_inputs.get(node) in found]

    def _take(self, param: Value, group: int | None, counts: Value) -> Value:
        builder, vector = self._builder, Value(tf.int32, [self._builder.replicas])
        placement = REPLICATED if group is None else Sharded.rows(param.dims[0])
        share = local = redistribute.local_like(param, placement)
        if group is not None:
            rows, local.is_uniform = param.dims[0], False
            if group == MEASURED:
                own = builder.call("Dims", lambda tensor: tf.shape(tensor)[:1], [local], Value(tf.int32, [1]))
                builder.divide(
                    rows,
                    builder.collective(
                        "AllGather",
                        [own, builder.dims([1] * builder.replicas)],
                        vector,
                        bytes=vector.bytes,
                        is_of_replicas=True,
                    ),
                )
            elif rows not in builder.input_rows:
                self._redistributor.batch_rows.add(rows)
                builder.divide(rows, builder.call("Dims", lambda matrix: matrix[group], [counts], vector))
            if builder.has_micro_batches:
                _, count, start = builder.span(rows)
                share = builder.call(
                    "Shard", lambda tensor, *span: ops.slice_along(tensor, 0, *span), [local, start, count], local
                )
        self._held[param] = Placed(placement, share)
        return local

    def _visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            self._builder.origin, self._redistributor.consumer = node.origin, node
            if node.bodies:
                self._visit_control(node)
            elif not self._follows_from_shapes(node):
                self._visit_op(node)

    def _visit_control(self, node: Node) -> None:
        """One that must run whole gets whole values, also those that its bodies use from outside."""
        is_whole = all(each in self._redistributor.banned for each in node.walk())
        outside = {value: self._held[value] for value in node.operands() if is_whole}
        self._held.update({value: Placed(REPLICATED, self._redistributor.redistribute(value)) for value in outside})
        (self._visit_loop if node.type == "While" else self._visit_branches)(node)
        self._held.update(outside)

    def _follows_from_shapes(self, node: Node) -> bool:
        """Arithmetic on shapes is done on the lengths of the whole tensors, without looking at the tensors."""
        if node.effect or not node.outputs or node.type == "Const" or any(v.content is None for v in node.outputs):
            return False
        is_measure = node.type in SHAPE_OPS and all(value.dims is not None for value in node.inputs)
        if not is_measure and not all(map(_is_proved, node.outputs)):
            return False
        self._hold_lengths(node.outputs)
        return True

    def _hold_lengths(self, values: Iterable[Value]) -> None:
        for value in values:
            self._held[value] = Placed(REPLICATED, self._builder.dims(value.content.flat, value.dtype, value.dims))

    def _visit_op(self, node: Node) -> None:
        redistributor, placements, sharding = (
            self._redistributor,
            [self._held[value].placement for value in node.inputs],
            self._sharding,
        )
        plan = (sharding and sharding.on_variable(node)) or planning.on_partial_sums(
            node, placements, self._partial_sums
        )
        if plan is None and sharding and node not in redistributor.banned:
            if steps := decompositions.decomposed(node, placements, self._builder.depth):
                self._visit(steps)
                self._held.update(zip(node.outputs, map(self._held.__getitem__, steps.results), strict=True))
                return
            placements = sharding.as_planned(node, placements, self._builder.input_rows)
        is_divided = any(isinstance(placement, Sharded) for placement in placements)
        if plan is None and node not in redistributor.banned:
            if is_divided:
                plan = (
                    sharding.on_shards(node, placements, redistributor)
                    if sharding
                    else planning.on_shards(node, placements)
                )
            elif self._builder.input_rows and node.inputs and node.outputs and node.effect <= Effect.READ:
                data = node.inputs[-1 if node.effect or "Backprop" in node.type else 0]
                if data in self._of_rows or not node.output.shape.is_fully_defined():
                    plan = planning.on_new_shards(node, self._builder.input_rows, data in self._of_rows)
        if plan is None:
            plan = replicated_plan(node)
            if is_repeatable(node):
                redistributor.repeatable.add(node)
            if is_divided or node.type in RANDOM_OPS or not self._of_rows.isdisjoint(node.inputs):
                self._of_rows.update(node.outputs)
        else:
            redistributor.repeatable.discard(node)
        outputs = redistributor.run(node, plan)
        if node.effect is Effect.ONCE and self._builder.replicas > 1:
            outputs = [self._builder.collective("Broadcast", [each], each, bytes=each.bytes) for each in outputs]
        self._held.update(zip(node.outputs, map(Placed, plan.outputs, outputs), strict=True))
        if self._builder.has_micro_batches and any(map(weight_rows, plan.inputs)):
            self._sum_among_replicas(node)
        if node.type == "TensorListPopBack":  # a loop keeps each pass's shapes for its gradient; XLA needs them fixed
            self._hold_lengths(filter(_is_proved, node.outputs))

    def _sum_among_replicas(self, node: Node) -> None:
        """A weight's part gives the same term in every piece, so that must not be taken for one of the piece's own."""
        for value in node.outputs:
            placement, term = self._held[value]
            if isinstance(placement, Partial):
                total = redistribute.all_reduce(self._builder, value, term, placement, is_of_replicas=True)
                self._held[value] = Placed(REPLICATED, total)

    def _visit_branches(self, node: Node) -> None:
        """The selector is whole, so all replicas take the same branch."""
        redistributor, builder = self._redistributor, self._builder
        selector, bodies = redistributor.redistribute(node.inputs[0]), [Graph() for _ in node.bodies]
        for body, local in zip(node.bodies, bodies, strict=True):
            with builder.inside(local, is_loop=False):
                self._visit(body)
        placements = []
        for (output,), given in joined_values(node):
            fitting = (held for value in given if self._fits(output, held := redistributor.placement(value), output))
            placements.append(next(fitting, REPLICATED))
        for body, local in zip(node.bodies, bodies, strict=True):
            with builder.inside(local, is_loop=False):
                builder.origin, redistributor.consumer = node.origin, node
                local.results = list(map(redistributor.redistribute, body.results, placements))
        self._add_control(node, [selector], bodies, placements)

    def _visit_loop(self, node: Node) -> None:
        """A variable starts in the layout of its first value. If that is whole, it takes on what a pass gives it."""
        redistributor, (condition, step) = self._redistributor, node.bodies

        def fitting(values: list[Value]) -> list[Placement]:
            triples = zip(node.outputs, map(redistributor.placement, values), step.params, strict=True)
            return [
                placement if self._fits(output, placement, param) else REPLICATED
                for output, placement, param in triples
            ]

        placements = fitting(node.inputs)
        while True:
            local_step = self._visit_body(node, step, placements)
            found = [
                new if old == REPLICATED else old for old, new in zip(placements, fitting(step.results), strict=True)
            ]
            if found == placements:
                break
            placements = found
        with self._builder.inside(local_step, is_loop=True):
            local_step.results = list(map(redistributor.redistribute, step.results, placements))
        local_condition = self._visit_body(node, condition, placements)
        with self._builder.inside(local_condition, is_loop=True):
            local_condition.results = [redistributor.redistribute(condition.results[0])]
        self._add_control(
            node,
            list(map(redistributor.redistribute, node.inputs, placements)),
            [local_condition, local_step],
            placements,
        )

    def _visit_body(self, node: Node, body: Graph, placements: list[Placement]) -> Graph:
        local = Graph(list(map(redistribute.local_like, body.params, placements)))
        for param, placement, value in zip(body.params, placements, local.params, strict=True):
            value.depth, value.is_uniform = param.depth, placement == REPLICATED
            self._held[param] = Placed(placement, value)
        with self._builder.inside(local, is_loop=True):
            self._visit(body)
        self._builder.origin, self._redistributor.consumer = node.origin, node
        return local

    def _fits(self, output: Value, placement: Any, used_as: Value) -> bool:
        """Whether an output of a loop or branch can have this layout, other than whole."""
        if isinstance(placement, Partial):
            return placement.op == "sum" and used_as not in self._partial_sums.summed
        if not isinstance(placement, Sharded) or placement.depth > output.depth:
            return False
        dims = element_dims(output)
        return (
            dims is not None and dims is not EMPTY and dims[placement.axis : placement.axis + 1] == (placement.total,)
        )

    def _add_control(self, node: Node, inputs: list[Value], bodies: list[Graph], placements: list[Placement]) -> None:
        outputs = list(map(redistribute.local_like, node.outputs, placements))
        control_inputs = self._redistributor.control_inputs_of(node)
        local = dataclasses.replace(node, inputs=inputs, outputs=outputs, bodies=bodies, control_inputs=control_inputs)
        self._redistributor.control_inputs[node] = self._builder.add(local)
        for value, placement, output in zip(node.outputs, placements, outputs, strict=True):
            output.is_uniform = placement == REPLICATED
            self._held[value] = Placed(placement, output)
