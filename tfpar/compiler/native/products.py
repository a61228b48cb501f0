"""Turns sums of products into `Product`s: chooses the axis to split among threads, and packs the right factor."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfpar.compiler.native import tensors
from tfpar.compiler.native.builder import Builder, memory_order
from tfpar.compiler.native.machine import functions, gemm, jit
from tfpar.compiler.native.machine.assembly import FLOAT
from tfpar.compiler.native.statements import Product
from tfpar.compiler.native.tensors import Shape, Tensor, Unsupported, View

_LARGE = 1 << 18  # elements of a right factor that no core's own cache holds
_FEW_ROWS = 128
_ROWS_PER_LOOKUP, _MOST_PRECOMPUTED = 4, 8 << 20  # of a table that is multiplied as a whole; elements
_LEAST_TO_PAIR = 48  # rows and columns. With fewer, making the pairs costs what they save.


@dataclasses.dataclass(frozen=True)
class Term:
    """a[batch..., rows..., summed...] times b[batch..., summed..., columns], with so many axes of the first kinds."""

    a: Tensor
    b: Tensor
    batch: int = 0
    rows: int = 1
    is_narrow: bool = False  # whether the factors are of bfloat16

    def __post_init__(self) -> None:
        fits = (*self.a.shape[: self.batch], *self.summed) == self.b.shape[:-1]
        if not (fits and self.a.dtype == self.b.dtype == FLOAT and self.a.size and self.b.size):
            raise Unsupported("the factors do not fit")

    @property
    def summed(self) -> Shape:
        return self.a.shape[self.batch + self.rows :]

    @property
    def shape(self) -> Shape:
        return *self.a.shape[: self.batch + self.rows], self.b.shape[-1]


class Sum(NamedTuple):
    """Products that are not computed yet, so that more can be added to them in place."""

    terms: tuple[Term, ...]

    @property
    def shape(self) -> Shape:
        return self.terms[0].shape


def computed(builder: Builder, total: Sum) -> Tensor:
    found = [_looked_up(builder, each) for each in total.terms]
    rest = [term for term, rows in zip(total.terms, found, strict=True) if not rows]
    if not (rows := list(filter(None, found))):
        return multiply(builder, rest)
    start = builder.copy(sum(rows[1:], rows[0]))  # in a short loop, their misses of the cache overlap
    return multiply(builder, rest, start, adds=True) if rest else start


def _looked_up(builder: Builder, term: Term) -> Tensor | None:
    """table[indices] b = (table b)[indices]. If both are weights, a graph call needs that product only once."""
    view, b = term.a.view, term.b
    if builder.trains or term.batch or b.rank != 2 or not view or view.buffer not in builder.lookups:
        return None
    (table, indices), (width, columns) = builder.lookups[view.buffer], b.shape
    *starts, step = view.offset, *view.strides
    takes_rows = table.shape[1] == width and step == 1 and not any(each % width for each in starts)
    is_small = table.shape[0] <= min(_ROWS_PER_LOOKUP * indices.size, _MOST_PRECOMPUTED // columns)
    if not (takes_rows and is_small and indices.view and all(e.buffer.is_variable for e in (*table.views, *b.views))):
        return None
    if (key := (tensors.identity_of(table), tensors.identity_of(b))) not in builder.packed:
        builder.packed[key] = builder.store(multiply(builder, [Term(table, b, is_narrow=term.is_narrow)]))
    offset, *strides = (each // width for each in starts)
    chosen = tensors.Expression(indices.dtype, view=View(indices.view.buffer, offset, tuple(strides)))
    return tensors.gathered(builder.packed[key][:, None], 0, Tensor(term.shape[:-1], chosen)[..., None])


def multiply(
    builder: Builder, terms: Sequence[Term], result: Tensor | None = None, adds: bool = False, shares_b: bool = False
) -> Tensor:
    """The sum of the terms. A given `result` must have its last axis in one piece, and with `adds` it is added to.

    With `shares_b`, the right factors are weights although they have batch axes, and threads split the rows.
    """
    factors = [_paired(builder, each) or dataclasses.replace(each, is_narrow=False) for each in terms]
    factors = [dataclasses.replace(each, a=builder.staged(each.a)) for each in factors]
    split, shape = _split_kind(factors[0], builder, result is None, shares_b), terms[0].shape
    target = builder.partials(shape, FLOAT) if split == "k" else (result or tensors.empty(shape, FLOAT))[None]
    for index, term in enumerate(factors):
        for start, b, reach in _panels(builder, term, split):
            *_, panels, columns = b.shape
            c = builder.reshape(target[0][..., start : start + panels * columns], [*shape[:-1], panels, columns])
            kinds = "b" * term.batch + "m" * term.rows + "k" * len(term.summed) + "n"
            views = _spread(term.a, kinds, "n", 0), _spread(b, kinds, "m", reach), _spread(c, kinds, "k", columns - 1)
            is_added = adds or index > 0 or split == "k"
            product = Product((*term.a.shape, panels), kinds, *views, columns, is_added, term.is_narrow)
            product.split(builder.threads, split.__contains__)
            if product.units == 1:
                product.split(builder.threads, "bmn".__contains__)
            builder.statements.append(product)
    return builder.combined(target) if split == "k" else target[0]


def _paired(builder: Builder, term: Term) -> Term | None:
    """The product with half the terms, each of two bfloat16s, if that is faster.

    The two of a pair are neighbours, so that a block of the batch has both; but never within a vector.
    """
    length, rows = term.a.shape[-1], math.prod(term.shape[term.batch : -1])
    is_fit = term.is_narrow and term.summed and length % 2 == 0 and min(rows, term.shape[-1]) >= _LEAST_TO_PAIR
    if not (is_fit and builder.lanes == 16 and jit.multiplies_pairs()):
        return None
    is_along_vectors = memory_order(term.a)[-1] == term.a.rank - 1 or memory_order(term.b)[-1] == term.b.rank - 2
    halves = [slice(length // 2), slice(length // 2, None)] if is_along_vectors else [slice(n, None, 2) for n in (0, 1)]
    a = tensors.apply(functions.bfloat16_pair, *(term.a[..., each] for each in halves))
    b = tensors.apply(functions.bfloat16_pair, *(term.b[..., each, :] for each in halves))
    return dataclasses.replace(term, a=a, b=b if memory_order(b)[-1] == b.rank - 1 else builder.staged(b))


def _split_kind(term: Term, builder: Builder, may_split_sum: bool, shares_b: bool) -> str:
    """The kinds of axis that threads may split. If they split the sum, each needs a result of its own."""
    rows, terms, columns = math.prod(term.shape[term.batch : -1]), math.prod(term.summed), term.shape[-1]
    batch, has_few_rows = math.prod(term.shape[: term.batch]), rows <= _FEW_ROWS or 8 * rows <= columns
    if may_split_sum and _sums_over_batch(term) and 3 * builder.threads * rows * columns < terms * (rows + columns):
        return "k"
    if batch > 1:
        return "m" if shares_b and not (has_few_rows and batch * terms * columns >= _LARGE) else "bm"
    is_wide = columns >= builder.threads * gemm.panel_width(builder.lanes)
    return (
        "n" if is_wide and (rows < gemm.ROWS * builder.threads or (has_few_rows and terms * columns >= _LARGE)) else "m"
    )


def _sums_over_batch(term: Term) -> bool:
    """As the gradient of a weight does: the sum then runs along the outermost axis of `a` in memory."""
    assert term.a.view
    strides, first = term.a.view.strides, term.batch + term.rows
    return max(strides[first:], default=0) > max(strides[:first], default=0)


def _panels(builder: Builder, term: Term, split: str) -> Iterator[tuple[int, Tensor, int]]:
    """For the full panels, and for the rest: the first column, b[batch..., summed..., panel, column], and its reach."""
    b, width = term.b, gemm.panel_width(builder.lanes)
    is_in_rows = b.view and (b.view.strides[-1] == 1 or b.shape[-1] == 1)
    is_read_often = split == "m" and math.prod(term.shape[term.batch : -1]) > 2 * gemm.ROWS
    packs = (is_read_often or not is_in_rows) and not _sums_over_batch(term)
    if not packs:
        b = builder.staged(b)
        b = b if b.shape[-1] == 1 or (b.view and b.view.strides[-1] == 1) else builder.copy(b)
    edges = [0, b.shape[-1] // width * width, b.shape[-1]]
    if edges[1] and 0 < edges[2] - edges[1] <= builder.lanes < width // 2:  # one vector would not keep a core busy
        edges[1:2] = edges[1] - width, edges[1] - builder.lanes
    for start, end in itertools.pairwise(edges):
        columns = min(width, end - start)
        if end > start:
            axes = [(length, {axis: 1}) for axis, length in enumerate(b.shape[:-1])]
            axes += [((end - start) // columns, {b.rank - 1: columns}), (columns, {b.rank - 1: 1})]
            panels = b[..., start:end].indexed(axes)
            padded = math.ceil(columns / builder.lanes) * builder.lanes
            yield (
                (start, _packed(builder, panels, term.batch, padded), padded - 1)
                if packs
                else (start, panels, columns - 1)
            )


def _packed(builder: Builder, panels: Tensor, batch: int, padded: int) -> Tensor:
    """A copy with each panel in one piece. All products with this factor share it."""
    if (key := tensors.identity_of(panels)) not in builder.packed:
        source = panels.moved(-2, batch)
        copy = tensors.empty([*source.shape[:-1], padded], FLOAT)[..., : source.shape[-1]]
        builder.write(copy, source)
        builder.packed[key] = copy.moved(batch, -2)
    return builder.packed[key]


def _spread(factor: Tensor, kinds: str, missing: str, reach: int) -> View:
    """Its view, with a stride of 0 for each axis of the kind that it lacks."""
    assert factor.view
    strides = iter(factor.view.strides)
    return factor.view._replace(strides=tuple(0 if kind == missing else next(strides) for kind in kinds), reach=reach)
