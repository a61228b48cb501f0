"""The addresses that may connect to a job's ports."""

import concurrent.futures
import ipaddress
import os
import socket
from collections.abc import Iterable

from tfpar.cluster.environments.worker_info import WorkerInfo
from tfpar.cluster.launcher import probe
from tfpar.errors import SetupError

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
EVERYONE = ("0.0.0.0/0", "::/0")
ALLOW = "TFPAR_ALLOW"  # the user's
OF_HOSTS = "TFPAR_HOST_ADDRESSES"  # from `tfpar launch`: all that the job's hosts have


def networks(addresses: Iterable[str] = ()) -> list[Network]:
    """These addresses, this machine's, and those that the environment names."""
    texts = ["127.0.0.0/8", "::1", *probe.own_addresses(), *addresses, *_listed(OF_HOSTS), *_listed(ALLOW)]
    try:
        return [ipaddress.ip_network(text, strict=False) for text in texts]
    except ValueError as error:
        raise SetupError(f"{ALLOW} cannot be used: {error}. Write it like 10.1.0.0/16,192.168.0.7,fd00::/8.") from None


def before_meeting(place: WorkerInfo) -> list[Network]:
    """Who may connect before the workers have told each other their addresses: everyone, if nothing names the hosts."""
    is_known = place.is_on_one_host or are_told_by_launch(place) or _listed(ALLOW)
    return networks(() if is_known else EVERYONE)


def are_told_by_launch(place: WorkerInfo) -> bool:
    """Whether this is a Horovod job of `tfpar launch`. A multiworker job has a list of addresses anyway."""
    return place.launcher == "horovodrun" and OF_HOSTS in os.environ


def resolve(names: Iterable[str]) -> set[str]:
    """Every address of each name that has any yet."""

    def look_up(name: str) -> list[str]:
        try:
            return [str(entry[4][0]) for entry in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
        except (OSError, UnicodeError):
            return []

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        return {plain(address) for found in pool.map(look_up, set(names)) for address in found}


def plain(address: str) -> str:
    """Without an interface's name, and without the IPv6 form in which a socket for both shows an IPv4 address."""
    found = ipaddress.ip_address(address.partition("%")[0])
    return str(getattr(found, "ipv4_mapped", None) or found)


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()
