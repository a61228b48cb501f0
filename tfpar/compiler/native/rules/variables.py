"""Reads and changes variables in place. A rule here makes no change before it knows that it covers the op."""

import numpy as np

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.native import tensors
from tfpar.compiler.native.builder import Builder
from tfpar.compiler.native.rules import indexing, pointwise
from tfpar.compiler.native.rules.base import Variable, numpy_type, require, rule
from tfpar.compiler.native.tensors import Tensor


@rule("ReadVariableOp", takes_variables=True)
def _read(builder: Builder, node: Node, variable: Variable) -> Tensor:
    return variable.read()


@rule("VariableShape", takes_variables=True)
def _shape(builder: Builder, node: Node, variable: Variable) -> Tensor:
    return tensors.constant(np.array(variable.shape, numpy_type(node.output.dtype)))


@rule("ResourceGather", takes_variables=True)
def _gather(builder: Builder, node: Node, variable: Variable, indices: Tensor) -> Tensor:
    require(not node.attr("batch_dims"))
    return indexing.gather(builder, node, variable.read(), indices, tensors.constant(0))


@rule("AssignVariableOp AssignAddVariableOp AssignSubVariableOp", takes_variables=True)
def _assign(builder: Builder, node: Node, variable: Variable, value: Tensor) -> list[Tensor]:
    require(value.shape == variable.shape)
    now = variable.read()
    builder.assign(variable.buffer, now + value if "Add" in node.type else now - value if "Sub" in node.type else value)
    return []


@rule("ResourceScatterUpdate ResourceScatterAdd ResourceScatterSub", takes_variables=True)
def _scatter(builder: Builder, node: Node, variable: Variable, indices: Tensor, rows: Tensor) -> list[Tensor]:
    require(variable.shape and rows.shape == indices.shape + variable.shape[1:] and rows.dtype.kind in "fi")
    limit, widened = variable.shape[0], (..., *[None] * (rows.rank - indices.rank))
    valid = indexing.checked(builder, node, indices, limit, f"One of the indices is not in [0, {limit}).")
    rows = tensors.apply(pointwise.OF_ANY_TYPE["Neg"], rows) if "Sub" in node.type else rows
    builder.scatter(variable.read(), valid[widened], rows, adds="Update" not in node.type)
    builder.scattered.add(variable.buffer)
    return []


@rule("DisableCopyOnRead", takes_variables=True)
def _disable_copy_on_read(builder: Builder, node: Node, variable: Variable) -> list[Tensor]:
    """Only TensorFlow's own scatter turns that on."""
    require(variable.buffer in builder.scattered)
    builder.scattered.remove(variable.buffer)
    return []


@rule("ResourceApplyAdamDecay", takes_variables=True)
def _adam_decay(
    builder: Builder, node: Node, weight: Variable, first: Variable, second: Variable, size: Tensor, epsilon: Tensor
) -> list[Tensor]:
    size, epsilon = (builder.store(each) if each.number is None else each for each in (size, epsilon))
    for moment, rate in zip((first, second), node.attr("rates"), strict=True):
        builder.assign(moment.buffer, moment.read() - moment.read() * rate)
    divisor = tensors.apply(pointwise.OF_FLOATS["Sqrt"], second.read()) + epsilon
    builder.assign(weight.buffer, weight.read() - first.read() * size / divisor)
    return []
