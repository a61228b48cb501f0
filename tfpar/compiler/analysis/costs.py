"""Estimates for a replica's graph: what it sends, what it computes replicated, its time and its memory."""

import collections
import dataclasses
import math
from collections.abc import Iterator

from tfpar.compiler.ir import effects, tags
from tfpar.compiler.ir.graph import Effect, Graph, Node, Origin, Value, descendants
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.lowering.kernels.transfers import wire_type
from tfpar.compiler.spmd.rules.pointwise import POINTWISE
from tfpar.compiler.spmd.rules.random import RANDOM_OPS

_LEAST_COSTLY_BYTES = 1 << 20
_SECONDS_PER_OP, _SECONDS_PER_BYTE = 1.5e-6, 5e-11
_KINDS = {"AllReduce": "sum", "ReduceScatter": "sum", "AllGather": "gather", "Broadcast": "broadcast"}
_BOOKKEEPING = {"Const", "Dims", "Rearrange", "Collect", "Demand", *COLLECTIVES}  # not ops of the user's step
_VIEWS_OF_VARIABLES = {"ReadVariableOp", "Captured"}
_IN_PLACE = {"Reshape", "ExpandDims", "Squeeze", "BiasAdd", *POINTWISE}  # if nothing else needs their input
_COPIES_IN_A_COLLECTIVE = 2
# These are fitted to what tools/large_models.py measures.
_BYTES_TO_START, _BYTES_PER_OP, _COPIES_IN_THE_NETWORK = 100_000_000, 100_000, 2


@dataclasses.dataclass(frozen=True)
class Cost:
    """One tensor in a collective, or one op that every replica computes for the global batch.

    `op`, `name` and `tags` describe the op that gives a partial sum, that needs a gather, or that runs replicated.
    """

    kind: str  # "sum", "gather", "broadcast", or "whole" for a replicated op. `explain` reports these words.
    bytes: int  # of the global tensor as it is sent, or of the op's outputs, for the example batch
    op: str | None  # None for the step's result
    name: str
    tags: tuple[str, ...]
    phase: str  # "forward", "backward" or "optimizer"
    inside: str | None  # "loop" or "branch"
    message: int | None  # the number of the collective in which it travels
    is_weight: bool = False  # one that FSDP gathers


def list_costs(graph: Graph) -> list[Cost]:
    """In the order of the step."""
    found, replicated, messages = [], _replicated_nodes(graph), 0
    for node, inside in _with_places(graph, None):
        if node.type in COLLECTIVES:
            found += [_transfer(node, member, inside, messages) for member in _members(node)]
            messages += 1
        elif node in replicated:
            size = sum(value.bytes for value in node.outputs)
            found.append(_cost("whole", size, node.origin, inside, None))
    return found


def sent_bytes(graph: Graph, replicas: int) -> int:
    """What each replica sends in a step, around a ring. An all-reduce goes round twice."""
    members = ((node, member) for node in graph.walk() if node.type in COLLECTIVES for member in _members(node))
    total = sum(_transfer(node, member, None, 0).bytes * (1 + (node.type == "AllReduce")) for node, member in members)
    return total * (replicas - 1) // replicas


def costly_gather(graph: Graph) -> Cost | None:
    """The largest gather for an op that runs replicated, if such gathers outweigh what a step must send anyway."""
    everything = list_costs(graph)
    replicated = {each.name for each in everything if each.kind == "whole"}
    gathers = [each for each in everything if each.kind == "gather" and each.name in replicated and not each.is_weight]
    reduced = sum(each.bytes for each in everything if each.kind == "sum")
    if sum(each.bytes for each in gathers) <= max(_LEAST_COSTLY_BYTES, reduced):
        return None
    return max(gathers, key=lambda each: each.bytes)


def avoidable_seconds(graph: Graph) -> float:
    """A guess at what compiling could save: the executor's work for each op, and element-wise ops' passes over memory.

    It is infinite with a loop, which runs its small ops an unknown number of times.
    """
    nodes = list(graph.walk())
    if any(node.type == "While" for node in nodes):
        return math.inf
    written = sum(node.output.bytes for node in nodes if node.type in POINTWISE)
    return len(nodes) * _SECONDS_PER_OP + written * _SECONDS_PER_BYTE


def computing_ops(graph: Graph) -> int:
    """How many of TensorFlow's ops do work of their own."""
    idle = {"Captured", "Const", "ReadVariableOp", "Reshape", "Kernels", *COLLECTIVES}
    return sum(node.type not in idle for node in graph.walk())


def has_lasting_effects(graph: Graph) -> bool:
    """Whether running it changes anything but variables."""
    effective = (node for node in graph.walk() if node.effect in (Effect.WRITE, Effect.ONCE))
    return any(node.effect is Effect.ONCE or not effects.is_variable_op(node) for node in effective)


def peak_bytes(graph: Graph, replicas: int) -> int:
    """The most memory in use if the nodes run one by one, and each tensor is freed after its last use."""

    def size(value: Value) -> int:
        if value.node is not None and value.node.type in _VIEWS_OF_VARIABLES:
            return 0
        return math.ceil(value.bytes / (replicas if value.is_sharded else 1))

    def scratch(node: Node) -> int:
        if node.type in COLLECTIVES:
            sent, received = sum(map(size, node.inputs[: len(node.outputs)])), sum(map(size, node.outputs))
            return _COPIES_IN_A_COLLECTIVE * max(sent, received)
        return max((peak_bytes(body, replicas) for body in node.bodies), default=0)  # a loop counts as one iteration

    last_user: dict[Value, Node | None] = {value: node for node in graph.nodes for value in node.operands()}
    last_user |= dict.fromkeys([*graph.results, *graph.captures()])
    live = peak = sum(map(size, graph.params))
    for node in graph.nodes:
        made = sum(map(size, node.outputs))
        freed = sum(size(value) for value in set(node.operands()) if last_user[value] is node)
        peak = max(peak, live + scratch(node) + (max(0, made - freed) if node.type in _IN_PLACE else made))
        live += sum(size(value) for value in node.outputs if value in last_user) - freed
    return peak


def host_bytes(graph: Graph) -> int:
    """What a worker holds beside its tensors: TensorFlow's copies of the graph, and the network's buffers."""
    nodes = list(graph.walk())
    messages = (sum(each.attr("bytes") for each in _members(node)) for node in nodes if node.type in COLLECTIVES)
    return _BYTES_TO_START + _BYTES_PER_OP * len(nodes) + _COPIES_IN_THE_NETWORK * max(messages, default=0)


def _members(node: Node) -> list[Node]:
    """The collectives that were joined in a bucket, or else the node itself."""
    return node.attr("members") or [node]


def _with_places(graph: Graph, inside: str | None) -> Iterator[tuple[Node, str | None]]:
    for node in graph.nodes:
        yield node, inside
        for body in node.bodies:
            yield from _with_places(body, "loop" if node.type == "While" else inside or "branch")


def _replicated_nodes(graph: Graph) -> set[Node]:
    """The ops on gathered rows or on an unsharded random tensor. Every replica runs the optimizer in any case."""

    def is_replicated(node: Node) -> bool:
        is_same = all(value.is_uniform for value in node.outputs)
        return is_same and node.type != "Dims" and tags.OPTIMIZER not in node.origin.tags

    def is_source(node: Node) -> bool:
        return node.type in RANDOM_OPS or (node.type in ("AllGather", "Broadcast") and not node.attr("is_of_replicas"))

    members = (member for node in graph.walk() for member in _members(node))
    sources = [value for node in members if is_source(node) and is_replicated(node) for value in node.outputs]
    values = descendants(graph, sources, is_replicated)
    traced = (node for node in graph.walk() if node.type not in _BOOKKEEPING and not node.bodies and node.origin.op)
    return {node for node in traced if is_replicated(node) and not values.isdisjoint([*node.inputs, *node.outputs])}


def _transfer(node: Node, member: Node, inside: str | None, message: int) -> Cost:
    origin, dtype, size = (member.attr("source") or member).origin, member.inputs[0].dtype, member.attr("bytes")
    if dtype.is_floating or dtype.is_integer or dtype.is_bool:
        sent_as = node.attr("sent_as") if member.type == "AllReduce" else wire_type(dtype)
        size = size // dtype.size * sent_as.size
    cost = _cost(_KINDS[member.type], size, origin, inside, message)
    cost = dataclasses.replace(cost, is_weight=bool(member.attr("is_weight")))
    is_gradient = cost.phase == "optimizer" or (cost.phase == "backward" and cost.kind == "sum")
    is_unowned = is_gradient and not _marks_layer(origin)
    return dataclasses.replace(cost, tags=_nearest_tags(member.inputs[0])) if is_unowned else cost


def _cost(kind: str, size: int, origin: Origin, inside: str | None, message: int | None) -> Cost:
    op = origin.op.type if origin.op is not None else None
    return Cost(kind, size, op, origin.name, origin.tags, _phase(origin), inside, message)


def _phase(origin: Origin) -> str:
    return "optimizer" if tags.OPTIMIZER in origin.tags else "backward" if origin.is_backward else "forward"


def _marks_layer(origin: Origin) -> bool:
    return not {tags.OPTIMIZER, tags.UPDATE, tags.LOCAL_STATISTICS, tags.COMPILED}.issuperset(origin.tags)


def _nearest_tags(gradient: Value) -> tuple[str, ...]:
    """Ops that add up or rearrange a gradient belong to no layer, but the ops that gave it do."""
    pending, seen = collections.deque([gradient]), set()
    while pending:
        node = pending.popleft().node
        if node is None or node in seen or (_phase(node.origin) == "forward" and node.type != "Collect"):
            continue
        if _marks_layer(node.origin):
            return node.origin.tags
        seen.add(node)
        pending.extend(value for value in node.operands() if value.dtype.is_floating)
    return ()
