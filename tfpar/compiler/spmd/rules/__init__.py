"""How each op may be divided, with a file for each family of ops. An op without a rule runs whole."""

from collections.abc import Sequence
from typing import Any

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.lowering import reserves
from tfpar.compiler.spmd.rules import (  # noqa: F401 - each registers its rules
    containers,
    indexing,
    matrix,
    nn,
    pointwise,
    random,
    reductions,
    slicing,
    strided,
    views,
)
from tfpar.compiler.spmd.rules.base import RULES, Rule


def find(node: Node) -> Rule | None:
    maker = RULES.get(node.type)
    # Only the kernel knows the rank of a reserve.
    return maker(node) if maker and all(value.dims is not None for value in reserves.other_inputs(node)) else None


def output_dims(node: Node) -> Sequence[Sequence[Any] | None]:
    if all(value.shape.is_fully_defined() for value in node.outputs):
        return []
    rule = views.Reshape(node) if node.type == "Reshape" else find(node)  # that needs no rank of its input
    return rule.dims(node) if rule else []
