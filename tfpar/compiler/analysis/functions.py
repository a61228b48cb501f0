"""Questions about a traced function, answered from its ops."""

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tfpar import _private

Function: TypeAlias = tf.types.experimental.ConcreteFunction
_RANDOM = re.compile(r"^(?!Stateless).*(Random|Shuffle|Multinomial|Sample|TruncatedNormal|RngRead)|^AssignVar")
_MOVES_PIXELS = re.compile(
    r"Cast|Identity|EnsureShape|Reshape|Squeeze|ExpandDims|(Strided)?Slice|Pad|ReverseV2|Transpose|Tile"
    r"|ResizeNearestNeighbor"
)
_POINTWISE = re.compile(
    r"Identity|Cast|AddV2|Sub|Mul|RealDiv|DivNoNan|FloorDiv|FloorMod|Pow|Maximum|Minimum|ClipByValue|SelectV2|Neg|Abs"
    r"|Sign|Square|Sqrt|Rsqrt|Exp|Log|Log1p|Tanh|Sigmoid|Relu|Round|Floor|Ceil|IsNan|IsFinite|(Not)?Equal"
    r"|(Less|Greater)(Equal)?|Logical(And|Or|Not)"
)
_RESIZES = re.compile(r"Resize(Area|Bicubic|Bilinear|NearestNeighbor)")
_AXES_IN_LAST_INPUT = re.compile(r"Sum|Mean|Max|Min|Any|All|ArgMax|ArgMin|ReverseV2|ConcatV2")


def all_ops(graph: tf.Graph) -> Iterator[tf.Operation]:
    """The graph's ops, and those of the functions that they call."""
    for op in graph.get_operations():
        yield op
        for body in bodies(op):
            yield from all_ops(body)


def bodies(op: tf.Operation) -> list[tf.Graph]:
    """The functions that an op calls."""
    names = [op.type] if _private.calls_by_type(op) else []
    for attr in () if names else op.op_def.attr:
        if attr.type in ("func", "list(func)"):
            value = op.node_def.attr[attr.name]
            names += [each.name for each in (value.func, *value.list.func) if each.name]
    return [_private.function_graph(op.graph, name) for name in names]


def op_types(graph: tf.Graph) -> set[str]:
    return {op.type for op in all_ops(graph)}


def has_random_ops(function: Function) -> bool:
    return any(map(_RANDOM.search, op_types(function.graph)))


def shuffles_unseeded(function: Function) -> bool:
    """Whether it shuffles a dataset or a tensor's rows, and no global seed makes that repeat."""
    shuffles = any(re.match("ShuffleDataset|RandomShuffle", name) for name in op_types(function.graph))
    return shuffles and function.graph.seed is None


def starts_generator(function: Function) -> bool:
    return "GeneratorDataset" in op_types(function.graph)


def calls_python(function: Function) -> bool:
    return any("PyFunc" in name for name in op_types(function.graph))


class Pixels(NamedTuple):
    """A tensor that holds uint8 values times `scale`; if `is_blended`, also values between them."""

    scale: float
    is_blended: bool


def as_pixels(output: object) -> Pixels | None:
    """If `output` is a uint8 image that was only moved, multiplied, or resized within its range."""
    if not isinstance(output, tf.Tensor) or output.dtype == tf.uint8:
        return None
    scale, is_blended, tensor = 1.0, False, output
    while tensor.dtype != tf.uint8:
        op = tensor.op
        if tensor.dtype not in (tf.float32, tf.float64):  # any other type may wrap or round
            return None
        if op.type in ("Mul", "RealDiv"):
            factor = tf.get_static_value(op.inputs[1]) if op.inputs[1].shape.rank == 0 else None
            if not factor or not 1e-6 < abs(factor) < 1e6:
                return None
            scale *= float(factor) if op.type == "Mul" else 1 / float(factor)
        elif _averages_pixels(op):
            is_blended = True
        elif not _MOVES_PIXELS.fullmatch(op.type):
            return None
        tensor = op.inputs[0]
    return Pixels(scale, is_blended)


def _averages_pixels(op: tf.Operation) -> bool:
    """Cubic and Lanczos kernels overshoot."""
    if op.type == "ScaleAndTranslate":
        return op.get_attr("kernel_type") in (b"triangle", b"box", b"gaussian")
    return op.type in ("ResizeBilinear", "ResizeArea")


def is_row_wise(function: Function) -> bool:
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
        pairs = zip((each.shape for each in op.inputs), has_rows, strict=True)
        return all(shape.rank == rank if rows else shape.rank < rank or shape[0] == 1 for shape, rows in pairs)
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
    is_open = op.get_attr("begin_mask") & op.get_attr("end_mask") & ~(new_axes | op.get_attr("shrink_axis_mask"))
    return bool(is_open & 1 and strides[0] == 1)
