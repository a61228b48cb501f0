"""The loss and the optimizer."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import ops, optimizers
from tfpar.recipes.classifier.datasets import Data
from tfpar.recipes.classifier.settings import Settings

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
_NOT_DECAYED = ("bias", "gamma", "beta")
_RARE_MARGIN = 3.0  # a class of n images must win by this over the root of n, since few images are soon memorised
_HEAD_RATE = 1e-3  # the least for a new head, however slowly the backbone must change


def make_loss(settings: Settings, data: Data) -> Loss:
    """Cross-entropy of each image, against smoothed labels.

    To balance the classes, training multiplies each one's probability by its frequency (logit adjustment). The model
    itself then learns probabilities for classes that are equally common.
    """
    classes, smoothing = len(data.class_names), settings.label_smoothing
    counts = np.bincount(data.train.labels, minlength=classes).clip(1) if settings.balance else np.ones(classes)
    weights = counts * np.exp(-_RARE_MARGIN / np.sqrt(counts))
    prior = (weights / weights.sum()).astype("float32")

    def loss(labels: tf.Tensor, probabilities: tf.Tensor) -> tf.Tensor:
        if data.is_multi_label:
            return keras.losses.binary_crossentropy(labels, probabilities, label_smoothing=smoothing)
        targets = labels if len(labels.shape) == 2 else ops.one_hot(ops.cast(labels, "int32"), classes)
        if not settings.balance:
            return keras.losses.categorical_crossentropy(targets, probabilities, label_smoothing=smoothing)
        # Spread evenly, the smoothing would outweigh a rare class's own images.
        return keras.losses.categorical_crossentropy(
            (1 - smoothing) * targets + smoothing * prior, probabilities * prior
        )

    return loss


def make_optimizer(settings: Settings, model: keras.Model, steps: int) -> keras.Optimizer:
    warmup = int(settings.warmup * steps)
    rate = optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=settings.learning_rate, warmup_steps=warmup
    )
    kind = {"adamw": optimizers.AdamW, "lamb": optimizers.Lamb, "muon": Muon}[settings.optimizer]
    averaging = {"use_ema": True, "ema_momentum": max(0.0, 1 - 10 / steps)} if settings.ema else {}
    if settings.layer_decay < 1:
        optimizer = _with_rates(kind, _rates_by_depth(model, settings), settings.weight_decay)(rate, **averaging)
    else:
        optimizer = kind(rate, weight_decay=settings.weight_decay, **averaging)
        optimizer.exclude_from_weight_decay(var_names=list(_NOT_DECAYED))
    return optimizers.LossScaleOptimizer(optimizer) if settings.precision == "mixed_float16" else optimizer


class Muon(optimizers.AdamW):
    """Orthogonalises the momentum of each convolution's kernel, for which Keras's own Muon falls back on AdamW."""

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            kernels = [each for each in variables if len(each.shape) == 4]
            self._places = {str(id(each.value)): place for place, each in enumerate(kernels)}
            self._kernel_momentums = [self.add_variable_from_reference(each, "muon") for each in kernels]

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        if len(variable.shape) != 4:
            super().update_step(gradient, variable, learning_rate)
            return
        slot = self._kernel_momentums[self._places[str(id(variable))]]
        self.assign(slot, momentum := self.beta_1 * slot + gradient)
        x = tf.reshape(gradient + self.beta_1 * momentum, [-1, variable.shape[-1]])
        x /= tf.norm(x) + 1e-7
        for _ in range(4):  # Newton-Schulz, with the coefficients of Muon's authors
            gram = tf.matmul(x, x, transpose_a=True)
            x = 3.4445 * x + x @ (2.0315 * gram @ gram - 4.775 * gram)
        size = 0.2 * max(x.shape) ** 0.5  # that of AdamW's steps
        self.assign_sub(variable, learning_rate * size * tf.reshape(x, variable.shape))


def _rates_by_depth(model: keras.Model, settings: Settings) -> list[tuple[keras.Variable, float]]:
    """Each weight's fraction of the learning rate. It rises geometrically from the first kernel to the last."""
    head = model.layers[-1].trainable_weights
    body = model.trainable_weights[: -len(head)]
    depths = np.cumsum([each.name == "kernel" for each in body]).clip(1) - 1
    fractions = settings.layer_decay ** (1 - depths / max([1, *depths]))
    of_head = max(1.0, _HEAD_RATE / settings.learning_rate) if settings.pretrained and settings.learning_rate else 1.0
    return [*zip(body, fractions.tolist(), strict=True), *((each, of_head) for each in head)]


def _with_rates(
    kind: type[keras.Optimizer], rates: list[tuple[keras.Variable, float]], decay: float
) -> Callable[..., keras.Optimizer]:
    """Keras's own weight decay would ignore a weight's rate, so this one takes its place."""
    found = {id(weight.value): (rate, len(weight.shape) > 1 and weight.name == "kernel") for weight, rate in rates}

    class LayerwiseOptimizer(kind):
        def __init__(self, rate: optimizers.schedules.LearningRateSchedule, **options: object) -> None:
            super().__init__(rate, weight_decay=0.0, **options)
            self.weight_decay = None  # AdamW refuses to be made with None

        def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
            fraction, is_decayed = found[id(variable)]
            if is_decayed:
                self.assign_sub(variable, variable * (decay * fraction * learning_rate))
            super().update_step(gradient, variable, fraction * learning_rate)

    return LayerwiseOptimizer
