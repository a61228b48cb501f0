"""Ops that treat each element by itself, with broadcasting."""

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Node
from tfpar.compiler.spmd.placements import Sharded
from tfpar.compiler.spmd.rules.base import Plan, Rule, rule
from tfpar.compiler.spmd.rules.containers import OnContainers
from tfpar.compiler.spmd.rules.signatures import Signature, broadcast_labels, define, labels_of, parse

_POINTWISE = """
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh BesselI0 BesselI0e BesselI1
    BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Betainc BitwiseAnd BitwiseOr
    BitwiseXor Bucketize Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Dawsn DeepCopy Digamma Div DivNoNan Elu
    EluGrad Equal Erf Erfc Erfinv Exp Expint Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient
    FakeQuantWithMinMaxVars Floor FloorDiv FloorMod FresnelCos FresnelSin Greater GreaterEqual Igamma IgammaGradA
    Igammac Imag Inv InvGrad Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad LeftShift Less LessEqual Lgamma Log
    Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike
    Polygamma PopulationCount Pow RandomGammaGrad Real RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad
    RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad
    Softsign SoftsignGrad Spence Sqrt SqrtGrad Square SquaredDifference Sub Tan Tanh TanhGrad TruncateDiv TruncateMod
    Xdivy Xlog1py Xlogy ZerosLike Zeta

    AsString DecodeBase64 EncodeBase64 RegexFullMatch RegexReplace StaticRegexFullMatch StaticRegexReplace StringJoin
    StringLength StringLower StringStrip StringToHashBucket StringToHashBucketFast StringToHashBucketStrong
    StringToNumber StringUpper Substr UnicodeScript UnicodeTranscode
"""
POINTWISE = frozenset(_POINTWISE.split())
_SAME_SHAPES = {"AddN", "ReluGrad", "Relu6Grad", "LeakyReluGrad", "EluGrad", "SeluGrad", "SigmoidGrad", "TanhGrad"}


@rule(_POINTWISE)
def pointwise(node: Node) -> Rule | None:
    if node.output.dtype == tf.variant:
        return OnContainers()
    if node.type in _SAME_SHAPES:
        labels = labels_of(node.inputs[0].rank)
        return Signature([labels] * len(node.inputs), [labels])
    inputs, known, loose = broadcast_labels([value.dims for value in node.inputs])
    if not node.attr("incompatible_shape_error", True) and any(known[axis] != 1 for axis in loose):
        return None  # shapes that do not fit give one flag
    return Signature(inputs, [list(known)], known=known, loose=loose)


@rule("Select")
def select(node: Node) -> Rule:
    """The condition is a scalar, a vector of rows, or as large as the others."""
    labels = labels_of(node.inputs[1].rank)
    return Signature([labels[: node.inputs[0].rank], labels, labels], [labels])


@rule("EnsureShape")
def ensure_shape(node: Node) -> Rule | None:
    def adapt(plan: Plan, axis: int, placement: Sharded) -> Plan:
        shape = tf.TensorShape(node.attr("shape"))
        if shape.rank is not None and shape[axis] is not None:
            local = [None if each == axis else length for each, length in enumerate(shape)]

            def ensure(tensor: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
                return tf.ensure_shape(ops.requiring(tf.equal(total, shape[axis]), tensor), local)

            plan.function, plan.lengths = ensure, [placement.total]
        return plan

    labels = labels_of(node.inputs[0].rank)
    return Signature([labels], [labels], adapt=adapt)


@rule("BiasAdd BiasAddV1")
def bias_add(node: Node) -> Rule | None:
    return parse(node, "bC..., C -> bC..." if node.attr("data_format") == "NCHW" else "...c, c -> ...c")


@rule("Bitcast")
def bitcast(node: Node) -> Rule | None:
    change = node.inputs[0].dtype.size - node.output.dtype.size
    return parse(node, "... -> ..._" if change > 0 else "..._ -> ..." if change else "... -> ...")


@rule("LookupTableFindV2")
def look_up(node: Node) -> Rule | None:
    return None if node.inputs[2].rank else parse(node, "~, ... -> ...")


define("RGBToHSV HSVToRGB AdjustHue AdjustSaturation", "...C -> ...C")
define("AdjustContrastv2", "...HWC -> ...HWC", needs_rows=True)
