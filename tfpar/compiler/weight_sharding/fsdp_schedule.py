"""Orders the all-gathers of sharded weights and the reduce-scatters of their gradients, and joins them in buckets."""

import bisect
from collections.abc import Iterator

from tfpar.compiler.ir import ordering
from tfpar.compiler.ir.graph import Graph, Node, Value, copy_node
from tfpar.compiler.lowering.kernels import transfers

_BUCKET_BYTES = 4 << 20  # its buffers are held a few times over while it travels
_LARGER = 4  # times, on GPUs and across hosts, where each message costs more


def arrange(graph: Graph, regathers: bool, can_overlap: bool) -> None:
    """With `regathers`, a replica holds only a few buckets of gathered weights and gradients at any time."""
    if regathers:
        _gather_again_for_the_backward_pass(graph)
    for kind in "AllGather", "ReduceScatter":
        _merge(graph, kind, _BUCKET_BYTES * (_LARGER if can_overlap else 1))
    if regathers:
        _sink_gathers(graph)
        _gather_just_in_time(graph, ahead=int(can_overlap))


def _start_of_backward_pass(graph: Graph) -> int:
    return next((index for index, node in enumerate(graph.nodes) if node.origin.is_backward), len(graph.nodes))


def _gather_again_for_the_backward_pass(graph: Graph) -> None:
    """Unless all weights fit in one large bucket, which would be dropped only to be gathered at once."""
    turn = _start_of_backward_pass(graph)
    gathers = {node.output: node for node in graph.nodes[:turn] if node.attr("is_weight")}
    if sum(node.attr("bytes") for node in gathers.values()) <= _LARGER * _BUCKET_BYTES:
        return
    copies: dict[Value, Value] = {}
    later, graph.nodes = graph.nodes[turn:], graph.nodes[:turn]
    for node in later:
        for value in filter(gathers.__contains__, list(node.operands())):
            if value not in copies:
                graph.nodes.append(again := copy_node(gathers[value], {}))
                again.origin, copies[value] = node.origin, again.output
            Graph(nodes=[node]).substitute({value: copies[value]})
        graph.nodes.append(node)


def _merge(graph: Graph, kind: str, limit: int) -> None:
    before = ordering.predecessors(graph.nodes)
    nodes = [node for node in graph.nodes if node.type == kind and node.attr("cuts")]
    heights = ordering.heights(before, set(nodes))
    # A bucket stands where its last member stood. One that spanned both passes would hold back the forward pass.
    forward = set(graph.nodes[: _start_of_backward_pass(graph)])
    groups: dict[object, list[Node]] = {}
    for node in nodes:
        key = heights[node], transfers.wire_type(node.output.dtype), node.attr("is_weight"), node in forward
        groups.setdefault(key, []).append(node)
    merged: dict[Node, Node] = {}
    for bucket in (bucket for group in groups.values() for bucket in _buckets(group, limit)):
        attrs = bucket[0].attrs | {"members": bucket, "cuts": [node.attr("cuts")[0] for node in bucket]}
        inputs, outputs = [node.inputs[0] for node in bucket], [node.output for node in bucket]
        merged.update(dict.fromkeys(bucket, Node(kind, inputs, outputs, attrs, bucket[0].origin)))
    graph.nodes = ordering.merged_order(before, merged)


def _buckets(nodes: list[Node], limit: int) -> Iterator[list[Node]]:
    bucket: list[Node] = []
    for node in nodes:
        if bucket and sum(each.attr("bytes") for each in (*bucket, node)) > limit:
            yield bucket
            bucket = []
        bucket.append(node)
    yield bucket


def _sink_gathers(graph: Graph) -> None:
    """To just before their first use. While the step waits for one bucket, the gathers of others have moved ahead."""
    nodes, graph.nodes = graph.nodes, []
    waiting: dict[Node, None] = {}

    def add(node: Node) -> None:
        for value in node.operands():
            if value.node in waiting:
                del waiting[value.node]
                add(value.node)
        graph.nodes.append(node)

    used = {value.node for node in nodes for value in node.operands()}
    for node in nodes:
        if node.attr("is_weight") and node in used:
            waiting[node] = None
        else:
            add(node)


def _gather_just_in_time(graph: Graph, ahead: int) -> None:
    """A weight shard is ready when the step begins, so TensorFlow would gather all weights then.

    A gather gets more inputs, which it only waits for: a result of the bucket before it, or of the one before that if
    it may run `ahead`, and the reduce-scatter that frees the gradients up to there.
    """
    gathers = [index for index, node in enumerate(graph.nodes) if node.attr("is_weight")]
    signs: list[dict[str, Value]] = [{} for _ in range(len(gathers) + 1)]  # what happens just before each gather
    for index, node in enumerate(graph.nodes):
        if node.type == "ReduceScatter" and node.attr("cuts"):
            signs[bisect.bisect(gathers, index)]["scattered"] = node.output
        elif any(value.node and value.node.attr("is_weight") for value in node.operands()):
            for value in (value for value in node.outputs[:1] if value.dtype.is_floating):
                signs[bisect.bisect(gathers, index)]["used"] = value
    for index, earlier in zip(gathers[ahead:], signs, strict=False):
        graph.nodes[index].inputs += earlier.values()
