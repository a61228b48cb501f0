"""For each op that has a rule, one or more uses of it on a sharded batch.

A case's name is its op, and perhaps a slash and a variant. It takes a `Batch`.
"""

import dataclasses
import functools
import inspect

import numpy as np
import tensorflow as tf
from tensorflow import raw_ops as raw
from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice

WIDTH = 4


@dataclasses.dataclass
class Batch:
    x: tf.Tensor  # [rows, 4], of both signs
    p: tf.Tensor  # [rows, 4], between 0 and 1
    i: tf.Tensor  # [rows, 4], integers below 4
    m: tf.Tensor  # [rows, 4, 4], invertible
    image: tf.Tensor  # [rows, 4, 4, 3]
    volume: tf.Tensor  # [rows, 4, 4, 4, 2]
    text: tf.Tensor  # [rows], digits

    @staticmethod
    def arrays(rows):
        random = np.random.RandomState(rows)
        shapes = [(4,), (4, 4), (4, 4, 3), (4, 4, 4, 2)]
        x, m, image, volume = (random.randn(rows, *shape).astype("float32") for shape in shapes)
        p, i = random.uniform(0.1, 0.9, (rows, 4)).astype("float32"), random.randint(0, 4, (rows, 4)).astype("int32")
        m = m @ m.transpose(0, 2, 1) / 4 + np.eye(4, dtype="float32")
        return [
            x,
            p,
            i,
            m,
            image,
            volume,
            np.array([b"%d" % each for each in random.randint(1000, 9999, rows)], object),
        ]

    @property
    def rows(self):
        return self.x.shape[0] or tf.shape(self.x)[0]

    @property
    def t(self):
        """Sharded along its second axis."""
        return tf.transpose(self.x)

    @property
    def z(self):
        return tf.complex(self.x, self.p)

    @property
    def partial(self):
        """A partial sum, with both signs on the replicas."""
        return tf.reduce_sum(self.x, 0)


def w(*shape):
    return tf.constant(np.random.RandomState(len(shape)).randn(*shape).astype("float32"))


def call(op, *inputs, **attrs):
    """The raw op, with its inputs by position."""
    function = getattr(raw, op)
    return function(**dict(zip(inspect.signature(function).parameters, inputs, strict=False)), **attrs)


def gradient(function, *sources):
    with tf.GradientTape() as tape:
        tape.watch(sources)
        total = tf.sin(function(*sources))
    return [tf.convert_to_tensor(each) for each in tape.gradient(total, sources)]


def each_of(ops, make, variant=""):
    return {op + variant: lambda b, op=op: make(op, b) for op in ops.split()}


def applied(ops, inputs, variant="", **attrs):
    return each_of(ops, lambda op, b: call(op, *inputs(b), **attrs), variant)


UNARY = """Abs Acos Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e
    BesselK1 BesselK1e BesselY0 BesselY1 Ceil Cos Cosh Dawsn DeepCopy Digamma Elu Erf Erfc Erfinv Exp Expint Expm1
    FakeQuantWithMinMaxArgs Floor FresnelCos FresnelSin Inv IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p Ndtri Neg
    OnesLike Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Spence Sqrt Square Tan
    Tanh ZerosLike"""
BINARY = """Add AddV2 Atan2 Complex Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual Maximum
    Minimum Mod Mul MulNoNan NextAfter NotEqual RealDiv SquaredDifference Sub TruncateMod Xdivy Xlog1py Xlogy"""
GRADIENTS = """ApproximateEqual EluGrad FakeQuantWithMinMaxArgsGradient InvGrad LeakyReluGrad ReciprocalGrad Relu6Grad
    ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad"""
_TEXTS = "DecodeBase64 EncodeBase64 StringLength StringLower StringStrip StringToNumber StringUpper"


@functools.cache
def tables():
    """To be called before tracing."""
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], [5, 7]), -1), tf.Variable(w(4, 3))


POINTWISE = {
    **applied(UNARY, lambda b: [b.p]),
    **applied(BINARY, lambda b: [b.x, b.p]),
    **applied(GRADIENTS, lambda b: [b.x, b.p - 0.5]),
    **applied("Igamma IgammaGradA Igammac Pow RandomGammaGrad", lambda b: [b.p, b.p[:, :1]]),
    **applied("Polygamma Zeta", lambda b: [2.0, b.p + 1]),
    **applied("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift TruncateDiv", lambda b: [b.i, [1, 2, 3, 1]]),
    **applied("Invert PopulationCount AsString UnicodeScript", lambda b: [b.i]),
    **applied("Angle ComplexAbs Conj Imag Real", lambda b: [b.z]),
    **applied("LogicalAnd LogicalOr", lambda b: [b.x > 0, b.i > 1]),
    **applied(_TEXTS, lambda b: [b.text]),
    **applied("StringToHashBucket StringToHashBucketFast", lambda b: [b.text, 9]),
    **applied("RegexFullMatch StaticRegexFullMatch", lambda b: [b.text, "[1-4].*"]),
    **applied("RegexReplace StaticRegexReplace", lambda b: [b.text, "[1-4]", "x"]),
    **applied("RGBToHSV HSVToRGB", lambda b: [tf.sigmoid(b.image)]),
    **applied("AdjustHue AdjustSaturation AdjustContrastv2", lambda b: [tf.sigmoid(b.image), 0.3]),
    **applied("BiasAdd BiasAddV1", lambda b: [b.m, w(4)]),
    **applied("Select SelectV2", lambda b: [b.x[:, 0] > 0, b.x[:, 1], b.p[:, 0]]),
    "Select/rows": lambda b: call("Select", b.x[:, 0] > 0, b.x, b.p),
    "Mul/broadcast along the last axis": lambda b: [b.x * w(4), b.t * w(4, 1), b.m * b.x[:, None]],
    "Equal/lenient": lambda b: b.i == 1,
    "BiasAdd/channels first": lambda b: call("BiasAdd", b.image, w(4), data_format="NCHW"),
    "Acosh": lambda b: tf.acosh(b.p + 1),
    "AddN": lambda b: tf.add_n([b.x, b.p, b.x]),
    "Betainc": lambda b: call("Betainc", b.p, b.p + 1, b.p),
    "Bitcast": lambda b: [tf.bitcast(b.i, tf.float32) > 0, tf.bitcast(b.i, tf.uint8), tf.bitcast(b.i[:, :2], tf.int64)],
    "Bucketize": lambda b: call("Bucketize", b.x, [0.0, 1.0]),
    "Cast": lambda b: [tf.cast(b.x, tf.int32), tf.cast(b.x, tf.bfloat16)],
    "ClipByValue": lambda b: call("ClipByValue", b.x, -b.p, b.p),
    "EnsureShape": lambda b: tf.ensure_shape(b.x, b.x.shape),
    "FakeQuantWithMinMaxVars": lambda b: call("FakeQuantWithMinMaxVars", b.x, -1.0, 1.0),
    "LogicalNot": lambda b: ~(b.x > 0),
    "LookupTableFindV2": lambda b: tables()[0].lookup(b.i),
    "StringJoin": lambda b: tf.strings.join([b.text, "-", b.text]),
    "StringToHashBucketStrong": lambda b: call("StringToHashBucketStrong", b.text, 9, [1, 2]),
    "Substr": lambda b: tf.strings.substr(b.text, 1, 2),
    "UnicodeTranscode": lambda b: call("UnicodeTranscode", b.text, "UTF-8", "UTF-16-BE"),
}

REDUCTIONS = {
    **each_of("Sum Mean Max Min", lambda op, b: [call(op, b.m, *each) for each in ([0], [[0, 2], True], [-1])]),
    **each_of("Any All", lambda op, b: [call(op, b.x > each, axis) for each, axis in ((-1, 0), (1, 0), (0, 1))]),
    **applied("Max Min Sum", lambda b: [b.i - 5, 0], "/integers"),
    **applied("Prod EuclideanNorm ArgMax ArgMin Cumsum Cumprod CumulativeLogsumexp", lambda b: [b.t, 0]),
    **applied("Softmax LogSoftmax L2Loss BiasAddGrad", lambda b: [b.m]),
    **applied("InTopK InTopKV2", lambda b: [b.x, b.i[:, 0], 2]),
    **applied("TopKV2 NthElement", lambda b: [b.m, 2]),
    **applied("LowerBound UpperBound", lambda b: [tf.cumsum(b.p, 1), b.x]),
    **applied("FFT IFFT", lambda b: [b.z]),
    **applied("FFT2D IFFT2D", lambda b: [tf.complex(b.m, b.m)]),
    "RFFT": lambda b: tf.signal.rfft(b.x),
    "IRFFT": lambda b: tf.signal.irfft(b.z),
    "RFFT2D": lambda b: tf.signal.rfft2d(b.m),
    "IRFFT2D": lambda b: tf.signal.irfft2d(tf.complex(b.m, b.m)),
    "BiasAddGrad/channels first": lambda b: call("BiasAddGrad", b.image, "NCHW"),
    "ReverseV2": lambda b: tf.reverse(b.m, [1, -1]),
    "Roll": lambda b: tf.roll(b.t, 1, 0),
    "ReverseSequence": lambda b: tf.reverse_sequence(b.t, b.i[:, 0], 0, 1),
    "SoftmaxCrossEntropyWithLogits": lambda b: call("SoftmaxCrossEntropyWithLogits", b.x, b.p),
    "SparseSoftmaxCrossEntropyWithLogits": lambda b: call("SparseSoftmaxCrossEntropyWithLogits", b.x, b.i[:, 0]),
    "NonFiniteSum": lambda b: tf.debugging.check_numerics(b.x, "x"),
    "SumToShape": lambda b: gradient(tf.multiply, b.m[:, : tf.reduce_min(b.i) // 9 + 1], b.m),
}

MATRICES = {
    **applied("BatchMatMul BatchMatMulV2", lambda b: [b.m, b.m, True]),
    **applied("MatrixSolve MatrixTriangularSolve", lambda b: [b.m, b.x[..., None]]),
    **applied("Cholesky MatrixInverse MatrixSquareRoot MatrixDeterminant LogMatrixDeterminant Qr", lambda b: [b.m]),
    "MatMul": lambda b: [b.x @ w(4, 4), tf.matmul(b.x, b.p, True), tf.matmul(w(3, 4), b.x, False, True), b.t @ b.p],
    "BatchMatMulV2/broadcast": lambda b: gradient(tf.matmul, b.m, w(4, 3)),
    "BatchMatMulV3": lambda b: call("BatchMatMulV3", w(2, 3, 4), b.t, tf.float32),
    "Einsum": lambda b: [tf.einsum(each, b.m, b.x) for each in ("bij,bj->ib", "Bij,Bk->ik", "...ij,...j->...i")],
    "CholeskyGrad": lambda b: call("CholeskyGrad", b.m, b.m),
    "Cross": lambda b: tf.linalg.cross(b.x[:, :3], b.p[:, 1:]),
    "MatrixBandPart": lambda b: tf.linalg.band_part(b.m, 1, 0),
    "MatrixDiagV3": lambda b: tf.linalg.diag(b.x, k=1),
    "MatrixDiagPartV3": lambda b: tf.linalg.diag_part(b.m),
    "MatrixSetDiagV3": lambda b: tf.linalg.set_diag(b.m, b.x),
}


def _twice(b):
    return tf.concat([b.x, b.p], 0)


def _rows_of(b, op, *more):
    return call(op, [b.rows, 4], *more)


def _by_row_numbers(_, b):
    numbers = tf.range(b.rows)
    one, many = tf.stack([numbers, b.i[:, 0]], 1), tf.stack([tf.tile(numbers[:, None], [1, 4]), b.i], -1)
    return gradient(lambda m: tf.gather_nd(m, one), b.m) + gradient(lambda x: tf.gather_nd(x, many), b.x)


SHAPES = {
    "Reshape": lambda b: [tf.reshape(b.m, shape) for shape in ([-1], [b.rows, -1], [-1, 8], [1, b.rows * 4, 2, 2])],
    "Reshape/second axis": lambda b: tf.reshape(b.t, [2, 2, -1]),
    "Transpose": lambda b: tf.transpose(b.m, [2, 0, 1]),
    "ConjugateTranspose": lambda b: tf.transpose(b.z, conjugate=True),
    "ExpandDims": lambda b: [tf.expand_dims(b.x, 0), tf.expand_dims(b.x, -1)],
    "Squeeze": lambda b: tf.squeeze(b.x[None, :, :1], [0, -1]),
    "Pack": lambda b: [tf.stack([b.x, b.p]), tf.stack([b.x, tf.ones_like(b.x)], -1)],
    "Unpack": lambda b: tf.unstack(b.t),
    "OneHot": lambda b: [tf.one_hot(b.i, 4), tf.one_hot(b.i, 3, axis=0)],
    "Fill": lambda b: b.x + _rows_of(b, "Fill", 2.0),
    "Empty": lambda b: b.x + _rows_of(b, "Empty", tf.float32, True),
    "BroadcastTo": lambda b: [b.x * tf.broadcast_to(w(4), [b.rows, 4]), tf.broadcast_to(b.p[:, :1], [2, b.rows, 4])],
    "Range": lambda b: [b.i[:, 0] + tf.range(b.rows), b.i[:, 0] + tf.range(1, 3 * b.rows + 1, 3)],
    "ConcatV2": lambda b: [tf.concat([b.x, b.p], 1), _twice(b), tf.concat([b.x, w(2, 4), b.p], 0)],
    "Split": lambda b: [*tf.split(b.x, 2, 1), *tf.split(_twice(b), 2)],
    "SplitV": lambda b: [*tf.split(b.x, [1, -1], 1), *tf.split(_twice(b), [b.rows, -1])],
    "Slice": lambda b: [tf.slice(b.x, [0, 1], [-1, 2]), tf.slice(_twice(b), [b.rows, 0], [b.rows, 3])],
    "Pad": lambda b: [tf.pad(b.x, [[0, 0], [1, 2]]), tf.pad(b.x, [[b.rows, 2], [0, 0]])],
    "PadV2": lambda b: tf.pad(b.t, [[1, 0], [1, 0]], constant_values=3.0),
    "MirrorPad": lambda b: tf.pad(b.x, [[0, 0], [1, 2]], "REFLECT"),
    "MirrorPadGrad": lambda b: call("MirrorPadGrad", b.x, [[0, 0], [1, 0]], "REFLECT"),
    "Tile": lambda b: [tf.tile(b.x, [2, 3]), b.x + tf.tile(w(1, 2), [b.rows, 2])],
    "StridedSlice": lambda b: [b.m[:, 1, ::-2], b.m[None, ..., 1:], b.t[1], _twice(b)[b.rows :], b.x[: b.rows]],
    "StridedSliceGrad": lambda b: (
        gradient(lambda m: m[:, None, 1, 1:], b.m) + gradient(lambda x: x[b.rows :], _twice(b))
    ),
    "TensorStridedSliceUpdate": lambda b: call(
        "TensorStridedSliceUpdate", b.m, [0, 1], [0, 2], [1, 1], b.x, 1, 1, 0, 0, 2
    ),
    "XlaDynamicUpdateSlice": lambda b: [
        dynamic_update_slice(b.m, b.m[:, :1] * 2, start) for start in ([0, 2, 0], [1, 9, -1])
    ],
    "GatherV2": lambda b: [tf.gather(w(4, 3), b.i), tf.gather(b.t, [2, 0]), tf.gather(b.m, b.i, axis=2, batch_dims=1)],
    "ResourceGather": lambda b: tf.gather(tables()[1], b.i),
    "GatherNd": lambda b: [tf.gather_nd(w(4, 4), b.i[:, :2]), tf.gather_nd(b.t, [[1], [3]])],
    **each_of("GatherNd ScatterNd", _by_row_numbers, "/by row numbers"),
    "ScatterNd": lambda b: tf.scatter_nd(b.i[:, :1], b.x, [4, 4]),
    **applied("UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin", lambda b: [b.m, b.i, 5]),
    **applied("UnsortedSegmentSum", lambda b: [b.t, [0, 1, 1, 0], 2], "/other axis"),
    **applied("Bincount DenseBincount", lambda b: [b.i[:, 0], 4, b.x[:, 0]]),
    "DenseBincount/rows": lambda b: [call("DenseBincount", each, 4, tf.zeros(0), True) for each in (b.i, b.i[:, 0])],
    "DenseCross": lambda b: tf.sparse.to_dense(tf.sparse.cross_hashed([tf.cast(b.i, tf.int64)] * 2, 7)),
    "Stamp": lambda b: tf.tensor_scatter_nd_update(tf.ones([5, 4], tf.bool), b.i[:, :1], b.x > 0),
}
SHAPES |= applied(
    "TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin",
    lambda b: [b.t, [[1]], tf.transpose(b.p)[:1]],
)

# These gather if the rows of a shard are not next to each other.
CONTIGUOUS = {
    "Reshape/through one axis": lambda b: tf.reshape(tf.reshape(b.t, [-1]), [4, b.rows]),
    "ScatterNd/within rows": lambda b: gradient(lambda m: tf.math.top_k(m, 2)[0], b.m),
    "UnsortedSegmentSum/within rows": lambda b: gradient(lambda m: tf.gather(m, b.i, batch_dims=1), b.m),
    "UnsortedSegmentSum/within two axes": lambda b: gradient(lambda m: tf.gather(m, b.i, batch_dims=2), b.m),
    "SpaceToBatchND": lambda b: tf.space_to_batch(b.image, [2, 2], [[0, 0], [1, 1]]),
    "BatchToSpaceND": lambda b: tf.batch_to_space(tf.tile(b.image, [4, 1, 1, 1]), [2, 2], [[0, 1], [0, 0]]),
}

_ONES, _WINDOW = [1, 1, 1, 1], [1, 2, 2, 1]
_ONES_3D, _WINDOW_3D = [1, 1, 1, 1, 1], [1, 2, 2, 2, 1]
_SCALING = [0.5, 0.5], [0.0, 0.0]


def _batch_norm(b, is_training):
    def normalize(x, scale, offset):
        return call("FusedBatchNormV3", x, scale, offset, w(3), w(3) ** 2, is_training=is_training)[0]

    return [normalize(b.image, w(3), w(3)), *gradient(normalize, b.image, w(3), w(3))]


def _block_lstm(op, b):
    states, weights = [b.x, b.p], [w(8, 16), w(4), w(4), w(4), w(16)]
    return call(op, tf.constant(4, tf.int64), tf.transpose(b.m, [1, 0, 2]), *states, *weights)[-1]


IMAGES = {
    **applied("Conv2D DepthwiseConv2dNative", lambda b: [b.image, w(2, 2, 3, 2), _ONES], padding="SAME"),
    **applied("Conv2DBackpropFilter", lambda b: [b.image, [2, 2, 3, 3], b.image, _ONES], padding="SAME"),
    **applied("Conv2DBackpropInput", lambda b: [[b.rows, 4, 4, 2], w(2, 2, 2, 3), b.image, _ONES], padding="SAME"),
    **each_of(
        "DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput",
        lambda _, b: gradient(lambda *x: tf.nn.depthwise_conv2d(*x, _ONES, "VALID"), b.image, w(2, 2, 3, 2)),
    ),
    "Conv3D": lambda b: tf.nn.conv3d(b.volume, w(2, 2, 2, 2, 3), _ONES_3D, "VALID"),
    "Conv3DBackpropFilterV2": lambda b: call("Conv3DBackpropFilterV2", b.volume, [2] * 5, b.volume, _ONES_3D, "SAME"),
    **applied("Conv3DBackpropInputV2", lambda b: [tf.shape(b.volume), w(*[2] * 5), b.volume, _ONES_3D, "SAME"]),
    **applied("Dilation2D", lambda b: [b.image, w(2, 2, 3), _ONES, _ONES, "SAME"]),
    **applied(
        "Dilation2DBackpropFilter Dilation2DBackpropInput",
        lambda b: [b.image, w(2, 2, 3), b.image, _ONES, _ONES, "SAME"],
    ),
    **applied("AvgPool MaxPool MaxPoolV2", lambda b: [b.image, _WINDOW, _WINDOW, "VALID"]),
    **applied("AvgPool3D MaxPool3D ExtractVolumePatches", lambda b: [b.volume, _WINDOW_3D, _WINDOW_3D, "VALID"]),
    **applied("AvgPoolGrad", lambda b: [tf.shape(b.image), b.image, _WINDOW, _ONES, "SAME"]),
    **applied("AvgPool3DGrad", lambda b: [tf.shape(b.volume), b.volume, _WINDOW_3D, _ONES_3D, "SAME"]),
    **applied(
        "MaxPoolGrad MaxPoolGradV2 MaxPoolGradGrad MaxPoolGradGradV2",
        lambda b: [b.image, tf.nn.max_pool2d(b.image, 2, 1, "SAME"), b.image, _WINDOW, _ONES, "SAME"],
    ),
    "MaxPool3DGrad": lambda b: gradient(lambda x: tf.nn.max_pool3d(x, 2, 2, "VALID"), b.volume),
    "ExtractImagePatches": lambda b: tf.image.extract_patches(b.image, _WINDOW, _WINDOW, _ONES, "VALID"),
    "SpaceToDepth": lambda b: tf.nn.space_to_depth(b.image, 2),
    "DepthToSpace": lambda b: tf.nn.depth_to_space(b.volume[..., 0], 2),
    **applied("ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor", lambda b: [b.image, [3, 5]]),
    **applied("ResizeBicubicGrad ResizeBilinearGrad", lambda b: [b.image[:, 1:], b.image]),
    "ResizeNearestNeighborGrad": lambda b: call("ResizeNearestNeighborGrad", b.image, [2, 3]),
    "ScaleAndTranslate": lambda b: call("ScaleAndTranslate", b.image, [2, 2], *_SCALING),
    "ScaleAndTranslateGrad": lambda b: call("ScaleAndTranslateGrad", b.image[:, 2:, 2:], b.image, *_SCALING),
    **each_of("LRN LRNGrad", lambda _, b: gradient(lambda x: tf.nn.lrn(x, 2), b.image)),
    **applied("ImageProjectiveTransformV2", lambda b: [b.image, tf.concat([b.p, b.p / 9], 1), [3, 3], "BILINEAR"]),
    **applied("ImageProjectiveTransformV3", lambda b: [b.image, [[1, 0.2, 0, 0, 1, 0, 0, 0]], [3, 3], 0.0, "BILINEAR"]),
    **each_of("FusedBatchNormV3 FusedBatchNormGradV3", lambda _, b: _batch_norm(b, False)),
    **each_of("BatchMoments Normalize NormalizeGrad", lambda _, b: _batch_norm(b, True)),
    **each_of("BlockLSTM BlockLSTMV2", _block_lstm),
}


def _list(b):
    return call("TensorListFromTensor", tf.transpose(b.m, [1, 0, 2]), [b.rows, 4])


def _stacked(elements):
    return call("TensorListStack", elements, -1, tf.float32)


def _new_list(op, b, *more):
    elements = call(op, [b.rows, 4], 2, tf.float32)
    return _stacked(call("TensorListSetItem", elements, 1, b.x) if more else call("TensorListPushBack", elements, b.x))


def _optional(b):
    return call("OptionalFromValue", [b.x])


def _in_one_branch(b):
    optional = tf.cond(tf.reduce_sum(b.p) < 0, raw.OptionalNone, lambda: _optional(b))
    return call("OptionalGetValue", optional, [tf.float32], [b.x.shape])


CONTAINERS = {
    **each_of("EmptyTensorList TensorListPushBack", lambda _, b: _new_list("EmptyTensorList", b)),
    **each_of("TensorListReserve TensorListSetItem", lambda _, b: _new_list("TensorListReserve", b, 1)),
    **each_of("TensorListFromTensor TensorListStack", lambda _, b: _stacked(_list(b))),
    "TensorListScatterV2": lambda b: _stacked(
        call("TensorListScatterV2", tf.stack([b.x, b.p]), [2, 0], [b.rows, 4], 3)
    ),
    **each_of("TensorListScatterIntoExistingList", lambda op, b: _stacked(call(op, _list(b), b.x[None], [1]))),
    "TensorListResize": lambda b: _stacked(call("TensorListResize", _list(b), 5)),
    "TensorListPopBack": lambda b: call("TensorListPopBack", _list(b), -1, tf.float32)[1],
    "TensorListGetItem": lambda b: call("TensorListGetItem", _list(b), 2, [b.rows, 4], tf.float32),
    "TensorListGather": lambda b: call("TensorListGather", _list(b), [2, 0], [-1, 4], tf.float32),
    "TensorListLength": lambda b: call("TensorListLength", _list(b)),
    "TensorListElementShape": lambda b: call("TensorListElementShape", _list(b), tf.int32),
    "AddN/lists": lambda b: _stacked(call("AddN", [_list(b), call("ZerosLike", _list(b)), _list(b)])),
    **each_of(
        "OptionalFromValue OptionalGetValue",
        lambda _, b: call("OptionalGetValue", _optional(b), [tf.float32], [b.x.shape]),
    ),
    "OptionalHasValue": lambda b: call("OptionalHasValue", _optional(b)),
    "OptionalNone": _in_one_branch,
}


def _random(op, b, *limits, dtypes):
    """Rows of three do not end where the generator's groups do. The counter's low half overflows."""
    state = tf.constant([7], tf.uint64), tf.constant([2**64 - 2, 5], tf.uint64), 1
    found = []
    for dtype in dtypes:
        more = [tf.constant(each, dtype) for each in limits] or [dtype]
        found.append(tf.where(b.p[:, :3] > 0, call(op, [b.rows, 3], *state, *more), tf.zeros([], dtype)))
    if "Normal" not in op:
        return found
    return [*found, tf.where(b.t[:2] > -9, call(op, [2, b.rows], *state, *more), tf.zeros([], dtype))]


_FLOATS, _INTEGERS = (tf.bfloat16, tf.float64, tf.float32), (tf.int64, tf.int32)
RANDOM_OPS = {
    **each_of(
        "StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2",
        lambda op, b: _random(op, b, dtypes=_FLOATS),
    ),
    **each_of("StatelessRandomUniformIntV2", lambda op, b: _random(op, b, 3, 1000, dtypes=_INTEGERS)),
    **each_of("StatelessRandomUniformFullIntV2", lambda op, b: _random(op, b, dtypes=_INTEGERS)),
}

# Each is applied to a partial sum.
LINEAR = {
    **applied("Add AddV2 Sub Mul RealDiv DivNoNan", lambda b: [b.partial, w(4)]),
    **applied("Neg Squeeze", lambda b: [b.partial[None]]),
    **applied("ExpandDims Sum", lambda b: [b.partial, 0]),
    "Sub/from a replicated": lambda b: w(4) - b.partial,
    "AddN": lambda b: tf.add_n([b.partial, w(4), b.partial]),
    "Pack": lambda b: tf.stack([b.partial, w(4)]),
    "ConcatV2": lambda b: tf.concat([w(2), b.partial], 0),
    "Cast": lambda b: tf.cast(b.partial, tf.float64),
    "Reshape": lambda b: tf.reshape(b.partial, [2, 2]),
    "Transpose": lambda b: tf.transpose(tf.reduce_sum(b.m, 0)),
    "Slice": lambda b: tf.slice(b.partial, [1], [2]),
    "StridedSlice": lambda b: b.partial[::-2],
    "StridedSliceGrad": lambda b: call("StridedSliceGrad", [6], [1], [5], [1], b.partial),
    "EnsureShape": lambda b: tf.ensure_shape(b.partial, [4]),
    "Pad": lambda b: tf.pad(b.partial, [[1, 0]]),
}

FAMILIES = {
    "pointwise": POINTWISE,
    "reductions": REDUCTIONS,
    "matrices": MATRICES,
    "shapes": SHAPES,
    "contiguous": CONTIGUOUS,
    "images": IMAGES,
    "containers": CONTAINERS,
    "random": RANDOM_OPS,
}
