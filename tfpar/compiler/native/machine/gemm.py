"""Matrix products. One driver serves all: tables give it the place of each row and of each term of the sum.

So it reads transposed matrices, attention's heads and a convolution's windows where they lie. A tile of the result,
six rows by a panel of columns, is summed in registers. Its rows of `a` stay in the first cache while it moves along
the panels, and a block of `b` stays in the second while the tiles move down.
"""

import enum
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tfpar.compiler.native.machine import functions
from tfpar.compiler.native.machine.assembly import BOOL, FLOAT, INT, LONG, Code, Register, Variable, where
from tfpar.compiler.native.statements import Product
from tfpar.compiler.native.tensors import View

ROWS = 6
_MOST_TERMS = 256  # of the sum, in one pass over a tile
_BLOCK_BYTES = 192 << 10  # of b
SCRATCH_BYTES = _BLOCK_BYTES + 4 * 8 * _MOST_TERMS  # for copies of that block, and of a tile's rows
_UNROLLED = 4  # terms
_MOST_TILES = 80  # in one pass over a block of b
_FARTHEST = 512  # bytes between terms. Beyond that they crowd into few sets of the cache, and are copied together.


class _Field(enum.IntEnum):
    """The words of a plan. Tables are given by their distance from the plan, in bytes."""

    BATCHES, PANELS, TILES, TERMS, COLUMNS, ADDS, COPIES_A, COPIES_B = range(8)
    PANELS_AT_ONCE, TERMS_AT_ONCE, B_PANEL, C_PANEL, B_TERM = range(8, 13)
    BATCH_TABLE, TILE_TABLE, A_ROWS, C_ROWS, A_TERMS, B_TERMS, COPIED_ROWS, COPIED_TERMS = range(13, 21)


Plan = dict[_Field, Register]
Span = tuple[Register, Register]  # a start and a length


def panel_width(lanes: int) -> int:
    """What fits the registers."""
    return lanes * (4 if lanes > 8 else 2)


def library(lanes: int, has_pairs: bool) -> list[Code]:
    """The driver, and then the function for each size of tile."""
    sizes = [(rows, count) for count in range(1, panel_width(lanes) // lanes + 1) for rows in range(1, ROWS + 1)]
    return [_driver(lanes), *(_tile(rows, count, lanes, has_pairs) for rows, count in sizes)]


def plan(product: Product, units: int, lanes: int, tiles: Sequence[int]) -> np.ndarray:
    """What the driver needs for one block. `tiles` are the addresses of the library's other functions."""
    axes, (a, b, c) = product.block(units), (product.a, product.b, product.c)

    def places(view: View, kind: str) -> np.ndarray:
        along = [np.arange(n) * (4 * view.strides[axis]) for n, axis in axes if product.kinds[axis] == kind]
        return functools.reduce(np.add.outer, along, np.zeros(1, np.int64)).ravel()

    rows, terms, panels, vectors = places(a, "m"), places(b, "k"), places(b, "n"), math.ceil(product.columns / lanes)
    run, last = next((each for each in reversed(axes) if product.kinds[each[1]] == "m"), (1, 0))
    apart = np.abs(places(a, "k")[:2]).sum()
    is_worthwhile = apart >= _FARTHEST and len(panels) > (7 if apart % _FARTHEST else 2)
    copies_a = is_worthwhile and a.strides[last] == 1 and run >= 2 * ROWS
    run = run if copies_a else len(rows)  # of rows that no tile leaves
    count = math.ceil(run / ROWS)
    starts = np.append(np.add.outer(np.arange(0, len(rows), run), np.arange(count) * run // count), len(rows))
    step = int(terms[1]) if len(terms) > 1 else 0
    is_usable = b.reach + 1 >= vectors * lanes and np.array_equal(terms, np.arange(len(terms)) * step)
    at_once = math.ceil(len(terms) / math.ceil(len(terms) / _MOST_TERMS))
    most_panels = _BLOCK_BYTES // (4 * at_once * vectors * lanes)
    head = [len(places(a, "b")), len(panels), len(starts) - 1, len(terms), product.columns, product.adds, copies_a]
    head.append(not is_usable or (abs(step) > _FARTHEST and len(starts) > 3))
    head += [math.ceil(len(panels) / math.ceil(len(panels) / most_panels)), at_once]
    head += [int(np.sum(places(view, "n")[1:2])) for view in (b, c)] + [step]
    heights = np.diff(starts)
    tables = [
        np.stack([places(view, "b") for view in (a, b, c)], 1),
        np.stack([8 * starts[:-1], heights, np.take(tiles, ROWS * (vectors - 1) + heights - 1)], 1),
        *(rows, places(c, "m"), places(a, "k"), terms, 4 * np.arange(ROWS), 32 * np.arange(at_once * copies_a)),
    ]
    distances = 8 * (len(_Field) + np.cumsum([0, *(each.size for each in tables[:-1])]))
    return np.concatenate([head, distances, *(each.ravel() for each in tables)]).astype(np.int64)


def _driver(lanes: int) -> Code:
    """Its argument is an array with the addresses of a, b, c, the plan, the scratch memory, and the flag."""
    code = Code(1)
    *starts, start, scratch, flag = (code.load(LONG, code.arguments[0], index) for index in range(6))
    of = {each: code.load(LONG, start, int(each)) + (start if each >= _Field.BATCH_TABLE else 0) for each in _Field}
    for batch in code.range(where(code.load(BOOL, flag), of[_Field.BATCHES], 0)):
        a, b, c = (each + code.load(LONG, of[_Field.BATCH_TABLE], 3 * batch + n) for n, each in enumerate(starts))
        for panel, panels in _blocks(of[_Field.PANELS], of[_Field.PANELS_AT_ONCE]):
            for tile, tiles in _blocks(of[_Field.TILES], _MOST_TILES):
                for term, terms in _blocks(of[_Field.TERMS], of[_Field.TERMS_AT_ONCE]):
                    of_b = _block_of_b(of, b + panel * of[_Field.B_PANEL], panels, (term, terms), scratch, lanes)
                    for index in code.range(tiles):
                        entry = of[_Field.TILE_TABLE] + 24 * (tile + index)
                        row, rows, function = (code.load(LONG, entry, n) for n in range(3))
                        of_a = _rows_of_a(of, a, (row, rows), (term, terms), scratch + _BLOCK_BYTES)
                        of_c = c + panel * of[_Field.C_PANEL], of[_Field.C_ROWS] + row, of[_Field.C_PANEL]
                        code.call(
                            function, *of_a, *of_b, *of_c, terms, panels, of[_Field.COLUMNS], of[_Field.ADDS] | term
                        )
    return code


def _rows_of_a(of: Plan, a: Register, rows: Span, terms: Span, copy: Register) -> list[Register]:
    """An address, and from there the places of the rows and of the terms."""
    code, copies = a.code, of[_Field.COPIES_A].differs(0)
    given = a, of[_Field.A_ROWS] + rows[0], of[_Field.A_TERMS] + 8 * terms[0]
    with code.when(copies):
        first = a + code.load(LONG, given[1])
        for k in code.range(terms[1]):
            source = first + code.load(LONG, given[2], k)
            code.prefetch(FLOAT, source, 24)
            code.store(code.load_masked(FLOAT, source, 0, _first(rows[1], 8), 8), copy, 8 * k)
    copied = copy, of[_Field.COPIED_ROWS], of[_Field.COPIED_TERMS]
    return [where(copies, *pair) for pair in zip(copied, given, strict=True)]


def _block_of_b(of: Plan, b: Register, panels: Register, terms: Span, copy: Register, lanes: int) -> list[Register]:
    """An address, and the steps from there to the next panel and to the next term."""
    code, copies, columns = b.code, of[_Field.COPIES_B].differs(0), of[_Field.COLUMNS]
    width, widest = (columns + (lanes - 1)) / lanes * lanes, panel_width(lanes)
    for is_full in True, False:
        with code.when(copies & columns.equals(widest).equals(is_full)):
            for (first, count), panel in ((each, n) for each in _blocks(terms[1], 8) for n in code.range(panels)):
                for k in code.range(count):
                    source = b + panel * of[_Field.B_PANEL] + code.load(LONG, of[_Field.B_TERMS], terms[0] + first + k)
                    target = copy + 4 * (panel * terms[1] + first + k) * width
                    for vector in [0] if is_full else code.range(width / lanes):
                        mask = None if is_full else _first(columns - vector * lanes, lanes)
                        code.store(
                            code.load_masked(FLOAT, source, vector * lanes, mask, widest), target, vector * lanes
                        )
    given = b + terms[0] * of[_Field.B_TERM], of[_Field.B_PANEL], of[_Field.B_TERM]
    return [where(copies, *pair) for pair in zip((copy, 4 * terms[1] * width, 4 * width), given, strict=True)]


def _blocks(total: Register, size: Register | int) -> Iterator[Span]:
    for index in total.code.range((total + size - 1) / size):
        yield index * size, functions.minimum(total - index * size, size)


def _first(count: Register, lanes: int) -> Register:
    return count.code.vector(range(lanes), INT) < count.cast(INT)


def _tile(rows: int, vectors: int, lanes: int, has_pairs: bool) -> Code:
    """Moves a tile along some panels."""
    code = Code(13)
    a, a_rows, a_terms, b, b_panel, b_term, c, c_rows, c_panel, terms, panels, columns, adds = code.arguments
    sources, rest = [a + code.load(LONG, a_rows, row) for row in range(rows)], columns - (vectors - 1) * lanes
    for panel in code.range(panels):
        sums = [[Variable(code.constant(0, FLOAT, lanes)) for _ in range(vectors)] for _ in sources]
        for row, line in itertools.product(range(rows), range(0, vectors * lanes, 16)):
            code.prefetch(FLOAT, c + panel * c_panel + code.load(LONG, c_rows, row), line)
        row_of_b, entry = Variable(b + panel * b_panel), Variable(a_terms)
        for count, length in (terms / _UNROLLED, _UNROLLED), (terms % _UNROLLED, 1):
            for _ in code.range(count):
                for k in range(length):
                    factors = [code.load(FLOAT, row_of_b.value, n * lanes, lanes) for n in range(vectors)]
                    place, row_of_b.value = code.load(LONG, entry.value, k), row_of_b.value + b_term
                    for source, own in zip(sources, sums, strict=True):
                        number = code.load(FLOAT, source + place).spread(lanes)
                        for factor, total in zip(factors, own, strict=True):
                            total.value = _plus_product(total.value, number, factor, has_pairs)
                entry.value += 8 * length
        for is_whole, is_added in itertools.product([True, False], repeat=2):
            with code.when(rest.equals(lanes).equals(is_whole) & adds.differs(0).equals(is_added)):
                for row, own in enumerate(sums):
                    target = c + panel * c_panel + code.load(LONG, c_rows, row)
                    for n, total in enumerate(own):
                        mask = None if is_whole or n < vectors - 1 else _first(rest, lanes)
                        value = (
                            total.value + code.load_masked(FLOAT, target, n * lanes, mask, lanes)
                            if is_added
                            else total.value
                        )
                        code.store(value, target, n * lanes, mask)
    return code


def _plus_product(total: Register, a: Register, b: Register, has_pairs: bool) -> Register:
    return total.plus_products_of_pairs(a, b) if has_pairs else a.call("fma", b, total)
