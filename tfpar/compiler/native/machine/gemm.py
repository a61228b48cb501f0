"""Matrix products. One driver serves all: tables give it the place of each row and of each term of the sum.

So it reads transposed matrices, attention's heads and a convolution's windows where they lie. A tile of the result,
six rows by a panel of columns, is summed in registers. Its rows of `a` stay in the first cache while it moves along
the panels, and a block of `b` stays in the second while the tiles move down.
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tfpar.compiler.native.machine import functions
from tfpar.compiler.native.machine.assembly import FLOAT, INT, LONG, Code, Register, Variable
from tfpar.compiler.native.statements import Product
from tfpar.compiler.native.tensors import View

ROWS = 6
SCRATCH_BYTES = 192 << 10  # for a block of b
_MOST_TERMS = 256  # of the sum, in one pass over a tile
_MOST_TILES = 80  # in one pass over a block of b
_FARTHEST_ROWS = 128  # floats between rows of b, beyond which copying them together is faster


class _Field(enum.IntEnum):
    """The words of a plan. Tables are given by their distance from the plan, in bytes."""

    BATCHES, PANELS, TILES, TERMS, COLUMNS, ADDS, COPIES = range(7)
    PANELS_AT_ONCE, TERMS_AT_ONCE, B_PANEL, C_PANEL, B_TERM = range(7, 12)
    BATCH_TABLE, TILE_TABLE, A_ROWS, C_ROWS, A_TERMS, B_TERMS = range(12, 18)


def panel_width(lanes: int) -> int:
    """What fits the registers."""
    return lanes * (4 if lanes > 8 else 2)


def library(lanes: int) -> list[Code]:
    """The driver, and then the function for each size of tile."""
    sizes = [(rows, count) for count in range(1, panel_width(lanes) // lanes + 1) for rows in range(1, ROWS + 1)]
    return [_driver(lanes), *(_tile(rows, count, lanes) for rows, count in sizes)]


def plan(product: Product, units: int, lanes: int, tiles: Sequence[int]) -> np.ndarray:
    """What the driver needs for one block. `tiles` are the addresses of the library's other functions."""
    axes, (a, b, c) = product.block(units), (product.a, product.b, product.c)

    def places(view: View, kind: str) -> np.ndarray:
        along = [np.arange(n) * (4 * view.strides[axis]) for n, axis in axes if product.kinds[axis] == kind]
        return functools.reduce(np.add.outer, along, np.zeros(1, np.int64)).ravel()

    rows, terms, panels, vectors = places(a, "m"), places(b, "k"), places(b, "n"), math.ceil(product.columns / lanes)
    count = math.ceil(len(rows) / ROWS)
    starts = np.arange(count + 1) * len(rows) // count
    step = int(terms[1]) if len(terms) > 1 else 0
    is_usable = b.reach + 1 >= vectors * lanes and np.array_equal(terms, np.arange(len(terms)) * step)
    at_once = math.ceil(len(terms) / math.ceil(len(terms) / _MOST_TERMS))
    most_panels = SCRATCH_BYTES // (4 * at_once * vectors * lanes)
    head = [len(places(a, "b")), len(panels), count, len(terms), product.columns, product.adds]
    head.append(not is_usable or (abs(step) > 4 * _FARTHEST_ROWS and count > 2))
    head += [math.ceil(len(panels) / math.ceil(len(panels) / most_panels)), at_once]
    head += [int(np.sum(places(view, "n")[1:2])) for view in (b, c)] + [step]
    tables = [
        np.stack([places(view, "b") for view in (a, b, c)], 1),
        np.stack([8 * starts[:-1], np.take(tiles, ROWS * (vectors - 1) + np.diff(starts) - 1)], 1),
        *(rows, places(c, "m"), places(a, "k"), terms),
    ]
    distances = 8 * (len(_Field) + np.cumsum([0, *(each.size for each in tables[:-1])]))
    return np.concatenate([head, distances, *(each.ravel() for each in tables)]).astype(np.int64)


def _driver(lanes: int) -> Code:
    """Its argument is an array with the addresses of a, b, c, the plan, and the scratch memory."""
    code = Code(1)
    a, b, c, start, scratch = (code.load(LONG, code.arguments[0], index) for index in range(5))
    of = {each: code.load(LONG, start, int(each)) + (start if each >= _Field.BATCH_TABLE else 0) for each in _Field}
    columns = of[_Field.COLUMNS]
    width, copies = (columns + (lanes - 1)) / lanes * lanes, of[_Field.COPIES].differs(0)

    def blocks(total: Register, size: Register | int, body: Callable[[Register, Register], None]) -> None:
        for index in code.range((total + size - 1) / size):
            body(index * size, functions.minimum(total - index * size, size))

    def multiply(places: list[Register], panels: Register, tile: Register, tiles: Register, *terms: Register) -> None:
        (a, b, c), (term, count) = places, terms
        block, panel_step, term_step = Variable(b + term * of[_Field.B_TERM]), *map(Variable, (of[_Field.B_PANEL], of[_Field.B_TERM]))
        with code.when(copies):
            block.value, panel_step.value, term_step.value = scratch, 4 * count * width, 4 * width
            for k in code.range(count):
                row = b + code.load(LONG, of[_Field.B_TERMS], term + k)
                for panel in code.range(panels):
                    source, target = row + panel * of[_Field.B_PANEL], scratch + 4 * (panel * count + k) * width
                    for vector in code.range(columns / lanes):
                        code.store(code.load(FLOAT, source, vector * lanes, lanes), target, vector * lanes)
                    with code.when(width > columns):
                        last = code.load_masked(FLOAT, source, width - lanes, _first(columns % lanes, lanes))
                        code.store(last, target, width - lanes)
        adds = of[_Field.ADDS] | term
        for index in code.range(tiles):
            row, function = (code.load(LONG, of[_Field.TILE_TABLE], 2 * (tile + index) + each) for each in (0, 1))
            tables = of[_Field.A_ROWS] + row, of[_Field.C_ROWS] + row, of[_Field.A_TERMS] + 8 * term
            for panel in code.range(panels):
                starts = a, block.value + panel * panel_step.value, c + panel * of[_Field.C_PANEL]
                code.call(function, *starts, *tables, count, term_step.value, columns, adds)

    for batch in code.range(of[_Field.BATCHES]):
        own = [each + code.load(LONG, of[_Field.BATCH_TABLE], 3 * batch + n) for n, each in enumerate((a, b, c))]

        def of_panels(panel: Register, panels: Register, own: list[Register] = own) -> None:
            places = [own[0], own[1] + panel * of[_Field.B_PANEL], own[2] + panel * of[_Field.C_PANEL]]

            def of_tiles(*tiles: Register) -> None:
                blocks(of[_Field.TERMS], of[_Field.TERMS_AT_ONCE], functools.partial(multiply, places, panels, *tiles))

            blocks(of[_Field.TILES], _MOST_TILES, of_tiles)

        blocks(of[_Field.PANELS], of[_Field.PANELS_AT_ONCE], of_panels)
    return code


def _first(count: Register, lanes: int) -> Register:
    return count.code.vector(range(lanes), INT) < count.cast(INT)


def _tile(rows: int, vectors: int, lanes: int) -> Code:
    code = Code(10)
    a, b, c, a_rows, c_rows, a_terms, count, b_step, columns, adds = code.arguments
    sources = [a + code.load(LONG, a_rows, row) for row in range(rows)]
    for row in range(rows):
        for line in range(0, vectors * lanes, 16):
            code.prefetch(FLOAT, c + code.load(LONG, c_rows, row), line)
    sums = [[Variable(code.constant(0, FLOAT, lanes)) for _ in range(vectors)] for _ in sources]
    for k in code.range(count):
        place, factors = code.load(LONG, a_terms, k), [code.load(FLOAT, b + k * b_step, n * lanes, lanes) for n in range(vectors)]
        for source, own in zip(sources, sums, strict=True):
            number = code.load(FLOAT, source + place).spread(lanes)
            for factor, total in zip(factors, own, strict=True):
                total.value = number.call("fma", factor, total.value)
    rest = columns - (vectors - 1) * lanes
    for is_whole in True, False:
        for is_added in True, False:
            with code.when((rest.equals if is_whole else rest.differs)(lanes) & (adds.differs if is_added else adds.equals)(0)):
                for row, own in enumerate(sums):
                    target = c + code.load(LONG, c_rows, row)
                    for n, total in enumerate(own):
                        mask = None if is_whole or n < vectors - 1 else _first(rest, lanes)
                        value = total.value
                        if is_added and mask is None:
                            value += code.load(FLOAT, target, n * lanes, lanes)
                        elif is_added and mask is not None:
                            value += code.load_masked(FLOAT, target, n * lanes, mask)
                        code.store(value, target, n * lanes, mask)
                code.finish()
    return code
