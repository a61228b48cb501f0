"""A variable's value as blocks of a few rows, and the all-gather of those blocks from its shards."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfpar import _buffers
from tfpar.backends.communicator import Communicator
from tfpar.compiler.spmd.placements import even_counts
from tfpar.data.batch_shards import Replicas

Block = tuple[int, np.ndarray]  # the number of its first row, and its rows
Shards = tuple[tf.Variable, int, list[np.ndarray]]  # a variable, its sharded axis, and each local replica's shard
_BLOCK_BYTES = 4 << 20


class _Pending(NamedTuple):
    """A block that is yet to be sent."""

    first: int
    axis: int
    dtype: np.dtype
    shapes: list[list[int]]  # of each replica's slice of it
    local: list[np.ndarray]  # the local replicas' slices


def cuts(variable: tf.Variable, rows: range) -> list[range]:
    step = max(1, _BLOCK_BYTES // (math.prod(variable.shape[1:]) * variable.dtype.size))
    return [range(start, min(start + step, rows.stop)) for start in rows[::step]]


def spans(length: int, replicas: int) -> list[range]:
    """The indices of each replica's shard."""
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(even_counts(length, replicas))])))


def along(axis: int, span: range) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(span.start, span.stop))


def joined(variable: tf.Variable, blocks: Iterable[Block]) -> tf.Tensor:
    tensor, array = _buffers.unwritten_tensor(variable.shape, variable.dtype)
    for start, block in blocks:
        array[start : start + len(block)] = block
    return tensor


def gathered(job: Communicator, variables: Iterable[Shards]) -> Iterator[Block]:
    """The blocks of one variable after another, on every worker. All must read it equally far."""
    message: list[_Pending] = []
    for variable, axis, shards in variables:
        for rows in cuts(variable, range(variable.shape[0])):
            message.append(_pending(job, variable, axis, shards, rows))
            size = sum(math.prod(shape) * block.dtype.itemsize for block in message for shape in block.shapes)
            if size > _BLOCK_BYTES / 2:
                yield from _exchanged(job, message)
                message = []
    yield from _exchanged(job, message) if message else ()


def _pending(job: Communicator, variable: tf.Variable, axis: int, shards: list[np.ndarray], rows: range) -> _Pending:
    shapes, local = [], dict(zip(Replicas.of(job).local, shards, strict=True))
    for replica, span in enumerate(spans(variable.shape[axis], job.num_replicas)):
        held = rows if axis else range(len(span))[max(0, rows.start - span.start) : max(0, rows.stop - span.start)]
        shapes.append([len(held), *(len(span) if each == axis else n for each, n in enumerate(variable.shape[1:], 1))])
        if replica in local:
            local[replica] = local[replica][along(0, held)]
    return _Pending(rows.start, axis, shards[0].dtype, shapes, list(local.values()))


def _exchanged(job: Communicator, message: list[_Pending]) -> Iterator[Block]:
    data = np.concatenate([each.reshape(-1).view(np.uint8) for block in message for each in block.local])
    unread = job.exchange_bytes("sharded variables", data)
    for block in message:
        slices = []
        for replica, shape in enumerate(block.shapes):
            worker, size = replica // len(block.local), math.prod(shape) * block.dtype.itemsize
            slices.append(unread[worker][:size].view(block.dtype).reshape(shape))
            unread[worker] = unread[worker][size:]
        yield block.first, np.concatenate(slices, block.axis)
