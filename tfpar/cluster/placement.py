"""Reads this process's place in the job from its environment."""

import dataclasses
import ipaddress
import json
from collections.abc import Mapping

from tfpar.cluster import slurm
from tfpar.errors import SetupError

BACKENDS = ("single", "mirrored", "multiworker", "horovod")

_TF_CONFIG_EXAMPLE = '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'
# The variables for rank, size, local rank and local size that each launcher of Horovod jobs sets.
_HOROVOD_LAUNCHERS = {
    "horovodrun": ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    "mpirun": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}


@dataclasses.dataclass(frozen=True)
class Placement:
    """One worker's place. `backend` is None where only the local GPUs can decide it."""

    backend: str | None = None
    launcher: str = "python"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    addresses: tuple[str, ...] = ()  # host:port by rank, for multiworker
    replicas: int | None = None  # devices asked of mirrored


def detect(environment: Mapping[str, str], backend: str | None = None) -> Placement:
    """The placement that `environment` describes, on `backend` if one is asked for."""
    asked = backend or environment.get("TFPAR_BACKEND") or None
    if asked is not None and asked not in BACKENDS:
        raise SetupError(f"Unknown backend {asked!r}. Choose one of: {', '.join(BACKENDS)}.")
    found = [place for reader in (_from_horovod, _from_tf_config, _from_slurm) if (place := reader(environment))]
    if asked is None:
        return max(found, key=lambda place: place.size, default=Placement())
    for place in found:
        if place.backend == asked:
            return place
    if asked == "horovod" and [place.launcher for place in found] == ["srun"]:  # through MPI
        return dataclasses.replace(found[0], backend=asked)
    crowded = [place for place in found if place.size > 1]
    if crowded and asked != "single":
        place = crowded[0]
        raise SetupError(
            f"The {asked!r} backend was asked for, but {place.launcher} describes a {place.backend!r} job "
            f"of {place.size} workers, which would train apart. Ask for {place.backend!r}, or start the "
            f"job with `tfpar launch --backend {asked}`."
        )
    replicas = read_count(environment, "TFPAR_REPLICAS", 1) if "TFPAR_REPLICAS" in environment else None
    return Placement(backend=asked, replicas=replicas)


def read_count(environment: Mapping[str, str], name: str, least: int = 0) -> int:
    """A whole number from the environment."""
    text = environment.get(name, "").strip()
    if not text.isdecimal() or int(text) < least:
        raise SetupError(f"{name} is {text!r}. Set it to a whole number from {least} up, or unset it.")
    return int(text)


def host_of(address: str) -> str:
    """The host in `host:port`, with every spelling of loopback as one name."""
    host = address.rpartition(":")[0].strip("[]").lower()
    try:
        return "localhost" if ipaddress.ip_address(host).is_loopback else host
    except ValueError:
        return host


def on_hosts(launcher: str, addresses: list[str], rank: int) -> Placement:
    """A multiworker placement, with the local ranks that follow from the addresses."""
    neighbours = [i for i, address in enumerate(addresses) if host_of(address) == host_of(addresses[rank])]
    return Placement(
        "multiworker", launcher, rank, len(addresses), neighbours.index(rank), len(neighbours), (*addresses,)
    )


def _from_horovod(environment: Mapping[str, str]) -> Placement | None:
    for launcher, names in _HOROVOD_LAUNCHERS.items():
        if all(name in environment for name in names):
            rank, size, local_rank, local_size = (read_count(environment, name) for name in names)
            return Placement("horovod", launcher, rank, size, local_rank, local_size)
    return None


def _from_slurm(environment: Mapping[str, str]) -> Placement | None:
    tasks = None if environment.get("TF_CONFIG") or _from_horovod(environment) else slurm.tasks(environment)
    return tasks and on_hosts("srun", *tasks)


def _from_tf_config(environment: Mapping[str, str]) -> Placement | None:
    text = environment.get("TF_CONFIG", "").strip()
    if not text:
        return None
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _malformed(f"it is not JSON ({error})") from None
    if config == {}:
        return None
    if not isinstance(config, dict) or not all(isinstance(config.get(k), dict) for k in ("cluster", "task")):
        raise _malformed('it needs a "cluster" object and a "task" object')
    jobs = {name: tasks for name, tasks in config["cluster"].items() if tasks and name != "evaluator"}
    if others := sorted(jobs.keys() - {"chief", "master", "worker"}):
        raise _malformed(f"tfpar trains with all-reduce and has no use for {others} tasks; remove them")
    addresses: list[str] = []
    ranks = {}
    for name in "chief", "master", "worker":
        tasks = jobs.get(name, [])
        if not isinstance(tasks, list):
            raise _malformed(f'"{name}" must be a list of addresses')
        for index, address in enumerate(tasks):
            _check_address(address, addresses)
            ranks[name, str(index)] = len(addresses)
            addresses.append(address)
    if len(addresses) - len(jobs.get("worker", [])) > 1:
        raise _malformed("it has more than one chief")
    task = config["task"]
    rank = ranks.get((str(task.get("type")), str(task.get("index", 0 if task.get("type") != "worker" else ""))))
    if rank is None:
        counts = {name: len(tasks) for name, tasks in jobs.items()}
        raise _malformed(f"its task {json.dumps(task)} is not in the cluster, whose task counts are {counts}")
    return on_hosts("TF_CONFIG", addresses, rank)


def _check_address(address: object, earlier: list[str]) -> None:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise _malformed(f"{address!r} is not host:port")
    if address in earlier:
        raise _malformed(f"{address!r} is listed twice; give each worker its own port")


def _malformed(cause: str) -> SetupError:
    return SetupError(f"TF_CONFIG cannot be used: {cause}. A valid one is {_TF_CONFIG_EXAMPLE}")
