"""Ops that reduce, scan, sort or normalise along some axes."""

import tensorflow as tf

from tfpar.compiler.ir import lengths, ops
from tfpar.compiler.ir.graph import Node
from tfpar.compiler.spmd.placements import Partial, Sharded
from tfpar.compiler.spmd.rules.base import Plan, Rule, axes_in, axis_in, rule
from tfpar.compiler.spmd.rules.signatures import ShapeOf, Signature, define, labels_of, parse, without

_COMBINED_BY = {"Sum": "sum", "Mean": "sum", "Max": "max", "Any": "max", "Min": "min", "All": "min"}


@rule("Sum Mean Max Min Any All Prod EuclideanNorm")
def reduction(node: Node) -> Rule | None:
    source = node.inputs[0]
    axes = axes_in(node.inputs[1], source.rank)
    if axes is None:
        return None

    def mean_of_shard(plan: Plan, _: int, placement: Sharded) -> Plan | None:
        def weighted(tensor: tf.Tensor, axes: tf.Tensor, own: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
            weight = tf.cast(tf.cast(own, tf.float64) / tf.cast(total, tf.float64), tensor.dtype)
            return tf.math.multiply_no_nan(ops.run_op(node, [tensor, axes])[0], weight)  # an empty mean is NaN

        if isinstance(plan.outputs[0], Partial):
            plan.function, plan.lengths = weighted, [placement.length, placement.total]
        return plan

    labels, is_mean = labels_of(source.rank), node.type == "Mean"
    output = without(labels, axes, ["one"] * node.attr("keep_dims", False))
    combine = None if is_mean and not source.dtype.is_floating else _COMBINED_BY.get(node.type)
    return Signature([labels], [output], combine, ["one"], {"one": 1}, mean_of_shard if is_mean else None)


@rule("SumToShape")
def sum_to_shape(node: Node) -> Rule | None:
    """Undoes a broadcast whose axes are not all known before it runs."""
    dims, shape = node.inputs[0].dims, node.inputs[1].lengths()
    if shape is None or len(shape) > len(dims):
        return None
    labels, extra = labels_of(len(dims)), len(dims) - len(shape)
    kept = [("one", axis) if length == 1 != dims[axis] else axis for axis, length in enumerate(shape, extra)]
    loose = [axis for axis, length in enumerate(shape, extra) if length not in (1, dims[axis])]
    ones = [label for label in kept if isinstance(label, tuple)]
    return Signature([labels, ShapeOf(kept)], [kept], "sum", ones, dict(zip(kept, shape, strict=True)), loose=loose)


@rule("ArgMax ArgMin")
def position_of_extreme(node: Node) -> Rule | None:
    labels = labels_of(node.inputs[0].rank)
    axis = axis_in(node.inputs[1], len(labels))
    return None if axis is None else Signature([labels], [without(labels, [axis])])


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def along_axes(node: Node) -> Rule | None:
    labels = labels_of(node.inputs[0].rank)
    axes = axes_in(node.inputs[-1], len(labels))
    return None if axes is None else Signature([labels], [labels], unsharded=axes)


@rule("ReverseSequence")
def reverse_sequence(node: Node) -> Rule:
    labels = labels_of(node.inputs[0].rank)
    return Signature([labels, [labels[node.attr("batch_dim")]]], [labels], unsharded=[labels[node.attr("seq_dim")]])


@rule("BiasAddGrad")
def bias_gradient(node: Node) -> Rule | None:
    return parse(node, "bC... -> C" if node.attr("data_format") == "NCHW" else "...c -> c", combine="sum")


@rule("L2Loss NonFiniteSum")
def over_all(node: Node) -> Rule:
    return Signature([labels_of(node.inputs[0].rank)], [[]], "sum")


@rule("TopKV2")
def top_k(node: Node) -> Rule | None:
    signature = parse(node, "..._ -> ...K, ...K")
    if signature and (count := node.inputs[1].lengths()) and lengths.follow_from_shapes(count):
        signature.known["K"] = count[0]
    return signature


@rule("SoftmaxCrossEntropyWithLogits")
def cross_entropy(node: Node) -> Rule | None:
    return parse(node, "...K, ...K -> ..., ...K") if node.inputs[0].dims[1:] == node.inputs[1].dims[1:] else None


define("Softmax LogSoftmax", "...K -> ...K")
define("SparseSoftmaxCrossEntropyWithLogits", "bK, b -> b, bK")
define("InTopK InTopKV2", "b_, b -> b")
define("NthElement", "..._ -> ...")
define("LowerBound UpperBound", "b_, bK -> bK")
define("FFT IFFT", "...K -> ...K")
define("FFT2D IFFT2D", "...JK -> ...JK")
define("RFFT IRFFT", "..._ -> ..._", needs_rows=True)
define("RFFT2D IRFFT2D", "...__ -> ...__", needs_rows=True)
