"""Several devices in one process, on MirroredStrategy."""

import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfpar import _private
from tfpar.backends import devices
from tfpar.backends.base import Backend, T
from tfpar.backends.collective_ops import CollectiveGroup
from tfpar.cluster.placement import Placement


class Mirrored(Backend):
    """The strategy runs the replicas and sums over them; Keras, inside, sees a single device."""

    name = "mirrored"

    def __init__(self, place: Placement) -> None:
        super().__init__(place, devices.claim_local_devices(place.replicas))
        self._strategy = tf.distribute.MirroredStrategy(self.devices)
        self._groups = [CollectiveGroup(len(self.devices), device) for device in self.devices]
        self._replica = threading.local()

    def run(self, function: Callable[[int], T]) -> list[T]:
        results: dict[int, T] = {}
        indices = self._strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )

        @tf.autograph.experimental.do_not_convert
        def on_replica(index: int) -> None:
            self._replica.index = index
            self._replica.context = tf.distribute.get_replica_context()
            self._replica.graph = tf.compat.v1.get_default_graph()
            with _private.outside_strategy():
                results[index] = function(index)

        self._strategy.run(on_replica, args=(indices,))
        return [results[index] for index in range(len(self.devices))]

    def sum(self, values: tf.Tensor, site: str) -> tf.Tensor:
        if tf.compat.v1.get_default_graph() is not self._replica.graph:
            # Inside a tf.cond or a nested function, the strategy cannot bring its replicas together.
            return self._groups[self._replica.index].sum(values, site, host_types=False)
        context = self._replica.context
        with _private.inside_strategy(context):
            if values.dtype.is_floating and values.shape.is_fully_defined():
                return context.all_reduce("sum", values)
            return context.merge_call(_add_on_host, args=(values,))


def _add_on_host(strategy: tf.distribute.Strategy, values: Any) -> tf.Tensor:
    """NCCL, as the strategy calls it, takes neither integers nor a size that changes within a loop."""
    with tf.device(devices.CPU):
        return tf.add_n(list(strategy.experimental_local_results(values)))
