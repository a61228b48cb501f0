"""What the `fit` recipe and the custom loop share: model, optimizer and loss."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
from absl import flags
from keras import ops
from tfpar.recipes import datasets, networks, pretrained
from tfpar.recipes.datasets import Data
from tfpar.recipes.settings import Settings

import tfpar

_FRESH_KERNEL = 0.035  # the standard deviation of one that has just been initialised


def prepare() -> tuple[Data, Settings, keras.Model]:
    """The data, settings and untrained model that the flags ask for."""
    networks.require_known(flags.FLAGS.model or "small_cnn")
    data, settings = datasets.load()
    if settings.pretrained and settings.model not in networks.RESNETS:
        raise ValueError(
            f"--pretrained loads ResNet weights, which {settings.model} cannot use. Pass --model=resnet18 or resnet50."
        )
    keras.utils.set_random_seed(settings.seed)
    keras.config.set_dtype_policy(settings.precision)
    model = networks.build(settings, data.channels, len(data.class_names))
    keras.config.set_dtype_policy("float32")
    if settings.pretrained:
        job = tfpar.init()  # training starts from the chief's weights
        size = job.broadcast(pretrained.load(model, settings.pretrained) if job.is_chief else 0.0)
        if flags.FLAGS.learning_rate is None and settings.optimizer == "adamw":
            # Adam's steps ignore the size of a weight, and BatchNorm makes only their ratio count.
            settings = dataclasses.replace(
                settings, learning_rate=round(settings.learning_rate * size / _FRESH_KERNEL, 5)
            )
    return data, settings, model


def make_optimizer(settings: Settings, data: Data) -> keras.Optimizer:
    steps = settings.epochs * len(data.train)
    warmup = int(settings.warmup * steps)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=settings.learning_rate, warmup_steps=warmup
    )
    kind = keras.optimizers.Lamb if settings.optimizer == "lamb" else keras.optimizers.AdamW
    optimizer = kind(rate, weight_decay=settings.weight_decay)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return keras.optimizers.LossScaleOptimizer(optimizer) if settings.precision == "mixed_float16" else optimizer


def make_loss(settings: Settings) -> Callable[[Any, Any], Any]:
    """Cross-entropy of each image, against smoothed labels."""

    def loss(labels: Any, probabilities: Any) -> Any:
        targets = ops.one_hot(ops.cast(labels, "int32"), probabilities.shape[-1])
        return keras.losses.categorical_crossentropy(targets, probabilities, label_smoothing=settings.label_smoothing)

    return loss
