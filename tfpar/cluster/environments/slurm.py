"""Reads the tasks of a job step from the variables that `srun` sets."""

import contextlib
import re
from collections.abc import Mapping

import psutil

from tfpar.cluster.environments.worker_info import WorkerInfo, on_hosts, read_port
from tfpar.errors import SetupError

# Below Linux's range for outgoing connections. Each step has a block, far from those of the jobs and steps beside it.
_FIRST_PORT, _BLOCKS, _PORTS_IN_BLOCK, _BLOCKS_BETWEEN_STEPS = 20000, 311, 32, 97
_SPECIAL_STEPS = 0xFFFFFFF0  # from here up: the batch script's own step, and an interactive shell's
_GPUS = re.compile(r"(gres[/:])?gpu(:[^:=]+)??([:=](?P<count>\d+))?")  # as in gres/gpu=2, or gres:gpu:a100:2


def read(environment: Mapping[str, str]) -> WorkerInfo | None:
    """None outside a step of several tasks."""

    def variable(*names: str) -> str:
        return next((environment[name] for name in names if environment.get(name)), "")

    step = variable("SLURM_STEP_ID", "SLURM_STEPID")
    if not (variable("SLURM_STEP_NUM_TASKS") or step) or "SLURM_PROCID" not in environment:
        return None  # a batch script has SLURM_NTASKS too, but is one process
    try:
        size = int(variable("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"))
        if size == 1 or int(step or 0) >= _SPECIAL_STEPS:
            return None
        hosts = expand_hosts(variable("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"))
        per_node = variable("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
        counts = expand_counts(per_node or f"{size // len(hosts)}(x{len(hosts)})")
        # By node and local id, so that a cyclic distribution of tasks works too.
        node, local = variable("SLURM_NODEID"), variable("SLURM_LOCALID")
        rank = sum(counts[: int(node)]) + int(local) if node and local else int(variable("SLURM_PROCID"))
        block = int(variable("SLURM_JOB_ID", "SLURM_JOBID") or 0) + _BLOCKS_BETWEEN_STEPS * int(step or 0)
        port = read_port(environment, _FIRST_PORT + block % _BLOCKS * _PORTS_IN_BLOCK)
        addresses = [f"{host}:{port + n}" for host, count in zip(hosts, counts, strict=True) for n in range(count)]
        if len(addresses) != size or not 0 <= rank < size:
            raise ValueError(f"they describe {len(addresses)} tasks of {size}, and this one as number {rank}")
    except (ValueError, ZeroDivisionError) as error:
        fix = "Start the job with srun, or set TF_CONFIG."
        raise SetupError(f"The SLURM_* variables cannot be used: {error}. {fix}") from None
    return on_hosts("srun", addresses, rank)


def describe_interactive(environment: Mapping[str, str]) -> str | None:
    """A warning if this is the terminal of `srun -n 4 --pty bash`, whose other tasks have no input and have ended.

    A step that is started from that shell inherits SLURM_PTY_PORT, so only the task's command tells the two apart.
    """
    count = environment.get("SLURM_STEP_NUM_TASKS", "1")
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID") != "0" or count == "1":
        return None
    with contextlib.suppress(KeyError, ValueError, psutil.Error):
        words = psutil.Process(int(environment["SLURM_TASK_PID"])).cmdline()[1:]
        if not all(word.startswith("-") or word.endswith("/ipython") for word in words):
            return None
    return (
        f"This is the terminal of an interactive Slurm step of {count} tasks, so it trains alone. To use all tasks, "
        "run `srun --overlap python ...` here."
    )


def gpus_bound_to_task(environment: Mapping[str, str]) -> int:
    """How many GPUs `--gpus-per-task` gives this task and hides from the others on its node, or 0.

    A node's only task has all its GPUs, and may share them among workers that it starts.
    """
    tasks = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE", "")
    if re.fullmatch(r"1(\(x\d+\))?", tasks):
        return 0
    older = (f"gpu:{item}" for item in environment.get("SLURM_GPUS_PER_TASK", "").split(",") if item)
    for items in environment.get("SLURM_TRES_PER_TASK", "").split(","), older:  # the first, from Slurm 23.11 on
        if found := list(filter(None, map(_GPUS.fullmatch, items))):
            return sum(int(each["count"] or 1) for each in found)
    return 0


def expand_hosts(text: str) -> list[str]:
    """Expands "a[08-10,12],b" to a08, a09, a10, a12 and b."""
    import hostrange  # only a Slurm step needs it, and every `import tfpar` loads this module

    return hostrange.expand(text)


def expand_counts(text: str) -> list[int]:
    """Expands "2(x3),1" to 2, 2, 2 and 1."""
    pairs = (item.rstrip(")").partition("(x") for item in text.split(","))
    return [int(count) for count, _, repeats in pairs for _ in range(int(repeats or 1))]
