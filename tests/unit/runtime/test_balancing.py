"""The arithmetic of `shares=`. tests/programs/promises/batch_shards.py has it at work in jobs."""

import types

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tfpar.data.batch_shards import Replicas, ShardRatios
from tfpar.data.pipelines.lanes import Lanes
from tfpar.options import Options
from tfpar.runtime.tuning.balancing import Balancer

WEIGHTS = st.lists(st.floats(0.01, 100), min_size=1, max_size=6)


@given(WEIGHTS, st.integers(0, 5000))
def test_rows_add_up_follow_the_weights_and_grow_with_the_batch(weights, total):
    ratios = ShardRatios(weights)
    rows = ratios.rows(total)
    assert rows.sum() == total and (ratios.rows(total + 1) >= rows).all()
    assert np.abs(rows - total * np.divide(weights, sum(weights))).max() <= len(weights) / 2 * (1 + total // 1024)
    np.testing.assert_array_equal(ratios.rows(tf.constant(total)), rows)


@given(st.sampled_from([1, 2, 4, 8]), st.integers(0, 5000))
def test_equal_weights_give_even_batch_shards(count, total):
    np.testing.assert_array_equal(ShardRatios([3] * count).rows(total), Replicas(count, ()).rows(total))


@given(WEIGHTS, st.integers(1, 60), st.integers(1, 20))
def test_a_pipelines_batches_do_not_depend_on_the_weights(weights, size, batch_size):
    def batches(lanes):
        order = lanes.members()[lanes.order(np.random.default_rng(1))]
        return [order[step * lanes.width :][:rows] for step, rows in enumerate(lanes.rows()[:, lanes.rank])]

    by_rank = [batches(Lanes(size, batch_size, len(weights), rank, tuple(weights))) for rank in range(len(weights))]
    for batch, *shards in zip(batches(Lanes(size, batch_size, 1, 0)), *by_rank, strict=True):
        np.testing.assert_array_equal(np.concatenate(shards), batch)


@pytest.mark.parametrize("shares", ["even", [], [1, 0], [1, -2], [1, np.nan], [np.inf, 1], ["1", "2"], 2, {0: 1}, True])
def test_bad_shares_are_refused(shares):
    with pytest.raises(ValueError, match="positive number for each replica"):
        Options(shares=shares)


def test_shares_may_be_any_sequence_of_numbers():
    assert {Options(shares=each) for each in ([2, 1], (2.0, 1.0), np.array([2, 1]))} == {Options(shares=[2, 1])}


def simulate(balancer, speeds, calls):
    """Replicas that take a fixed time and a time for each row. Returns how often the ratios changed."""
    changes = 0
    for _ in range(calls):
        busy = 0.002 + balancer.ratios.rows(120) / np.array(speeds)
        balancer.add(10, 1200, 10 * (busy.max() + 0.001), 10 * (busy.max() + 0.001 - busy))
        changes += balancer.look(10 * (busy.max() + 0.001))
    return changes


def test_auto_follows_the_speeds_and_then_rests():
    backend = types.SimpleNamespace(devices=["CPU"] * 3)
    job = types.SimpleNamespace(num_replicas=3, backend=backend, exchange=lambda topic, value: [value])
    balancer = Balancer(job, "auto")
    assert simulate(balancer, [1000, 1020, 990], 20) == 0
    for speeds, rows in ([1000, 500, 1500], [40, 20, 60]), ([2000, 1000, 1000], [60, 30, 30]):
        assert 1 <= simulate(balancer, speeds, 200) <= 3
        np.testing.assert_allclose(balancer.ratios.rows(120), rows, atol=2)
        assert simulate(balancer, speeds, 200) == 0


def test_workers_only_talk_when_a_look_is_due():
    topics = []
    job = types.SimpleNamespace(num_replicas=3, backend=types.SimpleNamespace(devices=["CPU"] * 3))
    job.exchange = lambda topic, value: topics.append(topic) or [value]
    simulate(Balancer(job, "auto"), [1000, 1000, 1000], 200)
    assert 3 <= len(topics) <= 12
