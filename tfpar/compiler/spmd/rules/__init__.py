"""The sharding rules, with a file for each family of ops. Importing a file registers its rules; see `base.py`."""
# ruff: noqa: F401

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.lowering import reserves
from tfpar.compiler.spmd.rules import containers, indexing, matrix, nn, pointwise, random, reductions, slicing, views
from tfpar.compiler.spmd.rules.base import RULES, OutputDims, Rule


def find(node: Node) -> Rule | None:
    maker = RULES.get(node.type)
    # Only the kernel knows the rank of a reserve.
    return maker(node) if maker and all(value.dims is not None for value in reserves.other_inputs(node)) else None


def output_dims(node: Node) -> OutputDims:
    if all(value.shape.is_fully_defined() for value in node.outputs):
        return []
    rule = views.Reshape(node) if node.type == "Reshape" else find(node)  # that needs no rank of its input
    return rule.dims(node) if rule else []
