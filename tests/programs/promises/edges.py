"""Where a step meets Python: the lengths that it is shown, what it returns, and what hooks see."""

import gc
import weakref

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks, layers, ops, optimizers
from loops import descend
from parity import BATCH, SIZE, batched, dense, table

import tfpar
from promises.base import check, everywhere_alike, shared_folder

IN_ORDER = {"epochs": 2, "shuffle": False, "verbose": 0}


def both_ways(program):
    """What `program(calls)` returns with tfpar's calls must equal what it returns with Keras's."""
    found = []
    for calls in keras.Model, tfpar:
        keras.utils.set_random_seed(3)
        found.append(program(calls))
    tf.nest.assert_same_structure(*found)
    for wanted, got in zip(*map(tf.nest.flatten, found), strict=True):
        assert type(got) is type(wanted) and np.shape(got) == np.shape(wanted), (got, wanted)
        if wanted is None or np.asarray(wanted).dtype.kind in "OS":
            assert np.array_equal(got, wanted)
        else:
            np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=2e-5)


class ScaledByLength(layers.Layer):
    """Its output tells which lengths it was shown."""

    def call(self, x):
        return x * (1 + sum(0.05 * (axis + 1) * (length or -3) for axis, length in enumerate(x.shape[:-1])))


@check()
def every_call_sees_the_lengths_that_keras_shows(job):
    def program(calls):
        model, (x, y) = dense(ScaledByLength()), table()
        first = calls.fit(model, x, y, BATCH, validation_data=(x[:7], y[:7]), **IN_ORDER).history
        even = tf.data.Dataset.from_tensor_slices((x, y)).batch(7, drop_remainder=True)
        second = calls.fit(model, even, **IN_ORDER).history
        scores = [calls.evaluate(model, x, y, rows, verbose=0) for rows in (BATCH, 7)]
        return first, second, scores, [calls.predict(model, x, rows, verbose=0) for rows in (8, 5)]

    both_ways(program)


@check()
def lengths_are_forgotten_one_axis_at_a_time(job):
    x, y = table()
    sizes = [(4, 3), (4, 5), (4, 3), (4, 2), (6, 3), (4, 5), (4, 3)]
    batches = [(np.stack([x[:rows]] * length, 1), y[:rows]) for rows, length in sizes]
    specs = tf.TensorSpec([None, None, 5]), tf.TensorSpec([None, 1])

    def program(calls):
        model = keras.Sequential([ScaledByLength(), layers.GlobalAveragePooling1D(), layers.Dense(1)])
        model.build((None, None, 5))
        model.compile(optimizers.SGD(0.02), "mse")
        data = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=specs)
        data = data.apply(tf.data.experimental.assert_cardinality(len(sizes)))
        return calls.fit(model, data, **IN_ORDER).history, model.get_weights()

    both_ways(program)


@check()
def several_steps_in_a_call_see_the_datas_type(job):
    def program(calls):
        found = []
        for size in 20, SIZE:
            model = dense(ScaledByLength(), steps_per_execution=2)
            found.append(calls.fit(model, *table(size), BATCH, **IN_ORDER).history)
        return found

    both_ways(program)


@check()
def a_resumed_run_sees_the_lengths_of_an_undisturbed_one(job):
    class Crash(callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 2:  # the short one
                raise InterruptedError

    def weights(*stops, **options):
        keras.utils.set_random_seed(3)
        model = dense(ScaledByLength())
        tfpar.fit(model, batched(), callbacks=list(stops), **IN_ORDER, **options)
        return model.get_weights()

    options = {"checkpoint_dir": shared_folder("resumed"), "checkpoint_every": 1}
    np.testing.assert_raises(InterruptedError, weights, Crash(), **options)
    for got, wanted in zip(weights(**options), weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)


@check()
def a_loop_sees_each_batchs_own_length(job):
    def weights(factor, distributed):
        keras.utils.set_random_seed(3)
        model, optimizer = dense(), optimizers.SGD(0.05)

        def step(batch):
            return descend(optimizer, model, lambda: factor(batch[0]) * ops.mean((model(batch[0]) - batch[1]) ** 2))

        loop = tfpar.Loop(step, [model, optimizer])
        for _ in range(2):
            loop.run(table(), BATCH) if distributed else list(map(step, batched()))
        return model.get_weights()

    def of_the_first_view(x):
        return ops.mean(tf.concat([x, 3 * x], 0)[: x.shape[0]] ** 2)

    def unless_alone(x):
        return float(x.shape[0] != 1)

    for factor in of_the_first_view, unless_alone:
        for got, wanted in zip(weights(factor, True), weights(factor, False), strict=True):
            np.testing.assert_allclose(got, wanted, atol=2e-5)


@check(replicas=2)
def whatever_a_step_returns_reaches_history_and_callbacks(job):
    class Telling(keras.Sequential):
        def told(self, x):
            outputs = self(x)
            largest = tf.numpy_function(lambda each: each.max(0), [x], tf.float32)
            more = {"rows": outputs, "kind": tf.as_string(tf.shape(x)[0]) + " rows", "nothing": None}
            return more | {"nested": {"signs": tf.cast(outputs[:, 0] > 0, tf.int32)}, "largest": largest}

        def train_step(self, batch):
            return super().train_step(batch) | self.told(batch[0])

        def test_step(self, batch):
            return super().test_step(batch) | {"rows": self(batch[0])}

    def program(calls, run_eagerly):
        model, seen = Telling([keras.Input((5,)), layers.Dense(2)]), []
        model.compile(optimizers.SGD(0.05), "mse", run_eagerly=run_eagerly)

        class Noting(callbacks.Callback):
            def on_train_batch_end(self, batch, logs):
                seen.append(dict(logs))

        first = calls.fit(model, *table(23), BATCH, validation_data=table(4), **IN_ORDER).history
        calls.fit(model, *table(23), BATCH, callbacks=[Noting()], **IN_ORDER)
        return first, seen, calls.evaluate(model, *table(4), verbose=0, return_dict=True)

    for run_eagerly in False, True:
        both_ways(lambda calls: program(calls, run_eagerly))  # noqa: B023


@check()
def a_loop_averages_a_number_of_unknown_rank(job):
    def step(x):
        return {name: tf.numpy_function(getattr(np, name), [x], tf.float32) for name in ("mean", "abs")}

    x = table()[0]
    means = tfpar.Loop(step).run(x, BATCH)
    assert list(means) == ["mean"]
    np.testing.assert_allclose(means["mean"], x.mean(), atol=1e-6)


class Counting(layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.seen.assign_add(ops.sum(ops.cast(x > 0, "float32")))
        return x


@check(replicas=2)
def hooks_see_and_set_all_reduced_counters(job):
    def program(calls):
        counter, seen = Counting(), []

        class Halving(callbacks.Callback):
            def on_train_batch_begin(self, batch, logs=None):
                seen.append(float(counter.seen.numpy()))
                if batch == 1 and (job.is_chief or calls is keras.Model):
                    counter.seen.assign(seen[-1] / 2)

            on_test_batch_begin = on_predict_batch_begin = on_train_batch_begin

        model, (x, y), hooks = dense(counter), table(), {"callbacks": [Halving()], "verbose": 0}
        calls.fit(model, x, y, BATCH, shuffle=False, **hooks)
        calls.evaluate(model, x, y, BATCH, **hooks)
        calls.predict(model, x, BATCH, **hooks)
        return seen, model.get_weights()

    both_ways(program)


@check(workers=2)
def what_the_chiefs_callback_logs_reaches_all(job):
    class Scoring(callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["score"] = float(epoch if job.is_chief else -epoch)

    stopping = callbacks.EarlyStopping("score", mode="max", patience=1)
    history = tfpar.fit(dense(), *table(), epochs=4, verbose=0, callbacks=[Scoring(), stopping]).history
    assert history["score"] == [0, 1, 2, 3]
    everywhere_alike(job, history["loss"])


@check(replicas=2)
def variables_without_a_shape_are_saved_and_logs_with_them(job):
    class Keeping(keras.Sequential):
        def train_step(self, batch):
            kept.assign(self(batch[0]))
            return super().train_step(batch) | {"first": batch[0][0], "text": "a"}

    def train():
        keras.utils.set_random_seed(3)
        model = Keeping([keras.Input((5,)), layers.Dense(1)])
        model.compile("sgd", "mse")
        return tfpar.fit(model, *table(23), BATCH, checkpoint_dir=folder, **IN_ORDER).history, kept.numpy()

    folder, found = shared_folder("unshaped"), []
    for _ in range(2):
        kept = tf.Variable(0.0, shape=tf.TensorShape(None), trainable=False)
        found.append(train())
    assert found[1][1].shape == (3, 1)
    np.testing.assert_equal(*found)


@check()
def a_deleted_model_is_freed(job):
    def used():
        model = dense(layers.Reshape((2, 2)), layers.GRU(2), layers.Dropout(0.1), optimizer=optimizers.Adam())
        tfpar.fit(model, *table(), BATCH, verbose=0, checkpoint_dir=shared_folder("freed"))
        tfpar.predict(model, table()[0], verbose=0)
        tfpar.Loop(lambda batch: ops.mean(model(batch[0])), [model]).run(table(), BATCH)
        return [weakref.ref(each) for each in (model, model.weights[0].value, model.weights[0].value.handle)]

    references = used()
    for _ in range(3):
        gc.collect()
    assert [each() for each in references] == [None] * 3
