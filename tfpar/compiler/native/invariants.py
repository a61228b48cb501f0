"""Computes what depends on unchanged weights alone, such as their packed copies, only in a graph call's first step."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tfpar import _buffers
from tfpar.compiler.ir import effects
from tfpar.compiler.native.machine.assembly import BOOL
from tfpar.compiler.native.statements import External, Kernel, Loop, Statement, Store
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
            kernels = _invariant(statements, excluded)
            written = _written(kernels)
            used = (view.buffer for each in statements if each not in kernels for view, _ in each.accesses)
            lasting = list(dict.fromkeys(filter(written.__contains__, used)))
            fitting = np.searchsorted(np.cumsum([each.size * each.dtype.itemsize for each in lasting]), room)
            if fitting == len(lasting):
                break
            excluded.update(lasting[fitting:])
        for buffer in lasting:
            buffer.memory = _buffers.zeros([buffer.size], buffer.dtype)
            self._arrays.append(buffer.memory)
        flag = Buffer(BOOL, 1, is_variable=True, memory=self.are_stale)
        flagged: dict[Statement, Kernel] = {each: each.flagged(flag) for each in kernels}
        cleared = Loop((), "", [Store(View(flag, 0, (), 0, 1), Expression(BOOL, number=False))])
        return [*(flagged.get(each, each) for each in statements), *[cleared] * bool(kernels)]


def _invariant(statements: Sequence[Statement], excluded: set[Buffer]) -> set[Kernel]:
    """The kernels that touch nothing that others write to, and no `excluded` buffer."""
    writing = (each for each in statements if isinstance(each, Kernel) and _written([each]))
    kernels = {each for each in writing if all(map(_may_be_invariant, each.accesses))}
    changing, count = _written(each for each in statements if each not in kernels) | excluded, None
    while count != len(kernels):
        count = len(kernels)
        for each in statements:
            if isinstance(each, Kernel) and each in kernels and any(v.buffer in changing for v, _ in each.accesses):
                kernels.remove(each)
                changing |= _written([each])
    return kernels


def _written(statements: Iterable[Statement]) -> set[Buffer]:
    return {view.buffer for each in statements for view, writes in each.accesses if writes}


def _may_be_invariant(access: tuple[View, bool]) -> bool:
    (buffer, *_), writes = access
    return not writes if buffer.is_variable else not (buffer.source or buffer.is_partial)
