"""Propagates placements through the graph of one device, op by op, and builds the graph that every replica runs.

For each op it picks a `Plan`, and has the `Redistributor` bring the inputs into the plan's placements. An op without a
rule all-gathers its inputs and runs replicated.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tfpar.compiler.ir import lengths, ops
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value, joined_values
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.passes import dead_code
from tfpar.compiler.spmd import planning
from tfpar.compiler.spmd.partial_sums import SHAPE_OPS, PartialSums
from tfpar.compiler.spmd.placements import REPLICATED, Partial, Placement, Sharded, weight_rows
from tfpar.compiler.spmd.redistribute import Placed, Redistributor, all_reduce, local_like
from tfpar.compiler.spmd.rules.base import Plan
from tfpar.compiler.spmd.rules.containers import element_dims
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
    """The graph that each replica runs. Its results have the placement `results`.

    It takes a batch shard of each parameter that has a group, and then a matrix of each group's rows on each replica.
    Where a placement turns out to be impossible, the nodes involved are forced to run replicated, and it starts again.
    """
    forced: set[Node] = set()
    while True:
        redistributor = Redistributor(replicas, has_micro_batches, forced)
        local = _Partitioner(redistributor, partial_sums, sharding).run(graph, groups, results)
        dead_code.remove_dead_code(local)
        stuck = [node for node in local.walk() if node.type == "Stuck"]
        # Micro-batches run one after another, so they cannot meet in a collective inside a loop or branch.
        meeting = {node for node in local.nodes if has_micro_batches and node.bodies and _joins_micro_batches(node)}
        coupled = {each for n in graph.nodes if redistributor.local_nodes.get(n) in meeting for each in n.walk()}
        if not stuck and coupled <= forced:
            return local
        before = len(forced)
        forced |= coupled
        for node in stuck:
            forced |= _linked_by_containers(graph, node.attrs["value"]) | {node.attrs["consumer"]}
        assert len(forced) > before, "running replicated must end every conflict"


def _linked_by_containers(graph: Graph, start: Value) -> set[Node]:
    """A list cannot be redistributed, so all ops on it, and on the lists that it leads to, must run replicated."""
    links = [(node, [*node.inputs, *node.outputs]) for node in graph.walk() if not node.bodies]
    links += [(node, taken + given) for node in graph.walk() for taken, given in joined_values(node)]
    links = [(node, lists) for node, values in links if (lists := [v for v in values if v.dtype == tf.variant])]
    values, nodes, size = {start}, {start.node}, 0
    while size != len(values):
        size = len(values)
        for node, containers in links:
            if not values.isdisjoint(containers):
                values.update(containers)
                nodes.add(node)
    return nodes


def _joins_micro_batches(node: Node) -> bool:
    return any(each.type in COLLECTIVES and not each.attr("is_of_replicas") for each in node.walk())


def _is_proved(value: Value) -> bool:
    return value.content is not None and lengths.follow_from_shapes(value.content.flat)


class _Partitioner:
    def __init__(self, redistributor: Redistributor, partial_sums: PartialSums, sharding: Sharding | None) -> None:
        self._redistributor, self._partial_sums, self._sharding = redistributor, partial_sums, sharding
        self._builder, self._placed = redistributor.builder, redistributor.placed
        self._batch_like: set[Value] = set()  # replicated values that come from a random op or from gathered rows

    def run(self, graph: Graph, groups: Sequence[int | None], results: Placement) -> Graph:
        local, counts = self._builder.graph, Value(tf.int32, [None, self._builder.replicas])
        local.params = [*(self._add_param(*pair, counts) for pair in zip(graph.params, groups, strict=True)), counts]
        self._visit(graph)
        self._builder.origin = dataclasses.replace(self._builder.origin, name="the step's result", tags=(), op=None)
        local.results = [self._redistributor.redistribute(value, results) for value in graph.results]
        return local

    def _add_param(self, param: Value, group: int | None, counts: Value) -> Value:
        builder, vector = self._builder, Value(tf.int32, [self._builder.replicas])
        placement = REPLICATED if group is None else Sharded.rows(param.dims[0])
        shard = local = local_like(param, placement)
        if group is not None:
            rows, local.is_uniform = param.dims[0], False
            if group == MEASURED:
                own = builder.call("Dims", lambda tensor: tf.shape(tensor)[:1], [local], Value(tf.int32, [1]))
                inputs = [own, builder.dims([1] * builder.replicas)]
                gathered = builder.collective("AllGather", inputs, vector, bytes=vector.bytes, is_of_replicas=True)
                builder.set_counts(rows, gathered)
            elif rows not in builder.input_rows:
                self._redistributor.batch_rows.add(rows)
                builder.set_counts(rows, builder.call("Dims", lambda matrix: matrix[group], [counts], vector))
            if builder.has_micro_batches:
                _, count, start = builder.span(rows)
                shard = builder.call("Shard", lambda x, *at: ops.slice_along(x, 0, *at), [local, start, count], local)
        self._placed[param] = Placed(placement, shard)
        return local

    def _visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            self._redistributor.enter(node)
            if node.bodies:
                self._visit_control(node)
            elif self._follows_from_shapes(node):
                self._compute_from_lengths(node.outputs)
            else:
                self._visit_op(node)

    def _follows_from_shapes(self, node: Node) -> bool:
        """Arithmetic on shapes is done on the global lengths, without looking at the local tensors."""
        if node.effect or not node.outputs or node.type == "Const" or any(v.content is None for v in node.outputs):
            return False
        is_measure = node.type in SHAPE_OPS and all(value.dims is not None for value in node.inputs)
        return is_measure or all(map(_is_proved, node.outputs))

    def _compute_from_lengths(self, values: Iterable[Value]) -> None:
        for value in values:
            self._placed[value] = Placed(REPLICATED, self._builder.dims(value.content.flat, value.dtype, value.dims))

    def _visit_op(self, node: Node) -> None:
        redistributor, sharding, builder = self._redistributor, self._sharding, self._builder
        placements = list(map(redistributor.placement, node.inputs))
        plan = sharding.on_variable(node) if sharding else None
        plan = plan or planning.on_partial_sums(node, placements, self._partial_sums)
        if plan is None and node not in redistributor.forced_replicated:
            if sharding and (steps := decompositions.decomposed(node, placements, builder.depth)):
                self._visit(steps)
                self._placed.update(zip(node.outputs, map(self._placed.__getitem__, steps.results), strict=True))
                return
            placements = sharding.as_planned(node, placements, builder.input_rows) if sharding else placements
            plan = self._sharded_plan(node, placements)
        if plan is None:
            plan = Plan.replicated(node)
            if node.effect is Effect.NONE:
                redistributor.recomputable.add(node)
            if _any_sharded(placements) or node.type in RANDOM_OPS or not self._batch_like.isdisjoint(node.inputs):
                self._batch_like.update(node.outputs)
        else:
            redistributor.recomputable.discard(node)
        outputs = redistributor.run(node, plan)
        if node.effect is Effect.ONCE and builder.replicas > 1:
            outputs = [builder.collective("Broadcast", [each], each, bytes=each.bytes) for each in outputs]
        self._placed.update(zip(node.outputs, map(Placed, plan.outputs, outputs), strict=True))
        if builder.has_micro_batches and any(map(weight_rows, plan.inputs)):
            self._reduce_over_replicas(node)
        if node.type == "TensorListPopBack":  # a loop keeps its shapes for its gradient; XLA needs them fixed
            self._compute_from_lengths(filter(_is_proved, node.outputs))

    def _sharded_plan(self, node: Node, placements: list[Placement]) -> Plan | None:
        if _any_sharded(placements):
            if self._sharding:
                return self._sharding.on_shards(node, placements, self._redistributor)
            return planning.on_shards(node, placements)
        if self._builder.input_rows and node.inputs and node.outputs and node.effect <= Effect.READ:
            data = node.inputs[-1 if node.effect or "Backprop" in node.type else 0]
            if data in self._batch_like or not node.output.shape.is_fully_defined():
                return planning.on_new_shards(node, self._builder.input_rows, data in self._batch_like)
        return None

    def _reduce_over_replicas(self, node: Node) -> None:
        """A weight shard gives a sum that is partial over replicas only. Summing micro-batches would repeat it."""
        for value in node.outputs:
            placement, partial = self._placed[value]
            if isinstance(placement, Partial):
                total = all_reduce(self._builder, value, partial, placement, is_of_replicas=True)
                self._placed[value] = Placed(REPLICATED, total)

    def _visit_control(self, node: Node) -> None:
        """A loop or branch that must run replicated gets replicated inputs, and so do its bodies from outside."""
        is_replicated = self._redistributor.forced_replicated.issuperset(node.walk())
        outside = {value: self._placed[value] for value in node.operands() if is_replicated}
        self._placed.update({value: Placed(REPLICATED, self._redistributor.redistribute(value)) for value in outside})
        (self._visit_loop if node.type == "While" else self._visit_branches)(node)
        self._placed.update(outside)

    def _visit_branches(self, node: Node) -> None:
        """The selector is replicated, so all replicas take the same branch."""
        redistributor, builder = self._redistributor, self._builder
        selector, bodies = redistributor.redistribute(node.inputs[0]), [Graph() for _ in node.bodies]
        for body, local in zip(node.bodies, bodies, strict=True):
            with builder.inside(local, is_loop=False):
                self._visit(body)
        placements: list[Placement] = []
        for (output,), given in joined_values(node):
            kept = (self._kept_placement(output, value, output) for value in given)
            placements.append(next((each for each in kept if each != REPLICATED), REPLICATED))
        for body, local in zip(node.bodies, bodies, strict=True):
            with builder.inside(local, is_loop=False):
                redistributor.enter(node)
                local.results = list(map(redistributor.redistribute, body.results, placements))
        self._add_control(node, [selector], bodies, placements)

    def _visit_loop(self, node: Node) -> None:
        """A loop variable has its first value's placement; or, if that is replicated, the one that the body gives."""
        redistribute, (condition, step) = self._redistributor.redistribute, node.bodies
        placements = list(map(self._kept_placement, node.outputs, node.inputs, step.params))
        while True:
            local_step = self._visit_body(node, step, placements)
            given = map(self._kept_placement, node.outputs, step.results, step.params)
            found = [new if old == REPLICATED else old for old, new in zip(placements, given, strict=True)]
            if found == placements:
                break
            placements = found
        with self._builder.inside(local_step, is_loop=True):
            local_step.results = list(map(redistribute, step.results, placements))
        local_condition = self._visit_body(node, condition, placements)
        with self._builder.inside(local_condition, is_loop=True):
            local_condition.results = [redistribute(condition.results[0])]
        inputs = list(map(redistribute, node.inputs, placements))
        self._add_control(node, inputs, [local_condition, local_step], placements)

    def _visit_body(self, node: Node, body: Graph, placements: list[Placement]) -> Graph:
        local = Graph(list(map(local_like, body.params, placements)))
        for param, placement, value in zip(body.params, placements, local.params, strict=True):
            value.depth, value.is_uniform = param.depth, placement == REPLICATED
            self._placed[param] = Placed(placement, value)
        with self._builder.inside(local, is_loop=True):
            self._visit(body)
        self._redistributor.enter(node)
        return local

    def _kept_placement(self, output: Value, given: Value, used_as: Value) -> Placement:
        """The placement of `given`, if this output of a loop or branch can have it; else replicated."""
        placement = self._redistributor.placement(given)
        if isinstance(placement, Sharded) and placement.depth <= output.depth:
            dims, axis = element_dims(output), placement.axis
            return placement if isinstance(dims, tuple) and dims[axis : axis + 1] == (placement.total,) else REPLICATED
        return placement if placement == Partial() and used_as not in self._partial_sums.reduced else REPLICATED

    def _add_control(self, node: Node, inputs: list[Value], bodies: list[Graph], placements: list[Placement]) -> None:
        outputs = self._redistributor.add_local(node, inputs, placements, bodies=bodies)
        self._placed.update(zip(node.outputs, map(Placed, placements, outputs), strict=True))


def _any_sharded(placements: Iterable[Placement]) -> bool:
    return any(isinstance(each, Sharded) for each in placements)
