"""`tfpar.verify` on one replica. programs/promises/verify.py has what needs several."""

import pickle
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import tfpar
from tfpar.diagnostics.oracle import Oracle
from tfpar.runtime.driver import Driver

_generator = np.random.default_rng(0)
X, Y = _generator.normal(size=(16, 6)).astype("float32"), _generator.normal(size=(16, 1)).astype("float32")
IMAGES = _generator.normal(size=(16, 16, 16, 3)).astype("float32")


class Faulty(layers.Layer):
    """Scales its gradient or its output in tfpar's graph alone, as a wrong kernel would."""

    def __init__(self, gradient=1.0, output=1.0):
        super().__init__()
        self.factors = gradient, output

    def call(self, x):
        gradient, output = self.factors if "tag." in tf.get_current_name_scope() else (1.0, 1.0)
        return tf.custom_gradient(lambda x: (x * output, lambda dy: dy * gradient))(x)

    def compute_output_shape(self, shape):
        return shape


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(1)
    yield
    keras.config.set_dtype_policy("float32")


def regressor(*middle, optimizer="adam", **settings):
    stack = [layers.Dense(8, "tanh", name="first"), *middle, layers.Dense(1, name="head")]
    model = keras.Sequential([keras.Input((6,)), *stack])
    model.compile(optimizer, "mse", **settings)
    return model


def residual(fault):
    """The gradient of the bias before BatchNorm is nothing but rounding, and Adam blows that up."""
    images = keras.Input((16, 16, 3))
    maps = fault(layers.Conv2D(8, 3, padding="same", name="stem")(images))
    branch = layers.BatchNormalization(name="norm")(layers.Conv2D(8, 3, padding="same", name="branch")(maps))
    pooled = layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(layers.ReLU()(maps + branch)))
    model = keras.Model(images, layers.Dense(1, name="head", dtype="float32")(pooled))
    model.compile("adam", "mse", jit_compile=keras.config.dtype_policy().name == "mixed_bfloat16")
    return model


def differing(model, *data, **options):
    with pytest.raises(tfpar.VerificationError) as raised:
        tfpar.verify(model, *data, **options)
    return raised.value


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16"])
def test_a_scaled_gradient_is_told_from_rounding_under_adam(policy):
    keras.config.set_dtype_policy(policy)
    error = differing(residual(Faulty(gradient=0.6)), IMAGES, 100 * Y)  # float16 overflows at the first loss scale
    assert error.layers == ("stem",) and "stem/" in str(error)
    assert pickle.loads(pickle.dumps(error)).layers == error.layers


def test_the_step_is_the_one_that_fit_would_run():
    model = regressor(layers.Dropout(0.5), jit_compile=True, metrics=["mae"])
    found = tfpar.verify(model, X, Y > 0, 8, class_weight={0: 3.0}, epochs=9, verbose=2)
    assert (found.xla, found.layers, found.unchecked, found.batch_size) == ("model", ("first", "head"), (), 8)
    assert found.difference < 1e-3 and "2 layer(s) were checked" in str(found)


def test_nan_is_a_difference_unless_keras_has_it_too():
    assert "NaN or infinite" in str(differing(regressor(Faulty(gradient=np.nan), optimizer="sgd"), X, Y))
    with pytest.raises(ValueError, match="Plain Keras's own step leaves NaN"):
        tfpar.verify(regressor(), X * np.nan, Y)


def test_logs_and_metrics_are_compared():
    layer, mean = Faulty(output=1.01), keras.metrics.Mean(name="seen")
    loop = tfpar.Loop(lambda x: (mean(layer(x * x)), {"largest": tf.reduce_max(layer(x))})[1], [layer, mean])
    error = differing(loop, X)
    assert error.layers == () and "seen/total" in str(error) and "logs/largest" in str(error)


def test_steps_that_train_nothing_at_first_are_followed_to_an_update():
    warm_up = optimizers.schedules.CosineDecay(0.0, 9, warmup_target=0.1, warmup_steps=100)
    assert differing(regressor(Faulty(gradient=0.6), optimizer=optimizers.SGD(warm_up)), X, Y).layers == ("first",)

    class WrongUpdate(optimizers.SGD):
        def update_step(self, gradient, variable, rate):
            self.assign_sub(variable, gradient * rate * (2 if "tag." in tf.get_current_name_scope() else 1))

    assert differing(regressor(optimizer=WrongUpdate(gradient_accumulation_steps=3)), X, Y).layers == ("first", "head")


def test_what_was_not_checked_is_said():
    with pytest.raises(ValueError, match="changes no weight"):
        tfpar.verify(regressor(optimizer=optimizers.SGD(0.0)), X, Y)
    with pytest.warns(UserWarning, match="training of first was not checked"):
        found = tfpar.verify(regressor(layers.Rescaling(0.0, 1.0), optimizer="sgd"), X, Y)
    assert (found.layers, found.unchecked) == (("head",), ("first",))


def test_a_gan_that_draws_with_tf_random_needs_a_seed(tmp_path):
    maker, judge = (keras.Sequential([layers.Dense(size, name="only")], name=f"net{size}") for size in (6, 1))
    pairs = [(maker, optimizers.SGD(), 1), (judge, optimizers.RMSprop(), -1)]

    def step(real):
        for net, optimizer, sign in pairs:
            with tf.GradientTape() as tape:
                gap = sign * tf.reduce_mean(tf.tanh(judge(real)) - tf.tanh(judge(maker(tf.random.normal([16, 2])))))
            optimizer.apply(tape.gradient(gap, net.trainable_weights), net.trainable_weights)
        return gap

    loop = tfpar.Loop(step, [each[:2] for each in pairs], checkpoint_dir=tmp_path / "run", checkpoint_every=1)
    assert tfpar.verify(loop, iter([X])).layers == ("net6/only", "net1/only")
    assert not maker.built and not list(tmp_path.glob("run/*"))
    tf.random.set_seed(None)
    with pytest.raises(ValueError, match=r"without a seed.*set_random_seed"):
        tfpar.verify(loop, X)


@pytest.mark.slow
def test_training_afterwards_is_as_without_it_also_after_an_exception(monkeypatch):
    class Noisy(layers.Layer):
        def call(self, x):
            return x + keras.random.normal([8])

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    def train(verifies):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(3)
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(16).batch(8)
        model = keras.Sequential([layers.Dense(8), Noisy(), layers.Dropout(0.5), layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"])
        if verifies:
            tfpar.verify(model, data)
            assert not (model.built or model.optimizer.built or model.train_function or hasattr(model, "history"))
        first = tfpar.fit(model, data, verbose=0)
        if verifies:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Driver, "run", interrupted)
                tfpar.verify(model, data)
        assert model.history is first
        metrics, second = model.get_metrics_result(), tfpar.fit(model, data, verbose=0).history
        values = [(each.path, each.numpy()) for each in [*model.variables, *model.optimizer.variables]]
        return first.history, metrics, second, values, random.random(), np.random.random()

    run = Driver.run
    np.testing.assert_equal(train(True), train(False))


def test_a_batch_that_one_device_cannot_hold(monkeypatch):
    def exhausted(*_):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM")

    monkeypatch.setattr(Oracle, "_traced", exhausted)
    with pytest.raises(ValueError, match=r"does not fit.*smaller batch_size"):
        tfpar.verify(regressor(), X, Y)


def test_what_is_refused():
    with pytest.raises(ValueError, match=r"With micro_batch_size, BatchNorm.*by design"):
        tfpar.verify(regressor(layers.BatchNormalization()), X, Y, micro_batch_size=4)
    with pytest.raises(TypeError, match="no option 'shards'"):
        tfpar.verify(regressor(), X, Y, shards="all")
    with pytest.raises(ValueError, match="Remove run_eagerly"):
        tfpar.verify(regressor(run_eagerly=True), X, Y)
    with pytest.raises(ValueError, match="The data is empty"):
        tfpar.verify(regressor(), iter([]))
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    with pytest.raises(ValueError, match="no variable"):
        tfpar.verify(tfpar.Loop(lambda x: table.insert(np.int64(1), tf.reduce_sum(x))), X)
    assert table.size() == 0
