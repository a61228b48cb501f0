"""Predicts the time of a synchronous step from its gradients' size, its collectives and the workers' link."""

import dataclasses
from collections.abc import Callable, Sequence

WORKERS = tuple(2**power for power in range(10))
METHODS = ("ring all-reduce", "parameter server")
# Assumed, not measured. An NCCL op returns only when its kernel has ended, so the GPU's queue is empty by then, and
# stays so until the host has noticed and launched the next cluster. A link that `doctor` has measured includes this.
HOST_WAIT = 100e-6
_NEAR_ENOUGH = 0.8  # of the best speed; beyond it, more workers do not pay


@dataclasses.dataclass(frozen=True)
class Link:
    latency: float  # seconds for one message
    bandwidth: float  # bytes a second, each way
    slowdown: float = 1.0  # of computing, when workers do it side by side and wait for the slowest

    def seconds(self, method: str, workers: int, size: float) -> float:
        """The time to all-reduce `size` bytes over the workers."""
        if workers == 1:
            return 0.0
        if method == "parameter server":  # all gradients go in, then all weights come out, over its one link
            return 2 * (self.latency + workers * size / self.bandwidth)
        return 2 * (workers - 1) * (self.latency + size / workers / self.bandwidth)

    @classmethod
    def from_ring(cls, workers: int, empty: float, size: float, full: float, slowdown: float) -> "Link":
        """The link on which a ring takes `empty` seconds for nothing, and `full` for `size` bytes."""
        hops = 2 * (workers - 1)
        return cls(empty / hops, hops * size / workers / max(full - empty, full / 10), slowdown)


# Assumed, not measured: about 80% of the nominal rate within a host, and 93% on a network.
LINKS = {
    "PCIe 4": Link(10e-6, 25e9),
    "NVLink 3": Link(5e-6, 240e9),
    "10 GbE": Link(50e-6, 1.16e9),
    "25 GbE": Link(40e-6, 2.9e9),
    "100 GbE": Link(30e-6, 11.6e9),
    "InfiniBand HDR": Link(5e-6, 23e9),
}


@dataclasses.dataclass(frozen=True)
class Curve:
    """Each list has one value for each of `workers`."""

    link: str
    method: str
    workers: list[int]
    step_seconds: list[float]
    examples_per_second: list[float]
    efficiency: list[float]
    pays_up_to: int


def wait_seconds(name: str, link: Link, method: str, workers: int, is_on_gpu: bool) -> float:
    """What one collective costs a step that must wait for it, apart from its bytes."""
    return link.seconds(method, workers, 0) + HOST_WAIT * (is_on_gpu and workers > 1 and name in LINKS)


def predict(
    name: str,
    link: Link,
    method: str,
    size: float,
    batches: Sequence[float],
    compute: Callable[[float], float],
    waits: int = 1,
    is_on_gpu: bool = False,
) -> Curve:
    """`batches` is one worker's for each of the first counts in WORKERS, and `compute` its seconds for a batch.

    `waits` is the number of collectives that the step waits at. They send `size` bytes in all.
    Sending is assumed to start when computing has ended. GPUs overlap the two, so they are faster than predicted.
    """
    workers = list(WORKERS[: len(batches)])
    seconds = [
        compute(batch) * (link.slowdown if count > 1 else 1)
        + (link.seconds(method, count, size) - link.seconds(method, count, 0))
        + waits * wait_seconds(name, link, method, count, is_on_gpu)
        for count, batch in zip(workers, batches, strict=True)
    ]
    speeds = [count * batch / step for count, batch, step in zip(workers, batches, seconds, strict=True)]
    efficiency = [speed / (count * speeds[0]) for count, speed in zip(workers, speeds, strict=True)]
    enough = next(count for count, speed in zip(workers, speeds, strict=True) if speed >= _NEAR_ENOUGH * max(speeds))
    return Curve(name, method, workers, seconds, speeds, efficiency, enough)
