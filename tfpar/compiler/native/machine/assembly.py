"""Writes functions in LLVM's assembly language, with Python's operators and loops.

    code = Code(2)
    address, count = code.arguments
    for index in code.range(count):
        code.store(code.load(FLOAT, address, index) * 2, address, index)

The body of such a loop runs once in Python, to be written down. Addresses are integers. No operation is reordered or
contracted, so an expression gives the same bits in every kernel that computes it.
"""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

BOOL, INT, LONG, FLOAT, DOUBLE = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))
USHORT, UINT, ULONG = map(np.dtype, ("uint16", "uint32", "uint64"))
Operand: TypeAlias = "Register | int | float"
NAME = "@KERNEL"  # the function's own, until it is compiled


def _type(dtype: np.dtype, lanes: int = 1) -> str:
    scalar = {BOOL: "i1", FLOAT: "float", DOUBLE: "double"}.get(dtype) or f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _operator(for_floats: str, signed: str, unsigned: str = "") -> Callable[["Register", Operand], "Register"]:
    def apply(self: "Register", other: Operand) -> "Register":
        a, b = self.code.alike(self, other)
        name = {"f": for_floats, "i": signed}.get(a.dtype.kind) or unsigned or signed
        return a.code.emit(BOOL if "cmp" in name else a.dtype, a.lanes, f"{name} {a}, {b.name}")

    return apply


def _reflected(name: str) -> Callable[["Register", Operand], "Register"]:
    return lambda self, other: getattr(self.code.alike(self, other)[1], name)(self)


class Register:
    """A number, or a vector of them. In an operation with a vector, a number stands for each lane."""

    __slots__ = ("code", "dtype", "lanes", "name")

    def __init__(self, code: "Code", dtype: np.dtype, lanes: int, name: str) -> None:
        self.code, self.dtype, self.lanes, self.name = code, dtype, lanes, name

    def __str__(self) -> str:
        return f"{_type(self.dtype, self.lanes)} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A register has no value yet. Use `where` or `Code.when`.")

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _reflected("__sub__")
    __truediv__, __rtruediv__ = _operator("fdiv", "sdiv", "udiv"), _reflected("__truediv__")  # as in C
    __mod__ = _operator("frem", "srem", "urem")  # likewise
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt", "icmp ult"), _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt"), _operator("fcmp oge", "icmp sge", "icmp uge")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def __neg__(self) -> "Register":
        return self.code.emit(self.dtype, self.lanes, f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Register":
        return self ^ -1

    def call(self, intrinsic: str, *others: Operand) -> "Register":
        """One of LLVM's functions whose arguments and result have one type, such as "sqrt" or "fma"."""
        first, *rest = self.code.alike(self, *others)
        arguments = ", ".join(map(str, [first, *rest]))
        text = f"call {_type(first.dtype, first.lanes)} @llvm.{intrinsic}({arguments})"
        return self.code.emit(first.dtype, first.lanes, text)

    def plus_products_of_pairs(self, a: "Register", b: "Register") -> "Register":
        """Each of the 16 lanes of `a` and `b` holds two bfloat16s."""
        halves = (self.code.emit(FLOAT, 16, f"bitcast {each} to <32 x bfloat>").name for each in (a, b))
        arguments = ", ".join(f"<32 x bfloat> {each}" for each in halves)
        return self.code.emit(FLOAT, 16, f"call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512({self}, {arguments})")

    def cast(self, dtype: np.dtype) -> "Register":
        kinds, grows = self.dtype.kind + dtype.kind, dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if _type(dtype) == _type(self.dtype):
            return Register(self.code, dtype, self.lanes, self.name)
        if dtype == BOOL:
            return self.differs(0)
        widening = {"ff": "fpext", "ii": "sext", "iu": "sext"}.get(kinds, "zext")
        name = {"fi": "fptosi", "fu": "fptoui", "if": "sitofp", "uf": "uitofp", "bf": "uitofp"}.get(kinds)
        name = name or (widening if grows else "fptrunc" if kinds == "ff" else "trunc")
        result = self.code.emit(dtype, self.lanes, f"{name} {self} to {_type(dtype, self.lanes)}")
        # A float that does not fit gives "poison", which would let LLVM drop a later check of the range.
        return self.code.emit(dtype, self.lanes, f"freeze {result}") if name.startswith("fpto") else result

    def bits_as(self, dtype: np.dtype) -> "Register":
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.code.emit(dtype, lanes, f"bitcast {self} to {_type(dtype, lanes)}")

    def spread(self, lanes: int) -> "Register":
        if lanes == self.lanes:
            return self
        vector = f"insertelement {_type(self.dtype, lanes)} poison, {self}, i32 0"
        return self.code.emit(self.dtype, lanes, vector).shuffled([0] * lanes)

    def shuffled(self, order: Sequence[int], other: "Register | None" = None) -> "Register":
        """The lanes with these numbers. Those of `other` are counted after its own."""
        if self.lanes == 1:
            assert other is not None
            return self.code.emit(self.dtype, 2, f"insertelement {self.spread(2)}, {other}, i32 1").shuffled(order)
        if len(order) == 1:
            return self.code.emit(self.dtype, 1, f"extractelement {self}, i32 {order[0]}")
        second = self if other is None else other
        return self.code.emit(self.dtype, len(order), f"shufflevector {self}, {second}, {self.code.vector(order, INT)}")


def where(condition: Register, chosen: Operand, other: Operand) -> Register:
    a, b = condition.code.alike(chosen, other, lanes=condition.lanes)
    return a.code.emit(a.dtype, a.lanes, f"select {condition}, {a}, {b}")


class Variable:
    """Holds a register that a loop or a branch changes."""

    def __init__(self, first: Register) -> None:
        self._like, self._place = first, first.code.stack(_type(first.dtype, first.lanes))
        self.value = first

    @property
    def value(self) -> Register:
        like = self._like
        return like.code.emit(like.dtype, like.lanes, f"load {_type(like.dtype, like.lanes)}, ptr {self._place}")

    @value.setter
    def value(self, new: Register) -> None:
        new.code.line(f"store {new.spread(self._like.lanes)}, ptr {self._place}")


class Code:
    """A function of so many 64-bit integers, which returns one."""

    def __init__(self, arguments: int) -> None:
        self.arguments = [Register(self, LONG, 1, f"%a{index}") for index in range(arguments)]
        self._numbers, self._head, self._lines = itertools.count(), list[str](), list[str]()
        self.symbols: dict[str, int] = {}  # the functions that it calls, with the number of their arguments

    @property
    def text(self) -> str:
        head = f"define i64 {NAME}({', '.join(map(str, self.arguments))}) #0 {{"
        return "\n".join([head, *self._head, *self._lines, "ret i64 0", "}"])

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, dtype: np.dtype, lanes: int, text: str) -> Register:
        self._lines.append(f"{(name := self._name())} = {text}")
        return Register(self, dtype, lanes, name)

    def constant(self, value: float, dtype: np.dtype = LONG, lanes: int = 1) -> Register:
        if dtype.kind == "f":
            text = f"0x{struct.pack('>d', dtype.type(value)).hex()}"
        else:
            text = str(int(value) & 1 if dtype == BOOL else int(value))
        return Register(self, dtype, lanes, text if lanes == 1 else f"splat ({_type(dtype)} {text})")

    def vector(self, values: Sequence[int], dtype: np.dtype = LONG) -> Register:
        return Register(self, dtype, len(values), f"<{', '.join(f'{_type(dtype)} {each}' for each in values)}>")

    def alike(self, *operands: Operand, lanes: int = 1) -> list[Register]:
        """Registers with the type of the first among them, and equally many lanes."""
        given = [each for each in operands if isinstance(each, Register)]
        dtype, lanes = given[0].dtype if given else LONG, max([lanes, *(each.lanes for each in given)])
        return [o.spread(lanes) if isinstance(o, Register) else self.constant(o, dtype, lanes) for o in operands]

    # Memory. An index counts elements.

    def load(self, dtype: np.dtype, address: Register, index: Operand = 0, lanes: int = 1, how: str = "") -> Register:
        """`how` is "atomic", or "invariant" for memory that the function does not change. An index may be a vector."""
        if dtype == BOOL:
            return self.load(np.dtype("uint8"), address, index, lanes, how).cast(BOOL)
        if isinstance(index, Register) and (lanes := max(lanes, index.lanes)) == index.lanes > 1:
            return self.joined([self.load(dtype, address, index.shuffled([n]), 1, how) for n in range(lanes)])
        operands = f"{_type(dtype, lanes)}, ptr {self._pointer(dtype, address, index)}"
        if how == "atomic":
            return self.emit(dtype, lanes, f"load atomic {operands} seq_cst, align 8")
        return self.emit(dtype, lanes, f"load {operands}, align 1{', !invariant.load !{}' * bool(how)}")

    def store(self, value: Register, address: Register, index: Operand = 0, mask: Register | None = None) -> None:
        value = value.cast(np.dtype("uint8")) if value.dtype == BOOL else value
        pointer = self._pointer(value.dtype, address, index)
        if mask is None:
            self.line(f"store {value}, ptr {pointer}, align 1")
        else:
            self.line(f"call void @llvm.masked.store({value}, ptr {pointer}, i32 1, {mask})")

    def load_masked(
        self, dtype: np.dtype, address: Register, index: Operand, mask: Register | None, lanes: int
    ) -> Register:
        if mask is None:
            return self.load(dtype, address, index, lanes)
        kind, pointer = _type(dtype, mask.lanes), self._pointer(dtype, address, index)
        text = f"call {kind} @llvm.masked.load(ptr {pointer}, i32 1, {mask}, {kind} zeroinitializer)"
        return self.emit(dtype, mask.lanes, text)

    def atomic(self, operation: str, address: Register, index: Operand, value: Operand) -> Register:
        """Applies "add" or "xchg" to a 64-bit integer, and returns what it was."""
        pointer, (operand,) = self._pointer(LONG, address, index), self.alike(value)
        return self.emit(LONG, 1, f"atomicrmw {operation} ptr {pointer}, {operand} seq_cst")

    def prefetch(self, dtype: np.dtype, address: Register, index: Operand) -> None:
        self.line(f"call void @llvm.prefetch(ptr {self._pointer(dtype, address, index)}, i32 0, i32 2, i32 1)")

    def joined(self, numbers: Sequence[Register]) -> Register:
        vector = numbers[0].spread(len(numbers))
        for lane, number in enumerate(numbers[1:], 1):
            vector = self.emit(vector.dtype, vector.lanes, f"insertelement {vector}, {number}, i32 {lane}")
        return vector

    def stack(self, kind: str) -> str:
        self._head.append(f"{(name := self._name())} = alloca {kind}, align 64")
        return name

    def local_array(self, words: Operand) -> Register:
        """The address of so many 64-bit integers, which last until the function returns."""
        if isinstance(words, int):
            return self.emit(LONG, 1, f"ptrtoint ptr {self.stack(f'[{words} x i64]')} to i64")
        return self.emit(LONG, 1, f"ptrtoint ptr {self.emit(LONG, 1, f'alloca i64, {words}').name} to i64")

    # Control flow

    def call(self, function: str | Register, *arguments: Operand) -> Register:
        """Calls a function of integers and pointers, by its name in this process or by its address."""
        if isinstance(function, str):
            self.symbols[function], target = len(arguments), f"@{function}"
        else:
            target = self.emit(LONG, 1, f"inttoptr {function} to ptr").name
        listed = ", ".join(str(self.alike(each)[0]) for each in arguments)
        return self.emit(LONG, 1, f"call i64 {target}({listed})")

    def address_of(self, function: str, arguments: int) -> Register:
        self.symbols[function] = arguments
        return self.emit(LONG, 1, f"ptrtoint ptr @{function} to i64")

    def finish(self, result: Operand = 0) -> None:
        self.line(f"ret {self.alike(result)[0]}")
        self.line(f"{self._name()[1:]}:")

    @contextlib.contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        inside, after = self._name(), self._name()
        self.line(f"br {condition}, label {inside}, label {after}\n{inside[1:]}:")
        yield
        self.line(f"br label {after}\n{after[1:]}:")

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Register]) -> Iterator[None]:
        again = self._name()
        self.line(f"br label {again}\n{again[1:]}:")
        with self.when(condition()):
            yield
            self.line(f"br label {again}\n{self._name()[1:]}:")

    def range(self, count: Operand) -> Iterator[Register]:
        if isinstance(count, int) and count <= 1:
            yield from [self.constant(0)] * count
            return
        counter, again, after = Variable(self.constant(0)), self._name(), self._name()
        self.line(f"br {counter.value < count}, label {again}, label {after}\n{again[1:]}:")
        yield (index := counter.value)
        counter.value = index + 1
        self.line(f"br {counter.value < count}, label {again}, label {after}\n{after[1:]}:")

    def _name(self) -> str:
        return f"%r{next(self._numbers)}"

    def _pointer(self, dtype: np.dtype, address: Register, index: Operand) -> str:
        start, (index,) = self.emit(LONG, 1, f"inttoptr {address} to ptr"), self.alike(index)
        return self.emit(LONG, 1, f"getelementptr {_type(dtype)}, ptr {start.name}, {index}").name
