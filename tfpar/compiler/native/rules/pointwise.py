"""Element-wise ops. Each is a function of registers, which does what TensorFlow's kernel does for zeros and NaNs."""

import functools
import math
import operator

import numpy as np
import tensorflow as tf

from tfpar.compiler.ir.graph import Node
from tfpar.compiler.native import products, tensors
from tfpar.compiler.native.builder import Builder
from tfpar.compiler.native.machine import functions as f
from tfpar.compiler.native.machine.assembly import BOOL, FLOAT, Register, where
from tfpar.compiler.native.products import Sum
from tfpar.compiler.native.rules.base import Item, TensorList, numpy_type, require, rule
from tfpar.compiler.native.tensors import Function, Tensor

_SELU_SCALE, _SELU_SLOPE = 1.0507009873554805, 1.7580993408473768
_SOFTPLUS_LIMIT = -math.log(np.finfo(np.float32).eps) - 2
_CHEAP = 8  # operations


def _abs(x: Register) -> Register:
    return x.call("fabs") if x.dtype.kind == "f" else where(x < 0, -x, x)


def _is_nan(x: Register) -> Register:
    return x.differs(x)


def _softplus(x: Register) -> Register:
    grown = f.exp(x)
    return where(x > _SOFTPLUS_LIMIT, x, where(x < -_SOFTPLUS_LIMIT, grown, f.log1p(grown)))


def _floor_mod(x: Register, y: Register) -> Register:
    return where((rest := x % y) < 0, rest + y, rest)


def _floor_div(x: Register, y: Register) -> Register:
    return x / y - (x % y < 0).cast(x.dtype)


def _pow(x: Register, y: Register) -> Register:
    """One lane at a time, by the C library."""
    return x.call("pow", y)


OF_ANY_TYPE: dict[str, Function] = {
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": _abs,
    "Square": lambda x: x * x,
    "SquaredDifference": lambda x, y: (x - y) * (x - y),
    "Sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "Maximum": lambda x, y: where(_is_nan(y), y, f.maximum(x, y)),
    "Minimum": lambda x, y: where(_is_nan(y), y, f.minimum(x, y)),
    "Relu": lambda x: f.maximum(x, 0),
    "Relu6": lambda x: f.clip(x, 0, 6),
    "ReluGrad": lambda dy, x: where(x > 0, dy, 0),
    "Relu6Grad": lambda dy, x: where((x > 0) & (x < 6), dy, 0),
    "SelectV2": where,
    "Equal": Register.equals,
    "NotEqual": Register.differs,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    **dict.fromkeys(["LogicalAnd", "BitwiseAnd"], operator.and_),
    **dict.fromkeys(["LogicalOr", "BitwiseOr"], operator.or_),
    **dict.fromkeys(["LogicalNot", "Invert"], operator.invert),
    "BitwiseXor": operator.xor,
}
OF_FLOATS: dict[str, Function] = {
    "RealDiv": operator.truediv,
    "DivNoNan": lambda x, y: where(y.equals(0), 0, x / y),
    "MulNoNan": lambda x, y: where(y.equals(0), 0, x * y),
    "Reciprocal": lambda x: 1 / x,
    "Sqrt": lambda x: x.call("sqrt"),
    "Rsqrt": lambda x: 1 / x.call("sqrt"),
    "Floor": lambda x: x.call("floor"),
    "Ceil": lambda x: x.call("ceil"),
    **dict.fromkeys(["Round", "Rint"], lambda x: x.call("roundeven")),
    "IsNan": _is_nan,
    "IsInf": lambda x: _abs(x).equals(math.inf),
    "IsFinite": lambda x: _abs(x) < math.inf,
    "Softsign": lambda x: x / (_abs(x) + 1),
    "SoftsignGrad": lambda dy, x: dy / ((_abs(x) + 1) * (_abs(x) + 1)),
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
    "SqrtGrad": lambda y, dy: where(dy.equals(0), 0, dy * 0.5 / y),
    "RsqrtGrad": lambda y, dy: where(dy.equals(0), 0, (y * y * y) * (dy * -0.5)),
    "ReciprocalGrad": lambda y, dy: where(dy.equals(0), 0, -dy * (y * y)),
    "EluGrad": lambda dy, y: where(y < 0, (y + 1) * dy, dy),
    "SeluGrad": lambda dy, y: dy * where(y < 0, y + _SELU_SLOPE, _SELU_SCALE),
}
OF_FLOAT32: dict[str, Function] = {  # and costly
    "Exp": f.exp,
    "Expm1": f.expm1,
    "Log": f.log,
    "Log1p": f.log1p,
    "Sigmoid": f.sigmoid,
    "Tanh": f.tanh,
    "Erf": f.erf,
    "Erfc": f.erfc,
    "Softplus": _softplus,
    "SoftplusGrad": lambda dy, x: dy * f.sigmoid(x),
    "Elu": lambda x: where(x < 0, f.expm1(x), x),
    "Selu": lambda x: where(x < 0, f.expm1(x) * _SELU_SLOPE, x * _SELU_SCALE),
}
COSTLY = {*OF_FLOAT32.values(), _pow, f.uniforms}


def _apply(builder: Builder, function: Function, *inputs: Tensor, dtype: np.dtype | None = None) -> Tensor:
    """What is broadcast is computed first, once."""
    size = math.prod(np.broadcast_shapes(*(each.shape for each in inputs)))
    inputs = tuple(builder.store(each) if each.size < size and each.expression.arguments else each for each in inputs)
    return tensors.apply(function, *inputs, dtype=dtype)


@rule(" ".join([*OF_ANY_TYPE, *OF_FLOATS, *OF_FLOAT32]))
def _pointwise(builder: Builder, node: Node, *inputs: Tensor) -> Tensor:
    dtype = inputs[-1].dtype
    require(node.type in OF_ANY_TYPE or (dtype.kind == "f" if node.type in OF_FLOATS else dtype == FLOAT))
    require("Grad" not in node.type or inputs[0].shape == inputs[1].shape)
    function = OF_ANY_TYPE.get(node.type) or OF_FLOATS.get(node.type) or OF_FLOAT32[node.type]
    return _apply(builder, function, *inputs, dtype=numpy_type(node.output.dtype))


@rule("Add AddV2 AddN", takes_all=True)
def _add(builder: Builder, node: Node, *inputs: Item) -> Item:
    """Zeros, with which the sums of a loop begin, are left out."""
    if isinstance(inputs[0], TensorList):
        columns = zip(*(each.items for each in inputs if isinstance(each, TensorList)), strict=True)
        present = ([item for item in column if item] for column in columns)
        return TensorList(tuple(_added(builder, each) if each else None for each in present))
    shapes = [each.shape for each in inputs if not isinstance(each, TensorList)]
    require(node.type != "AddN" or len(set(shapes)) == 1)
    sums = [each for each in inputs if isinstance(each, Sum)]
    others = [each for each in inputs if isinstance(each, Tensor)]
    if sums and len(set(shapes)) == 1 and len({(each.terms[0].batch, each.terms[0].rows) for each in sums}) == 1:
        sums = [Sum(tuple(term for each in sums for term in each.terms))]
        if all(each.number == 0 for each in others):
            return sums[0]
    return _added(builder, [*(products.multiply(builder, each.terms) for each in sums), *others])


def _added(builder: Builder, terms: list[Tensor]) -> Tensor:
    shape = np.broadcast_shapes(*(each.shape for each in terms))
    terms = [each for each in terms if each.number != 0] or terms[:1]
    return functools.reduce(functools.partial(_apply, builder, operator.add), terms).broadcast(shape)


@rule("BiasAdd")
def _bias_add(builder: Builder, node: Node, x: Tensor, bias: Tensor) -> Tensor:
    require(node.attr("data_format", "NHWC") == "NHWC" and x.rank > 1 and bias.shape == x.shape[-1:])
    return _apply(builder, operator.add, x, bias)


@rule("Select")
def _select(builder: Builder, node: Node, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    require(x.shape == y.shape and condition.shape in ((), x.shape[:1], x.shape))
    return _apply(builder, where, condition[(..., *[None] * (x.rank - condition.rank))], x, y)


@rule("LeakyRelu LeakyReluGrad")
def _leaky_relu(builder: Builder, node: Node, x: Tensor, *features: Tensor) -> Tensor:
    require(x.dtype.kind == "f" and all(each.shape == x.shape for each in features))
    return tensors.where(tensors.apply(operator.gt, (x, *features)[-1], 0, dtype=BOOL), x, x * node.attr("alpha", 0.2))


@rule("Pow")
def _power(builder: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
    if y.number in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(y.number or 0)).broadcast(np.broadcast_shapes(x.shape, y.shape))
    require(x.dtype.kind == "f" and max(x.size, y.size) == 1)
    return tensors.apply(_pow, x, y)


@rule("FloorMod FloorDiv")
def _whole_division(builder: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
    require(x.dtype.kind in "iu" and (y.number or 0) > 0)
    return tensors.apply(_floor_mod if node.type == "FloorMod" else _floor_div, x, y)


@rule("Cast")
def _cast(builder: Builder, node: Node, x: Tensor) -> Tensor:
    """For floats that a small or unsigned integer cannot hold, processors' instructions differ."""
    dtype = numpy_type(node.output.dtype)
    require(x.dtype.kind != "f" or dtype.kind in "fb" or (dtype.kind == "i" and dtype.itemsize >= 4))
    require(not node.attr("Truncate", False))
    return tensors.apply(f.to_bfloat16, x.cast(dtype)) if node.output.dtype == tf.bfloat16 else x.cast(dtype)


@rule("Bitcast")
def _bitcast(builder: Builder, node: Node, x: Tensor) -> Tensor:
    require((dtype := numpy_type(node.output.dtype)).itemsize == x.dtype.itemsize and BOOL not in (dtype, x.dtype))
    require(tf.bfloat16 not in (node.inputs[0].dtype, node.output.dtype))
    return tensors.apply(_reinterpreter(dtype), x, dtype=dtype)


@functools.cache
def _reinterpreter(dtype: np.dtype) -> Function:
    return lambda x: x.bits_as(dtype)


def is_costly(tensor: Tensor) -> bool:
    """Whether storing it is cheaper than computing it for each of several users."""
    found = tensors.walk([tensor.expression])
    large = {
        each.view: each.dtype.itemsize
        for each in found
        if each.view and each.view.buffer is not tensors.INDEX and _touched(each.view, tensor) * 2 > tensor.size
    }
    computed = [each.function for each in found if each.function]
    return (
        sum(large.values()) > 1.5 * tensor.dtype.itemsize or len(computed) > _CHEAP or not COSTLY.isdisjoint(computed)
    )


def _touched(view: tensors.View, tensor: Tensor) -> int:
    return math.prod(length for length, stride in zip(tensor.shape, view.strides, strict=True) if stride)
