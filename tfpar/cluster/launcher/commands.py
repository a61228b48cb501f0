"""The processes that make up a job, for each backend."""

import dataclasses
import importlib.util
import json
import os
import sys
from collections.abc import Mapping, Sequence

from tfpar.cluster import cores
from tfpar.cluster.environments import detection, launchers
from tfpar.cluster.environments.worker_info import host_of
from tfpar.cluster.launcher import probe, worker
from tfpar.cluster.launcher.hosts import Host
from tfpar.cluster.launcher.preflight import Facts, Ssh
from tfpar.cluster.network import peers
from tfpar.errors import SetupError

# What an enclosing job has set must not reach the workers of this one.
_INHERITED = ("TF_CONFIG", "TFPAR_WORKER_PID", "TFPAR_REPLICAS", "HOROVOD_RANK", "SM_HOSTS", *launchers.SIGNS_OF_PEERS)
_PATHS = ("PATH", "LD_LIBRARY_PATH")
_FORWARDED = ("TF_", "TFPAR_", "TFDS_", "KERAS_", "XLA_", "NCCL_", "OMP_", "PYTHON", *_PATHS)
_PYTHON = [sys.executable, worker.__file__]


@dataclasses.dataclass(frozen=True)
class Launch:
    backend: str
    replicas: int
    program: Sequence[str]  # a script or `-m module`, then its arguments
    timeout: float = 60
    ssh: Ssh = dataclasses.field(default_factory=Ssh)
    exported: Mapping[str, str] = dataclasses.field(default_factory=dict)  # for workers on every host

    @property
    def processes(self) -> int:
        return 1 if self.backend == "mirrored" else self.replicas


@dataclasses.dataclass(frozen=True)
class Command:
    """One process to start. `rank` is None for horovodrun, which starts the workers itself."""

    rank: int | None
    arguments: list[str]
    environment: dict[str, str]
    hosts: Sequence[str]  # of the whole job, by rank
    orders: str | None = None  # for a remote worker's stdin

    @property
    def is_alone(self) -> bool:
        """Whether it is the job's only worker, which may read the launcher's stdin."""
        return len(self.hosts) == 1 and self.rank == 0

    @property
    def program(self) -> list[str]:
        """That of a worker on this machine."""
        return self.arguments[len(_PYTHON) :]


def choose_backend(asked: str | None, replicas: int, on_hosts: bool) -> str:
    backend = asked_backend(asked) or ("single" if replicas == 1 and not on_hosts else "multiworker")
    if on_hosts and backend in ("single", "mirrored"):
        raise SetupError(f"The {backend!r} backend runs in one process. For hosts, use multiworker or horovod.")
    if backend == "single" and replicas > 1:
        raise SetupError(f"The 'single' backend has one replica, not {replicas}. Choose another, or ask for one.")
    return backend


def require_backend(backend: str) -> None:
    if backend == "horovod" and importlib.util.find_spec("horovod") is None:
        raise SetupError("Horovod is not installed. Run `tfpar install-horovod`, or use the multiworker backend.")


def asked_backend(asked: str | None) -> str | None:
    return detection.detect({"TFPAR_BACKEND": os.environ.get("TFPAR_BACKEND", "")}, asked).backend


def plan(launch: Launch, places: Mapping[Host, Facts] | None = None) -> list[Command]:
    """The commands for `places` (hosts, each with its free ports and its addresses), or for this machine."""
    backend, replicas = launch.backend, launch.replicas
    require_backend(backend)
    environment = _environment(launch)
    if not places:  # on listed hosts, each worker sets these for its own when it imports tfpar
        environment = cores.settings(launch.processes) | environment
    if backend in ("single", "mirrored"):
        return [Command(0, [*_PYTHON, *launch.program], environment | {"TFPAR_REPLICAS": str(replicas)}, ["localhost"])]
    places = places or {Host("localhost", replicas): {"ports": probe.free_ports(replicas), "own_addresses": []}}
    own = {address for facts in places.values() for address in facts["own_addresses"]}
    environment[peers.OF_HOSTS] = ",".join(sorted(own | peers.resolve(host.name for host in places)))
    return (_horovod if backend == "horovod" else _multiworker)(launch, places, environment)


def plan_for_addresses(launch: Launch, addresses: Sequence[str], sources: set[str]) -> list[Command]:
    """For workers that others will start at these host:port, each with only the variables to add to its host's."""
    given = _environment(launch)
    # Another host has its own paths, which may lead to another Python.
    shared = {name: value for name, value in _forwarded(given, launch).items() if name not in _PATHS}
    shared |= {peers.OF_HOSTS: ",".join(sorted(sources)), "TFPAR_REPLICAS": str(launch.replicas // launch.processes)}
    shared, names = shared | dict(launch.exported), [*map(host_of, addresses)]
    ranked = (_tf_config(addresses, rank) if len(addresses) > 1 else {} for rank in range(len(addresses)))
    return [Command(rank, [*_PYTHON, *launch.program], shared | own, names) for rank, own in enumerate(ranked)]


def own_environment() -> dict[str, str]:
    """What this process passes on to a job that it starts."""
    return {name: value for name, value in cores.users_environment().items() if name not in _INHERITED}


def _environment(launch: Launch) -> dict[str, str]:
    job = {"TFPAR_BACKEND": launch.backend, "PYTHONUNBUFFERED": "1", **launch.exported}
    return {"TF_CPP_MIN_LOG_LEVEL": "3"} | own_environment() | job


def _forwarded(environment: Mapping[str, str], launch: Launch) -> dict[str, str]:
    return {name: each for name, each in environment.items() if name.startswith(_FORWARDED) or name in launch.exported}


def _tf_config(addresses: Sequence[str], rank: int) -> dict[str, str]:
    return {"TF_CONFIG": json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}})}


def _horovod(launch: Launch, places: Mapping[Host, Facts], environment: dict[str, str]) -> list[Command]:
    listed = ",".join(f"{host.name}:{host.slots}" for host in places)
    admitted = ",".join(map(str, peers.networks(environment[peers.OF_HOSTS].replace(",", " ").split())))
    horovodrun = ["-m", "tfpar.cluster.launcher.horovod_services", admitted, "-m", "horovod.runner.launch"]
    horovodrun += ["--gloo", "--disable-cache", "-np", str(launch.replicas), "-H", listed]
    names = [host.name for host in places for _ in range(host.slots)]
    return [Command(None, [*_PYTHON, *horovodrun, *launch.ssh.options, *_PYTHON, *launch.program], environment, names)]


def _multiworker(launch: Launch, places: Mapping[Host, Facts], environment: dict[str, str]) -> list[Command]:
    slots = [(host, port) for host, facts in places.items() for port in facts["ports"][: host.slots]]
    environment = environment | {"TFPAR_REPLICAS": "1"}  # a slot is one replica
    addresses = [f"{host.name}:{port}" for host, port in slots]
    names, planned = [host.name for host, _ in slots], []
    for rank, (host, _) in enumerate(slots):
        own = environment | _tf_config(addresses, rank)
        if host.is_local():
            planned.append(Command(rank, [*_PYTHON, *launch.program], own, names))
            continue
        # Sent as data, so that no remote shell reads the arguments and `ps` does not show the variables.
        forwarded = _forwarded(own, launch)
        orders = json.dumps({"folder": os.getcwd(), "environment": forwarded, "program": list(launch.program)})
        over_ssh = launch.ssh.command(host, [*_PYTHON, worker.READ_ORDERS])
        planned.append(Command(rank, over_ssh, environment, names, orders))
    return planned
