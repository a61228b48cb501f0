"""Reads the tasks of a job step from the variables that `srun` sets."""

import itertools
import re
from collections.abc import Mapping

from tfpar.errors import SetupError

_FIRST_PORT, _PORTS = 20000, 10000  # below Linux's range for outgoing connections
_SPECIAL_STEPS = 0xFFFFFFF0  # from here up: the batch script's own step, and an interactive shell's


def tasks(environment: Mapping[str, str]) -> tuple[list[str], int] | None:
    """Every task's host:port, and which is this one; None outside a step of several tasks."""

    def read(*names: str) -> str:
        return next((environment[name] for name in names if environment.get(name)), "")

    step = read("SLURM_STEP_ID", "SLURM_STEPID")
    if not (read("SLURM_STEP_NUM_TASKS") or step) or "SLURM_PROCID" not in environment:
        return None  # a batch script has SLURM_NTASKS too, but is one process
    try:
        size = int(read("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"))
        if size == 1 or int(step or 0) >= _SPECIAL_STEPS:
            return None
        hosts = expand_hosts(read("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"))
        counts = expand_counts(
            read("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE") or f"{size // len(hosts)}(x{len(hosts)})"
        )
        # By node and local id, so that a cyclic distribution of tasks works too.
        known = read("SLURM_NODEID") and read("SLURM_LOCALID")
        rank = (
            sum(counts[: int(read("SLURM_NODEID"))]) + int(read("SLURM_LOCALID"))
            if known
            else int(read("SLURM_PROCID"))
        )
        derived = _FIRST_PORT + (int(read("SLURM_JOB_ID", "SLURM_JOBID") or 0) * 64 + int(step or 0) * 16) % _PORTS
        port = int(read("TFPAR_PORT") or derived)
        addresses = [
            f"{host}:{port + index}" for host, count in zip(hosts, counts, strict=True) for index in range(count)
        ]
        if len(addresses) != size or not 0 <= rank < size:
            raise ValueError(f"they describe {len(addresses)} tasks of {size}, and this one as number {rank}")
    except (ValueError, ZeroDivisionError) as error:
        raise SetupError(
            f"The SLURM_* variables cannot be used: {error}. Start the job with srun, or set TF_CONFIG."
        ) from None
    return addresses, rank


def expand_hosts(text: str) -> list[str]:
    """ "a[08-10,12],b" is a08, a09, a10, a12 and b."""
    hosts = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        hosts += ["".join(parts) for parts in itertools.product(*choices)]
    return hosts


def expand_counts(text: str) -> list[int]:
    """ "2(x3),1" is 2, 2, 2 and 1."""
    pairs = (item.rstrip(")").partition("(x") for item in text.split(","))
    return [int(count) for count, _, repeats in pairs for _ in range(int(repeats or 1))]


def _numbers(ranges: str) -> list[str]:
    pairs = (item.partition("-") for item in ranges.split(","))
    return [str(n).zfill(len(first)) for first, _, last in pairs for n in range(int(first), int(last or first) + 1)]
