"""Compiles a seeded map over batches, such as a pipeline's `augment`, so that a worker can compute just its rows.

Input is prepared ahead of the step, in threads where workers cannot meet in a collective. So a map is divided only
where the partitioner needs none.
"""

import functools
from collections.abc import Sequence
from typing import cast

import tensorflow as tf

from tfpar.compiler import pipeline
from tfpar.compiler.analysis.functions import Function
from tfpar.compiler.ir import importer
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value, ancestors, communicates
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.ir.patterns import Op, rewrite
from tfpar.compiler.lowering import emit
from tfpar.compiler.lowering.kernels.transfers import Collectives
from tfpar.compiler.passes import dead_code, lazy_selects
from tfpar.compiler.passes.speedups import histograms
from tfpar.compiler.spmd import empty_shards
from tfpar.compiler.spmd.canonicalize import STATELESS, cross_densely
from tfpar.compiler.spmd.partial_sums import PartialSums
from tfpar.compiler.spmd.partitioner import partition
from tfpar.compiler.spmd.placements import Sharded
from tfpar.compiler.spmd.rules.random import PHILOX
from tfpar.compiler.unit import Input


class _Alone:
    """In the place of `Collectives`, for a graph that has none."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size


def _run(graph: Graph, arguments: Sequence[tf.Tensor], rank: int = 0, size: int = 1) -> list[tf.Tensor]:
    return emit.emit(graph, arguments, emit.Replica(cast(Collectives, _Alone(rank, size))), "map")


class BatchMap:
    """A function of dense tensors with the same rows, and last of a seed of two int32."""

    def __init__(self, function: Function) -> None:
        graph = self._graph = importer.read(function)
        _seed_random_ops(graph, seed=graph.params[-1], traced=function.graph)
        histograms.count_bins_at_once(graph)
        cross_densely(graph)
        dead_code.remove_dead_code(graph)
        self.is_pure = all(node.effect not in (Effect.WRITE, Effect.ONCE) for node in graph.walk())
        self._inputs = [*[Input(0)] * (len(graph.params) - 1), Input()]
        if self.is_pure:
            pipeline.infer(graph, self._inputs)
            lazy_selects.branch_on_scalars(graph)

    def __call__(self, tensors: Sequence[tf.Tensor], seed: tf.Tensor) -> list[tf.Tensor]:
        return _run(self._graph, [*tensors, seed])

    def divided(self, workers: int) -> "DividedMap | None":
        """None if every seed makes some row depend on other rows, or if the results have other rows."""
        graph = self._graph.copy()
        pipeline.infer(graph, self._inputs)
        rows, groups = graph.params[0].dims[0], [each.group for each in self._inputs]
        if not all(value.dims and value.dims[0] == rows for value in graph.results):
            return None
        local = partition(graph, groups, workers, False, PartialSums(set(), set()), results=Sharded.rows(rows))
        for node, function in empty_shards.padded_for_the_batch(local).items():
            node.function = function
        mixing = list(filter(communicates, local.nodes))
        if not all(_is_avoided_by_some_seeds(node, local.params[:-2]) for node in mixing):
            return None
        flags = Graph(local.params[-2:], local.nodes, [node.inputs[0] for node in mixing])
        needed = ancestors(flags.results)
        flags.nodes = [node for node in flags.nodes if node in needed]
        for node in mixing:
            node.bodies = [node.bodies[1].copy(), node.bodies[1]]
        return DividedMap(self, local, flags, workers)


class DividedMap:
    """`counts` has each worker's rows of the batch. A worker that has none borrows one."""

    def __init__(self, whole: BatchMap, local: Graph, flags: Graph, workers: int) -> None:
        self._whole, self._local, self._flags, self._workers = whole, local, flags, workers
        self.needs_global_batch = bool(flags.results)  # since some seeds mix its rows

    def on_shard(self, tensors: Sequence[tf.Tensor], seed: tf.Tensor, counts: tf.Tensor, rank: int) -> list[tf.Tensor]:
        counts = self._with_borrowed(counts, rank)
        return _run(self._local, [*tensors, seed, counts[None]], rank, self._workers)

    def on_global_batch(
        self, tensors: Sequence[tf.Tensor], seed: tf.Tensor, counts: tf.Tensor, rank: int
    ) -> list[tf.Tensor]:
        """This worker's rows of the result. It computes the others only if the seed mixes rows."""
        counts = self._with_borrowed(counts, rank)
        start = tf.minimum(tf.reduce_sum(counts[:rank]), tf.shape(tensors[0])[0] - 1)

        def own(whole: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            return [each[start : start + counts[rank]] for each in whole]

        mixes = functools.reduce(tf.logical_or, _run(self._flags, [seed, counts[None]], rank, self._workers))
        branches = lambda: own(self._whole(tensors, seed)), lambda: self.on_shard(own(tensors), seed, counts, rank)
        return tf.nest.flatten(tf.cond(mixes, *branches))

    def _with_borrowed(self, counts: tf.Tensor, rank: int) -> tf.Tensor:
        return tf.maximum(counts, tf.one_hot(rank, self._workers, 1, 0))


def _is_avoided_by_some_seeds(node: Node, batch: Sequence[Value]) -> bool:
    """Whether the node communicates only in the first branch of a condition that does not depend on the batch."""
    if node.type != "If" or node.inputs[0].dtype != tf.bool or any(map(communicates, node.bodies[1].nodes)):
        return False
    deciding = ancestors(node.inputs)
    operands = {value for each in deciding for value in each.operands()}
    return operands.isdisjoint(batch) and not any(communicates(each) or each.control_inputs for each in deciding)


@rewrite(Op("|".join(STATELESS), "shape", plain=False))
def _seed_random_ops(new: NewOps, node: Node, shape: Value, seed: Value, traced: tf.Graph) -> Value | None:
    """Makes `tf.random`'s numbers follow from the seed. As in TensorFlow, ops that were given one seed draw alike.

    An op in an inner function keeps its state, since it may run several times for one batch.
    """
    if node.origin.op is None or node.origin.op.graph is not traced:
        return None
    own = new("BitwiseXor", seed, [node.attr("seed2") % 2**31, 2**30])
    key, counter = Value(tf.uint64, [1]), Value(tf.uint64, [2])
    new.node("StatelessRandomGetKeyCounter", [own], [key, counter])
    return new(STATELESS[node.type], shape, key, counter, PHILOX, *node.inputs[1:], dtype=node.output.dtype)
