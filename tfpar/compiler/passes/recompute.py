"""Lets the backward pass compute activations again, block by block, instead of keeping them.

Only ops without side effects are repeated, on the values that they had. So dropout has the same mask, and BatchNorm
moves its statistics once.
"""

import itertools
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from tfpar.compiler.ir.graph import Effect, Graph, Node, Value, copy_node
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.spmd.partial_sums import SHAPE_OPS
from tfpar.compiler.unit import Unit

_SMALL = 2048  # values, such as a layer's statistics, that are cheaper to keep
_NEVER_REPEATED = {"Const", "Captured", "Collect", *COLLECTIVES}

Block = list[Node]


def recompute(unit: Unit) -> None:
    """Each call of a layer that the options name is one block. Without names, the blocks are chosen here."""
    names = unit.options.recompute
    tags = None if isinstance(names, bool) else unit.step.layer_tags(names)
    unit.has_recomputed = any([_Rewiring(each).run(tags) for each in unit.graph.graphs()])  # noqa: C419 - all must run


class _Rewiring:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._backward: set[Node] = set()
        self._users: dict[Value, list[Node | None]] = {value: [None] for value in graph.results}
        for node in graph.nodes:
            operands = node.operands()
            if node.origin.is_backward or any(v.node in self._backward and v.dtype.is_floating for v in operands):
                self._backward.add(node)
            for value in operands if not _reads_shapes(node) else ():
                self._users.setdefault(value, []).append(node)
        self._block_of: dict[Node | None, int | str] = {}
        self._copies: dict[Value | Node, Any] = {}
        self._gates: dict[int | str, tuple[Node, ...]] = {}

    def run(self, tags: Collection[str] | None) -> bool:
        """Points the backward pass at copies. False if nothing was saved."""
        nodes, backward = self._graph.nodes, self._backward
        if not backward:
            return False
        if tags is None:
            relevant = (node for node in nodes if any(map(_bytes, node.outputs)))
            runs = itertools.groupby(relevant, backward.__contains__)
            blocks = (block for is_backward, run in runs if not is_backward for block in self._choose_blocks(list(run)))
            self._block_of = {node: number for number, block in enumerate(blocks) for node in block}
        else:
            forward = (node for node in nodes if node not in backward)
            self._block_of = {node: tag for node in forward for tag in node.origin.tags if tag in tags}  # the innermost
        self._graph.nodes = []
        unused: dict[Node, None] = {}  # the backward pass's latest results, in order
        to_come = set(backward)
        for node in nodes:
            if node in backward:
                for value in filter(self._is_dropped, [] if _reads_shapes(node) else list(node.operands())):
                    if (block := self._block_of[value.node]) not in self._gates:
                        self._gates[block] = self._gate(unused, to_come)
                        unused = dict.fromkeys(self._gates[block])
                    self._copy(value.node)
                    Graph(nodes=[node]).substitute({value: self._copies[value]})
                for value in node.operands():
                    unused.pop(value.node, None)
                if node.inputs and node.type not in COLLECTIVES and any(v.dtype.is_floating for v in node.outputs):
                    unused[node] = None
                to_come.remove(node)
            self._graph.nodes.append(node)
        return bool(self._copies)

    def _choose_blocks(self, forward: Block) -> list[Block]:
        """The blocks with the lowest peak: one block's activations, plus what was kept at all earlier cuts.

        The last block is left out, since the backward pass starts with it.
        """
        position: dict[Node | None, int] = {node: index for index, node in enumerate(forward)}
        stored, crossing = np.zeros(len(forward) + 1), np.zeros(len(forward) + 2)
        for index, node in enumerate(forward):
            for value in node.outputs if _can_repeat(node) else ():
                users = self._users.get(value, [])
                stored[index + 1] += _bytes(value) * any(user in self._backward for user in users)
                crossing[index + 1] += _bytes(value)
                crossing[max([index, *(position.get(user, 0) for user in users)]) + 1] -= _bytes(value)
        return [forward[start:stop] for start, stop in itertools.pairwise(_cuts(stored.cumsum(), crossing.cumsum()))]

    def _gate(self, latest: Iterable[Node], to_come: set[Node]) -> tuple[Node, ...]:
        """What a block's copies wait for. Without it they would all run straight after the forward pass.

        TensorFlow may fuse ops that read the same gradient, and one would then wait for itself. So where an op
        to come reads it too, the wait is for the gradient.
        """
        awaited = []
        for node in latest:
            gradients = [value for value in node.inputs if value.node in self._backward and value.dtype.is_floating]
            is_shared = any(not to_come.isdisjoint(self._users.get(value, ())) for value in gradients)
            awaited += [value.node for value in gradients] if is_shared else [node]
        return tuple(node for node in dict.fromkeys(awaited) if node.type not in COLLECTIVES)

    def _is_dropped(self, value: Value) -> bool:
        """Whether it belongs to a block, and the forward pass has no use for it outside."""
        block = self._block_of.get(value.node)
        if block is None or not _bytes(value) or not _can_repeat(value.node):
            return False
        users = (user for user in self._users.get(value, ()) if user not in self._backward)
        return all(user and (self._block_of.get(user) == block or not any(map(_bytes, user.outputs))) for user in users)

    def _copy(self, wanted: Node) -> None:
        pending = [wanted]
        while pending:
            node = pending.pop()
            if node in self._copies:
                continue
            dropped = list(filter(self._is_dropped, node.inputs))
            if missing := [value.node for value in dropped if value.node not in self._copies]:
                pending += [node, *missing]
                continue
            copies: dict[Value | Node, Any] = {value: self._copies[value] for value in dropped}
            copy = copy_node(node, copies)
            copy.control_inputs = () if dropped else self._gates[self._block_of[wanted]]
            self._copies.update(copies)
            self._graph.nodes.append(copy)


def _cuts(stored: np.ndarray, crossing: np.ndarray) -> list[int]:
    def within(budget: float) -> list[int] | None:
        kept, previous = np.zeros(len(stored)), [0] * len(stored)
        for stop in range(1, len(stored)):
            options = np.where(kept[:stop] + stored[stop] - stored[:stop] <= budget, kept[:stop], np.inf)
            previous[stop] = int(options.argmin())  # the earliest of equals, which leaves more to the last block
            kept[stop] = options[previous[stop]] + crossing[stop]
        cuts = [previous[-1]]
        while cuts[0]:
            cuts.insert(0, previous[cuts[0]])
        return cuts if np.isfinite(kept[-1]) else None

    low, high, best = 0.0, float(stored[-1]), [0]
    while high - low > 0.02 * high > 1:
        middle = (low + high) / 2
        cuts = within(middle)
        low, high, best = (middle, high, best) if cuts is None else (low, middle, cuts)
    return best


def _reads_shapes(node: Node) -> bool:
    return node.type in SHAPE_OPS or node.type == "Dims"


def _can_repeat(node: Node) -> bool:
    return node.effect is Effect.NONE and not node.bodies and node.type not in _NEVER_REPEATED


def _bytes(value: Value) -> int:
    """An estimate; zero for what is not worth dropping."""
    if not (value.dtype.is_floating or value.dtype.is_complex or value.dtype.is_bool):
        return 0
    return 0 if value.shape.is_fully_defined() and value.size <= _SMALL else value.bytes
