"""NVIDIA DALI pipelines, on DALI's CPU operators. promises/dali.py has them in jobs of several workers."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nvidia.dali import fn, pipeline_def
from promises.dali import COUNT, photos, reading, small_model

import tfpar


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return photos(tmp_path_factory.mktemp("photos"))


def numbers(batches):
    return [label for _, labels in batches for label in labels[:, 0].tolist()]


@settings(max_examples=25)
@given(
    own_batch=st.integers(1, 7),
    batch_size=st.none() | st.integers(3, 13),
    shards=st.integers(1, 3),
    reader=st.fixed_dictionaries(dict.fromkeys(["random_shuffle", "pad_last_batch", "stick_to_shard"], st.booleans())),
    abandoned=st.integers(0, 2),
)
def test_each_pass_has_each_example_once(root, own_batch, batch_size, shards, reader, abandoned):
    readers = [
        tfpar.data.pipeline(reading(root, own_batch, shard_id=shard, num_shards=shards, **reader), batch_size)
        for shard in range(shards)
    ]
    for number in range(4):
        if number == abandoned:
            [(next(iter(each)), each.first_batch()) for each in readers]
        passes = [list(each) for each in readers]
        assert sorted(number for batches in passes for number in numbers(batches)) == list(range(COUNT))
        assert all(each.length in (None, len(batches)) for each, batches in zip(readers, passes, strict=True))


def test_training_and_prediction_equal_keras_on_the_same_images(root):
    ((images, labels),) = tfpar.data.pipeline(reading(root, COUNT))
    model, twin, data = small_model(), small_model(), tfpar.data.pipeline(reading(root, 4))
    history = tfpar.fit(model, data, epochs=2, verbose=0)
    expected = keras.Model.fit(twin, images, labels, 4, epochs=2, shuffle=False, verbose=0)
    np.testing.assert_allclose(history.history["loss"], expected.history["loss"], rtol=1e-5)
    np.testing.assert_allclose(tfpar.predict(model, data, verbose=0), twin.predict(images, verbose=0), atol=1e-5)
    assert len(data) == 3 and len(tfpar.data.pipeline(reading(root, 4), drop_remainder=True)) == 2


def test_an_external_source_ends_its_own_passes():
    @pipeline_def(batch_size=2, num_threads=1, device_id=None)
    def counting():
        return fn.external_source([np.float32([[0], [1]]), np.float32([[2], [3]])], cycle="raise") + 1

    data = tfpar.data.pipeline(counting(), 3)
    assert [[batch.ravel().tolist() for batch in iter(data)] for _ in range(2)] == [[[1, 2, 3], [4]]] * 2


def test_what_cannot_work_is_refused(root):
    with pytest.raises(ValueError, match="Do that work with its operators"):
        tfpar.data.pipeline(reading(root, 4), augment=lambda x, y: (x, y))
    with pytest.raises(ValueError, match="shard 0 of 2, which do not make up the data"):
        tfpar.fit(small_model(), tfpar.data.pipeline(reading(root, 4, num_shards=2)))
    with pytest.raises(ValueError, match=r"several shapes.*fn\.resize"):
        next(iter(tfpar.data.pipeline(reading(root, 4, size=None))))
