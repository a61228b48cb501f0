"""BatchNorm's fused kernels."""

from typing import Any

import tensorflow as tf

from tfpar.graph import ops, tags
from tfpar.graph.ir import Node
from tfpar.graph.layouts import Sharded
from tfpar.graph.rules.base import Plan, Rule, rule
from tfpar.graph.rules.signatures import define, parse


def has_global_statistics(node: Node) -> bool:
    return bool(node.attr("is_training", True)) and tags.LOCAL_STATISTICS not in node.origin.tags


@rule("FusedBatchNormV3 LocalBatchNorm")
def batch_norm(node: Node) -> Rule | None:
    if has_global_statistics(node) or node.attr("data_format", "NHWC") != "NHWC":
        return None

    def averaged(plan: Plan, _: Any, layout: Sharded) -> Plan:
        def normalize(x: tf.Tensor, *more: tf.Tensor) -> list[tf.Tensor]:
            *inputs, own, total = more
            y, mean, variance, *reserves = ops.run_op(node, [x, *inputs])
            area = tf.reduce_prod(tf.cast(tf.shape(x)[1:3], tf.float32))
            own, total = area * tf.cast(own, tf.float32), area * tf.cast(total, tf.float32)
            # The kernel gives the unbiased variance.
            return [y, mean * own / total, variance * tf.maximum(own - 1, 0) / tf.maximum(total - 1, 1), *reserves]

        plan.function, plan.lengths = normalize, [layout.length, layout.total]
        return plan

    if node.attr("is_training", True):
        return parse(node, "bHWC -> bHWC, C, C, ?, ?, ?", combine="sum", adapt=averaged, needs_rows=True)
    return parse(node, "bHWC -> bHWC, ?, ?, ?, ?, ?", needs_rows=True)


@rule("FusedBatchNormGradV3 LocalBatchNormGrad")
def batch_norm_gradient(node: Node) -> Rule | None:
    if has_global_statistics(node) or node.attr("data_format", "NHWC") != "NHWC":
        return None
    statistics = "?, ?" if node.attr("is_training", True) else "C, C"
    return parse(node, f"bHWC, bHWC, C, {statistics}, ? -> bHWC, C, C, ?, ?", combine="sum", needs_rows=True)


# The parts into which `batch_norm.py` takes a kernel with global statistics.
define("BatchMoments", "bHWC -> _C", combine="sum")
define("Normalize", "bHWC -> bHWC", needs_rows=True)
define("NormalizeGrad", "bHWC, bHWC -> bHWC, C, C", combine="sum", needs_rows=True)
define("NormalizeInputGrad", "bHWC, bHWC -> bHWC")
