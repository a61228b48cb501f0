"""Matrix products."""

import math
import string

import numpy as np
import tensorflow as tf

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.native import products
from tfpar.compiler.native.builder import Builder
from tfpar.compiler.native.products import Sum, Term
from tfpar.compiler.native.rules.base import require, rule
from tfpar.compiler.native.tensors import Tensor


@rule("MatMul BatchMatMul BatchMatMulV2")
def _product(builder: Builder, node: Node, a: Tensor, b: Tensor) -> Sum:
    require(a.rank == b.rank == 2 if node.type == "MatMul" else min(a.rank, b.rank) >= 2)
    a = a.moved(-1, -2) if node.attr("transpose_a") or node.attr("adj_x") else a
    b = b.moved(-1, -2) if node.attr("transpose_b") or node.attr("adj_y") else b
    is_narrow = node.output.dtype == tf.bfloat16
    if b.rank == 2:
        return Sum((Term(a, b, 0, a.rank - 1, is_narrow),))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (
        each if each.shape[:-2] == batch else builder.staged(each).broadcast(batch + each.shape[-2:]) for each in (a, b)
    )
    return Sum((Term(a, b, len(batch), 1, is_narrow),))


@rule("Einsum")
def _einsum(builder: Builder, node: Node, *inputs: Tensor) -> Tensor:
    given, wanted = node.attr("equation").split("->")
    spare = [each for each in string.ascii_letters if each not in given]
    names = [
        each.replace("...", "".join(spare[: x.rank + 3 - len(each)][::-1]))
        for each, x in zip(given.split(","), inputs, strict=True)
    ]
    wanted = wanted.replace("...", "".join(each for each in spare[::-1] if each in "".join(names)))
    lengths = {
        (name, length) for own, x in zip(names, inputs, strict=True) for name, length in zip(own, x.shape, strict=True)
    }
    require(
        len(inputs) == 2 and len(lengths) == len(dict(lengths)) and all(len(set(e)) == len(e) for e in (*names, wanted))
    )
    factors = sorted(
        zip(inputs, names, strict=True), key=lambda pair: wanted[-1:] in pair[1]
    )  # the second has the columns
    (a, left), (b, right) = factors
    batch, rows, columns = ([n for n in wanted if (n in left, n in right) == kind] for kind in ((1, 1), (1, 0), (0, 1)))
    summed = [name for name in left if name in right and name not in wanted]
    a, b = (
        a.transposed([*map(left.index, batch + rows + summed)]),
        b.transposed([*map(right.index, batch + summed + columns)]),
    )
    kept, widths = b.shape[: b.rank - len(columns)], b.shape[b.rank - len(columns) :]
    b = builder.reshape(b, [*kept, math.prod(widths)])
    result = products.multiply(builder, [Term(a, b, len(batch), len(rows), node.output.dtype == tf.bfloat16)])
    return builder.reshape(result, [*result.shape[:-1], *widths]).transposed(
        [*map((batch + rows + columns).index, wanted)]
    )
