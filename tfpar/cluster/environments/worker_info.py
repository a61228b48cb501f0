"""A process's rank and peers in its job, and helpers for the variables and addresses that describe them."""

import dataclasses
import ipaddress
from collections.abc import Mapping, Sequence

from tfpar.errors import SetupError

BACKENDS = ("single", "mirrored", "multiworker", "horovod")


@dataclasses.dataclass(frozen=True)
class WorkerInfo:
    """What a worker knows of its job. `backend` is None where only the local GPUs can decide it."""

    backend: str | None = None
    launcher: str = "python"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    addresses: tuple[str, ...] = ()  # host:port by rank, for multiworker
    replicas: int | None = None  # devices asked of this process
    rendezvous: str | None = None  # the host:port at which the workers learn their addresses, if they have none
    knows_neighbours: bool = True  # whether the local rank and size were given
    warning: str | None = None  # if it may be leaving out processes that were meant to join it

    @property
    def is_on_one_host(self) -> bool:
        """Whether the launcher's variables show that all workers are on this host."""
        return self.local_size == self.size or _canonical_host(self.rendezvous or "") == "localhost"


def read_count(environment: Mapping[str, str], name: str, least: int = 0) -> int:
    """A whole number from the environment."""
    text = environment.get(name, "").strip()
    if not text.isdecimal() or int(text) < least:
        raise SetupError(f"{name} is {text!r}. Set it to a whole number from {least} up, or unset it.")
    return int(text)


def read_port(environment: Mapping[str, str], default: int) -> int:
    port = read_count(environment, "TFPAR_PORT", 1) if environment.get("TFPAR_PORT") else default
    if port > 65535:
        raise SetupError(f"There is no port {port}. Set TFPAR_PORT to a number up to 65535.")
    return port


def address_of(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _canonical_host(address: str) -> str:
    """The host in `host:port`, with every spelling of loopback as one name."""
    host = host_of(address).lower()
    try:
        return "localhost" if ipaddress.ip_address(host).is_loopback else host
    except ValueError:
        return host


def on_hosts(launcher: str, addresses: Sequence[str], rank: int) -> WorkerInfo:
    """A worker of a multiworker job. Its local rank and size follow from the addresses."""
    local = [i for i, address in enumerate(addresses) if _canonical_host(address) == _canonical_host(addresses[rank])]
    return WorkerInfo("multiworker", launcher, rank, len(addresses), local.index(rank), len(local), (*addresses,))
