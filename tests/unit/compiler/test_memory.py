"""recompute and micro-batches on one device. test_backends.py has their results on several."""

import functools
import sys

import keras
import loops
import numpy as np
import parity
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops
from parity import BATCH, dense, table
from processes import run

import tfpar
from tfpar.backends.job import communicator
from tfpar.runtime import memory

QUIET = {"batch_size": BATCH, "verbose": 0}


class Blocks(keras.Model):
    def __init__(self):
        super().__init__(name="model")
        self.blocks = [keras.Sequential([layers.Dense(8, "tanh") for _ in range(3)]) for _ in range(3)]
        self.head = layers.Dense(1)
        self.compile("sgd", "mse")

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def repeated_activations(model):
    ((_, driver),) = model.train_function.tfpar_drivers.values()
    names = [node.origin.name for node in driver.runner.program.step.graphs.step.walk() if node.type == "Tanh"]
    return len(names) - len(set(names))


@pytest.mark.parametrize(
    ("choose", "repeated"), [(lambda m: False, 0), (lambda m: "blocks", 6), (lambda m: [m.blocks[1]], 2)]
)
def test_named_layers_repeat_all_but_their_output(choose, repeated):
    model = Blocks()
    tfpar.fit(model, *table(), recompute=choose(model), **QUIET)
    assert repeated_activations(model) == repeated


def test_dense_layers_on_sequences_form_blocks_of_several():
    model = keras.Sequential([keras.Input((512, 8)), *(layers.Dense(8, "tanh") for _ in range(12))])
    model.compile("sgd", "mse")
    tfpar.fit(model, *[np.ones((2, 512, 8))] * 2, recompute=True, **QUIET)
    assert repeated_activations(model) >= 6


def test_convolutions_are_recomputed_to_the_same_weights():
    results = []
    for recompute in False, True:
        keras.utils.set_random_seed(0)
        stack = [layers.Conv2D(4, 3, padding="same", activation="tanh") for _ in range(9)]
        model = keras.Sequential([keras.Input((8, 8, 1)), *stack, layers.MaxPooling2D(8), layers.Flatten()])
        model.compile("sgd", "mse")
        tfpar.fit(model, np.random.rand(12, 8, 8, 1), np.ones((12, 4)), recompute=recompute, **QUIET)
        results.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    assert repeated_activations(model) >= 4
    np.testing.assert_allclose(*results, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recompute": ["blokcs"]}, "no such layer.*blocks"),
        ({"recompute": 3}, "list of layers"),
        ({"micro_batch_size": 0}, "from 1 up"),
        ({"micro_batch_size": "big"}, '"auto"'),
        ({"profile": "folder"}, "report.save"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        tfpar.fit(Blocks(), *table(), **QUIET, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"recompute": ["head"]}, "nothing to save"), ({"micro_batch_size": 2, "run_eagerly": True}, "no effect")],
)
def test_an_option_without_effect_says_so(options, message):
    with pytest.warns(UserWarning, match=message):
        tfpar.fit(Blocks(), *table(), **QUIET, **options)


def counting_step():
    count = tf.Variable(0, name="count")
    return lambda _: {"count": count.assign_add(1)}, [count], {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        loops.clipping_by_hand,
        loops.gan_with_a_conditional_update_and_a_target_network,
        loops.plain_variables_and_a_python_batch_length,
        counting_step,
    ],
)
def test_a_custom_step_in_micro_batches_gives_its_own_result(case):
    results = []
    for size in None, 3:
        keras.utils.set_random_seed(1)
        step, state, _ = case()
        logs = tfpar.Loop(step, state, micro_batch_size=size).run(table(), BATCH)
        weights = getattr(state[0], "weights", state[:1])
        results.append(np.concatenate([list(logs.values()), *(np.ravel(weight.numpy()) for weight in weights)]))
    np.testing.assert_allclose(*results, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: parity.scalar_loss_over_some_rows()[0],
        lambda: dense(layers.Dropout(0.4), layers.GaussianNoise(0.2)),
        lambda: dense(layers.BatchNormalization(synchronized=True)),
        lambda: dense(loss=lambda y, output: ops.mean((y - ops.mean(output)) ** 2)),
        lambda: dense(loss=lambda y, output: tf.reduce_sum(tf.boolean_mask(output, y > 0))),
        lambda: dense(loss=lambda y, output: ops.mean(output @ ops.transpose(y))),
    ],
)
def test_a_model_whose_rows_depend_on_each_other_trains_as_on_global_batches(make):
    results = []
    for fit in keras.Model.fit, functools.partial(tfpar.fit, micro_batch_size=3):
        keras.utils.set_random_seed(1)
        model = make()
        # Under Grappler, Keras's own weights for the last loss are off by 1e-4 in about one run of eight.
        model.run_eagerly = fit is keras.Model.fit
        fit(model, *table(), shuffle=False, **QUIET)
        results.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    np.testing.assert_allclose(*results, atol=2e-5)


def centring(turns):
    """A step whose rows depend on each other once in each turn."""
    weight = tf.Variable(1.0)

    def step(rows):
        for _ in turns():
            rows = tf.tanh(rows * weight - tf.reduce_mean(rows, name="centre"))
        weight.assign_add(tf.reduce_sum(rows**2) / 100)

    return step, weight


def test_a_loop_that_needs_all_rows_runs_on_the_global_batch():
    results = []
    for size in None, 2:
        step, weight = centring(lambda: tf.range(3))
        tfpar.Loop(step, [weight], micro_batch_size=size).run(table()[0], BATCH)
        results.append(weight.numpy())
    assert results[1] == pytest.approx(results[0]) != 1


def test_a_step_that_cannot_be_split_is_refused_untouched():
    step, weight = centring(lambda: range(70))
    with pytest.raises(ValueError, match=r"^This step cannot be split.*through the micro-batches 71 times"):
        tfpar.Loop(step, [weight], micro_batch_size=2).run(table()[0], BATCH)
    assert weight == 1


def test_micro_batches_are_even_and_cover_each_row_once():
    """BatchNorm normalises each micro-batch, so its outputs show where they end."""
    norm, outputs = layers.BatchNormalization(epsilon=1e-9), tf.Variable(tf.zeros(0), shape=[None])
    norm.build((None, 1))
    loop = tfpar.Loop(lambda rows: outputs.assign(norm(rows, training=True)[:, 0]), [norm], micro_batch_size=4)

    @given(st.integers(2, 30))
    def covers(size):
        loop.run(np.arange(size, dtype="float32")[:, None], size)
        batches = np.split(outputs.numpy(), np.flatnonzero(np.diff(outputs.numpy()) < 0) + 1)
        lengths = list(map(len, batches))
        assert sum(lengths) == size and len(batches) == -(-size // 4) and max(lengths) - min(lengths) <= 1

    covers()


@given(rows=st.integers(1, 300), fitting=st.integers(1, 400), raises=st.booleans())
def test_the_search_finds_the_fewest_micro_batches(rows, fitting, raises):
    """An allocator may raise before the figures say so. Where they are right, no trial takes too much."""

    def trial(size):
        if size > fitting:
            assert raises
            raise tf.errors.ResourceExhaustedError(None, None, "full")
        return 1000 * size

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "added_by", lambda work, _: work() * (not raises))
        patch.setattr(memory.memory, "available", lambda: (1000 * fitting + 1) / memory._HOST_FRACTION)
        size = memory.largest_micro_batch(communicator(), rows, rows, trial)
    assert size <= fitting and -(-rows // size) == -(-rows // fitting)


TOO_LARGE = """
import tfpar, keras, numpy as np, tensorflow as tf
model = keras.Sequential([keras.Input((65536, 1)), *(keras.layers.Dense(64, "tanh") for _ in range(4))])
model.add(keras.layers.GlobalAveragePooling1D())
model.compile("sgd", "mse")
data = {"x": np.ones((2, 65536, 1)), "y": np.ones((2, 64)), "batch_size": 2, "verbose": 0}
try:
    tfpar.fit(model, **data)
except tf.errors.ResourceExhaustedError as error:
    print(error.message)
print("trained to", tfpar.fit(model, **data, micro_batch_size="auto").history["loss"])
"""


@pytest.mark.slow
def test_running_out_of_memory_names_the_options_and_auto_fits():
    limit = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": "100"}
    code, output = run([sys.executable, "-c", TOO_LARGE], env=limit)
    assert code == 0 and "trained to" in output, output
    assert 'micro_batch_size="auto"' in output and "recompute=True" in output
