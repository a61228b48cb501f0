"""What a backend provides: devices, collectives, and a way to free workers from a collective after a failure."""

import abc
import contextlib
from collections.abc import Callable
from typing import ClassVar, TypeVar

import tensorflow as tf

from tfpar.backends.collectives import Collectives
from tfpar.cluster import cores
from tfpar.cluster.environments.worker_info import WorkerInfo

T = TypeVar("T")


class Backend(abc.ABC):
    """A job's replicas. Each of a process's `devices` has one."""

    name: ClassVar[str]
    compressed_types: ClassVar[tuple[str, ...]] = ("float16", "bfloat16")

    def __init__(self, place: WorkerInfo, devices: list[str]) -> None:
        self.place = place
        self.devices = devices
        self.is_on_cpu = "GPU" not in devices[0]
        self.uses_nccl = False  # which cannot be used again once a step has failed
        is_on_one_host = place.local_size == place.size
        if is_on_one_host and not self.is_on_cpu and place.size * len(devices) > 1:  # NCCL listens even in one process
            cores.set_default("NCCL_SOCKET_IFNAME", "lo")
        # Within one host, sending is work for the cores. With one or two, overlapping it would only add messages.
        self.can_overlap = not self.is_on_cpu or not is_on_one_host or cores.per_worker(place.local_size) > 2

    @abc.abstractmethod
    def collectives(self, local: int) -> Collectives:
        """The collectives of this process's replica number `local`, for the graph that `run` traces."""

    def close_ports(self, gather: Callable[[list[str]], list[list[str]]]) -> None:  # noqa: B027
        """Called once the workers can `gather` values, for a backend that has no other way to learn its hosts."""

    def connect_devices(self) -> None:  # noqa: B027
        """Called before `collectives`, and perhaps again, once all workers are known to have the same devices."""

    def host_collectives(self) -> Collectives:
        """Collectives on the CPU, with one member for each worker. Only jobs of several workers need them."""
        return self.collectives(0)

    def run(self, function: Callable[[int], T]) -> list[T]:
        """Calls `function(local index)` for each of this process's replicas.

        If the graph that this traces runs in a loop, that loop must have the same name and trip count on all workers.
        """
        results = []
        for local, device in enumerate(self.devices):
            with tf.device(device):
                results.append(function(local))
        return results

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        """A scope whose collectives raise, rather than wait, once a peer has called `release_peers`."""
        return contextlib.nullcontext()

    def lost_workers(self, error: BaseException) -> dict[int, str | None]:
        """After `error` in a collective: the ranks that no longer answer, with their hosts, where known."""
        return {}

    def was_released(self, error: BaseException) -> bool:
        """Whether `error` only tells that a peer has called `release_peers`."""
        return isinstance(error, tf.errors.CancelledError)

    def release_peers(self) -> None:  # noqa: B027 - a lone process has no peers
        """Frees the other workers from their collectives. All call it; then collectives work again."""

    def end_job(self) -> bool:
        """Takes the place of `release_peers` after a failure on NCCL. Returns whether `host_collectives` still work."""
        self.release_peers()
        return True
