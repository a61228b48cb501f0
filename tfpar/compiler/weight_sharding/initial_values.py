"""Computes one shard of a weight's initial value without the rest, by partitioning the initializer's graph."""

import functools
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfpar.compiler import pipeline
from tfpar.compiler.ir import importer
from tfpar.compiler.ir.graph import Graph
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.lowering import emit
from tfpar.compiler.passes import dead_code
from tfpar.compiler.passes.reconcile import Exchange, reconcile
from tfpar.compiler.spmd.partial_sums import PartialSums
from tfpar.compiler.spmd.partitioner import partition
from tfpar.compiler.spmd.placements import Sharded
from tfpar.compiler.spmd.rules.random import RANDOM_OPS
from tfpar.compiler.unit import Input

# The rows before the wanted ones, those, and the rows after them are the shards of three replicas.
_MIDDLE: Any = types.SimpleNamespace(rank=1, size=3)


def by_rows(
    initializer: Callable[[], tf.Tensor], shape: tf.TensorShape, rank: int = 0, exchange: Exchange | None = None
) -> Callable[[int, int], tf.Tensor] | None:
    """A function of the first row and the row after the last. None if the initializer needs all rows, or has state.

    With `exchange`, every worker uses the chief's seed. Without, an initializer with random ops gives None.
    """
    rows = tf.TensorSpec([shape[0], 0])
    graph = importer.read(tf.function(lambda unused: initializer(), autograph=False).get_concrete_function(rows))
    dead_code.remove_dead_code(graph)
    if len(graph.results) != 1 or graph.results[0].shape != shape or _partitioned(graph.copy(), shape) is None:
        return None
    if exchange:
        reconcile(graph, rank, exchange, lambda _: None)
    elif any(node.type in RANDOM_OPS for node in graph.walk()):
        return None
    local = _partitioned(graph, shape)

    def shard(counts: tf.Tensor) -> tf.Tensor:
        assert local
        return emit.emit(local, [tf.zeros([counts[0, 1], 0]), counts], emit.Replica(_MIDDLE), "initial")[0]

    @functools.cache
    def traced() -> tf.types.experimental.ConcreteFunction:
        with tf.init_scope():
            return tf.function(shard, autograph=False).get_concrete_function(tf.TensorSpec([1, 3], tf.int32))

    return lambda start, stop: traced()(tf.constant([[start, stop - start, shape[0] - stop]]))


def _partitioned(graph: Graph, shape: tf.TensorShape) -> Graph | None:
    if any(node.effect for node in graph.walk()):
        return None
    pipeline.infer(graph, [Input(0)])
    local = partition(graph, [0], _MIDDLE.size, False, PartialSums(set(), set()), results=Sharded.rows(shape[0]))
    is_full = (v.is_uniform and v.size >= shape.num_elements() for node in local.walk() for v in node.outputs)
    return None if any(is_full) or any(node.type in COLLECTIVES for node in local.walk()) else local
