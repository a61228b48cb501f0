"""Lazy tensors: element-wise expressions over strided views of buffers. Nothing is computed until it is stored."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tfpar.compiler.ir.graph import Value
from tfpar.compiler.native.machine import assembly
from tfpar.compiler.native.machine.assembly import BOOL, LONG, Register

Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = int | slice | EllipsisType | None
Operand: TypeAlias = "Tensor | float"
Function: TypeAlias = Callable[..., Register]


class Unsupported(ValueError):
    """There is no kernel for an op as it is used, so TensorFlow runs it."""


@dataclasses.dataclass(eq=False)
class Buffer:
    dtype: np.dtype
    size: int
    data: np.ndarray | None = None  # of a constant
    source: Value | None = None  # the tensor, or the variable's handle, in TensorFlow's graph
    is_variable: bool = False
    memory: np.ndarray | None = None  # if it outlasts the step, and only kernels know of it
    is_partial: bool = False  # each task reduces into a copy of its own, and these lie `size` apart
    version: int = 0  # how often the variable has been assigned so far


INDEX = Buffer(np.dtype("uint8"), 1 << 62)  # it starts at address 0, and an element's value is its address


class View(NamedTuple):
    """Where each index of some shape lies in a buffer, counted in elements."""

    buffer: Buffer
    offset: int
    strides: Shape
    reach: int = 0  # how far beyond that place an access may go, as a gather's does
    version: int = 0

    def span(self, shape: Shape) -> tuple[int, int]:
        """The first and the last element that it touches."""
        ends = [stride * (length - 1) for stride, length in zip(self.strides, shape, strict=True)]
        return self.offset + sum(e for e in ends if e < 0), self.offset + sum(e for e in ends if e > 0) + self.reach


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Expression:
    """A function of other expressions; or a view's element, which an argument may shift; or a number."""

    dtype: np.dtype
    function: Function | None = None
    arguments: tuple["Expression", ...] = ()
    view: View | None = None
    number: float = 0


def walk(roots: Iterable[Expression]) -> list[Expression]:
    """Each expression once, after its arguments."""
    found: dict[Expression, None] = {}

    def visit(each: Expression) -> None:
        if each not in found:
            for argument in each.arguments:
                visit(argument)
            found[each] = None

    for root in roots:
        visit(root)
    return list(found)


def with_views(root: Expression, change: Callable[[View], View]) -> Expression:
    new: dict[Expression, Expression] = {}
    for each in walk([root]):
        arguments = tuple(new[argument] for argument in each.arguments)
        new[each] = Expression(each.dtype, each.function, arguments, each.view and change(each.view), each.number)
    return new[root]


def substituted(root: Expression, values: dict[View, Expression]) -> Expression:
    """With these in the place of the elements of their views."""
    new: dict[Expression, Expression] = {}
    for each in walk([root]):
        arguments = tuple(new[argument] for argument in each.arguments)
        same = each if arguments == each.arguments else dataclasses.replace(each, arguments=arguments)
        new[each] = values.get(each.view, same) if each.view else same
    return new[root]


def identity_of(tensor: "Tensor") -> Hashable:
    """Tensors with the same identity have the same elements."""
    found = walk([tensor.expression])
    numbers = {each: number for number, each in enumerate(found)}
    return tensor.shape, *((e.dtype, e.function, e.view, repr(e.number), *map(numbers.get, e.arguments)) for e in found)


def contiguous(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _binary(function: Function, dtype: np.dtype | None = None) -> Callable[["Tensor", Operand], "Tensor"]:
    return lambda self, other: apply(function, self, other, dtype=dtype)


def _reflected(function: Function) -> Callable[["Tensor", Operand], "Tensor"]:
    return lambda self, other: apply(function, other, self)


class Tensor:
    """`Builder.store` replaces the expression by a view of the result, for all who hold the tensor."""

    def __init__(self, shape: Sequence[int], expression: Expression) -> None:
        self.shape, self.dtype, self.expression = tuple(shape), expression.dtype, expression

    __add__, __sub__, __mul__ = _binary(operator.add), _binary(operator.sub), _binary(operator.mul)
    __truediv__, __and__, __or__ = _binary(operator.truediv), _binary(operator.and_), _binary(operator.or_)
    __radd__, __rmul__ = _reflected(operator.add), _reflected(operator.mul)
    __rsub__, __rtruediv__ = _reflected(operator.sub), _reflected(operator.truediv)
    __lt__, __ge__, equals = _binary(operator.lt, BOOL), _binary(operator.ge, BOOL), _binary(Register.equals, BOOL)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def view(self) -> View | None:
        """Its place in memory, if it has one."""
        each = self.expression
        return each.view if each.view and not each.arguments and each.view.buffer is not INDEX else None

    @property
    def views(self) -> list[View]:
        return [each.view for each in walk([self.expression]) if each.view]

    @property
    def number(self) -> float | None:
        """The value of all elements, if that is known."""
        each = self.expression
        return None if each.view or each.function else each.number

    @property
    def array(self) -> np.ndarray | None:
        """Its elements, if they are known."""
        if self.number is not None or not self.size:
            return np.broadcast_to(self.dtype.type(self.number or 0), self.shape)
        if not (view := self.view) or view.buffer.data is None:
            return None
        strides = [stride * self.dtype.itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(view.buffer.data[view.offset :], self.shape, strides)

    @property
    def integers(self) -> list[int]:
        if (array := self.array) is None:
            raise Unsupported("a shape or an axis depends on data")
        return list(map(int, array.flat))

    def axis(self, number: int) -> int:
        return np.lib.array_utils.normalize_axis_index(number, self.rank)

    def cast(self, dtype: np.dtype) -> "Tensor":
        return self if dtype == self.dtype else apply(_caster(dtype), self, dtype=dtype)

    def indexed(self, axes: Sequence[tuple[int, dict[int, int]]], start: Sequence[int] = ()) -> "Tensor":
        """For each new axis: its length, and how far one step along it moves along each old axis."""

        def change(view: View) -> View:
            strides = [sum(view.strides[old] * step for old, step in steps.items()) * (n > 1) for n, steps in axes]
            offset = view.offset + sum(map(operator.mul, view.strides, start))
            return View(view.buffer, offset, tuple(strides), view.reach, view.version)

        return Tensor([length for length, _ in axes], with_views(self.expression, change))

    def transposed(self, order: Sequence[int]) -> "Tensor":
        if sorted(order := list(map(self.axis, order))) != list(range(self.rank)):
            raise Unsupported("not a permutation")
        return self if order == sorted(order) else self.indexed([(self.shape[axis], {axis: 1}) for axis in order])

    def moved(self, axis: int, place: int) -> "Tensor":
        order = [each for each in range(self.rank) if each != self.axis(axis)]
        return self.transposed([*order[: self.axis(place)], axis, *order[self.axis(place) :]])

    def broadcast(self, shape: Sequence[int]) -> "Tensor":
        if tuple(shape) == self.shape:
            return self
        if np.broadcast_shapes(shape, self.shape) != tuple(shape):
            raise Unsupported("the shapes do not fit")
        old = range(self.rank - len(shape), self.rank)
        return self.indexed(
            [(n, {i: 1} if i >= 0 and self.shape[i] > 1 else {}) for i, n in zip(old, shape, strict=True)]
        )

    def __getitem__(self, key: "Index | tuple[Index, ...]") -> "Tensor":
        """NumPy's basic indexing."""
        items = list(key) if isinstance(key, tuple) else [key]
        place = items.index(...) if ... in items else len(items)
        items[place : place + 1] = [slice(None)] * (self.rank - sum(each not in (None, ...) for each in items))
        axes: list[tuple[int, dict[int, int]]] = []
        start: list[int] = []
        for each in items:
            if each is None:
                axes.append((1, {}))
                continue
            assert each is not ...
            if len(start) == self.rank or (isinstance(each, int) and max(each, ~each) >= self.shape[len(start)]):
                raise Unsupported("an index is out of range")
            chosen = range(self.shape[len(start)])[each]
            axes += [(len(chosen), {len(start): chosen.step})] if isinstance(chosen, range) else []
            start.append(chosen.start if isinstance(chosen, range) else chosen)
        return self.indexed(axes, start)

    def narrowed(self, axis: int, start: int, length: int) -> "Tensor":
        if not 0 <= start <= start + length <= self.shape[axis]:
            raise Unsupported("a slice is out of range")
        return self[(*[slice(None)] * self.axis(axis), slice(start, start + length))]

    def reshaped(self, shape: Sequence[int]) -> "Tensor | None":
        """None if its views cannot take that shape."""
        if math.prod(shape) != self.size:
            raise Unsupported("the sizes differ")
        if tuple(shape) == self.shape or not self.size:
            return self if self.size else full(shape, 0, self.dtype)
        old = [(length, axis, 1) for length, axis in merged_axes(self.shape, [each.strides for each in self.views])]
        views: list[tuple[int, dict[int, int]]] = []
        for length in reversed(shape):
            if length > 1 and old[-1][0] % length:
                return None
            if length == 1:
                views.append((1, {}))
                continue
            left, axis, step = old.pop()
            views.append((length, {axis: step}))
            old += [(left // length, axis, step * length)] * (left > length)
        return self.indexed(views[::-1])


def merged_axes(shape: Shape, strides: Sequence[Shape], kinds: Sequence[object] = ()) -> list[tuple[int, int]]:
    """Joins neighbouring axes of one kind along which all strides are even. Gives each run's length and last axis."""
    found: list[tuple[int, int]] = []
    for axis, length in enumerate(shape):
        outer, previous = found[-1] if found else (1, -1)
        is_alike = found and (not kinds or kinds[previous] == kinds[axis])
        if length > 1 and is_alike and all(each[previous] == each[axis] * length for each in strides):
            found[-1] = outer * length, axis
        elif length > 1:
            found.append((length, axis))
    return found


def of_buffer(buffer: Buffer, shape: Sequence[int]) -> Tensor:
    strides = tuple(stride * (length > 1) for stride, length in zip(contiguous(shape), shape, strict=True))
    return Tensor(shape, Expression(buffer.dtype, view=View(buffer, 0, strides, 0, buffer.version)))


def empty(shape: Sequence[int], dtype: np.dtype) -> Tensor:
    return of_buffer(Buffer(dtype, math.prod(shape)), shape)


def full(shape: Sequence[int], number: float, dtype: np.dtype) -> Tensor:
    return Tensor(shape, Expression(dtype, number=number))


def constant(values: ArrayLike) -> Tensor:
    array = np.asarray(values)
    flat = np.ascontiguousarray(array.reshape(-1))
    if not flat.size or flat.tobytes() == flat[:1].tobytes() * flat.size:
        return full(array.shape, flat[0].item() if flat.size else 0, array.dtype)
    return of_buffer(Buffer(array.dtype, flat.size, flat), array.shape)


def iota(length: int) -> Tensor:
    return Tensor([length], Expression(LONG, view=View(INDEX, 0, (int(length > 1),))))


def apply(function: Function, *operands: Operand, dtype: np.dtype | None = None) -> Tensor:
    """`function` gets a register for each operand. Numbers take the type of the last tensor, and so does the result."""
    given = [each for each in operands if isinstance(each, Tensor)]
    shapes, like = {each.shape for each in given}, given[-1].dtype
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else given[0].shape
    arguments = (each.broadcast(shape) if isinstance(each, Tensor) else full((), each, like) for each in operands)
    return Tensor(shape, Expression(dtype or like, function, tuple(each.expression for each in arguments)))


def where(condition: Tensor, chosen: Operand, other: Operand) -> Tensor:
    return apply(assembly.where, condition, chosen, other)


def gathered(table: Tensor, axis: int, indices: Tensor) -> Tensor:
    """For a stored table: its elements with `indices` in the place of the index along `axis`, which must be valid.

    The indices are broadcast against the table without that axis.
    """
    first = table[(*[slice(None)] * axis, 0)]
    first = first.broadcast(shape := np.broadcast_shapes(first.shape, indices.shape))
    assert table.view and first.view
    if (stride := table.view.strides[axis]) < 0:
        raise Unsupported("the table is reversed")
    view = first.view._replace(reach=stride * (table.shape[axis] - 1))
    return Tensor(
        shape, Expression(table.dtype, None, ((indices.cast(LONG) * stride).broadcast(shape).expression,), view)
    )


@functools.cache
def _caster(dtype: np.dtype) -> Function:
    return lambda register: register.cast(dtype)
