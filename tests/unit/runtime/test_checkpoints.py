"""Resuming in one process. test_backends and test_faults do it across workers."""

import csv
import errno
import functools
import os
import shutil
import signal
import zipfile

import keras
import loops
import numpy as np
import pytest
import resumable
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from parity import batched, dense, table
from resumable import Crash, at_step, crash

import tfpar
from tfpar.checkpoints import files as checkpoint_files

X, Y = table()
INPUTS = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 8},
    "dataset": lambda: {"x": tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(21, seed=1).batch(8)},
    "unknown length": lambda: {"x": batched().filter(lambda *_: True)},
    "generator": lambda: {"x": ((X[i : i + 4], Y[i : i + 4]) for i in range(12)), "steps_per_epoch": 3},
    "pipeline": lambda: {"x": tfpar.data.pipeline((X, Y), 8, augment=lambda x, y: (x + tf.random.normal([5]), y))},
}


def outcome(kind, *more, **options):
    keras.utils.set_random_seed(1)
    model = dense(keras.layers.Dropout(0.3), keras.layers.BatchNormalization(), optimizer=keras.optimizers.Adam(0.02))
    watchers = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        keras.callbacks.EarlyStopping(patience=2, min_delta=99, restore_best_weights=False),
        *more,
    ]
    history = tfpar.fit(
        model, **INPUTS[kind](), epochs=4, validation_data=(X, Y), callbacks=watchers, verbose=0, **options
    )
    return model.get_weights(), history.epoch, history.history


@functools.cache
def undisturbed(kind):
    return outcome(kind)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def crashed_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashed")
    with pytest.raises(Crash):
        resumable.train(at_step(5, crash), checkpoint_dir=folder, checkpoint_every=1)
    return folder


@pytest.fixture
def folder(crashed_folder, tmp_path):
    return shutil.copytree(crashed_folder, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("kind", INPUTS)
@settings(max_examples=2)
@given(step=st.integers(4, 8), every=st.integers(1, 2))
def test_a_resumed_job_ends_with_the_same_bits(tmp_path_factory, kind, step, every):
    options = {"checkpoint_dir": tmp_path_factory.mktemp("run"), "checkpoint_every": every}
    with pytest.raises(Crash):
        outcome(kind, at_step(step, crash), **options)
    np.testing.assert_equal(outcome(kind, at_step(step - 3, crash), **options), undisturbed(kind))


def test_a_finished_job_is_not_trained_again_but_can_be_extended(tmp_path):
    first = resumable.train(checkpoint_dir=tmp_path, epochs=2)
    assert resumable.train(at_step(0, crash), at_step(6, crash), checkpoint_dir=tmp_path, epochs=2) == first
    assert resumable.train(checkpoint_dir=tmp_path) == resumable.train()


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["on_train_batch_end", "on_test_batch_end"])
def test_a_signal_saves_and_exits_and_the_log_stays_whole(tmp_path, moment):
    def log():
        return keras.callbacks.CSVLogger(tmp_path / "log.csv")

    def terminate(batch, logs):
        if int(stop.model.optimizer.iterations) == 6:
            os.kill(os.getpid(), signal.SIGTERM)

    stop = keras.callbacks.LambdaCallback(**{moment: terminate})
    with pytest.raises(tfpar.Interrupted) as caught:
        outcome("arrays", log(), stop, checkpoint_dir=tmp_path / "run")
    assert caught.value.code == 143 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    np.testing.assert_equal(
        outcome("arrays", log(), at_step(5, crash), checkpoint_dir=tmp_path / "run"), undisturbed("arrays")
    )
    assert [row["epoch"] for row in csv.DictReader((tmp_path / "log.csv").read_text().splitlines())] == [
        "0",
        "1",
        "2",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("last_step", [3, 4])
def test_a_loop_replays_its_finished_runs(tmp_path, last_step):
    def program(limit=99, **options):
        keras.utils.set_random_seed(1)
        step, state, _ = loops.CASES["decorated_step_with_metrics"]()
        batches = ((X[i : i + 5], Y[i : i + 5]) if i < limit else crash() for i in range(9))
        loop, results = tfpar.Loop(step, state, **options), []
        for _ in range(3):
            state[2].reset_state()
            results.append(loop.run(batches, steps=3))
        return results, state[0].get_weights(), float(state[2].result()), float(state[3].result())

    with pytest.raises(Crash):
        program(last_step, checkpoint_dir=tmp_path, checkpoint_every=1)
    np.testing.assert_equal(program(checkpoint_dir=tmp_path, checkpoint_every=1), program())


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-30], lambda data: data[:200] + b"!" + data[201:], lambda _: b""]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(folder, damage):
    assert len(list(folder.glob("*.zip"))) == checkpoint_files.KEEP
    newest = max(folder.glob("*.zip"))
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match=f"{newest.name} is damaged"):
        assert checkpoint_files.Folder(folder).newest()["steps"] == 4


def test_a_full_disk_leaves_the_earlier_ones_whole(folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(folder)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(UserWarning, match="No space left"):
        assert resumable.train(checkpoint_dir=folder, checkpoint_every=2) == resumable.train()
    assert contents(folder) == before


def test_what_does_not_fit_is_refused_and_left_untouched(folder):
    before = contents(folder)
    with pytest.raises(ValueError, match="different model"):
        resumable.train(model=dense(), checkpoint_dir=folder)
    with pytest.raises(ValueError, match="other data"):
        resumable.train(checkpoint_dir=folder, batch_size=4)
    with checkpoint_files.Folder(folder).held(), pytest.raises(ValueError, match="Another running job"):
        resumable.train(checkpoint_dir=folder)
    assert contents(folder) == before
    with zipfile.ZipFile(folder / "checkpoint-000099.zip", "w") as archive:
        archive.writestr("manifest.json", f'{{"format": {checkpoint_files.FORMAT + 1}}}')
    with pytest.raises(ValueError, match="Upgrade tfpar"):
        resumable.train(checkpoint_dir=folder)


LEAVES = st.none() | st.integers() | st.floats() | st.text() | st.binary()
ARRAYS = arrays.arrays(
    st.sampled_from(["float32", "int64", "bool", "float16"]), arrays.array_shapes(min_dims=0, min_side=0)
)


@given(
    st.recursive(
        LEAVES | ARRAYS,
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_the_format_keeps_plain_data(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("format") / "checkpoint-1.zip"
    checkpoint_files.write(path, {"value": value})
    np.testing.assert_equal(checkpoint_files.read(path), {"value": value})
