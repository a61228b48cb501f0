"""Joins the job that the environment describes, once per process."""

import atexit
import functools
import os
import socket
import warnings
from collections.abc import Callable

import tensorflow as tf

from tfpar.backends import devices, imports
from tfpar.backends.base import Backend
from tfpar.backends.communicator import Communicator, by_rank
from tfpar.backends.horovod import Horovod
from tfpar.backends.job import Job
from tfpar.backends.mirrored import Mirrored
from tfpar.backends.multiworker import MultiWorker
from tfpar.backends.single import Single
from tfpar.cluster import detection
from tfpar.cluster.placement import Placement
from tfpar.errors import SetupError

_BACKENDS: dict[str, Callable[[Placement], Backend]] = {
    "single": Single,
    "mirrored": Mirrored,
    "multiworker": MultiWorker,
    "horovod": Horovod,
}
_jobs: dict[str, Communicator] = {}
_chosen: Communicator | None = None


def init(backend: str | None = None) -> Job:
    """Joins the job and returns it. Later calls return the same job.

    Args:
        backend: "single", "mirrored", "multiworker" or "horovod". By default it is `TFPAR_BACKEND`,
            or follows from the launcher's variables, or else from the number of local GPUs.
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


def prepare(place: Placement) -> None:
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


def _join(place: Placement) -> Communicator:
    name = place.backend or ("mirrored" if len(tf.config.get_visible_devices("GPU")) > 1 else "single")
    if name not in _jobs:
        backend: Backend = _BACKENDS[name](place)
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
