"""Creates sharded variables, with the initial values of one device."""

import contextlib
import functools
import itertools
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends.communicator import Communicator
from tfpar.compiler.weight_sharding import initial_values
from tfpar.runtime.variables import sharding

_MOST_ELEMENTS_AT_ONCE = 1 << 18  # an initial value up to this size is quicker to compute in full than to trace
Arguments = dict[str, Any]  # those of a variable creator


@contextlib.contextmanager
def expecting_shards(call: str) -> Iterator[None]:
    """Refuses a block that neither makes nor uses a sharded variable, or warns if it did other work."""
    events: set[str] = set()
    with sharding.recording(events):
        yield
    if "sharded variable" in events:
        return
    problem = (
        f"{call} has sharded nothing, since no matrix and no vector of {sharding.LEAST_ELEMENTS} elements was created. "
        "The model must be built by then: start it with keras.Input, or call it on one."
    )
    if not events:
        raise ValueError(problem)
    warnings.warn(problem, stacklevel=5)


def creating(make: Callable[[Arguments, int], tf.Variable]) -> contextlib.AbstractContextManager[None]:
    """In the block, `make` creates the variables that are worth sharding, and is told each one's number."""
    numbers = itertools.count()

    def creator(create: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
        if not _may_be_sharded(arguments):
            return create(**arguments)
        with tf.init_scope():
            arguments = _with_shape(arguments)
            if _is_worth_sharding(arguments):
                return make(arguments, next(numbers))
        if arguments["trainable"] is not False:
            sharding.note("small weight")
        return create(**arguments)

    return tf.variable_creator_scope(creator)


def unread(job: Communicator | None, arguments: Arguments, number: int) -> tf.Variable:
    """A variable that is expected to get its value from a file, so that its initializer is not even looked at."""
    rows = functools.cache(lambda: _by_rows(arguments) or _in_full(arguments))
    return sharding.without_memory(arguments, lambda start, stop: rows()(start, stop), job, number)


def defer(arguments: Arguments, lasting_in: Communicator | None) -> tf.Variable | None:
    """An optimizer's variable that takes no memory yet; None unless it starts the same on every worker."""
    if not callable(arguments["initial_value"]):
        return None
    with tf.init_scope():
        arguments = _with_shape(arguments)
        rows = _by_rows(arguments)
        return sharding.without_memory(arguments, rows, lasting_in, None) if rows else None


def _may_be_sharded(arguments: Arguments) -> bool:
    """Metrics are replicated, and so are statistics from which a layer derives constants, as Normalization does."""
    owner, value, shape = _private.variable_owner(), arguments["initial_value"], arguments["shape"]
    if isinstance(owner, keras.Metric) or hasattr(owner, "finalize_state"):
        return False
    if shape is not None and not tf.TensorShape(shape).is_fully_defined():
        return False
    return callable(value) or (value is not None and arguments["trainable"] is not False and tf.executing_eagerly())


def _with_shape(arguments: Arguments) -> Arguments:
    """Where neither the caller nor Keras tells the shape, the initial value is computed in full to find it."""
    value, shape, dtype = arguments["initial_value"], arguments["shape"], arguments["dtype"]
    if callable(value) and shape is None:
        shape = _private.initial_shape(value)
    if not callable(value) or shape is None or dtype is None:
        tensor = tf.convert_to_tensor(value() if callable(value) else value, dtype)
        value, shape, dtype = tensor, tensor.shape, tensor.dtype
    return arguments | {"initial_value": value, "shape": tf.TensorShape(shape), "dtype": tf.as_dtype(dtype)}


def _is_worth_sharding(arguments: Arguments) -> bool:
    size = arguments["shape"].num_elements()
    is_matrix = arguments["shape"].rank > 1 and arguments["trainable"] is not False
    return bool(arguments["dtype"].is_floating and size and (is_matrix or size >= sharding.LEAST_ELEMENTS))


def initialized(job: Communicator, arguments: Arguments, number: int) -> tf.Variable:
    """A variable of `tfpar.sharded()`."""
    shape = arguments["shape"]
    job.require_same("a sharded weight", {"the shape of a weight": shape.as_list()})
    if shape.num_elements() > _MOST_ELEMENTS_AT_ONCE and (rows := _by_rows(arguments, job)):
        return sharding.without_memory(arguments, rows, job, number)
    chiefs = sharding.from_chief(job, _in_full(arguments))  # computed on every worker, since it may move a generator on
    variable = sharding.without_memory(arguments, chiefs, job, number)
    sharding.fill(job, variable, None, chiefs, is_collective=True)
    return variable


def _by_rows(arguments: Arguments, job: Communicator | None = None) -> sharding.Rows | None:
    """None if the initializer cannot run by rows. Python's and NumPy's generators are then as they were."""
    if not callable(arguments["initial_value"]):
        return None
    python, numpy = random.getstate(), np.random.get_state()
    rows, rank, exchange = None, job.rank if job else 0, job.exchange if job else None
    with contextlib.suppress(TypeError, ValueError, AttributeError, NotImplementedError):  # it looks at values
        rows = initial_values.by_rows(arguments["initial_value"], arguments["shape"], rank, exchange)
    if rows is None:
        random.setstate(python)
        np.random.set_state(numpy)
    return rows


def _in_full(arguments: Arguments) -> sharding.Rows:
    initial = arguments["initial_value"]
    value = tf.convert_to_tensor(initial() if callable(initial) else initial, arguments["dtype"])
    return lambda start, stop: np.asarray(tf.ensure_shape(value, arguments["shape"]))[start:stop]
