"""Joins a network and a head to a model that takes pixels from 0 to 255, and gives probabilities."""

import math

import keras
import numpy as np
from tfpar.recipes.classifier import networks
from tfpar.recipes.classifier.backbones import Backbone
from tfpar.recipes.classifier.datasets import Data
from tfpar.recipes.classifier.settings import Settings

_MOST_ROUNDING = 0.1  # bfloat16 changes the features of DINOv2 by 0.07, and costs it no accuracy
_SHRINKAGE = 0.9  # of the features' covariance, towards a multiple of the identity
_WIDEST = 8192  # features, whose covariance then takes 0.5 GB
_MARGIN = 4.0  # of a class's mean logit over the others' in a new head


def with_head(network: keras.Model, settings: Settings, data: Data) -> keras.Model:
    return keras.Model(network.input, head(settings, data)(network.output))


def features(settings: Settings, data: Data, backbone: Backbone | None, precision: str) -> keras.Model:
    images = keras.Input((settings.image_size, settings.image_size, data.channels), name="image")
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision)
    try:
        x = backbone.features(images) if backbone else networks.untrained(images, settings.model)
    finally:
        keras.config.set_dtype_policy(before)
    network = keras.Model(images, x)
    for layer in networks.layers_in(network):
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = not settings.freeze_batch_norm
    return network


def bears_mixed_precision(settings: Settings, data: Data, backbone: Backbone) -> bool:
    """Whether it keeps the backbone's features. In bfloat16, those of timm's MobileNetV3 are off by their own size."""
    pictures = data.test.pictures(np.arange(min(4, len(data.test.labels))), settings.image_size)
    images = np.stack([pixels for _, pixels in pictures])
    exact, mixed = (
        np.asarray(features(settings, data, backbone, each)(images), "float32")
        for each in ("float32", settings.precision)
    )
    return bool(np.linalg.norm(mixed - exact) <= _MOST_ROUNDING * np.linalg.norm(exact))


def head(settings: Settings, data: Data) -> keras.layers.Dense:
    """After a backbone it is not random, since its first gradients would then disturb the features."""
    options: dict[str, object] = {"kernel_initializer": "zeros"} if settings.pretrained else {}
    if data.is_multi_label:  # it starts with the answer "mostly no"
        rate = float(data.train.labels.mean().clip(1e-4, 0.5))
        options["bias_initializer"] = keras.initializers.Constant(math.log(rate / (1 - rate)))
    activation = "sigmoid" if data.is_multi_label else "softmax"
    return keras.layers.Dense(len(data.class_names), activation, dtype="float32", name="classifier", **options)


def discriminant(features: np.ndarray, labels: np.ndarray, classes: int) -> list[np.ndarray]:
    """A head's first kernel and bias, by linear discriminant analysis, which needs only a few images of each class."""
    counts, width = np.bincount(labels, minlength=classes).clip(1), features.shape[1]
    if width > _WIDEST:
        return [np.zeros((width, classes)), np.zeros(classes)]
    np.add.at(means := np.zeros((classes, width)), labels, features)
    means /= counts[:, None]
    deviations = features - means.astype("float32")[labels]
    covariance = deviations.T @ deviations / len(labels)
    shrunk = (1 - _SHRINKAGE) * covariance + _SHRINKAGE * (covariance.diagonal().mean() + 1e-9) * np.eye(width)
    centre = means.mean(0)
    kernel = np.linalg.solve(shrunk, (means - centre).T)
    distances = np.einsum("cf,fc->c", means - centre, kernel)
    # The noise in the mean of few images makes it seem further from all others than it is.
    noise = np.trace(np.linalg.solve(shrunk, covariance)) / counts
    scale = _MARGIN / max(distances.mean(), 1e-9)
    return [scale * kernel, scale * ((noise - distances) / 2 - centre @ kernel)]
