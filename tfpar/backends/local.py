"""The backends of one process: one device, or several on MirroredStrategy."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfpar import _private
from tfpar.backends import devices
from tfpar.backends.base import Backend, T
from tfpar.backends.collective_ops import CollectiveOps, Group, local_collectives
from tfpar.backends.collectives import Collectives
from tfpar.cluster.environments.worker_info import WorkerInfo


class Single(Backend):
    name = "single"

    def __init__(self, place: WorkerInfo) -> None:
        super().__init__(place, [devices.default()])

    def collectives(self, local: int) -> Collectives:
        return local_collectives(self.devices)[0]


class Mirrored(Backend):
    """The strategy places each replica on its device; what is traced there sees no strategy."""

    name = "mirrored"

    def __init__(self, place: WorkerInfo) -> None:
        super().__init__(place, devices.claim_local_devices(place.replicas))
        self.uses_nccl = len(self.devices) > 1 and devices.have_nccl()
        self._strategy = tf.distribute.MirroredStrategy(self.devices)
        group, self._sums = Group(self.devices, 0, len(self.devices)), _InGraphSums()
        self._collectives = [_Member(group, rank, device, self._sums) for rank, device in enumerate(self.devices)]

    def collectives(self, local: int) -> Collectives:
        return self._collectives[local]

    def run(self, function: Callable[[int], T]) -> list[T]:
        results: dict[int, T] = {}
        indices = self._strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )

        @tf.autograph.experimental.do_not_convert
        def on_replica(index: int) -> None:
            with _private.outside_strategy():
                results[index] = function(index)

        with self._sums.in_this_graph():
            self._strategy.run(on_replica, args=(indices,))
        return [results[index] for index in range(len(self.devices))]


class _InGraphSums:
    """All-reduces CPU replicas that are traced into one graph by one addition, far quicker than a collective."""

    def __init__(self) -> None:
        self.graph: tf.Graph | None = None
        self._open: dict[str, tuple[tf.Tensor, set[int]]] = {}  # by site: the sum, and the ranks that it lacks

    @contextlib.contextmanager
    def in_this_graph(self) -> Iterator[None]:
        outer = self.graph, self._open
        self.graph, self._open = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph(), {}
        try:
            yield
            for site, (_, absent) in self._open.items():
                raise RuntimeError(f"Replica {min(absent)} takes no part in the all-reduce {site!r}.")
        finally:
            self.graph, self._open = outer

    def add(self, values: tf.Tensor, site: str, rank: int, size: int) -> tf.Tensor:
        """The first replica needs the sum before the others are traced, so they swap their inputs in later."""
        if site not in self._open:
            self._open[site] = tf.add_n([values] * size), set(range(size))
        total, absent = self._open[site]
        _private.replace_input(total.op, rank, values)
        absent.remove(rank)
        if not absent:
            del self._open[site]
        return tf.identity(total)


class _Member(CollectiveOps):
    """A mirrored replica's collectives. On the CPU, its sums in the graph of `run` go through `_InGraphSums`."""

    def __init__(self, group: Group, rank: int, device: str, sums: _InGraphSums) -> None:
        super().__init__(group, rank, device)
        self._sums = sums

    def _all_reduce(self, values: tf.Tensor, site: str, op: str) -> tf.Tensor:
        if op == "sum" and not self._on_gpu and tf.compat.v1.get_default_graph() is self._sums.graph:
            return self._sums.add(values, site, self.rank, self.size)
        return super()._all_reduce(values, site, op)
