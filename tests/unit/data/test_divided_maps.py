"""A map after `batch` that is divided gives the same rows for a batch shard as for the global batch."""

import numpy as np
import pytest
import tensorflow as tf

from tfpar.data.adapters.inspection import divided_maps
from tfpar.data.batch_shards import BatchShards, Replicas

# As many rows as columns, so that a mix-up of the axes raises no error.
X = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")
CAPTURED = tf.constant(X)

ROW_WISE = {
    "arithmetic": lambda x: tf.where(x > 0, (x - CAPTURED[0]) / X[:1], tf.exp(x)),
    "reduction": lambda x: x - tf.reduce_mean(x, -1, keepdims=True),
    "one hot": lambda x: tf.one_hot(tf.argmax(x, 1), 4),
    "slices": lambda x: (x[:, 1:], x[..., 0], x[..., None], x[:, ::-1]),
    "concat": lambda x: tf.concat([x, tf.reverse(x, [1])], 1),
    "batch size": lambda x: x / tf.cast(tf.shape(x)[0], x.dtype),
    "resize": lambda x: tf.image.resize(tf.expand_dims(tf.expand_dims(x, -1), 1), (2, 2)),
}
OTHERS = {
    "mean of rows": lambda x: x - tf.reduce_mean(x, 0),
    "negative axis": lambda x: tf.reverse(x, [-2]),
    "mean of all": lambda x: x - tf.reduce_mean(x),
    "rows broadcast as columns": lambda x: x + x[:, 0],
    "constant with rows": lambda x: x + CAPTURED,
    "constant result": lambda x: (x, tf.ones([4])),
    "new first axis": lambda x: tf.expand_dims(x, -3),
    "new first axis by index": lambda x: x[None],
    "one hot first": lambda x: tf.one_hot(tf.argmax(x, 1), 4, axis=0),
    "reversed": lambda x: x[::-1],
    "later rows": lambda x: x[1:],
    "empty ellipsis": lambda x: x[..., 1:, :],
    "joined rows": lambda x: tf.concat([x, x], 0),
    "one random number for all rows": lambda x: x + tf.random.normal([]),
    "nested function": lambda x: tf.function(tf.cumsum)(x),
    "python": lambda x: tf.numpy_function(np.flipud, [x], x.dtype, stateful=False),
}


def divided(function):
    """The map for the second of two workers, if it needs no other rows."""
    return divided_maps(tf.data.Dataset.from_tensor_slices(X).batch(3).map(function), Replicas(2, (1,)))


@pytest.mark.parametrize("name", ROW_WISE)
def test_a_row_wise_function_is_divided(name):
    (on_shards,) = divided(ROW_WISE[name])
    (shard,) = on_shards(BatchShards.of_one_length((tf.constant(X[1:]),), [1, 3])).batches
    for own, full in zip(*map(tf.nest.flatten, (shard, ROW_WISE[name](tf.constant(X)))), strict=True):
        np.testing.assert_allclose(own, full[1:], rtol=1e-6)


@pytest.mark.parametrize("name", OTHERS)
def test_other_functions_get_the_global_batch(name):
    assert divided(OTHERS[name]) is None
