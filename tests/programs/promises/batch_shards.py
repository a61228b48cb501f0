"""Checks of `shares=`. They run in every job of several replicas, as those in `base.py` do."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from parity import dense, table

import tfpar
from promises.base import check
from tfpar.runtime import program
from tfpar.runtime.tuning import balancing

X, Y = table(45)


def inputs():
    examples = tf.data.Dataset.from_tensor_slices((X, Y))
    return {
        "arrays": lambda: (X, Y),
        "dataset": lambda: examples.map(lambda x, y: (x + 0, y)).batch(10),
        "pipeline": lambda: tfpar.data.pipeline((X, Y), 10, lambda x, y: (x + 0, y), shuffle=False),
        "generator": lambda: ((X[start : start + 10], Y[start : start + 10]) for start in range(0, len(X), 10)),
    }


def seeded():
    keras.utils.set_random_seed(1)
    return dense(layers.BatchNormalization(), layers.Dropout(0.3))


def trains_like_one_device(shares, patch):
    """Returns the row counts with which each kind of input began its graph calls."""
    oracle, model, advance, seen = seeded(), seeded(), program.Program.advance, {}
    loop = tfpar.Loop(model.train_step, [model], shares=shares, steps_per_call=2)

    def noting_rows(self, cursor, *arguments):
        seen.setdefault(name, []).append(np.asarray(cursor.peek().rows).tolist())
        return advance(self, cursor, *arguments)

    patch.setattr(program.Program, "advance", noting_rows)
    for name, make in inputs().items():
        oracle.fit(X, Y, 10, shuffle=False, verbose=0)
        loop.run(make(), 10)
        for got, wanted in zip(model.get_weights(), oracle.get_weights(), strict=True):
            np.testing.assert_allclose(got, wanted, atol=2e-5, err_msg=name)
    return seen


@check(replicas=2)
def given_shares_apply_to_every_kind_of_input(job):
    shares = {2: [1, 9], 3: [1, 7, 2], 4: [1, 5, 3, 1]}[job.num_replicas]
    with pytest.MonkeyPatch.context() as patch:
        seen = trains_like_one_device(shares, patch)
    assert [rows[0] for rows in seen.values()] == [shares] * 4
    with pytest.raises(ValueError, match=f"5 weights, but the job has {job.num_replicas}"):
        tfpar.fit(dense(), X, Y, shares=[1] * 5)
    if job.num_workers > 1:
        with pytest.raises(ValueError, match="cannot be used with per_worker"):
            tfpar.fit(dense(), tfpar.data.per_worker((X, Y)), shares="auto")
        with pytest.raises(ValueError, match="workers differ in tfpar options"):
            tfpar.fit(dense(), X, Y, shares=[1 + job.rank, *[1] * (job.num_replicas - 1)])


@check(replicas=2)
def shares_may_change_in_mid_pass(job):
    def look(balancer, seconds):
        assert len(balancer._busy) == len(balancer._job.backend.devices)
        balancer.ratios.change(next(weights)[: job.num_replicas])
        return True

    weights = itertools.cycle([[4, 1, 2, 1], [1, 3, 2, 2]])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(balancing.Balancer, "look", look)
        seen = trains_like_one_device("auto", patch)
    assert all(len({tuple(each) for each in rows if sum(each) == 10}) > 1 for rows in seen.values()), seen


@check(replicas=2)
def fit_validates_with_measured_shares(job):
    arguments = {"batch_size": 5, "epochs": 2, "validation_split": 0.2, "shuffle": False, "verbose": 0}
    expected, looks = seeded().fit(X, Y, **arguments).history, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(balancing, "_FIRST_WINDOW", 0)
        patch.setattr(balancing, "balanced", lambda rows, busy: looks.append(busy) or [3, 1, 1, 2][: len(rows)])
        actual = tfpar.fit(seeded(), X, Y, shares="auto", steps_per_call=2, **arguments).history
    assert actual["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
    assert looks and all(len(busy) == job.num_replicas and min(busy) > 0 for busy in looks)
