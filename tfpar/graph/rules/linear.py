"""Ops that may be applied to the terms of a sum, so that the sum can be put off."""

from tfpar.graph.ir import Node

_ADDITIVE = {"Add", "AddV2", "AddN", "Sub"}
_LINEAR_IN_FIRST = {
    *("Neg", "RealDiv", "DivNoNan", "Sum", "SumToShape"),
    *("Reshape", "Transpose", "ExpandDims", "Squeeze", "Slice", "StridedSlice", "EnsureShape", "Pad"),
}
_LINEAR_IN_LAST = {"StridedSliceGrad"}


def is_additive(node: Node) -> bool:
    return node.type in _ADDITIVE and node.output.dtype.is_numeric


def term_groups(node: Node) -> list[list[int]]:
    """Groups of inputs such that, with the others fixed, the output is linear in the group."""
    if not node.outputs or not node.output.dtype.is_numeric:
        return []
    kind, count = node.type, len(node.inputs)
    if kind in _ADDITIVE or kind in ("Pack", "ConcatV2"):
        return [list(range(count - (kind == "ConcatV2")))]
    if kind == "Mul":
        return [[0], [1]]
    if kind in ("RealDiv", "DivNoNan") and not node.output.dtype.is_floating:
        return []
    if kind == "Cast":
        source, target = node.inputs[0].dtype, node.output.dtype
        return [[0]] if target.is_floating and source.is_floating and target.size >= min(4, source.size) else []
    return [[0]] if kind in _LINEAR_IN_FIRST else [[count - 1]] if kind in _LINEAR_IN_LAST else []
