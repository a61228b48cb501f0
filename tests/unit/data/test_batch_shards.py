"""The replicas' shards are slices of the batches that one device gets, whatever the input does."""

import functools
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tfpar
from tfpar.data.adapters import inspection
from tfpar.data.adapters.inputs import as_source
from tfpar.data.batch_shards import BatchShards, Replicas, join, spec_of


def worker(rank, workers):
    """One of a job's workers, to which all others seem to answer as it does."""
    return types.SimpleNamespace(
        rank=rank,
        num_workers=workers,
        num_replicas=workers,
        is_chief=rank == 0,
        exchange=lambda topic, value: [value] * workers,
        backend=types.SimpleNamespace(devices=["CPU"], is_on_cpu=True, place=types.SimpleNamespace(local_size=workers)),
    )


def read(source, skip=0):
    """A pass, read in a graph as the runtime reads it."""
    source.sync()
    cursor, found, traced = source.open(number=1, seed=5, skip=skip), [], {}
    while cursor.fill():
        key = cursor.reader, repr(cursor.specs)
        if key not in traced:
            traced[key] = tf.function(cursor.reader.read, input_signature=cursor.specs, autograph=False)
        assert cursor.reader.ready(cursor.fixed, cursor.carry)
        found.append(traced[key](cursor.fixed, cursor.carry))
        cursor.drop()
    cursor.close()
    return found


def joined(make, workers, skip=0):
    """The global batches that the shards of so many workers make up."""
    passes = [read(as_source(worker(rank, workers), make(), None, None, False), skip) for rank in range(workers)]
    batches = []
    for shards in zip(*passes, strict=True):
        np.testing.assert_equal([each.leaf_rows.numpy() for each in shards], [shards[0].leaf_rows.numpy()] * workers)
        batches.append(join([each.batches[0] for each in shards], shards[0].leaf_rows))
    return batches


def assert_same(actual, expected):
    tf.nest.assert_same_structure(actual, expected, check_types=False)
    for got, wanted in zip(
        *(tf.nest.flatten(each, expand_composites=True) for each in (actual, expected)), strict=True
    ):
        if np.asarray(wanted).dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


def mixed_batch(lengths):
    dense, ragged, sparse, text = map(np.arange, lengths)
    return {
        "dense": tf.constant(dense[:, None] * [1.0, 2.0]),
        "nothing": None,
        "others": (
            tf.constant(7),
            tf.ragged.range(ragged % 3),
            tf.sparse.from_dense(np.eye(4)[sparse % 4] * (sparse % 3)[:, None]),
            tf.as_string(text),
        ),
    }


@functools.cache
def sharding(count, traced):
    replicas = Replicas(count, tuple(range(count)))
    if not traced:
        return replicas.shard
    spec = spec_of(mixed_batch([1] * 4), any_rows=True)
    return tf.function(lambda batch: replicas.shard(batch), autograph=False).get_concrete_function(spec)


@given(st.lists(st.integers(0, 7), min_size=4, max_size=4), st.integers(1, 4), st.booleans())
def test_each_leaf_is_sharded_by_its_own_length_and_joined_again(lengths, count, traced):
    batch = mixed_batch(lengths)
    shards = sharding(count, traced)(batch)
    counts = shards.leaf_rows.numpy()
    assert counts.dtype == np.int32 and np.ptp(counts, axis=1).max() <= 1
    assert counts.sum(1).tolist() == (lengths if traced or len(set(lengths)) > 1 else lengths[:1])
    np.testing.assert_array_equal(shards.rows, counts[0])
    assert_same(join(shards.batches, shards.leaf_rows), batch)


X = np.random.default_rng(0).normal(size=(11, 3)).astype("float32")
IDS = np.arange(11)


def examples():
    return tf.data.Dataset.from_tensor_slices((X, IDS))


def lengths_that_diverge():
    """The second leaf runs short in the last batch only."""
    return tf.data.Dataset.zip(tf.data.Dataset.range(9).batch(3), tf.data.Dataset.range(7).batch(3))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: (X, IDS), [1]),
        (lambda: examples().batch(5).prefetch(1), [1, 1, 1]),
        (lambda: examples().map(lambda x, y: (x, tf.range(y))).padded_batch(5), [1, 1, 1]),
        (lambda: examples().batch(5).map(lambda x, y: (tf.sort(x, 0), y)), [1, 1, 1]),
        (lambda: tfpar.data.pipeline((X, IDS), 5, augment=lambda x, y: (x[::-1], y)), [1, 1, 1]),
        (lambda: tf.data.Dataset.zip(examples().batch(5), examples().batch(2)), [4, 4, 4]),
        (lengths_that_diverge, [1, 1, 2]),
        (lambda: ((X[:4], IDS[:rows]) for rows in (4, 3, 4)), [1, 2, 1]),
    ],
    ids=["arrays", "batch", "padded", "map after batch", "pipeline", "zip", "last batch", "generator"],
)
def test_leaves_of_one_length_have_one_list_of_row_counts(make, expected, workers):
    shards = read(as_source(worker(0, workers), make(), None, None, False))
    assert [tuple(each.leaf_rows.shape) for each in shards] == [(lists, workers) for lists in expected]


def test_a_loop_goes_on_when_the_leaves_lengths_diverge():
    sums = tf.Variable([0, 0], dtype=tf.int64)

    def step(batch):
        sums.assign_add([tf.reduce_sum(leaf) for leaf in batch])

    tfpar.Loop(step, [sums], steps_per_call=10).run(lengths_that_diverge())
    assert sums.numpy().tolist() == [36, 21]


@functools.cache
def feature_space():
    kinds = keras.utils.FeatureSpace
    with tf.init_scope():
        features = {"a": kinds.float_discretized(3), "b": kinds.integer_categorical()}
        space = kinds(features, crosses=[kinds.cross(("a", "b"), 7)])
        space.adapt(tf.data.Dataset.from_tensors({"a": X[:, 0], "b": IDS}))
        space.get_encoded_features()
    return space


def noisy():
    return examples().map(lambda x, y: (x + 0 * tf.random.normal([3]), y))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize(
    ("make", "on_shards"),
    [
        (lambda: noisy().batch(5), True),
        (lambda: noisy().batch(5).map(lambda x, y: (x[:, 1:] / 2, tf.one_hot(y, 11))).prefetch(1), True),
        (lambda: examples().batch(5).map(lambda x, y: {"x": keras.layers.Rescaling(2.0)(x), "y": y}), True),
        (lambda: noisy().batch(5).map(lambda x, y: (x - tf.reduce_mean(x, 0), y)), False),
        (lambda: noisy().batch(5).map(lambda x, y: (x[::-1], y)).map(lambda x, y: (x + 1, y)), False),
        (lambda: examples().batch(5).map(lambda x, y: (tf.cumsum(x) + 0 * tf.random.normal([]), y)), False),
        (lambda: examples().batch(5, drop_remainder=True).map(lambda x, y: (x * X[:5], y)), True),
        (lambda: examples().batch(5).map(lambda x, y: (x / tf.cast(tf.shape(x)[0], x.dtype), y)), True),
        (lambda: examples().batch(5).map(lambda x, y: (feature_space()({"a": x[:, 0], "b": y}), y)), True),
        (lambda: examples().batch(5).map(lambda x, y: (tf.concat([x, -x], 0), y)), False),
        (lambda: tf.data.Dataset.zip(examples().batch(5), examples().batch(2)), False),
        (lengths_that_diverge, False),
    ],
)
def test_only_row_wise_maps_run_on_shards(make, on_shards, workers):
    expected = list(make())
    assert_same(joined(make, workers), expected)
    assert_same(joined(make, workers, skip=1), expected[1:])
    replicas = Replicas(workers, (0,))
    sharded = inspection.sharded(make(), replicas, inspection.divided_maps(make(), replicas))
    assert (sharded is not None and isinstance(sharded.element_spec[0], BatchShards)) == on_shards


def numbers():
    return tf.data.Dataset.range(23)


def with_noise(number):
    return number + tf.random.uniform([], 0, 1, tf.int64)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers().shuffle(23).map(lambda x: x + 0).batch(5).prefetch(1),
        lambda: numbers().shuffle(23).map(with_noise).batch(5),
        lambda: numbers().shuffle(23).filter(lambda x: x >= 0).padded_batch(5),
        lambda: numbers().batch(4).shuffle(6).interleave(tf.data.Dataset.from_tensor_slices, 2).batch(5),
        lambda: tf.data.Dataset.zip({"x": numbers().shuffle(23)}, numbers()).map(lambda x, _: x["x"]).batch(5),
        lambda: numbers().take(9).concatenate(numbers().skip(9).shuffle(9)).batch(4).unbatch().batch(5),
        lambda: tfpar.data.pipeline(numbers(), 5, cache=None),
        lambda: tfpar.data.pipeline(numbers(), 5),
    ],
    ids=["map", "random map", "filter", "interleave", "zip", "concatenate", "uncached", "cached"],
)
def test_a_pass_that_goes_on_with_other_workers_has_each_example_once(make):
    tf.random.set_seed(None)
    for before, after in (1, 3), (2, 1):
        seen = np.concatenate([*joined(make, before)[:2], *joined(make, after, skip=2)]).tolist()
        assert sorted(seen) == list(range(23)) != seen


def test_an_order_that_cannot_be_repeated_is_known():
    def repeats(dataset):
        return as_source(worker(0, 1), dataset.batch(5), None, None, False).repeats_its_order()

    tf.random.set_seed(None)
    assert repeats(numbers().shuffle(9)) and repeats(numbers().shuffle(9, seed=1, reshuffle_each_iteration=False))
    assert not repeats(numbers().shuffle(9, reshuffle_each_iteration=False))
    assert not repeats(numbers().flat_map(lambda x: tf.data.Dataset.range(x).shuffle(9)))
