"""Products on three or more axes, as Dense, EinsumDense and attention make them."""

import functools

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Graph, Node, Origin, Value
from tfpar.compiler.ir.patterns import constant_of, is_plain, source, use_counts

_BATCHED = ("BatchMatMul", "BatchMatMulV2")


def with_flat_rows(graph: Graph) -> None:
    """Many small products with one matrix become one large product, and so does the matrix's gradient."""
    counts = use_counts(graph)
    for node in graph.walk():
        product = source(node.inputs[0], *_BATCHED) if is_plain(node, "Sum") else None
        if product and counts[product.output] == 1 and _sums_over_rows(product, node):
            rank = product.output.shape.rank if node.attr("keep_dims", False) else 2
            node.type, node.inputs, node.attrs = "MatMul", list(product.inputs), {}
            node.function = functools.partial(_over_all_rows, rank)
        elif _has_one_matrix(node):
            node.function = functools.partial(_row_by_row, node.attr("adj_y", False))


def _has_one_matrix(node: Node) -> bool:
    if not _is_real_product(node) or node.attr("adj_x", False):
        return False
    return node.inputs[0].shape.rank > node.inputs[1].shape.rank == 2


def _is_real_product(node: Node) -> bool:
    if not is_plain(node, *_BATCHED):
        return False
    return node.output.dtype.is_floating and all(value.shape.rank for value in (*node.inputs, node.output))


def _sums_over_rows(product: Node, total: Node) -> bool:
    if not _is_real_product(product) or (product.attr("adj_x", False), product.attr("adj_y", False)) != (True, False):
        return False
    first, second = product.inputs
    if first.dims is None or second.dims is None or first.dims[:-1] != second.dims[:-1]:
        return False  # one may be broadcast
    return constant_of(total.inputs[1]) == list(range(first.rank - 2))


def _matrix(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.shape[-1]:
        return tf.reshape(tensor, [-1, tensor.shape[-1]])
    shape = tf.shape(tensor)
    return tf.reshape(tensor, [tf.reduce_prod(shape[:-1]), shape[-1]])


def _row_by_row(transposed: bool, rows: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    product = tf.matmul(_matrix(rows), matrix, transpose_b=transposed)
    inner = [*rows.shape[1:-1], product.shape[1]]
    shape = [-1, *inner] if all(inner) else tf.concat([tf.shape(rows)[:-1], tf.shape(product)[1:]], 0)
    return tf.reshape(product, shape)


def _over_all_rows(rank: int, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    product = tf.matmul(_matrix(first), _matrix(second), transpose_a=True)
    return tf.reshape(product, tf.concat([tf.ones(rank - 2, tf.int32), tf.shape(product)], 0))


def without_transposes(graph: Graph) -> None:
    """A product reads and writes a matrix either way round. Moving the last axis is the slowest kind of transpose."""
    counts = use_counts(graph)

    def of_result(node: Node) -> list[Node] | None:
        order = _order(node)
        product = order and source(node.inputs[0], *_BATCHED)
        if not (product and _is_real_product(product) and counts[product.output] == 1) or order[-1] != len(order) - 2:
            return None
        flags = {"adj_x": not product.attr("adj_y", False), "adj_y": not product.attr("adj_x", False)}
        attrs = product.attrs | {name: ops.attribute(b=flag) for name, flag in flags.items()}
        flipped = Node(product.type, product.inputs[::-1], [_swapped(product.output)], attrs, product.origin)
        last, other = len(order) - 1, len(order) - 2
        order = [{last: other, other: last}.get(axis, axis) for axis in order]
        return [flipped, *_transpose(flipped.output, order, node.output, node.origin)]

    def of_factors(node: Node) -> list[Node] | None:
        before: list[Node] = []
        for index, name in enumerate(("adj_x", "adj_y") if _is_real_product(node) else ()):
            factor = node.inputs[index]
            if (order := _order(factor.node)) and order[-2] == len(order) - 1:
                order[-2:] = order[:-3:-1]
                before += _transpose(factor.node.inputs[0], order, _swapped(factor), factor.node.origin)
                node.inputs[index] = before[-1].output
                node.attrs = node.attrs | {name: ops.attribute(b=not node.attr(name, False))}
        return [*before, node]

    graph.rewrite(of_result)
    graph.rewrite(of_factors)


def _order(node: Node) -> list[int]:
    order = constant_of(node.inputs[1]) if is_plain(node, "Transpose") else None
    return order if order and len(order) > 1 and min(order) >= 0 else []


def _swapped(value: Value) -> Value:
    swapped = value.like()
    swapped.shape = swapped.shape[:-2] + swapped.shape[:-3:-1]
    swapped.dims = value.dims and (*value.dims[:-2], *value.dims[:-3:-1])
    return swapped


def _transpose(value: Value, order: list[int], output: Value, origin: Origin) -> list[Node]:
    """TensorFlow and XLA drop one that keeps the order."""
    constant = ops.constant(order, tf.int32, origin)
    return [constant, Node("Transpose", [value, constant.output], [output], origin=origin)]
