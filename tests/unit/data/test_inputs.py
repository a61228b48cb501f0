"""Sharding batches, and refusing bad input."""

import inspect
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from parity import batched, dense, table

import tfpar
from tfpar.data.adapters.arrays import Arrays
from tfpar.data.batch_shards import Replicas


def worker(rank, workers):
    backend = types.SimpleNamespace(devices=["CPU"], is_on_cpu=True)
    return types.SimpleNamespace(rank=rank, num_workers=workers, num_replicas=workers, backend=backend)


def real_rows(source, skip=0):
    """The rows of each batch that count on the source's worker."""
    cursor, batches = source.open(number=1, seed=5, skip=skip), []
    while cursor.fill():
        shards = cursor.peek()
        batches.append(shards.batches[0].numpy().tolist()[: shards.rows[source.replicas.local[0]]])
        cursor.drop()
    return batches


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 5), st.integers(0, 3))
def test_workers_shards_make_up_one_devices_batches(size, batch_size, workers, skip):
    def source(rank, count):
        return Arrays(worker(rank, count), np.arange(size), batch_size, None, shuffle=True)

    expected = real_rows(source(0, 1))
    assert sorted(row for batch in expected for row in batch) == list(range(size))
    by_worker = [real_rows(source(rank, workers), skip) for rank in range(workers)]
    assert [[row for shard in batch for row in shard] for batch in zip(*by_worker, strict=True)] == expected[skip:]


@pytest.mark.slow
@given(st.integers(1, 20), st.integers(2, 6))
def test_traced_shards_are_even_and_never_empty(size, count):
    replicas = Replicas(count, tuple(range(count)))
    shards = tf.function(replicas.shard, input_signature=[tf.TensorSpec([None], tf.int32)])(tf.range(size))
    rows = shards.rows.numpy()
    assert np.ptp(rows) <= 1 and all(len(batch) == max(1, n) for batch, n in zip(shards.batches, rows, strict=True))
    assert [int(row) for batch, n in zip(shards.batches, rows, strict=True) for row in batch[:n]] == list(range(size))


@pytest.mark.parametrize("name", ["fit", "evaluate", "predict"])
def test_arguments_are_keras_own(name):
    def positional(function):
        parameters = list(inspect.signature(function).parameters.values())[1:]
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(tfpar, name)) == positional(getattr(keras.Model, name))


X, Y = table()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"x": X, "y": Y[1:]}, "differ in length: 21, 20"),
        (lambda: {"x": X[:0], "y": Y[:0]}, "empty"),
        (lambda: {"x": batched().take(0)}, "empty"),
        (lambda: {"x": batched().filter(lambda *_: False)}, "empty"),
        (lambda: {"x": iter([])}, "empty"),
        (lambda: {"x": batched().repeat()}, "steps_per_epoch"),
        (lambda: {"x": batched(), "y": Y}, "Remove y"),
        (lambda: {"x": tf.data.Dataset.range(4)}, r"\.batch\(size\)"),
        (lambda: {"x": X.tolist(), "y": Y}, "np.asarray"),
        (lambda: {"x": X, "y": Y, "batch_size": 0}, "batch_size is 0"),
        (lambda: {"x": X, "y": Y, "validation_split": 0.99}, "leaves 0 of 21"),
        (lambda: {"x": X, "y": Y, "validation_data": (X, Y[1:])}, "differ in length"),
        (lambda: {"x": X, "y": Y, "xla": True}, "Choose one of"),
        (lambda: {"x": X, "y": Y, "sample_weight": Y[:, 0], "class_weight": {0: 2}}, "sample_weight alone"),
    ],
)
def test_bad_input_is_refused_and_the_model_untouched(arguments, message):
    model = dense()
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        tfpar.fit(model, **arguments(), verbose=0)
    np.testing.assert_equal(model.get_weights(), before)


def test_an_uncompiled_model_is_refused():
    with pytest.raises(ValueError, match=r"model\.compile"):
        tfpar.fit(keras.Sequential([keras.layers.Dense(1)]), X, Y)


def test_a_joined_job_keeps_its_backend():
    assert tfpar.init() is tfpar.init("single")
    with pytest.raises(tfpar.SetupError, match="cannot change"):
        tfpar.init("horovod")


def test_a_short_last_batch_and_a_second_fit_trace_nothing_new():
    traces = []

    class Counting(keras.layers.Layer):
        def call(self, x):
            traces.append(x.shape)
            return x

    model = dense(Counting())
    tfpar.fit(model, X[:16], Y[:16], batch_size=8, verbose=0)
    before = len(traces)
    tfpar.fit(model, X, Y, batch_size=8, epochs=2, verbose=0)
    assert len(traces) == before
