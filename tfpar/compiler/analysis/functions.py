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
