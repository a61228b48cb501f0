"""Groups the stretches of a graph that XLA may compile. Collectives and side effects stay outside."""

from collections.abc import Callable

import tensorflow as tf

from tfpar.compiler.ir import effects, ordering, tags
from tfpar.compiler.ir.graph import Graph, Node, Origin, compiled_nodes, descendants
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.lowering import reserves, xla_selection
from tfpar.compiler.lowering.kernels import xla_spellings
from tfpar.options import Xla

_FEWEST_NODES = 8  # that repay the call


def cluster(graph: Graph, mode: Xla, is_on_cpu: bool) -> None:
    """`mode` is "model", "elementwise", "optimizer" or "off". What the user has asked XLA for is compiled in any."""
    if mode == "off" and not any(tags.COMPILED in node.origin.tags for node in graph.walk()):
        return
    is_chosen, kept_out = xla_selection.choose(graph, mode, is_on_cpu), set[Node]()

    def is_compiled(node: Node) -> bool:
        return kept_out.isdisjoint(node.walk()) and is_chosen(node)

    uncompiled = {each: each.nodes for each in graph.graphs()}
    while True:
        _compile(graph, is_compiled, is_greedy=mode == "model" and not is_on_cpu)
        split = {node for pair in reserves.split_pairs(graph) for node in pair}
        if split <= kept_out:  # if any is left, `emit` refuses the graph
            break
        kept_out |= split
        for each, nodes in uncompiled.items():
            each.nodes = nodes
    graph.cut_control_inputs("a cluster is a graph of its own")
    for node in compiled_nodes(graph):
        if tags.COMPILED not in node.origin.tags:
            xla_spellings.keep_meaning(node)


def _compile(graph: Graph, is_compiled: Callable[[Node], bool], is_greedy: bool = False) -> None:
    """With `is_greedy`, no stretch is too short, and an assertion runs after a stretch instead of cutting it."""
    before = ordering.predecessors(graph.nodes)
    inside = set(filter(is_compiled, graph.nodes))
    for node in graph.nodes:
        if _measures_inside(node, inside):
            inside.add(node)
    of_batch = _of_batch(graph, inside)
    # The few ops that prepare an input of one outside, such as a seed, would cut the step in two.
    for node in reversed(graph.nodes):
        if node not in inside and node.type not in COLLECTIVES and not node.bodies and node not in of_batch:
            inside.difference_update(each for each in before[node] if tags.COMPILED not in each.origin.tags)
    for node in inside if is_greedy else ():
        givers = {value.node for value in node.operands()}
        before[node] = [each for each in before[node] if each in givers or not effects.only_checks(each)]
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
    worthwhile = [nodes for nodes in stretches.values() if is_greedy or _is_worthwhile(nodes)]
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


def _measures_inside(node: Node, inside: set[Node]) -> bool:
    """XLA knows the shapes of what it computes. A length that is read from a tensor's values must be passed to it."""
    sources = [value.node for value in node.inputs if value.node in inside] if node.type == "Dims" else []
    return bool(sources) and (node.attr("measures_shape") or all(each.type == "Dims" for each in sources))


def _of_batch(graph: Graph, inside: set[Node]) -> set[Node]:
    def follows(node: Node) -> bool:
        return node.type != "Dims" or node in inside

    sources = [value for value in (*graph.params, *graph.captures()) if value.dtype != tf.resource]
    sources = [value for value in sources if not value.node or value.node.type not in xla_selection.NEVER_INSIDE]
    values = descendants(graph, sources, follows)
    return {node for node in graph.nodes if follows(node) and not values.isdisjoint(node.operands())}


def _levels(before: ordering.Predecessors, inside: set[Node], of_batch: set[Node]) -> dict[Node, int]:
    """Never lower than a predecessor's, so those of one level can be merged. Outside they are even, and inside odd."""
    turn = {node: int(node in inside) for node in before}
    level: dict[Node, int] = {}
    floor = 0
    for node, earlier in before.items():
        least = max((level[each] for each in earlier), default=0)
        least = max(least, floor) if node in inside else least
        level[node] = least + (turn[node] - least) % 2
        if node.type == "AllReduce" and node.attr("overlaps"):  # the rest of the backward pass runs while it travels
            floor = max(floor, level[node])
    latest: dict[Node, int] = {}
    for node in reversed(before):
        if node in inside and node not in of_batch and node in latest:  # such as a moment's decay, before the gradient
            level[node] = latest[node] - (latest[node] - turn[node]) % 2
        for each in before[node]:
            latest[each] = min(latest.get(each, level[node]), level[node])
    return level


def _is_worthwhile(nodes: list[Node]) -> bool:
    is_asked_for = any(tags.COMPILED in node.origin.tags for node in nodes)
    return is_asked_for or sum(1 for node in nodes for _ in node.walk()) >= _FEWEST_NODES
