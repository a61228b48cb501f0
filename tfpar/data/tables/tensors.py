"""Turns a column of Arrow data into a tensor: into flat arrays in Python, and from those into a tensor in the graph."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from tfpar.data.batch_shards import Batch, Spec

_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # in a second
_TEXTS = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


class Codec(NamedTuple):
    spec: Spec  # of one row's value
    dtypes: list[tf.DType]  # of the arrays
    encode: Callable[[pa.Array], list[np.ndarray]]
    decode: Callable[[Iterator[tf.Tensor]], Batch]


def codec_for(kind: pa.DataType, has_nulls: Callable[[], bool] = bool) -> Codec:
    """A missing text or list is empty, and a missing number NaN. It raises TypeError for a type that has no tensor."""
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return _after(lambda array: array.storage, codec_for(kind.storage_type))
    if types.is_dictionary(kind):
        return _after(pa.DictionaryArray.dictionary_decode, codec_for(kind.value_type, has_nulls))
    if kind in _TEXTS or types.is_fixed_size_binary(kind):
        return Codec(tf.TensorSpec([], tf.string), [tf.string, tf.int64], _encode_texts, _decode_texts)
    if types.is_struct(kind):
        return _of_struct({field.name: codec_for(field.type) for field in kind})
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _of_lists(codec_for(kind.value_type), kind.list_size if types.is_fixed_size_list(kind) else None)
    if types.is_timestamp(kind) or types.is_date(kind):
        return _after(_seconds, _of_numbers(tf.float64 if has_nulls() else tf.int64))
    floats = _of_numbers(tf.as_dtype(keras.config.floatx()))
    if types.is_duration(kind):
        return _after(lambda array: pc.divide(array.cast(pa.int64()), float(_TICKS[kind.unit])), floats)
    is_whole = types.is_integer(kind) or types.is_boolean(kind)
    if is_whole and not has_nulls():
        return _of_numbers(tf.as_dtype(kind.to_pandas_dtype()))
    if is_whole or types.is_floating(kind) or types.is_decimal(kind) or types.is_null(kind):
        return _after(lambda array: array.cast(pa.float64(), safe=False), floats)
    raise TypeError(f"has the type {kind}, for which there is no tensor. Convert it, or leave it out in `preprocess`.")


def _after(convert: Callable[[pa.Array], pa.Array], codec: Codec) -> Codec:
    return codec._replace(encode=lambda array: codec.encode(convert(array)))


def _seconds(array: pa.Array) -> pa.Array:
    moments = array.cast(pa.timestamp("ms")) if pa.types.is_date(array.type) else array
    return pc.divide(moments.cast(pa.int64()), _TICKS[moments.type.unit])


def _of_numbers(dtype: tf.DType) -> Codec:
    def encode(array: pa.Array) -> list[np.ndarray]:
        if array.null_count and not dtype.is_floating:
            raise ValueError("has a missing integer or flag inside a list or a record. Fill it in.")
        return [array.to_numpy(zero_copy_only=False).astype(dtype.as_numpy_dtype)]

    return Codec(tf.TensorSpec([], dtype), [dtype], encode, lambda tensors: tf.ensure_shape(next(tensors), [None]))


def _encode_texts(array: pa.Array) -> list[np.ndarray]:
    """All bytes as one text, and the bounds within it. Python then makes no object for each row."""
    texts = array.cast(pa.large_binary()).fill_null(b"")
    bounds = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset :][: len(texts) + 1]
    joined = bytes(memoryview(texts.buffers()[2] or b"")[bounds[0] : bounds[-1]])
    return [np.array(joined, object), bounds - bounds[0]]


def _decode_texts(tensors: Iterator[tf.Tensor]) -> tf.Tensor:
    joined, bounds = tf.ensure_shape(next(tensors), []), tf.ensure_shape(next(tensors), [None])
    return tf.ensure_shape(tf.strings.substr(joined, bounds[:-1], bounds[1:] - bounds[:-1]), [None])


def _of_struct(fields: dict[str, Codec]) -> Codec:
    def encode(array: pa.Array) -> list[np.ndarray]:
        pairs = zip(fields.values(), array.flatten(), strict=True)
        return [each for codec, values in pairs for each in codec.encode(values)]

    def decode(tensors: Iterator[tf.Tensor]) -> Batch:
        return {name: codec.decode(tensors) for name, codec in fields.items()}

    dtypes = [each for codec in fields.values() for each in codec.dtypes]
    return Codec({name: codec.spec for name, codec in fields.items()}, dtypes, encode, decode)


def _of_lists(items: Codec, length: int | None) -> Codec:
    def encode(array: pa.Array) -> list[np.ndarray]:
        if length is not None and array.null_count:
            raise ValueError("has a missing vector. Fill it in.")
        return [pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64), *items.encode(array.flatten())]

    def decode(tensors: Iterator[tf.Tensor]) -> Batch:
        lengths = tf.ensure_shape(next(tensors), [None])

        def in_rows(values: tf.Tensor | tf.RaggedTensor) -> tf.Tensor | tf.RaggedTensor:
            if length is not None and isinstance(values, tf.Tensor):
                return tf.reshape(values, [tf.size(lengths), length, *values.shape[1:]])
            return tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)

        return tf.nest.map_structure(in_rows, items.decode(tensors))

    def of_many(spec: tf.TensorSpec | tf.RaggedTensorSpec) -> tf.TypeSpec:
        if spec.shape.is_fully_defined():
            return tf.TensorSpec([length, *spec.shape], spec.dtype)
        return tf.RaggedTensorSpec([None, *spec.shape], spec.dtype, getattr(spec, "ragged_rank", 0) + 1)

    return Codec(tf.nest.map_structure(of_many, items.spec), [tf.int64, *items.dtypes], encode, decode)
