"""Orders statements, and groups them into stages.

A stage runs all its kernels on one block of rows before it goes on to the next block. So what one kernel writes is
still in the core's cache when the next reads it, and threads meet only between stages. Kernels can share a stage if
each block needs only what that same block has written. A cost model decides whether they do, and how large a block is.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tfpar.compiler.ir import effects
from tfpar.compiler.ir.graph import Effect
from tfpar.compiler.native import tensors
from tfpar.compiler.native.statements import External, Kernel, Loop, Statement, balance
from tfpar.compiler.native.tensors import Buffer, View

# In bytes, and in cycles for each byte or each time
_OWN_CACHE, _SHARED_CACHE = 384 << 10, 4 << 20
_FROM_SHARED_CACHE, _FROM_MEMORY = 0.06, 0.2
_CALL, _MEETING = 60, 1500
_BLOCKS = 2.0 ** np.arange(14)  # the numbers of blocks for each thread that are considered

Edges = dict[Statement, bool]  # the statements that one must follow, and whether block by block is enough


@dataclasses.dataclass(eq=False)
class Stage:
    kernels: list[Kernel]
    units: int  # each kernel's own are a multiple
    cycles: np.ndarray  # of all threads together, for each number of `_BLOCKS`
    number: int  # that of its first statement
    follows: dict["Stage", bool] = dataclasses.field(default_factory=dict)  # as in `Edges`
    leads: dict["Stage", None] = dataclasses.field(default_factory=dict)
    ancestors: int = 0  # a bit for the number of each
    waits: bool = True  # for all stages before it
    block: int = 1  # units

    @property
    def blocks(self) -> int:
        return math.ceil(self.units / self.block)


def schedule(statements: Sequence[Statement], threads: int) -> list[External | list[Stage]]:
    """TensorFlow's ops, and between them as few runs of stages as can be."""
    for each in statements:
        if isinstance(each, Loop):
            each.split(threads, ("bk" if each.has_partials else "b").__contains__)
    edges, level, floor = _dependencies(statements), dict[Statement, int](), 0
    for each in statements:  # levels take turns, for TensorFlow's ops and for kernels
        least = max([floor, *(level[other] for other in edges[each])])
        level[each] = least + (least + isinstance(each, Kernel)) % 2
        if isinstance(each, External) and each.node.attr("overlaps"):  # the rest of the backward pass runs meanwhile
            floor = level[each]
    found: list[External | list[Stage]] = []
    for number in sorted(set(level.values())):
        own = [each for each in statements if level[each] == number]
        found += [each for each in own if isinstance(each, External)]
        found += [_stages([each for each in own if isinstance(each, Kernel)], edges, threads)] if number % 2 else []
    return found


def live(statements: Sequence[Statement], wanted: Collection[Buffer]) -> list[Statement]:
    """Without what neither `wanted` nor a variable needs. A loop also loses the stores that only it has read."""
    needed, found = set(wanted), []
    for each in reversed(statements):
        if isinstance(each, Loop):
            each = each.keeping(lambda buffer: buffer.is_variable or buffer in needed)
        written = [access.view.buffer for access in each.accesses if access.writes]
        has_effect = isinstance(each, External) and effects.strongest(each.node) >= Effect.WRITE
        if has_effect or _is_check(each) or any(b in needed or b.is_variable or b is External.WORLD for b in written):
            needed.update(access.view.buffer for access in each.accesses if not access.writes)
            found.append(each)
    return found[::-1]


def _is_check(statement: Statement) -> bool:
    if isinstance(statement, External):
        return effects.only_checks(statement.node)
    return isinstance(statement, Loop) and bool(statement.fault)


def _dependencies(statements: Sequence[Statement]) -> dict[Statement, Edges]:
    found: dict[Statement, Edges] = {}
    earlier: dict[tuple[Buffer, bool], list[tuple[Statement, View, int, int]]] = {}
    checks: list[Statement] = []
    for each in statements:
        found[each] = edges = Edges()
        spans = [(view, writes, *view.span(getattr(each, "shape", ()))) for view, writes in each.accesses]
        for view, writes, low, high in spans:
            assert low >= 0 and (high < view.buffer.size or view.buffer.is_partial), "an access is out of bounds"
            conflicts = [*earlier.get((view.buffer, True), ()), *earlier.get((view.buffer, False), ()) * writes]
            for other, others_view, others_low, others_high in conflicts:
                if view.buffer.is_partial or (low <= others_high and others_low <= high):
                    edges[other] = edges.get(other, True) and _is_local(other, others_view, each, view, writes)
            if writes and view.buffer.is_variable:
                edges.update(dict.fromkeys(checks, False))
        for view, writes, low, high in spans:
            if writes and view.buffer is External.WORLD:
                earlier.pop((view.buffer, True), None)
            earlier.setdefault((view.buffer, writes), []).append((each, view, low, high))
        checks += [each] * _is_check(each)
    return found


def _is_local(first: Statement, first_view: View, second: Statement, second_view: View, writes: bool) -> bool:
    if not (isinstance(first, Kernel) and isinstance(second, Kernel)):
        return False
    if first_view.buffer.is_partial:
        return writes
    return window([(first, first_view), (second, second_view)], math.gcd(first.units, second.units)) is not None


def window(accesses: Sequence[tuple[Kernel, View]], units: int) -> tuple[int, int] | None:
    """The start and the length of a buffer's part that is the first unit's alone, if each unit has such a part."""
    steps = {kernel.step(view) * (kernel.units // units) for kernel, view in accesses}
    lows, highs = zip(*(kernel.span(view, kernel.units // units) for kernel, view in accesses), strict=True)
    return (min(lows), min(steps)) if len(steps) == 1 and max(highs) - min(lows) < min(steps) else None


def _bytes(kernel: Kernel, view: View) -> int:
    if view.buffer is tensors.INDEX:
        return 0
    count = math.prod(length for length, stride in zip(kernel.shape, view.strides, strict=True) if stride)
    return min(count * (min(view.reach, 63) + 1), view.buffer.size) * view.buffer.dtype.itemsize


def _cycles(kernel: Kernel, threads: int) -> np.ndarray:
    """What does not move with the block is read again for each. What does may overflow the cache."""
    sizes = {(a.view.buffer, bool(kernel.step(a.view))): _bytes(kernel, a.view) for a in kernel.accesses}
    fixed = sum(size * (1 + buffer.is_partial) for (buffer, moves), size in sizes.items() if not moves)
    moving, blocks = sum(size for (_, moves), size in sizes.items() if moves), _BLOCKS * threads
    misses = np.clip(np.log2(np.maximum(moving / blocks, 1) / np.array([[_OWN_CACHE], [_SHARED_CACHE]])) + 1, 0, 2) / 2
    return (
        kernel.cycles
        + blocks * (_CALL + fixed * _FROM_SHARED_CACHE)
        + moving * ([_FROM_SHARED_CACHE, _FROM_MEMORY] @ misses)
    )


def _time(units: int, cycles: np.ndarray, threads: int) -> tuple[float, int]:
    """The least cycles of the slowest thread, and the blocks for each thread that give those."""
    feasible = cycles[: max(1, math.ceil(math.log2(max(1, units / threads))) + 1)]
    return float(feasible.min()) / threads / balance(units, threads), int(_BLOCKS[feasible.argmin()])


def _stages(kernels: list[Kernel], edges: dict[Statement, Edges], threads: int) -> list[Stage]:
    stage_of: dict[Statement, Stage] = {}
    for number, kernel in enumerate(kernels):
        stage_of[kernel] = stage = Stage([kernel], kernel.units, _cycles(kernel, threads), number)
        sources = [other for other in edges[kernel] if other in stage_of]
        for other in sources:
            _link(stage_of[other], stage, edges[kernel][other])
        for other in sorted(sources, key=lambda each: -stage_of[each].number):
            first, second = stage_of[other], stage_of[kernel]
            if first in second.follows and _is_worth_merging(first, second, _passed(other, kernel), threads):
                merged, gone = _merge(first, second)
                stage_of.update(dict.fromkeys(gone.kernels, merged))
    position = {kernel: number for number, kernel in enumerate(kernels)}
    found = list(
        _in_order(sorted(set(stage_of.values()), key=lambda each: min(map(position.__getitem__, each.kernels))))
    )
    together: set[Stage] = set()
    for stage in found:
        stage.kernels.sort(key=position.__getitem__)
        stage.block = _block(stage, threads)
        stage.waits = not together.isdisjoint(stage.follows) or _is_large(stage, together)
        together = {stage} if stage.waits else together | {stage}
    return found


def _is_large(stage: Stage, together: set[Stage]) -> bool:
    """Stages that run together cannot reuse each other's memory."""
    return sum(float(each.cycles[0]) for each in together) > 200 * _MEETING and stage.cycles[0] > 20 * _MEETING


def _passed(first: Statement, second: Kernel) -> int:
    """The bytes that both use."""
    buffers = {each.view.buffer for each in first.accesses}
    return sum({view.buffer: _bytes(second, view) for view, _ in second.accesses if view.buffer in buffers}.values())


def _link(first: Stage, second: Stage, is_local: bool) -> None:
    second.follows[first], first.leads[second] = second.follows.get(first, True) and is_local, None
    second.ancestors |= first.ancestors | 1 << first.number


def _joint_units(first: Stage, second: Stage) -> int:
    """One block has all units of stages that cannot go block by block."""
    return math.gcd(first.units, second.units) if second.follows[first] else 1


def _is_worth_merging(first: Stage, second: Stage, passed: int, threads: int) -> bool:
    if any(each.ancestors >> first.number & 1 for each in second.follows if each is not first):
        return False
    if not second.follows[first] and any(each.has_partials for each in (*first.kernels, *second.kernels)):
        return False
    apart = sum(_time(each.units, each.cycles, threads)[0] for each in (first, second)) + _MEETING
    if second.follows[first]:
        apart += 2 * passed * (_FROM_MEMORY if passed > _SHARED_CACHE else _FROM_SHARED_CACHE) / threads
    return _time(_joint_units(first, second), first.cycles + second.cycles, threads)[0] <= apart


def _merge(first: Stage, second: Stage) -> tuple[Stage, Stage]:
    """The stage that stays, and the other."""
    first.units, first.cycles = _joint_units(first, second), first.cycles + second.cycles
    first.kernels += second.kernels
    del second.follows[first], first.leads[second]
    before = first.ancestors
    for other, is_local in second.follows.items():
        del other.leads[second]
        _link(other, first, is_local)
    for other in second.leads:
        _link(first, other, other.follows.pop(second))
    pending = list(first.leads) if first.ancestors != before or second.leads else []
    reached = first.ancestors | 1 << first.number
    seen = set(pending)
    while pending:
        (each := pending.pop()).ancestors |= reached
        pending += (later := [other for other in each.leads if other not in seen])
        seen.update(later)
    return first, second


def _in_order(stages: list[Stage]) -> Iterator[Stage]:
    """Each as early as its first statement was, after what it must follow."""
    done: set[Stage] = set()
    rank = {stage: number for number, stage in enumerate(stages)}
    pending = stages[::-1]
    while pending:
        if missing := [each for each in pending[-1].follows if each not in done]:
            pending += sorted(missing, key=rank.__getitem__, reverse=True)
        elif (stage := pending.pop()) not in done:
            done.add(stage)
            yield stage


def _block(stage: Stage, threads: int) -> int:
    """Near the best size, one that leaves the threads equal work."""
    best = _time(stage.units, stage.cycles, threads)[1]
    if stage.cycles[0] < _MEETING:
        return stage.units

    def cost(count: int) -> float:
        size = math.ceil(stage.units / (count * threads))
        longest = size * math.ceil(math.ceil(stage.units / size) / threads)
        return longest * (1 + 0.02 * abs(math.log2(count / best)) + 0.01 * bool(stage.units % size))

    count = min(range(max(1, best - min(best // 2, 32)), best + min(best, 32) + 1), key=cost)
    return math.ceil(stage.units / (count * threads))
