"""What the `fit` recipe and the custom loop share: model, optimizer and loss."""

import dataclasses
from collections.abc import Callable

import keras
import tensorflow as tf
from keras import ops, optimizers
from tfpar.recipes import datasets, networks
from tfpar.recipes.datasets import Data
from tfpar.recipes.settings import Settings, requested

import tfpar

_FRESH_KERNEL = 0.035  # the standard deviation of one that has just been initialised


def prepare() -> tuple[Data, Settings, keras.Model]:
    """The data, settings and untrained model that the flags ask for, or that a resumed run had."""
    given = requested()
    networks.require_known(str(given.get("model") or "small_cnn"))
    data, settings = datasets.load(given)
    if settings.pretrained and settings.model not in networks.RESNETS:
        fix = "Pass --model=resnet18 or resnet50."
        raise ValueError(f"--pretrained loads ResNet weights, which {settings.model} cannot use. {fix}")
    keras.utils.set_random_seed(settings.seed)
    keras.config.set_dtype_policy(settings.precision)
    model = networks.build(settings, data.channels, len(data.class_names))
    keras.config.set_dtype_policy("float32")
    if settings.pretrained:
        job = tfpar.init()  # training starts from the chief's weights
        size = job.broadcast(networks.load_pretrained(model, settings.pretrained) if job.is_chief else 0.0)
        if "learning_rate" not in given and settings.optimizer == "adamw":
            # Adam's steps ignore the size of a weight, and BatchNorm makes only their ratio count.
            rate = round(settings.learning_rate * size / _FRESH_KERNEL, 5)
            settings = dataclasses.replace(settings, learning_rate=rate)
    return data, settings, model


def make_optimizer(settings: Settings, data: Data) -> keras.Optimizer:
    steps, peak = settings.epochs * len(data.train), settings.learning_rate
    warmup = int(settings.warmup * steps)
    rate = optimizers.schedules.CosineDecay(0.0, steps - warmup, warmup_target=peak, warmup_steps=warmup)
    kind = optimizers.Lamb if settings.optimizer == "lamb" else optimizers.AdamW
    optimizer = kind(rate, weight_decay=settings.weight_decay)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return optimizers.LossScaleOptimizer(optimizer) if settings.precision == "mixed_float16" else optimizer


def make_loss(settings: Settings) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """Cross-entropy of each image, against smoothed labels."""

    def loss(labels: tf.Tensor, probabilities: tf.Tensor) -> tf.Tensor:
        targets = ops.one_hot(ops.cast(labels, "int32"), probabilities.shape[-1])
        return keras.losses.categorical_crossentropy(targets, probabilities, label_smoothing=settings.label_smoothing)

    return loss
