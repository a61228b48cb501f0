"""Recognises what a user passes as data."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tfpar import _porting
from tfpar.backends.communicator import Communicator
from tfpar.data.adapters import columns
from tfpar.data.adapters.arrays import Arrays
from tfpar.data.adapters.dali import DaliPipeline
from tfpar.data.adapters.datasets import DatasetBatches
from tfpar.data.adapters.iterables import PythonBatches
from tfpar.data.adapters.per_worker import JoinedBatches, PerWorker, alone
from tfpar.data.adapters.py_datasets import PyDatasetBatches
from tfpar.data.batch_shards import Replicas
from tfpar.data.pipelines.pipeline import Pipeline, PipelineBatches
from tfpar.data.source import Source
from tfpar.options import require_count


def are_arrays(data: object) -> bool:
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
    if isinstance(data, PerWorker) and isinstance(data.data, DaliPipeline) and data.data.shards > 1:
        data = data.data
    if isinstance(data, DaliPipeline):
        return data.as_source(job)
    if isinstance(data, PerWorker):
        return _joined(job, data.data, batch_size, steps, shuffle, ordered)
    if isinstance(data, Pipeline):
        return PipelineBatches(job, data, ordered)
    if isinstance(data, tf.data.Dataset):
        return DatasetBatches(job, data)
    if isinstance(data, keras.utils.PyDataset):
        return PyDatasetBatches(job, data, shuffle)
    if are_arrays(data):
        return Arrays(job, keras.tree.lists_to_tuples(data), batch_size, steps, shuffle)
    if isinstance(data, tf.distribute.DistributedDataset):
        raise _porting.refusal("This dataset is distributed already. Pass the plain one; tfpar shards each batch.")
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


def _joined(
    job: Communicator, own: object, batch_size: int | None, steps: int | None, shuffle: bool, ordered: bool
) -> Source:
    if (workers := job.num_workers) == 1:
        return as_source(job, own, batch_size, steps, shuffle, ordered)
    if not are_arrays(own):
        return JoinedBatches(job, as_source(alone(job), own, None, steps, shuffle, ordered))
    if batch_size and batch_size < workers:
        raise ValueError(f"batch_size is {batch_size}. Pass at least one row for each of the {workers} workers.")
    rows = max(1, int(Replicas(workers, ()).rows(batch_size or 32)[job.rank])) if batch_size or not steps else None
    is_empty = not any(leaf.shape[0] for leaf in tf.nest.flatten(own) if leaf is not None)
    source = PythonBatches(alone(job), ()) if is_empty else as_source(alone(job), own, rows, steps, shuffle)
    return JoinedBatches(job, source)
