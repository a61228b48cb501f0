"""Pads empty shards, on which some kernels fail. Padding keeps oneDNN from fusing a kernel with its neighbours.

So a step is lowered in two ways, and only a batch with fewer rows than replicas gets the padded graph.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Graph, Node
from tfpar.compiler.ir.lengths import Length
from tfpar.compiler.spmd.placements import Sharded, WeightRows
from tfpar.compiler.spmd.rules.base import Dims, Plan


@dataclasses.dataclass(frozen=True)
class _Padded:
    """Gives an empty shard one row of zeros, which adds nothing to a gradient, and cuts it off the results."""

    node: Node
    plan: Plan
    is_of_batch: bool  # whether its shards are only empty where the batch's are

    def __call__(self, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        node, plan = self.node, self.plan
        first, axis = next((index, each.axis) for index, each in enumerate(plan.inputs) if isinstance(each, Sharded))
        missing = tf.cast(tf.equal(tf.shape(inputs[first])[axis], 0), tf.int32)
        padded = list(inputs)
        for index, wanted in enumerate(plan.inputs):
            if isinstance(wanted, Sharded):
                padded[index] = ops.pad_along(inputs[index], wanted.axis, 0, missing, plan.fillers.get(index))
            elif isinstance(wanted, Dims) and inputs[index].shape.rank == 1:  # the shape of a gradient of images
                padded[index] = tf.maximum(inputs[index], 1)
        outputs = list(plan.function(*padded) if plan.function else ops.run_op(node, padded))
        for index, (value, given) in enumerate(zip(node.outputs, plan.outputs, strict=True)):
            if isinstance(given, Sharded):
                outputs[index] = ops.slice_along(ops.with_rank(outputs[index], value.rank), given.axis, 0, missing - 1)
        return outputs


def function_for(node: Node, plan: Plan, batch_rows: Collection[Length]) -> Callable[..., object] | None:
    """What runs in the node's place on a shard of any size; None for the op itself."""
    rows = [segment.rows for each in plan.inputs if isinstance(each, Sharded) for segment in each.segments]
    may_be_empty = [each for each in rows if not isinstance(each, WeightRows) or not all(each.counts)]
    # oneDNN aborts on a product with a bias and an empty weight.
    is_empty_product = "MatMul" in node.type and any(isinstance(each, WeightRows) for each in may_be_empty)
    if may_be_empty and (plan.needs_rows or is_empty_product):
        return _Padded(node, plan, all(each in batch_rows for each in rows))
    return plan.function or node.function


def padded_for_the_batch(graph: Graph) -> dict[Node, Callable[..., object] | None]:
    """The nodes that need no padding if every replica has rows, and the function that each then runs."""
    found = {node: node.function for node in graph.walk() if isinstance(node.function, _Padded)}
    return {node: each.plan.function or each.node.function for node, each in found.items() if each.is_of_batch}
