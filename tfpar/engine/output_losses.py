"""Weights each output's own loss in History as Keras does, which depends on what Keras's trace knows of the batch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfpar import _private
from tfpar.data.shares import count_rows
from tfpar.engine import hooks


def weighting_like_keras(layers: list[keras.Layer], batch: Any, first_rows: tf.Variable) -> Iterator[hooks.Hook]:
    """`first_rows` is zero, or the size of the first batch that the step has met."""
    for model in (layer for layer in layers if isinstance(layer, keras.Model)):
        for tracker in _private.output_loss_trackers(model):
            yield hooks.wrapping(tracker, "update_state", functools.partial(_update, model, batch, first_rows))


def _update(
    model: keras.Model, batch: Any, first_rows: tf.Variable, original: Callable[..., Any], values: Any, **_: Any
) -> Any:
    """Keras weights a batch by its size only where its trace knows the size, and otherwise by one.

    The trace knows it for batches like the first, unless several steps run in one call.
    """
    if model.steps_per_execution > 1:
        return original(values)
    rows = tf.cast(count_rows(batch), tf.float32)
    first = tf.where(first_rows > 0, first_rows, rows)
    first_rows.assign(first)
    return original(values, tf.where(rows == first, first, 1.0))
