"""Checks that run on every worker of a job and have no single-device twin. Each raises if it fails."""

import contextlib
import csv
import io
import os
import pathlib
import shutil
import warnings

import keras
import numpy as np
import pytest
import resumable
import stored
import tensorflow as tf
from keras import callbacks, layers, optimizers
from parity import BATCH, SIZE, batched, dense, table

import tfpar
from tfpar.backends.job import communicator
from tfpar.runtime.tuning import autotuner

CHECKS = {}
QUIET = {"batch_size": BATCH, "verbose": 0}


def check(replicas=1, workers=1):
    """Registers a check for the jobs that have at least so many replicas and workers."""

    def register(function):
        CHECKS[function.__name__] = (function, replicas, workers)
        return function

    return register


def everywhere_alike(job, arrays):
    first, *others = job.all_gather(arrays)
    for other in others:
        np.testing.assert_equal(other, first)


def shared_folder(name):
    return pathlib.Path(os.environ["RESULTS"], name)


def visits(job, data, epochs=1, **arguments):
    """How often each of 30 row ids is trained on. A batch of six lowers each row's own weight by one."""
    model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(30, 1, "zeros")])
    model.compile(optimizers.SGD(6.0), lambda _, output: output[:, 0])
    tfpar.fit(model, data, epochs=epochs, verbose=0, **arguments)
    return np.rint(-model.get_weights()[0].ravel())


def ids(order=None):
    return tf.data.Dataset.from_tensor_slices((np.arange(30) if order is None else order, np.zeros(30)))


@check()
def collectives(job):
    workers = job.num_workers
    assert job.all_reduce(job.rank + 1) == workers * (workers + 1) // 2
    np.testing.assert_equal(job.all_reduce({"a": np.full(2, job.rank)}, "max"), {"a": [workers - 1] * 2})
    assert [len(each) for each in job.all_gather(np.ones(job.rank * 999))] == [999 * r for r in range(workers)]
    assert job.broadcast(f"from {job.rank}", root=workers - 1) == f"from {workers - 1}"
    with pytest.raises(ValueError, match="Unknown op"):
        job.all_reduce(1, "median")


@check()
def every_example_once_an_epoch(job):
    keras.utils.set_random_seed(job.rank)
    tf.random.set_seed(None)
    own_order = np.random.permutation(30)
    peeked = ids().shuffle(30, seed=1).batch(6)
    if job.is_chief:
        next(iter(peeked))
    inputs = {
        "unseeded shuffle": ids().shuffle(30).map(lambda x, y: (x, y + 1)).batch(6),
        "shuffled in Python": ids(own_order).batch(6),
        "moved on by the chief": peeked,
        "shuffled in a map": ids().batch(30).map(lambda x, y: (tf.random.shuffle(x), y)).rebatch(6),
    }
    for name, data in inputs.items():
        np.testing.assert_array_equal(visits(job, data, epochs=2), 2, name)
    batches = ((part, np.zeros(6)) for part in own_order.reshape(5, 6))
    np.testing.assert_array_equal(visits(job, batches, epochs=5, steps_per_epoch=1), 1)


@check()
def arrays_get_a_new_shared_order_each_run(job):
    position = keras.metrics.Sum()
    loop = tfpar.Loop(lambda batch: position.update_state(batch), state=[position])
    firsts = []
    for _ in range(4):
        position.reset_state()
        loop.run(2.0 ** np.arange(20), batch_size=4, steps=1, shuffle=True)
        firsts.append(int(position.result()))
    assert all(first.bit_count() == 4 for first in firsts) and len(set(firsts)) > 1
    everywhere_alike(job, firsts)


@check()
def no_batch_is_lost_and_nothing_is_traced_again(job):
    traces = []
    loop = tfpar.Loop(lambda batch: traces.append(1) or {"mean": tf.reduce_mean(batch)})
    batches = (np.full(3 + index, float(index)) for index in range(7))
    assert [loop.run(batches, steps=1)["mean"] for _ in range(4)] == pytest.approx([0, 1, 2, 3])  # these are compared
    before = len(traces)
    assert [loop.run(batches, steps=1)["mean"] for _ in range(3)] == pytest.approx([4, 5, 6])
    assert len(traces) == before


@check(workers=2)
def a_worker_maps_only_its_own_rows(job):
    seen = []

    def note(x, y):
        return tf.ensure_shape(tf.numpy_function(lambda row: seen.append(row) or row, [x], x.dtype), []), y

    np.testing.assert_array_equal(visits(job, ids().map(note).batch(6)), 1)
    assert len(seen) == 30 // job.num_workers


@check()
def evaluate_and_predict_match_keras(job):
    keras.utils.set_random_seed(job.rank)  # the chief's weights count
    source = keras.Input((5,))
    model = keras.Model(source, {"wide": layers.Dense(3)(source), "sign": source[:, 0] > 0})
    x, y = table()
    for data in x, batched(x), ((x[i : i + 4],) for i in range(0, SIZE, 4)):
        np.testing.assert_allclose(tfpar.predict(model, data, **QUIET)["wide"], model(x)["wide"], atol=1e-5)
    np.testing.assert_array_equal(tfpar.predict(model, x, **QUIET)["sign"], x[:, 0] > 0)
    model = dense(metrics=["mae"])
    assert tfpar.evaluate(model, x, y, **QUIET) == pytest.approx(model.evaluate(x, y, **QUIET), rel=1e-5)


@check()
def writers_write_once_and_see_agreed_statistics(job):
    folder = shared_folder("writers")
    model = dense(layers.BatchNormalization(momentum=0.5))
    seen, batches = [], []
    watchers = [
        callbacks.CSVLogger(shared_folder("log.csv"), append=True),
        callbacks.ModelCheckpoint(folder / "{epoch}-{batch}.keras", save_freq=2),
        callbacks.TensorBoard(folder / "board"),
        callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: batches.append((batch, logs["loss"]))),
        callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(model.get_weights())),
    ]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        history = tfpar.fit(model, *table(), batch_size=BATCH, epochs=2, callbacks=watchers)
    assert ("Epoch 2/2" in printed.getvalue()) == job.is_chief
    assert model.history is history and [batch for batch, _ in batches] == [0, 1, 2] * 2
    assert batches[-1][1] == pytest.approx(history.history["loss"][-1])
    everywhere_alike(job, [seen, batches, model.get_weights()])
    assert np.isfinite(np.concatenate([weight.ravel() for weight in model.get_weights()])).all()
    assert [row["epoch"] for row in csv.DictReader(shared_folder("log.csv").read_text().splitlines())] == [
        "0",
        "1",
    ]
    assert len(list((folder / "board" / "train").iterdir())) == 1
    np.testing.assert_equal(keras.saving.load_model(folder / "1-2.keras").get_weights(), seen[1])


@check()
def backup_and_restore_goes_on_everywhere(job):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise ZeroDivisionError

    def train(*more):
        keras.utils.set_random_seed(1)
        model = dense(optimizer=optimizers.Adam(0.02))
        return model, tfpar.fit(model, *table(), epochs=4, shuffle=False, callbacks=list(more), **QUIET)

    with pytest.raises(ZeroDivisionError):
        train(
            callbacks.BackupAndRestore(shared_folder("backup")),
            callbacks.LambdaCallback(on_epoch_begin=interrupt),
        )
    resumed, history = train(callbacks.BackupAndRestore(shared_folder("backup")))
    assert history.epoch == [2, 3]
    np.testing.assert_equal(resumed.get_weights(), train()[0].get_weights())


@check()
def one_workers_callback_steers_all(job):
    class Steer(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.optimizer.learning_rate = 0.125
            self.model.stop_training = batch == 1

    model = dense()
    tfpar.fit(model, *table(), epochs=3, callbacks=[Steer()] * (job.rank == job.num_workers - 1), **QUIET)
    assert (int(model.optimizer.iterations), float(model.optimizer.learning_rate)) == (2, 0.125)
    everywhere_alike(job, model.get_weights())


@check()
def a_failure_on_one_worker_ends_the_call_on_all(job):
    culprit = job.num_workers - 1

    def fail(*_, **__):
        if job.rank == culprit:
            raise OSError("planted")

    def batches():
        yield table(6)
        yield fail() or table(6)

    class Fragile(layers.Layer):
        def call(self, x):
            calls = model.optimizer.iterations
            tf.debugging.Assert(tf.logical_or(job.rank != culprit, calls < 2), ["planted"])
            return x

    def checked(x, y):
        return tf.ensure_shape(tf.numpy_function(lambda row: fail() or row, [x], x.dtype), [5]), y

    rows = tf.data.Dataset.from_tensor_slices(table())
    plans = [
        ((), {"x": batches()}),
        ((), {"x": rows.concatenate(rows.map(checked)).batch(BATCH)}),
        ((), {"x": batched(), "callbacks": [callbacks.LambdaCallback(on_epoch_end=fail)]}),
        ((Fragile(),), {"x": batched()}),
    ]
    for middle, arguments in plans:
        model = None if middle else dense(layers.BatchNormalization())
        if middle:
            model = keras.Sequential([layers.Dense(1), *middle])
            model.compile("sgd", "mse")
        with pytest.raises(Exception, match="planted") as caught:
            tfpar.fit(model, **arguments, epochs=2, verbose=0)
        assert job.num_workers == 1 or f"rank {culprit}" in str(caught.value)
        assert job.rank == culprit or caught.value.ranks == (culprit,)
        everywhere_alike(job, model.get_weights())
        assert not {"apply", "call"} & {*vars(model.optimizer), *vars(model.layers[1])}


@check(workers=2)
def unlike_workers_are_refused_with_each_value(job):
    x, y = table()
    last = job.rank == job.num_workers - 1
    unknown_length = tf.data.Dataset.from_tensor_slices((x, y)).take(SIZE - 11 * last).filter(lambda *_: True)
    plans = [
        (dense(), {"x": x, "y": y, "batch_size": 8 + last}, r"batch size: rank 0: 8.*: 9"),
        (dense(), {"x": x[last:], "y": y[last:]}, r"rank 0: .*\(21, 5\).*\(20, 5\)"),
        (dense(layers.Dense(2 + last)), {"x": x, "y": y}, r"models.*rank 0: float32\[4, 2\].*\[4, 3\]"),
        (dense(), {"x": batched().shard(job.num_workers, job.rank)}, "shard: rank 0"),
        (dense(), {"x": x, "y": y, "epochs": 1 + last}, "epochs"),
    ]
    for model, arguments, message in plans:
        before = model.get_weights()
        with pytest.raises(ValueError, match=message):
            tfpar.fit(model, **arguments, verbose=0)
        np.testing.assert_equal(model.get_weights(), before)
    with pytest.raises(ValueError, match="differs in length"):
        tfpar.fit(dense(), unknown_length.batch(BATCH), verbose=0)
    with pytest.raises(RuntimeError, match=r"different calls.*tfpar\.predict"):
        tfpar.predict(dense(), x, verbose=0) if last else tfpar.evaluate(dense(), x, y, verbose=0)


@check()
def the_model_stays_an_ordinary_one(job):
    def fresh():
        keras.utils.set_random_seed(1)
        return dense(optimizer=optimizers.Adam(0.02))

    mixed, plain = fresh(), fresh()
    for fit in tfpar.fit, keras.Model.fit, tfpar.fit:
        fit(mixed, *table(), shuffle=False, **QUIET)
    path = shared_folder(f"ordinary{job.rank}.keras")
    mixed.save(path)
    mixed = keras.saving.load_model(path)
    mixed.fit(*table(), shuffle=False, **QUIET)
    plain.fit(*table(), epochs=4, shuffle=False, **QUIET)
    for got, wanted in zip(mixed.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


@check()
def a_stored_checkpoint_of_two_workers_resumes_here(job):
    folder = shared_folder(f"stored{job.rank}")  # only the chief's has the checkpoint
    if job.is_chief:
        shutil.copytree(pathlib.Path(__file__).parents[2] / "fixtures" / "format1", folder)
    steps = []
    watcher = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: steps.append(batch))
    np.testing.assert_allclose(resumable.train(watcher, checkpoint_dir=folder), resumable.train(), atol=2e-5)
    assert steps == [2, 0, 1, 2, 0, 1, 2] and folder.exists() == job.is_chief


@check(replicas=2)
def stored_checkpoints_resume_here(job):
    for name in stored.JOBS:
        folder = shared_folder(f"{name}{job.rank}")
        version = stored.JOBS[name].formats[0]
        if job.is_chief:
            shutil.copytree(stored.FIXTURES[version] / name, folder)
        if stored.JOBS[name].exact:  # the others' results were recorded on one device
            stored.check(name, folder, version)


@check()
def a_pipeline_is_preprocessed_once_and_trains_as_its_batches_do(job):
    x, y = table()
    seen = []

    def preprocess(index, target):
        index = tf.numpy_function(lambda index: seen.append(int(index)) or index, [index], index.dtype)
        return tf.ensure_shape(tf.gather(x, index), [5]), target

    def make(source, **options):
        return tfpar.data.pipeline(source, BATCH, preprocess, seed=3, **options)

    def weights(fit, data, **arguments):
        keras.utils.set_random_seed(1)
        model = dense()
        fit(model, data, epochs=2, verbose=0, **arguments)
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    arrays = np.arange(SIZE), y
    actual = weights(tfpar.fit, make(arrays))
    assert (
        set().union(*job.all_gather(seen)) == set(range(SIZE))
        and job.all_reduce(len(seen)) <= SIZE + 2 * job.num_workers
    )
    passes = make(arrays)
    expected = weights(keras.Model.fit, (batch for _ in range(3) for batch in passes), steps_per_epoch=3)
    np.testing.assert_allclose(actual, expected, atol=2e-5)
    model = dense()
    for source in arrays, tf.data.Dataset.from_tensor_slices(arrays):
        np.testing.assert_allclose(tfpar.predict(model, make(source, cache=None), verbose=0), model(x), atol=1e-5)
    np.testing.assert_array_equal(visits(job, tfpar.data.pipeline(ids(), 6, cache=None), epochs=2), 2)


@check()
def tuning_changes_no_weight_and_is_remembered(job):
    def train(xla):
        keras.utils.set_random_seed(1)
        model = dense(layers.Dropout(0.2), optimizer=optimizers.Adam(0.01), metrics=["mae"])
        history = tfpar.fit(model, *table(401), batch_size=20, epochs=3, shuffle=False, xla=xla, verbose=0)
        assert int(model.optimizer.iterations) == 63
        return [*history.history["mae"], *np.concatenate([weight.ravel() for weight in model.get_weights()])]

    def trial(tuner, candidate, *arguments):
        compare(tuner, candidate, *arguments)
        tried.append(candidate.config)
        return 0.5 if candidate.config.xla == "model" else 1.0

    def note_new(tuner, program):
        compiled.append(program.config)

    compare, tried, compiled, expected = autotuner.Autotuner._compare, [], [], train("off")
    with pytest.MonkeyPatch.context() as patch:  # makes trials free, and the whole step's XLA their winner
        patch.setenv("TFPAR_CACHE", str(shared_folder("tuning")))
        patch.setattr(autotuner.Autotuner, "wants_trial", lambda self: not self.settled and self._step_seconds)
        patch.setattr(autotuner.Autotuner, "_compare", trial)
        patch.setattr(autotuner.Autotuner, "note_new", note_new)
        patch.delenv("TFPAR_NATIVE", raising=False)
        np.testing.assert_allclose(train("auto"), expected, atol=2e-5)
        patch.setattr(autotuner.Autotuner, "expect", lambda self, *_: setattr(self, "_steps_to_come", 1e9))
        np.testing.assert_allclose(train("auto"), expected, atol=2e-5)
    assert tried == [("off", True), ("model", False), ("optimizer", False)] and compiled == [("off", False), tried[1]]


@check(replicas=2)
def compressed_gradients_are_rounded_but_agreed(job):
    def train(compression):
        keras.utils.set_random_seed(1)
        model = dense()
        tfpar.fit(model, *table(), shuffle=False, compression=compression, **QUIET)
        return model.get_weights()[0]

    exact = train(None)
    for compression in communicator().backend.compressed_types:
        assert 0 < np.abs(train(compression) - exact).max() < 2e-3


@check()
def recompute_keeps_masks_and_statistics(job):
    def train(**options):
        keras.utils.set_random_seed(1)
        blocks = [
            keras.Sequential([layers.Dense(4, "gelu"), layers.BatchNormalization(), layers.Dropout(0.3)], name=f"b{i}")
            for i in range(3)
        ]
        model = dense(*blocks)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "recompute found nothing")
            tfpar.fit(model, *table(), epochs=2, **QUIET, **options)
        return model.get_weights()

    expected = train()
    for recompute in True, ["b0", "b2"]:
        for got, wanted in zip(train(recompute=recompute), expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4)
