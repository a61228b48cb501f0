"""A checkpoint folder belongs to one run. Another one is refused or told, and the same one always goes on."""

import shutil
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import callbacks, layers, optimizers
from parity import table
from resumable import Crash, at_step, crash

import tfpar
from tfpar.backends.job import communicator
from tfpar.checkpoints import descriptions, files
from tfpar.data.adapters.inputs import as_source
from tfpar.data.digests import fingerprints

X, Y = table(16)
LABELS = (Y > 0).astype("float32")


def net(*first, loss="mse", rate=0.05, seed=1, **dense):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((5,)), *first, layers.Dense(3, "tanh", **dense), layers.Dense(1)])
    model.compile(optimizers.SGD(rate), loss)
    return model


def train(folder, model=None, **options):
    model = model or net()
    arguments = {"x": X, "y": LABELS, "batch_size": 4, "shuffle": False, "verbose": 0, "epochs": 2} | options
    tfpar.fit(model, **arguments, checkpoint_dir=folder, checkpoint_every=folder and 2)
    return model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    with pytest.raises(Crash):
        train(root / "within", callbacks=[at_step(6, crash)])
    train(root / "ended")
    return root


@pytest.fixture
def within(folders, tmp_path):
    return shutil.copytree(folders / "within", tmp_path / "within")


@pytest.fixture
def ended(folders, tmp_path):
    return shutil.copytree(folders / "ended", tmp_path / "ended")


def scaled_loss(factor):
    return lambda y, output: factor * (y - output) ** 2


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda: {"y": np.concatenate([LABELS[:7], 1 - LABELS[7:8], LABELS[8:]])}, "other data"),
        (lambda: {"y": LABELS[::-1]}, "other data"),
        (lambda: {"sample_weight": np.arange(16.0)}, "other data"),
        (lambda: {"class_weight": {1: 3}}, "other class weights"),
        (lambda: {"model": net(loss=scaled_loss(2))}, "another loss"),
        (lambda: {"model": net(kernel_regularizer="l2")}, "another loss"),
    ],
)
def test_another_run_is_refused_within_an_epoch_and_at_the_end(within, ended, change, difference):
    for folder, when in (within, "in the middle"), (ended, "no epoch left"):
        with pytest.raises(ValueError, match=f"{when}.*{difference}"):
            train(folder, **change())


def test_between_epochs_another_run_goes_on_with_a_warning(ended):
    with pytest.warns(UserWarning, match="had other data and another loss"):
        assert int(train(ended, net(loss="mae"), y=-Y, epochs=3).optimizer.iterations) == 12


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_restart_may_have_other_weights_and_spellings(within):
    restarted = train(within, net(seed=2, loss="mean_squared_error"), x=X.astype("float64"))
    np.testing.assert_allclose(restarted(X), train(None)(X), atol=1e-6)


def test_the_same_rows_in_another_order_go_on_with_a_warning(within):
    with pytest.warns(UserWarning, match="some examples twice"):
        train(within, x=X[::-1], y=LABELS[::-1])


def test_a_changed_rate_is_honoured_and_a_decayed_one_is_kept(within, tmp_path):
    with pytest.warns(UserWarning, match="goes on with 0.001 in place of the saved 0.05"):
        assert float(train(within, net(rate=1e-3)).optimizer.learning_rate) == pytest.approx(1e-3)
    model, halve = net(), callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    with pytest.raises(Crash):  # after the second halving, which no checkpoint holds
        train(tmp_path / "run", model, callbacks=[halve, at_step(4, crash)])
    assert float(train(tmp_path / "run", model, callbacks=[halve]).optimizer.learning_rate) == pytest.approx(0.05 / 4)


def test_changed_callbacks_are_honoured(tmp_path):
    def epochs_after(**settings):
        stopping = callbacks.EarlyStopping(**{"monitor": "loss", "min_delta": 9, "patience": 1} | settings)
        return len(train(tmp_path, callbacks=[stopping], epochs=9, validation_data=(X, Y)).history.epoch)

    assert epochs_after() == 2
    with pytest.warns(UserWarning, match="no more is trained"):
        assert epochs_after() == 2
    with pytest.warns(UserWarning, match="EarlyStopping had other settings|the callbacks have changed"):
        assert epochs_after(patience=2) == 3
        assert epochs_after(patience=2, monitor="val_loss") == 6


def test_a_model_that_was_just_trained_is_not_passed_over(tmp_path):
    model = train(tmp_path)
    with pytest.raises(ValueError, match="initial_epoch=2 and more epochs"):
        train(tmp_path, model)
    assert int(train(tmp_path, model, initial_epoch=2, epochs=3).optimizer.iterations) == 12


def test_a_job_whose_callback_compiles_again_resumes(tmp_path):
    def run(folder, *more, epochs=2):
        def unfreeze(epoch, logs):
            if epoch == 0:
                model.layers[0].trainable = True
                model.compile(optimizers.Adam(0.05), "mae")
                model.make_train_function()

        model = net(trainable=False)
        train(folder, model, callbacks=[callbacks.LambdaCallback(on_epoch_end=unfreeze), *more], epochs=epochs)
        return model.get_weights()

    run(tmp_path, epochs=1)
    with pytest.raises(Crash):
        run(tmp_path, callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch and crash()))
    np.testing.assert_equal(run(tmp_path), run(None))


@pytest.mark.filterwarnings("ignore:The run in")
def test_a_compile_that_a_restart_cannot_repeat_is_not_dropped(tmp_path):
    def freeze(model):
        model.layers[0].trainable = False
        model.make_train_function(force=True)

    def run(folder, *more, is_frozen=False):
        model = net()
        if is_frozen:
            freeze(model)
        return train(folder, model, callbacks=[at_step(1, lambda: freeze(model)), *more]).get_weights()

    with pytest.raises(Crash):
        run(tmp_path, at_step(7, crash))
    with pytest.raises(ValueError, match="a restart cannot repeat"):
        run(tmp_path)
    np.testing.assert_equal(run(tmp_path, is_frozen=True), run(None))


class Centred(layers.Layer):
    def build(self, shape):
        self.centre, self.offset = self.add_weight((), "zeros", trainable=False), 0.0

    def load_own_variables(self, store):
        super().load_own_variables(store)
        self.offset = float(self.centre)

    def call(self, x):
        return x - self.offset


def test_training_goes_on_with_what_layers_derive_from_the_saved_variables(tmp_path):
    def adapted():
        model = net(layers.Normalization(), Centred())
        model.layers[0].adapt(X * 3)
        model.layers[1].load_own_variables({"0": np.float32(2)})
        return model

    with pytest.raises(Crash):
        train(tmp_path, adapted(), callbacks=[at_step(2, crash)])
    restarted = net(layers.Normalization(), Centred())
    restarted.predict(X, verbose=0)
    np.testing.assert_allclose(train(tmp_path, restarted).predict(X, verbose=0), train(None, adapted())(X), atol=1e-6)


def test_a_diverged_job_keeps_its_good_checkpoints(tmp_path):
    best, weight = tf.Variable(np.inf), tf.Variable(1.0)
    loop = tfpar.Loop(
        lambda _: weight.assign(weight * 1e15), [best, weight], checkpoint_dir=tmp_path, checkpoint_every=1
    )
    with pytest.warns(UserWarning, match="is not finite"):
        loop.run(X, batch_size=2)
    assert files.Folder(tmp_path).newest()["steps"] == 2


def counting_loop(folder, **options):
    total = tf.Variable(0.0)
    return total, tfpar.Loop(lambda x: total.assign_add(tf.reduce_sum(x)), [total], checkpoint_dir=folder, **options)


def test_short_runs_save_when_due_and_resume(tmp_path):
    def total_after(runs):
        (total, loop), batches = (
            counting_loop(tmp_path, checkpoint_every=5),
            iter(np.arange(99, dtype="float32")[:, None]),
        )
        for _ in range(runs):
            loop.run(batches, steps=2)
        return float(total)

    total_after(6)
    assert [path.name for path in sorted(tmp_path.glob("*.zip"))] == ["checkpoint-000001.zip", "checkpoint-000002.zip"]
    assert total_after(8) == sum(range(16))


def test_a_loop_does_not_replay_the_result_of_other_data(tmp_path):
    counting_loop(tmp_path / "one")[1].run(X)
    with pytest.raises(ValueError, match="other data"):
        counting_loop(tmp_path / "one")[1].run(-X)
    loop = counting_loop(tmp_path / "fresh", checkpoint_every=1)[1]
    loop.run(X), loop.run(2 * X)
    loop = counting_loop(tmp_path / "fresh")[1]
    with pytest.warns(UserWarning, match="had other data, and only returns its saved result"):
        loop.run(3 * X)
    loop.run(2 * X)


def test_resuming_holds_one_array_at_a_time(tmp_path):
    def run():
        weights = [tf.Variable(tf.ones([2**18])) for _ in range(16)]
        loop = tfpar.Loop(lambda _: weights[0].assign(2 * weights[0]), weights, checkpoint_dir=tmp_path)
        tracemalloc.start()
        loop.run(X)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return float(weights[0][0]), peak / (16 * 2**20)

    run()
    value, share = run()
    assert value == 2 and share < 0.5


def fingerprint(data):
    return as_source(communicator(), data, None, None, False).fingerprint()


def rows(y=Y):
    return tf.data.Dataset.from_tensor_slices((X, y))


class Batches(keras.utils.PyDataset):
    def __init__(self, y, noise=0):
        super().__init__()
        self.y, self.noise = y, noise

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[index::4] + (self.noise and np.random.rand()), self.y[index::4]


@pytest.mark.parametrize("shuffled", ["indices", "rows"])
def test_a_py_dataset_goes_on_in_the_order_that_it_had_drawn(tmp_path, shuffled, recwarn):
    class Shuffling(keras.utils.PyDataset):
        num_batches = 4

        def __init__(self):
            super().__init__()
            self.indices, self.rows, self.generator = list(range(16)), np.eye(16, dtype="f"), np.random.default_rng()

        def __getitem__(self, index):
            return self.rows[self.indices[4 * index : 4 * index + 4]]

        def on_epoch_begin(self):
            self.generator.shuffle(getattr(self, shuffled))

    def counts_after(stop):
        def step(rows):
            tf.debugging.assert_less(tf.reduce_sum(counts), stop)
            counts.assign_add(tf.reduce_sum(rows, 0))

        counts = tf.Variable(tf.zeros(16))
        tfpar.Loop(step, [counts], checkpoint_dir=tmp_path, checkpoint_every=2).run(Shuffling())
        return counts.numpy()

    with pytest.raises(tf.errors.InvalidArgumentError):
        counts_after(12.0)
    counts = counts_after(99.0)
    is_told = any("some examples twice" in str(each.message) for each in recwarn)
    assert is_told if shuffled == "rows" else not is_told and (counts == 1).all()


def noisy_generator(y):
    generator = np.random.default_rng()
    yield X + generator.random(), y


def with_noise_layer(layer, sign):
    return rows().batch(4).map(lambda x, y: (layer(x, training=True), sign * y))


def looked_up(words):
    return tf.data.Dataset.from_tensor_slices(["a", "b"]).map(layers.StringLookup(vocabulary=words)).batch(2)


@pytest.mark.parametrize(
    "make",
    [
        lambda other: rows(-Y if other else Y).shuffle(16).batch(4),
        lambda other: rows().map(lambda x, y: (x + tf.random.normal([5]), y * (1.0 + other))).batch(4),
        lambda other: with_noise_layer(layers.GaussianNoise(1.0), -1.0 if other else 1.0),
        lambda other: rows().skip(8 * other).take(8).batch(4),
        lambda other: looked_up(["b", "a"] if other else ["a", "b"]),
        lambda other: tfpar.data.pipeline((X, Y), 4, lambda x, y: (x, y + other)),
        lambda other: tfpar.data.pipeline(rows(Y + other), 4),
        lambda other: Batches(Y + other),
        lambda other: iter([(X, Y + other)]),
    ],
)
def test_each_kind_of_source_knows_its_data_from_other_data(make):
    first, again, other = (fingerprint(make(each)) for each in (False, False, True))
    assert (again.differences(first.facts), other.differences(first.facts)) == ([], ["other data"])


@pytest.mark.parametrize(
    "make", [lambda: Batches(Y, noise=1), lambda: noisy_generator(Y), lambda: iter(rows().shuffle(16).batch(8))]
)
def test_batches_that_python_draws_at_random_prove_nothing(make):
    first, again = fingerprint(make()), fingerprint(make())
    assert not again.facts and again.differences(first.hints, hints=True) == ["other data"]


def test_files_are_the_same_data_in_another_folder(tmp_path):
    def of(folder, text):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "train.txt").write_text(text)
        return fingerprint(tf.data.TextLineDataset([str(tmp_path / folder / "train.txt")]).batch(2)).facts

    assert of("job1", "a\nb") == of("job2", "a\nb") != of("fold2", "a\nc")


@given(st.permutations(range(16)), st.integers(0, 15))
def test_a_fingerprint_sees_each_row_whatever_the_order(order, changed):
    def of(x, y):
        return fingerprints.of_columns((x[order], y[order]), fingerprints.THOROUGH).facts

    assert fingerprints.of_columns((X, Y), fingerprints.THOROUGH).facts == of(X, Y)
    assert of(X, Y + (np.arange(16) == changed)[:, None]) != of(X, Y)


def test_a_loss_is_known_by_what_it_computes():
    def spellings():
        huber = keras.losses.Huber
        return [scaled_loss(1), scaled_loss(2), huber(1.0), huber(2.0), huber(reduction="sum"), lambda y, p: y - p]

    first, again = ([*map(descriptions.digest, spellings())] for _ in range(2))
    assert first == again and len(set(first)) == len(first)
