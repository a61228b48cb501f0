"""NumPy arrays that become tensors without a copy."""

import ctypes
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

_ALIGNMENT = 64  # that TensorFlow's kernels require


def empty(shape: Iterable[int], dtype: DTypeLike, allocate: Callable[..., np.ndarray] = np.empty) -> np.ndarray:
    shape = tuple(shape)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = allocate(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def zeros(shape: Iterable[int], dtype: DTypeLike) -> np.ndarray:
    """The system gives a large array its memory only where it is written."""
    return empty(shape, dtype, np.zeros)


def unwritten_tensor(shape: Iterable[int], dtype: tf.DType) -> tuple[tf.Tensor, np.ndarray]:
    """A tensor that a variable can take over and update in place, and an array through which to fill it first."""
    with tf.device("/device:CPU:0"):
        tensor = tf.raw_ops.Empty(shape=list(shape), dtype=dtype)
    view = np.asarray(tensor)
    if not view.size:
        return tensor, view.copy()
    memory: Any = (ctypes.c_char * view.nbytes).from_address(view.ctypes.data)
    return tensor, np.ndarray(view.shape, view.dtype, memory)


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """For an array from this module, which must not change afterwards."""
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
