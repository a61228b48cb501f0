"""The compiler's intermediate representation: `Graph`, `Node` and `Value`, and ways to walk them.

Unlike TensorFlow's graph, it can be changed freely, calls are inlined, and the body of a loop or branch uses outer
values directly. Nodes are listed in an order in which they can run.
"""

import dataclasses
import enum
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf

from tfpar.compiler.ir.lengths import UNKNOWN_LENGTH, Length, estimate
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.spmd.placements import REPLICATED, Placement, Sharded

FRACTION_BITS = {tf.bfloat16: 7, tf.float16: 10, tf.float32: 23, tf.float64: 52}
_logger = logging.getLogger(__name__)


class Effect(enum.IntEnum):
    NONE = 0
    READ = 1  # of a variable or table
    WRITE = 2  # to a variable or table; every replica changes its own copy
    CHECK = 3  # may raise
    ONCE = 4  # reaches outside TensorFlow, or gives another result each time


@dataclasses.dataclass(frozen=True)
class Origin:
    """The traced op that a node stands for, or was made for."""

    name: str = "tfpar"
    tags: tuple[str, ...] = ()  # outermost first
    op: tf.Operation | None = None
    device: str = ""
    is_backward: bool = False


class Facts(NamedTuple):
    """What shape inference has proved about a tensor. None stands for unknown."""

    dims: tuple[Length | None, ...] | None = None
    content: np.ndarray | None = None  # of a small integer tensor: an array of lengths
    element: "Element" = None  # of a list or an optional


Element = Facts | Literal["empty"] | None  # the facts that hold for all elements of a container


class _Frozen(NamedTuple):
    """An array of lengths. Their symbols lead back to values, and Python cannot collect a cycle through an array."""

    shape: tuple[int, ...]
    lengths: tuple[Length, ...]


def _frozen(value: object) -> Any:
    if isinstance(value, Facts):
        return Facts(value.dims, _frozen(value.content), _frozen(value.element))
    return _Frozen(value.shape, tuple(value.flat)) if isinstance(value, np.ndarray) else value


def _thawed(value: object) -> Any:
    if isinstance(value, Facts):
        return Facts(value.dims, _thawed(value.content), _thawed(value.element))
    return np.fromiter(value.lengths, object).reshape(value.shape) if isinstance(value, _Frozen) else value


class Value:
    """A tensor. In a replica's graph, `shape` is the local shape and `dims` the global one."""

    __slots__ = ("_content", "_element", "depth", "dims", "dtype", "is_uniform", "node", "placement", "shape")

    def __init__(self, dtype: tf.DType, shape: tf.TensorShape | Sequence[int | None] | None = None) -> None:
        self.dtype, self.shape = dtype, shape if isinstance(shape, tf.TensorShape) else tf.TensorShape(shape)
        self.node: Any = None  # the `Node` that gives it; None for a parameter
        self.dims: Any = None  # a `Length` for each axis; None while the rank is unknown
        self._content: _Frozen | None = None
        self._element: object = None
        self.depth = 0  # how many loops and branches are around its definition
        self.is_uniform = True  # whether it is equal on all replicas
        self.placement: Placement = REPLICATED  # set by the partitioner

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.placement, Sharded)

    @property
    def content(self) -> Any:
        return _thawed(self._content)

    @content.setter
    def content(self, array: np.ndarray | None) -> None:
        self._content = _frozen(array)

    @property
    def element(self) -> Element:
        return _thawed(self._element)

    @element.setter
    def element(self, facts: Element) -> None:
        self._element = _frozen(facts)

    @property
    def facts(self) -> Facts:
        return Facts(self.dims, self.content, self.element)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def has_fixed_dims(self) -> bool:
        return self.dims is not None and all(isinstance(length, int) for length in self.dims)

    @property
    def size(self) -> int:
        """The global number of elements, for the example batch."""
        if self.dims is not None:
            return math.prod(map(estimate, self.dims))
        return math.prod(UNKNOWN_LENGTH if length is None else length for length in self.shape or [None])

    @property
    def bytes(self) -> int:
        return self.size * (self.dtype.size if self.dtype.is_numeric or self.dtype.is_bool else 8)

    def lengths(self) -> list[Length] | None:
        """The content as a list."""
        return self._content and list(self._content.lengths)

    def constants(self) -> list[int] | None:
        values: Any = self.lengths()
        return values if values is not None and all(isinstance(each, int) for each in values) else None

    def like(self) -> "Value":
        copy = Value(self.dtype, self.shape if self.dims is None or self.shape.rank is not None else [None] * self.rank)
        copy.dims, copy.depth, copy.is_uniform, copy.placement = self.dims, self.depth, self.is_uniform, self.placement
        return copy


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One of TensorFlow's ops, or one of tfpar's (`op_types.py`). If `function` is set, it is traced in the op's place.

    "If" and "Case" take the selector, and have a body for each branch. "While" takes the first values of the
    loop's variables, and has the condition and the step as bodies.
    """

    type: str
    inputs: list[Value]
    outputs: list[Value]
    attrs: dict[str, Any] = dataclasses.field(default_factory=dict)
    origin: Origin = Origin()
    effect: Effect = Effect.NONE
    function: Callable[..., Any] | None = None
    bodies: Sequence["Graph"] = ()
    control_inputs: tuple["Node", ...] = ()  # nodes that must run first, such as assertions

    def __post_init__(self) -> None:
        for value in self.outputs:
            value.node = self

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def attr(self, name: str, default: object = None) -> Any:
        value = self.attrs.get(name, default)
        if not isinstance(value, tf.compat.v1.AttrValue):
            return value
        field = value.WhichOneof("value")
        if field == "list":
            return list(value.list.i)
        return value.s.decode() if field == "s" else getattr(value, field)

    def operands(self) -> list[Value]:
        """The inputs, and the outer values that the bodies use."""
        if not self.bodies:
            return self.inputs
        return list(dict.fromkeys([*self.inputs, *(value for body in self.bodies for value in body.captures())]))

    def walk(self) -> Iterator["Node"]:
        yield self
        for body in self.bodies:
            yield from body.walk()


@dataclasses.dataclass(eq=False)
class Graph:
    params: list[Value] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def graphs(self) -> list["Graph"]:
        return [self, *(body for node in self.walk() for body in node.bodies)]

    def all_results(self) -> set[Value]:
        """Its own results, and those of all bodies in it."""
        return {value for graph in self.graphs() for value in graph.results}

    def captures(self) -> list[Value]:
        own = {*self.params, *(value for node in self.nodes for value in node.outputs)}
        used = [*(value for node in self.nodes for value in node.operands()), *self.results]
        return [value for value in dict.fromkeys(used) if value not in own]

    def substitute(self, replacements: dict[Value, Value]) -> None:
        for graph in self.graphs() if replacements else ():
            graph.results = [replacements.get(value, value) for value in graph.results]
            for node in graph.nodes:
                node.inputs = [replacements.get(value, value) for value in node.inputs]

    def rewrite(self, replace: Callable[[Node], Iterable[Node] | None]) -> None:
        """Puts `replace(node)` in each node's place, unless that is None. The new nodes take over its outputs."""
        for graph in self.graphs():
            graph.nodes = [each for node in graph.nodes for each in replace(node) or [node]]

    def cut_control_inputs(self, why: str) -> None:
        """For a pass that has moved ops apart: an op can only wait for an earlier one in its own graph."""
        for graph in self.graphs():
            earlier: set[Node] = set()
            for node in graph.nodes:
                if not earlier.issuperset(node.control_inputs):
                    _logger.debug("%s no longer waits for some of its control inputs: %s", node.origin.name, why)
                    node.control_inputs = tuple(each for each in node.control_inputs if each in earlier)
                earlier.add(node)

    def copy(self, copies: dict[Any, Any] | None = None) -> "Graph":
        """`copies` maps outer values to what stands for them, and gains all that is copied."""
        copies = {} if copies is None else copies
        copies.update({value: value.like() for value in self.params})
        nodes = [copy_node(node, copies) for node in self.nodes]
        return Graph([copies[value] for value in self.params], nodes, [copies.get(v, v) for v in self.results])


def communicates(node: Node) -> bool:
    return any(each.type in COLLECTIVES for each in node.walk())


def compiled_nodes(graph: Graph) -> set[Node]:
    """The nodes inside XLA clusters."""
    return {inner for node in graph.walk() if node.type == "Compiled" for inner in node.bodies[0].walk()}


def copy_node(node: Node, copies: dict[Any, Any]) -> Node:
    copy = dataclasses.replace(
        node,
        inputs=[copies.get(value, value) for value in node.inputs],
        outputs=[value.like() for value in node.outputs],
        bodies=[body.copy(copies) for body in node.bodies],
        control_inputs=tuple(copies.get(each, each) for each in node.control_inputs),
    )
    copies.update(zip([node, *node.outputs], [copy, *copy.outputs], strict=True))
    return copy


def ancestors(values: Iterable[Value], follows: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """The nodes that lead to `values`, as far back as `follows` holds."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().node
        if node is not None and node not in found and follows(node):
            found.add(node)
            pending += node.operands()
    return found


def descendants(graph: Graph, sources: Iterable[Value], follows: Callable[[Node], bool] = lambda _: True) -> set[Value]:
    """`sources`, and the values that they lead to through nodes for which `follows` holds."""
    found = set(sources)

    def spread(graph: Graph) -> None:
        for node in graph.nodes:
            if not node.bodies:
                if not found.isdisjoint(node.inputs) and follows(node):
                    found.update(node.outputs)
                continue
            before = None
            while before != len(found):
                before = len(found)
                for body in node.bodies:
                    spread(body)
                for taken, given in joined_values(node):
                    if not found.isdisjoint(given):
                        found.update(taken)

    spread(graph)
    return found


def joined_values(node: Node) -> list[tuple[list[Value], list[Value]]]:
    """For each output of a loop or branch: it and its parameters, and the values that they may stand for."""
    if node.type != "While":
        outputs = node.outputs if node.bodies else []
        return [([value], [body.results[index] for body in node.bodies]) for index, value in enumerate(outputs)]
    condition, step = node.bodies
    return [
        ([value, condition.params[index], step.params[index]], [node.inputs[index], step.results[index]])
        for index, value in enumerate(node.outputs)
    ]


def uses(graph: Graph) -> dict[Value, list[Node]]:
    """The nodes that take each value as an input."""
    found: dict[Value, list[Node]] = {}
    for node in graph.walk():
        for value in node.inputs:
            found.setdefault(value, []).append(node)
    return found
