"""Divides this machine among jobs that run side by side."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from tfpar.cluster import cores
from tfpar.cluster.launcher import probe
from tfpar.errors import SetupError


@dataclasses.dataclass(frozen=True)
class Slot:
    cores: list[int]
    environment: dict[str, str]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Binds this thread to the slot's cores, and so the processes that it starts."""
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self.cores)
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)


def most_jobs(replicas: int) -> int:
    """How many jobs fit, if each replica has one GPU or, without any, one core."""
    return max(1, (len(probe.gpu_ids()) or cores.available()) // replicas)


def partition(jobs: int, replicas: int, processes: int) -> list[Slot]:
    """A slot for each job. Jobs never share a GPU, and share all cores if there are too few."""
    gpus, allowed = probe.gpu_ids(), sorted(os.sched_getaffinity(0))
    if gpus and jobs * replicas > len(gpus):
        raise SetupError(
            f"{jobs} trial(s) at once with {replicas} worker(s) each need {jobs * replicas} GPUs, and there are "
            f"{len(gpus)}. Run fewer at once, or set CUDA_VISIBLE_DEVICES= (empty) to train on the CPU."
        )
    each = len(allowed) // jobs
    threads = cores.thread_settings(max(1, cores.available() // (jobs * processes)))
    threads = {name: count for name, count in threads.items() if name not in cores.users_environment()}
    slots = []
    for index in range(jobs):
        own_gpus = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[index * replicas :][:replicas])} if gpus else {}
        slots.append(Slot(allowed[index * each :][:each] if each >= replicas else allowed, threads | own_gpus))
    return slots
