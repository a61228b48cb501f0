"""Groups the stretches of a graph that XLA may compile. Collectives, draws and side effects stay outside."""

import re
from collections.abc import Callable

import tensorflow as tf

from tfpar.graph import loops, ordering, tags
from tfpar.graph.ir import COLLECTIVES, Effect, Graph, Node, Origin, Value, descendants

_FEWEST_NODES = 8  # that repay the call
# XLA would draw other numbers, lacks the op, or would have to guess the size of its output.
_LEFT_OUT = re.compile(
    r".*(Random|TruncatedNormal|Multinomial|Sample|Ragged|Optional|CTC|Cudnn|LookupTable|NonMaxSuppression|ImageProjective)"
    r"|Sparse(?!SoftmaxCross)|Where|Unique|Dynamic(Partition|Stitch)|ListDiff|(Dense)?Bincount|Segment|Crop|Dilation"
    r"|Resize(Area|Bicubic)|ScaleAndTranslate|Rng|Stateful|Advance|Pieces|Collect$"
)
_NEVER_INSIDE = {"Captured", "Const", "Replica", "Dims"}  # a length must be known when XLA compiles


def compile_stretches(graph: Graph, mode: str) -> None:
    """`mode` is "model", "optimizer" or "off". What the user has asked XLA for is compiled in any."""

    def is_wanted(node: Node) -> bool:
        if mode == "optimizer" and tags.OPTIMIZER in node.origin.tags:
            return all(value.shape.is_fully_defined() for value in (*node.inputs, *node.outputs))
        return mode == "model"

    def is_compiled(node: Node) -> bool:
        if tags.COMPILED in node.origin.tags:
            return node.type not in _NEVER_INSIDE and all(map(_may_be_compiled, node.walk()))
        inner = (each for each in node.walk() if each is node or each.type not in _NEVER_INSIDE)
        return all(each.type not in _NEVER_INSIDE and is_wanted(each) and _compiles_alike(each) for each in inner)

    if mode != "off" or _is_asked_for(graph):
        _compile(graph, is_compiled)


def _is_asked_for(graph: Graph) -> bool:
    return any(tags.COMPILED in node.origin.tags for node in graph.walk())


def _may_be_compiled(node: Node) -> bool:
    has_text = any(value.dtype == tf.string for value in (*node.inputs, *node.outputs))
    return node.effect <= Effect.WRITE and node.type not in COLLECTIVES and not has_text


def _compiles_alike(node: Node) -> bool:
    return _may_be_compiled(node) and not _LEFT_OUT.match(node.type) and not _is_open_list(node)


def _is_open_list(node: Node) -> bool:
    """A loop that was not traced for XLA may keep a list without a limit for its gradient, or one of shapes."""
    if node.type == "EmptyTensorList":
        limit = node.inputs[1].node
        return limit is not None and limit.type == "Const" and tf.make_ndarray(limit.attrs["value"].tensor) < 0
    return loops.keeps_measure(node)


def _compile(graph: Graph, is_compiled: Callable[[Node], bool]) -> None:
    before = ordering.predecessors(graph.nodes)
    of_batch = _of_batch(graph)
    inside = set(filter(is_compiled, graph.nodes))
    # The few ops that prepare a draw's seed would cut the step in two.
    for node in reversed(graph.nodes):
        if node not in inside and node.type not in COLLECTIVES and not node.bodies and node not in of_batch:
            inside.difference_update(each for each in before[node] if tags.COMPILED not in each.origin.tags)
    level = _levels(before, inside, of_batch)
    with_lists = {node for node in graph.nodes if any(v.dtype == tf.variant for v in (*node.operands(), *node.outputs))}
    shares_lists = any(value.dtype == tf.variant for value in (*graph.params, *graph.captures(), *graph.results))
    if shares_lists or len({level[node] for node in with_lists}) > 1:  # a list cannot pass into or out of XLA
        inside -= with_lists
        level = _levels(before, inside, of_batch)
    stretches: dict[int, list[Node]] = {}
    for node in graph.nodes:
        if node in inside:
            stretches.setdefault(level[node], []).append(node)
    worthwhile = [nodes for nodes in stretches.values() if _is_worthwhile(nodes)]
    stretch_of = {node: index for index, nodes in enumerate(worthwhile) for node in nodes}
    leaving = {v for node in graph.nodes for v in node.operands() if stretch_of.get(v.node) != stretch_of.get(node)}
    leaving.update(graph.results)
    merged: dict[Node, Node] = {}
    for nodes in worthwhile:
        results = [value for node in nodes for value in node.outputs if value in leaving]
        call = Node("Compiled", [], [], origin=Origin("xla"), bodies=[Graph([], nodes, results)])
        merged.update(dict.fromkeys(nodes, call))
    for node in graph.nodes:
        for body in node.bodies if node not in merged else ():
            _compile(body, is_compiled)
    graph.nodes = ordering.merged_order(before, merged)


def _of_batch(graph: Graph) -> set[Node]:
    sources: list[Value] = [value for value in (*graph.params, *graph.captures()) if value.dtype != tf.resource]
    values = descendants(
        graph, (v for v in sources if not v.node or v.node.type not in _NEVER_INSIDE), lambda node: node.type != "Dims"
    )
    return {node for node in graph.nodes if node.type != "Dims" and not values.isdisjoint(node.operands())}


def _levels(before: ordering.Predecessors, inside: set[Node], of_batch: set[Node]) -> dict[Node, int]:
    """Odd for the nodes `inside`, and never lower than a predecessor's. So those of one level can be merged."""
    level: dict[Node, int] = {}
    for node, earlier in before.items():
        least = max((level[each] for each in earlier), default=0)
        level[node] = least + (least % 2 != (node in inside))
    latest: dict[Node, int] = {}
    for node in reversed(before):
        if node in inside and node not in of_batch and node in latest:  # such as a moment's decay, before the gradient
            level[node] = latest[node] - (latest[node] % 2 == 0)
        for each in before[node]:
            latest[each] = min(latest.get(each, level[node]), level[node])
    return level


def _is_worthwhile(nodes: list[Node]) -> bool:
    return sum(1 for node in nodes for _ in node.walk()) >= _FEWEST_NODES or any(
        tags.COMPILED in node.origin.tags for node in nodes
    )
