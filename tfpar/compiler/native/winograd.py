"""Winograd's 3x3 convolution, which makes a tile of m x m outputs from (m + 2)^2 products instead of 9 m^2.

A tile is A[(G w G') * (B d B')]A', for the kernel w and the inputs d. The matrices evaluate polynomials at m + 2
points and interpolate their product (Toom and Cook). In a tile of 2, each output depends on its own window alone, so
an output that should be exactly 0 is. In a tile of 4 it gets a rounding error from its neighbours.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tfpar.compiler.native import products, tensors
from tfpar.compiler.native.builder import Builder
from tfpar.compiler.native.machine.assembly import FLOAT, Register
from tfpar.compiler.native.products import Term
from tfpar.compiler.native.tensors import Tensor

_POINTS: dict[int, list[float]] = {2: [0, 1, -1], 4: [0, 1, -1, 0.5, -2]}  # and infinity
Grid = list[list[Tensor]]


def convolve(
    builder: Builder, x: Tensor, kernel: Tensor, before: Sequence[int], outputs: Sequence[int], tile: int
) -> Tensor:
    """`before` is the padding above and to the left, and `outputs` the height and the width of the result."""
    (a, g, _), inputs = _matrices(tile), _transformed_inputs(builder, x, before, outputs, tile)
    weights = _along(builder.copy(_along(builder.copy(kernel), g, 0)), g, 1)
    sums = tensors.empty([*inputs.shape[:-1], kernel.shape[-1]], FLOAT)
    products.multiply(builder, [Term(_by_point(inputs), weights, 2, 3)], _by_point(sums), shares_b=True)
    result = tensors.empty([x.shape[0], tile * sums.shape[1], tile * sums.shape[2], sums.shape[-1]], FLOAT)
    _write(builder, _tiles(result, tile, tile), _sandwich(a, sums))
    return result[:, : outputs[0], : outputs[1]]


def kernel_gradient(builder: Builder, x: Tensor, gradient: Tensor, before: Sequence[int], tile: int) -> Tensor:
    (a, g, _), inputs = _matrices(tile), _transformed_inputs(builder, x, before, gradient.shape[1:3], tile)
    padded = builder.pad(gradient, [(0, 0), *((0, -length % tile) for length in gradient.shape[1:3]), (0, 0)])
    factors = tensors.empty([*inputs.shape[:-1], gradient.shape[-1]], FLOAT)
    _write(builder, factors, _sandwich(a.T, _tiles(builder.staged(padded), tile, tile)))
    sums = builder.store(products.multiply(builder, [Term(_by_point(inputs).moved(-1, 2), _by_point(factors), 2)]))
    result = tensors.empty([3, 3, *sums.shape[2:]], FLOAT)
    _write(builder, result.moved(2, 0), _sandwich(g.T, sums.moved(2, 0)))
    return result


@functools.cache
def _matrices(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, G and B. Each row of B is scaled to end in 1, which leaves it small binary fractions."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    b = np.linalg.inv(evaluation(tile + 2)).T
    scales = np.array([[row[np.abs(row) > 1e-9][-1]] for row in b])
    return evaluation(tile).T, evaluation(3) * scales, np.round(b / scales, 9)


def _transformed_inputs(
    builder: Builder, x: Tensor, before: Sequence[int], outputs: Sequence[int], tile: int
) -> Tensor:
    """[example, row of tiles, column of tiles, point, point, channel]"""
    sides = zip(x.shape[1:3], before, outputs, strict=True)
    widths = [(first, math.ceil(count / tile) * tile + 2 - first - length) for length, first, count in sides]
    windows = _tiles(builder.staged(builder.pad(x, [(0, 0), *widths, (0, 0)])), tile, tile + 2)
    _write(builder, result := tensors.empty(windows.shape, FLOAT), _sandwich(_matrices(tile)[2], windows))
    return result


def _tiles(x: Tensor, stride: int, size: int) -> Tensor:
    places = [((x.shape[axis] - size) // stride + 1, {axis: stride}) for axis in (1, 2)]
    return x.indexed([(x.shape[0], {0: 1}), *places, (size, {1: 1}), (size, {2: 1}), (x.shape[3], {3: 1})])


def _by_point(tiles: Tensor) -> Tensor:
    return tiles.transposed([3, 4, 0, 1, 2, 5])


def _sandwich(matrix: np.ndarray, tiles: Tensor) -> Grid:
    """matrix @ tile @ matrix.T, for tiles[..., row, column, channel]"""
    size = range(matrix.shape[1])
    columns = [[tiles[..., row, column, :] for row in size] for column in size]
    rows = [[_combination(weights, column) for column in columns] for weights in matrix]
    return [[_combination(weights, row) for weights in matrix] for row in rows]


def _write(builder: Builder, tiles: Tensor, grid: Grid) -> None:
    builder.write_all([(tiles[..., i, j, :], value) for i, row in enumerate(grid) for j, value in enumerate(row)])


def _combination(weights: np.ndarray, items: Sequence[Tensor]) -> Tensor:
    (weight, total), *others = sorted(
        ((w, x) for w, x in zip(weights, items, strict=True) if w), key=lambda e: e[0] != 1
    )
    total = total if weight == 1 else total * weight
    for weight, item in others:
        total = (
            total + item if weight == 1 else total - item if weight == -1 else tensors.apply(_fma, item, weight, total)
        )
    return total


def _along(x: Tensor, matrix: np.ndarray, axis: int) -> Tensor:
    """The product of a matrix with one axis of a kernel."""
    factors = tensors.constant(matrix.astype(FLOAT))[(slice(None), *[None] * (x.rank - axis - 1))]
    total = x.narrowed(axis, 0, 1) * factors[..., 0]
    for index in range(1, matrix.shape[1]):
        total = tensors.apply(_fma, x.narrowed(axis, index, 1), factors[..., index], total)
    return total


def _fma(a: Register, b: Register, c: Register) -> Register:
    return a.call("fma", b, c)
