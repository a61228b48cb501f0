"""Turns lazy tensors into loops: stores, reductions and assignments. Neighbours with one shape become one loop."""

import functools
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from tfpar.compiler.native import tensors
from tfpar.compiler.native.statements import Combine, Loop, Statement, Store
from tfpar.compiler.native.tensors import Buffer, Expression, Operand, Shape, Tensor, View

_LOOK_BACK = 6  # statements, for a loop to merge with
_MOST_EXPRESSIONS, _MOST_BUFFERS = 120, 12  # in a merged loop
_MOST_ADDED = 4  # partial sums that their users add up themselves
_STAGED_FOR = 16  # statements
_LEAST_TO_SHARE = 1 << 12  # elements of a reduction over the batch


class Builder:
    def __init__(self, threads: int, lanes: int, trains: bool) -> None:
        self.threads, self.lanes, self.trains = threads, lanes, trains
        self.statements: list[Statement] = []
        self.packed: dict[object, Tensor] = {}  # copies and products of weights, which products share
        self.lookups: dict[Buffer, tuple[Tensor, Tensor]] = {}  # for gathered rows: their table, and their indices
        self.scattered: set[Buffer] = set()  # variables whose latest scatter is a kernel
        self._overwrites: dict[tuple[Buffer, int], Statement] = {}  # what ended each version of a variable
        self._staged: dict[object, tuple[int, Tensor]] = {}
        self._kept: dict[tuple[Buffer, int], Buffer] = {}

    def copy(self, tensor: Tensor) -> Tensor:
        self.write(result := tensors.empty(tensor.shape, tensor.dtype), tensor)
        return result

    def store(self, tensor: Tensor) -> Tensor:
        """Computes it now, unless it is in memory, so that no user computes it again."""
        if not tensor.view:
            tensor.expression = self.copy(tensor).expression
        return tensor

    def staged(self, tensor: Tensor) -> Tensor:
        """In memory for a kernel that follows. Much later users compute it again, rather than have it kept."""
        if tensor.view:
            return Tensor(tensor.shape, tensors.with_views(tensor.expression, self.current))
        order = memory_order(tensor)
        upright = tensor.transposed(order)
        when, copy = self._staged.get(key := tensors.identity_of(upright), (0, None))
        if copy is None or when < len(self.statements) - _STAGED_FOR:
            self._staged[key] = _, copy = len(self.statements), self.copy(upright)
        return copy.transposed(np.argsort(order).tolist())

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        result = tensor.reshaped(shape) or self.copy(tensor).reshaped(shape)
        assert result
        return result

    def write(self, place: Tensor, value: Operand) -> None:
        value = value if isinstance(value, Tensor) else tensors.full((), value, place.dtype)
        self.write_all([(place, value.broadcast(place.shape))])

    def write_all(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """In one loop, which computes once what the values share. All have one shape."""
        shape = pairs[0][0].shape
        self._add(shape, "b" * len(shape), [Store(_view_of(place), value.expression) for place, value in pairs])

    def pad(self, tensor: Tensor, widths: Sequence[Sequence[int]], filler: Operand = 0) -> Tensor:
        """A negative width crops."""
        for axis, (before, after) in enumerate(widths):
            tensor = tensor.narrowed(axis, max(0, -before), tensor.shape[axis] + min(0, before) + min(0, after))
        widths = [(max(0, before), max(0, after)) for before, after in widths]
        if not any(map(any, widths)):
            return tensor
        inner = result = tensors.empty([n + sum(w) for n, w in zip(tensor.shape, widths, strict=True)], tensor.dtype)
        for axis, (before, after) in enumerate(widths):
            self.write(inner.narrowed(axis, 0, before), filler)
            self.write(inner.narrowed(axis, inner.shape[axis] - after, after), filler)
            inner = inner.narrowed(axis, before, tensor.shape[axis])
        self.write(inner, tensor)
        return result

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        axis, start = parts[0].axis(axis), 0
        if len({(*each.shape[:axis], *each.shape[axis + 1 :], each.rank) for each in parts}) > 1:
            raise tensors.Unsupported("the shapes do not fit")
        shape = [*parts[0].shape[:axis], sum(each.shape[axis] for each in parts), *parts[0].shape[axis + 1 :]]
        result = tensors.empty(shape, parts[0].dtype)
        for each in parts:
            self.write(result.narrowed(axis, start, each.shape[axis]), each)
            start += each.shape[axis]
        return result

    def reduce(
        self, tensor: Tensor, axes: Collection[int], combine: Combine = "sum", into: Tensor | None = None
    ) -> Tensor:
        """The reduced axes stay, with length 1. Over the batch, each task first reduces its own rows."""
        axes = {axis for axis in map(tensor.axis, axes) if tensor.shape[axis] != 1}
        if not tensor.size:
            raise tensors.Unsupported("there is nothing to reduce")
        if not axes:
            if into:
                self.write(into, tensor)
            return into or tensor
        shape = [1 if axis in axes else length for axis, length in enumerate(tensor.shape)]
        first = next(axis for axis, length in enumerate(tensor.shape) if length > 1)
        is_shared = first in axes and tensor.size >= max(_LEAST_TO_SHARE, 4 * self.threads * math.prod(shape))
        place = into or tensors.empty(shape, tensor.dtype)
        place = self.partials(shape, tensor.dtype) if is_shared and not into else place[None]
        store = Store(_view_of(place[0].broadcast(tensor.shape)), tensor.expression, combine)
        self._add(tensor.shape, "".join("bk"[axis in axes] for axis in range(tensor.rank)), [store])
        return self.combined(place, combine) if is_shared and not into else place[0]

    def partials(self, shape: Sequence[int], dtype: np.dtype) -> Tensor:
        """A tensor for each task to reduce into, along a new first axis."""
        size = math.ceil(math.prod(shape) / 16) * 16  # no two share a line of the cache
        flat = tensors.of_buffer(Buffer(dtype, size, is_partial=True), [self.threads, size])
        return self.reshape(flat[:, : math.prod(shape)], [self.threads, *shape])

    def combined(self, partials: Tensor, combine: Combine = "sum") -> Tensor:
        if combine != "sum" or partials.shape[0] > _MOST_ADDED:
            return self.reduce(partials, [0], combine, tensors.empty([1, *partials.shape[1:]], partials.dtype))[0]
        return sum((partials[task] for task in range(1, partials.shape[0])), partials[0])

    def scatter(self, table: Tensor, indices: Tensor, rows: Tensor, adds: bool) -> None:
        """Sets or adds to rows of a stored table, one after another. The indices are valid, and broadcast to `rows`."""
        places = tensors.gathered(table, 0, indices).broadcast(rows.shape).expression
        assert places.view
        buffer = places.view.buffer
        rows = self.copy(rows) if any(each.buffer is buffer for each in rows.views) else rows
        store = Store(places.view, rows.expression, "sum" if adds else None, places.arguments[0])
        loop = self._add(rows.shape, "k" * rows.rank, [store])
        self.overwrite(buffer, loop if buffer.is_variable else None)

    def check(self, is_faulty: Tensor, message: str) -> None:
        """Ends the step with an error, before any later assignment, if an element is true."""
        if is_faulty.size:
            fault = tensors.with_views(is_faulty.expression, self.current), message
            self.statements.append(Loop(is_faulty.shape, "b" * is_faulty.rank, [], fault))

    def assign(self, variable: Buffer, value: Tensor) -> None:
        own = _view_of(tensors.of_buffer(variable, value.shape))
        if any(each.buffer is variable and each.version == own.version and each != own for each in value.views):
            value = self.copy(value)  # an element would be read after it was written
        store = Store(own._replace(version=own.version + 1), value.expression)
        self.overwrite(variable, self._add(value.shape, "b" * value.rank, [store]))

    def assign_all(self, values: dict[Buffer, Tensor], guard: Tensor) -> None:
        """At once. Each element may need only those in its own place, and changes only where `guard` is true."""
        shape, stores = next(iter(values.values())).shape, []
        for variable, value in values.items():
            place = _view_of(tensors.of_buffer(variable, shape))._replace(version=variable.version + 1)
            stores.append(Store(place, tensors.with_views(value.expression, self.current)))
        condition = tensors.with_views(guard.broadcast(shape).expression, self.current)
        self.statements.append(loop := Loop(shape, "b" * len(shape), stores, guard=condition))
        for variable in values:
            self.overwrite(variable, loop)

    def overwrite(self, variable: Buffer, statement: Statement | None) -> None:
        if statement:
            self._overwrites[variable, variable.version] = statement
            variable.version += 1

    def current(self, view: View) -> View:
        """A lazy tensor may outlive the value of a variable that it reads. That value is then copied in time."""
        variable, key = view.buffer, (view.buffer, view.version)
        if view.version == variable.version:
            return view
        if key not in self._kept:
            self._kept[key] = kept = Buffer(variable.dtype, variable.size)
            old = Expression(variable.dtype, view=View(variable, 0, (1,), 0, view.version))
            copy = Loop((variable.size,), "b", [Store(View(kept, 0, (1,)), old)])
            writer = self._overwrites[key]
            self.statements.insert(self.statements.index(writer), copy)
        return view._replace(buffer=self._kept[key], version=0)

    def _add(self, shape: Shape, kinds: str, stores: list[Store]) -> Loop | None:
        if not math.prod(shape):
            return None
        loop = Loop(shape, kinds, stores)
        if any(each.view and each.view.version != each.view.buffer.version for each in loop.expressions):
            fresh = functools.partial(tensors.with_views, change=self.current)
            stores = [each._replace(value=fresh(each.value), shift=each.shift and fresh(each.shift)) for each in stores]
            loop = Loop(shape, kinds, stores)
        self.statements.append(loop)
        while earlier := self._partner(loop):
            self.statements[-2 * _LOOK_BACK :] = (
                each for each in self.statements[-2 * _LOOK_BACK :] if each is not loop
            )
            earlier.absorb(loop)
            for view in (store.view for store in loop.stores if store.view.buffer.is_variable):
                self._overwrites[view.buffer, view.version - 1] = earlier
            loop = earlier
        return loop

    def _partner(self, loop: Loop) -> Loop | None:
        """A recent loop that this one can join, without passing one that it depends on."""
        recent = self.statements[: -2 * _LOOK_BACK - 1 : -1]
        for earlier in list(itertools.dropwhile(lambda each: each is not loop, recent))[1 : _LOOK_BACK + 1]:
            if not isinstance(earlier, Loop) or earlier.fault:
                break
            if _may_merge(earlier, loop):
                return earlier
            if _conflicts(earlier, loop):
                break
        return None


def _view_of(tensor: Tensor) -> View:
    assert tensor.view
    return tensor.view


def memory_order(tensor: Tensor) -> list[int]:
    """Its axes, from the outermost in the largest of its views."""
    largest = max(
        tensor.views, key=lambda view: (sum(map(bool, view.strides)), view.buffer is not tensors.INDEX), default=None
    )
    if not largest or any(
        not stride and length > 1 for stride, length in zip(largest.strides, tensor.shape, strict=True)
    ):
        return list(range(tensor.rank))
    return sorted(
        range(tensor.rank), key=lambda axis: -abs(largest.strides[axis]) if tensor.shape[axis] > 1 else -math.inf
    )


def _conflicts(first: Loop, second: Loop) -> list[tuple[View, View]]:
    pairs = ((a, b) for a in first.accesses for b in second.accesses if a.view.buffer is b.view.buffer)
    return [(a.view, b.view) for a, b in pairs if a.writes or b.writes]


def _may_merge(first: Loop, second: Loop) -> bool:
    """Each index must need from the first loop only what that did at the same index."""
    stores, kinds = [*first.stores, *second.stores], {each.kinds for each in (first, second) if "k" in each.kinds}
    if (
        first.shape != second.shape
        or first.fault
        or first.guard
        or len(kinds) > 1
        or any(each.shift for each in stores)
    ):
        return False
    buffers = [{each.view.buffer for each in loop.accesses} for loop in (first, second)]
    if len(first.expressions) + len(second.expressions) > _MOST_EXPRESSIONS or len(set.union(*buffers)) > _MOST_BUFFERS:
        return False
    written = [{each.view.buffer for each in loop.stores} for loop in (first, second)]
    reduced = {each.view.buffer for each in stores if each.combine}
    for a, b in _conflicts(first, second):
        if a.buffer in written[0] & written[1]:  # parts of one result do not overlap
            is_safe = not a.buffer.is_variable and all(e.writes for e in second.accesses if e.view.buffer is a.buffer)
        else:
            is_safe = a[:4] == b[:4] and a.buffer not in reduced
        if not is_safe:
            return False
    large = {each.view.buffer for each in second.accesses if each.view.buffer.size >= math.prod(second.shape)}
    return not large.isdisjoint(buffers[0] - {tensors.INDEX})
