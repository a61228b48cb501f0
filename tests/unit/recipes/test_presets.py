"""The presets of `--augment`."""

import types

import numpy as np
import pytest
import tensorflow as tf
from tfpar.recipes.classifier import augmentation

from tfpar.data import pipeline
from tfpar.data.pipelines.lanes import Lanes

PHOTO = np.random.default_rng(0).integers(40, 200, (1, 16, 16, 3)).astype("float32")
GREY = PHOTO.mean(-1, keepdims=True)


def settings(name, **changes):
    return types.SimpleNamespace(
        **{"augment": name, "image_size": 16, "shift": 0.1, "flip": True, "erase": 0.5} | changes
    )


def strengths(**chosen):
    return {name: tf.constant([chosen.get(name, 0.0)]) for name in augmentation._OPERATIONS.split()}


@pytest.mark.parametrize(("name", "channels"), [("basic", 3), ("strong", 3), ("strong", 1)])
def test_a_worker_computes_just_its_own_rows_of_the_same_batches(name, channels):
    images = np.random.default_rng(0).integers(0, 256, (30, 16, 16, channels)).astype("float32")
    data = pipeline((images, np.arange(30, dtype="int32")), 5, augment=augmentation.preset(settings(name), 30), seed=0)
    lanes = Lanes(30, 5, 3, 1)
    assert data._can_divide(lanes) and data._to_read(lanes) == lanes
    for own, whole in zip(data._batches(lanes, 0, 0), data, strict=True):
        for shard, batch in zip(own, whole, strict=True):
            np.testing.assert_array_equal(shard, batch[lanes.span])
        assert np.min(whole[0]) >= 0 and np.max(whole[0]) <= 255.001


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, PHOTO),
        ({"brightness": -0.5}, 0.55 * PHOTO),
        ({"contrast": -0.5}, 0.55 * PHOTO + 0.45 * PHOTO.mean()),
        ({"color": -0.5}, 0.55 * PHOTO + 0.45 * GREY),
        ({"posterize": 1.0}, PHOTO // 16 * 16),
        ({"solarize": -0.5}, np.where(PHOTO > 127.5, 255 - PHOTO, PHOTO)),
        ({"autocontrast": 0.1}, (PHOTO - PHOTO.min((1, 2))) * 255 / np.ptp(PHOTO, (1, 2))),
    ],
    ids=str,
)
def test_colour_operations(chosen, expected):
    np.testing.assert_allclose(augmentation._recoloured(tf.constant(PHOTO), strengths(**chosen)), expected, atol=1.01)


def test_a_crop_stays_inside_the_image_and_keeps_its_direction():
    ramp = tf.broadcast_to(tf.stack(tf.meshgrid(tf.range(32.0), tf.range(32.0)), -1), [50, 32, 32, 2])
    cropped = augmentation._cropped(ramp, [1, 2], settings("strong", flip=False)).numpy()
    across, down = np.diff(cropped[..., 0], axis=2), np.diff(cropped[..., 1], axis=1)
    assert across.min() > 0.9 and down.min() > 0.9 and np.ptp(across, (1, 2)).max() < 1e-3
    areas = across.mean((1, 2)) * down.mean((1, 2)) / 4
    assert 0.34 < areas.min() < 0.45 and 0.85 < areas.max() <= 1.001


def test_a_mixed_label_is_the_share_of_each_image():
    black, white = ((tf.fill([40, 16, 16, 3], value), tf.fill([40, 1], value)) for value in (0.0, 1.0))
    images, labels = augmentation._mixed(black, white, [1, 2])
    np.testing.assert_allclose(np.mean(images, (1, 2, 3)), labels[:, 0], atol=1e-5)
    assert {len(np.unique(each)) for each in images} == {1, 2}  # MixUp and CutMix
