"""Symbolic lengths: polynomials of what is known only at run time, so that two lengths can be proved equal."""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from tfpar.compiler.ir.graph import Value

UNKNOWN_LENGTH = 64  # stands in, in estimates of size, for a length that no example shows
_serial_numbers = itertools.count()
_Order: TypeAlias = tuple[object, ...]  # sorts the factors of a monomial, alike in every process


class Symbol:
    """The length of axis `index` of `source`; or, if not `is_axis`, its element `index`."""

    def __init__(self, source: "Value", index: int, is_axis: bool, example: int = UNKNOWN_LENGTH) -> None:
        self.source, self.index, self.is_axis, self.example = source, index, is_axis, example
        self.depth: int = source.depth
        self.order: _Order = ("symbol", next(_serial_numbers))
        self.is_natural = self.follows_from_shapes = is_axis


@dataclasses.dataclass(frozen=True)
class LocalRows:
    """How many of `rows` rows a replica holds; or, with `is_start`, how many come before them."""

    rows: "Length"
    is_start: bool = False
    is_natural = follows_from_shapes = True

    @property
    def depth(self) -> int:
        return depth_of([self.rows])

    @functools.cached_property
    def order(self) -> _Order:
        return "rows", self.is_start, _order_of(self.rows)


class Derived:
    """What an op in `DERIVATIONS` gives for two lengths, where that is no polynomial of them."""

    def __init__(self, op: str, first: "Length", second: "Length") -> None:
        self.op, self.operands = op, (first, second)
        self.order: _Order = (op, _order_of(first), _order_of(second))
        self._hash, self.depth = hash((op, first, second)), depth_of(self.operands)
        self.follows_from_shapes = follow_from_shapes(self.operands)
        self.is_natural = op in ("mod", "broadcast") or (any if op == "max" else all)(map(is_natural, self.operands))
        self.symbols = symbols(self.operands)

    @property
    def example(self) -> int:
        return DERIVATIONS[self.op](*map(estimate, self.operands))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Derived) and (self.op, self.operands) == (other.op, other.operands)


DERIVATIONS: dict[str, Callable[[int, int], int]] = {
    "max": max,
    "min": min,
    "div": operator.floordiv,
    "mod": operator.mod,
    "broadcast": lambda first, second: second if first == 1 else first,
}
Unknown: TypeAlias = Symbol | LocalRows | Derived
Monomial: TypeAlias = tuple[Unknown, ...]


class Polynomial:
    """Never a constant: arithmetic that gives one returns an int."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: "Length") -> "Length":
        return _collected([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: "Length") -> "Length":
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return _collected((tuple(sorted(a + b, key=lambda each: each.order)), x * y) for (a, x), (b, y) in pairs)

    def __neg__(self) -> "Length":
        return self * -1

    def __sub__(self, other: "Length") -> "Length":
        return self + other * -1

    def __rsub__(self, other: "Length") -> "Length":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


Length: TypeAlias = int | Polynomial


def length_of(unknown: Unknown) -> Polynomial:
    return Polynomial({(unknown,): 1})


def unknowns(lengths: Iterable[Length | None]) -> list[Unknown]:
    polynomials = (each for each in lengths if isinstance(each, Polynomial))
    return list(dict.fromkeys(unknown for each in polynomials for monomial in each.terms for unknown in monomial))


def symbols(lengths: Iterable[Length | None]) -> set[Symbol]:
    """The symbols in the lengths, including those that derived lengths are made of."""
    found = unknowns(lengths)
    direct = {each for each in found if isinstance(each, Symbol)}
    return direct.union(*(each.symbols for each in found if isinstance(each, Derived)))


def depth_of(lengths: Iterable[Length | None]) -> int:
    """How deep in loops and branches the lengths are first known."""
    return max((unknown.depth for unknown in unknowns(lengths)), default=0)


def follow_from_shapes(lengths: Iterable[Length]) -> bool:
    """Whether the lengths depend on the shapes of tensors alone, and not on their values."""
    return all(unknown.follows_from_shapes for unknown in unknowns(lengths))


def is_natural(length: Length) -> bool:
    """Whether it is provably not negative."""
    return all(each.is_natural for each in unknowns([length])) and all(each >= 0 for each in _terms(length).values())


def complexity(length: Length) -> int:
    """How many unknowns it takes to write it down."""
    return sum(map(len, _terms(length)))


def quotient(dividend: Length, divisor: Length) -> Length | None:
    """None unless the division provably leaves no remainder."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    result: Length = 0
    leading, leading_factor = _leading(divisor)
    while dividend != 0:
        monomial, factor = _leading(dividend)
        rest = list(monomial)
        for unknown in leading:
            if unknown not in rest:
                return None
            rest.remove(unknown)
        if factor % leading_factor:
            return None
        term = _collected([(tuple(rest), factor // leading_factor)])
        result, dividend = result + term, dividend - term * divisor
    return result


def common_factor(first: Length, second: Length) -> Length:
    """A product that divides both, and is not negative."""
    terms = [*_terms(first).items(), *_terms(second).items()]
    shared = functools.reduce(operator.and_, (collections.Counter(monomial) for monomial, _ in terms))
    unknown_factors = (length_of(each) for each in shared.elements() if each.is_natural)
    return math.prod(unknown_factors) * (math.gcd(*(factor for _, factor in terms)) or 1)


def broadcast(first: Length, second: Length) -> Length:
    """The result of broadcasting two lengths, given that they are compatible."""
    if first == second or 1 in (first, second):
        return second if first == 1 else first
    # A common factor other than 1 makes them equal, so it can be taken out.
    factor = common_factor(first, second)
    rests: list[Any] = sorted((quotient(first, factor), quotient(second, factor)), key=hash)
    if 1 in rests:
        return factor * math.prod(rests)
    known = [each for each in rests if isinstance(each, int)]
    return factor * (known[0] if known else length_of(Derived("broadcast", *rests)))


def evaluate(length: Length, value_of: Callable[[Any], Any]) -> Any:
    """`value_of` gives each unknown as a number or a tensor."""
    terms = []
    for monomial, factor in _terms(length).items():
        factors = [value_of(unknown) for unknown in monomial] + [factor] * (factor != 1 or not monomial)
        terms.append(math.prod(factors[1:], start=factors[0]))
    return sum(terms[1:], terms[0])


def estimate(length: Length) -> int:
    """Its value for the example batch."""
    return max(0, int(evaluate(length, lambda symbol: symbol.example)))


def _terms(length: Length) -> dict[Monomial, int]:
    return length.terms if isinstance(length, Polynomial) else {(): int(length)}


def _order_of(length: Length) -> _Order:
    """An int stands by its hash, which tells a weight's rows from the same number of other rows."""
    terms = length.terms if isinstance(length, Polynomial) else {(): hash(length)}
    return tuple(sorted(([each.order for each in monomial], factor) for monomial, factor in terms.items()))


def _leading(length: Length) -> tuple[Monomial, int]:
    return max(_terms(length).items(), key=lambda term: (len(term[0]), [each.order for each in term[0][::-1]]))


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Length:
    factors: dict[Monomial, int] = {}
    for monomial, factor in terms:
        factors[monomial] = factors.get(monomial, 0) + factor
    factors = {monomial: factor for monomial, factor in factors.items() if factor}
    return Polynomial(factors) if any(factors) else factors.get((), 0)
