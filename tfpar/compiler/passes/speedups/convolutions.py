"""The gradients around a convolution."""

import dataclasses

import tensorflow as tf

from tfpar.compiler.ir.graph import Graph, Node, uses
from tfpar.compiler.ir.patterns import is_plain, use_counts


def with_pooled_gradients(graph: Graph) -> None:
    """Max pooling's gradient only spreads numbers out among zeros, so ReLU's and the bias's can be taken before it."""
    counts = use_counts(graph)

    def of_relu(node: Node) -> list[Node] | None:
        spread = _spreading(node, "ReluGrad")
        if spread is None or counts[spread.output] > 1 or spread.inputs[0] is not node.inputs[1]:
            return None
        activations, pooled, upstream = spread.inputs
        if pooled.node is None or pooled.node.type != "MaxPool" or pooled.node.inputs[0] is not activations:
            return None
        if any(pooled.node.attr(name) != spread.attr(name) for name in ("ksize", "strides", "padding")):
            return None
        gated = Node("ReluGrad", [upstream, pooled], [upstream.like()], node.attrs, node.origin)
        return [gated, dataclasses.replace(spread, inputs=[activations, pooled, gated.output], outputs=node.outputs)]

    graph.rewrite(of_relu)
    for node in graph.walk():
        if (spread := _spreading(node, "BiasAddGrad")) and node.attr("data_format", "NHWC") == "NHWC":
            node.inputs = [spread.inputs[2]]


def _spreading(node: Node, kind: str) -> Node | None:
    """The gradient of a max pooling within each channel, if a node of this type takes it."""
    spread = node.inputs[0].node if is_plain(node, kind) else None
    if (
        spread is None
        or spread.type != "MaxPoolGrad"
        or spread.control_inputs
        or spread.attr("data_format", "NHWC") != "NHWC"
    ):
        return None
    return spread if spread.attr("ksize")[3] == 1 and spread.attr("padding") != "EXPLICIT" else None


def with_separate_bias_gradients(graph: Graph) -> None:
    """oneDNN would fuse the bias's gradient with the kernel's, and that takes longer than the two apart."""
    users = uses(graph)
    for node in graph.walk():
        if is_plain(node, "BiasAddGrad") and node.attr("data_format", "NHWC") == "NHWC":
            (upstream,) = node.inputs
            is_fused = any(user.type == "Conv2DBackpropFilter" for user in users[upstream])
            if is_fused and upstream.shape.rank == 4 and upstream.shape[3]:
                node.function = _by_channel


def _by_channel(upstream: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.BiasAddGrad(out_backprop=tf.reshape(upstream, [-1, upstream.shape[3]]))
