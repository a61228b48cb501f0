"""Applies a keras-hub task's preprocessor where the task's own `fit` cannot: to pipelines, and in `explain`."""

import inspect

import keras
import tensorflow as tf

from tfpar.data.pipelines import pipeline
from tfpar.training import models


def preprocesses(model: object, method: str = "fit") -> bool:
    """Whether that method is keras-hub's, which does nothing else before it calls Keras's."""
    return hasattr(model, "preprocess_samples") and getattr(type(model), method).__module__.startswith("keras_hub.")


def preprocessed(model: keras.Model, data: object, batch_size: int | None) -> object:
    """Global batches, as the task's own methods would make them."""
    if isinstance(data, pipeline.Pipeline):
        return pipeline.followed_by(data, model.preprocess_samples)
    if isinstance(data, tf.data.Dataset):
        return data.map(model.preprocess_samples)
    return tf.data.Dataset.from_tensor_slices(data).batch(batch_size or 32).map(model.preprocess_samples)


def preprocess_arguments(model: keras.Model, call: inspect.BoundArguments) -> None:
    given = call.arguments
    data = models.pack(given.get("x"), given.pop("y", None), given.pop("sample_weight", None))
    given["x"] = preprocessed(model, data, given.get("batch_size"))
    if given.get("validation_data") is not None:
        size = given.get("validation_batch_size") or given.get("batch_size")
        given["validation_data"] = preprocessed(model, given["validation_data"], size)
