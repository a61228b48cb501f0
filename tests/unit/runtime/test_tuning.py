"""The tuner takes a config only for a step whose results it has kept."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfpar
from tfpar.runtime import program
from tfpar.runtime.tuning import autotuner

X = np.random.RandomState(0).randn(48, 4).astype("float32")
HARMLESS, HARMFUL = 1.1, 1000.0


class Overflowing(layers.Layer):
    """Drops what overflows. XLA turns infinity times a mask's zero into zero, and so drops nothing."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def call(self, x):
        return tf.where(tf.math.is_finite(tf.exp(x * self.scale) * tf.cast(x < 0, x.dtype)), x, 0.0)


@pytest.fixture
def train(monkeypatch):
    """Makes trials free, and the whole step's XLA their winner. Gives the config of each step that has trained."""

    def advance(self, *arguments):
        used.append(self.config.xla)
        return real(self, *arguments)

    def run(middle, optimizer="sgd", **options):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input((4,)), layers.Dense(8), *middle(), layers.Dense(1)])
        model.compile(optimizer, "mse")
        used.clear()
        tfpar.fit(model, X, X[:, :1], batch_size=12, epochs=2, shuffle=False, verbose=0, steps_per_call=1, **options)
        return list(used)

    real, used = program.Program.advance, []
    monkeypatch.setattr(program.Program, "advance", advance)
    monkeypatch.setattr(autotuner, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(autotuner.Autotuner, "expect", lambda self, *_: setattr(self, "_steps_to_come", 1e12))
    monkeypatch.setattr(autotuner.Autotuner, "_candidates", lambda *_: [program.CompileConfig("model")])
    monkeypatch.setattr(autotuner.Autotuner, "_compare", lambda *_: 0.5)
    return run


def scaled(scale):
    return lambda: [Overflowing(scale)]


def test_a_faster_config_with_other_results_is_neither_chosen_nor_remembered(train):
    for _ in range(2):
        assert set(train(scaled(HARMFUL))) == {"off"}


def test_a_winner_is_compared_again_for_a_step_with_other_constants(train):
    assert train(scaled(HARMLESS))[-1] == "model"
    assert set(train(scaled(HARMFUL))) == {"off"}
    assert set(train(scaled(2 * HARMLESS))) == {"model"}


@pytest.mark.parametrize(("scale", "resumed"), [(HARMLESS, "model"), (HARMFUL, "off")])
def test_a_checkpoints_config_is_compared_before_the_first_step(train, tmp_path, scale, resumed):
    class Stop(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == last:
                raise RuntimeError("planted")

    last, options = 1, {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 4, "callbacks": [Stop()]}
    with pytest.raises(RuntimeError, match="planted"):
        train(scaled(scale), xla="model", **options)
    last = None
    assert train(scaled(scale), **options) == [resumed] * 4


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_rounding_is_no_difference_although_adam_amplifies_it(train, dtype):
    """The gradient of a bias before BatchNorm is nothing but rounding."""

    def middle():
        return [layers.Dense(8, dtype=dtype), layers.BatchNormalization(dtype=dtype), layers.ReLU(dtype=dtype)]

    assert train(middle, "adam")[-1] == "model"
