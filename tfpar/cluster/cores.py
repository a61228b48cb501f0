"""Divides a host's cores among its workers, and chooses their CPU kernels."""

import contextlib
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

_THREAD_SETTINGS = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS")
_configured: dict[str, str] = {}  # what `set_default` has put into this process's environment


def available() -> int:
    """The cores this process may use, counting its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(count, round(int(quota) / int(period))))
    except (OSError, ValueError):  # no such controller, or a quota of "max"
        return count


def per_worker(local_size: int) -> int:
    """One worker's cores. A launcher that binds each worker to its own has divided them already."""
    return max(1, min(available(), (os.cpu_count() or 1) // local_size), available() // local_size)


def thread_settings(count: int) -> dict[str, str]:
    return dict.fromkeys(_THREAD_SETTINGS, str(count))


def settings(local_size: int) -> dict[str, str]:
    """The variables for one of a host's `local_size` workers."""
    count = per_worker(local_size)
    threads = thread_settings(count) if count < (os.cpu_count() or 1) else {}
    # TensorFlow leaves oneDNN off on some x86 processors, where it makes convolutions much faster too.
    return threads | ({"TF_ENABLE_ONEDNN_OPTS": "1"} if platform.machine() == "x86_64" else {})


def configure(local_size: int, spans_hosts: bool = False) -> None:
    """Applies the `settings` that the user has not made. TensorFlow reads the thread counts as its runtime starts."""
    chosen = settings(local_size)
    if spans_hosts and per_worker(local_size) == 1:  # or nothing could start a collective during the backward pass
        chosen["TF_NUM_INTEROP_THREADS"] = "2"
    for name, value in chosen.items():
        if name in _THREAD_SETTINGS or "tensorflow" not in sys.modules:  # oneDNN is chosen at the import
            set_default(name, value)


def set_default(name: str, value: str) -> None:
    """Sets a variable that the user has not, for this process and not for the jobs that it starts."""
    if name not in os.environ:
        os.environ[name] = _configured[name] = value


def users_environment() -> dict[str, str]:
    """The environment without what `set_default` has set, which would not fit the workers that this process starts."""
    return {name: value for name, value in os.environ.items() if _configured.get(name) != value}


def stop_preempting() -> bool:
    """Keeps this thread, and those it starts, from pushing others off a core when they wake. True if that is new.

    Gloo's event thread spins on a lock, and would displace its holder. On one core an all-reduce takes
    about half as long this way, with gRPC too.
    """
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or not allowed
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            return True
    return False


@contextlib.contextmanager
def threads_without_preempting() -> Iterator[None]:
    """`stop_preempting` for just the threads that the block starts."""
    changed = stop_preempting()
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
