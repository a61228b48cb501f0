"""What any number of updates with a gradient of zero make of a table's row, in closed form.

Most optimizers then only scale and add the variables, so each stays a combination of the values that the row began
with. Adam also divides by a root. If that has shrunk by the factor r, the quotient is a short series:

    1 / (r sqrt(y) + epsilon) = sum of (1 - r)^j q^j / (sqrt(y) + epsilon), where q = sqrt(y) / (sqrt(y) + epsilon)

The factors of such a combination are the same for all rows that began at the same step.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from tfpar.compiler.ir import effects, ops
from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.native import tensors
from tfpar.compiler.native.rules import pointwise
from tfpar.compiler.native.rules.base import require
from tfpar.compiler.native.tensors import Tensor, Unsupported

_MOST_POWERS = 32
_ERROR = 5e-8  # of a series: below that of rounding to float32


class Term(NamedTuple):
    """A variable's first value x; or with a divisor y, x q^power / (sqrt(y) + epsilon). Variables are handles' ids."""

    variable: int
    divisor: int = 0
    epsilon: float = 0
    power: int = 0


Factor: TypeAlias = Tensor | float
Combination: TypeAlias = dict[Term, Factor]


class Root(NamedTuple):
    """scale * sqrt(variable) + epsilon"""

    variable: int
    scale: Factor
    epsilon: float = 0


def variable_of(value: Value) -> int:
    return id(value.node.attrs["tensor"]) if effects.is_captured(value) else 0


def number_of(value: Value) -> float:
    """A scalar's value, or NaN if only the step knows it."""
    require(value.shape.rank == 0)
    if value.node and value.node.type in ("Square", "Neg", "Mul") and 0 in map(number_of, value.node.inputs):
        return 0
    return math.nan if (found := ops.constant_of(value)) is None else float(found)


class Decay:
    """Follows an update's ops on combinations. It raises `Unsupported` for an op that has no closed form."""

    def __init__(self, start: dict[int, Combination], powers: int, scalar: Callable[[Value], Factor]) -> None:
        self.now, self._powers, self._scalar = dict(start), powers, scalar
        self.values: dict[Value, Combination | Root] = {}
        self._quotients: list[tuple[int, Root]] = []

    def takes(self, node: Node) -> bool:
        return any(each in self.values or variable_of(each) in self.now for each in node.operands())

    def combination(self, value: Value) -> Combination:
        if isinstance(found := self.now.get(variable_of(value)) or self.values.get(value), dict):
            return found
        require(value not in self.values and number_of(value) == 0)
        return {}

    def follow(self, node: Node) -> None:
        require(not node.function)
        if node.type == "ResourceApplyAdamDecay":
            self._adam(node)
        elif node.type in effects.ASSIGNMENTS:
            require((variable := variable_of(node.inputs[0])) in self.now)
            old, given = map(self.combination, node.inputs)
            new = _sum(old, given, -1 if "Sub" in node.type else 1) if node.type in effects.ARITHMETIC else given
            require(new)
            self.now[variable] = new
        else:
            require(len(node.outputs) == 1)
            self.values[node.output] = self._result(node)

    def powers_for(self, steps: int) -> int:
        """After one update from factors of 1: how many terms the series need for so many updates."""
        found = 1
        for variable, root in self._quotients:
            rates = (_alone(self.now[each], each)[1] for each in (variable, root.variable))
            first, second, scale = np.array([*rates, root.scale])
            require(0 < scale <= 1 and first**2 < second <= 1)
            shrunk = 1 - scale * second ** (np.arange(steps) / 2)
            weights = (abs(first) / second**0.5) ** np.arange(steps) * (1 - abs(first)) / scale
            enough = (count for count in range(1, _MOST_POWERS + 1) if weights @ shrunk**count < _ERROR)
            found = max(found, next(enough, _MOST_POWERS + 1))
        require(found <= _MOST_POWERS)
        return found

    def _result(self, node: Node) -> Combination | Root:
        first, last = node.inputs[0], node.inputs[-1]
        table, other = (first, last) if first in self.values else (last, first)
        if node.type == "ReadVariableOp":
            return self.combination(first)
        if node.type == "Sqrt":
            return _root(self.combination(first))
        if node.type in ("Add", "AddV2") and isinstance(root := self.values.get(table), Root):
            return root._replace(epsilon=root.epsilon + number_of(other))
        if node.type in ("Add", "AddV2", "Sub"):
            return _sum(self.combination(first), self.combination(last), -1 if node.type == "Sub" else 1)
        if node.type == "RealDiv" and isinstance(root := self.values.get(last), Root):
            return self._quotient(self.combination(first), root)
        if node.type == "RealDiv":
            return _scaled(self.combination(first), 1 / self._scalar(last))
        if node.type == "Mul":
            return _scaled(self.combination(table), self._scalar(other))
        raise Unsupported(f"{node.type} has no closed form")

    def _adam(self, node: Node) -> None:
        weight, first, second = map(variable_of, node.inputs[:3])
        require(self.now.keys() >= {weight, first, second})
        for moment, rate in zip((first, second), node.attr("rates"), strict=True):
            self.now[moment] = _scaled(self.now[moment], 1 - rate)
        root = _root(self.now[second])._replace(epsilon=number_of(node.inputs[4]))
        change = self._quotient(_scaled(self.now[first], self._scalar(node.inputs[3])), root)
        self.now[weight] = _sum(self.now[weight], change, -1)

    def _quotient(self, dividend: Combination, root: Root) -> Combination:
        require(root.epsilon > 0)
        (variable, factor), found = _alone(dividend), Combination()
        self._quotients.append((variable, root))
        for power in range(self._powers):
            found[Term(variable, root.variable, root.epsilon, power)], factor = factor, factor * (1 - root.scale)
        return found


def evaluated(factors: Iterable[tuple[Term, Tensor]], first_value: Callable[[int], Tensor]) -> Tensor:
    """The small terms are added first."""

    @functools.cache
    def inverse(divisor: int, epsilon: float) -> Tensor:
        return 1 / (tensors.apply(pointwise.OF_FLOATS["Sqrt"], first_value(divisor)) + epsilon)

    parts = []
    for (variable, divisor, epsilon), series in itertools.groupby(factors, lambda each: each[0][:3]):
        total, *lower = reversed([factor for _, factor in series])
        for factor in lower:
            total = total * (1 - inverse(divisor, epsilon) * epsilon) + factor
        part = total * first_value(variable)
        parts.append(part * inverse(divisor, epsilon) if divisor else part)
    return sum(parts[-2::-1], parts[-1])


def _alone(combination: Combination, variable: int = 0) -> tuple[int, Factor]:
    """For a multiple of one variable's first value: that variable, and the factor."""
    require(len(combination) == 1)
    ((term, factor),) = combination.items()
    require(term == Term(variable or term.variable))
    return term.variable, factor


def _root(combination: Combination) -> Root:
    variable, factor = _alone(combination)
    return Root(
        variable,
        tensors.apply(pointwise.OF_FLOATS["Sqrt"], factor) if isinstance(factor, Tensor) else math.sqrt(factor),
    )


def _scaled(combination: Combination, scalar: Factor) -> Combination:
    return {term: factor * scalar for term, factor in combination.items()}


def _sum(first: Combination, second: Combination, sign: int) -> Combination:
    added = _scaled(second, sign)
    return first | {term: first[term] + factor if term in first else factor for term, factor in added.items()}
