"""Convolutions, pooling, resizing, BatchNorm and recurrent kernels."""

import tensorflow as tf

from tfpar.compiler.ir import ops, tags
from tfpar.compiler.ir.graph import Node
from tfpar.compiler.spmd.placements import REPLICATED, Sharded
from tfpar.compiler.spmd.rules.base import Plan, Rule, rule
from tfpar.compiler.spmd.rules.signatures import ShapeOf, Signature, define, labels_of, parse

define("Conv2D Conv3D DepthwiseConv2dNative Dilation2D", "b~ -> b~", is_heavy=True, needs_rows=True)
define("Conv2DBackpropFilter Conv3DBackpropFilterV2", "b~, ~, b~ -> ~", combine="sum", needs_rows=True)
define("DepthwiseConv2dNativeBackpropFilter Dilation2DBackpropFilter", "b~, ~, b~ -> ~", combine="sum", needs_rows=True)
define("Dilation2DBackpropInput", "bHWC, ~, b~ -> bHWC", needs_rows=True)
define("AvgPool AvgPool3D MaxPool MaxPoolV2 MaxPool3D", "b~ -> b~", needs_rows=True)
define("ExtractImagePatches ExtractVolumePatches DepthToSpace SpaceToDepth", "b~ -> b~", needs_rows=True)
define("ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate", "b~ -> b~", needs_rows=True)
define("LRN", "bHWC -> bHWC", needs_rows=True)
define("LRNGrad", "bHWC, bHWC, bHWC -> bHWC", needs_rows=True)
define("MaxPoolGrad MaxPoolGradV2", "bHWC, b~, b~ -> bHWC", needs_rows=True)
define("MaxPool3DGrad", "bDHWC, b~, b~ -> bDHWC", needs_rows=True)
define("MaxPoolGradGrad MaxPoolGradGradV2", "b~, bHWC, b~ -> bHWC", needs_rows=True)
define("ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad", "b~, bHWC -> bHWC", needs_rows=True)
define("ResizeNearestNeighborGrad", "b__C, #HW -> bHWC", needs_rows=True)
define("ImageProjectiveTransformV2 ImageProjectiveTransformV3", "...__C, ..._, #HW -> ...HWC", needs_rows=True)


@rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput AvgPoolGrad AvgPool3DGrad")
def input_gradient(node: Node) -> Rule | None:
    """The first input is the shape of the output, and the last the gradient."""
    shape, gradient = node.inputs[0].lengths(), node.inputs[-1]
    if shape is None or len(shape) != gradient.rank:
        return None
    labels = labels_of(gradient.rank)
    inputs = [ShapeOf(labels), *[()] * (len(node.inputs) - 2), [0]]
    return Signature(inputs, [labels], unsharded=labels[1:], needs_rows=True, is_heavy="Conv" in node.type)


def has_global_statistics(node: Node) -> bool:
    """Whether a BatchNorm kernel normalises over the global batch. `batch_norm.py` takes such a one apart."""
    return bool(node.attr("is_training", True)) and tags.LOCAL_STATISTICS not in node.origin.tags


@rule("FusedBatchNormV3 LocalBatchNorm")
def batch_norm(node: Node) -> Rule | None:
    if has_global_statistics(node) or node.attr("data_format", "NHWC") != "NHWC":
        return None

    def averaged(plan: Plan, _: object, placement: Sharded) -> Plan:
        def normalize(x: tf.Tensor, *more: tf.Tensor) -> list[tf.Tensor]:
            *inputs, own, total = more
            y, mean, variance, *reserves = ops.run_op(node, [x, *inputs])
            area = tf.reduce_prod(tf.cast(tf.shape(x)[1:3], tf.float32))
            own, total = area * tf.cast(own, tf.float32), area * tf.cast(total, tf.float32)
            # The kernel gives the unbiased variance.
            return [y, mean * own / total, variance * tf.maximum(own - 1, 0) / tf.maximum(total - 1, 1), *reserves]

        plan.function, plan.lengths = normalize, [placement.length, placement.total]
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


# The ops that take the place of a kernel with global statistics
define("BatchMoments", "bHWC -> _C", combine="sum")
define("Normalize", "bHWC -> bHWC", needs_rows=True)
define("NormalizeGrad", "bHWC, bHWC -> bHWC, C, C", combine="sum", needs_rows=True)
define("NormalizeInputGrad", "bHWC, bHWC -> bHWC")


@rule("CudnnRNN CudnnRNNV2 CudnnRNNV3 CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3")
def cudnn(node: Node) -> Rule | None:
    """Only an LSTM has a second state. For the other cells a dummy stands in its place, which nothing reads."""
    source, output, state = ("TbI", "Tb_", "LbH") if node.attr("time_major", True) else ("bTI", "bT_", "bLH")
    is_lstm = node.attr("rnn_mode") == "lstm"
    taken, given = (state, state) if is_lstm else ("~", "?")
    inputs = [source, state, taken, "P", *["b"] * node.type.endswith("V3")]
    reserves = ["?"] * (1 + ("V" in node.type))
    outputs = [output, state, given, *reserves]
    if "Backprop" in node.type:
        inputs += [output, state, taken] * 2 + reserves
        outputs = [source, state, given, "P"]

    def adapt(plan: Plan, *_: object) -> Plan:
        plan.outputs[2] = plan.outputs[2] if is_lstm else REPLICATED
        plan.fillers = {4: 1} if node.type.endswith("V3") else {}  # cuDNN refuses a batch without any steps
        return plan

    text = f"{','.join(inputs)}->{','.join(outputs)}"
    return parse(node, text, combine="sum", adapt=adapt, needs_rows=True, is_heavy=True)


define("BlockLSTM BlockLSTMV2", "~, TbI, bH, bH -> TbH, TbH, TbH, TbH, TbH, TbH, TbH", needs_rows=True)
