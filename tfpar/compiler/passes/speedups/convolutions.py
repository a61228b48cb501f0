"""The gradients around a convolution."""

import dataclasses

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Graph, Node, Value
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.ir.patterns import Op, rewrite


def _only_spreads(gradient: Node) -> bool:
    """Whether max pooling's gradient only spreads each channel's numbers out among zeros."""
    is_by_channel = gradient.attr("data_format", "NHWC") == "NHWC" and gradient.attr("ksize")[3] == 1
    return is_by_channel and gradient.attr("padding") != "EXPLICIT" and not gradient.control_inputs


# Neither op is plain on a batch shard, which is padded if it is empty.
_POOL = Op("MaxPool", "x", name="pool", plain=False)
_UNPOOL = Op("MaxPoolGrad", "x", _POOL, "upstream", name="unpool", where=_only_spreads, plain=False, single_use=True)


@rewrite(Op("ReluGrad", _UNPOOL, "x"))
def pool_relu_gradients(new: NewOps, node: Node, pool: Node, unpool: Node, x: Value, upstream: Value) -> Value | None:
    """ReluGrad(MaxPoolGrad(x, y, upstream), x) -> MaxPoolGrad(x, y, ReluGrad(upstream, y)), where y = MaxPool(x)."""
    if any(pool.attr(name) != unpool.attr(name) for name in ("ksize", "strides", "padding")):
        return None
    gated = new("ReluGrad", upstream, pool.output)
    new.nodes.append(dataclasses.replace(unpool, inputs=[x, pool.output, gated], outputs=[node.output.like()]))
    return new.nodes[-1].output


@rewrite(Op("BiasAddGrad", Op("MaxPoolGrad", "_", "_", "dy", where=_only_spreads, plain=False), data_format="NHWC"))
def pool_bias_gradients(new: NewOps, dy: Value) -> Value:
    """BiasAddGrad(MaxPoolGrad(x, y, dy)) -> BiasAddGrad(dy)."""
    return new("BiasAddGrad", dy)


def unfuse_bias_gradients(graph: Graph) -> None:
    """BiasAddGrad(dy) -> FlatBiasAddGrad(dy), which oneDNN cannot fuse with the kernel's gradient. Fused is slower."""
    fused = {value for node in graph.walk() if node.type == "Conv2DBackpropFilter" for value in node.inputs}
    _flatten_bias_gradients(graph, fused=fused)


@rewrite(Op("BiasAddGrad", "dy", data_format="NHWC"))
def _flatten_bias_gradients(new: NewOps, dy: Value, fused: set[Value]) -> Value | None:
    return new("FlatBiasAddGrad", dy) if dy in fused and dy.shape.rank == 4 and dy.shape[3] else None


@ops.kernel("FlatBiasAddGrad")
def _flat_bias_gradient(node: Node, upstream: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.BiasAddGrad(out_backprop=tf.reshape(upstream, [-1, upstream.shape[3]]))
