"""Puts off each all-reduce until it is needed, and sends those that are due together in buckets."""

from collections.abc import Iterator

import tensorflow as tf

from tfpar.compiler.ir import ordering
from tfpar.compiler.ir.graph import Graph, Node, communicates
from tfpar.compiler.lowering.kernels import transfers
from tfpar.compiler.unit import Unit
from tfpar.compiler.weight_sharding import fsdp_schedule

_BUCKET_BYTES = 25 << 20
_CACHED_BUCKET_BYTES = 2 << 20  # gRPC sends these in 0.6 of the time that it takes for the largest
_FIRST_BUCKET_BYTES = 512 << 10  # small, so that sending starts early in the backward pass
_OVERLAPPING_BUCKETS = 8  # nothing hides the last one
_MOST_BYTES_TO_JOIN_A_SUM = 512 << 10


def bucket_collectives(unit: Unit) -> None:
    graph, can_overlap = unit.graph, unit.target.can_overlap
    compression = tf.as_dtype(unit.options.compression) if unit.options.compression else None
    regathers = unit.options.shard != "optimizer" and not unit.has_micro_batches
    for each in graph.graphs():
        if any(node.attr("cuts") for node in each.nodes):
            each.nodes = _as_soon_as_ready(each.nodes, "ReduceScatter")
            fsdp_schedule.arrange(each, regathers, can_overlap)
        if any(node.type == "AllReduce" for node in each.nodes):
            _merge(each, compression, can_overlap)
    for node in graph.walk():
        if node.type == "While" and communicates(node):
            node.attrs = {"parallel_iterations": 1}  # a site can have one call under way


def _merge(graph: Graph, compression: tf.DType | None, can_overlap: bool) -> None:
    before = ordering.predecessors(_as_soon_as_ready(graph.nodes, "AllReduce"))
    rounds_after: dict[Node, int] = dict.fromkeys(before, 0)
    for node in reversed(before):
        for earlier in before[node]:
            rounds_after[earlier] = max(rounds_after[earlier], rounds_after[node] + communicates(node))
    groups: dict[tuple[int, str, tf.DType, tf.DType], list[Node]] = {}
    for node in before:
        if node.type == "AllReduce":
            dtype = transfers.wire_type(node.output.dtype)
            sent_as = compression if compression and _is_gradient(node) else dtype
            groups.setdefault((rounds_after[node], node.attr("op"), dtype, sent_as), []).append(node)
    for node in filter(_is_small_gather, before):
        groups.get((rounds_after[node], "sum", tf.float32, tf.float32), []).append(node)
    merged: dict[Node, Node] = {}
    for (round_, op, _, sent_as), nodes in groups.items():
        for bucket in _buckets(nodes, can_overlap):
            overlaps = can_overlap and bucket[-1] is not nodes[-1]
            attrs = {"op": op, "sent_as": sent_as, "round": round_, "members": bucket, "overlaps": overlaps}
            inputs, outputs = [node.inputs[0] for node in bucket], [node.output for node in bucket]
            inputs += [node.inputs[1] for node in bucket if node.type == "AllGather"]
            attrs["gathers"] = [index for index, node in enumerate(bucket) if node.type == "AllGather"]
            merged.update(dict.fromkeys(bucket, Node("AllReduce", inputs, outputs, attrs, bucket[0].origin)))
    graph.nodes = ordering.merged_order(before, merged)


def _is_small_gather(node: Node) -> bool:
    """Inside an all-reduce it sends twice the bytes, but saves a collective. A table's rows and indices do."""
    if node.type != "AllGather" or node.attr("is_of_replicas") or node.output.dtype not in transfers.GATHERED_BY_SUMS:
        return False
    return node.attr("bytes") <= _MOST_BYTES_TO_JOIN_A_SUM and node.inputs[0].shape.rank is not None


def _is_gradient(node: Node) -> bool:
    """Scalars and BatchNorm's sums are small, and are not worth any loss of precision."""
    partial, source = node.inputs[0], node.attr("source") or node
    is_backward = source.origin.is_backward and source.type != "NormalizeGrad"
    return is_backward and partial.dtype == tf.float32 and partial.shape.rank != 0


def _as_soon_as_ready(nodes: list[Node], kind: str) -> list[Node]:
    position: dict[Node | None, int] = {node: index for index, node in enumerate(nodes)}

    def place(node: Node) -> tuple[int, int]:
        if node.type != kind:
            return position[node], 0
        return max(position.get(value.node, -1) for value in node.inputs), 1

    return sorted(nodes, key=place)


def _buckets(nodes: list[Node], can_overlap: bool) -> Iterator[list[Node]]:
    bucket: list[Node] = []
    total = sum(node.attr("bytes") for node in nodes)
    usual = min(max(total // _OVERLAPPING_BUCKETS, _FIRST_BUCKET_BYTES), _BUCKET_BYTES)
    size, limit = 0, _FIRST_BUCKET_BYTES
    for node in nodes:
        bucket.append(node)
        size += node.attr("bytes")
        if size >= (limit if can_overlap else _CACHED_BUCKET_BYTES):
            yield bucket
            bucket, size, limit = [], 0, usual
    if bucket:
        yield bucket
