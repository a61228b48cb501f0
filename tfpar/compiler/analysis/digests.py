"""A digest of what a traced step computes, equal in every process. It is stored, so its value must never change."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from tfpar.compiler.ir import effects, importer, lookup_tables
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value
from tfpar.compiler.passes import dead_code

# TensorFlow makes these up as it traces, from counters and names.
_INCIDENTAL = {"seed", "seed2", "token", "shared_name", "container"}


class StepDigest(NamedTuple):
    text: str
    is_complete: bool  # false if the step also depends on what no graph shows, such as a Python call


def of_step(function: tf.types.experimental.ConcreteFunction, variables: Mapping[int, int]) -> StepDigest:
    """Covers the ops, constants and tables behind the results and the updates. Prints and assertions do not count.

    `variables` gives the id of each variable's handle a number.
    """
    graph = importer.read(function)
    nodes, values = dead_code.needed(graph, graph.results, lambda node: node.effect is Effect.WRITE)
    hashing = _Hashing(nodes, values, variables)
    values.update(graph.params)  # an input keeps its position, whichever others are used
    results = hashing.run(graph, _hash("step"))
    updates = sorted(hashing.hashes[handle] for handle in hashing.changed)
    return StepDigest(_hash(results, updates), hashing.is_complete)


class _Hashing:
    """Hashes each value from its op and inputs, so neither names nor the order of independent ops count.

    A resource's hash stands for its contents, and moves on with each update.
    """

    def __init__(self, nodes: set[Node], values: set[Value], variables: Mapping[int, int]) -> None:
        self._nodes, self._values, self._variables = nodes, values, variables
        self.hashes: dict[Value, str] = {}
        self.is_complete = True
        writes = (node for node in nodes if node.effect is Effect.WRITE)
        self.changed = {value for node in writes for value in node.inputs if value.dtype == tf.resource}
        types = ((node, lookup_tables.types_looked_up(node.type, node.attrs)) for node in nodes)
        self._tables = {node.inputs[0]: each for node, each in types if each}

    def run(self, graph: Graph, place: str) -> list[str]:
        """The hashes of the results. `place` stands for the loops and branches around the graph."""
        self._name(graph.params, place)
        for node in filter(self._nodes.__contains__, graph.nodes):
            self._visit(node, place)
        return [self.hashes[value] for value in graph.results if value in self._values]

    def _name(self, values: list[Value], source: str) -> None:
        used = (value for value in values if value in self._values)
        self.hashes.update({value: _hash(source, index) for index, value in enumerate(used)})

    def _visit(self, node: Node, place: str) -> None:
        inputs = [self.hashes[value] for value in node.inputs if value in self._values]
        own = _hash(node.type, inputs, self._captured(node) if node.type == "Captured" else self._attributes(node))
        for body in node.bodies:
            own = _hash(own, self.run(body, _hash(place, own)))
        self._name(node.outputs, own)
        if node.effect is Effect.WRITE:
            for index, value in enumerate(node.inputs):
                if value.dtype == tf.resource:
                    self.hashes[value] = _hash(place, own, index)

    def _attributes(self, node: Node) -> list[tuple[str, str]]:
        self.is_complete &= not effects.is_python_call(node)
        found = []
        for name, value in sorted(node.attrs.items()) if not node.bodies else ():
            if value.HasField("func"):  # only a name, as of a dataset's function
                self.is_complete = False
            elif name not in _INCIDENTAL:
                found.append((name, _of_bytes(value.SerializeToString(deterministic=True))))
        return found

    def _captured(self, node: Node) -> object:
        tensor, value = node.attrs["tensor"], node.output
        if id(tensor) in self._variables:
            return "variable", self._variables[id(tensor)]
        if value in self._tables and value not in self.changed:
            return "table", lookup_tables.digest(tensor, [self._tables[value]])
        if value.dtype in (tf.resource, tf.variant):
            self.is_complete = False
            return None
        return _of_bytes(tf.make_tensor_proto(tensor.numpy()).SerializeToString(deterministic=True))


def _hash(*items: object) -> str:
    return _of_bytes(repr(items).encode())


def _of_bytes(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()
