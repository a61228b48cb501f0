"""From statements to a graph whose `Kernels` ops run them: gives buffers their memory, and writes each op's table."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfpar import _buffers
from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Effect, Graph, Node, Origin, Value
from tfpar.compiler.native import stages, tables, tensors
from tfpar.compiler.native.lowering import Lowering, Replica, Rolled
from tfpar.compiler.native.machine import gemm, jit, loops, runtime
from tfpar.compiler.native.machine.assembly import BOOL
from tfpar.compiler.native.machine.runtime import Argument, Program
from tfpar.compiler.native.stages import Stage
from tfpar.compiler.native.statements import External, Kernel, Loop, Product, Statement, Store
from tfpar.compiler.native.tensors import Buffer, Expression, View

_BAD_SIZE = "A tensor does not have the shape that the step has declared for it."
_SET = Buffer(BOOL, 1, data=np.ones(1, BOOL))
_addresses: dict[Hashable, int] = {}  # of the loops that this process has compiled, by signature


def compile_graph(source: Graph, replica: Replica) -> Graph:
    try:
        lowering = Lowering(source, replica, unrolls=True)
    except Rolled:
        lowering = Lowering(source, replica, unrolls=False)
    return _linked(lowering, replica)


def compile_upkeep(source: Graph, replica: Replica, action: Callable[[tables.Deferral], None]) -> Graph:
    """A graph without parameters or results, which wakes or flushes the step's deferred tables."""
    handles = Graph(nodes=[node for node in source.nodes if node.type == "Captured"])
    replica = dataclasses.replace(replica, arguments=(), invariants=None)
    lowering = Lowering(handles, replica, unrolls=True)
    for each in lowering.deferrals:
        action(each)
    return _linked(lowering, replica)


def _linked(lowering: Lowering, replica: Replica) -> Graph:
    graph, wanted = lowering.graph, [lowering.buffer_of(value) for value in lowering.graph.results]
    statements: Sequence[Statement] = stages.live(lowering.builder.statements, [each for each in wanted if each])
    statements = replica.invariants.kept(statements, lowering.exports) if replica.invariants else statements
    steps = stages.schedule(statements, replica.threads)
    runs = [each for each in steps if isinstance(each, list)]
    linker = _Linker(runs, lowering.exports, replica) if runs else None
    for step in steps:
        if isinstance(step, External):
            writers = (linker.writers.get(buffer) for buffer in step.buffers if linker and buffer in lowering.exports)
            awaited = [each for each in writers if each and not {v.node for v in step.node.operands()} >= {each}]
            step.node.control_inputs = (*step.node.control_inputs, *awaited)
            graph.nodes.append(step.node)
        elif linker:
            graph.nodes += linker.nodes_for(step)
    graph.cut_control_inputs("what it waited for is not needed")
    return graph


def _allocate(lifetimes: Iterable[tuple[Buffer, int, int, int]]) -> tuple[dict[Buffer, int], int]:
    """Takes buffers with their bytes, and their first and last time of use. Returns their offsets, and the total."""
    offsets, total = {}, 0
    taken: list[tuple[int, int, int]] = []  # start, end and last time, in the order of their starts
    for buffer, size, first, last in sorted(lifetimes, key=lambda each: (each[2], -each[1])):
        taken = [each for each in taken if each[2] >= first]
        size, start = (
            -(-size // 64) * 64 + 192 * (size >= 4096),
            0,
        )  # equal sizes must not map to equal sets of the cache
        for others_start, others_end, _ in taken:
            if start + size <= others_start:
                break
            start = others_end
        bisect.insort(taken, (start, start + size, last))
        offsets[buffer], total = start, max(total, start + size)
    return offsets, total


def _lifetimes(
    groups: Iterable[tuple[int, Iterable[Kernel]]], size_of: Callable[[Buffer], int]
) -> list[tuple[Buffer, int, int, int]]:
    """Of the buffers that have a size, given the kernels that run at each time."""
    times: dict[Buffer, list[int]] = {}
    for time, kernels in groups:
        for view, _ in (access for kernel in kernels for access in kernel.accesses):
            times.setdefault(view.buffer, [time, time])[1] = time
    return [(buffer, size, first, last) for buffer, (first, last) in times.items() if (size := size_of(buffer))]


class _Linker:
    """The arena is one tensor, which each op hands to the next. It has the threads' counters, each thread's scratch
    memory, and the buffers that last beyond a stage. Of the others, only one block exists, in the scratch memory.
    """

    def __init__(self, runs: list[list[Stage]], exports: dict[Buffer, Value], replica: Replica) -> None:
        self._replica, self._exports = replica, exports
        self.writers: dict[Buffer, Node] = {}  # the last of each export
        self._arena: Value | None = None
        self._previous: tuple[Node, ...] = ()
        everything = [stage for run in runs for stage in run]
        users: dict[Buffer, list[tuple[Stage, Kernel, View]]] = {}
        for stage, kernel in ((each, kernel) for each in everything for kernel in each.kernels):
            for view, _ in kernel.accesses:
                users.setdefault(view.buffer, []).append((stage, kernel, view))
        own = {b: u for b, u in users.items() if b.data is None and b.memory is None and not (b.source or b in exports)}
        own.pop(tensors.INDEX, None)
        self._windows = {buffer: found for buffer, each in own.items() if (found := self._window(buffer, each))}
        self._offsets, scratch = dict[Buffer, int](), 0
        for stage in everything:

            def block_bytes(buffer: Buffer, block: int = stage.block) -> int:
                return self._windows.get(buffer, (0, 0))[1] * block * buffer.dtype.itemsize

            offsets, total = _allocate(_lifetimes(enumerate([each] for each in stage.kernels), block_bytes))
            self._offsets, scratch = self._offsets | offsets, max(scratch, total)

        def lasting_bytes(buffer: Buffer) -> int:
            copies = (buffer in own and buffer not in self._windows) * (replica.threads if buffer.is_partial else 1)
            return copies * buffer.size * buffer.dtype.itemsize

        times = itertools.accumulate(stage.waits or stage is run[0] for run in runs for stage in run)
        offsets, total = _allocate(
            _lifetimes(zip(times, (each.kernels for each in everything), strict=True), lasting_bytes)
        )
        self._offsets |= offsets
        self._scratch_start = -(-runtime.counter_bytes(max(map(len, runs)), replica.threads) // 64) * 64
        self._scratch_step = gemm.SCRATCH_BYTES + scratch
        self._lasting_start = self._scratch_start + replica.threads * self._scratch_step
        self._arena_bytes = self._lasting_start + total
        self._fills = {stage: _fills(stage, lambda buffer: users[buffer][0][0]) for stage in everything}
        self._loops = self._compile([block for stage in everything for block in self._blocks_of_loops(stage)])

    @staticmethod
    def _window(buffer: Buffer, users: list[tuple[Stage, Kernel, View]]) -> tuple[int, int] | None:
        """The start and the length of one unit's part, for a buffer that does not outlast a block."""
        stage = users[0][0]
        if buffer.is_partial or any(each is not stage for each, _, _ in users):
            return None
        if stage.units == 1:
            return 0, buffer.size
        return stages.window([(kernel, view) for _, kernel, view in users], stage.units)

    def _blocks_of_loops(self, stage: Stage) -> list[tuple[Loop, int]]:
        own = [each for each in stage.kernels if isinstance(each, Loop)]
        found = [(each, size * (each.units // stage.units)) for each in own for size in _sizes(stage)]
        return found + [(each, 1) for each in self._fills[stage]]

    def _compile(self, blocks: list[tuple[Loop, int]]) -> dict[tuple[Loop, int], int]:
        lanes = self._replica.lanes
        keys = {block: (lanes, loops.signature(*block)) for block in blocks}
        missing = {key: block for block, key in keys.items() if key not in _addresses}
        functions = [loops.generate(*block, lanes) for block in missing.values()]
        _addresses.update(zip(missing, jit.load(functions, self._replica.cache), strict=True))
        return {block: _addresses[key] for block, key in keys.items()}

    def nodes_for(self, run: list[Stage]) -> list[Node]:
        """The op, after those that give it its table and the variables that it only reads."""
        new, touched = ops.NewOps(Origin("kernels")), dict[Buffer, bool]()
        for view, writes in (access for stage in run for kernel in stage.kernels for access in kernel.accesses):
            touched[view.buffer] = writes or touched.get(view.buffer, False)
        inputs: dict[Buffer | None, Value] = {None: self._arena} if self._arena else {}
        variables, outputs = dict[Buffer | None, Value](), dict[Buffer | None, Value]()
        for buffer, writes in touched.items():
            dtype = tf.as_dtype(buffer.dtype)
            if buffer.source and buffer.is_variable and writes:
                variables[buffer] = buffer.source
            elif buffer.source and buffer.is_variable:
                inputs[buffer] = new("ReadVariableOp", buffer.source, like=Value(dtype), dtype=dtype)
            elif value := buffer.source or self._exports.get(buffer):
                (inputs if buffer.source or buffer in self.writers else outputs)[buffer] = value
        if not self._arena:
            self._arena = outputs[None] = Value(tf.uint8, [self._arena_bytes])
        outputs = outputs or {Buffer(np.dtype("uint8"), 1): Value(tf.uint8, [1])}  # an op must have one
        words = self._table(run, [*inputs, *variables, *outputs], (len(inputs), len(variables)), [*outputs.values()])
        table = new.node("Captured", [], [Value(tf.int64, words.shape)], tensor=_buffers.as_tensor(words)).output
        operands = [table, *inputs.values(), *variables.values()]
        node = new.node("Kernels", operands, [*outputs.values()], stages=len(run))
        node.effect, node.control_inputs = Effect.WRITE, self._previous
        self.writers |= {buffer: node for buffer, writes in touched.items() if writes and buffer in self._exports}
        self._previous = (node,)
        return new.nodes

    def _table(
        self, run: list[Stage], slots: list[Buffer | None], counts: tuple[int, int], outputs: list[Value]
    ) -> np.ndarray:
        replica, table = self._replica, _Table({buffer: runtime.FIRST_SLOT + n for n, buffer in enumerate(slots)})
        rows, tasks, needs = [], 0, 0
        for stage in run:
            needs = tasks if stage.waits else needs
            own = replica.threads if any(each.has_partials for each in stage.kernels) else stage.blocks
            lists = [
                self._calls(table, stage, self._fills[stage], 1),
                *(self._calls(table, stage, stage.kernels, size) for size in _sizes(stage)),
            ]
            rows += [needs, own, stage.blocks, *lists[:2], lists[-1]]
            tasks += own
        sizes = [self._arena_bytes if each is None else each.size * each.dtype.itemsize for each in slots]
        shapes = [n for each in outputs for n in (each.dtype.as_datatype_enum, each.shape.rank, *each.shape)]
        head = {
            Program.TEAM: runtime.team(replica.team, replica.threads, replica.cache) * (replica.threads > 1),
            Program.THREADS: replica.threads,
            Program.INPUTS: counts[0],
            Program.VARIABLES: counts[1],
            Program.OUTPUTS: len(outputs),
            Program.STAGES: len(run),
            Program.TASKS: tasks,
            Program.ARENA: table.slots[None],
            Program.BAD_SIZE: table.add_text(_BAD_SIZE),
            Program.SIZE_LIST: table.add(sizes),
            Program.OUTPUT_LIST: table.add(shapes),
            Program.STAGE_LIST: table.add(rows),
        }
        return table.finished([head[each] for each in Program])

    def _calls(self, table: "_Table", stage: Stage, kernels: Sequence[Kernel], size: int) -> int:
        words: list[int] = []
        for kernel in kernels:
            units, message = max(1, size * (kernel.units // stage.units)), 0
            if isinstance(kernel, Product):
                function, *tiles = _library(self._replica.lanes, kernel.has_pairs, self._replica.cache)
                plan, views = (
                    table.add(gemm.plan(kernel, units, self._replica.lanes, tiles)),
                    [kernel.a, kernel.b, kernel.c],
                )
                more = [
                    (runtime.PROGRAM_SLOT, plan, 0, 0, 0),
                    (table.slots[None], self._scratch_start, 0, 0, self._scratch_step),
                    self._argument(table, stage, kernel, kernel.flag or View(_SET, 0, (0,) * len(kernel.shape))),
                ]
            else:
                assert isinstance(kernel, Loop)
                function, views, more = self._loops[kernel, units], loops.bases(kernel), []
                message = table.add_text(kernel.fault[1]) if kernel.fault else 0
            arguments = [*(self._argument(table, stage, kernel, view) for view in views), *more]
            assert len(arguments) <= runtime.MOST_ARGUMENTS and all(len(each) == len(Argument) for each in arguments)
            words += [function, message, len(arguments), *itertools.chain(*arguments)]
        return table.add([*words, 0])

    def _argument(self, table: "_Table", stage: Stage, kernel: Kernel, view: View) -> tuple[int, int, int, int, int]:
        buffer, size, arena = view.buffer, view.buffer.dtype.itemsize, table.slots[None]
        if buffer in self._windows:
            start = self._scratch_start + gemm.SCRATCH_BYTES + self._offsets[buffer]
            return arena, start + (view.offset - self._windows[buffer][0]) * size, 0, 0, self._scratch_step
        slot, start = table.slots.get(buffer, runtime.NO_SLOT), 0
        if buffer.data is not None:
            slot, start = runtime.PROGRAM_SLOT, table.add(buffer.data)
        elif buffer.memory is not None:
            start = buffer.memory.ctypes.data
        elif buffer in self._offsets:
            slot, start = arena, self._lasting_start + self._offsets[buffer]
        is_own = buffer.is_partial and (view, True) in kernel.accesses
        step = kernel.step(view) * (kernel.units // stage.units) * stage.block
        return slot, start + view.offset * size, step * size, is_own * buffer.size * size, 0


class _Table:
    def __init__(self, slots: dict[Buffer | None, int]) -> None:
        self.slots, self._size = slots, 128
        self._places: dict[bytes, int] = {}

    def add(self, values: Sequence[int] | np.ndarray) -> int:
        """Returns their distance from the start, in bytes."""
        data = np.asarray(values, getattr(values, "dtype", np.int64)).tobytes()
        if data not in self._places:
            self._places[data], self._size = self._size, self._size + -(-len(data) // 64) * 64
        return self._places[data]

    def add_text(self, text: str) -> int:
        return self.add(np.frombuffer(text.encode() + b"\0", np.uint8))

    def finished(self, head: list[int]) -> np.ndarray:
        words = _buffers.zeros([self._size // 8], np.int64)
        words[: len(head)] = head
        for data, place in self._places.items():
            words.view(np.uint8)[place : place + len(data)] = np.frombuffer(data, np.uint8)
        return words


def _sizes(stage: Stage) -> list[int]:
    """The units of a block, and of the last one if that differs."""
    return list(dict.fromkeys([stage.block, stage.units - (stage.blocks - 1) * stage.block]))


def _fills(stage: Stage, first_stage: Callable[[Buffer], Stage]) -> list[Loop]:
    """With which a task begins its partial results. Later stages may add to those."""
    found: dict[Buffer, float] = {}
    for kernel in stage.kernels:
        stores = kernel.stores if isinstance(kernel, Loop) else []
        combines = {store.view.buffer: store.combine for store in stores}
        for buffer in (view.buffer for view, writes in kernel.accesses if writes and view.buffer.is_partial):
            if first_stage(buffer) is stage:
                found[buffer] = loops.identity(combines.get(buffer) or "sum", buffer.dtype)
    return [Loop((b.size,), "b", [Store(View(b, 0, (1,)), Expression(b.dtype, number=n))]) for b, n in found.items()]


@functools.cache
def _library(lanes: int, has_pairs: bool, folder: Path | None) -> list[int]:
    return jit.load(gemm.library(lanes, has_pairs), folder)
