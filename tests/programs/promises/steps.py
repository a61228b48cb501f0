"""What a partitioned step does besides computing: random ops, side effects, errors and local statistics."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers
from loops import descend
from parity import BATCH, SIZE, dense, table

import tfpar
from promises.base import QUIET, check, everywhere_alike, shared_folder
from tfpar.backends.communicator import Communicator


def regression(extra, distributed=True, **options):
    """The weights after an epoch. `extra(batch, output)` runs in the step, and may return another output."""
    keras.utils.set_random_seed(1)
    model, optimizer = dense(), optimizers.SGD(0.1)

    def loss(batch):
        output = model(batch[0])
        changed = extra(batch, output)
        return tf.reduce_mean(((changed if tf.is_tensor(changed) else output) - batch[1]) ** 2)

    def step(batch):
        return descend(optimizer, model, lambda: loss(batch))

    if distributed:
        tfpar.Loop(step, [model, optimizer], **options).run(table(), BATCH)
    else:
        for batch in tf.data.Dataset.from_tensor_slices(table()).batch(BATCH):
            step(batch)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def plain_regression():
    return regression(lambda *_: None, distributed=False)


@check(replicas=2)
def unseeded_random_ops_differ_by_row_and_not_by_replica(job):
    for run_eagerly in False, True:
        tf.random.set_seed(None)
        replicated, by_row = tf.Variable(tf.zeros(64)), tf.Variable(tf.zeros(BATCH))

        def step(rows, replicated=replicated, by_row=by_row):
            replicated.assign_add(tf.random.normal([64]) + tf.random.shuffle(tf.range(64.0)))
            by_row.assign(rows + tf.random.uniform(tf.shape(rows), dtype=tf.float32))

        tfpar.Loop(step, [replicated, by_row], run_eagerly=run_eagerly).run(np.zeros(2 * BATCH, "float32"), BATCH)
        assert len(np.unique(by_row)) == BATCH and len(np.unique(replicated)) == 64
        everywhere_alike(job, [replicated.numpy(), by_row.numpy()])


@check(replicas=2)
def variables_that_are_not_listed_or_follow_the_batch_stay_exact(job):
    centre, peak = keras.Variable(np.zeros(5, "float32")), tf.Variable(0.0)

    def note(batch, _):
        centre.assign(tf.reduce_mean(batch[0], 0))
        peak.assign(tf.maximum(peak, tf.reduce_max(batch[0])))

    np.testing.assert_allclose(regression(note), plain_regression(), atol=1e-5)
    np.testing.assert_allclose([*centre.numpy(), peak.numpy()], [*table()[0][-1], table()[0].max()], atol=1e-6)


@check(replicas=2)
def a_python_call_runs_once_on_the_global_batch(job):
    seen = []

    def centred(rows):
        seen.append(len(rows))
        return rows.mean(0)

    def shift(batch, output):
        return output + tf.reshape(tf.numpy_function(centred, [batch[1]], tf.float32), [1])

    actual = regression(shift)
    assert job.all_gather(seen) == [[BATCH, BATCH, SIZE % BATCH]] + [[]] * (job.num_workers - 1)
    np.testing.assert_allclose(actual, regression(shift, distributed=False), atol=1e-5)


@check(workers=2)
def prints_summaries_and_assertions_may_differ_by_rank(job):
    folder, is_last = shared_folder("summaries"), job.rank == job.num_workers - 1
    printed = shared_folder(f"printed{job.rank}")
    writer = tf.summary.create_file_writer(str(folder)) if job.is_chief else None

    def report(batch, output):
        if writer:
            with writer.as_default():
                tf.summary.write("largest", tf.reduce_max(batch[0]), step=0)
        if is_last:
            tf.print(tf.reduce_sum(tf.ones_like(output)), output_stream=f"file://{printed}")
            tf.debugging.assert_less(tf.reduce_mean(output), 1e9)

    np.testing.assert_allclose(regression(report), plain_regression(), atol=1e-5)
    assert (printed.read_text().split() if printed.exists() else []) == ["10", "10", "1"] * is_last
    if writer:
        writer.close()
        (path,) = folder.iterdir()
        values = [value for event in tf.compat.v1.train.summary_iterator(str(path)) for value in event.summary.value]
        expected = [table()[0][start : start + BATCH].max() for start in range(0, SIZE, BATCH)]
        assert [(value.tag, tf.make_ndarray(value.tensor)) for value in values] == [("largest", v) for v in expected]


@check(workers=2)
def steps_whose_collectives_would_differ_are_refused(job):
    for extra in (
        lambda _, output: output - tf.reduce_mean(output) if job.rank else output,
        lambda _, output: output - (tf.reduce_max if job.rank else tf.reduce_min)(output),
        lambda _, output: output * tf.reduce_mean(output, min(job.rank, 1), keepdims=True),
    ):
        with pytest.raises(ValueError, match=r"steps differ.*rank 0 has.*job.rank"):
            regression(extra)


@check(workers=2)
def the_chiefs_constants_count(job):
    """Whether they are part of the graph or captured by it."""
    expected = regression(lambda _, output: output * 2 + 1, distributed=False)
    offset = tf.constant(np.full(1000, 1.0 + job.rank, "float32"))
    actual = regression(lambda _, output: output * (2 + job.rank) + offset[0])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@check()
def an_error_in_the_step_shows_its_line(job):
    def at_run_time(batch, output):
        return output + tf.gather([0.0], tf.cast(batch[1] < 99, tf.int32))

    def while_tracing(batch, output):
        return output @ batch[0][:, :2, None, 7]

    with pytest.raises(Exception, match=r"steps\.py.*in at_run_time"):
        regression(at_run_time)
    with pytest.raises(ValueError, match=r"steps\.py.*in while_tracing"):
        regression(while_tracing)


@check(replicas=2)
def local_batch_norm_uses_each_batch_shard(job):
    """Each batch shard holds the same two rows around a centre of its own."""
    centres = np.repeat(np.arange(job.num_replicas), 2)
    x = (10 * centres + np.tile([-1, 1], job.num_replicas)).astype("float32")[:, None]
    for batch_norm, variance in ("local", 1), ("global", x.var()):
        model = keras.Sequential([keras.Input((1,)), layers.BatchNormalization(momentum=0.0, epsilon=1e-6)])
        model.compile(optimizers.SGD(0.0), "mse")
        target = (x - 10 * centres[:, None]).astype("float32")
        history = tfpar.fit(model, x, target, shuffle=False, batch_norm=batch_norm, **QUIET | {"batch_size": len(x)})
        assert (history.history["loss"][0] < 1e-6) == (batch_norm == "local"), history.history
        np.testing.assert_allclose(np.ravel(model.get_weights()[2:]), [x.mean(), variance], rtol=1e-4)


@check(workers=2)
def accumulators_are_sent_at_the_end_of_a_pass_only_if_they_hold_something(job):
    def trained(fit, steps):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input((200,)), layers.Dense(100), layers.Dense(1)])
        model.compile(optimizers.SGD(0.01, gradient_accumulation_steps=2), "mse")
        x = np.random.RandomState(0).randn(4 * steps, 200).astype("float32")
        fit(model, x, x[:, :1], batch_size=4, epochs=2, shuffle=False, verbose=0)
        return model.get_weights()[0]

    for steps, sends in (2, 0), (3, 1):
        with mock.patch.object(Communicator, "all_reduce", autospec=True, side_effect=Communicator.all_reduce) as spy:
            weights = trained(tfpar.fit, steps)
        np.testing.assert_allclose(weights, trained(keras.Model.fit, steps), atol=2e-5)
        sent = tf.nest.flatten([call.args[1] for call in spy.call_args_list])
        assert sum(np.shape(each) == weights.shape for each in sent) == sends
