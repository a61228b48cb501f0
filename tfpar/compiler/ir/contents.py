"""Constant folding for the arithmetic that a graph does on shapes, with symbolic lengths in place of numbers."""

import itertools
import math
import operator
from collections.abc import Callable
from types import EllipsisType

import numpy as np
import tensorflow as tf

from tfpar.compiler.ir import lengths
from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.ir.lengths import Length

MOST_ELEMENTS = 32
_MOST_FACTORS = 6  # a product of sums has exponentially many terms
_TYPES = (tf.int32, tf.int64, tf.bool)


class _Unknown(Exception):
    """An operand is not known well enough to fold the op."""


def is_followed(value: Value) -> bool:
    """Whether the value's content is tracked: it is small enough, and of a type, to be a shape, an index or a flag."""
    return value.dtype in _TYPES and value.has_fixed_dims and value.size <= MOST_ELEMENTS


def compute(node: Node) -> list[np.ndarray | None]:
    """Each output as an array of lengths, with None for an element that is unknown; no outputs if all are."""
    function = _FUNCTIONS.get(node.type)
    if function is None or node.output.dtype not in _TYPES:
        return []
    try:
        result = function(node, *([] if node.type in _OF_SHAPES else map(_content, node.inputs)))
    except (_Unknown, IndexError, ValueError):  # a mistake in the step is TensorFlow's to report
        return []
    arrays = [np.asarray(each, object) for each in (result if isinstance(result, tuple) else [result])]
    return [map_elements(_if_small, array) if array.size <= MOST_ELEMENTS else None for array in arrays]


def map_elements(function: Callable[..., object], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _if_small(length: Length | None) -> Length | None:
    """Beyond an int32 TensorFlow's arithmetic may wrap around, and arithmetic on data makes huge polynomials."""
    if length is None or isinstance(length, lengths.Polynomial):
        return length if length is not None and lengths.complexity(length) <= MOST_ELEMENTS else None
    return int(length) if abs(int(length)) < 2**31 else None


def _content(value: Value) -> np.ndarray:
    if value.content is None:
        raise _Unknown
    return value.content


def _dims(value: Value) -> list[Length]:
    if value.dims is None:
        raise _Unknown
    return list(value.dims)


def _ints(array: np.ndarray) -> np.ndarray:
    if not all(isinstance(each, int) for each in array.flat):
        raise _Unknown
    return array.astype(np.int64)


def _fill(_: Node, shape: np.ndarray, value: np.ndarray) -> np.ndarray:
    if np.prod(_ints(shape)) > MOST_ELEMENTS:
        raise _Unknown
    return np.full(_ints(shape), value, object)


def _elementwise(on_ints: Callable[..., object], on_symbols: Callable[..., object]) -> Callable[..., np.ndarray]:
    def element(*values: Length) -> object:
        return (on_ints if all(isinstance(each, int) for each in values) else on_symbols)(*values)

    return lambda _, *arrays: map_elements(element, *arrays)


def _extreme(op: str, first: Length, second: Length) -> Length | None:
    for larger, smaller in (first, second), (second, first):
        if lengths.is_natural(larger - smaller):
            return larger if op == "max" else smaller
    return _derived(op, first, second)


def _minimum(node: Node, *arrays: np.ndarray) -> np.ndarray:
    """Also sees through `minimum(n, maximum(n, x))`, with which `bincount` sizes its output."""
    for bound, other in itertools.permutations(node.inputs):
        floors = other.node.inputs if other.node is not None and other.node.type == "Maximum" else ()
        if other.dims == () and bound.constants() and any(each.constants() == bound.constants() for each in floors):
            return bound.content
    return _elementwise(min, lambda x, y: _extreme("min", x, y))(node, *arrays)


def _floor_div(first: Length, second: Length) -> Length | None:
    exact = lengths.quotient(first, second)
    return _derived("div", first, second) if exact is None and isinstance(second, int) and second > 0 else exact


def _floor_mod(first: Length, second: Length) -> Length | None:
    if not isinstance(second, int) or second <= 0:
        return None
    return _derived("mod", first, second) if lengths.quotient(first, second) is None else 0


def _derived(op: str, *operands: Length) -> Length | None:
    return lengths.length_of(lengths.Derived(op, *operands)) if lengths.follow_from_shapes(operands) else None


def _is_less(first: Length, second: Length) -> bool | None:
    return False if lengths.is_natural(first - second) else lengths.is_natural(second - first - 1) or None


def _is_at_least(first: Length, second: Length) -> bool | None:
    return None if (is_less := _is_less(first, second)) is None else not is_less


def _split(node: Node, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    if node.type == "Split":
        return tuple(np.split(arrays[1], len(node.outputs), int(_ints(arrays[0]))))
    array, sizes, axis = arrays[0], _ints(arrays[1]), int(_ints(arrays[2]))
    sizes = np.where(sizes < 0, array.shape[axis] - sizes.sum() - 1, sizes)
    return tuple(np.split(array, np.cumsum(sizes)[:-1], axis))


def _constant(node: Node) -> object:
    if (node.output.shape.num_elements() or 0) > MOST_ELEMENTS:
        raise _Unknown
    if not node.output.size:
        return np.zeros(node.output.shape.as_list(), object)
    return tf.make_ndarray(node.attr("value")).astype(np.int64).tolist()


def _strided_slice(node: Node, array: np.ndarray, *bounds: np.ndarray) -> object:
    index: list[EllipsisType | slice | int | None] = []
    for position, (begin, end, stride) in enumerate(zip(*map(_ints, bounds), strict=True)):
        masks = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        ellipsis, new, shrinks, from_start, to_end = (node.attr(f"{mask}_mask", 0) >> position & 1 for mask in masks)
        span = slice(None if from_start else begin, None if to_end else end, stride)
        index.append(... if ellipsis else None if new else begin if shrinks else span)
    return array[tuple(index)]


def _slice(_: Node, array: np.ndarray, begins: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    pairs = zip(_ints(begins), _ints(sizes), strict=True)
    return array[tuple(slice(begin, None if size < 0 else begin + size) for begin, size in pairs)]


def _gather(node: Node, array: np.ndarray, indices: np.ndarray, axis: np.ndarray) -> np.ndarray:
    if node.attr("batch_dims", 0) or (_ints(indices) < 0).any():
        raise _Unknown
    return np.take(array, _ints(indices), int(_ints(axis)))


def _stitch(_: Node, *arrays: np.ndarray) -> list[Length | None]:
    found: dict[int, Length] = {}
    for indices, values in zip(arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :], strict=True):
        found.update(zip(_ints(indices).flat, values.flat, strict=True))
    return [found.get(index) for index in range(max(found) + 1)]


def _scatter(_: Node, array: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    result = array.copy()
    result[tuple(np.moveaxis(_ints(indices), -1, 0))] = updates
    return result


def _offsets(_: Node, axis: np.ndarray, *shapes: np.ndarray) -> tuple[np.ndarray, ...]:
    offsets = [np.zeros(len(shape), object) for shape in shapes]
    for index in range(1, len(shapes)):
        offsets[index][int(_ints(axis))] = sum(shape[int(_ints(axis))] for shape in shapes[:index])
    return tuple(offsets)


def _range(_: Node, *bounds: np.ndarray) -> list[int]:
    values = range(*(int(_ints(each)) for each in bounds))
    if len(values) > MOST_ELEMENTS:
        raise _Unknown
    return list(values)


def _broadcast_shapes(_: Node, *shapes: np.ndarray) -> list[Length]:
    rank = max(map(len, shapes))
    return list(map(lengths.broadcast, *([1] * (rank - len(shape)) + shape.tolist() for shape in shapes)))


def _product(array: np.ndarray, axes: tuple[int, ...], keepdims: bool) -> np.ndarray:
    if len(lengths.unknowns(array.flat)) > _MOST_FACTORS:
        raise _Unknown
    return np.prod(array, axes, keepdims=keepdims)


def _reduction(function: Callable[..., object]) -> Callable[..., object]:
    return lambda node, array, axes: function(array, tuple(_ints(axes).flat), keepdims=node.attr("keep_dims", False))


_OF_SHAPES = {"Const", "Shape", "ShapeN", "Size", "Rank"}  # these do not need their inputs' contents
_FUNCTIONS: dict[str, Callable[..., object]] = {
    "Const": _constant,
    "Shape": lambda node: _dims(node.inputs[0]),
    "ShapeN": lambda node: tuple(map(_dims, node.inputs)),
    "Size": lambda node: math.prod(_dims(node.inputs[0])),
    "Rank": lambda node: len(_dims(node.inputs[0])),
    "Cast": lambda node, array: _ints(array) != 0 if node.output.dtype == tf.bool else array,
    "Add": lambda _, x, y: x + y,
    "AddV2": lambda _, x, y: x + y,
    "Sub": lambda _, x, y: x - y,
    "Mul": lambda _, x, y: x * y,
    "Neg": lambda _, x: -x,
    "FloorDiv": _elementwise(lambda x, y: x // y if y else None, _floor_div),
    "FloorMod": _elementwise(lambda x, y: x % y if y else None, _floor_mod),
    "Maximum": _elementwise(max, lambda x, y: _extreme("max", x, y)),
    "Minimum": _minimum,
    "Equal": _elementwise(operator.eq, lambda x, y: x == y or None),
    "NotEqual": _elementwise(operator.ne, lambda x, y: None),
    "Less": _elementwise(operator.lt, _is_less),
    "GreaterEqual": _elementwise(operator.ge, _is_at_least),
    "Greater": _elementwise(operator.gt, lambda x, y: _is_less(y, x)),
    "LessEqual": _elementwise(operator.le, lambda x, y: _is_at_least(y, x)),
    "Split": _split,
    "SplitV": _split,
    "SelectV2": lambda _, condition, x, y: np.where(_ints(condition), x, y),
    "Prod": _reduction(_product),
    "Sum": _reduction(np.sum),
    "Pack": lambda node, *arrays: np.stack(arrays, node.attr("axis", 0)),
    "Unpack": lambda node, array: tuple(np.moveaxis(array, node.attr("axis", 0), 0)),
    "ConcatV2": lambda _, *arrays: np.concatenate(arrays[:-1], int(_ints(arrays[-1]))),
    "Reshape": lambda _, array, shape: array.reshape(_ints(shape)),
    "ExpandDims": lambda _, array, axis: np.expand_dims(array, _ints(axis).item()),
    "Squeeze": lambda node, array: np.squeeze(array, tuple(node.attr("squeeze_dims")) or None),
    "Transpose": lambda _, array, order: array.transpose(_ints(order)),
    "Fill": _fill,
    "ZerosLike": lambda _, array: np.zeros_like(array),
    "OnesLike": lambda _, array: np.ones_like(array),
    "Range": _range,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "GatherV2": _gather,
    "DynamicStitch": _stitch,
    "TensorScatterUpdate": _scatter,
    "ConcatOffset": _offsets,
    "InvertPermutation": lambda _, order: np.argsort(_ints(order)),
    "BroadcastArgs": _broadcast_shapes,
}
