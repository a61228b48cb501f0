"""Products on three or more axes, as Dense, EinsumDense and attention make them."""

import functools

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.ir.patterns import Const, Op, rewrite


def _is_real(product: Node) -> bool:
    return product.output.dtype.is_floating and all(value.shape.rank for value in (*product.inputs, product.output))


_Product = functools.partial(Op, "BatchMatMul|BatchMatMulV2", where=_is_real)


@rewrite(_Product("rows", "matrix", adj_x=False))
def flatten_products(new: NewOps, node: Node, rows: Value, matrix: Value) -> Value | None:
    """BatchMatMul(rows, matrix) -> FlatMatMul(rows, matrix): one large product for many small ones."""
    if not rows.shape.rank > matrix.shape.rank == 2:
        return None
    return new("FlatMatMul", rows, matrix, transpose_b=node.attr("adj_y", False))


@rewrite(Op("Sum", _Product("a", "b", adj_x=True, adj_y=False, single_use=True), Const("axes")))
def flatten_product_gradients(new: NewOps, node: Node, a: Value, b: Value, axes: list[int]) -> Value | None:
    """Sum(BatchMatMul(a, b, adj_x=True), the batch axes) -> FlatMatMulGrad(a, b)."""
    may_broadcast = a.dims is None or b.dims is None or a.dims[:-1] != b.dims[:-1]
    if may_broadcast or axes != list(range(a.rank - 2)):
        return None
    return new("FlatMatMulGrad", a, b, rank=a.rank if node.attr("keep_dims", False) else 2)


@ops.kernel("FlatMatMul")
def _flat_product(node: Node, rows: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    product = tf.matmul(_as_matrix(rows), matrix, transpose_b=node.attr("transpose_b"))
    inner = [*rows.shape[1:-1], product.shape[1]]
    shape = [-1, *inner] if all(inner) else tf.concat([tf.shape(rows)[:-1], tf.shape(product)[1:]], 0)
    return tf.reshape(product, shape)


@ops.kernel("FlatMatMulGrad")
def _flat_product_gradient(node: Node, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    product = tf.matmul(_as_matrix(a), _as_matrix(b), transpose_a=True)
    return tf.reshape(product, tf.concat([tf.ones(node.attr("rank") - 2, tf.int32), tf.shape(product)], 0))


def _as_matrix(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.shape[-1]:
        return tf.reshape(tensor, [-1, tensor.shape[-1]])
    shape = tf.shape(tensor)
    return tf.reshape(tensor, [tf.reduce_prod(shape[:-1]), shape[-1]])


# Moving the last axis is the slowest kind of transpose, and a product reads and writes a matrix either way round.
# The transposes that remain often keep the order. TensorFlow and XLA drop those.


@rewrite(Op("Transpose", _Product("a", "b", name="product", single_use=True), Const("order")))
def fold_output_transposes(new: NewOps, product: Node, a: Value, b: Value, order: list[int]) -> Value | None:
    """Transpose(BatchMatMul(a, b)) -> Transpose(BatchMatMul(b^T, a^T)), which leaves the last axis in place."""
    last = len(order) - 1
    if last < 1 or min(order) < 0 or order[last] != last - 1:
        return None
    attrs = product.attrs | {"adj_x": not product.attr("adj_y", False), "adj_y": not product.attr("adj_x", False)}
    flipped = new(product.type, b, a, like=_swapped(product.output), origin=product.origin, **attrs)
    return new("Transpose", flipped, [{last: last - 1, last - 1: last}.get(axis, axis) for axis in order])


@rewrite(_Product())
def fold_input_transposes(new: NewOps, node: Node) -> Value | None:
    """BatchMatMul(Transpose(a), b) -> BatchMatMul(Transpose(a)^T, b), which leaves the last axis in place. Also b."""
    factors, attrs = list(node.inputs), dict(node.attrs)
    for index, (factor, flag) in enumerate(zip(node.inputs, ("adj_x", "adj_y"), strict=True)):
        order = found["order"] if (found := _TRANSPOSE.match(factor.node)) else []
        if found and len(order) > 1 and min(order) >= 0 and order[-2] == len(order) - 1:
            order[-2:] = order[-1], order[-2]
            factors[index] = new("Transpose", found["x"], order, like=_swapped(factor), origin=factor.node.origin)
            attrs[flag] = not node.attr(flag, False)
    return new(node.type, *factors, **attrs) if new.nodes else None


_TRANSPOSE = Op("Transpose", "x", Const("order"))


def _swapped(value: Value) -> Value:
    swapped = value.like()
    swapped.shape = swapped.shape[:-2] + swapped.shape[:-3:-1]
    swapped.dims = value.dims and (*value.dims[:-2], *value.dims[:-3:-1])
    return swapped


@rewrite(Op("MatMul|BatchMatMulV2", "rows", Op("Transpose", "matrix", [1, 0]), where=_is_real))
def fold_weight_transposes(new: NewOps, node: Node, rows: Value, matrix: Value) -> Value:
    """MatMul(rows, Transpose(matrix)) -> MatMul(rows, matrix^T), so that a tied embedding needs no copy."""
    flag = "transpose_b" if node.type == "MatMul" else "adj_y"
    return new(node.type, rows, matrix, like=None, **node.attrs | {flag: not node.attr(flag, False)})
