"""Ops that take indices from data, and random numbers, which are a function of each element's index."""

import math

import tensorflow as tf

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.native import tensors
from tfpar.compiler.native.builder import Builder
from tfpar.compiler.native.machine import functions
from tfpar.compiler.native.machine.assembly import BOOL, FLOAT, INT, LONG, ULONG, Register
from tfpar.compiler.native.rules.base import numpy_type, require, rule
from tfpar.compiler.native.statements import Loop, Store
from tfpar.compiler.native.tensors import Tensor, apply, where
from tfpar.compiler.spmd.rules.random import CHOSEN_BY_DEVICE, PHILOX, SCRAMBLING_KEY


def checked(builder: Builder, node: Node, indices: Tensor, limit: int, message: str) -> Tensor:
    """The step fails for an index that is out of range. The result is in range, in whatever order kernels run."""
    require(limit > 0 and indices.dtype.kind in "iu")
    indices = builder.store(indices.cast(LONG))
    is_faulty = (indices < 0) | (indices >= limit)
    builder.check(is_faulty, f"{message} [[{{{{node {node.origin.name}}}}}]]")
    return builder.store(where(is_faulty, 0, indices))


@rule("GatherV2")
def gather(builder: Builder, node: Node, table: Tensor, indices: Tensor, axis: Tensor) -> Tensor:
    place, shared = table.axis(*axis.integers), node.attr("batch_dims", 0)
    shared += indices.rank * (shared < 0)
    require(0 <= shared <= place and table.shape[:shared] == indices.shape[:shared])
    if indices.number is not None and not indices.rank and indices.number >= 0:
        return table[(*[slice(None)] * place, int(indices.number))]
    limit, own = table.shape[place], indices.rank - shared
    valid = checked(builder, node, indices, limit, f"One of the indices is not in [0, {limit}).")
    spread = valid[(*[slice(None)] * shared, *[None] * (place - shared), ..., *[None] * (table.rank - place - 1))]
    rows = builder.store(
        tensors.gathered(builder.staged(table)[(*[slice(None)] * (place + 1), *[None] * own)], place, spread)
    )
    if rows.view and table.rank == 2 and not place:
        builder.lookups[rows.view.buffer] = table, valid
    return rows


@rule("UnsortedSegmentSum")
def _segment_sum(builder: Builder, node: Node, rows: Tensor, segments: Tensor, count: Tensor) -> Tensor:
    """A row with a negative segment is left out."""
    (limit,), widened = count.integers, (..., *[None] * (rows.rank - segments.rank))
    require(rows.shape[: segments.rank] == segments.shape and rows.dtype != BOOL)
    is_left_out = builder.store(segments) < 0
    valid = checked(
        builder, node, where(is_left_out, 0, segments), limit, f"A segment id is out of range [0, {limit})."
    )
    builder.write(sums := tensors.empty([limit, *rows.shape[segments.rank :]], rows.dtype), 0)
    builder.scatter(sums, valid[widened], where(is_left_out[widened], 0, rows), adds=True)
    return sums


@rule("TouchedRows")
def _touched_rows(builder: Builder, node: Node, indices: Tensor) -> list[Tensor]:
    """A row's number is the last place at which it occurs."""
    limit = node.attr("rows")
    touched = checked(builder, node, where(indices < 0, 0, indices), limit, f"An index is not in [0, {limit}).")
    builder.scatter(places := tensors.empty([limit], INT), touched, tensors.iota(indices.size).cast(INT), adds=False)
    return [touched.cast(indices.dtype), builder.store(tensors.gathered(places, 0, touched))]


@rule("OneHot")
def _one_hot(builder: Builder, node: Node, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    require(not on.rank and not off.rank and depth.integers[0] >= 0)
    is_hot = tensors.iota(*depth.integers).equals(builder.store(indices.cast(LONG))[..., None])
    return where(is_hot, on, off).moved(-1, node.attr("axis", -1))


@rule("StatelessRandomGetKeyCounter")
def _key_and_counter(builder: Builder, node: Node, seed: Tensor) -> list[Tensor]:
    require(seed.shape == (2,))
    halves = [seed[index][None].cast(LONG).cast(ULONG) for index in (0, 1)]
    key, high = (apply(each, tensors.full((), SCRAMBLING_KEY, ULONG), *halves) for each in (_low_half, _high_half))
    return [builder.store(key), builder.concatenate([tensors.full([1], 0, ULONG), high], 0)]


def _low_half(*inputs: Register) -> Register:
    words = functions.philox(*inputs)
    return (words[0] & 0xFFFFFFFF) | (words[1] << 32)


def _high_half(*inputs: Register) -> Register:
    words = functions.philox(*inputs)
    return (words[2] & 0xFFFFFFFF) | (words[3] << 32)


@rule("StatelessRandomUniformV2")
def _uniform(builder: Builder, node: Node, shape: Tensor, key: Tensor, counter: Tensor, algorithm: Tensor) -> Tensor:
    """Each count of 128 bits gives four numbers."""
    require(algorithm.number in (PHILOX, CHOSEN_BY_DEVICE) and numpy_type(node.output.dtype) == FLOAT)
    require(key.shape == (1,) and counter.shape == (2,) and min(shape.integers, default=1) > 0)
    size, key, counter = math.prod(shape.integers), builder.store(key), builder.store(counter)
    low = tensors.iota(counts := math.ceil(size / 4)).cast(ULONG) + counter[0]
    values = apply(functions.uniforms, key[0], low, counter[1] + (low < counter[0]).cast(ULONG), dtype=FLOAT)
    view = (numbers := tensors.empty([4 * counts], FLOAT))[::4].view
    assert view
    value = tensors.with_views(values.expression, builder.current)
    builder.statements.append(Loop((counts,), "b", [Store(view._replace(reach=3), value)]))
    numbers = builder.reshape(numbers[:size], shape.integers)
    return apply(_lowest_seven_bits, numbers) if node.output.dtype == tf.bfloat16 else numbers


def _lowest_seven_bits(fraction: Register) -> Register:
    shifted = fraction * 2**16
    return shifted - shifted.call("floor")
