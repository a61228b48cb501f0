"""One device."""

import tensorflow as tf

from tfpar.backends import devices
from tfpar.backends.base import Backend
from tfpar.cluster.placement import Placement


class Single(Backend):
    name = "single"

    def __init__(self, place: Placement) -> None:
        super().__init__(place, [devices.default()])

    def sum(self, values: tf.Tensor, site: str) -> tf.Tensor:
        return values
