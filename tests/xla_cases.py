"""Uses of ops on awkward inputs, to compare XLA with TensorFlow's kernels. They add to those of rule_cases.py."""

import functools

import numpy as np
import rule_cases
import tensorflow as tf
from rule_cases import Batch, call, gradient, w

ROWS = 6
_FINITE = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 0.3, -0.7, 2, -3, 6, 7.3, 9, -9, 1e-3, -1e-3]
_FLOATS = [*_FINITE, 41, 100, -100, 1e4, np.inf, -np.inf, np.nan]
_INTEGERS = [0, 1, -1, 2, 3, -3, 7, -7, 31, 32, 65, 127, -128, 2**31 - 1, -(2**31)]

_OF_FLOATS = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erfc Exp Expm1 Floor IsFinite IsInf IsNan
    LeakyRelu Log Log1p Neg Reciprocal Relu Relu6 Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign
    Sqrt Square Tan Tanh"""
_OF_TWO = "AddV2 Equal Greater GreaterEqual Less LessEqual Maximum Minimum Mul NotEqual Sub"
_OF_TWO_FLOATS = "Atan2 DivNoNan FloorMod MulNoNan Pow RealDiv SquaredDifference Xdivy Xlog1py Xlogy"
# Where a kernel makes NaN of zero times infinity, XLA may give 0. So these get finite numbers.
_GRADIENTS = """EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SigmoidGrad SoftplusGrad SoftsignGrad
    SqrtGrad TanhGrad SeluGrad"""


def grid_arrays(dtype):
    """Each awkward number with each other one; and the same for the finite ones."""
    kinds = (_FLOATS, _FINITE) if dtype.is_floating else (_INTEGERS, _INTEGERS)
    return [each.ravel().astype(dtype.as_numpy_dtype) for kind in kinds for each in np.meshgrid(kind, kind)]


def on_grid(x, y, finite_x, finite_y):
    found = {op: call(op, x, y) for op in _OF_TWO.split()}
    for name in "bool", "int8", "uint8", "uint32", "int32", "int64", "bfloat16", "float32", "float64":
        found[f"Cast/{name}"] = tf.cast(finite_x, name)
    pairs = tf.stack([x, y], 1)
    if x.dtype.is_floating:
        found |= {op: call(op, x) for op in _OF_FLOATS.split()} | {"Erf": tf.math.erf(finite_x)}
        found |= {op: call(op, x, y) for op in _OF_TWO_FLOATS.split()}
        found |= {op: call(op, finite_x, finite_y) for op in _GRADIENTS.split()}
        found["FloorDiv"] = x // 41.0
    else:
        divisor = tf.where((y == 0) | (y + 1 == 0), tf.ones_like(y), y)
        found |= {op: call(op, x, divisor) for op in ("FloorDiv", "FloorMod")}
        found |= {op: call(op, x, y) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift")}
        found |= {op: call(op, x) for op in ["Invert", "Square", *["Abs", "Neg", "Sign"] * (not x.dtype.is_unsigned)]}
    if x.dtype in (tf.int32, tf.int64):
        found |= {"Pow": [x**3, x ** (y % 70)], "OneHot": tf.one_hot(x, 4)}
    if x.dtype.is_floating or x.dtype.size >= 4:
        found |= {
            op: call(op, pairs, 1) for op in ("ArgMax", "ArgMin", "Max", "Min", "Prod", "Sum", "Cumsum", "Cumprod")
        }
        found["Mean"] = tf.reduce_mean(
            tf.stack([finite_x, finite_y]) if x.dtype.is_floating else pairs[:, :] % 9 - 4, 0
        )
        found["TopKV2"] = [tf.math.top_k(tf.stack([finite_x, finite_y], 1), k) for k in (1, 2)]
    if x.dtype == tf.float32:
        found |= {op: call(op, x) for op in ("Lgamma", "Rint")}
        found["Bucketize"] = call("Bucketize", x, [-1.0, 0.0, 0.5, 2.0])
        found |= {op: call(op, [[-1.0, 0, 0, 2]], x[None]) for op in ("LowerBound", "UpperBound")}
        found["InTopKV2"] = tf.math.in_top_k(tf.range(x.shape[0]) % 5 - 1, tf.concat([pairs, pairs[:, :1]], 1), 1)
        masked = tf.stack([finite_x, finite_y, finite_x - np.inf], 1)
        found |= {op: call(op, masked) for op in ("Softmax", "LogSoftmax")}
        found["Cast/8 bits"] = [tf.cast(tf.cast(finite_x, each), x.dtype) for each in ("float8_e4m3fn", "float8_e5m2")]
    return found


def batch_arrays():
    """Rounded to halves, so that there are many ties and zeros of both signs."""
    x, p, i, m, image, volume, _ = Batch.arrays(ROWS)
    return [np.round(2 * x) / 2, p, i, m, np.round(2 * image) / 2, np.round(2 * volume) / 2]


@functools.cache
def variables():
    return tf.Variable(w(4, 4))


def _on_a_variable(b):
    variable = variables()
    variable.assign(b.m[0])
    variable.assign_add(b.m[1])
    variable.assign_sub(b.m[2])
    variable.scatter_add(tf.IndexedSlices(b.x, b.i[:, 0]))
    variable.scatter_sub(tf.IndexedSlices(b.p, b.i[:, 1]))
    variable.scatter_update(tf.IndexedSlices(b.p[:1], b.i[:1, 2]))
    return [variable.read_value(), tf.gather(variable, b.i), call("VariableShape", variable.handle)]


def _resized(op, b):
    sizes, flags = ([1, 3], [6, 10], [14, 7]), ((False, False), (True, False), (False, True))
    return [call(op, b.image, size, *each) for size in sizes for each in flags]


def _pooled(pool, x, padding):
    apply = [functools.partial(pool, ksize=size, strides=stride, padding=padding) for size, stride in ((2, 1), (3, 2))]
    return [[each(x), gradient(each, x)] for each in apply]


def _without_ties(x):
    return x + w(*x.shape) / 9


def _recurrence(b):
    def body(turn, state, states):
        return turn + 1, tf.tanh(state @ w(4, 4) + steps.read(turn)), states.write(turn, state)

    def run(m):
        nonlocal steps
        steps = tf.TensorArray(tf.float32, 4).unstack(tf.transpose(m, [1, 0, 2]))
        start = 0, b.x, tf.TensorArray(tf.float32, 4, element_shape=b.x.shape)
        return tf.while_loop(lambda turn, *_: turn < 4, body, start, maximum_iterations=4)[2].stack()

    steps = None
    return gradient(run, b.m)


def _many_ties(b):
    return tf.tile(tf.reshape(b.image, [2, -1]), [1, 9])


_ON_GRID = {*_OF_FLOATS.split(), *_OF_TWO.split(), *_OF_TWO_FLOATS.split(), *_GRADIENTS.split()}
_TAKEN = (
    {name: case for name, case in rule_cases.POINTWISE.items() if name not in _ON_GRID},
    rule_cases.REDUCTIONS,
    rule_cases.MATRICES,
    rule_cases.SHAPES,
    rule_cases.CONTIGUOUS,
)
CASES = {name: case for family in (*_TAKEN, rule_cases.IMAGES) for name, case in family.items()} | {
    "ResourceGather": _on_a_variable,
    "If": lambda b: [tf.cond(b.p[0, 0] > each, lambda: b.x + 1, lambda: b.x * b.p) for each in (0, 1)],
    "Case": lambda b: [tf.switch_case(b.i[0, 0] + each, [lambda: b.x + 1, lambda: b.x * b.p]) for each in (-9, 0, 9)],
    "Shape": lambda b: [call(op, b.m) for op in ("Shape", "Size", "Rank")] + call("ShapeN", [b.m, b.x]),
    "BroadcastArgs": lambda b: [call(op, [2, 1, 3], [4, 1]) for op in ("BroadcastArgs", "BroadcastGradientArgs")],
    "ConcatOffset": lambda b: call("ConcatOffset", 1, [[2, 3], [2, 4]]),
    "InvertPermutation": lambda b: call("InvertPermutation", [2, 0, 1]),
    "Range/floats": lambda b: [tf.range(0, 1, 0.1), tf.range(3.0, -1.0, -0.7), tf.range(0.3, 0.9, 0.3)],
    "Roll/far": lambda b: tf.roll(b.m, [-7, 9], [1, 0]),
    "Mul/complex": lambda b: tf.add_n([b.z * b.z[::-1] - b.z, -b.z + b.z * b.z]),
    "IRFFT/lengths": lambda b: [tf.signal.irfft(b.z, [each]) for each in (4, 5, 6, 9)],
    "RFFT/lengths": lambda b: [tf.signal.rfft(b.x, [each]) for each in (3, 8)],
    "RGBToHSV/greys": lambda b: [call(op, abs(b.image) % 1.5) for op in ("RGBToHSV", "HSVToRGB")],
    "BatchMatMulV3/bytes": lambda b: call("BatchMatMulV3", *[tf.cast(b.i[None, :4] * 40, tf.int8)] * 2, tf.int32),
    "ArgMax/many ties": lambda b: [tf.argmax(_many_ties(b), 1), tf.argmin(_many_ties(b), 1)],
    "TopKV2/many ties": lambda b: [tf.math.top_k(_many_ties(b), k) for k in (5, 200)],
    "TopKV2/unsorted": lambda b: tf.math.top_k(tf.reshape(b.p, [2, -1]), 5, sorted=False),
    "TensorScatterUpdate/twice": lambda b: tf.tensor_scatter_nd_update(w(4, 4), b.i[:, :1], b.x),
    "UnsortedSegmentSum/dropped": lambda b: tf.math.unsorted_segment_sum(b.x, b.i - 1, 4),
    "Cumsum/backwards": lambda b: [each(b.x, 1, True, True) for each in (tf.cumsum, tf.math.cumprod)],
    "MirrorPad/symmetric": lambda b: gradient(lambda x: tf.pad(x, [[2, 0], [1, 4]], "SYMMETRIC"), b.x),
    "Conv2D/strided": lambda b: gradient(lambda *x: tf.nn.conv2d(*x, 2, "SAME"), b.image, w(3, 3, 3, 2)),
    "FusedBatchNormV3/statistics": lambda b: call("FusedBatchNormV3", b.image, w(3), w(3), w(3), w(3), 1e-3, 0.1)[:3],
    "FusedBatchNormV3/training": rule_cases.IMAGES["Normalize"],
    "MaxPoolGrad": lambda b: _pooled(tf.nn.max_pool2d, b.image, "VALID"),
    "MaxPoolGrad/edges": lambda b: _pooled(tf.nn.max_pool2d, _without_ties(b.image), "SAME"),
    "MaxPool3DGrad": lambda b: _pooled(tf.nn.max_pool3d, _without_ties(b.volume), "SAME"),
    "AvgPoolGrad": lambda b: _pooled(tf.nn.avg_pool2d, b.image, "SAME"),
    "AvgPool3DGrad": lambda b: _pooled(tf.nn.avg_pool3d, b.volume, "SAME"),
    "ResizeBilinear/sizes": functools.partial(_resized, "ResizeBilinear"),
    "ResizeNearestNeighbor/sizes": functools.partial(_resized, "ResizeNearestNeighbor"),
    "ResizeBilinearGrad/sizes": lambda b: [
        gradient(lambda x, size=size: tf.image.resize(x, size), b.image) for size in ([3, 2], [8, 8], [7, 13])
    ],
}
# XLA gets lists only if they stay in one cluster, so these run by themselves.
WITH_LISTS = {"While": _recurrence} | {
    op: rule_cases.CONTAINERS[op] for op in ("TensorListLength", "TensorListElementShape")
}
