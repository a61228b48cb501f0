"""Recognises what a user passes as data."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tfpar.backends.communicator import Communicator
from tfpar.data import columns
from tfpar.data.arrays import Arrays
from tfpar.data.datasets import DatasetBatches
from tfpar.data.iterables import PyDatasetBatches, PythonBatches
from tfpar.data.pipelines import Pipeline, PipelineBatches
from tfpar.data.source import Source, require_count


def are_arrays(data: Any) -> bool:
    leaves = [leaf for leaf in tf.nest.flatten(data) if leaf is not None]
    return bool(leaves) and all(map(columns.is_array, leaves))


def as_source(
    job: Communicator, data: Any, batch_size: int | None, steps: int | None, shuffle: bool, ordered: bool = False
) -> Source:
    """A source of global batches. `batch_size` applies to arrays only; other inputs bring their own.

    `ordered` turns a pipeline's own shuffling off.
    """
    require_count("batch_size", batch_size)
    require_count("The number of steps", steps)
    if isinstance(data, Pipeline):
        return PipelineBatches(job, data, ordered)
    if isinstance(data, tf.data.Dataset):
        return DatasetBatches(job, data)
    if isinstance(data, keras.utils.PyDataset):
        return PyDatasetBatches(job, data, shuffle)
    if are_arrays(data):
        return Arrays(job, keras.tree.lists_to_tuples(data), batch_size, steps, shuffle)
    if isinstance(data, tf.distribute.DistributedDataset):
        raise ValueError("This dataset is distributed already. Pass the plain one; tfpar divides each batch.")
    if isinstance(data, Iterable) and not tf.nest.is_nested(data) and not isinstance(data, str | bytes):
        return PythonBatches(job, data)
    leaves = [leaf for leaf in tf.nest.flatten(data) if leaf is not None]
    if not leaves:
        raise ValueError("The data is empty. Pass arrays, a tf.data.Dataset, a PyDataset or a generator.")
    stranger = next(leaf for leaf in leaves if not columns.is_array(leaf))
    raise ValueError(
        f"The data holds a {type(stranger).__name__}, where an array was expected. Pass arrays (np.asarray "
        "converts a list), a tf.data.Dataset, a PyDataset or a generator."
    )
