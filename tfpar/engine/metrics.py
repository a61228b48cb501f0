"""Makes metrics read as on one device. Most are sums over rows and need nothing until they are read."""

import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.engine import hooks
from tfpar.engine.inventory import Inventory, is_from_keras, needs_whole_batch
from tfpar.engine.losses import gather_nest
from tfpar.engine.replica import Replica, acting_as, over, times

Method = Callable[..., Any]


def metric_hooks(inventory: Inventory, divided: bool, first_rows: tf.Variable) -> Iterator[hooks.Hook]:
    """`first_rows` is zero, or the size of the first batch that the step has met."""
    special: dict[int, Method] = {}
    for model in inventory.layers:
        if isinstance(model, keras.Model):
            by_output = _private.output_loss_trackers(model)
            special |= {id(each): functools.partial(_output_loss, model, first_rows) for each in by_output}
    for metric in inventory.metrics:
        yield hooks.on_replicas(metric, "result", functools.partial(_noted_result, metric))
        update = special.get(id(metric)) or (_update_for(metric) if divided else None)
        if update:
            yield hooks.on_replicas(metric, "update_state", update)


def _update_for(metric: keras.Metric) -> Method | None:
    if needs_whole_batch(metric):
        return _on_whole_batch
    if type(metric).update_state is keras.metrics.Mean.update_state:
        return _mean
    if type(metric).update_state is keras.metrics.MeanMetricWrapper.update_state:
        function, keywords = _private.wrapped_metric_function(metric)
        if not is_from_keras(function) or isinstance(function, keras.Loss):
            return functools.partial(_users_function, functools.partial(function, **keywords))
    return None


def _noted_result(metric: keras.Metric, replica: Replica, original: Method) -> Any:
    """Notes which tensors are a metric's result, so that logs can show the global one instead."""
    result = original()
    for position, tensor in enumerate(tf.nest.flatten(result)):
        replica.metric_results.setdefault(id(tensor), (tensor, metric, position))
    return result


def _on_whole_batch(replica: Replica, original: Method, *args: Any, **kwargs: Any) -> Any:
    def update(replica: Replica, values: Any) -> Any:
        args, kwargs = gather_nest(replica, values)
        with acting_as(None):
            return original(*args, **kwargs)

    return replica.with_all_rows(update, (args, kwargs))


def _mean(replica: Replica, original: Method, values: Any, sample_weight: Any = None) -> Any:
    """A scalar stands for a whole batch, which counts once however many replicas it has."""
    scalar = not len(values.shape if hasattr(values, "shape") else np.shape(values))
    if isinstance(sample_weight, numbers.Real):
        sample_weight = float(sample_weight) * replica.share
    elif sample_weight is None and scalar:
        sample_weight = replica.share
    if scalar and replica.options.reduction == "sum":
        values = over(tf.cast(values, tf.float32), replica.share)
    return original(values, sample_weight)


def _output_loss(
    model: keras.Model,
    first_rows: tf.Variable,
    replica: Replica,
    original: Method,
    values: Any,
    sample_weight: Any = None,
) -> Any:
    """Keras weights a batch by its size only where its trace knows the size, and otherwise by one.

    The trace knows it for batches like the first, unless several steps run in one call.
    """
    if tf.executing_eagerly():
        weight = replica.total
    elif model.steps_per_execution > 1:
        weight = tf.constant(1.0)
    else:
        first = tf.where(first_rows > 0, first_rows, replica.total)
        first_rows.assign(first)
        weight = tf.where(replica.total == first, first, 1.0)
    if values.shape.rank:
        return original(values, weight * replica.share)
    return original(over(times(values, replica.weight), replica.share), weight * replica.share)


def _users_function(
    function: Method, replica: Replica, original: Method, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    """A function that returns one number for a batch, such as an F1 score, needs all of its rows."""

    def update(replica: Replica, values: Any) -> Any:
        y_true, y_pred, weights = gather_nest(replica, values)
        with acting_as(None):
            return original(y_true, y_pred, replica.share if weights is None else times(weights, replica.share))

    with acting_as(None):
        if tf.convert_to_tensor(function(y_true, y_pred)).shape.rank != 0:
            return original(y_true, y_pred, sample_weight)
    return replica.with_all_rows(update, (y_true, y_pred, sample_weight))
