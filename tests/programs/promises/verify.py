"""Checks of `tfpar.verify` that need several replicas."""

from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers

import tfpar
from promises.base import check, everywhere_alike
from tfpar.backends.collectives import Collectives

_generator = np.random.default_rng(0)
X, Y = _generator.normal(size=(7, 64)).astype("float32"), _generator.normal(size=(7, 1)).astype("float32")


def regressor(*middle, seed=1):
    keras.utils.set_random_seed(seed)
    stack = [layers.Dense(64, "tanh", name="hidden"), *middle, layers.Dense(1, name="head")]
    model = keras.Sequential([keras.Input((64,)), *stack])
    model.compile("adam", "mse")
    return model


@check(replicas=2)
def verify_passes_a_sharded_step_and_leaves_each_worker_its_own_model(job):
    model = regressor(layers.BatchNormalization(name="norm"), layers.Dropout(0.5), seed=job.rank)
    before = [each.numpy() for each in model.variables]
    found = tfpar.verify(model, tfpar.data.per_worker((X + job.rank, Y)), batch_size=6, shard="all")
    assert (found.layers, found.replicas, found.batch_size) == (("hidden", "norm", "head"), job.num_replicas, 6)
    assert found.sharded_bytes == 3 * 4 * 64 * 64 and found.difference < 1e-2
    everywhere_alike(job, repr(found))
    np.testing.assert_equal([each.numpy() for each in model.variables], before)
    assert not model.optimizer.built


@check(replicas=2)
def verify_raises_on_every_worker_when_an_all_reduce_is_wrong(job):
    model, right = regressor(), Collectives.all_reduce

    def averaging(self, values, site, *args, **kwargs):
        total = right(self, values, site, *args, **kwargs)
        return total / job.num_replicas if (values.shape.num_elements() or 0) > 4096 else total

    with mock.patch.object(Collectives, "all_reduce", averaging), pytest.raises(tfpar.VerificationError) as raised:
        tfpar.verify(model, X, Y)
    assert set(raised.value.layers) == {"hidden", "head"}
    everywhere_alike(job, str(raised.value))


@check(replicas=2)
def verify_refuses_what_one_device_cannot_match(job):
    with pytest.raises(ValueError, match=r'With batch_norm="local".*by design'):
        tfpar.verify(regressor(layers.BatchNormalization()), X, Y, batch_norm="local")
    with tfpar.sharded():
        model = regressor()
    with pytest.raises(ValueError, match="held only in shards"):
        tfpar.verify(model, X, Y)
