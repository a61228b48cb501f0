"""Adam's update of the rows without a gradient, in one pass over memory.

On a CPU, XLA makes one pass for each of the three variables. TensorFlow's kernel makes one in all, but takes the decay
rates as `1 - beta` in float32. That changes a decay by half a rounding error at most. It would change the weight of a
new gradient by 1e-5, so the kernel serves only where the gradient is zero.
"""

import functools
from typing import Any

import tensorflow as tf

from tfpar import _buffers
from tfpar.compiler.ir.graph import Effect, Node, Value
from tfpar.compiler.ir.patterns import constant_of, source


def fused(nodes: list[Node]) -> list[Node]:
    """`nodes` update variables of one shape. If they end as Adam does with a gradient of zero, its kernel does that."""
    effects = [node for node in nodes if node.effect][-7:]
    kinds = ["ReadVariableOp", "AssignAddVariableOp"] * 2 + ["ReadVariableOp"] * 2 + ["AssignSubVariableOp"]
    if [node.type for node in effects] != kinds or effects[0].output.dtype != tf.float32:
        return nodes
    rates, step = [_decay_rate(*effects[:2]), _decay_rate(*effects[2:4])], _step(*effects[4:])
    handles = [node.inputs[0] for node in effects]
    variables = [handles[6], handles[0], handles[2]]
    if None in rates or step is None or handles[4:6] != variables[1:] or len(set(variables)) < 3:
        return nodes
    kernel = functools.partial(_apply, effects[0].output.shape, *rates)
    update = Node("ResourceApplyAdam", [*variables, *step], [], {}, effects[6].origin, Effect.WRITE, kernel)
    return [*(node for node in nodes if node not in effects[1:4:2] and node is not effects[6]), update]


def _decay_rate(read: Node, write: Node) -> Any:
    """The rate in `moment += (0 - moment) * rate`, or None."""
    product = source(write.inputs[1], "Mul")
    difference = product and source(product.inputs[0], "Sub")
    if not difference or difference.inputs[1] is not read.output or read.inputs[0] is not write.inputs[0]:
        return None
    gradient, rate = difference.inputs[0], constant_of(product.inputs[1])
    gradient = square.inputs[0] if (square := source(gradient, "Square")) else gradient
    return rate if constant_of(gradient) == 0 and rate is not None and 0 < rate <= 1 else None


def _step(first: Node, second: Node, write: Node) -> list[Value] | None:
    """`size` and `epsilon` in `weight -= first * size / (sqrt(second) + epsilon)`."""
    quotient = source(write.inputs[1], "RealDiv")
    above, below = (quotient and source(quotient.inputs[index], kind) for index, kind in enumerate(("Mul", "AddV2")))
    root = below and source(below.inputs[0], "Sqrt")
    if not (above and root) or (above.inputs[0], root.inputs[0]) != (first.output, second.output):
        return None
    scalars = [above.inputs[1], below.inputs[1]]
    return scalars if all(value.shape.rank == 0 for value in scalars) else None


def _apply(shape: tf.TensorShape, first_rate: float, second_rate: float, *inputs: Any) -> None:
    weight, first, second, size, epsilon = inputs
    with tf.init_scope():
        zeros = _buffers.as_tensor(_buffers.zeros(shape, "float32"))  # never written, so they take no memory
    tf.raw_ops.ResourceApplyAdam(
        var=weight,
        m=first,
        v=second,
        beta1_power=0.0,  # `size` includes the bias correction
        beta2_power=0.0,
        lr=size,
        beta1=1 - first_rate,
        beta2=1 - second_rate,
        epsilon=epsilon,
        grad=zeros,
    )
