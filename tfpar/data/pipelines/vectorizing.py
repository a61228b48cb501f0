"""Turns a function of one row into one of a block of rows, with `tf.vectorized_map`.

That lacks the ops of lookups and of Keras's preprocessing layers, so their converters are here.
"""

import math

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.compiler.analysis import functions
from tfpar.compiler.ir import ops
from tfpar.data.batch_shards import Batch, spec_of

_ELEMENTWISE = """
    AsString DecodeBase64 EncodeBase64 StaticRegexFullMatch StaticRegexReplace StringLength StringLower StringStrip
    StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Substr
"""


def vectorized(function: functions.Function, block: Batch) -> functions.Function | None:
    """None unless every op can take all rows at once, and the result for this `block` is the same as row by row."""
    leaves = tf.nest.flatten((block, function.structured_outputs))
    shapes = [each.shape if isinstance(each, tf.Tensor) else tf.TensorShape(None) for each in leaves]
    if not all(map(tf.TensorShape.is_fully_defined, shapes)):
        return None
    if functions.has_random_ops(function) or functions.calls_python(function):
        return None

    def on_block(rows: Batch) -> Batch:
        with _private.converting(_CONVERTERS):
            results = tf.vectorized_map(function, rows, fallback_to_while_loop=False)
        pairs = zip(tf.nest.flatten(results), tf.nest.flatten(function.structured_outputs), strict=True)
        return tf.nest.pack_sequence_as(results, [tf.ensure_shape(each, [None, *like.shape]) for each, like in pairs])

    try:
        result = tf.function(on_block, autograph=False).get_concrete_function(spec_of(block, any_rows=True))
        together = [each.numpy() for each in tf.nest.flatten(result(block))]
        for row in range(len(together[0])):
            alone = tf.nest.flatten(function(tf.nest.map_structure(lambda leaf, row=row: leaf[row], block)))
            if not all(_are_close(whole[row], each.numpy()) for whole, each in zip(together, alone, strict=True)):
                return None
    except Exception:  # of any type, from a converter. An error of the function itself comes again, row by row.
        return None
    return result


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    if np.asarray(first).dtype.kind != "f":
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=1e-5, atol=1e-6, equal_nan=True)


def _again(op: _private.Converted, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    types, attrs = [each.dtype for each in op.op.outputs], op.op.node_def.attr
    return list(ops.create_op(op.op_type, inputs, types, {n: attrs[n] for n in attrs if n[0] != "_"}).outputs)


def _elementwise(op: _private.Converted) -> list[tuple[tf.Tensor, bool]]:
    """In its first input, or a lookup in its keys. The others must be the same for all rows."""
    place = int(op.op_type == "LookupTableFindV2")
    op.stack_inputs([place])
    inputs = [op.stacked_input(n) if n == place else op.unstacked_input(n) for n in range(op.num_inputs)]
    (result,) = _again(op, inputs)
    result.set_shape([None, *op.output(0).shape] if op.output(0).shape.rank is not None else None)
    return [(result, True)]


def _join(op: _private.Converted) -> list[tuple[tf.Tensor, bool]]:
    op.stack_inputs()
    return [(_again(op, [each.t for each in op.inputs])[0], True)]


def _as_rows(op: _private.Converted, place: int) -> tf.Tensor:
    """An input that is a vector or a matrix of known shape, for all rows as one matrix."""
    return tf.reshape(op.stacked_input(place), [-1, op.op.inputs[place].shape[-1]])


def _count(op: _private.Converted) -> list[tuple[tf.Tensor, bool]]:
    """The number of bins follows from each row's values, unless its bounds fix it, and so the result's shape."""
    (values, _, weights), shape = op.op.inputs, op.output(0).shape
    if weights.shape.num_elements() != 0 or not (values.shape.is_fully_defined() and shape.is_fully_defined()):
        raise ValueError("these counts run row by row")
    (counts,) = _again(op, [_as_rows(op, 0), tf.constant(shape[-1], values.dtype), op.unstacked_input(2)])
    return [(tf.reshape(counts, [-1, *shape]), True)]


def _cross(op: _private.Converted) -> list[tuple[tf.Tensor, bool]]:
    """A cross of dense inputs has an entry everywhere, so only its values differ between rows."""
    shapes = [each.shape for each in op.op.inputs]
    if op.get_attr("N") or not all(each.is_fully_defined() for each in shapes):
        raise ValueError("crosses of sparse tensors run row by row")
    op.stack_inputs()
    _, values, _ = _again(op, [_as_rows(op, place) for place in range(op.num_inputs)])
    shape = [shapes[0][0], math.prod(each[1] for each in shapes)]
    indices = tf.constant(np.argwhere(np.ones(shape)), tf.int64)
    return [(indices, False), (tf.reshape(values, [-1, math.prod(shape)]), True), (tf.constant(shape, tf.int64), False)]


def _to_dense(op: _private.Converted) -> list[tuple[tf.Tensor, bool]]:
    op.stack_inputs([3])
    values = tf.concat([op.stacked_input(3)[:, None], op.stacked_input(2)], 1)  # the default comes first
    numbered = tf.SparseTensor(op.unstacked_input(0), tf.range(1, tf.shape(values)[1]), op.unstacked_input(1))
    result = tf.gather(values, tf.sparse.to_dense(numbered), axis=1)
    return [(tf.ensure_shape(result, [None, *op.output(0).shape]), True)]


_CONVERTERS = dict.fromkeys([*_ELEMENTWISE.split(), "LookupTableFindV2"], _elementwise)
_CONVERTERS |= {"StringJoin": _join, "DenseBincount": _count, "SparseCross": _cross, "SparseToDense": _to_dense}
