"""The machine code of one block of a `Loop`."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from tfpar.compiler.native.machine import functions
from tfpar.compiler.native.machine.assembly import BOOL, LONG, Code, Register, Variable, where
from tfpar.compiler.native.statements import Axes, Combine, Loop, Store
from tfpar.compiler.native.tensors import INDEX, Buffer, Expression, View

Position = dict[int, "Register | int"]  # an index for some axes
_MOST_UNROLLED = 9
_LONGEST_RUN = 64  # of a sum over rows in registers. Longer ones would stride through too much of the cache.


def bases(loop: Loop) -> list[View]:
    """A kernel gets the address of each of these. Its other views lie at a fixed distance from one of them."""
    return list(_bases(loop).values())


def signature(loop: Loop, units: int) -> Hashable:
    """Blocks with equal signatures have the same code."""
    axes, found = loop.block(units), _bases(loop)
    numbers, places = {each: n for n, each in enumerate(loop.expressions)}, {key: n for n, key in enumerate(found)}

    def described(view: View) -> Hashable:
        strides, key = tuple(view.strides[axis] for _, axis in axes), (view.buffer, loop.step(view))
        place = (places[key], view.offset - found[key].offset) if key in found else ()
        return *place, strides, view.buffer is INDEX, view.buffer.is_partial, view.reach, view.version

    return (
        tuple((length, loop.kinds[axis]) for length, axis in axes),
        tuple(
            (e.dtype, e.function, repr(e.number), e.view and described(e.view), *map(numbers.get, e.arguments))
            for e in loop.expressions
        ),
        tuple((described(s.view), s.combine, numbers[s.value], s.shift and numbers[s.shift]) for s in loop.stores),
        loop.fault and numbers[loop.fault[0]],
        loop.guard and numbers[loop.guard],
        loop.flag and described(loop.flag),
    )


def identity(combine: Combine, dtype: np.dtype) -> float:
    if combine == "sum" or dtype == BOOL:
        return combine == "min"
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if combine == "max" else high


def generate(loop: Loop, units: int, lanes: int) -> Code:
    """The function takes an array with the addresses of the `bases`, and returns 1 for a fault."""
    return _Writer(loop, units, lanes).code


def _bases(loop: Loop) -> dict[tuple[Buffer, int], View]:
    found: dict[tuple[Buffer, int], View] = {}
    for view, _ in loop.accesses:
        found.setdefault((view.buffer, loop.step(view)), view)
    return found


def _combined(combine: Combine, a: Register, b: Register) -> Register:
    if combine == "sum":
        return a + b
    extreme = (functions.maximum if combine == "max" else functions.minimum)(a, b)
    return where(b.differs(b), b, extreme) if a.dtype.kind == "f" else extreme


class _Writer:
    """The axes are looped over in their order, with two exceptions. One becomes the lanes of vectors, and is moved
    behind the others. The reduced axes that then come last, or just before it, run innermost, summing in registers.
    """

    def __init__(self, loop: Loop, units: int, lanes: int) -> None:
        self._loop, self.code = loop, Code(1)
        self._addresses = {
            key: (self.code.load(LONG, self.code.arguments[0], index), view.offset)
            for index, (key, view) in enumerate(_bases(loop).items())
        }
        self._written = {store.view.buffer for store in loop.stores}
        self._reductions = [store for store in loop.stores if store.combine and not store.shift]
        axes = self._merged([each for each in loop.block(units) if each[0] > 1])
        self._length, self._axis = vector = max(reversed(axes), key=self._suitability, default=(1, -1))
        if any(store.shift and store.view.strides[self._axis : self._axis + 1] != (1,) for store in loop.stores):
            self._length, self._axis = vector = 1, -1  # two lanes might add to one place
        self._is_reduced = self._axis >= 0 and loop.kinds[self._axis] == "k" and bool(self._reductions)
        self._outer, self._inner = [each for each in axes if each != vector], Axes()
        while self._reductions and self._outer and loop.kinds[self._outer[-1][1]] == "k":
            self._inner.insert(0, self._outer.pop())
        self._runs = 1
        if self._inner and not self._outer and not self._is_reduced:  # a sum over many rows
            *self._outer, (length, axis) = self._inner
            run = max(each for each in range(1, _LONGEST_RUN + 1) if length % each == 0)
            self._inner, self._runs = [(run, axis)], length // run
        size, widest = len(loop.expressions), max(each.dtype.itemsize for each in loop.expressions)
        self._lanes = lanes * (4 if self._reductions and size < 12 and widest < 8 else 2 if size < 40 else 1)
        self._write()

    def _merged(self, axes: Axes) -> Axes:
        """A block can be even where the entire loop is not."""
        found: Axes = []
        views, kinds = [each.view for each in self._loop.accesses], self._loop.kinds
        for length, axis in axes:
            previous = found[-1][1] if found else axis
            is_even = all(view.strides[previous] == view.strides[axis] * length for view in views)
            if found and is_even and kinds[previous] == kinds[axis]:
                length *= found.pop()[0]
            found.append((length, axis))
        return found

    def _suitability(self, candidate: tuple[int, int]) -> float:
        """Less the cycles for each element, if this axis is the vectors'."""
        length, axis = candidate
        lanes, loop = min(length, 8), self._loop
        scattered = sum(
            1 + each.writes for each in loop.accesses if each.view.strides[axis] not in (0, 1, each.view.reach + 1)
        )
        return -((len(loop.expressions) + 2) / lanes / 2 + scattered * (lanes > 1))

    def _write(self) -> None:
        loop = self._loop
        if loop.flag:
            with self.code.when(~self._load(loop.flag, {}, 1)):
                self.code.finish()
        adds = loop.has_partials or self._runs > 1 or any(loop.kinds[axis] == "k" for _, axis in self._outer)
        for store in (each for each in self._reductions if adds and not each.view.buffer.is_partial):
            for position in self._positions([each for each in self._outer if loop.kinds[each[1]] != "k"], {}):
                for start, lanes in [(0, 1)] if self._is_reduced else self._vectors():
                    self._store(store.view, self._identity(store, lanes), position | {self._axis: start}, lanes)
        for outer in self._positions(self._outer, {}):
            for run in self.code.range(self._runs):
                if self._is_reduced:
                    self._finish(self._along_vectors(outer), outer, 1, adds)
                    continue
                for start, lanes in self._vectors():
                    position, totals = outer | {self._axis: start}, self._totals(lanes)
                    for inner in self._positions(self._inner, position):
                        if self._runs > 1:
                            inner[self._inner[0][1]] += run * self._inner[0][0]
                        self._body(inner, lanes, totals)
                    self._finish([each.value for each in totals], position, lanes, adds)

    def _along_vectors(self, outer: Position) -> list[Register]:
        widths = {min(self._lanes, self._length), self._length % self._lanes} - {0}
        totals = {lanes: self._totals(lanes) for lanes in sorted(widths)}
        for position in self._positions(self._inner, outer):
            for start, lanes in self._vectors():
                self._body(position | {self._axis: start}, lanes, totals[lanes])
        found = []
        for store, vectors in zip(self._reductions, zip(*totals.values(), strict=True), strict=True):
            combine = functools.partial(_combined, store.combine or "sum")
            found.append(functools.reduce(combine, (_across_lanes(each.value, combine) for each in vectors)))
        return found

    def _positions(self, axes: Axes, known: Position) -> Iterator[Position]:
        if not axes:
            yield dict(known)
            return
        is_short = axes == self._inner[-len(axes) :] and math.prod(n for n, _ in self._inner) <= _MOST_UNROLLED
        for index in range(axes[0][0]) if is_short else self.code.range(axes[0][0]):
            yield from self._positions(axes[1:], known | {axes[0][1]: index})

    def _vectors(self) -> Iterator[tuple["Register | int", int]]:
        """The start and the lanes of each."""
        count, rest = divmod(self._length, self._lanes)
        yield from ((index * self._lanes, self._lanes) for index in self.code.range(count))
        yield from [(count * self._lanes, rest)] * bool(rest)

    def _identity(self, store: Store, lanes: int) -> Register:
        return self.code.constant(identity(store.combine or "sum", store.value.dtype), store.value.dtype, lanes)

    def _totals(self, lanes: int) -> list[Variable]:
        return [Variable(self._identity(store, lanes)) for store in self._reductions]

    def _finish(self, totals: list[Register], position: Position, lanes: int, adds: bool) -> None:
        for store, total in zip(self._reductions, totals, strict=True):
            if adds:
                total = _combined(store.combine or "sum", self._load(store.view, position, lanes), total)
            self._store(store.view, total, position, lanes)

    def _body(self, position: Position, lanes: int, totals: list[Variable]) -> None:
        known: dict[Expression | View, Register] = {}

        def value(each: Expression) -> Register:
            if each not in known:
                arguments = list(map(value, each.arguments))
                if each.function:
                    known[each] = each.function(*arguments)
                elif each.view is None:
                    known[each] = self.code.constant(each.number, each.dtype)
                elif each.view in known and not arguments:
                    known[each] = known[each.view]
                else:
                    known[each] = self._load(each.view, position, lanes, *arguments)
            return known[each]

        if guard := self._loop.guard:
            with self.code.when(_across_lanes(value(guard), operator.or_)):
                for view, new in [(store.view, value(store.value)) for store in self._loop.stores]:
                    self._store(view, new, position, lanes)
            return
        remaining = iter(totals)
        for store in self._loop.stores:
            if store.shift:
                shift, total = value(store.shift), value(store.value)
                total = self._load(store.view, position, lanes, shift) + total if store.combine else total
                self._store(store.view, total, position, lanes, shift)
            elif not store.combine:
                self._store(store.view, known.setdefault(store.view, value(store.value)), position, lanes)
            elif store.value.function is operator.mul and store.combine == "sum" and store.value.dtype.kind == "f":
                (a, b), sums = map(value, store.value.arguments), next(remaining)
                sums.value = a.call("fma", b, sums.value)
            else:
                sums = next(remaining)
                sums.value = _combined(store.combine, sums.value, value(store.value).spread(lanes))
        if self._loop.fault:
            with self.code.when(_across_lanes(value(self._loop.fault[0]), operator.or_)):
                self.code.finish(1)

    def _place(self, view: View, position: Position, shift: "Register | int") -> tuple[Register, Register, int]:
        """The address of the view's base, the index of the first lane from there, and the stride of the lanes."""
        address, offset = self._addresses[view.buffer, self._loop.step(view)]
        terms = [index * view.strides[axis] for axis, index in position.items() if axis >= 0 and view.strides[axis]]
        fixed = view.offset - offset + sum(each for each in terms if isinstance(each, int))
        index = sum((each for each in (*terms, shift) if isinstance(each, Register)), self.code.constant(0)) + fixed
        return address, index, view.strides[self._axis] if self._axis >= 0 else 0

    def _load(self, view: View, position: Position, lanes: int, shift: "Register | int" = 0) -> Register:
        address, index, stride = self._place(view, position, shift)
        dtype, how = view.buffer.dtype, "" if view.buffer in self._written else "invariant"
        if view.buffer is INDEX or index.lanes > 1:
            index += self.code.vector([lane * stride for lane in range(lanes)]) if stride and lanes > 1 else 0
            return address + index if view.buffer is INDEX else self.code.load(dtype, address, index, 1, how)
        if stride in (0, 1) or lanes == 1:
            return self.code.load(dtype, address, index, lanes if stride else 1, how)
        return self.code.joined([self.code.load(dtype, address, index + n * stride, 1, how) for n in range(lanes)])

    def _store(self, view: View, value: Register, position: Position, lanes: int, shift: "Register | int" = 0) -> None:
        """A function may give several numbers for each lane. The view then reaches over them."""
        address, index, stride = self._place(view, position, shift)
        if stride == 1 or lanes == 1 or value.lanes == stride * lanes:
            self.code.store(value if value.lanes > lanes else value.spread(lanes), address, index)
            return
        for lane in range(lanes):
            self.code.store(value.shuffled([lane]) if value.lanes > 1 else value, address, index + lane * stride)


def _across_lanes(vector: Register, combine: Callable[[Register, Register], Register]) -> Register:
    if vector.lanes == 1:
        return vector
    half = vector.lanes // 2
    total = _across_lanes(combine(vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half))), combine)
    return combine(total, vector.shuffled([2 * half])) if vector.lanes % 2 else total
