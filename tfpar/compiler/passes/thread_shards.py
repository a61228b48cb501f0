"""Runs shards of one device's batch side by side, each on a core of its own.

Small ops, such as those of a recurrent layer, cannot keep several cores busy. So the step is partitioned as for
replicas, whose graphs are then joined into one. What all would compute alike, such as the update, stays single.
"""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from tfpar.compiler.ir import effects, ops
from tfpar.compiler.ir.graph import Effect, Graph, Node, Origin, Value, communicates, copy_node
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.unit import Unit

_COMBINERS = {"max": (tf.maximum, tf.logical_or), "min": (tf.minimum, tf.logical_and)}


class Unfoldable(ValueError):
    """The thread shards would have to communicate inside a loop or a branch, or to repeat a side effect."""


def fold_thread_shards(unit: Unit) -> None:
    """Makes the graph of the only replica from that of one thread shard."""
    graph, thread_shards = unit.graph, unit.target.thread_shards
    *shards, counts = graph.params
    folded = unit.graph = Graph([*(value.like() for value in shards), Value(tf.int32, [None, 1])])
    copies: list[dict[Value | Node, Any]] = [{} for _ in range(thread_shards)]
    new = NewOps(Origin(), nodes=folded.nodes)
    new.node("Dims", folded.params[-1:], [counts], variant="even", shards=thread_shards)
    for shard, batch, group in zip(shards, folded.params, unit.groups, strict=False):
        for index, own in enumerate(copies):
            own[shard] = batch if group is None else _shard(new, index, thread_shards, [batch], shard)
    for node in graph.nodes:
        folded.nodes += _folded(node, copies)
    folded.results = [copies[0].get(value, value) for value in graph.results]


def _folded(node: Node, copies: list[dict[Value | Node, Any]]) -> list[Node]:
    if effects.strongest(node) is Effect.ONCE or (node.bodies and communicates(node)):
        raise Unfoldable(node.type)
    if node.type == "Replica":
        numbers = [ops.constant(thread_shard, tf.int32, node.origin) for thread_shard in range(len(copies))]
        for own, number in zip(copies, numbers, strict=True):
            own[node.output] = number.output
        return numbers
    if node.type in COLLECTIVES:
        return _join(node, copies)
    differing = [value for value in node.operands() if copies[0].get(value) is not copies[1].get(value)]
    writes = effects.strongest(node) >= Effect.WRITE
    if not differing or (writes and all(value.is_uniform for value in differing)):
        single = copy_node(node, copies[0])
        for own in copies[1:]:
            own.update(zip([node, *node.outputs], [single, *single.outputs], strict=True))
        return [single]
    if writes:
        raise Unfoldable(node.type)
    nodes = [copy_node(node, own) for own in copies]
    for thread_shard, each in enumerate(nodes):
        each.origin = dataclasses.replace(each.origin, thread_shard=thread_shard)
    return nodes


def _join(node: Node, copies: list[dict[Value | Node, Any]]) -> list[Node]:
    new, is_scattered = NewOps(node.origin), node.type == "ReduceScatter"
    inputs = [own.get(node.inputs[0], node.inputs[0]) for own in copies]
    how = "join" if node.type == "AllGather" else node.attr("op", "sum")
    total = new.node("JoinThreads", inputs, [node.inputs[0].like()] if is_scattered else node.outputs, how=how).output
    for index, own in enumerate(copies) if is_scattered else ():
        counts = own.get(node.inputs[1], node.inputs[1])
        own[node.output] = _shard(new, index, len(copies), [total, counts], node.output)
    return new.nodes


def _shard(new: NewOps, index: int, shards: int, inputs: list[Value], like: Value) -> Value:
    origin = Origin(thread_shard=index)
    return new("Shard", *inputs, like=like, origin=origin, variant="thread", index=index, shards=shards)


@ops.kernel("Dims", "even")
def _even_counts(node: Node, rows: tf.Tensor) -> tf.Tensor:
    return ops.even_counts(rows, node.attr("shards"))


@ops.kernel("Shard", "thread")
def _rows_of_thread(node: Node, tensor: tf.Tensor, counts: "tf.Tensor | None" = None) -> tf.Tensor:
    counts = _even_counts(node, tf.shape(tensor)[0]) if counts is None else counts
    return ops.slice_along(tensor, 0, tf.reduce_sum(counts[: node.attr("index")]), counts[node.attr("index")])


@ops.kernel("JoinThreads")
def _join_threads(node: Node, *shards: tf.Tensor) -> tf.Tensor:
    if (how := node.attr("how")) in _COMBINERS:
        return functools.reduce(_COMBINERS[how][shards[0].dtype == tf.bool], shards)
    return tf.add_n(shards) if how == "sum" else tf.concat(shards, 0)
