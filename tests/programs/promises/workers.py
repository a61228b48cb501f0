"""Checks of workers that differ, and of what they write. They run in every job, as those in `base.py` do."""

import contextlib
import io
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers
from parity import dense, table

import tfpar
from promises.base import check, everywhere_alike, ids, shared_folder
from tfpar.runtime.tuning import autotuner

X, Y = table()
QUIET = {"shuffle": False, "verbose": 0}


def seeded(*middle):
    keras.utils.set_random_seed(1)
    return dense(*middle)


@check(workers=2)
def workers_that_compute_something_else_are_refused_by_layer(job):
    def with_table(layer):
        model = keras.Sequential([keras.Input((), dtype="int64"), layer, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model, np.arange(4), np.ones(4)

    numbers = layers.IntegerLookup(vocabulary=np.roll([1, 2, 3], job.rank), output_mode="one_hot", name="odd_one")
    activation = layers.Activation("relu" if job.rank else "tanh", name="odd_one")
    for call, arguments in (tfpar.fit, with_table(numbers)), (tfpar.evaluate, (dense(activation), X, Y)):
        with pytest.raises(ValueError, match="in the layer 'odd_one'"):
            call(*arguments, verbose=0)


@check(workers=2)
def a_chief_only_callback_runs_once_and_steers_all_workers(job):
    def stop(epoch, logs):
        seen.append(epoch)
        logs["own"], model.stop_training = 7.0, epoch == 1

    model, seen = seeded(), []
    once = tfpar.chief_only(keras.callbacks.LambdaCallback(on_epoch_end=stop))
    history = tfpar.fit(model, X, Y, 7, epochs=5, callbacks=[once], **QUIET).history
    assert history["own"] == [7.0, 7.0] and seen == [0, 1] * job.is_chief


@check(workers=2)
def derived_values_follow_the_chiefs_variables(job):
    layer = layers.Normalization()
    layer.adapt(X[job.rank :: 2] * (1 + job.rank))
    total = tf.Variable(0.0)
    tfpar.Loop(lambda x: total.assign_add(tf.reduce_sum(layer(x))), [layer, total]).run(X)
    everywhere_alike(job, layer(X).numpy())
    assert float(total) == pytest.approx(float(tf.reduce_sum(layer(X))), abs=1e-3)


@check(workers=2)
def one_workers_compile_in_mid_epoch_makes_all_trace_again(job):
    def compile_again(batch, logs):
        if batch == 0 and job.is_chief:
            model.compile(optimizers.SGD(0.0), "mse")
            seen.extend(model.get_weights())

    model, seen = seeded(), []
    tfpar.fit(model, X, Y, 7, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=compile_again)], **QUIET)
    np.testing.assert_equal(model.get_weights(), job.broadcast(seen))


@check(workers=2)
def a_weight_that_drifts_on_one_worker_is_refused_on_all(job):
    model = seeded()
    bias = model.layers[-1].bias
    nudge = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: bias.assign(bias + job.rank))
    with pytest.raises(ValueError, match=r"have come to differ between replicas: \S*bias"):
        tfpar.fit(model, X, Y, 7, callbacks=[nudge], **QUIET)
    everywhere_alike(job, model.get_weights())


@check(workers=2)
def data_that_differs_is_told(job):
    late = np.where(np.arange(30) == 17, job.rank, np.arange(30))
    words = layers.IntegerLookup(vocabulary=np.roll(np.arange(29), job.rank))
    loop = tfpar.Loop(lambda batch: {"sum": tf.reduce_sum(tf.nest.flatten(batch)[0])})
    for data in ids(late).batch(30).rebatch(6), ids().map(lambda x, y: (words(x), y)).batch(6), iter([late]), late:
        with pytest.warns(UserWarning, match="per_worker"):
            loop.run(data)


@check(workers=2)
def per_worker_trains_on_the_joined_batches(job):
    def batches(rank):
        return [(X[i : i + 2 + rank], Y[i : i + 2 + rank]) for i in range(0, 4 + 8 * rank, 4)]

    everyones = [batches(rank) for rank in range(job.num_workers)]
    steps = [[each[step] for each in everyones if step < len(each)] for step in range(len(everyones[-1]))]
    joined = [tuple(map(np.concatenate, zip(*parts, strict=True))) for parts in steps]
    oracle, model = (seeded(layers.BatchNormalization(), layers.Dropout(0.3, seed=1)) for _ in range(2))
    expected = oracle.fit((batch for batch in joined), **QUIET).history
    actual = tfpar.fit(model, tfpar.data.per_worker(iter(batches(job.rank))), **QUIET).history
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    for got, wanted in zip(model.get_weights(), oracle.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5)


@check(workers=2)
def per_worker_takes_every_kind_of_data(job):
    edges = [0, *range(31 - job.num_workers, 31)]
    own = np.arange(edges[job.rank], edges[job.rank + 1])
    counts = tf.Variable(tf.zeros(30))
    loop = tfpar.Loop(lambda rows: counts.assign_add(tf.reduce_sum(tf.one_hot(rows, 30), 0)), [counts])
    dataset = tf.data.Dataset.from_tensor_slices(own).shuffle(30).batch(4)
    on_the_last = np.arange(30 * (job.rank == job.num_workers - 1))
    for number, data in enumerate([own, dataset, tfpar.data.pipeline(own, 5), on_the_last], 1):
        loop.run(tfpar.data.per_worker(data), batch_size=7, shuffle=True)
        np.testing.assert_array_equal(counts, number)
    with pytest.raises(ValueError, match=r"cannot be joined: rank 0: float32\[rows, 1"):
        tfpar.Loop(tf.reduce_sum).run(tfpar.data.per_worker(np.ones((2, 1 + job.rank))))


@check(workers=2)
def augment_gives_the_batches_of_one_worker(job):
    def mix_up(x, seed):
        return x * tf.random.experimental.stateless_shuffle(x, seed)

    def now_and_then(x):
        return tf.where(tf.random.uniform([]) < 0.5, x * tf.roll(x, 1, 0), x)

    def run(data):
        return tfpar.Loop(lambda x: tf.reduce_mean(x**2)).run(data)

    for augment in mix_up, lambda x: x - tf.reduce_mean(x, 0):
        data = tfpar.data.pipeline(X[:20], 10, augment=augment, shuffle=False, seed=1)
        expected = np.mean(np.square(list(data)))
        with pytest.warns(UserWarning, match="may mix"):
            assert run(data) == pytest.approx(expected, rel=1e-5)
    for augment in lambda x: x + tf.random.normal(tf.shape(x)), now_and_then, lambda x, partner: x * partner:
        data = tfpar.data.pipeline(X[:20], 5, augment=augment, seed=1)
        expected = np.mean(np.square(list(data)))
        with warnings.catch_warnings(action="error", category=UserWarning):
            assert run(data) == pytest.approx(expected, rel=1e-5)


@check(workers=2)
def any_workers_may_save_and_none_waits(job):
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(500), layers.Dense(4)])
    model, folder = seeded(inner), shared_folder("saved")
    tfpar.evaluate(model, X, Y, verbose=0)
    for _ in range(4):
        job.barrier()
        model.save_weights(folder / "all.weights.h5")
        inner.save(str(folder / "inner.keras"))
        model.load_weights(folder / "all.weights.h5")
        np.testing.assert_equal(keras.saving.load_model(folder / "inner.keras").get_weights(), inner.get_weights())
    if not job.is_chief:
        model.save(folder / "others.keras")
    job.barrier()
    assert sorted(path.name for path in folder.iterdir()) == ["all.weights.h5", "inner.keras", "others.keras"]


@check()
def the_chief_saves_prints_and_goes_first(job):
    model, path = dense(layers.Dense(2)), shared_folder("new") / "model.keras"
    tfpar.save(model, path)
    np.testing.assert_equal(keras.saving.load_model(path).get_weights(), job.broadcast(model.get_weights()))
    with pytest.raises(ValueError, match=r"End it with \.keras"):
        tfpar.save(model, path.with_suffix(".pt"))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        job.print("once", 1, sep="+")
    assert printed.getvalue() == "once+1\n" * job.is_chief
    with job.chief_first():
        assert path.with_name("prepared").exists() != job.is_chief
        path.with_name("prepared").touch()
    with pytest.raises(Exception, match="planted"), job.chief_first():
        assert not job.is_chief, "planted"
        pytest.fail("it ran although the chief had failed")


@check(workers=2)
def large_variables_and_partial_sums_are_sent_in_chunks(job):
    def run(stop):
        weights, count = tf.Variable(tf.range(2**21, dtype=tf.float32) + job.rank), tf.Variable(0)
        sums = tf.Variable(tf.zeros(2**11))

        def step(x):
            tf.debugging.assert_less(count, stop)
            count.assign_add(1), sums.assign_add(tf.reduce_sum(x * tf.ones(2**11), 0))

        loop = tfpar.Loop(step, [weights, sums, count], checkpoint_dir=shared_folder("large"), checkpoint_every=2)
        loop.run(np.arange(8.0)[:, None], batch_size=2)
        return weights, sums

    with pytest.raises((tf.errors.InvalidArgumentError, tfpar.WorkerError)):
        run(stop=3)
    weights, sums = run(stop=9)
    np.testing.assert_array_equal(weights, np.arange(2**21))
    np.testing.assert_array_equal(sums, 28)


@check(workers=2)
def a_change_to_a_large_variable_between_epochs_is_evened_out(job):
    def change(epoch, logs):
        table = model.layers[0].embeddings.value
        if epoch in (1, 2) and job.rank == epoch - 1:
            table.scatter_nd_update([[30_000]], tf.fill([1, 4], float(epoch)))
        if epoch == 4 and job.is_chief:
            table.assign_add(tf.ones_like(table))

    def look(epoch, logs):
        everywhere_alike(job, model.get_weights())
        seen.append(float(model.get_weights()[0][30_000, 0]))

    model, seen = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(40_000, 4, "zeros")]), []
    model.compile("adam", "mse")
    hooks = [keras.callbacks.LambdaCallback(on_epoch_end=each) for each in (look, change)]
    tfpar.fit(model, np.arange(8), np.ones((8, 4)), epochs=7, callbacks=hooks, **QUIET)
    assert seen == [0, 0, 1, 1, 1, 2, 2]


@check(workers=2)
def a_worker_that_compiles_slowly_tunes_as_the_others_do(job):
    """One that went on to the next step, while another began a trial, would wait for good."""

    def wants_trial(tuner):
        answers.append(job.all_gather(wanted(tuner)))
        return all(answers[-1])

    def note_slow_build(tuner, program):
        program.build_seconds += 1e15 * job.rank
        note_new(tuner, program)

    wanted, note_new, answers, model = autotuner.Autotuner.wants_trial, autotuner.Autotuner.note_new, [], seeded()
    loop = tfpar.Loop(model.train_step, [model], steps_per_call=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(autotuner, "_TRIAL_SECONDS", np.inf)
        loop.run((X, Y), 5)
        patch.setattr(autotuner, "_TRIAL_SECONDS", 0)  # a trial is due at the first batch of another kind of input
        patch.setattr(autotuner.Autotuner, "expect", lambda self, *_: setattr(self, "_steps_to_come", 1e9))
        patch.setattr(autotuner.Autotuner, "_trial", lambda *_, is_timed: None)
        patch.setattr(autotuner.Autotuner, "wants_trial", wants_trial)
        patch.setattr(autotuner.Autotuner, "note_new", note_slow_build)
        loop.run(iter([(X[:7], Y[:7])]))
    assert all(answers[0]) and all(len(set(each)) == 1 for each in answers), answers
