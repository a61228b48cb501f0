"""Makes nodes for the passes, and TensorFlow's ops from nodes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfpar import _private
from tfpar.compiler.ir import effects, op_types
from tfpar.compiler.ir.graph import Node, Origin, Value

Kernel: TypeAlias = Callable[..., "tf.Tensor | Sequence[tf.Tensor] | None"]
Index: TypeAlias = "int | tf.Tensor"
Operand: TypeAlias = Value | int | Sequence[int]  # integers become constants of int32
_K = TypeVar("_K", bound=Kernel)
_KERNELS: dict[tuple[str, str | None], Kernel] = {}  # filled on import
_FIELDS = {bool: "b", int: "i", float: "f", str: "s"}


def kernel(kind: str, variant: str | None = None) -> Callable[[_K], _K]:
    """Registers `function(node, *tensors)`, which computes an op of `op_types.py` whose attribute "variant" is this."""

    def register(function: _K) -> _K:
        _KERNELS[kind, variant] = function
        return function

    return register


def run_op(node: Node, inputs: Sequence[tf.Tensor], **attrs: tf.compat.v1.AttrValue) -> list[tf.Tensor]:
    """Adds the node's op to the graph that is being traced. `attrs` replace those of one of TensorFlow's ops."""
    if not node.function and node.type not in op_types.OWN:
        return list(create_op(node.type, inputs, [value.dtype for value in node.outputs], node.attrs | attrs).outputs)
    outputs = node.function(*inputs) if node.function else _KERNELS[node.type, node.attr("variant")](node, *inputs)
    return [] if outputs is None else list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def create_op(
    kind: str, inputs: Sequence[tf.Tensor], types: list[tf.DType], attrs: Mapping[str, object], name: str | None = None
) -> tf.Operation:
    return _private.create_op(tf.compat.v1.get_default_graph(), kind, list(inputs), types, dict(attrs), name)


@dataclasses.dataclass
class NewOps:
    """Makes ops and lists them in `nodes`, as in `new("MatMul", a, b, transpose_b=True, like=product)`."""

    origin: Origin
    control_inputs: tuple[Node, ...] = ()
    nodes: list[Node] = dataclasses.field(default_factory=list)

    def __call__(self, kind: str, *inputs: Operand, like: Value | None = None, **attrs: object) -> Value:
        """An op with one output, which has the type and shape of `like`, or else of the first input."""
        values = [each for each in inputs if isinstance(each, Value)]
        output = (like or values[0]).like()
        output.is_uniform &= all(value.is_uniform for value in values)
        return self.node(kind, inputs, [output], **attrs).output

    def node(self, kind: str, inputs: Sequence[Operand], outputs: Sequence[Value], **attrs: Any) -> Node:
        """An op with these very outputs. `origin=` gives it another origin."""
        origin = attrs.pop("origin", self.origin)
        values = [each if isinstance(each, Value) else self.constant(each, tf.int32) for each in inputs]
        attrs = attrs if kind in op_types.OWN else {name: _attr_value(value) for name, value in attrs.items()}
        effect, awaited = effects.of_new_op(kind), self.control_inputs
        self.nodes.append(Node(kind, values, list(outputs), attrs, origin, effect, control_inputs=awaited))
        return self.nodes[-1]

    def constant(self, values: npt.ArrayLike, dtype: tf.DType) -> Value:
        self.nodes.append(constant(values, dtype, self.origin))
        return self.nodes[-1].output


def computed(kind: str, function: Kernel, inputs: Sequence[Value], like: Value, origin: Origin) -> Node:
    """For the partitioner: a node that runs `function`, with one output of the type and shape of `like`."""
    return Node(kind, list(inputs), [like.like()], origin=origin, function=function)


def constant(values: npt.ArrayLike, dtype: tf.DType, origin: Origin) -> Node:
    array = np.asarray(values, dtype.as_numpy_dtype)
    attrs = {"dtype": _attr_value(dtype), "value": attribute(tensor=tf.make_tensor_proto(array))}
    return Node("Const", [], [Value(dtype, array.shape)], attrs, origin)


def constant_of(value: Value) -> Any:
    """A small constant as a number or a list, or None."""
    if value.node is None or value.node.type != "Const" or value.size > 64:
        return None
    return tf.make_ndarray(value.node.attrs["value"].tensor).tolist()


def attribute(**field: object) -> tf.compat.v1.AttrValue:
    return tf.compat.v1.AttrValue(**field)


def _attr_value(value: object) -> tf.compat.v1.AttrValue:
    if isinstance(value, tf.DType):
        return attribute(type=value.as_datatype_enum)
    if type(value) in _FIELDS:
        return attribute(**{_FIELDS[type(value)]: value.encode() if isinstance(value, str) else value})
    return attribute(list={"i": value}) if isinstance(value, list | tuple) else value


def attr_or_default(node: Node, name: str) -> object:
    """A pass may leave out an attribute that has a default in TensorFlow."""
    definition = None if name in node.attrs else _private.op_definition(node.type)
    declared = (each for each in (definition.attr if definition else ()) if each.HasField("default_value"))
    return node.attr(name, next((each.default_value for each in declared if each.name == name), None))


def even_counts(total: tf.Tensor, shards: int) -> tf.Tensor:
    """The rows of each shard: as even as can be, the larger ones first."""
    return (total + tf.range(shards - 1, -1, -1)) // shards


def slice_along(tensor: tf.Tensor, axis: int, start: Index, length: Index) -> tf.Tensor:
    return _like(tf.slice(tensor, _by_axis(tensor, axis, start, 0), _by_axis(tensor, axis, length, -1)), tensor, axis)


def pad_along(tensor: tf.Tensor, axis: int, before: Index, after: Index, filler: float | None = None) -> tf.Tensor:
    if tensor.shape.rank is None:
        paddings = tf.stack([_by_axis(tensor, axis, before, 0), _by_axis(tensor, axis, after, 0)], 1)
    else:
        paddings = [[before, after] if each == axis else [0, 0] for each in range(tensor.shape.rank)]
    # oneDNN would fuse a plain Pad with a convolution, and overlook the padding of the rows.
    values = tf.zeros([], tensor.dtype) if filler is None else filler
    padded = tf.raw_ops.PadV2(input=tensor, paddings=paddings, constant_values=values)
    return _like(padded, tensor, axis)


def _by_axis(tensor: tf.Tensor, axis: int, value: Index, others: int) -> "tf.Tensor | list[Index]":
    if tensor.shape.rank is None:
        return tf.one_hot(axis, tf.rank(tensor), tf.cast(value, tf.int32), others)
    return [value if each == axis else others for each in range(tensor.shape.rank)]


def _like(result: tf.Tensor, tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """Keeps the other axes' static lengths, without which some ops infer a wrong shape."""
    if tensor.shape.rank is not None:
        result.set_shape([None if each == axis else length for each, length in enumerate(tensor.shape)])
    return result


def requiring(condition: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """Fails where lengths do not fit, as one device would.

    TensorFlow's optimizer drops a check that nothing reads, and a reshape that can only succeed by changing nothing.
    """
    shape = tf.shape(tensor)
    checked = tf.slice(tensor, tf.zeros_like(shape) + tf.cast(~condition, tf.int32), shape, name="lengths_must_match")
    checked.set_shape(tensor.shape)
    return checked


def with_rank(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    if tensor.shape.rank is None:
        tensor.set_shape([None] * rank)
    return tensor
