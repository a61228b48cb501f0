"""Questions about a traced function, answered from its ops."""

import re
from typing import Any

import tensorflow as tf

_RANDOM = re.compile(r"^(?!Stateless).*(Random|Shuffle|Multinomial|Sample|TruncatedNormal|RngRead)|^AssignVar")
# Ops that move or blend pixels, and so keep them within their range.
_MOVES_PIXELS = re.compile(
    r"Cast|Identity|EnsureShape|Reshape|Squeeze|ExpandDims|(Strided)?Slice|Pad|ReverseV2|Transpose|Tile"
    r"|Resize.*|ScaleAndTranslate"
)
_POINTWISE = re.compile(
    r"Identity|Cast|AddV2|Sub|Mul|RealDiv|DivNoNan|FloorDiv|FloorMod|Pow|Maximum|Minimum|ClipByValue|SelectV2|Neg|Abs"
    r"|Sign|Square|Sqrt|Rsqrt|Exp|Log|Log1p|Tanh|Sigmoid|Relu|Round|Floor|Ceil|IsNan|IsFinite|(Not)?Equal"
    r"|(Less|Greater)(Equal)?|Logical(And|Or|Not)"
)
_RESIZES = re.compile(r"Resize(Area|Bicubic|Bilinear|NearestNeighbor)")
_AXES_IN_LAST_INPUT = re.compile(r"Sum|Mean|Max|Min|Any|All|ArgMax|ArgMin|ReverseV2|ConcatV2")


def op_types(function: Any) -> set[str]:
    """Every kind of op that a traced function runs, nested functions included."""
    graph = function.graph.as_graph_def()
    return {node.op for nodes in (graph.node, *(f.node_def for f in graph.library.function)) for node in nodes}


def draws_randomly(function: Any) -> bool:
    return any(_RANDOM.search(name) for name in op_types(function))


def calls_python(function: Any) -> bool:
    return any("PyFunc" in name for name in op_types(function))


def reads_files(function: Any) -> bool:
    return "ReadFile" in op_types(function)


def may_compute_paths(function: Any) -> bool:
    """Whether the function may read a file whose path is not one of its arguments."""
    nested = function.graph.as_graph_def().library.function
    return any(node.op == "ReadFile" for each in nested for node in each.node_def) or any(
        op.type == "ReadFile" and op.inputs[0].op.type != "Placeholder" for op in function.graph.get_operations()
    )


def pixel_scale(output: Any) -> float | None:
    """If `output` is a uint8 image that was only moved, resized and multiplied: the factor."""
    if not isinstance(output, tf.Tensor) or not output.dtype.is_floating:
        return None
    scale, tensor = 1.0, output
    while tensor.dtype != tf.uint8:
        op = tensor.op
        if op.type in ("Mul", "RealDiv"):
            factor = tf.get_static_value(op.inputs[1]) if op.inputs[1].shape.rank == 0 else None
            if not factor:
                return None
            scale *= float(factor) if op.type == "Mul" else 1 / float(factor)
        elif not _MOVES_PIXELS.fullmatch(op.type):
            return None
        tensor = op.inputs[0]
    return scale


def is_row_wise(function: Any) -> bool:
    """Whether the function provably gives, for some rows of its arguments, just those rows of its results."""
    graph = function.graph
    arguments = graph.inputs[: len(graph.inputs) - len(graph.internal_captures)]
    # A trace for a fixed number of rows may have that number built in.
    if not all(each.shape.rank and each.shape[0] is None for each in arguments):
        return False
    with_rows = {each.name for each in arguments}
    for op in graph.get_operations():
        has_rows = [each.name in with_rows for each in op.inputs]
        if any(has_rows):
            if not _keeps_rows_apart(op, has_rows):
                return False
            with_rows.add(op.outputs[0].name)
        elif op.op_def.is_stateful:
            return False
    return all(each.name in with_rows for each in graph.outputs)


def _keeps_rows_apart(op: tf.Operation, has_rows: list[bool]) -> bool:
    """`has_rows` tells the inputs whose first axis is the batch from those that do not depend on the batch."""
    if len(op.outputs) != 1 or any(each.shape.rank is None for each in (*op.inputs, *op.outputs)):
        return False
    rank = op.outputs[0].shape.rank
    if _POINTWISE.fullmatch(op.type):
        return all(
            each.shape.rank == rank if rows else each.shape.rank < rank or each.shape[0] == 1
            for each, rows in zip(op.inputs, has_rows, strict=True)
        )
    if op.type == "ExpandDims" or _AXES_IN_LAST_INPUT.fullmatch(op.type):
        axes = tf.get_static_value(op.inputs[-1])
        return all(has_rows[:-1]) and axes is not None and bool((axes % max(rank, op.inputs[0].shape.rank)).all())
    if any(has_rows[1:]):
        return False
    if op.type == "OneHot":
        return op.get_attr("axis") != 0
    if op.type == "StridedSlice":
        return _slices_later_axes(op)
    return bool(_RESIZES.fullmatch(op.type))


def _slices_later_axes(op: tf.Operation) -> bool:
    """Whether the index starts with `:`, or with a `...` that stands for at least one axis."""
    strides, new_axes = tf.get_static_value(op.inputs[3]), op.get_attr("new_axis_mask")
    if strides is None:
        return False
    if op.get_attr("ellipsis_mask") & 1:
        return len(strides) - 1 - new_axes.bit_count() < op.inputs[0].shape.rank
    whole = op.get_attr("begin_mask") & op.get_attr("end_mask") & ~(new_axes | op.get_attr("shrink_axis_mask"))
    return bool(whole & 1 and strides[0] == 1)
