"""Computes what depends on unchanged weights alone, such as their packed copies, only in a graph call's first step."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from tfpar import _buffers
from tfpar.compiler.ir import effects
from tfpar.compiler.native.machine.assembly import BOOL
from tfpar.compiler.native.statements import External, Loop, Statement, Store
from tfpar.compiler.native.tensors import Buffer, Expression, View

_MOST_BYTES = 96 << 20  # for all sizes of batch


class Invariants:
    """The memory in which one replica keeps them. Whoever calls a graph must first set `are_stale`."""

    def __init__(self) -> None:
        self.are_stale = np.ones((), BOOL)
        self._arrays: list[np.ndarray] = []

    def kept(self, statements: Sequence[Statement], exports: Collection[Buffer]) -> Sequence[Statement]:
        """The statements, of which the invariant ones run only while `are_stale`."""
        nodes = (node for each in statements if isinstance(each, External) for node in each.node.walk())
        if any(map(effects.is_python_call, nodes)):  # which may assign to any variable
            return statements
        excluded, room = set(exports), _MOST_BYTES - sum(each.nbytes for each in self._arrays)
        while True:
            loops = _invariant(statements, excluded)
            written = {store.view.buffer for loop in loops for store in loop.stores}
            used = (view.buffer for each in statements if each not in loops for view, _ in each.accesses)
            lasting = list(dict.fromkeys(filter(written.__contains__, used)))
            fitting = np.searchsorted(np.cumsum([each.size * each.dtype.itemsize for each in lasting]), room)
            if fitting == len(lasting):
                break
            excluded.update(lasting[fitting:])
        for buffer in lasting:
            buffer.memory = _buffers.zeros([buffer.size], buffer.dtype)
            self._arrays.append(buffer.memory)
        flag = Buffer(BOOL, 1, is_variable=True, memory=self.are_stale)
        flagged: dict[Statement, Loop] = {
            each: dataclasses.replace(each, flag=View(flag, 0, (0,) * len(each.shape))) for each in loops
        }
        cleared = Loop((), "", [Store(View(flag, 0, (), 0, 1), Expression(BOOL, number=False))])
        return [*(flagged.get(each, each) for each in statements), *[cleared] * bool(loops)]


def _invariant(statements: Sequence[Statement], excluded: set[Buffer]) -> set[Loop]:
    """The loops that touch nothing that others write to, and no `excluded` buffer."""
    loops = {e for e in statements if isinstance(e, Loop) and e.stores and all(map(_may_be_invariant, e.accesses))}
    changing = {view.buffer for each in statements if each not in loops for view, writes in each.accesses if writes}
    changing, count = changing | excluded, None
    while count != len(loops):
        count = len(loops)
        for each in statements:
            if isinstance(each, Loop) and each in loops and any(view.buffer in changing for view, _ in each.accesses):
                loops.remove(each)
                changing.update(store.view.buffer for store in each.stores)
    return loops


def _may_be_invariant(access: tuple[View, bool]) -> bool:
    (buffer, *_), writes = access
    return not writes if buffer.is_variable else not (buffer.source or buffer.is_partial)
