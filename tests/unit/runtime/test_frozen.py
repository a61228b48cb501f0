"""Frozen weights are written once for a run, and no checkpoint is the worse for it."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from keras import callbacks, layers
from parity import table
from resumable import Crash, at_step, crash

import tfpar
from tfpar.checkpoints import frozen

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FROZEN_BYTES = 4 * 512 * 512


def train(*watching, offset=0.0, **options):
    keras.utils.set_random_seed(1)
    wide = layers.Dense(512, "tanh", lora_rank=2, name="wide")
    model = keras.Sequential([keras.Input((5,)), layers.Dense(512), wide, layers.Dense(1)])
    kernel(model).assign(kernel(model) + offset)
    model.compile(keras.optimizers.SGD(0.001), "mse")
    members = [each(model) if callable(each) else each for each in watching]
    tfpar.fit(model, *table(), 8, epochs=3, shuffle=False, verbose=0, xla="off", callbacks=members, **options)
    return model.get_weights()


def kernel(model):
    return model.get_layer("wide").non_trainable_weights[0]


def large_files(folder):
    return sorted(each for each in folder.rglob("*.zip") if each.stat().st_size > FROZEN_BYTES / 10)


@pytest.fixture(scope="module")
def undisturbed():
    return train()


@pytest.fixture(scope="module")
def crashed_folder(tmp_path_factory):
    with pytest.raises(Crash):
        train(at_step(6, crash), checkpoint_dir=(folder := tmp_path_factory.mktemp("crashed")), checkpoint_every=1)
    return folder


@pytest.fixture
def folder(crashed_folder, tmp_path):
    return shutil.copytree(crashed_folder, tmp_path / "run")


def test_they_are_written_once_and_a_resumed_run_gets_them_from_there(folder, undisturbed):
    (only,) = large_files(folder)
    written = only.stat().st_mtime_ns
    np.testing.assert_equal(train(offset=1, checkpoint_dir=folder, checkpoint_every=1), undisturbed)
    assert large_files(folder) == [only] and only.stat().st_mtime_ns == written


def test_a_damaged_file_is_refused_unless_the_program_has_those_weights(folder, undisturbed):
    (only,) = large_files(folder)
    only.write_bytes(only.read_bytes()[:-999])
    with pytest.raises(ValueError, match=r"frozen weights in .* are damaged"):
        train(offset=1, checkpoint_dir=folder)
    np.testing.assert_equal(train(checkpoint_dir=folder, checkpoint_every=1), undisturbed)
    (again,) = large_files(folder)
    assert again != only
    np.testing.assert_equal(train(offset=1, checkpoint_dir=folder), undisturbed)


@pytest.mark.slow
def test_a_frozen_weight_that_a_callback_changes_is_saved_again(tmp_path):
    def swapping(model):
        return callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, _: epoch or kernel(model).assign(kernel(model)[::-1])
        )

    with pytest.raises(Crash):
        train(swapping, at_step(6, crash), checkpoint_dir=tmp_path, checkpoint_every=1)
    np.testing.assert_equal(train(swapping, checkpoint_dir=tmp_path, checkpoint_every=1), train(swapping))
    assert len(large_files(tmp_path)) == 1  # the resumed run has frozen it anew


@given(arrays.arrays(st.sampled_from(["u1", "f2", "f4", "i8", "c16"]), arrays.array_shapes(max_side=4)), st.data())
def test_a_digest_ignores_the_sharding_and_tells_any_change(array, data):
    def digest(value, axis=0, cut=0):
        shards, shape = np.split(value, [cut], axis), tf.TensorShape(value.shape)
        return (
            frozen._digest(shards[0].copy(), shape, axis, 0) + frozen._digest(shards[1].copy(), shape, axis, cut)
        ) % 2**64

    axis = data.draw(st.integers(0, array.ndim - 1))
    assert digest(array) == digest(array, axis, data.draw(st.integers(0, array.shape[axis])))
    changed = array.copy()
    changed.reshape(-1).view("u1")[data.draw(st.integers(0, array.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert digest(changed) != digest(array)
