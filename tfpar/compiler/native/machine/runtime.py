"""Runs a program, which is a table of integers, as one of TensorFlow's ops, on a team of threads.

A program is a list of stages. A stage has tasks, a task has blocks, and a block makes the stage's calls of kernels.
Each thread takes the tasks of its own share first, and then any that are left. So no result depends on which threads
take part, and a thread that the system has put aside holds nobody up.
"""

import ctypes
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Node
from tfpar.compiler.native.machine import jit
from tfpar.compiler.native.machine.assembly import INT, LONG, Code, Register, Variable, where

OP = "TfparKernels"
LINE = 8  # words in a line of the cache
MOST_ARGUMENTS = 512
_INVALID_ARGUMENT = 3
_SPINS_BEFORE_YIELD, _SPINS_BEFORE_SLEEP = 1 << 6, 1 << 13  # a spin takes 10 to 50 ns
_FUTEX, _WAIT, _WAKE, _HUGE_PAGES = 202, 128, 129, 14  # Linux's numbers


class Program(enum.IntEnum):
    """The first words of a program. Its lists are given by their distance from its start, in bytes."""

    TEAM, THREADS, INPUTS, VARIABLES, OUTPUTS, STAGES, TASKS, ARENA, BAD_SIZE, SIZE_LIST, OUTPUT_LIST, STAGE_LIST = (
        range(12)
    )


class Stage(enum.IntEnum):
    """It waits until `NEEDS` tasks have ended. A task begins with the first list of calls, and the stage's last block
    has a list of its own."""

    NEEDS, TASKS, BLOCKS, FIRST_CALLS, CALLS, LAST_CALLS = range(6)


class Call(enum.IntEnum):
    """Its arguments follow. A list of calls ends with a function of 0."""

    FUNCTION, MESSAGE, ARGUMENTS = range(3)


class Argument(enum.IntEnum):
    """An address: that in a slot, plus an offset, plus steps for the number of the block, the task and the thread."""

    SLOT, OFFSET, BLOCK_STEP, TASK_STEP, THREAD_STEP = range(5)


NO_SLOT, PROGRAM_SLOT, FIRST_SLOT = range(3)  # the op's inputs, variables and outputs follow


class _Job(enum.IntEnum):
    PROGRAM, SLOTS, FAULT, ROUNDING = range(4)
    ENDED, SIZE = 2 * LINE, 3 * LINE


class _Team(enum.IntEnum):
    JOB, POSTS, BUSY, ACTIVE, ASLEEP, NUMBERED = range(0, 6 * LINE, LINE)


def counter_bytes(stages: int, threads: int) -> int:
    """The arena starts with a counter for each share of each stage."""
    return 8 * (stages + LINE) * threads


@ops.kernel("Kernels")
def _kernels(node: Node, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
    types, count = [value.dtype for value in node.outputs], sum(each.dtype == tf.resource for each in inputs)
    attrs = {
        "Inputs": ops.attribute(
            list={"type": [each.dtype.as_datatype_enum for each in inputs[1 : len(inputs) - count]]}
        ),
        "Outputs": ops.attribute(list={"type": [each.as_datatype_enum for each in types]}),
        "N": ops.attribute(i=count),
    }
    outputs = ops.create_op(OP, inputs, types, attrs).outputs
    for tensor, value in zip(outputs, node.outputs, strict=True):
        tensor.set_shape(value.shape)
    return outputs


@functools.cache
def team(replica: int, threads: int, folder: Path | None) -> int:
    """The address of a replica's team. Its threads sleep between steps, and last as long as the process."""
    helper, address = _registered(folder), _c("calloc", len(_Team) * LINE, 8)
    handle = ctypes.c_int64()
    for _ in range(threads - 1):
        _c("pthread_create", ctypes.addressof(handle), 0, helper, address)
    return address


def _c(name: str, *arguments: int | bytes) -> int:
    types = [ctypes.c_char_p if isinstance(each, bytes) else ctypes.c_int64 for each in arguments]
    return int(ctypes.CFUNCTYPE(ctypes.c_int64, *types)(jit.address_of(name))(*arguments))


_helper: list[int] = []


def _registered(folder: Path | None) -> int:
    """Registers the op through TensorFlow's C API for plug-ins, once. Returns the function that helper threads run."""
    if _helper:
        return _helper[0]
    jit.load([_work(), _copy()], folder)
    compute, helper = jit.load([_compute(), _help()], folder)
    status, name = _c("TF_NewStatus"), OP.encode()
    op = _c("TF_NewOpDefinitionBuilder", name)
    for text in b"Inputs: list(type) >= 0", b"N: int >= 0", b"Outputs: list(type)":
        _c("TF_OpDefinitionBuilderAddAttr", op, text)
    for text in b"program: int64", b"inputs: Inputs", b"variables: N * resource":
        _c("TF_OpDefinitionBuilderAddInput", op, text)
    _c("TF_OpDefinitionBuilderAddOutput", op, b"outputs: Outputs")
    _c("TF_OpDefinitionBuilderSetIsStateful", op, 1)
    _c("TF_OpDefinitionBuilderSetShapeInferenceFunction", op, jit.address_of("TF_ShapeInferenceContextSetUnknownShape"))
    _c("TF_RegisterOpDefinition", op, status)
    _c("TF_RegisterKernelBuilder", name, _c("TF_NewKernelBuilder", name, b"CPU", 0, compute, 0), status)
    _helper.append(helper)
    return helper


def _word(address: Register, index: Register | int, how: str = "") -> Register:
    return address.code.load(LONG, address, index if isinstance(index, Register) else int(index), how=how)


def _spin(code: Code, condition: Callable[[Register], Register]) -> None:
    """While it holds, given the number of spins. Other threads get the core in between."""
    spins = Variable(code.constant(0))
    with code.while_(lambda: condition(spins.value)):
        spins.value += 1
        code.line("call void @llvm.x86.sse2.pause()")
        with code.when((spins.value % _SPINS_BEFORE_YIELD).equals(0)):
            code.call("sched_yield")


def _work() -> Code:
    """A thread's part in a job."""
    code = Code(2)
    job, thread = code.arguments
    program, slots = _word(job, _Job.PROGRAM), _word(job, _Job.SLOTS)
    threads, stages = _word(program, Program.THREADS), _word(program, Program.STAGES)
    counters, addresses = _word(slots, _word(program, Program.ARENA)), code.local_array(MOST_ARGUMENTS)

    def run(calls: Register, block: Register, task: Register) -> None:
        call = Variable(program + calls)
        with code.while_(
            lambda: _word(call.value, Call.FUNCTION).differs(0) & _word(job, _Job.FAULT, "atomic").equals(0)
        ):
            count = _word(call.value, Call.ARGUMENTS)
            for index in code.range(count):
                slot, offset, *steps = (_word(call.value, len(Call) + index * len(Argument) + int(n)) for n in Argument)
                address = _word(slots, slot) + offset + steps[0] * block + steps[1] * task + steps[2] * thread
                code.store(address, addresses, index)
            with code.when(code.call(_word(call.value, Call.FUNCTION), addresses).differs(0)):
                code.atomic("xchg", job, _Job.FAULT, program + _word(call.value, Call.MESSAGE))
            call.value += 8 * (len(Call) + count * len(Argument))

    for number in code.range(stages):
        stage = program + _word(program, Program.STAGE_LIST) + 8 * len(Stage) * number
        tasks, blocks = _word(stage, Stage.TASKS), _word(stage, Stage.BLOCKS)
        _spin(code, lambda _, stage=stage: _word(job, _Job.ENDED, "atomic") < _word(stage, Stage.NEEDS))  # type: ignore[misc]
        ended = Variable(code.constant(0))
        for task in _claimed(code, counters + 8 * number, 8 * (stages + LINE), thread, threads, tasks):
            first, end = task * blocks / tasks, (task + 1) * blocks / tasks
            run(_word(stage, Stage.FIRST_CALLS), first, task)
            for index in code.range(end - first):
                is_last = (first + index + 1).equals(blocks)
                run(_word(stage, where(is_last, int(Stage.LAST_CALLS), int(Stage.CALLS))), first + index, task)
            ended.value += 1
        with code.when(ended.value > 0):
            code.atomic("add", job, _Job.ENDED, ended.value)
    return code


def _claimed(
    code: Code, counters: Register, spacing: Register, thread: Register, threads: Register, tasks: Register
) -> Iterator[Register]:
    for turn in code.range(threads):
        share = (thread + turn) % threads
        first, end = ((each * tasks + threads - 1) / threads for each in (share, share + 1))
        counter = counters + share * spacing
        with code.while_(lambda first=first, end=end, at=counter: first + _word(at, 0, "atomic") < end):  # type: ignore[misc]
            task = first + code.atomic("add", counter, 0, 1)
            with code.when(task < end):
                yield task


def _help() -> Code:
    """A helper thread. It rounds, and flushes tiny numbers to zero, as the thread that has posted the job does."""
    code = Code(1)
    (team,), work = code.arguments, _work_name()
    thread, seen = code.atomic("add", team, _Team.NUMBERED, 1) + 1, Variable(code.constant(0))

    def is_idle() -> Register:
        return _word(team, _Team.POSTS, "atomic").equals(seen.value)

    with code.while_(lambda: thread > 0):
        _spin(code, lambda spins: is_idle() & (spins < _SPINS_BEFORE_SLEEP))
        with code.while_(is_idle):
            code.atomic("add", team, _Team.ASLEEP, 1)
            code.call("syscall", _FUTEX, team + 8 * _Team.POSTS, _WAIT, seen.value & 0xFFFFFFFF, 0)
            code.atomic("add", team, _Team.ASLEEP, -1)
        seen.value = _word(team, _Team.POSTS, "atomic")
        code.atomic("add", team, _Team.ACTIVE, 1)
        with code.when((job := _word(team, _Team.JOB, "atomic")).differs(0)):
            code.call("fesetenv", job + 8 * _Job.ROUNDING)
            code.call(work, job, thread)
        code.atomic("add", team, _Team.ACTIVE, -1)
    return code


def _work_name() -> str:
    return jit.name_of(_work())


def _copy() -> Code:
    """TensorFlow calls this to copy a variable that something else still holds, before the op changes it."""
    code = Code(3)
    _, source, target = code.arguments
    size = code.call("TF_TensorByteSize", source)
    code.call("memcpy", code.call("TF_TensorData", target), code.call("TF_TensorData", source), size)
    for each in source, target:
        code.call("TF_DeleteTensor", each)
    return code


def _compute() -> Code:
    """The op's kernel. It checks the size of each tensor, so a program never runs on memory that does not fit it."""
    code = Code(2)
    context, status, held = code.arguments[1], code.call("TF_NewStatus"), code.local_array(1)
    code.call("TF_GetInput", context, 0, held, status)
    program = code.call("TF_TensorData", _word(held, 0))
    inputs, variables, outputs = (_word(program, each) for each in (Program.INPUTS, Program.VARIABLES, Program.OUTPUTS))
    total = inputs + variables + outputs
    tensors, slots, job = (
        code.local_array(total),
        code.local_array(total + FIRST_SLOT),
        code.local_array(int(_Job.SIZE)),
    )
    code.call("memset", tensors, 0, 8 * total)
    code.call("memset", job, 0, 8 * _Job.SIZE)
    code.store(code.constant(0), slots, NO_SLOT)
    code.store(program, slots, PROGRAM_SLOT)
    code.store(program, job, int(_Job.PROGRAM))
    code.store(slots, job, int(_Job.SLOTS))

    def is_well() -> Register:
        return code.call("TF_GetCode", status).cast(INT).equals(0)

    output = Variable(program + _word(program, Program.OUTPUT_LIST))  # each has its type, its rank and its lengths
    for index in code.range(total):
        place, size = tensors + 8 * index, _word(program + _word(program, Program.SIZE_LIST), index)
        with code.when(is_well() & (index < inputs)):
            code.call("TF_GetInput", context, index + 1, place, status)
        with code.when(is_well() & (index >= inputs) & (index < inputs + variables)):
            copy = code.address_of(jit.name_of(_copy()), 3)
            code.call("TF_GetInputTensorFromVariable", context, index + 1, 0, 0, 0, copy, place, status)
        with code.when(is_well() & (index >= inputs + variables)):
            kind, rank, number = _word(output.value, 0), _word(output.value, 1), index - inputs - variables
            code.store(
                code.call("TF_AllocateOutput", context, number, kind, output.value + 16, rank, size, status), place
            )
            output.value += 8 * (2 + rank)
        with code.when(is_well() & _word(place, 0).differs(0)):
            code.store(code.call("TF_TensorData", _word(place, 0)), slots, index + FIRST_SLOT)
        with code.when(is_well()):
            is_fit = Variable(code.constant(0))
            with code.when(_word(place, 0).differs(0)):
                is_fit.value = code.call("TF_TensorByteSize", _word(place, 0)).equals(size).cast(LONG)
            with code.when(is_fit.value.equals(0)):
                code.call("TF_SetStatus", status, _INVALID_ARGUMENT, program + _word(program, Program.BAD_SIZE))
    with code.when(is_well()):
        _run(code, job, program, slots)
        with code.when((fault := _word(job, _Job.FAULT)).differs(0)):
            code.call("TF_SetStatus", status, _INVALID_ARGUMENT, fault)
    with code.when(~is_well()):
        code.call("TF_OpKernelContext_Failure", context, status)
    for index in code.range(total):
        code.call("TF_DeleteTensor", _word(tensors, index))
    code.call("TF_DeleteTensor", _word(held, 0))
    code.call("TF_DeleteStatus", status)
    return code


def _run(code: Code, job: Register, program: Register, slots: Register) -> None:
    """If the team is busy with another op, this thread does all tasks."""
    team, threads, stages = (_word(program, each) for each in (Program.TEAM, Program.THREADS, Program.STAGES))
    number = _word(program, Program.ARENA)
    arena, size = _word(slots, number), _word(program + _word(program, Program.SIZE_LIST), number - FIRST_SLOT)
    with code.when(size > (4 << 20)):
        code.call("madvise", arena & -4096, size, _HUGE_PAGES)
    code.call("memset", arena, 0, 8 * (stages + LINE) * threads)
    has_team = Variable(team.differs(0))
    with code.when(has_team.value):
        has_team.value = code.atomic("xchg", team, _Team.BUSY, 1).equals(0)
    with code.when(has_team.value):
        code.call("fegetenv", job + 8 * _Job.ROUNDING)
        code.atomic("xchg", team, _Team.JOB, job)
        code.atomic("add", team, _Team.POSTS, 1)
        with code.when(_word(team, _Team.ASLEEP, "atomic") > 0):
            code.call("syscall", _FUTEX, team + 8 * _Team.POSTS, _WAKE, threads, 0)
    code.call(_work_name(), job, 0)
    _spin(code, lambda _: _word(job, _Job.ENDED, "atomic") < _word(program, Program.TASKS))
    with code.when(has_team.value):
        code.atomic("xchg", team, _Team.JOB, 0)
        _spin(code, lambda _: _word(team, _Team.ACTIVE, "atomic") > 0)
        code.atomic("xchg", team, _Team.BUSY, 0)
