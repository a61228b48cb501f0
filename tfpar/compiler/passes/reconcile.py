"""Gives all workers the same graph, although their steps may differ in prints, summaries and assertions."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfpar._digests import repr_digest
from tfpar.compiler.ir import effects, lookup_tables, ops
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value
from tfpar.compiler.passes import dead_code

Exchange = Callable[[str, Any], list[Any]]  # gives every worker's value
LayerName = Callable[[Sequence[str]], str | None]  # of the layer around an op with these tags
_CONSTANTS = ("value", "tensor", "seed", "seed2")


def reconcile(graph: Graph, rank: int, exchange: Exchange, layer_name: LayerName) -> None:
    """Raises ValueError on all workers if their steps compute different things."""
    everything = list(graph.walk())
    digest = repr_digest((_described(everything, graph, True), _tables(everything)))
    if len(set(exchange("the traced step", digest))) == 1:
        return
    main, _ = dead_code.needed(graph, graph.results, lambda node: node.effect is Effect.WRITE)
    nodes = [node for node in graph.walk() if node in main]
    _require_same_ops(nodes, graph, exchange, layer_name)
    _require_same_tables(nodes, exchange, layer_name)
    _adopt_constants(nodes, exchange, rank)
    _share_demands(graph, nodes, rank, exchange)
    graph.cut_control_inputs("only some workers have the assertion")


def structure(graph: Graph) -> list[tuple[object, ...]]:
    """The ops, their connections and their shapes, in a form that is equal in every process."""
    number = _numbered(nodes := list(graph.walk()), graph)
    return [(node.type, [*map(number.get, node.inputs)], [(v.dtype, v.shape) for v in node.outputs]) for node in nodes]


def _attributes(node: Node, with_constants: bool) -> list[object]:
    fixed = (value for name, value in sorted(node.attrs.items()) if name not in (*_CONSTANTS, "token"))
    return [*map(_checksum, fixed), *(map(zlib.crc32, _constants(node).values()) if with_constants else ())]


def _checksum(value: tf.compat.v1.AttrValue) -> object:
    return zlib.crc32(value.SerializeToString(deterministic=True)) if hasattr(value, "ListFields") else value


def _constants(node: Node) -> dict[str, bytes]:
    """The attributes in which the chief's wins."""
    found = {name: node.attrs[name] for name in _CONSTANTS if name in node.attrs}
    if node.type == "Captured":
        is_data = node.output.dtype not in (tf.resource, tf.variant)
        found = {"tensor": ops.attribute(tensor=tf.make_tensor_proto(found["tensor"].numpy()))} if is_data else {}
    return {name: value.SerializeToString(deterministic=True) for name, value in found.items()}


def _numbered(nodes: list[Node], graph: Graph) -> dict[Value, int]:
    values = [*graph.params]
    for node in nodes:
        values += [*node.outputs, *(param for body in node.bodies for param in body.params)]
    return {value: number for number, value in enumerate(values)}


def _described(nodes: list[Node], graph: Graph, with_constants: bool) -> list[str]:
    number = _numbered(nodes, graph)

    def describe(node: Node) -> str:
        used = [number.get(value) for value in (*node.inputs, *(v for body in node.bodies for v in body.results))]
        given = [(value.dtype.as_datatype_enum, value.shape.dims and value.shape.as_list()) for value in node.outputs]
        return repr((node.type, used, given, _attributes(node, with_constants)))

    return [*map(describe, nodes), repr([number[value] for value in graph.results])]


def _require_same_ops(nodes: list[Node], graph: Graph, exchange: Exchange, layer_name: LayerName) -> None:
    everyones = exchange("the step's ops", list(map(repr_digest, _described(nodes, graph, False))))
    other = next((rank for rank, each in enumerate(everyones) if each != everyones[0]), None)
    if other is None:
        return
    pairs = enumerate(zip(everyones[0], everyones[other], strict=False))
    index = next((index for index, (first, second) in pairs if first != second), min(map(len, everyones)) - 1)
    # A difference may first show in a constant or a variable, which is named after the op that uses it.
    node = next((each for each in nodes[index:] if each.origin.op is not None), None)
    own = _place(node, layer_name) if node else "its end"
    places = exchange("where the steps differ", own)
    raise ValueError(
        f"The workers' steps differ, so their collectives would not match: rank 0 has {places[0]} where rank {other} "
        f"has {places[other]}. Build the same model on every worker, and let job.rank decide only prints, summaries "
        "and assertions."
    )


def _place(node: Node, layer_name: LayerName) -> str:
    layer = layer_name(node.origin.tags)
    return f"{node.type} in the layer {layer!r}" if layer else f"{node.type} ({node.origin.name})"


def _tables(nodes: list[Node]) -> list[int | None]:
    """For each node, the entries of the table that it looks up."""
    digests: dict[Value, int | None] = {}
    found: list[int | None] = []
    for node in nodes:
        types = lookup_tables.types_looked_up(node.type, node.attrs)
        if types and effects.is_captured(handle := node.inputs[0]) and handle not in digests:
            digests[handle] = lookup_tables.digest(handle.node.attrs["tensor"], [types])
        found.append(digests.get(node.inputs[0]) if types else None)
    return found


def _require_same_tables(nodes: list[Node], exchange: Exchange, layer_name: LayerName) -> None:
    """The chief's cannot win: the other workers' models would keep their own, with weights that do not fit them."""
    for node, *digests in zip(nodes, *exchange("the step's tables", _tables(nodes)), strict=True):
        if len(set(digests)) > 1:
            other = next(rank for rank, each in enumerate(digests) if each != digests[0])
            raise ValueError(
                f"The table behind {_place(node, layer_name)} has other entries on rank {other} than on rank 0. Give "
                "every worker the same vocabulary, in the same order: sort a set, adapt on the same data, or pass the "
                "chief's through job.broadcast."
            )


def _adopt_constants(nodes: list[Node], exchange: Exchange, rank: int) -> None:
    everyones = exchange("the step's constants", [repr_digest(_attributes(node, True)) for node in nodes])
    differing = [node for node, *digests in zip(nodes, *everyones, strict=True) if len(set(digests)) > 1]
    chiefs = exchange("the chief's constants", list(map(_constants, differing)) if rank == 0 else None)[0]
    for node, attrs in zip(differing, chiefs, strict=True):
        node.attrs = node.attrs | {name: tf.compat.v1.AttrValue.FromString(text) for name, text in attrs.items()}
        if node.type == "Captured":
            node.attrs["tensor"] = tf.constant(tf.make_ndarray(node.attrs["tensor"].tensor), node.output.dtype)


def _share_demands(graph: Graph, nodes: list[Node], rank: int, exchange: Exchange) -> None:
    """Puts a "Demand" on every worker in the place of each op that only serves some worker's side effects.

    It takes the op's inputs replicated, so all workers make the collectives that one of them needs.
    """
    number, main = _numbered(nodes, graph), set(nodes)
    graphs = [graph, *(body for node in nodes for body in node.bodies)]
    _drop_what_the_chief_does(graph, main, number, rank, exchange)
    private: list[tuple[Node, list[Value]]] = []
    places = []
    for index, each in enumerate(graphs):
        position = 0
        for node in each.nodes:
            if node in main:
                position += 1
            else:
                private.append((node, [value for value in node.operands() if value in number]))
                places.append((index, position, [number[value] for value in private[-1][1]]))
        each.nodes = [node for node in each.nodes if node in main]
    values = list(number)
    demands: dict[tuple[int, int], list[Node]] = {}
    for owner, theirs in enumerate(exchange("the step's side effects", places)):
        for ordinal, (index, position, inputs) in enumerate(theirs):
            attrs = dict(zip(("node", "takes"), private[ordinal], strict=True)) if owner == rank else {}
            demand = Node("Demand", [values[each] for each in inputs], [], attrs, effect=Effect.ONCE)
            demands.setdefault((index, position), []).append(demand)
    for (index, position), inserted in sorted(demands.items(), key=lambda item: item[0], reverse=True):
        graphs[index].nodes[position:position] = inserted


def _drop_what_the_chief_does(
    graph: Graph, main: set[Node], number: dict[Value, int], rank: int, exchange: Exchange
) -> None:
    """A print or a summary that the chief's step has too is made once, as if the steps were equal."""
    digests: dict[Value | Node, int] = dict(number.items())
    for node in graph.walk():
        if node not in main:
            inner = [(each.type, _attributes(each, True)) for each in node.walk()]
            digests[node] = repr_digest((inner, [digests.get(value) for value in node.operands()]))
            digests.update({value: repr_digest((digests[node], index)) for index, value in enumerate(node.outputs)})
    once = {node: digests[node] for node in graph.walk() if node not in main and node.effect is Effect.ONCE}
    chiefs = set(exchange("the chief's side effects", list(once.values()))[0])
    for node, digest in once.items():
        if rank and digest in chiefs:
            node.effect = Effect.NONE
    needed, _ = dead_code.needed(graph, graph.results, dead_code.has_effect)
    for each in graph.graphs():
        each.nodes = [node for node in each.nodes if node in needed]
