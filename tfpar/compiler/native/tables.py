"""Defers what an optimizer does to the rows of a table that have no gradient, so that a step costs what its rows cost.

Each row has a stamp: the step at which it was last written. For each stamp, the step keeps the factors of `decay.py`
up to date, and with those it computes the rows that it reads. Nothing else may see the variables until they are
*flushed*, which brings all rows up to date. That skips the rows that are *asleep*, which no such update changes.
"""

import functools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from tfpar.compiler.ir import effects, ops
from tfpar.compiler.ir.graph import Graph, Node, Value
from tfpar.compiler.native import decay, tensors
from tfpar.compiler.native.builder import Builder
from tfpar.compiler.native.decay import Combination, Decay, Factor, Term, number_of, variable_of
from tfpar.compiler.native.machine import functions
from tfpar.compiler.native.machine.assembly import BOOL, DOUBLE, FLOAT, INT, Register
from tfpar.compiler.native.rules import indexing
from tfpar.compiler.native.rules.base import Variable, require
from tfpar.compiler.native.tensors import Buffer, Tensor, apply, where

_logger = logging.getLogger(__name__)
MOST_STEPS = 8191  # between flushes
_ASLEEP = -1


class NotDeferred(Exception):
    """The step has indices or rows whose shape only TensorFlow knows."""


class Table:
    """A table and its optimizer's variables, with the memory that lasts from step to step."""

    def __init__(self, rows: int, powers: int, after_one: dict[int, Combination]) -> None:
        self.powers, self.stamps, self.clock = powers, np.zeros(rows, INT), np.zeros((), INT)
        self.factors = {
            variable: {term: np.full(MOST_STEPS + 1, float(term == Term(variable))) for term in terms}
            for variable, terms in after_one.items()
        }
        changing = (t for key, own in after_one.items() for t, factor in own.items() if t != Term(key) or factor != 1)
        self.deciding = list(dict.fromkeys(term.variable for term in changing))  # a row with zeros in these is asleep


def find(graph: Graph, variables: Mapping[int, tf.TensorSpec]) -> Iterator[Table]:
    """Among the updates that `split_sparse_updates` has taken apart."""
    if any(map(effects.is_python_call, graph.walk())):  # which may read any variable
        return
    scatters: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        if node.type == "ResourceScatterUpdate" and getattr(node.inputs[1].node, "type", "") == "TouchedRows":
            scatters.setdefault(node.inputs[1], []).append(node)
    for own in scatters.values():
        start: dict[int, Combination] = {key: {Term(key): 1.0} for key in (variable_of(n.inputs[0]) for n in own)}
        try:
            require(len(start) == len(own) and all(key in variables and variables[key].dtype == FLOAT for key in start))
            powers = _followed(graph, own, start, 1).powers_for(MOST_STEPS)
            once = _followed(graph, own, start, powers).now
            twice = _followed(graph, own, once, powers).now
            require(
                once != start and all(once[key].keys() == twice[key].keys() and Term(key) in once[key] for key in start)
            )
        except (ValueError, ZeroDivisionError) as error:
            _logger.debug("%s updates all rows in each step: %s", own[0].origin.name, error)
            continue
        yield Table(variables[next(iter(start))].shape[0], powers, once)


def _followed(graph: Graph, scatters: list[Node], start: dict[int, Combination], powers: int) -> Decay:
    """Apart from the update, the step may only read rows: before the first scatter, or after the last."""
    update, left = Decay(start, powers, number_of), len(scatters)
    ended: set[Value] = set()
    for node in filter(update.takes, graph.nodes):
        require(ended.isdisjoint(node.operands()))
        if node in scatters:
            left, ended = left - 1, set(update.values)
        elif node.type != "DisableCopyOnRead":
            require(left == len(scatters) or (not left and (_reads_rows(node) or node.type == "ReadVariableOp")))
            if _reads_rows(node):
                require(update.combination(node.inputs[0]) and node.inputs[1] not in update.values)
            else:
                update.follow(node)
    require(update.values.keys().isdisjoint(graph.results))
    return update


def _reads_rows(node: Node) -> bool:
    is_gather = node.type == "ResourceGather" or (node.type == "GatherV2" and ops.constant_of(node.inputs[2]) == 0)
    return node.type == "TableRows" or (is_gather and not node.function and not node.attr("batch_dims"))


class Deferral:
    """A table's part in one graph. `variables` are the graph's, by the ids of their handles."""

    def __init__(
        self, table: Table, builder: Builder, variables: Callable[[int], Variable], held: Callable[[Value], object]
    ) -> None:
        self._table, self._builder, self._variables, self._held = table, builder, variables, held
        self._stamps, self._clock = _variable(table.stamps), _variable(table.clock)
        self._factors = {key: {t: _variable(each) for t, each in own.items()} for key, own in table.factors.items()}
        self._indices: dict[Value, Tensor] = {}
        self._update, self._has_scattered = self._begun(), False

    def takes(self, node: Node) -> bool:
        return self._update.takes(node)

    def lowered(self, node: Node) -> Tensor | bool:
        """The rows that the op reads; or else whether it is done with."""
        if node.type == "ResourceScatterUpdate" and not self._has_scattered:
            self._advance(self._valid(node), self._tensor(node.inputs[2]))
        if node.type in ("ResourceScatterUpdate", "DisableCopyOnRead"):
            return False
        if not _reads_rows(node):
            self._update.follow(node)
            return True
        valid = self._valid(node)
        stamps = self._builder.store(_steps(tensors.gathered(self._stamps.read(), 0, valid)))

        def rows(variable: int) -> Tensor:
            table = self._variables(variable).read()
            return tensors.gathered(table, 0, _widened(valid, table.rank - 1))

        return self._builder.store(self._caught_up(self._update.combination(node.inputs[0]), stamps, rows))

    def flush(self) -> None:
        stamps, own = self._stamps.read(), {key: self._variables(key) for key in self._factors}
        values = {
            each.buffer: self._caught_up(self._update.now[key], _steps(stamps), lambda key: own[key].read())
            for key, each in own.items()
        }
        self._builder.assign_all(values, _widened(stamps >= 0, self._row_rank))
        self._builder.assign(self._stamps.buffer, apply(functions.minimum, stamps, 0))
        factors = ((float(t == Term(key)), each) for key, terms in self._factors.items() for t, each in terms.items())
        self._builder.assign_all(
            {each.buffer: tensors.full(each.shape, n, DOUBLE) for n, each in factors}, self._is_past
        )
        self._builder.assign(self._clock.buffer, tensors.full((), 0, INT))

    def wake(self) -> None:
        """Finds the rows that are asleep."""
        values = [self._variables(key).read() for key in self._table.deciding]
        is_set = functools.reduce(operator.or_, (apply(Register.differs, each, 0, dtype=BOOL) for each in values))
        is_awake = self._builder.reshape(self._builder.reduce(is_set, range(1, is_set.rank), "max"), is_set.shape[:1])
        self._builder.assign(self._stamps.buffer, is_awake.cast(INT) + _ASLEEP)

    @property
    def _row_rank(self) -> int:
        return len(self._variables(next(iter(self._factors))).shape) - 1

    @property
    def _is_past(self) -> Tensor:
        return self._clock.read() >= tensors.iota(MOST_STEPS + 1).cast(INT)

    def _begun(self) -> Decay:
        start = {key: Combination({t: each.read() for t, each in own.items()}) for key, own in self._factors.items()}
        return Decay(start, self._table.powers, self._scalar)

    def _advance(self, touched: Tensor, rows: Tensor) -> None:
        builder, is_past, values = self._builder, self._is_past, dict[Buffer, Tensor]()
        for key, terms in self._factors.items():
            values |= {each.buffer: where(is_past, self._update.now[key][t], each.read()) for t, each in terms.items()}
        builder.assign_all(values, is_past)
        builder.assign(self._clock.buffer, apply(functions.minimum, self._clock.read() + 1, MOST_STEPS))
        # If a collective fails, the rows are never written. So their stamps must wait for them.
        stamps = apply(_last, builder.store(rows)[:, *[0] * self._row_rank], self._clock.read())
        builder.scatter(self._stamps.read(), touched, stamps, adds=False)
        self._update, self._has_scattered = self._begun(), True

    def _caught_up(self, combination: Combination, stamps: Tensor, rows: Callable[[int], Tensor]) -> Tensor:
        def at_stamps(factors: Factor) -> Tensor:
            assert isinstance(factors, Tensor)
            return tensors.gathered(self._builder.staged(factors), 0, _widened(stamps, self._row_rank)).cast(FLOAT)

        return decay.evaluated(((term, at_stamps(each)) for term, each in combination.items()), functools.cache(rows))

    def _valid(self, node: Node) -> Tensor:
        if (indices := node.inputs[1]) not in self._indices:
            message = f"One of the indices is not in [0, {(limit := len(self._table.stamps))})."
            self._indices[indices] = indexing.checked(self._builder, node, self._tensor(indices), limit, message)
        return self._indices[indices]

    def _scalar(self, value: Value) -> Tensor:
        return self._builder.store(self._tensor(value).cast(DOUBLE))

    def _tensor(self, value: Value) -> Tensor:
        if not (isinstance(found := self._held(value), Tensor) and found.size):
            raise NotDeferred
        return found


def _variable(memory: np.ndarray) -> Variable:
    return Variable(Buffer(memory.dtype, memory.size, is_variable=True, memory=memory), memory.shape)


def _steps(stamps: Tensor) -> Tensor:
    return apply(functions.maximum, stamps, 0)


def _widened(tensor: Tensor, axes: int) -> Tensor:
    return tensor[(..., *[None] * axes)]


def _last(*registers: Register) -> Register:
    return registers[-1]
