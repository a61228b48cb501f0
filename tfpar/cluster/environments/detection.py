"""Finds the job that a process's environment describes."""

import dataclasses
from collections.abc import Mapping

from tfpar.cluster.environments import launchers, slurm, tf_config
from tfpar.cluster.environments.worker_info import BACKENDS, WorkerInfo, read_count
from tfpar.errors import SetupError

_HOW_TO_TRAIN_ALONE = "set TFPAR_BACKEND=single if it is meant to train alone"


def detect(environment: Mapping[str, str], backend: str | None = None) -> WorkerInfo:
    """This process's job as `environment` describes it, on `backend` if one is asked for."""
    asked = backend or environment.get("TFPAR_BACKEND") or None
    if asked is not None and asked not in BACKENDS:
        raise SetupError(f"Unknown backend {asked!r}. Choose one of: {', '.join(BACKENDS)}.")
    place = WorkerInfo(asked) if asked == "single" else _choose(_described(environment), asked)
    if place.backend == "multiworker" and not place.addresses and not place.rendezvous and place.size > 1:
        raise SetupError(
            f"This process is rank {place.rank} of {place.size} ({place.launcher}), but nothing says where the others "
            f"are. Set MASTER_ADDR to the host of rank 0, or {_HOW_TO_TRAIN_ALONE}."
        )
    if place.size == 1 and asked != "single":
        place = _checked_as_alone(place, environment, asked)
    replicas = read_count(environment, "TFPAR_REPLICAS", 1) if "TFPAR_REPLICAS" in environment else None
    return dataclasses.replace(place, replicas=replicas)


def _described(environment: Mapping[str, str]) -> list[WorkerInfo]:
    """The jobs of all launchers, since one may run inside another. The likeliest starter of this process is first."""
    horovod, listed = launchers.first_of(launchers.OF_HOROVOD, environment), tf_config.read(environment)
    others = [listed, launchers.first_of(launchers.OF_TORCH, environment)]
    if not (horovod or listed or slurm.describe_interactive(environment)):
        others += [launchers.from_sagemaker(environment), slurm.read(environment), launchers.PMI.read(environment)]
    found = sorted(filter(None, others), key=lambda place: -place.size)
    return sorted([horovod, *found], key=lambda place: place.size == 1) if horovod else found


def _choose(found: list[WorkerInfo], asked: str | None) -> WorkerInfo:
    with_peers = [place for place in found if place.size > 1]
    for place in with_peers or found:
        if asked in (None, place.backend):
            return _warning_of_larger_job(place, found)
    for place in with_peers:  # srun starts MPI's processes too, and any ranks can meet at a known address
        if (asked == "horovod" and place.launcher == "srun") or (asked == "multiworker" and place.rendezvous):
            return dataclasses.replace(place, backend=asked)
    if with_peers:
        place = with_peers[0]
        other_way = "set MASTER_ADDR to the host of rank 0, " * (asked == "multiworker")
        raise SetupError(
            f"The {asked!r} backend was asked for, but {place.launcher} describes a {place.backend!r} job "
            f"of {place.size} workers, which would train apart. Ask for {place.backend!r}, {other_way}or start the "
            f"job with `tfpar launch --backend {asked}`."
        )
    return WorkerInfo(asked)


def _warning_of_larger_job(place: WorkerInfo, found: list[WorkerInfo]) -> WorkerInfo:
    largest = max(found, key=lambda each: each.size)
    if largest.size == place.size:
        return place
    text = f"This job has the {place.size} workers of {place.launcher}, not the {largest.size} of {largest.launcher}."
    return dataclasses.replace(place, warning=text)


def _checked_as_alone(place: WorkerInfo, environment: Mapping[str, str], asked: str | None) -> WorkerInfo:
    if text := slurm.describe_interactive(environment):
        return dataclasses.replace(place, warning=text)
    if sign := launchers.sign_of_peers(environment):
        raise SetupError(
            f"{sign} shows that this process is one of several, but tfpar cannot find the others. Either "
            f"set RANK, WORLD_SIZE and MASTER_ADDR (the host of rank 0), or {_HOW_TO_TRAIN_ALONE}."
        )
    if "JOB_COMPLETION_INDEX" in environment and place.launcher == "python" and asked != "mirrored":  # perhaps a sweep
        text = (
            "This pod belongs to an Indexed Job or a JobSet, and trains alone. To train with the other pods, set "
            "WORLD_SIZE and MASTER_ADDR (the host of pod 0). TFPAR_BACKEND=mirrored ends this warning."
        )
        return dataclasses.replace(place, warning=text)
    return place
