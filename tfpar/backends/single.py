"""One device."""

from tfpar.backends import devices
from tfpar.backends.base import Backend
from tfpar.backends.collective_ops import local_collectives
from tfpar.backends.collectives import Collectives
from tfpar.cluster.placement import Placement


class Single(Backend):
    name = "single"

    def __init__(self, place: Placement) -> None:
        super().__init__(place, [devices.default()])

    def collectives(self, local: int) -> Collectives:
        return local_collectives(self.devices)[0]
