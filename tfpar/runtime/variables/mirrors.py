"""Gives each of a process's replicas its own copy of a variable that was made for one device."""

import tensorflow as tf

from tfpar import _private

_COPIES = "_tfpar_copies"  # an attribute of the original, so training and evaluation share them while it lives


def replicas_of(variable: tf.Variable, devices: list[str]) -> list[tf.Variable]:
    """The variable for each local replica. The first trains the user's own."""
    if len(devices) > 1 and _COPIES not in vars(variable):
        vars(variable)[_COPIES] = [_copy(variable, device) for device in devices[1:]]
    return [variable, *vars(variable).get(_COPIES, ())]


def _copy(variable: tf.Variable, device: str) -> tf.Variable:
    with tf.device(device):
        copy = _private.variable_without_value(shape=variable.shape, dtype=variable.dtype, trainable=False)
        if not isinstance(variable, _private.GuardedVariable):  # a sharded one has no value to copy
            copy.assign(variable.read_value())
    return copy
