"""Shows that two traces of a step, which knew different lengths of their inputs, compute the same on one batch.

Both get value numbers from one table, with that batch's lengths filled in. Arithmetic on shapes is folded, and the few
ops that TensorFlow spells otherwise for a known shape are canonicalized. What is not recognised counts as a difference.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfpar.compiler.analysis.functions import Function
from tfpar.compiler.ir import contents, importer, shapes, tags
from tfpar.compiler.ir.graph import Effect, Facts, Graph, Node, Value

# The position of an input that only declares the shape of a list's elements.
_ELEMENT_SHAPES = {
    **dict.fromkeys(("EmptyTensorList", "TensorListReserve"), 0),
    **dict.fromkeys(("TensorListFromTensor", "TensorListStack"), 1),
    **dict.fromkeys(("TensorListGetItem", "TensorListGather"), 2),
}
_ALSO_FOLDED = {"Cast", "All", "BroadcastGradientArgs"}  # besides what `contents` follows
_COMMUTATIVE = {"Mul", "AddV2"}
_DECLARATIONS = ("num_elements", "output_shapes")
_MARK = "OptionalFromValue"  # it takes tensors of any types, and has no effect
_LOOP_PASSES = 2  # the second iteration tells apart the loop's variables that start out equal


@contextlib.contextmanager
def updating(inputs: Sequence[tf.Tensor]) -> Iterator[None]:
    """The ops that are traced in the block update a variable from `inputs`. Only those are compared."""
    with tags.tagged(tags.UPDATE):
        getattr(tf.raw_ops, _MARK)(components=list(inputs))
        yield


class Comparison:
    """Compares traces with `exact`, which knew the shapes of all its inputs."""

    def __init__(self, exact: Function) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._shapes: dict[int, tuple[int, ...]] = {}
        graph = importer.read(exact)
        self._inputs = [each.shape for each in graph.params]
        self._outcome = _Numbering(self._numbers, self._shapes).outcome(graph, self._inputs)

    def matches(self, other: Function) -> bool:
        return _Numbering(self._numbers, self._shapes).outcome(importer.read(other), self._inputs) == self._outcome


class _Numbered(NamedTuple):
    """A tensor's value number, and what is known of its shape."""

    elements: int  # stands for its elements in order, or for the one element that fills it
    facts: Facts

    @property
    def key(self) -> Hashable:
        dims = self.facts.dims
        return self.elements, dims and tuple(each if isinstance(each, int) else None for each in dims)


class _Numbering:
    def __init__(self, numbers: dict[Hashable, int], known_shapes: dict[int, tuple[int, ...]]) -> None:
        self._numbers, self._shapes = numbers, known_shapes
        self._elements: dict[Value, int] = {}
        self._contained: dict[int, list[_Numbered]] = {}  # in optionals, and in the lists that loops keep for gradients
        self._clock = 0  # stands for all effects so far

    def outcome(self, graph: Graph, inputs: Sequence[tf.TensorShape]) -> Hashable:
        tags.untag_strings(graph)
        for index, (param, shape) in enumerate(zip(graph.params, inputs, strict=True)):
            self._settle(param, self._number("input", index), None if shape.rank is None else tuple(shape))
        results = self._run(graph)
        return self._clock, tuple(each.key for each in results)

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers) + 1)

    def _numbered(self, value: Value) -> _Numbered:
        return _Numbered(self._elements[value], value.facts)

    def _give(self, values: Sequence[Value], numbered: Sequence[_Numbered]) -> None:
        for value, each in zip(values, numbered, strict=True):
            self._elements[value], value.dims, value.content = each.elements, each.facts.dims, each.facts.content

    def _settle(self, value: Value, elements: int, dims: tuple[int | None, ...] | None) -> None:
        self._elements[value] = elements
        shapes.settle(value, Facts(dims), 0)

    def _run(self, graph: Graph) -> list[_Numbered]:
        for node in graph.nodes:
            if tags.UPDATE not in node.origin.tags:
                (self._loop if node.type == "While" else self._branches if node.bodies else self._op)(node)
            elif node.type == _MARK:
                self._clock = self._number("update", self._clock, *(self._numbered(each).key for each in node.inputs))
        return list(map(self._numbered, graph.results))

    def _loop(self, node: Node) -> None:
        condition, step = node.bodies
        for param, start in zip(step.params, node.inputs, strict=True):
            if start.dtype == tf.variant:
                self._give([param], [self._numbered(start)])
            else:  # nothing may be folded that holds in the first pass alone
                self._settle(param, self._number("carried", self._numbered(start).key), start.dims)
        numbered = list(map(self._numbered, step.params))
        for _ in range(_LOOP_PASSES):
            self._give(condition.params + step.params, numbered * 2)
            goes_on = self._run(condition)[0]
            self._clock = self._number("while", goes_on.key, self._clock)
            numbered = self._run(step)
        self._give(node.outputs, numbered)

    def _branches(self, node: Node) -> None:
        selector = node.inputs[0]
        if node.type == "If" and selector.dims == () and (known := selector.constants()):
            self._give(node.outputs, self._run(node.bodies[0 if known[0] else 1]))
            return
        before, choice, results, clocks = self._clock, self._numbered(selector).key, [], []
        for body in node.bodies:
            self._clock = before
            results.append(self._run(body))
            clocks.append(self._clock)
        self._clock = before if set(clocks) == {before} else self._number("branches", choice, *clocks)
        for value, *numbered in zip(node.outputs, *results, strict=True):
            kept = [each for each in numbered if each.elements in self._contained]
            if len(kept) == 1 and _holds_an_intermediate(node, value):
                self._give([value], kept)
            else:
                dims = numbered[0].facts.dims if len({each.facts.dims for each in numbered}) == 1 else None
                self._settle(value, self._number("branches", choice, *(each.key for each in numbered)), dims)

    def _op(self, node: Node) -> None:
        kind, inputs = node.type, node.inputs
        if self._folds(node) or self._unpacks(node) or (kind == "Assert" and inputs[0].constants() == [1]):
            return
        if (canonical := _CANONICAL.get(kind)) and all(each.has_fixed_dims for each in inputs):
            shapes.infer_op(node, 0)
            if node.output.has_fixed_dims and (elements := canonical(self, node)):
                self._elements[node.output] = elements
                return
        taken = [self._numbered(each).key for index, each in enumerate(inputs) if index != _ELEMENT_SHAPES.get(kind)]
        operands = frozenset(taken) if kind in _COMMUTATIVE and inputs[0].dtype != tf.string else tuple(taken)
        number = self._number(kind, _attributes(node), self._clock if node.effect else 0, operands)
        if node.effect > Effect.READ:
            self._clock = number
        for index, value in enumerate(node.outputs):
            self._elements[value] = elements = self._number(number, index)
            if value.shape.is_fully_defined():
                self._shapes[elements] = tuple(value.shape)
        known = [self._shapes.get(self._elements[value]) for value in node.outputs]
        if None in known:
            shapes.infer_op(node, 0)
        for value, dims in zip(node.outputs, known, strict=True):
            if dims is not None:
                value.dims, value.content = dims, None
        if kind in ("TensorListPushBack", "OptionalFromValue"):
            self._contained[self._elements[node.output]] = list(map(self._numbered, inputs))

    def _unpacks(self, node: Node) -> bool:
        if node.type not in ("TensorListPopBack", "OptionalGetValue"):
            return False
        if numbered := self._contained.get(self._elements[node.inputs[0]]):
            self._give(node.outputs, numbered)
        return bool(numbered)

    def _folds(self, node: Node) -> bool:
        """Whether the outputs are constants."""
        if node.effect or not (arrays := _constants(node)):
            return False
        for value, array in zip(node.outputs, arrays, strict=True):
            self._elements[value], value.dims = self._constant(array, value.dtype), array.shape
            value.content = array.astype(np.int64).astype(object) if contents.is_followed(value) else None
        return True

    def _constant(self, array: np.ndarray, dtype: tf.DType) -> int:
        flat = array.reshape(-1)
        if dtype == tf.string:
            return self._number(*flat.tolist())
        data, first = flat.tobytes(), flat[:1].tobytes()
        return self._number(dtype.as_datatype_enum, first if data == first * flat.size else data)

    def _view(self, node: Node) -> int | None:
        """The input's own number, unless the op drops or reorders elements."""
        if node.type == "Slice" and node.output.dims != node.inputs[0].dims:
            return None
        is_reordered = node.type == "Transpose" and node.inputs[1].constants() != list(range(node.output.rank))
        return None if is_reordered else self._elements[node.inputs[0]]

    def _filled(self, node: Node) -> int | None:
        if node.type == "Fill":
            return self._elements[node.inputs[1]]
        dtype = node.output.dtype
        if not (dtype.is_numeric or dtype.is_bool):
            return None
        return self._constant(np.array(node.type == "OnesLike", dtype.as_numpy_dtype), dtype)

    def _sum(self, node: Node) -> int | None:
        source, axes = node.inputs[0], node.inputs[1].constants()
        if axes is None:
            return None
        summed = frozenset(axis % source.rank for axis in axes if source.dims[axis] != 1)
        return self._number("sum", self._numbered(source).key, summed) if summed else self._view(node)

    def _broadcast(self, node: Node) -> int | None:
        source, wanted = node.inputs[0], node.output.dims
        dims = (1,) * (len(wanted) - source.rank) + source.dims
        if any(own not in (1, length) for own, length in zip(dims, wanted, strict=True)):
            return None
        is_view = dims == wanted or math.prod(dims) == 1
        return self._view(node) if is_view else self._number("broadcast", self._elements[source], dims, wanted)


# Each gives the number of the output's elements, or None where the op has no other spelling.
_CANONICAL: dict[str, Callable[[_Numbering, Node], int | None]] = {
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze", "EnsureShape", "Slice", "Transpose"), _Numbering._view),
    **dict.fromkeys(("Fill", "ZerosLike", "OnesLike"), _Numbering._filled),
    **dict.fromkeys(("BroadcastTo", "Tile"), _Numbering._broadcast),
    "Sum": _Numbering._sum,
}


def _constants(node: Node) -> list[np.ndarray]:
    """The outputs, if they follow from constants and lengths."""
    kind, inputs = node.type, node.inputs
    if kind == "Const":
        return [tf.make_ndarray(node.attr("value"))] if node.output.dtype.is_numpy_compatible else []
    given = [each for value in inputs if (each := value.constants()) is not None] if kind in _ALSO_FOLDED else []
    if given and len(given) == len(inputs):
        if kind == "Cast":
            return [np.reshape(given[0], inputs[0].dims).astype(node.output.dtype.as_numpy_dtype)]
        if kind == "All":
            return [np.array(all(given[0]))] if node.output.shape.rank == 0 else []
        found: Sequence[object] = _broadcast_axes(*given)
    else:
        found = contents.compute(node)
        if not all(each is not None and all(isinstance(item, int) for item in each.flat) for each in found):
            return []
    return [np.array(each, value.dtype.as_numpy_dtype) for each, value in zip(found, node.outputs, strict=False)]


def _broadcast_axes(*both: list[int]) -> list[list[int]]:
    rank = max(map(len, both))
    return [[axis for axis, length in enumerate([1] * (rank - len(each)) + each) if length == 1] for each in both]


def _holds_an_intermediate(node: Node, output: Value) -> bool:
    """A branch hands its gradient optionals, which the other branches leave empty."""
    makers = [body.results[node.outputs.index(output)].node for body in node.bodies]
    return sum(each is not None and each.type == "OptionalNone" for each in makers) == len(makers) - 1


def _attributes(node: Node) -> Hashable:
    if node.type == "Captured":
        return id(node.attrs["tensor"])
    kept = sorted(item for item in node.attrs.items() if item[0] not in _DECLARATIONS)
    return tuple((name, value.SerializeToString(deterministic=True)) for name, value in kept)
