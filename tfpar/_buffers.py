"""NumPy arrays that become tensors without a copy."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

_ALIGNMENT = 64  # that TensorFlow's kernels require


def empty(shape: Iterable[int], dtype: Any, allocate: Callable[..., np.ndarray] = np.empty) -> np.ndarray:
    shape = tuple(shape)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = allocate(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def zeros(shape: Iterable[int], dtype: Any) -> np.ndarray:
    """The system gives a large array its memory only where it is written."""
    return empty(shape, dtype, np.zeros)


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """For an array from this module, which must not change afterwards."""
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
