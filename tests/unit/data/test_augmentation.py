"""A pipeline's `augment`: the same batches on any number of workers, each of which computes only its own rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers
from test_pipeline import rows

from tfpar.compiler.analysis import functions
from tfpar.data import pipeline
from tfpar.data.pipelines.lanes import Lanes

IMAGES = np.random.default_rng(0).integers(0, 256, (11, 8, 8, 3)).astype("float32")


def on_workers(data, workers, number=0):
    """The global batches that the workers' shards make up."""
    shards = []
    for rank in range(workers):
        lanes = Lanes(data._records.size, data.batch_size, workers, rank)
        batches = zip(data._batches(lanes, number, seed=0), lanes.rows()[:, rank], strict=True)
        shards.append([tf.nest.flatten(batch)[0][:count] for batch, count in batches])
    return np.concatenate([shard for batch in zip(*shards, strict=True) for shard in batch])


def mix_up(x, seed, partner):
    weight = tf.random.stateless_uniform([tf.shape(x)[0], 1, 1, 1], seed)
    return weight * x + (1 - weight) * partner


@pytest.mark.parametrize(
    "augment",
    [
        lambda x, seed: x + tf.random.stateless_uniform(tf.shape(x), seed),
        lambda x: x + tf.random.uniform(tf.shape(x)),
        keras.layers.GaussianNoise(1.0),
    ],
    ids=["seed", "tf.random", "layer"],
)
def test_augmentation_follows_from_seed_and_step(augment):
    def make(seed=1):
        return pipeline(np.zeros((12, 2)), 3, augment=augment, seed=seed)

    data = make()
    first, second = rows(data), rows(data)
    assert len(np.unique([first, second, rows(make(2))])) == 3 * first.size
    np.testing.assert_array_equal(rows(make()), first)
    np.testing.assert_array_equal(rows(make()._batches(Lanes(12, 3, 1, 0), number=1, seed=0, skip=2)), second[6:])


OWN_ROWS = {
    "arithmetic": lambda x: x * 2,
    "flip": lambda x, seed: tf.image.stateless_random_flip_left_right(x, seed),
    "tf.image": lambda x: tf.image.random_flip_up_down(tf.image.random_brightness(x, 9.0)),
    "noise": lambda x: x + tf.random.normal(tf.shape(x)),
    "layers": keras.Sequential(
        [layers.RandomTranslation(0.2, 0.2), layers.RandomContrast(0.5), layers.RandomErasing()]
    ),
    "batch size": lambda x: x / tf.cast(tf.shape(x)[0], x.dtype),
    "place in the batch": lambda x: x + tf.cast(tf.range(tf.shape(x)[0]), x.dtype)[:, None, None, None],
    "partner": mix_up,
}
AT_TIMES = {"now and then": lambda x: tf.where(tf.random.uniform([]) < 0.5, tf.roll(x, 1, 0), x)}
GLOBAL = {
    "maximum": lambda x: x / tf.reduce_max(x) + tf.random.normal([]),
    "flag from the rows": lambda x: tf.where(tf.reduce_mean(x) > 127, x + 1, x),
    "more rows": lambda x: tf.concat([x, x + tf.random.normal([])], 0),
    "python": lambda x: tf.ensure_shape(tf.numpy_function(np.flipud, [x], x.dtype, stateful=False), x.shape),
    "state in a loop": lambda x: tf.map_fn(tf.image.random_flip_left_right, x),
    "MixUp": layers.MixUp(),
}


@pytest.mark.parametrize("name", [*OWN_ROWS, *AT_TIMES])
def test_workers_get_the_batches_of_one(name):
    data = pipeline(IMAGES, 5, augment=(OWN_ROWS | AT_TIMES)[name], seed=1)
    for number, workers in enumerate([2, 3, 6]):
        np.testing.assert_allclose(on_workers(data, workers, number), on_workers(data, 1, number), atol=1e-3)
    lanes = Lanes(11, 5, 2, 1)
    assert (data._to_read(lanes) == lanes) == (name in OWN_ROWS)


@pytest.mark.parametrize("name", GLOBAL)
def test_what_mixes_rows_is_not_divided(name):
    data = pipeline(IMAGES, 5, augment=GLOBAL[name])
    assert not data._can_divide(Lanes(11, 5, 2, 1)) and len(rows(data._batches(Lanes(11, 5, 2, 1), 0, 0))) >= 11


@settings(max_examples=8)
@given(st.integers(1, 11), st.integers(1, 6), st.integers(2, 4), st.sampled_from(["memory", None]))
def test_partners_are_other_examples_and_the_same_on_any_workers(size, batch_size, workers, cache):
    source = tf.data.Dataset.range(size)
    data = pipeline(source, batch_size, lambda x: x + 1, lambda x, partner: tf.stack([x, partner], 1), cache, seed=1)
    pairs = on_workers(data, workers)
    np.testing.assert_array_equal(pairs, on_workers(data, 1))
    assert sorted(pairs[:, 0]) == sorted(pairs[:, 1]) == list(range(1, size + 1))
    assert size < 8 * batch_size or (pairs[:, 0] != pairs[:, 1]).any()


def test_random_ops_with_one_seed_draw_alike_and_others_do_not():
    def augment(x):
        return tf.stack([tf.random.uniform(tf.shape(x), seed=seed) for seed in (7, 7, None, None)], 1)

    drawn = rows(pipeline(np.zeros(6, "float32"), 3, augment=augment))
    assert (drawn[:, 0] == drawn[:, 1]).all() and len(np.unique(drawn)) == 18


def test_rand_augment_gives_the_layers_result_with_a_fraction_of_its_ops():
    data = pipeline(np.tile(IMAGES, (4, 1, 1, 1)), 3, augment=layers.RandAugment(), shuffle=False, seed=1)
    found, augmentation = on_workers(data, 1), data._augmentation
    np.testing.assert_allclose(on_workers(data, 2), found, atol=1e-3)
    compiled, augmentation._compiled = augmentation._for_worker(Lanes(44, 3, 1, 0)), None
    np.testing.assert_allclose(on_workers(data, 1), found, atol=1e-3)
    assert len(list(functions.all_ops(compiled.graph))) < 4000
    assert "ImageProjectiveTransformV3" not in {op.type for op in compiled.graph.get_operations()}


def test_a_choice_between_tensors_of_unknown_rank_still_broadcasts():
    def augment(x):
        hidden = tf.squeeze(x)  # of unknown rank, since the batch may have one row
        return tf.reshape(
            tf.where(tf.size(x) > 0, tf.squeeze(x[:, :1, :1, :1] * 0)[..., None], hidden[..., 0, 0, :]), [-1, 3]
        )

    np.testing.assert_array_equal(rows(pipeline(IMAGES[:6], 3, augment=augment)), np.zeros((6, 3)), strict=False)
