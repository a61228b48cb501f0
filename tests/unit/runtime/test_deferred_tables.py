"""Kernels defer the updates of a table's unused rows, and whoever looks sees what Keras would have."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers, optimizers
from tensorflow.python.framework import config

import tfpar
from tfpar.compiler.native import tables
from tfpar.runtime import upkeep

ROWS, RANDOM = 2**14, np.random.RandomState(0)
# A few rows come often, and most come once.
IDS = np.stack([RANDOM.randint(0, 20, 403), *RANDOM.randint(0, ROWS, (2, 403))], 1)
TARGETS = RANDOM.randn(403, 1).astype("float32")
QUIET = {"batch_size": 8, "verbose": 0, "shuffle": False, "epochs": 2}
SCHEDULE = optimizers.schedules.CosineDecay(0.0, 60, warmup_target=0.01, warmup_steps=9)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Forces kernels on, and lists each waking and flushing."""

    def init(self, wake, flush, deciding):
        real(self, lambda: (found.append("wake"), wake()), lambda: (found.append("flush"), flush()), deciding)

    found, real = [], upkeep.Upkeep.__init__
    monkeypatch.setenv("TFPAR_NATIVE", "always")
    monkeypatch.setattr(upkeep.Upkeep, "__init__", init)
    return found


def recommender(optimizer, width=8, **options):
    keras.utils.set_random_seed(1)
    table = layers.Embedding(ROWS * max(1, 8 // width), width, **options)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), table, layers.Flatten(), layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def assert_alike(got, wanted, tolerance=2e-5):
    """Each variable of two models and their optimizers, against its largest element."""
    pairs = zip(*([*each.variables, *each.optimizer.variables] for each in (got, wanted)), strict=True)
    for first, second in ((a.numpy(), b.numpy()) for a, b in pairs):
        np.testing.assert_allclose(first, second, rtol=0, atol=tolerance * np.abs(second).max())


def check(make, x=IDS[:400], callback=lambda model: None, **options):
    got, wanted = make(), make()
    for fit, model, more in (tfpar.fit, got, options), (keras.Model.fit, wanted, {}):
        hook = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_, model=model: callback(model))
        fit(model, x, TARGETS[: len(x)], callbacks=[hook], **QUIET, **more)
    assert_alike(got, wanted)


DEFERRED = {
    "adam": lambda: optimizers.Adam(0.01),
    "adamw": lambda: optimizers.AdamW(SCHEDULE, weight_decay=0.5, use_ema=True, clipnorm=1.0),
    "nesterov": lambda: optimizers.SGD(SCHEDULE, momentum=0.9, nesterov=True),
    "rmsprop": lambda: optimizers.RMSprop(),
    "adadelta": lambda: optimizers.Adadelta(1.0),
}
NOT_DEFERRED = {
    "amsgrad": lambda: optimizers.Adam(amsgrad=True),
    "slow momentum": lambda: optimizers.Adam(beta_1=0.99, beta_2=0.9),
    "accumulation": lambda: optimizers.Adam(gradient_accumulation_steps=3),
    "nadam": optimizers.Nadam,
    "adagrad": lambda: optimizers.Adagrad(0.1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DEFERRED, *NOT_DEFERRED])
def test_each_optimizer_ends_as_in_keras(calls, name):
    check(lambda: recommender((DEFERRED | NOT_DEFERRED)[name]()), steps_per_call=50)
    assert bool(calls) == (name in DEFERRED)


@pytest.mark.slow
@settings(max_examples=4, phases=[Phase.generate])
@given(st.sampled_from([1, 3, 16, 37]), st.floats(0.25, 0.9), st.floats(0.96, 0.9999), st.sampled_from([1e-8, 1e-3]))
def test_adam_with_any_rates_on_rows_of_any_width(width, beta_1, beta_2, epsilon):
    check(lambda: recommender(optimizers.Adam(0.01, beta_1, beta_2, epsilon), width), steps_per_call=23)


def test_two_sizes_of_batch_share_what_is_known_of_the_rows(calls, monkeypatch):
    monkeypatch.setattr(tables, "MOST_STEPS", 7)
    check(lambda: recommender("adam"), IDS, steps_per_call=50)
    assert calls.count("wake") == 1 and calls.count("flush") >= 16


@pytest.mark.parametrize(("how", "optimizer"), [("assign", "rmsprop"), ("scatter", "adam")])
def test_a_row_that_a_callback_changes_wakes(calls, how, optimizer):
    def push(model):
        model.optimizer.build(model.trainable_variables)
        for variable in (each.value for each in model.optimizer.variables if each.shape == (ROWS, 8)):
            if how == "assign":
                variable.assign_add(tf.fill([ROWS, 8], 1e-3))
            else:
                variable.scatter_add(tf.IndexedSlices(tf.fill([100, 8], 1e-3), tf.range(500, 600)))

    check(lambda: recommender(optimizer), callback=push)
    assert calls.count("wake") > 1


def test_after_an_error_the_table_is_that_of_the_last_whole_step(calls):
    ids, got, wanted = IDS.copy(), recommender("adam"), recommender("adam")
    ids[163] = ROWS
    with pytest.raises(tf.errors.InvalidArgumentError, match="indices"):
        tfpar.fit(got, ids, TARGETS, steps_per_call=50, **QUIET)
    wanted.fit(IDS[:160], TARGETS[:160], **QUIET | {"epochs": 1})
    assert_alike(got, wanted)
    assert calls


@pytest.mark.parametrize(("use", "is_deferred"), [("rows", True), ("all", False), ("some", False)])
def test_a_step_that_reads_the_table_after_its_update(calls, use, is_deferred):
    def run(loop):
        def step(ids):
            ids = tf.boolean_mask(ids, ids > 9) if use == "some" else ids
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(tf.gather(table, ids)))
            optimizer.apply([tape.gradient(loss, table)], [table])
            total.assign_add(tf.reduce_mean(table if use == "all" else tf.gather(table, ids // 2)))

        table, total = tf.Variable(np.random.RandomState(1).rand(ROWS, 2, 4).astype("float32")), tf.Variable(0.0)
        (optimizer := optimizers.Adam(0.01)).build([table])
        loop(step, [table, total, optimizer])
        return table.numpy(), total.numpy()

    got = run(lambda step, roots: tfpar.Loop(step, roots).run(IDS[:200], 8))
    wanted = run(lambda step, _: list(map(tf.function(step), tf.reshape(IDS[:200], [-1, 8, 3]))))
    for first, second in zip(got, wanted, strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-5, atol=1e-6)
    assert ("flush" in calls) == is_deferred


def test_op_determinism_ends_the_deferral_of_kernels_that_were_compiled_before(calls, request):
    ours, theirs = recommender("adam"), recommender("adam")
    tfpar.fit(ours, IDS, TARGETS, **QUIET)
    assert "flush" in calls
    calls.clear()
    request.addfinalizer(config.disable_op_determinism)
    tf.config.experimental.enable_op_determinism()
    tfpar.fit(ours, IDS, TARGETS, **QUIET)
    assert not calls
    theirs.fit(IDS, TARGETS, **QUIET | {"epochs": 4})
    assert_alike(ours, theirs)
