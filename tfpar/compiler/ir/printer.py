"""Graphs as text, one op a line. docs/contributing/debugging.md explains the notation."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from tfpar.compiler.ir import ops, tags
from tfpar.compiler.ir.graph import Graph, Node, Value
from tfpar.compiler.ir.lengths import Derived, Length, LocalRows, Unknown
from tfpar.compiler.spmd.placements import REPLICATED, Partial, Sharded


class Printer:
    """Values keep their numbers from one graph to the next, so a diff of two texts shows what a pass did."""

    def __init__(
        self,
        layer_name: Callable[[Sequence[str]], str | None] = lambda tags: None,
        variables: Mapping[int, tf.Variable] | None = None,
    ) -> None:
        self._layer_name, self._variables = layer_name, variables or {}
        self._numbers: dict[Value | Node, int] = collections.defaultdict(itertools.count().__next__)
        self._symbols: dict[Unknown, int] = collections.defaultdict(itertools.count().__next__)

    def graph(self, graph: Graph) -> str:
        """Placements are left out if all values are replicated, as on one device."""
        values = [*graph.params, *(value for node in graph.walk() for value in node.outputs)]
        with_placements = any(_placement(value) != "replicated" for value in values)
        awaited = {each for node in graph.walk() for each in node.control_inputs}
        return "".join(f"{line}\n" for line in self._lines("graph", graph, with_placements, awaited))

    def node(self, node: Node, with_placements: bool = True, is_awaited: bool = False) -> str:
        outputs = [self._typed(value, with_placements) for value in node.outputs]
        outputs += [self.name(node)] if is_awaited and not outputs else []
        text = f"{_listed(outputs)}{' = ' * bool(outputs)}{node.type}{'*' * bool(node.function)}"
        text += f"({', '.join([*map(self._operand, node.inputs), *self._attributes(node)])})"
        text += f" after {', '.join(map(self.name, node.control_inputs))}" if node.control_inputs else ""
        origin = node.origin
        phase = "optimizer" if tags.OPTIMIZER in origin.tags else "backward" if origin.is_backward else None
        notes = ", ".join(filter(None, [self._layer_name(origin.tags), phase]))
        return f"{text}  # {notes}" if notes else text

    def name(self, item: Value | Node) -> str:
        """A node goes by its first output."""
        return f"%{self._numbers[item.output if isinstance(item, Node) and item.outputs else item]}"

    def _operand(self, value: Value) -> str:
        return _inline(value) or self.name(value)

    def _lines(self, title: str, graph: Graph, with_placements: bool, awaited: set[Node]) -> Iterator[str]:
        yield from f"{title}({_listed([self._typed(value, with_placements) for value in graph.params])}):".split("\n")
        for node in (node for node in graph.nodes if node.type != "Const" or _inline(node.output) is None):
            yield from (f"  {line}" for line in self.node(node, with_placements, node in awaited).split("\n"))
            titles = {"While": ["condition", "body"], "If": ["then", "else"], "Compiled": ["body"]}.get(node.type)
            for index, body in enumerate(node.bodies):
                lines = self._lines(titles[index] if titles else f"case {index}", body, with_placements, awaited)
                yield from (f"    {line}" for line in lines)
        yield f"  return {', '.join(map(self._operand, graph.results))}".rstrip()

    def _typed(self, value: Value, with_placement: bool) -> str:
        """The shape is that of the global tensor, where that is known."""
        dims = value.shape.as_list() if value.dims is None and value.shape.rank is not None else value.dims
        shape = "[*]" if dims is None else f"[{','.join('?' if each is None else self._length(each) for each in dims)}]"
        text = f"{self.name(value)}: {value.dtype.name}{'' if value.dtype == tf.resource else shape}"
        return f"{text} {_placement(value)}" if with_placement and value.dtype != tf.resource else text

    def _length(self, length: Length) -> str:
        if isinstance(length, int):
            return str(int(length))
        factors = (
            [*[str(times)] * (times != 1 or not each), *map(self._unknown, each)]
            for each, times in length.terms.items()
        )
        return "+".join(map("*".join, factors)).replace("+-", "-")

    def _unknown(self, unknown: Unknown) -> str:
        if isinstance(unknown, Derived):
            return f"{unknown.op}({','.join(map(self._length, unknown.operands))})"
        if isinstance(unknown, LocalRows):
            return f"{'start' if unknown.is_start else 'local'}({self._length(unknown.rows)})"
        return f"n{self._symbols[unknown]}"

    def _attributes(self, node: Node) -> Iterator[str]:
        """Those that tell something: no types, which the values show, and none that is false or empty."""
        if node.type == "Const":
            yield "..." if (value := ops.constant_of(node.output)) is None else repr(value)
        elif node.type == "Captured" and (variable := self._variables.get(id(node.attrs["tensor"]))) is not None:
            yield repr(variable.name.removesuffix(":0"))
        for name, held in sorted(node.attrs.items()):
            is_type = isinstance(held, tf.compat.v1.AttrValue) and held.WhichOneof("value") in ("type", None)
            value = None if is_type else node.attr(name)
            items = value if isinstance(value, list) else [value]
            is_plain = all(isinstance(each, int | float | str) for each in items)
            if isinstance(value, tf.DType) or (is_plain and value):
                yield f"{name}={value.name if isinstance(value, tf.DType) else repr(value)}"


def _inline(value: Value) -> str | None:
    """A constant of a few numbers stands where it is used."""
    constant = ops.constant_of(value) if value.size <= 6 and value.dtype != tf.string else None
    return None if constant is None else repr(float(f"{constant:.7g}") if isinstance(constant, float) else constant)


def _listed(values: list[str]) -> str:
    return (",\n  " if len(values) > 3 else ", ").join(values)


def _placement(value: Value) -> str:
    placement = value.placement
    if isinstance(placement, Sharded):
        return f"sharded({placement.axis})"
    if isinstance(placement, Partial):
        return f"partial({placement.op})"
    return "replicated" if placement == REPLICATED and value.is_uniform else "local"
