"""`job.all_reduce` of nests: small leaves are gathered whole, and large arrays are reduced in shards."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

_LARGE = 4096  # elements


class Outline:
    """Stands in for a large array, whose numbers travel once the workers have compared shapes."""

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.dtype = array.shape, array.dtype


def outline(leaf: Any) -> Any:
    """The leaf itself, unless it is a large array of numbers."""
    is_array = type(leaf) is np.ndarray or (isinstance(leaf, tf.Tensor | tf.Variable) and tf.executing_eagerly())
    array = np.asarray(leaf) if is_array else np.zeros(0)
    return Outline(array) if array.size >= _LARGE and array.dtype.kind in "biufc" else leaf


def reduce_nests(
    own: Any,
    outlines: list[Any],
    reduction: Callable[..., Any],
    reduce_vector: Callable[[np.ndarray], np.ndarray],
    gather: Callable[[Any], list[Any]],
) -> Any:
    """Reduces this worker's nest with the others', given every worker's outline of its nest."""
    for other in outlines[1:]:
        tf.nest.assert_same_structure(outlines[0], other)
    leaves, results = tf.nest.flatten(own), {}
    by_type: dict[np.dtype, list[int]] = {}
    for index, column in enumerate(zip(*map(tf.nest.flatten, outlines), strict=True)):
        if all(isinstance(each, Outline) and each.dtype == column[0].dtype for each in column):
            by_type.setdefault(column[0].dtype, []).append(index)
        else:
            withheld = any(isinstance(each, Outline) for each in column)  # and of another type on some worker
            results[index] = reduction(np.stack(gather(leaves[index]) if withheld else column), axis=0)
    for indices in by_type.values():
        arrays = [np.asarray(leaves[index]) for index in indices]
        total = reduce_vector(np.concatenate([array.ravel() for array in arrays]))
        parts = np.split(total, np.cumsum([array.size for array in arrays])[:-1])
        results |= {index: part.reshape(array.shape) for index, part, array in zip(indices, parts, arrays, strict=True)}
    return tf.nest.pack_sequence_as(outlines[0], [results[index] for index in range(len(leaves))])
