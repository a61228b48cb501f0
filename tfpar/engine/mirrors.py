"""Gives each of a process's replicas its own copy of a model that was built for one device."""

import contextlib
import weakref
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfpar import _private
from tfpar.engine.inventory import Inventory

# By the id of the original. Training and evaluation share the copies, which live as long as it does.
_copies: dict[int, list[tf.Variable]] = {}


def replicas_of(variable: tf.Variable, devices: list[str]) -> list[tf.Variable]:
    """The variable for each local replica. The first trains the user's own."""
    if len(devices) > 1 and id(variable) not in _copies:
        copies = []
        for device in devices[1:]:
            with tf.device(device):
                copies.append(tf.Variable(variable.read_value(), trainable=False))
        _copies[id(variable)] = copies
        weakref.finalize(variable, _copies.pop, id(variable))
    return [variable, *_copies.get(id(variable), ())]


@contextlib.contextmanager
def switching(inventory: Inventory, devices: list[str]) -> Iterator[Callable[[int], None]]:
    """Yields a function that makes the model's objects those of one local replica.

    Replicas take turns, handing over at each collective, so each calls it whenever it regains control.
    """
    if len(devices) == 1:
        yield lambda _: None
        return
    variables = [entry.variable for entry in inventory.entries]
    handles = [[each.handle for each in replicas_of(variable, devices)] for variable in variables]
    attributes = [
        [vars(layer), *(_private.attributes_for_replica(layer) for _ in devices[1:])] for layer in inventory.layers
    ]

    def switch(index: int) -> None:
        for variable, own in zip(variables, handles, strict=True):
            _private.set_storage(variable, own[index])
        for layer, each in zip(inventory.layers, attributes, strict=True):
            object.__setattr__(layer, "__dict__", each[index])

    try:
        yield switch
    finally:
        switch(0)
