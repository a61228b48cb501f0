"""Creates variables in parts, with the initial values of one device."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends.communicator import Communicator
from tfpar.backends.joining import communicator
from tfpar.engine import parts
from tfpar.graph import initial_values

_MOST_ELEMENTS_AT_ONCE = 1 << 18  # an initial value up to this size is quicker to compute whole than to trace
_KEPT_ARGUMENTS = ("trainable", "name", "dtype", "shape", "synchronization", "aggregation")
Arguments = dict[str, Any]  # those of a variable creator


@contextlib.contextmanager
def sharded() -> Iterator[None]:
    """The weights that are created in the block exist only in parts, and start as they would on one device.

    Every worker runs the block. Use the model through `fit`, `evaluate`, `predict`, `Loop` and `save`. Vectors of
    under 4096 elements stay whole, and so does everything in a job of one replica.
    """
    job = communicator()
    if job.num_replicas == 1:
        yield
        return
    with job.together("tfpar.sharded"), creating(functools.partial(_initialized, job)):
        yield


def creating(make: Callable[[Arguments], tf.Variable]) -> contextlib.AbstractContextManager[None]:
    """In the block, `make` creates the variables that are worth dividing."""

    def creator(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        if not _is_worth_dividing(arguments):
            return create(**arguments)
        with tf.init_scope():
            return make(arguments)

    return tf.variable_creator_scope(creator)


def unread(job: Communicator | None, arguments: Arguments) -> tf.Variable:
    """A variable that is expected to get its value from a file, so that its initializer is not even looked at."""
    rows = functools.cache(lambda: _by_rows(arguments) or _whole(arguments))
    return _without_memory(arguments, lambda start, stop: rows()(start, stop), job)


def put_off(arguments: Arguments, lasting_in: Communicator | None) -> tf.Variable | None:
    """An optimizer's variable that takes no memory yet; None unless it starts the same on every worker."""
    with tf.init_scope():
        rows = _by_rows(arguments) if callable(arguments["initial_value"]) else None
        return _without_memory(arguments, rows, lasting_in) if rows else None


def _is_worth_dividing(arguments: Arguments) -> bool:
    shape, dtype = tf.TensorShape(arguments.get("shape")), arguments.get("dtype")
    if (
        not callable(arguments["initial_value"])
        or not shape.num_elements()
        or isinstance(_private.variable_owner(), keras.Metric)
    ):
        return False
    is_matrix = shape.rank > 1 and arguments["trainable"]
    return (
        dtype is not None
        and tf.as_dtype(dtype).is_floating
        and (is_matrix or shape.num_elements() >= parts.LEAST_ELEMENTS)
    )


def _initialized(job: Communicator, arguments: Arguments) -> tf.Variable:
    shape = tf.TensorShape(arguments["shape"])
    job.require_same("a weight in parts", {"the shape of a weight": shape.as_list()})
    if shape.num_elements() > _MOST_ELEMENTS_AT_ONCE and (rows := _by_rows(arguments, job.rank, job.exchange)):
        return _without_memory(arguments, rows, job)
    whole = _whole(arguments)  # on every worker, since it may move a generator on

    def chiefs(start: int, stop: int) -> Any:
        return job.exchange("an initial value", whole(start, stop) if job.is_chief else None)[0]

    variable = _without_memory(arguments, chiefs, job)
    parts.fill(job, variable, None, chiefs, is_collective=True)
    return variable


def _by_rows(arguments: Arguments, *job: Any) -> parts.Rows | None:
    """An initializer that must be called again finds Python's and NumPy's generators as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    rows = None
    with contextlib.suppress(TypeError, AttributeError, NotImplementedError):  # it looks at a tensor's values
        rows = initial_values.by_rows(arguments["initial_value"], tf.TensorShape(arguments["shape"]), *job)
    if rows is None:
        random.setstate(python)
        np.random.set_state(numpy)
    return rows


def _whole(arguments: Arguments) -> parts.Rows:
    value = tf.convert_to_tensor(arguments["initial_value"](), arguments["dtype"])
    return lambda start, stop: np.asarray(tf.ensure_shape(value, arguments["shape"]))[start:stop]


def _without_memory(arguments: Arguments, rows: parts.Rows, lasting_in: Communicator | None) -> tf.Variable:
    kept = {name: arguments[name] for name in _KEPT_ARGUMENTS}
    return parts.without_memory(rows, lasting_in, **kept | {"dtype": tf.as_dtype(kept["dtype"])})
