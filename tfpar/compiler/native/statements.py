"""What a step consists of once it is lowered: loops, matrix products, and the ops that are left to TensorFlow."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.native import tensors
from tfpar.compiler.native.tensors import Buffer, Expression, Shape, View

Combine: TypeAlias = Literal["sum", "max", "min"]
Axes: TypeAlias = list[tuple[int, int]]  # as `merged_axes` gives them
_LEAST_BALANCE = 0.85


class Access(NamedTuple):
    view: View
    writes: bool


def balance(units: int, threads: int) -> float:
    """The fraction of the time that threads are busy if they share so many equal units of work."""
    return units / (threads * math.ceil(units / threads))


class Kernel:
    """A statement that runs as machine code. Blocks of one of its axes can run apart, and on any thread."""

    shape: Shape
    accesses: list[Access]
    kinds: str  # a letter for each axis: "k" if it is reduced
    cycles: float  # an estimate, for one core
    axis: int | None = None  # the last of the run of axes that is split
    units: int = 1  # the length of that run
    flag: View | None = None  # it runs only if that is set

    def flagged(self, flag: Buffer) -> Self:
        new = copy.copy(self)
        new.flag = View(flag, 0, (0,) * len(self.shape))
        new.accesses = [*self.accesses, Access(new.flag, False)]
        return new

    @property
    def has_partials(self) -> bool:
        return any(each.view.buffer.is_partial and each.writes for each in self.accesses)

    @functools.cached_property
    def axes(self) -> Axes:
        return tensors.merged_axes(self.shape, [each.view.strides for each in self.accesses], self.kinds)

    def split(self, threads: int, allows: Callable[[str], bool]) -> None:
        """Takes the outermost axis that keeps the threads busy, which for most statements is that of the batch."""
        allowed = [(units, axis) for units, axis in self.axes if allows(self.kinds[axis])]
        if allowed:
            self.units, self.axis = max(allowed, key=lambda each: min(balance(each[0], threads), _LEAST_BALANCE))

    def block(self, units: int) -> Axes:
        return [(units if axis == self.axis else length, axis) for length, axis in self.axes]

    def step(self, view: View) -> int:
        """How far the view moves with each unit."""
        return 0 if self.axis is None else view.strides[self.axis]

    def span(self, view: View, units: int) -> tuple[int, int]:
        """The first and the last element that the first block touches."""
        axes = self.block(units)
        return view._replace(strides=tuple(view.strides[a] for _, a in axes)).span(tuple(n for n, _ in axes))


class Store(NamedTuple):
    view: View
    value: Expression
    combine: Combine | None = None  # over the loop's reduced axes
    shift: Expression | None = None  # is added to the place, as in a scatter. With `combine`, it adds to what is there.


@dataclasses.dataclass(eq=False)
class Loop(Kernel):
    """For each index of `shape`, makes the stores in their order. With `fault`, it fails where the value is true.

    Where `guard` is false, the stores would change nothing, and may be skipped.
    """

    shape: Shape
    kinds: str
    stores: list[Store]
    fault: tuple[Expression, str] | None = None
    guard: Expression | None = None

    @functools.cached_property
    def expressions(self) -> list[Expression]:
        roots = [each for store in self.stores for each in (store.value, store.shift) if each]
        return tensors.walk([*roots, *(self.fault or ())[:1], *filter(None, [self.guard])])

    @functools.cached_property
    def accesses(self) -> list[Access]:  # type: ignore[override]
        """What it loads after it has stored it comes from a register."""
        stored = {store.view for store in self.stores if not store.shift}
        loads = [Access(each.view, False) for each in self.expressions if each.view and each.view not in stored]
        return list(dict.fromkeys([*loads, *(Access(store.view, True) for store in self.stores)]))

    def absorb(self, later: "Loop") -> None:
        self.kinds, self.stores = max(self.kinds, later.kinds), [*self.stores, *later.stores]
        for name in "expressions", "accesses":
            vars(self).pop(name, None)

    def keeping(self, is_needed: Callable[[Buffer], bool]) -> "Loop":
        """Without its other stores. What it has read from those, it computes."""
        stores, dropped = [], dict[View, Expression]()
        for store in self.stores:
            store = store._replace(value=tensors.substituted(store.value, dropped)) if dropped else store
            if is_needed(store.view.buffer):
                stores.append(store)
            elif not (store.combine or store.shift):
                dropped[store.view] = store.value
        return self if len(stores) == len(self.stores) else dataclasses.replace(self, stores=stores)

    @property
    def cycles(self) -> float:  # type: ignore[override]
        return math.prod(self.shape) * (len(self.expressions) + len(self.stores)) / 12


@dataclasses.dataclass(eq=False)
class Product(Kernel):
    """c = a b, or c += a b. Its axes are of the batch (b), the rows (m), the sum (k) and panels of columns (n).

    The `columns` of a panel lie side by side in b and in c.
    """

    shape: Shape
    kinds: str
    a: View
    b: View
    c: View
    columns: int
    adds: bool
    has_pairs: bool  # of bfloat16s, in each element of a and b

    @functools.cached_property
    def accesses(self) -> list[Access]:  # type: ignore[override]
        return [Access(self.a, False), Access(self.b, False), Access(self.c, True)]

    @property
    def cycles(self) -> float:  # type: ignore[override]
        return math.prod(self.shape) * max(self.columns, 8) / 14


@dataclasses.dataclass(eq=False)
class External:
    """One of TensorFlow's ops. `buffers` has what it takes from kernels and the variables that it uses."""

    WORLD: ClassVar = Buffer(np.dtype("uint8"), 1)  # side effects and collectives write to it, and so keep their order
    node: Node
    buffers: dict[Buffer, bool]  # with whether it writes to each

    @property
    def accesses(self) -> list[Access]:
        return [Access(View(each, 0, (), each.size - 1), writes) for each, writes in self.buffers.items()]


Statement: TypeAlias = Kernel | External
