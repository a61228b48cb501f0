"""Divides the graph of one device among replicas, op by op. An op without a rule gathers its inputs and runs whole."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfpar.compiler.ir import lengths, ops
from tfpar.compiler.ir.graph import COLLECTIVES, Effect, Graph, Node, Value, joined_values
from tfpar.compiler.passes import dead_code
from tfpar.compiler.spmd import planning, redistribute
from tfpar.compiler.spmd.partial_sums import SHAPE_OPS, Deferral
from tfpar.compiler.spmd.placements import REPLICATED, Layout, Partial, Sharded, weight_rows
from tfpar.compiler.spmd.redistribute import Held, Holdings, is_repeatable, whole_plan
from tfpar.compiler.spmd.rules.containers import EMPTY, element_dims
from tfpar.compiler.spmd.rules.random import DRAWS
from tfpar.compiler.weight_sharding import decompositions
from tfpar.compiler.weight_sharding.op_plans import Sharding

MEASURED = -1  # in the place of a group: each replica knows only its own number of rows


def partition(
    graph: Graph,
    groups: Sequence[int | None],
    replicas: int,
    in_pieces: bool,
    deferral: Deferral,
    sharding: Sharding | None = None,
    results: Layout = REPLICATED,
) -> Graph:
    """The graph that each replica runs. Its results have the layout `results`.

    It takes a share of each parameter that has a group, and then a matrix of each group's rows on each replica.
    """
    banned: set[Node] = set()
    while True:
        partitioner = _Partitioner(replicas, in_pieces, deferral, sharding, banned)
        local = partitioner.divide(graph, groups, results)
        dead_code.prune(local)
        stuck = [node for node in local.walk() if node.type == "Stuck"]
        # Pieces take turns, so a loop or branch with a collective inside must run whole.
        coupled = {each for node in partitioner.communicating(graph, local) for each in node.walk() if in_pieces}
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
        self, replicas: int, in_pieces: bool, deferral: Deferral, sharding: Sharding | None, banned: set[Node]
    ) -> None:
        self._sharding = sharding
        self._holdings = Holdings(replicas, in_pieces, banned)
        self._builder, self._held, self._deferral = self._holdings.builder, self._holdings.held, deferral
        self._of_rows: set[Value] = set()  # whole values that come from a draw or from gathered rows

    def divide(self, graph: Graph, groups: Sequence[int | None], results: Layout) -> Graph:
        local, counts = self._builder.graph, Value(tf.int32, [None, self._builder.replicas])
        local.params = [*(self._take(*pair, counts) for pair in zip(graph.params, groups, strict=True)), counts]
        self._visit(graph)
        self._builder.origin = dataclasses.replace(self._builder.origin, name="the step's result", tags=(), op=None)
        local.results = [self._holdings.get(value, results) for value in graph.results]
        return local

    def communicating(self, graph: Graph, local: Graph) -> list[Node]:
        """The loops and branches of `graph` that have a collective of pieces inside in `local`."""
        found = {node for node in local.nodes if node.bodies and any(map(_needs_whole_rows, node.walk()))}
        return [node for node in graph.nodes if self._holdings.checks.get(node) in found]

    def _take(self, param: Value, group: int | None, counts: Value) -> Value:
        builder, vector = self._builder, Value(tf.int32, [self._builder.replicas])
        layout = REPLICATED if group is None else Sharded.rows(param.dims[0])
        share = local = redistribute.local_like(param, layout)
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
                self._holdings.batch_rows.add(rows)
                builder.divide(rows, builder.call("Dims", lambda matrix: matrix[group], [counts], vector))
            if builder.in_pieces:
                _, count, start = builder.span(rows)
                share = builder.call(
                    "Share", lambda tensor, *span: ops.slice_along(tensor, 0, *span), [local, start, count], local
                )
        self._held[param] = Held(layout, share)
        return local

    def _visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            self._builder.origin, self._holdings.consumer = node.origin, node
            if node.bodies:
                self._visit_control(node)
            elif not self._follows_from_shapes(node):
                self._visit_op(node)

    def _visit_control(self, node: Node) -> None:
        """One that must run whole gets whole values, also those that its bodies use from outside."""
        is_whole = all(each in self._holdings.banned for each in node.walk())
        outside = {value: self._held[value] for value in node.operands() if is_whole}
        self._held.update({value: Held(REPLICATED, self._holdings.get(value)) for value in outside})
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
            self._held[value] = Held(REPLICATED, self._builder.dims(value.content.flat, value.dtype, value.dims))

    def _visit_op(self, node: Node) -> None:
        holdings, layouts, sharding = (
            self._holdings,
            [self._held[value].layout for value in node.inputs],
            self._sharding,
        )
        plan = (sharding and sharding.on_variable(node)) or planning.on_terms(node, layouts, self._deferral)
        if plan is None and sharding and node not in holdings.banned:
            if steps := decompositions.decomposed(node, layouts, self._builder.depth):
                self._visit(steps)
                self._held.update(zip(node.outputs, map(self._held.__getitem__, steps.results), strict=True))
                return
            layouts = sharding.as_planned(node, layouts, self._builder.input_rows)
        is_divided = any(isinstance(layout, Sharded) for layout in layouts)
        if plan is None and node not in holdings.banned:
            if is_divided:
                plan = sharding.on_shares(node, layouts, holdings) if sharding else planning.on_shares(node, layouts)
            elif self._builder.input_rows and node.inputs and node.outputs and node.effect <= Effect.READ:
                data = node.inputs[-1 if node.effect or "Backprop" in node.type else 0]
                if data in self._of_rows or not node.output.shape.is_fully_defined():
                    plan = planning.on_new_shares(node, self._builder.input_rows, data in self._of_rows)
        if plan is None:
            plan = whole_plan(node)
            if is_repeatable(node):
                holdings.repeatable.add(node)
            if is_divided or node.type in DRAWS or not self._of_rows.isdisjoint(node.inputs):
                self._of_rows.update(node.outputs)
        else:
            holdings.repeatable.discard(node)
        outputs = holdings.run(node, plan)
        if node.effect is Effect.ONCE and self._builder.replicas > 1:
            outputs = [self._builder.collective("Broadcast", [each], each, bytes=each.bytes) for each in outputs]
        self._held.update(zip(node.outputs, map(Held, plan.outputs, outputs), strict=True))
        if self._builder.in_pieces and any(map(weight_rows, plan.inputs)):
            self._sum_among_replicas(node)
        if node.type == "TensorListPopBack":  # a loop keeps each pass's shapes for its gradient; XLA needs them fixed
            self._hold_lengths(filter(_is_proved, node.outputs))

    def _sum_among_replicas(self, node: Node) -> None:
        """A weight's part gives the same term in every piece, so that must not be taken for one of the piece's own."""
        for value in node.outputs:
            layout, term = self._held[value]
            if isinstance(layout, Partial):
                total = redistribute.all_reduce(self._builder, value, term, layout, is_of_replicas=True)
                self._held[value] = Held(REPLICATED, total)

    def _visit_branches(self, node: Node) -> None:
        """The selector is whole, so all replicas take the same branch."""
        holdings, builder = self._holdings, self._builder
        selector, bodies = holdings.get(node.inputs[0]), [Graph() for _ in node.bodies]
        for body, local in zip(node.bodies, bodies, strict=True):
            with builder.inside(local, is_loop=False):
                self._visit(body)
        layouts = []
        for (output,), given in joined_values(node):
            fitting = (held for value in given if self._fits(output, held := holdings.layout(value), output))
            layouts.append(next(fitting, REPLICATED))
        for body, local in zip(node.bodies, bodies, strict=True):
            with builder.inside(local, is_loop=False):
                builder.origin, holdings.consumer = node.origin, node
                local.results = list(map(holdings.get, body.results, layouts))
        self._add_control(node, [selector], bodies, layouts)

    def _visit_loop(self, node: Node) -> None:
        """A variable starts in the layout of its first value. If that is whole, it takes on what a pass gives it."""
        holdings, (condition, step) = self._holdings, node.bodies

        def fitting(values: list[Value]) -> list[Layout]:
            triples = zip(node.outputs, map(holdings.layout, values), step.params, strict=True)
            return [layout if self._fits(output, layout, param) else REPLICATED for output, layout, param in triples]

        layouts = fitting(node.inputs)
        while True:
            local_step = self._visit_body(node, step, layouts)
            found = [new if old == REPLICATED else old for old, new in zip(layouts, fitting(step.results), strict=True)]
            if found == layouts:
                break
            layouts = found
        with self._builder.inside(local_step, is_loop=True):
            local_step.results = list(map(holdings.get, step.results, layouts))
        local_condition = self._visit_body(node, condition, layouts)
        with self._builder.inside(local_condition, is_loop=True):
            local_condition.results = [holdings.get(condition.results[0])]
        self._add_control(node, list(map(holdings.get, node.inputs, layouts)), [local_condition, local_step], layouts)

    def _visit_body(self, node: Node, body: Graph, layouts: list[Layout]) -> Graph:
        local = Graph(list(map(redistribute.local_like, body.params, layouts)))
        for param, layout, value in zip(body.params, layouts, local.params, strict=True):
            value.depth, value.is_uniform = param.depth, layout == REPLICATED
            self._held[param] = Held(layout, value)
        with self._builder.inside(local, is_loop=True):
            self._visit(body)
        self._builder.origin, self._holdings.consumer = node.origin, node
        return local

    def _fits(self, output: Value, layout: Any, used_as: Value) -> bool:
        """Whether an output of a loop or branch can have this layout, other than whole."""
        if isinstance(layout, Partial):
            return layout.op == "sum" and used_as not in self._deferral.summed
        if not isinstance(layout, Sharded) or layout.depth > output.depth:
            return False
        dims = element_dims(output)
        return dims is not None and dims is not EMPTY and dims[layout.axis : layout.axis + 1] == (layout.total,)

    def _add_control(self, node: Node, inputs: list[Value], bodies: list[Graph], layouts: list[Layout]) -> None:
        outputs = list(map(redistribute.local_like, node.outputs, layouts))
        checks = tuple(self._holdings.checks[check] for check in node.checks if check in self._holdings.checks)
        local = dataclasses.replace(node, inputs=inputs, outputs=outputs, bodies=bodies, checks=checks)
        self._holdings.checks[node] = self._builder.add(local)
        for value, layout, output in zip(node.outputs, layouts, outputs, strict=True):
            output.is_uniform = layout == REPLICATED
            self._held[value] = Held(layout, output)
