"""Turns TensorFlow's functions into StableHLO, and tfpar's graphs into instructions that call it."""

import hashlib
import itertools
import re
import types
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from replay.archive import Instruction
from tfpar.compiler.ir.graph import Graph, Node, Value
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.lowering import emit

_TYPES = {"i1": "bool", "bf16": "bfloat16"} | {
    f"{short}{bits}": f"{kind}{bits}"
    for short, kind in {"f": "float", "i": "int", "ui": "uint"}.items()
    for bits in (8, 16, 32, 64)
}
_READS_SHAPES = {"Dims", "Shape", "ShapeN", "Size", "Rank"}
_HEADER = re.compile(r"^module .*", re.MULTILINE)
_MAIN = re.compile(r"func\.func @main\((.*)\) -> (.*) \{")
_ALIAS = re.compile(r"parameter_number = (\d+) : i64\}, output_index = array<i64(?:: (\d+))?>")
_LOCATION = re.compile(r' loc\(("[^"]*"|[^()]*)\)|^#loc.*\n', re.MULTILINE)
_NOT_PORTABLE = re.compile(r'(?<== )"?(mhlo\.\w+|stablehlo\.custom_call @\w+)')


class ExportError(Exception):
    pass


class Modules:
    """Collects StableHLO. `slots` names the variables, by the id of their handle."""

    def __init__(self, slots: Mapping[int, str]) -> None:
        self.texts: dict[str, str] = {}
        self._slots = slots

    def add(
        self, function: Callable[..., Sequence[tf.Tensor]], inputs: Mapping[str, tf.TensorSpec], outputs: Sequence[str]
    ) -> tuple[Instruction, list[tf.TensorSpec]]:
        """The call of the function as one cluster, and the types of its results."""
        compiled = tf.function(function, jit_compile=True, autograph=False)
        captured = [self._slots[id(each)] for each in compiled.get_concrete_function(*inputs.values()).captured_inputs]
        # Without a GPU, TensorFlow lowers for one only what has no variables.
        platform = None if captured else "GPU"
        text = compiled.experimental_get_compiler_ir(*inputs.values())(stage="stablehlo", platform_name=platform)
        aliases = {int(argument): int(result or 0) for argument, result in _ALIAS.findall(text)}
        text = _portable(text, aliases)
        arguments, results = map(_specs, _MAIN.search(text).groups())
        slots = [*inputs, *captured]
        written = [slots[argument] for argument in sorted(aliases, key=aliases.get)]
        if (len(arguments), len(results)) != (len(slots), len(outputs) + len(written)):
            raise ExportError("XLA gave a cluster other arguments or results than its function has.")
        name = f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.mlir"
        self.texts[name] = text
        return Instruction(slots, [*outputs, *written], [name]), results[: len(outputs)]


def _portable(text: str, aliases: Mapping[int, int]) -> str:
    """Says as JAX does which variables are updated in place. Without names, equal clusters are compiled once."""

    def donating(argument: re.Match[str]) -> str:
        result = aliases.get(int(argument[1]))
        return argument[0] if result is None else f"{argument[0]} {{tf.aliasing_output = {result} : i32}}"

    text = _HEADER.sub("module {", _LOCATION.sub("", text))
    # JAX sends its GPU plugin pure StableHLO. XLA drops both of these ops.
    text = text.replace("= mhlo.copy ", "= stablehlo.convert ")
    if found := _NOT_PORTABLE.search(text):
        raise ExportError(f"A cluster has {found[1]}, which JAX may lack on a GPU.")
    return _MAIN.sub(lambda main: re.sub(r"%arg(\d+): tensor<\w+>", donating, main[0]), text)


def _specs(types_: str) -> list[tf.TensorSpec]:
    found = re.findall(r"tensor<((?:\d+x)*)(\w+)>", types_)
    return [tf.TensorSpec(list(map(int, dims.split("x")[:-1])), _TYPES[dtype]) for dims, dtype in found]


class Lowering:
    """Follows the graphs of all replicas. A value is either in a slot, or known from shapes and row counts."""

    def __init__(self, modules: Modules, replicas: int) -> None:
        self._modules, self._ranks = modules, range(replicas)
        self.slots: dict[Value, str] = {}
        self._specs: dict[Value, tf.TensorSpec] = {}  # the replicas have equally many rows
        self._known: dict[Value, list[np.ndarray]] = {}  # by rank

    def instructions(self, graph: Graph, batch: Mapping[str, tf.TensorSpec], counts: np.ndarray) -> list[Instruction]:
        """The graph takes a replica's `batch`, and then the `counts` of rows."""
        *shards, rows = graph.params
        self.slots.update(zip(shards, batch, strict=True))
        self._specs.update(zip(shards, batch.values(), strict=True))
        self._known[rows] = [counts for _ in self._ranks]
        found = []
        for node in graph.nodes:
            if node.type == "Compiled":
                found.append(self._cluster(node))
            elif node.type in COLLECTIVES:
                found.append(self._collective(node))
            elif node.type not in ("Const", "Captured"):
                self._fold(node)
        return found

    def _cluster(self, node: Node) -> Instruction:
        taken = [value for value in node.operands() if value in self.slots]
        results, inputs = node.bodies[0].results, {self.slots[value]: self._specs[value] for value in taken}
        outputs, calls = self._name(results), []
        for rank in self._ranks:
            if not rank or self._differs(node):
                call, specs = self._modules.add(self._function(node, taken, results, rank), inputs, outputs)
            calls.append(call)
        self._specs.update(zip(results, specs, strict=True))
        return Instruction(call.inputs, call.outputs, [each.modules[0] for each in calls])

    def _collective(self, node: Node) -> Instruction:
        if node.type not in ("AllReduce", "AllGather") or node.attr("cuts"):
            raise ExportError(f"The replay has no {node.type} of sharded weights, and no broadcast.")
        sent, gathers = node.inputs[: len(node.outputs)], [0] if node.type == "AllGather" else node.attr("gathers", ())
        combines = ["gather" if index in gathers else node.attr("op") for index in range(len(sent))]
        for value, output, combine in zip(sent, node.outputs, combines, strict=True):
            shape = self._specs[value].shape
            shape = [shape[0] * len(self._ranks), *shape[1:]] if combine == "gather" else shape
            self._specs[output] = tf.TensorSpec(shape, output.dtype)
        return Instruction([self.slots[each] for each in sent], self._name(node.outputs), combines=combines)

    def _fold(self, node: Node) -> None:
        taken = [value for value in node.operands() if value in self.slots]
        if (taken and node.type not in _READS_SHAPES) or any(each.dtype == tf.resource for each in node.operands()):
            raise ExportError(f"The op {node.type} ({node.origin.name}) would run on the GPU outside every cluster.")

        def evaluate(rank: int) -> list[np.ndarray]:
            function = self._function(node, taken, node.outputs, rank)
            specs = [self._specs[value] for value in taken]
            run = tf.function(lambda: function(*(tf.zeros(each.shape, each.dtype) for each in specs)), autograph=False)
            return [each.numpy() for each in run.get_concrete_function()()]

        by_rank = list(map(evaluate, self._ranks)) if self._differs(node) else [evaluate(0)] * len(self._ranks)
        self._known.update(zip(node.outputs, map(list, zip(*by_rank, strict=True)), strict=True))

    def _function(
        self, node: Node, taken: Sequence[Value], results: Sequence[Value], rank: int
    ) -> Callable[..., list[tf.Tensor]]:
        """Emits the node as tfpar does, from the values `taken`."""
        known = [value for value in node.operands() if value in self._known]
        captured = [value.node for value in node.operands() if value.node and value.node.type == "Captured"]
        graph = Graph([*taken, *known], [*captured, node], list(results))
        replica = emit.Replica(types.SimpleNamespace(rank=rank, size=len(self._ranks)))

        def function(*tensors: tf.Tensor) -> list[tf.Tensor]:
            constants = [tf.constant(self._known[value][rank], value.dtype) for value in known]
            return emit.emit(graph, [*tensors, *constants], replica, "step")

        return function

    def _differs(self, node: Node) -> bool:
        """Between replicas."""
        known = (self._known[value] for value in node.operands() if value in self._known)
        is_of_rank = any(each.type == "Replica" for each in node.walk())
        return is_of_rank or any(not np.array_equal(values[0], each) for values in known for each in values)

    def _name(self, values: Sequence[Value]) -> list[str]:
        for value in values:
            self.slots[value] = f"%{len(self.slots)}"
        return [self.slots[value] for value in values]


def in_clusters(graph: Graph) -> Graph:
    """For the readings, which tfpar runs op by op: all that lies between two collectives becomes a cluster."""
    given = [node for node in graph.nodes if node.type in ("Const", "Captured")]
    nodes = list(given)
    others = (node for node in graph.nodes if node not in given)
    for is_collective, group in itertools.groupby(others, lambda node: node.type in COLLECTIVES):
        members = list(group)
        body = Graph([], members, [value for node in members for value in node.outputs])
        nodes += members if is_collective else [Node("Compiled", [], [], bodies=[body])]
    return Graph(graph.params, nodes, graph.results)
