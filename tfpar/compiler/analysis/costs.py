"""What a replica's graph sends, what it computes replicated, and its time and memory."""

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
_SHARE_MEMORY = {"ReadVariableOp", "Captured"}  # with a variable
_IN_PLACE = {"Reshape", "ExpandDims", "Squeeze", "BiasAdd", *POINTWISE}  # if nothing else needs their input
_COPIES_IN_A_COLLECTIVE = 2


@dataclasses.dataclass(frozen=True)
class Cost:
    """One tensor in a collective, or one op that every replica computes for the whole batch.

    `op`, `name` and `tags` describe the op that gives a sum, that needs a gather, or that runs whole.
    """

    kind: str  # "sum", "gather", "broadcast" or "whole"
    bytes: int  # of the whole tensor as it is sent, or of the op's outputs, for the example batch
    op: str | None  # None for the step's result
    name: str
    tags: tuple[str, ...]
    phase: str  # "forward", "backward" or "optimizer"
    inside: str | None  # "loop" or "branch"
    message: int | None  # the number of the collective in which it travels


def list_costs(graph: Graph) -> list[Cost]:
    """In the order of the step."""
    found, whole, messages = [], _whole_nodes(graph), 0
    for node, inside in _with_places(graph, None):
        if node.type in COLLECTIVES:
            found += [_transfer(node, member, inside, messages) for member in node.attr("members") or [node]]
            messages += 1
        elif node in whole:
            size = sum(value.bytes for value in node.outputs)
            found.append(_cost("whole", size, node.origin, node.origin.tags, inside, None))
    return found


def sent_bytes(graph: Graph, replicas: int) -> int:
    """What each replica sends in a step, around a ring. An all-reduce goes round twice."""
    collectives = (node for node in graph.walk() if node.type in COLLECTIVES)
    members = ((node, member) for node in collectives for member in node.attr("members") or [node])
    total = sum(_transfer(node, member, None, 0).bytes * (1 + (node.type == "AllReduce")) for node, member in members)
    return total * (replicas - 1) // replicas


def costly_gather(graph: Graph) -> Cost | None:
    """The largest gather for an op that runs whole, if such gathers outweigh what a step must send anyway."""
    everything = list_costs(graph)
    whole = {each.name for each in everything if each.kind == "whole"}
    gathers = [each for each in everything if each.kind == "gather" and each.name in whole]
    summed = sum(each.bytes for each in everything if each.kind == "sum")
    if sum(each.bytes for each in gathers) <= max(_LEAST_COSTLY_BYTES, summed):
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


def has_lasting_effects(graph: Graph) -> bool:
    """Whether running it changes anything but variables."""
    return any(
        node.effect is Effect.ONCE or (node.effect is Effect.WRITE and not effects.is_variable_op(node))
        for node in graph.walk()
    )


def _with_places(graph: Graph, inside: str | None) -> Iterator[tuple[Node, str | None]]:
    for node in graph.nodes:
        yield node, inside
        for body in node.bodies:
            yield from _with_places(body, "loop" if node.type == "While" else inside or "branch")


def _whole_nodes(graph: Graph) -> set[Node]:
    """The ops that work on gathered rows or on an undivided draw. Every replica runs the optimizer in any case."""

    def is_whole(node: Node) -> bool:
        is_same = all(value.is_uniform for value in node.outputs)
        return is_same and node.type != "Dims" and tags.OPTIMIZER not in node.origin.tags

    def is_source(node: Node) -> bool:
        return node.type in RANDOM_OPS or (node.type in ("AllGather", "Broadcast") and not node.attr("is_of_replicas"))

    members = (member for node in graph.walk() for member in node.attr("members") or [node])
    sources = [value for node in members if is_source(node) and is_whole(node) for value in node.outputs]
    values = descendants(graph, sources, is_whole)
    return {
        node
        for node in graph.walk()
        if node.type not in _BOOKKEEPING and not node.bodies and node.origin.op is not None and is_whole(node)
        if not values.isdisjoint([*node.inputs, *node.outputs])
    }


def _transfer(node: Node, member: Node, inside: str | None, message: int) -> Cost:
    origin, dtype, size = (member.attr("source") or member).origin, member.inputs[0].dtype, member.attr("bytes")
    if dtype.is_floating or dtype.is_integer or dtype.is_bool:
        sent_as = node.attr("sent_as") if member.type == "AllReduce" else wire_type(dtype)
        size = size // dtype.size * sent_as.size
    is_gradient = _phase(origin) == "optimizer" or (_phase(origin) == "backward" and _KINDS[member.type] == "sum")
    marks = _nearest_tags(member.inputs[0]) if is_gradient and not _marks_layer(origin) else origin.tags
    return _cost(_KINDS[member.type], size, origin, marks, inside, message)


def _cost(
    kind: str, size: int, origin: Origin, marks: tuple[str, ...], inside: str | None, message: int | None
) -> Cost:
    op = origin.op.type if origin.op is not None else None
    return Cost(kind, size, op, origin.name, marks, _phase(origin), inside, message)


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


def peak_bytes(graph: Graph, replicas: int) -> int:
    """With the nodes run one by one, and each tensor freed after its last use. A loop counts as one pass."""

    def size(value: Value) -> int:
        if value.node is not None and value.node.type in _SHARE_MEMORY:
            return 0
        return math.ceil(value.bytes / (replicas if value.is_sharded else 1))

    def scratch(node: Node) -> int:
        if node.type in COLLECTIVES:
            return _COPIES_IN_A_COLLECTIVE * max(
                sum(map(size, each)) for each in (node.inputs[: len(node.outputs)], node.outputs)
            )
        return max((peak_bytes(body, replicas) for body in node.bodies), default=0)

    last_user: dict[Value, Node | None] = {value: node for node in graph.nodes for value in node.operands()}
    last_user |= dict.fromkeys([*graph.results, *graph.captures()])
    held = peak = sum(map(size, graph.params))
    for node in graph.nodes:
        made = sum(map(size, node.outputs))
        freed = sum(size(value) for value in set(node.operands()) if last_user[value] is node)
        peak = max(peak, held + scratch(node) + (max(0, made - freed) if node.type in _IN_PLACE else made))
        held += sum(size(value) for value in node.outputs if value in last_user) - freed
    return peak
