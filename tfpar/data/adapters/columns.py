"""Turns whatever Keras accepts as an array into something whose rows can be taken."""

from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfpar import _buffers
from tfpar.data.batch_shards import Leaf

Column: TypeAlias = np.ndarray | Leaf


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "tocoo") or tf.is_tensor(value)


def as_column(value: Any) -> Column | None:
    """A NumPy array, ragged tensor or sparse tensor, sharing the caller's memory where it can."""
    if value is None or isinstance(value, tf.RaggedTensor):
        return value
    if hasattr(value, "tocoo"):  # SciPy
        entries = value.tocoo()
        value = tf.SparseTensor(np.stack([entries.row, entries.col], 1), entries.data, entries.shape)
    if isinstance(value, tf.SparseTensor):
        return tf.sparse.reorder(value)
    array = np.asarray(value)
    if hasattr(value, "iloc") and array.ndim == 1:  # Keras reads a pandas Series as one column
        array = array[:, None]
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        try:
            if any(isinstance(item, str | bytes) for item in array.flat):
                raise ValueError("it mixes text with numbers or missing values")
            return array.astype(keras.config.floatx())
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"An array of Python objects cannot become a tensor: {error}. Pass columns of different types "
                "as a dict, fill in missing values, and use tf.ragged.constant for rows of unequal length."
            ) from None
    return array


def take(column: Column | None, indices: np.ndarray) -> Leaf | None:
    """A column's rows as a tensor, with floats in Keras's default precision."""
    if column is None:
        return None
    if isinstance(column, np.ndarray):
        if column.dtype.name not in (keras.config.floatx(), "uint8", "int32", "int64") or not _is_native(column):
            return tf.convert_to_tensor(take_array(column, indices))
        rows = _buffers.empty((len(indices), *column.shape[1:]), column.dtype)
        return _buffers.as_tensor(np.take(column, indices, 0, rows, mode="clip"))  # any other mode copies again
    rows = _take_sparse(column, indices) if isinstance(column, tf.SparseTensor) else tf.gather(column, indices)
    return tf.cast(rows, keras.config.floatx()) if rows.dtype.is_floating else rows


def _is_native(column: np.ndarray) -> bool:
    """Whether `np.take` can read the array in place. It would first copy all of any other."""
    return bool(column.size and column.flags.c_contiguous and column.flags.aligned and column.dtype.isnative)


def take_array(column: np.ndarray, indices: np.ndarray) -> np.ndarray:
    rows = np.asarray(column[indices])
    return rows.astype(keras.config.floatx(), copy=False) if rows.dtype.kind == "f" else rows


def bytes_per_row(column: Column) -> float:
    leaves = [np.asarray(leaf) for leaf in tf.nest.flatten(column, expand_composites=True)]
    # Python objects are strings, whose own size the array does not count.
    return sum(leaf.nbytes * (32 if leaf.dtype == object else 1) for leaf in leaves) / column.shape[0]


def _take_sparse(column: tf.SparseTensor, indices: np.ndarray) -> tf.SparseTensor:
    positions = np.asarray(column.indices)
    starts, stops = (np.searchsorted(positions[:, 0], indices, side) for side in ("left", "right"))
    entries = tf.ragged.range(starts, stops, dtype=tf.int64)
    taken = np.column_stack([entries.value_rowids(), positions[entries.values.numpy(), 1:]])
    return tf.SparseTensor(taken, tf.gather(column.values, entries.values), [len(indices), *column.shape[1:]])
