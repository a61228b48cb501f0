"""The gradients around a convolution."""

import dataclasses

import tensorflow as tf

from tfpar.graph.ir import Graph, Node, uses
from tfpar.graph.speedups.patterns import is_plain, use_counts


def with_pooled_gradients(graph: Graph) -> None:
    """Max pooling's gradient only spreads numbers out among zeros, so ReLU's and the bias's can be taken before it."""
    counts = use_counts(graph)

    def of_relu(node: Node) -> list[Node] | None:
        spread = node.inputs[0].node if is_plain(node, "ReluGrad") else None
        if not _is_spatial_pooling(spread) or counts[spread.output] > 1 or spread.inputs[0] is not node.inputs[1]:
            return None
        activations, pooled, upstream = spread.inputs
        if pooled.node is None or pooled.node.type != "MaxPool" or pooled.node.inputs[0] is not activations:
            return None
        gated = Node("ReluGrad", [upstream, pooled], [upstream.like()], node.attrs, node.origin)
        return [gated, dataclasses.replace(spread, inputs=[activations, pooled, gated.output], outputs=node.outputs)]

    graph.rewrite(of_relu)
    for node in graph.walk():
        spread = node.inputs[0].node if is_plain(node, "BiasAddGrad") else None
        if _is_spatial_pooling(spread) and node.attr("data_format", "NHWC") == "NHWC":
            node.inputs = [spread.inputs[2]]


def _is_spatial_pooling(node: Node | None) -> bool:
    if node is None or node.type != "MaxPoolGrad" or node.checks or node.attr("data_format", "NHWC") != "NHWC":
        return False
    return node.attr("ksize")[3] == 1 and node.attr("padding") != "EXPLICIT"


def with_separate_bias_gradients(graph: Graph) -> None:
    """oneDNN would fuse the bias's gradient with the kernel's, and that takes longer than the two apart."""
    users = uses(graph)
    for node in graph.walk():
        if is_plain(node, "BiasAddGrad") and node.attr("data_format", "NHWC") == "NHWC":
            (upstream,) = node.inputs
            if upstream.shape.rank == 4 and upstream.shape[3]:
                if any(user.type == "Conv2DBackpropFilter" for user in users[upstream]):
                    node.function = _by_channel


def _by_channel(upstream: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.BiasAddGrad(out_backprop=tf.reshape(upstream, [-1, upstream.shape[3]]))
