"""Joins the job that the environment describes, once per process, and shows it to users."""

import atexit
import contextlib
import functools
import os
import socket
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfpar.backends import devices, imports
from tfpar.backends.base import T
from tfpar.backends.communicator import Communicator, by_rank
from tfpar.backends.horovod import Horovod
from tfpar.backends.local import Mirrored, Single
from tfpar.backends.multiworker import MultiWorker
from tfpar.cluster.environments import detection
from tfpar.cluster.environments.worker_info import WorkerInfo
from tfpar.errors import SetupError

_BACKENDS = {backend.name: backend for backend in (Single, Mirrored, MultiWorker, Horovod)}
# TensorFlow fixes devices and cluster once for a process, so the job belongs to the process too.
_jobs: dict[str, Communicator] = {}  # by backend; `prepare` may have joined one that `init` does not choose
_chosen: Communicator | None = None


class Job:
    """The job that this process belongs to, as `tfpar.init()` returns it.

    Every worker (process) must call the collectives `all_gather`, `all_reduce`, `broadcast` and `barrier` in the same
    order, and between steps. They raise `RuntimeError` otherwise, and `WorkerError` if another worker is lost.

    Attributes:
        name: The backend: "single", "mirrored", "multiworker" or "horovod".
        rank: This worker's number in the job, from 0.
        local_rank: This worker's number among those on its host, from 0.
        num_workers: The number of processes in the job.
        num_replicas: The number of devices that train, over all workers.
        is_chief: Whether this worker has rank 0.
    """

    def __init__(self, communicator: Communicator) -> None:
        self.name: str = communicator.name
        self.rank: int = communicator.rank
        self.local_rank: int = communicator.local_rank
        self.num_workers: int = communicator.num_workers
        self.num_replicas: int = communicator.num_replicas
        self.is_chief: bool = communicator.is_chief
        self._communicator = communicator

    def __repr__(self) -> str:
        return f"<tfpar.Job {self.name}: rank {self.rank} of {self.num_workers}, {self.num_replicas} replicas>"

    def all_gather(self, value: T) -> list[T]:
        """Returns a list of every worker's value, in rank order.

        Args:
            value: Anything that can be pickled. Its type and shape may differ between workers.
        """
        return self._communicator.all_gather(value)

    def all_reduce(self, value: object, op: str = "sum") -> Any:
        """Returns the element-wise combination of all workers' values, as NumPy values in the structure of `value`.

        Args:
            value: A number, an array or a tensor, or nested lists, tuples and dicts of them.
            op: How to combine them: "sum", "mean", "min" or "max".

        Raises:
            ValueError: If `op` is unknown, or the workers' values differ in structure or shape.
        """
        return self._communicator.all_reduce(value, op)

    def broadcast(self, value: T, root: int = 0) -> T:
        """Returns one worker's value, on every worker.

        Args:
            value: Anything that can be pickled. Only the value of `root` is used.
            root: The rank of the worker that sends it.
        """
        return self._communicator.broadcast(value, root)

    def barrier(self) -> None:
        """Returns once every worker has called it."""
        self._communicator.barrier()

    def print(self, *values: object, **options: Any) -> None:
        """Prints on the chief alone. It waits for no other worker.

        Args:
            *values: What to print.
            **options: `sep`, `end`, `file` and `flush`, as for Python's `print`.
        """
        if self.is_chief:
            print(*values, **options)

    @contextlib.contextmanager
    def chief_first(self) -> Iterator[None]:
        """A `with` block that the chief runs first, for example to download data, and the other workers after it.

        If it fails on one worker, it raises on all. The block must not call the job's collectives.
        """
        with self._communicator.together("job.chief_first"):
            if not self.is_chief:
                self._communicator.exchange("the chief's turn in job.chief_first", None)
            yield
            if self.is_chief:
                self._communicator.exchange("the chief's turn in job.chief_first", None)


def init(backend: str | None = None) -> Job:
    """Joins the job that the launcher describes, and waits for all of its workers. `fit` and the like call it too.

    Args:
        backend: "single", "mirrored", "multiworker" or "horovod". By default it is `TFPAR_BACKEND`,
            or follows from the launcher's variables, or else from the number of local GPUs.

    Returns:
        The job. Later calls return the same one.

    Raises:
        SetupError: If the environment or the devices do not fit the backend, or another backend was joined before.
    """
    return _public(communicator(backend))


def communicator(backend: str | None = None) -> Communicator:
    """`init`, for tfpar's own modules."""
    global _chosen
    if _chosen is not None and backend in (None, _chosen.name):
        return _chosen
    imports.require_tensorflow_keras()
    place = detection.detect(os.environ, backend)
    if _chosen is not None:
        raise SetupError(
            f"This process has joined a {_chosen.name!r} job and cannot change to {backend!r}. "
            f"Call tfpar.init({backend!r}) before anything else in tfpar, or set TFPAR_BACKEND."
        )
    if place.warning:
        warnings.warn(place.warning, stacklevel=3)
    _chosen = _join(place)
    return _chosen


def prepare(place: WorkerInfo) -> None:
    """Does what cannot wait for `init`, because the first tensor fixes devices and cluster."""
    if place.backend == "horovod" and place.knows_neighbours:
        devices.claim_own_gpus(place, 1)
    elif place.backend is None:  # the program may still choose one
        devices.keep_first_gpus(place.replicas)
    else:
        _join(place)


@functools.cache
def _public(job: Communicator) -> Job:
    return Job(job)


def _join(place: WorkerInfo) -> Communicator:
    name = place.backend or ("mirrored" if len(tf.config.get_visible_devices("GPU")) > 1 else "single")
    if name not in _jobs:
        backend = _BACKENDS[name](place)
        job = _jobs[name] = Communicator(backend)
        atexit.register(job.leave)
        backend.close_ports(functools.partial(job.exchange, "init's addresses"))
    _require_devices_that_fit(_jobs[name])
    _jobs[name].backend.connect_devices()
    return _jobs[name]


def _require_devices_that_fit(job: Communicator) -> None:
    gpu = devices.assigned_gpu() if tf.config.get_visible_devices("GPU") else None
    # Slurm confines each task to its GPU, and then all of them call theirs number 0.
    claim = None if gpu is None or "SLURM_STEP_GPUS" in os.environ else (socket.gethostname(), gpu)
    backend = job.backend
    kind = "no GPU" if backend.is_on_cpu else f"{len(backend.devices)} GPU(s){' with NCCL' * backend.uses_nccl}"
    claims, kinds = zip(*job.exchange("init", (claim, kind)), strict=True)
    if len(set(kinds)) > 1:
        raise SetupError(
            f"The workers have different devices: {by_rank(kinds)}. Check the driver and CUDA_VISIBLE_DEVICES where "
            "GPUs are missing. TFPAR_REPLICAS=N uses N GPUs on each, and CUDA_VISIBLE_DEVICES= (empty) uses none."
        )
    for claim in claims:
        if claim is not None and claims.count(claim) > 1:
            raise devices.too_few_gpus(claims.count(claim), 1)
