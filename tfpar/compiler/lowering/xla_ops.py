"""The ops that mean the same inside XLA as in TensorFlow's own kernels, and on which conditions.

`test_xla_ops.py` compares the two on ties, zeros, NaN and the like, and fails for an op without a case.
"""

from collections.abc import Callable

import tensorflow as tf

from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.ir.op_types import OWN
from tfpar.compiler.ir.ops import constant_of
from tfpar.compiler.lowering.kernels import xla_spellings

_FLOATS = frozenset({tf.bfloat16, tf.float16, tf.float32, tf.float64})
_INDICES = frozenset({tf.int32, tf.int64})
_PLAIN = _FLOATS | _INDICES | {tf.bool}
_REAL = _PLAIN | {tf.int8, tf.int16, tf.uint8, tf.uint16, tf.uint32, tf.uint64}
_COMPLEX = frozenset({tf.complex64, tf.complex128})
_EIGHT_BIT_FLOATS = frozenset({tf.dtypes.experimental.float8_e4m3fn, tf.dtypes.experimental.float8_e5m2})
_ANY = _REAL | _COMPLEX | _EIGHT_BIT_FLOATS | {tf.resource, tf.variant}

# By the types that their inputs and outputs may have
_OPS = {
    _ANY: """
        BatchToSpaceND Bitcast BroadcastTo Cast ConcatV2 DepthToSpace Empty EnsureShape ExpandDims Fill GatherNd
        GatherV2 MatrixBandPart MatrixDiagPartV3 MatrixDiagV3 MatrixSetDiagV3 MirrorPad OnesLike Pack Pad PadV2 Reshape
        ReverseSequence ReverseV2 Roll Select SelectV2 Slice SpaceToBatchND SpaceToDepth Split SplitV Squeeze
        StridedSlice StridedSliceGrad TensorScatterUpdate TensorStridedSliceUpdate Tile Transpose Unpack ZerosLike
        XlaDynamicUpdateSlice
        BroadcastArgs BroadcastGradientArgs ConcatOffset InvertPermutation Rank Shape ShapeN Size VariableShape
        Add AddN AddV2 Mul Neg Sub
        AssignAddVariableOp AssignSubVariableOp AssignVariableOp ReadVariableOp ResourceGather ResourceScatterAdd
        ResourceScatterSub ResourceScatterUpdate
        EmptyTensorList TensorListElementShape TensorListFromTensor TensorListGetItem TensorListLength TensorListPopBack
        TensorListPushBack TensorListReserve TensorListSetItem TensorListStack Case If While""",
    _REAL: """
        Abs BitwiseAnd BitwiseOr BitwiseXor Equal FloorDiv FloorMod Greater GreaterEqual Invert LeftShift Less
        LessEqual LogicalAnd LogicalNot LogicalOr Maximum Minimum NotEqual OneHot RightShift Sign Square""",
    _FLOATS: """
        Acos Acosh Asin Asinh Atan Atan2 Atanh Ceil Cos Cosh DivNoNan Elu EluGrad Erf Erfc Exp Expm1 Floor LeakyRelu
        LeakyReluGrad Lgamma Log Log1p MulNoNan RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Rint
        Round Rsqrt RsqrtGrad Selu Sigmoid SigmoidGrad Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt
        SqrtGrad Tan Tanh TanhGrad Xdivy Xlog1py Xlogy
        BiasAdd BiasAddGrad Cholesky HSVToRGB L2Loss LogSoftmax MatrixInverse MatrixSolve MatrixTriangularSolve RGBToHSV
        Softmax SoftmaxCrossEntropyWithLogits""",
    _PLAIN: """
        IsFinite IsInf IsNan Pow SquaredDifference Bucketize LowerBound UpperBound Range
        All Any ArgMax ArgMin Cumprod Cumsum InTopKV2 Max Mean Min Prod Sum TopKV2 SparseSoftmaxCrossEntropyWithLogits
        BatchMatMulV2 Einsum MatMul MirrorPadGrad ScatterNd TensorScatterAdd TensorScatterSub UnsortedSegmentMax
        UnsortedSegmentMin UnsortedSegmentSum
        AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv3D
        Conv3DBackpropFilterV2 Conv3DBackpropInputV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
        DepthwiseConv2dNativeBackpropInput ExtractImagePatches FusedBatchNormGradV3 FusedBatchNormV3 MaxPool MaxPool3D
        MaxPool3DGrad MaxPoolGrad ResizeBilinear ResizeBilinearGrad ResizeNearestNeighbor""",
    _PLAIN | {tf.int8}: "BatchMatMulV3",
    _PLAIN | _COMPLEX: "Complex ComplexAbs Conj FFT IFFT IRFFT Imag RFFT Real",
}
TYPES = {name: types for types, names in _OPS.items() for name in names.split()}

# The input for some of whose values a CPU's kernel raises, or gives what the processor does, while XLA carries on with
# a value of its own choice. A GPU's kernel does not raise either.
_UNCHECKED_INPUTS = {
    **dict.fromkeys(["Cholesky", "MatrixInverse", "MatrixSolve", "MatrixTriangularSolve", "ScatterNd"], 0),
    **dict.fromkeys(["GatherNd", "GatherV2", "ResourceGather", "ReverseSequence", "Slice", "StridedSlice"], 1),
    **dict.fromkeys(["TensorListGetItem", "TensorListSetItem", "TensorStridedSliceUpdate"], 1),
    **dict.fromkeys(["TensorScatterAdd", "TensorScatterSub", "TensorScatterUpdate"], 1),
    **dict.fromkeys(["UnsortedSegmentMax", "UnsortedSegmentMin", "UnsortedSegmentSum"], 1),
    **dict.fromkeys(["FloorDiv", "FloorMod", "SparseSoftmaxCrossEntropyWithLogits"], 1),
}


def means_the_same(node: Node) -> bool:
    """For valid inputs, and once `xla_spellings` has had its turn. Bodies are not looked at."""
    if node.type == "Identity" or xla_spellings.is_known_random_op(node):
        return True
    if node.type in OWN:
        return OWN[node.type].suits_xla
    if node.type not in TYPES or any(value.dtype not in TYPES[node.type] for value in (*node.inputs, *node.outputs)):
        return False
    return node.type not in _CONDITIONS or _CONDITIONS[node.type](node)


def differs_on_a_cpu(node: Node) -> bool:
    """These may give the gradient of a tie to another of a window's elements. A GPU's kernel promises no order."""
    return node.type == "MaxPool3DGrad" or (node.type == "MaxPoolGrad" and node.attr("padding") != "VALID")


def unchecked_input(node: Node) -> Value | None:
    """The ids, the divisor or the like, whose invalid values XLA would not treat as a CPU's kernel does."""
    if node.type == "Cast":
        return node.inputs[0] if node.inputs[0].dtype.is_floating and node.output.dtype.is_integer else None
    if node.type not in _UNCHECKED_INPUTS or (node.type == "FloorMod" and node.output.dtype.is_floating):
        return None
    return node.inputs[_UNCHECKED_INPUTS[node.type]]


def _is_plain_cast(node: Node) -> bool:
    """A float that a short or unsigned integer cannot hold wraps around in the kernel. XLA clips it."""
    source, target = node.inputs[0].dtype, node.output.dtype
    if source.is_complex or node.attr("Truncate"):
        return False
    return not (source.is_floating and target.is_integer) or target in _INDICES


def _is_plain_power(node: Node) -> bool:
    """XLA uses only six bits of an integer's exponent."""
    return node.output.dtype.is_floating or constant_of(node.inputs[1]) in range(64)


_CONDITIONS: dict[str, Callable[[Node], bool]] = {
    "Cast": _is_plain_cast,
    "Pow": _is_plain_power,
    "FloorDiv": lambda node: node.output.dtype.is_integer,  # XLA multiplies by a reciprocal, so 41.0 // 41.0 is 0
    "TopKV2": lambda node: node.attr("sorted", True),
}
