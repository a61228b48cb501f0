"""What a backend provides: devices, one collective, and a way out of it."""

import abc
import contextlib
from collections.abc import Callable
from typing import ClassVar, TypeVar

import tensorflow as tf

from tfpar.cluster import cores
from tfpar.cluster.placement import Placement

T = TypeVar("T")


class Backend(abc.ABC):
    """A job's replicas. The defaults suit a backend with one replica in each process."""

    name: ClassVar[str]
    compressed_types: ClassVar[tuple[str, ...]] = ("float16", "bfloat16")

    def __init__(self, place: Placement, devices: list[str]) -> None:
        self.place = place
        self.devices = devices
        # Sending during the backward pass only adds messages where both need the same one or two cores.
        self.can_overlap = "GPU" in devices[0] or cores.share(place.local_size) > 2

    @abc.abstractmethod
    def sum(self, values: tf.Tensor, site: str) -> tf.Tensor:
        """Sums a vector over all replicas, in a graph or eagerly. `site` is unique within one step.

        Gathers and broadcasts are sums over zero padding, so a backend needs no other collective.
        """

    def run(self, function: Callable[[int], T]) -> list[T]:
        """Calls `function(local index)` for each of this process's replicas."""
        return [function(0)]

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        """A scope whose collectives raise, rather than wait, once a peer has called `release_peers`."""
        return contextlib.nullcontext()

    def lost_workers(self, error: BaseException) -> dict[int, str | None]:
        """After `error` in a collective: the ranks that no longer answer, with their hosts, where known."""
        return {}

    def release_peers(self) -> None:  # noqa: B027 - a lone process has no peers
        """Frees the other workers from their collectives. All call it; then collectives work again."""
