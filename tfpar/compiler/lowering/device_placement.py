"""Keeps tensors off the links between a GPU and its host, where TensorFlow's own placement would send them."""

import contextlib
import re
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfpar import _private

HOST = "/device:CPU:0"
_MOST_ELEMENTS = 256
_KNOWN_TO_HOST = {"Shape", "ShapeN", "Size", "Rank", "StatelessRandomGetKeyCounter"}  # also when they run on a GPU
_NEVER_LARGER = {"Cast", "Slice", "StridedSlice", "ConcatV2"}  # than their inputs
_OF_CONSTANTS = {"Const", "Pack", "Cast", "AddV2", "Sub", "Mul", "Range"}
_HAS_BODY = re.compile(r".*(While|If|Case|Call)$")


@contextlib.contextmanager
def placing() -> Iterator[None]:
    """Guides the ops that are traced in the block, in nested functions too. Without a GPU it does nothing."""
    is_needed = not tf.executing_eagerly() and tf.config.get_visible_devices("GPU")
    with tf.compat.v1.get_default_graph().device(_device_for) if is_needed else contextlib.nullcontext():
        yield


def concrete_function(function: Callable[..., object], *specs: object) -> tf.types.experimental.ConcreteFunction:
    """Traced while `placing`, which then also covers the ops that TensorFlow adds to its results."""
    traced = []

    def trace() -> None:
        with placing():
            traced.append(tf.function(function, autograph=False).get_concrete_function(*specs))

    if tf.config.get_visible_devices("GPU"):  # only a graph can have a function that chooses devices
        tf.function(trace, autograph=False).get_concrete_function()
    else:
        trace()
    return traced[0]


def _device_for(op: tf.Operation) -> str:
    if op.type == "Identity":  # one follows each result of a function, which would else pass through the first GPU
        return op.device or op.inputs[0].device
    if "CPU" in op.device:
        return op.device
    if _is_index_arithmetic(op):  # a GPU's result would have to be fetched before it could serve as a shape
        _move_constants(op)
        return HOST
    return op.device


def _is_index_arithmetic(op: tf.Operation) -> bool:
    operands = [tensor for tensor in op.inputs if not _is_constant(tensor)]
    if not operands or not op.outputs or op.type in _KNOWN_TO_HOST or _HAS_BODY.match(op.type):
        return False
    is_small = all(_is_index(each, is_small=op.type in _NEVER_LARGER) for each in op.outputs)
    return is_small and all(map(_is_on_host, operands)) and not op.op_def.is_stateful


def _is_constant(tensor: tf.Tensor) -> bool:
    return tensor.op.type in _OF_CONSTANTS and _is_index(tensor) and all(map(_is_constant, tensor.op.inputs))


def _move_constants(user: tf.Operation) -> None:
    for tensor in filter(_is_constant, user.inputs):
        _private.move(tensor.op, HOST)
        _move_constants(tensor.op)


def _is_on_host(tensor: tf.Tensor) -> bool:
    if tensor.op.type == "Identity" and _is_on_host(tensor.op.inputs[0]):
        return True
    is_argument = tensor.op.type == "Placeholder" and tensor.dtype == tf.int32 and _is_index(tensor)
    return is_argument or tensor.op.type in _KNOWN_TO_HOST or ("CPU" in tensor.device and _is_index(tensor, True))


def _is_index(tensor: tf.Tensor, is_small: bool = False) -> bool:
    count = tensor.shape.num_elements()
    is_small = is_small if count is None else count <= _MOST_ELEMENTS
    return is_small and (tensor.dtype.is_integer or tensor.dtype.is_bool)
