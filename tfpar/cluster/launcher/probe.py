"""Describes this host for `tfpar launch` and `doctor`. It is started by its path, so that it needs no TensorFlow."""

import contextlib
import importlib.metadata
import importlib.util
import ipaddress
import itertools
import json
import os
import platform
import socket
import subprocess
import sys
from typing import TypedDict

import psutil

PACKAGES = ("tfpar", "tensorflow", "tensorflow-cpu", "keras", "horovod")


class Gpu(TypedDict):
    name: str
    memory: int  # bytes, or 0 if unknown


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def address_of(name: str) -> str | None:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):
        return None


def own_addresses() -> list[str]:
    """The addresses from which this host may connect to another."""
    entries = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    found = (ipaddress.ip_address(each.address) for each in entries if each.family in (socket.AF_INET, socket.AF_INET6))
    return [str(each) for each in found if not each.is_loopback and not (each.version == 6 and each.is_link_local)]


def gpus() -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = [each.strip() for each in (visible or "").split(",") if each.strip()]
    return [
        {"name": ", ".join(name), "memory": int(memory) * 2**20 if memory.isdecimal() else 0}
        for index, uuid, memory, *name in _nvidia_smi("gpu", "index", "uuid", "memory.total", "name")
        if visible is None or any(each == index or uuid.startswith(each) for each in chosen)
    ]


def gpu_ids() -> list[str]:
    """The names by which CUDA_VISIBLE_DEVICES can give a child process some of this one's GPUs."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [uuid for uuid, *_ in _nvidia_smi("gpu", "uuid")]
    entries = (each.strip() for each in visible.split(","))  # CUDA stops at the first that is no GPU, such as -1
    return list(itertools.takewhile(lambda each: each.isdecimal() or each.startswith(("GPU-", "MIG-")), entries))


def gpu_processes() -> list[list[str]]:
    """A process id and a GPU's id, for each GPU that a process has opened."""
    return _nvidia_smi("compute-apps", "pid", "gpu_uuid")


def _nvidia_smi(subject: str, *fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-{subject}={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=8, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    return [cells for line in lines if len(cells := [cell.strip() for cell in line.split(",")]) >= len(fields)]


def horovod_built_for() -> str | None:
    """The version of TensorFlow that Horovod's build has recorded."""
    spec = importlib.util.find_spec("horovod")
    try:
        with open(os.path.join(os.path.dirname(spec.origin or "") if spec else os.devnull, "metadata.json")) as file:
            return str(json.load(file)["tensorflow"])
    except (OSError, ValueError, KeyError):
        return None


def _details() -> dict[str, object]:
    return {
        "cores": os.cpu_count(),
        "gpus": gpus(),
        "gpu_processes": gpu_processes(),
        "max_connections": os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", ""),
        "horovod_built_for": horovod_built_for(),
    }


def describe(names: list[str], paths: list[str], ports: int, details: bool) -> dict[str, object]:
    versions = {package: (installed_version(package) or "none").partition("+")[0] for package in PACKAGES}
    return {
        "versions": {"Python": ".".join(platform.python_version_tuple()[:2]), **versions},
        "hostname": socket.gethostname(),
        "addresses": {name: address_of(name) for name in (*names, socket.gethostname())},
        "own_addresses": own_addresses(),
        "missing": [path for path in paths if not os.path.exists(path)],
        "ports": free_ports(ports),
    } | (_details() if details else {})


if __name__ == "__main__":
    print("\n" + json.dumps(describe(**json.load(sys.stdin))))  # a login script may have printed before it
