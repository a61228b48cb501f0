"""Declared patterns of ops, and the driver that rewrites their matches.

    @rewrite(Op("Transpose", Op("Transpose", "x", Const("inner")), Const("outer")))
    def merge_transposes(new: NewOps, x: Value, inner: list[int], outer: list[int]) -> Value:
        return new("Transpose", x, [inner[axis] for axis in outer])

`merge_transposes(graph)` then replaces every match, and one line in `pipeline.PASSES` makes it a pass.
"""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from tfpar import _private
from tfpar.compiler.ir import op_types, ops, shapes
from tfpar.compiler.ir.graph import Graph, Node, Value
from tfpar.compiler.ir.ops import NewOps, constant_of

# For one input. A string captures its value, and "_" ignores it. A number or a list matches an equal constant, and a
# tuple matches whatever one of its patterns does. A name that occurs twice must capture the same thing twice.
Pattern: TypeAlias = "Op | Const | str | float | list[int] | tuple[Pattern, ...]"
Captures: TypeAlias = "dict[str | Op, Any]"  # by name; and the node of each `Op`
Replace = Callable[..., Value | Sequence[Value] | None]
_Uses = collections.Counter[Value]


@dataclasses.dataclass(frozen=True)
class Const:
    """Matches a small constant, and captures it as a number or a list."""

    name: str


class Op:
    """Matches an op, or as an input that op's first output.

    Args:
        types: One type, or several as in "Add|AddV2".
        inputs: Patterns for the first inputs. Any further inputs are ignored.
        name: Captures the node.
        where: A further condition on the node.
        single_use: Nothing else may use this inner op's output. The op is removed with the match.
        commutes: The two inputs may match in either order.
        plain: With False, an op also matches if it has control inputs, or a `function` from the partitioner.
        attrs: The values that attributes must have.
    """

    def __init__(
        self,
        types: str,
        *inputs: Pattern,
        name: str = "_",
        where: Callable[[Node], object] = lambda node: True,
        single_use: bool = False,
        commutes: bool = False,
        plain: bool = True,
        **attrs: object,
    ) -> None:
        self.types, self.inputs, self.name, self.attrs = frozenset(types.split("|")), inputs, name, attrs
        self.where, self.single_use, self.commutes, self.plain = where, single_use, commutes, plain
        for kind in self.types - op_types.OWN.keys():  # a misspelt pattern would just never match
            if (definition := _private.op_definition(kind)) is None:
                raise ValueError(f"{kind!r} is no op of TensorFlow, and `op_types.py` does not declare it.")
            if unknown := attrs.keys() - (known := {each.name for each in definition.attr}):
                raise ValueError(f"{kind} has no attribute {min(unknown)!r}. It has {sorted(known)}.")

    def match(self, node: Node | None) -> "Captures | None":
        """The first match at this node. Only `rewrite` counts uses, so here `single_use` never holds."""
        return next(self.matches(node, {}, _Uses()), None) if node and node.type in self.types else None

    def matches(self, node: Node, found: Captures, uses: _Uses) -> Iterator[Captures]:
        if node.type not in self.types or (self.plain and not is_plain(node)) or len(node.inputs) < len(self.inputs):
            return
        if all(ops.attr_or_default(node, name) == value for name, value in self.attrs.items()) and self.where(node):
            for captures in _capture(self.name, node, found | {self: node}):
                for inputs in [node.inputs, node.inputs[::-1]] if self.commutes else [node.inputs]:
                    yield from _match_all(self.inputs, inputs, captures, uses)


def is_plain(node: Node) -> bool:
    """Whether the op does just what its type and attributes say, and has no control inputs."""
    return node.function is None and not node.control_inputs


def _match_all(patterns: Sequence[Pattern], values: list[Value], found: Captures, uses: _Uses) -> Iterator[Captures]:
    for captures in _match(patterns[0], values[0], found, uses) if patterns else [found]:
        yield from _match_all(patterns[1:], values[1:], captures, uses) if patterns[1:] else [captures]


def _match(pattern: Pattern, value: Value, found: Captures, uses: _Uses) -> Iterator[Captures]:
    if isinstance(pattern, str):
        yield from _capture(pattern, value, found)
    elif isinstance(pattern, tuple):
        yield from (captures for each in pattern for captures in _match(each, value, found, uses))
    elif isinstance(pattern, Op):
        if value.node and value is value.node.output and (uses[value] == 1 or not pattern.single_use):
            yield from pattern.matches(value.node, found, uses)
    elif (constant := constant_of(value)) is not None and (isinstance(pattern, Const) or constant == pattern):
        yield from _capture(pattern.name if isinstance(pattern, Const) else "_", constant, found)


def _capture(name: str, item: object, found: Captures) -> list[Captures]:
    return [found | {name: item}] if name == "_" or found.get(name, item) == item else []


def _has_single_use(pattern: Pattern) -> bool:
    if isinstance(pattern, Op):
        return pattern.single_use or _has_single_use(pattern.inputs)
    return isinstance(pattern, tuple) and any(map(_has_single_use, pattern))


def rewrite(pattern: Op) -> Callable[[Replace], Callable[..., None]]:
    """Makes a function that replaces one match into `apply(graph, **context)`, which replaces all, in bodies too.

    The function's parameters name what it wants: captures, items of `context`, the outermost op `node`, its `depth` in
    loops and branches, and `new`, which makes ops. It returns the values that replace the outputs of `node`, or None
    to leave the match alone. New ops get the control inputs of `node`, and are not replaced again in the same call.
    """

    def decorate(replace: Replace) -> Callable[..., None]:
        return functools.wraps(replace)(lambda graph, **context: _Driver(pattern, replace, context).run(graph))

    return decorate


class _Driver:
    def __init__(self, pattern: Op, replace: Replace, context: dict[str, object]) -> None:
        self._pattern, self._replace, self._context = pattern, replace, context
        self._parameters, self._uses = inspect.signature(replace).parameters, _Uses()
        self._forwarded: dict[Value, Value] = {}  # outputs that a value from before the rewrite replaces
        self._unused: set[Node] = set()

    def run(self, graph: Graph) -> None:
        graphs, depths, types, forwarded = graph.graphs(), {graph: 0}, self._pattern.types, self._forwarded
        for each in graphs if _has_single_use(self._pattern) else ():
            self._uses.update([value for node in each.nodes for value in node.inputs] + each.results)
            self._uses.update(value for node in each.nodes for other in node.control_inputs for value in other.outputs)
        for each in graphs:
            nodes: list[Node] = []
            successors: dict[Node, Sequence[Node]] = {}  # what to wait for in a replaced node's place
            for node in each.nodes:
                if node.bodies:
                    depths.update(dict.fromkeys(node.bodies, depths[each] + 1))
                if node.control_inputs or (forwarded and not forwarded.keys().isdisjoint(node.operands())):
                    self._redirect(node, successors)
                if node.type in types and (made := self._replacement(node, depths[each])) is not None:
                    nodes += made
                    successors[node] = made[-1:] or node.control_inputs
                else:
                    nodes.append(node)
            each.nodes, each.results = nodes, [forwarded.get(value, value) for value in each.results]
        for each in graphs if self._unused else ():
            each.nodes = [node for node in each.nodes if node not in self._unused]

    def _redirect(self, node: Node, successors: dict[Node, Sequence[Node]]) -> None:
        """A node that now skips a replaced op waits for that op's control inputs."""
        skipped = (value.node for value in node.operands() if value in self._forwarded and value.node in successors)
        awaited = [each for old in node.control_inputs for each in successors.get(old, [old])]
        node.control_inputs = tuple(dict.fromkeys(awaited + [each for old in skipped for each in old.control_inputs]))
        node.inputs = [self._forwarded.get(value, value) for value in node.inputs]

    def _replacement(self, node: Node, depth: int) -> list[Node] | None:
        for found in self._pattern.matches(node, {}, self._uses):
            new = NewOps(node.origin, node.control_inputs)
            offered = found | self._context | {"node": node, "new": new, "depth": depth}
            values = self._replace(**{name: offered[name] for name in self._parameters if name in offered})
            if values is not None:
                self._hand_over(node, [values] if isinstance(values, Value) else values, new.nodes, depth)
                for inner in (found[key] for key in found if isinstance(key, Op) and key.single_use):
                    if not inner.effect and not any(self._uses[value] for value in inner.outputs):
                        self._unused.add(inner)
                        self._uses.subtract(inner.inputs)
                return new.nodes
        return None

    def _hand_over(self, node: Node, values: Sequence[Value], made: list[Node], depth: int) -> None:
        """A new op takes over the old output itself, which keeps its users, its shape and its placement."""
        taken: dict[Value, Value] = {}
        for old, value in zip(node.outputs, values, strict=True):
            if value.node in made and value not in taken:
                taken[value], old.node = old, value.node
                value.node.outputs[value.node.outputs.index(value)] = old
            else:
                self._forwarded[old] = taken.get(value, value)
                self._uses[self._forwarded[old]] += self._uses[old]
        self._uses.subtract(node.inputs)
        has_shapes = any(value.dims is not None for value in (*node.inputs, *node.outputs))
        for each in made:
            each.inputs = [taken.get(value, value) for value in each.inputs]
            self._uses.update(each.inputs)
            if has_shapes and any(value.dims is None and value not in node.outputs for value in each.outputs):
                shapes.infer_op(each, depth)
