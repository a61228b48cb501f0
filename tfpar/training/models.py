"""Checks a Keras model, and turns the arguments of its methods into data for the runtime."""

import collections
import math
import random
import warnings
import weakref
from typing import Any

import keras
import tensorflow as tf

from tfpar.backends.communicator import Communicator
from tfpar.data.adapters import columns
from tfpar.data.adapters.arrays import common_length
from tfpar.data.adapters.inputs import are_arrays
from tfpar.data.batch_shards import cut
from tfpar.data.source import Source
from tfpar.data.stream import Position, Stream
from tfpar.training import porting

_calls: weakref.WeakKeyDictionary[object, collections.Counter[str]] = weakref.WeakKeyDictionary()


def require_model(model: object, call: str, compiled: bool = True) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"tfpar.{call} takes a Keras 3 model first, not {type(model).__name__}: tfpar.{call}(model, x, ...)."
        )
    if compiled and not model.compiled:
        raise ValueError(f"The model is not compiled. Call model.compile(optimizer, loss) before tfpar.{call}.")
    porting.require_plain([model])


def pack(x: object, y: object, sample_weight: object) -> Any:
    """The data in the form that a model's steps unpack."""
    if x is None:
        raise ValueError("x is missing. Pass arrays, a tf.data.Dataset, a PyDataset or a generator.")
    if not tf.nest.is_nested(x) and not columns.is_array(x):
        if y is not None or sample_weight is not None:
            raise ValueError(
                f"x is a {type(x).__name__}, so it must yield the targets and weights. Remove y and sample_weight."
            )
        return x
    if sample_weight is not None and tf.nest.is_nested(y) and not tf.nest.is_nested(sample_weight):
        sample_weight = tf.nest.map_structure(lambda _: sample_weight, y)
    return keras.utils.pack_x_y_sample_weight(x, y, sample_weight)


def split_off(data: object, fraction: float) -> tuple[Any, Any]:
    """The rows to train on, and the last `fraction` to validate on, as `validation_split` means."""
    if not are_arrays(data):
        raise ValueError("validation_split works on arrays only. Pass validation_data instead.")
    arrays = tf.nest.map_structure(columns.as_column, data)
    size = common_length(arrays)
    cut_at = math.floor(size * (1.0 - fraction))
    if not 0 < cut_at < size:
        raise ValueError(
            f"validation_split={fraction} leaves {cut_at} of {size} rows to train on and {size - cut_at} to "
            "validate on. Pass a fraction that leaves rows for both."
        )
    return cut(arrays, slice(0, cut_at)), cut(arrays, slice(cut_at, size))


def steps_like_keras(steps: int | None) -> int | None:
    """The steps of an epoch, within the limit that Keras has for debugging."""
    most = keras.config.max_steps_per_epoch()
    if most and (not steps or most < steps):
        warnings.warn(f"keras.config limits each epoch to {most} steps.", stacklevel=3)
        return int(most)
    return steps


def stream_for(model: keras.Model, source: Source, steps: int | None, position: Position) -> Stream:
    """Keras always runs complete calls of `steps_per_execution` steps, while the data lasts."""
    rounded = steps and math.ceil(steps / model.steps_per_execution) * model.steps_per_execution
    if steps and rounded and source.length and steps <= source.length:
        rounded = min(rounded, source.length)
    return Stream(source, rounded, position)


def agreed_seed(job: Communicator, owner: object, mode: str) -> int:
    """The chief's seed for shuffling. It follows from `keras.utils.set_random_seed`, and uses up no random number.

    Each call for the same `owner` and `mode` gets another.
    """
    copy, calls = random.Random(), _calls.setdefault(owner, collections.Counter())
    copy.setstate(random.getstate())
    calls[mode] += 1
    return job.exchange("the seed", (copy.getrandbits(31) + calls[mode] - 1) % 2**31)[0]
