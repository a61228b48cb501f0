"""Gives each of a process's replicas its own copy of a variable that was made for one device."""

import weakref

import tensorflow as tf

from tfpar import _private

# By the id of the original. Training and evaluation share the copies, which live as long as it does.
_copies: dict[int, list[tf.Variable]] = {}


def replicas_of(variable: tf.Variable, devices: list[str]) -> list[tf.Variable]:
    """The variable for each local replica. The first trains the user's own."""
    if len(devices) > 1 and id(variable) not in _copies:
        copies = []
        for device in devices[1:]:
            with tf.device(device):
                copies.append(
                    _private.variable_without_value(shape=variable.shape, dtype=variable.dtype, trainable=False)
                )
                if not isinstance(variable, _private.GuardedVariable):  # one in parts has no value to copy
                    copies[-1].assign(variable.read_value())
        _copies[id(variable)] = copies
        weakref.finalize(variable, _copies.pop, id(variable))
    return [variable, *_copies.get(id(variable), ())]
