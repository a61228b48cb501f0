"""Broadcasts many arrays in little memory. One message with all of them would be copied several times on its way."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar import _buffers
from tfpar.backends.communicator import Communicator

_MESSAGE_BYTES = 4 * 2**20


def broadcast_arrays(job: Communicator, sizes: Sequence[int], read: Callable[[int], Any], root: int) -> Iterator[Any]:
    """Yields `read(index)` of worker `root`, for arrays of these `sizes` in bytes. All workers read it to its end."""
    for bucket in _buckets(sizes):
        arrays = [read(index) for index in bucket] if job.rank == root else []
        if sizes[bucket[0]] > _MESSAGE_BYTES and job.num_workers > 1:
            yield _in_chunks(job, arrays.pop() if arrays else np.empty(0), root)
        else:
            yield from job.broadcast(arrays, root)


def _buckets(sizes: Sequence[int]) -> list[list[int]]:
    buckets: list[list[int]] = []
    filled = float("inf")
    for index, size in enumerate(sizes):
        filled += size
        if filled > _MESSAGE_BYTES:
            buckets.append([])
            filled = size
        buckets[-1].append(index)
    return buckets


def _in_chunks(job: Communicator, array: np.ndarray, root: int) -> np.ndarray | tf.Tensor:
    """Only the root's `array` counts. The other workers get a tensor, which a variable takes over without a copy."""
    shape, dtype = job.broadcast((array.shape, array.dtype), root)
    result = array
    if job.rank != root:
        result, array = [np.empty(shape, dtype)] * 2 if dtype.hasobject else _buffers.unwritten_tensor(shape, dtype)
    flat = array.reshape(-1)
    step = _MESSAGE_BYTES // flat.itemsize
    for start in range(0, flat.size, step):
        chunk = job.broadcast(flat[start : start + step], root)
        if job.rank != root:
            flat[start : start + step] = chunk
    return result
