"""Runs shares of one device's batch side by side, each on a core of its own.

Small ops, such as those of a recurrent layer, cannot keep several cores busy. So the step is divided as among
replicas, whose graphs become the strands of one. What all would compute alike, such as the update, stays single.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfpar.compiler.ir import effects, ops
from tfpar.compiler.ir.graph import Effect, Graph, Node, Origin, Value, communicates, copy_node
from tfpar.compiler.ir.op_types import COLLECTIVES

_COMBINERS = {"max": (tf.maximum, tf.logical_or), "min": (tf.minimum, tf.logical_and)}


class Unfoldable(ValueError):
    """Strands would have to meet inside a loop or a branch, or to repeat a side effect."""


def fold(graph: Graph, groups: Sequence[int | None], thread_shards: int) -> Graph:
    """From the graph of one of `thread_shards` replicas, that of the only replica."""
    *shares, counts = graph.params
    folded = Graph([*(value.like() for value in shares), Value(tf.int32, [None, 1])])
    copies: list[dict[Any, Any]] = [{} for _ in range(thread_shards)]
    evenly = functools.partial(ops.even_counts, shares=thread_shards)
    folded.nodes.append(Node("Dims", folded.params[-1:], [counts], function=evenly))
    for share, whole, group in zip(shares, folded.params, groups, strict=False):
        for thread_shard, own in enumerate(copies):
            if group is None:
                own[share] = whole
            else:
                cut = functools.partial(_rows_of_thread, thread_shards, thread_shard)
                folded.nodes.append(ops.computed("Shard", cut, [whole], share, Origin(thread_shard=thread_shard)))
                own[share] = folded.nodes[-1].output
    for node in graph.nodes:
        folded.nodes += _folded(node, copies)
    folded.results = [copies[0].get(value, value) for value in graph.results]
    return folded


def _folded(node: Node, copies: list[dict[Any, Any]]) -> list[Node]:
    if effects.strongest(node) is Effect.ONCE or (node.bodies and communicates(node)):
        raise Unfoldable(node.type)
    if node.type == "Replica":
        numbers = [ops.constant(thread_shard, tf.int32, node.origin) for thread_shard in range(len(copies))]
        for own, number in zip(copies, numbers, strict=True):
            own[node.output] = number.output
        return numbers
    if node.type in COLLECTIVES:
        return _meeting(node, copies)
    differing = [value for value in node.operands() if copies[0].get(value) is not copies[1].get(value)]
    writes = effects.strongest(node) >= Effect.WRITE
    if not differing or (writes and all(value.is_uniform for value in differing)):
        single = copy_node(node, copies[0])
        for own in copies[1:]:
            own.update({each: copies[0][each] for each in (node, *node.outputs)})
        return [single]
    if writes:
        raise Unfoldable(node.type)
    nodes = [copy_node(node, own) for own in copies]
    for thread_shard, each in enumerate(nodes):
        each.origin = dataclasses.replace(each.origin, thread_shard=thread_shard)
    return nodes


def _meeting(node: Node, copies: list[dict[Any, Any]]) -> list[Node]:
    terms = [own.get(node.inputs[0], node.inputs[0]) for own in copies]
    combine = _joined if node.type == "AllGather" else functools.partial(_combined, node.attr("op", "sum"))
    if node.type != "ReduceScatter":
        return [Node("JoinThreads", terms, node.outputs, origin=node.origin, function=combine)]
    nodes = [Node("JoinThreads", terms, [node.inputs[0].like()], origin=node.origin, function=combine)]
    for thread_shard, own in enumerate(copies):
        inputs, origin = [nodes[0].output, own.get(node.inputs[1], node.inputs[1])], Origin(thread_shard=thread_shard)
        nodes.append(ops.computed("Shard", functools.partial(_counted_rows, thread_shard), inputs, node.output, origin))
        own[node.output] = nodes[-1].output
    return nodes


def _rows_of_thread(thread_shards: int, thread_shard: int, tensor: tf.Tensor) -> tf.Tensor:
    return _counted_rows(thread_shard, tensor, ops.even_counts(tf.shape(tensor)[0], thread_shards))


def _counted_rows(thread_shard: int, tensor: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    return ops.slice_along(tensor, 0, tf.reduce_sum(counts[:thread_shard]), counts[thread_shard])


def _joined(*shares: tf.Tensor) -> tf.Tensor:
    return tf.concat(shares, 0)


def _combined(op: str, *terms: tf.Tensor) -> tf.Tensor:
    if op == "sum":
        return tf.add_n(terms)
    return functools.reduce(_COMBINERS[op][terms[0].dtype == tf.bool], terms)
