"""What Keras does around the step. Each program runs with Keras and with tfpar, and must end alike."""

import random
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers
from parity import table

import tfpar

X, Y = table(16)
QUIET = {"shuffle": False, "verbose": 0, "epochs": 2}
DATA = {"x": X, "y": Y, "batch_size": 4} | QUIET
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def net(*first, kind=keras.Sequential, optimizer="sgd", **compiling):
    model = kind([keras.Input((5,)), *first, layers.Dense(3, "tanh"), layers.Dense(1)])
    model.compile(optimizer, "mse", **compiling)
    return model


def trained(fit, model, **arguments):
    return fit(model, **arguments).history, model.get_weights()


@program
def frozen_when_training_begins(fit):
    model = net(optimizer="adam")
    freeze = callbacks.LambdaCallback(on_train_begin=lambda _: setattr(model.layers[0], "trainable", False))
    return trained(fit, model, **DATA, callbacks=[freeze])


@program
def an_attribute_set_before_the_first_step(fit):
    model = net(layers.Rescaling(1.0))
    change = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: setattr(model.layers[0], "scale", 3.0 + epoch))
    return trained(fit, model, **DATA, callbacks=[change])


@program
def compiled_again_in_mid_epoch(fit):
    def compile_again(batch, logs):
        if batch == 1 and model.loss == "mse":
            model.compile(optimizers.Adam(0.05), "mae", metrics=["mse"])
            model.make_train_function()

    model = net()
    watcher = callbacks.LambdaCallback(on_train_batch_end=compile_again)
    return trained(fit, model, **DATA, validation_data=(X, Y), callbacks=[watcher])


@program
def traced_again_after_each_epoch(fit):
    def halve(epoch, logs):
        model.layers[0].scale /= 2
        model.make_train_function(force=True)

    model = net(layers.Rescaling(1.0))
    return trained(fit, model, **DATA, callbacks=[callbacks.LambdaCallback(on_epoch_end=halve)])


@program
def frozen_between_calls_without_compile(fit):
    model = net()
    fit(model, **DATA)
    model.layers[0].trainable = False
    return trained(fit, model, **DATA)


@program
def a_train_function_of_its_own(fit):
    class Twice(keras.Sequential):
        def make_train_function(self, force=False):
            self.train_function = lambda batches: [self.train_step(batch) for batch in [next(batches)] * 2][-1]

    return trained(fit, net(kind=Twice), **DATA)


class Scaling(keras.Sequential):
    def fit(self, pixels, labels, divisor=1, **options):
        history = super().fit(pixels / divisor, labels, **options)
        history.history["kind"] = [len(keras.saving.serialize_keras_object(self)["class_name"])]
        return history

    def evaluate(self, **options):
        return super().evaluate(**options) | {"extra": 7.0}


@program
def overrides_with_arguments_of_their_own(fit):
    model = net(kind=Scaling)
    outcome = trained(fit, model, pixels=X * 9, labels=Y, divisor=9, validation_data=(X, Y), **QUIET)
    assert type(model) is Scaling
    return outcome


@program
def overrides_that_name_their_base(fit):
    class Named(keras.Sequential):
        def fit(self, x, y, **options):
            return keras.Model.fit(self, x / 9, y, **options)

    class Evaluating(keras.Sequential):
        def evaluate(self, *args, **options):
            return keras.Model.evaluate(self, *args, **options) | {"extra": 7.0}

    return trained(fit, net(kind=Named), **DATA), trained(fit, net(kind=Evaluating), **DATA, validation_split=0.25)


@program
def an_override_that_calls_tfpar(fit):
    class Calling(keras.Sequential):
        def fit(self, x, y, **options):
            return (tfpar.fit if fit is tfpar.fit else keras.Model.fit)(self, x / 9, y, **options)

    return trained(fit, net(kind=Calling), **DATA), trained(Calling.fit, net(kind=Calling), **DATA)


@program
def class_weight_with_one_hot_labels_of_unknown_width(fit):
    rows = zip(X, np.eye(3, dtype="float32")[np.arange(16) % 3], strict=True)
    specs = tf.TensorSpec([5]), tf.TensorSpec([None])
    data = tf.data.Dataset.from_generator(list(rows).__iter__, output_signature=specs).batch(4)
    return trained(fit, net(), x=data, class_weight={0: 0.5, 2: 4}, **QUIET)


class Noting(keras.utils.PyDataset):
    def __init__(self, grows=0):
        super().__init__()
        self.calls, self.length, self.grows = [], 3, grows

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.calls.append(index)
        return X[index::4] + np.random.rand(), Y[index::4]

    def on_epoch_begin(self):
        self.calls.append(-1)

    def on_epoch_end(self):
        self.calls.append(-2)
        self.length = min(4, self.length + self.grows)


@program
def every_call_to_a_py_dataset(fit):
    data, held_out = Noting(), Noting()
    return trained(fit, net(), x=data, validation_data=held_out, **QUIET), data.calls, held_out.calls


@program
def a_py_dataset_that_is_stopped_or_grows(fit):
    model, data = net(), Noting()
    stop = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", True))
    fit(model, data, callbacks=[stop], **QUIET)
    grown = net()
    fit(grown, Noting(grows=1), verbose=0, shuffle=False)
    return [each for each in data.calls if each < 0], int(grown.optimizer.iterations)


@program
def steps_per_execution_rounds_an_epoch_up(fit):
    seen = []
    watcher = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(batch))
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).repeat()
    return trained(fit, net(steps_per_execution=2), x=data, steps_per_epoch=3, callbacks=[watcher], **QUIET), seen


@program
def the_limits_for_debugging(fit):
    keras.config.set_max_epochs(1), keras.config.set_max_steps_per_epoch(2)
    try:
        return trained(fit, net(), **DATA, validation_data=(X, Y))
    finally:
        keras.config.set_max_epochs(None), keras.config.set_max_steps_per_epoch(None)


@program
def a_callback_list_of_its_own(fit):
    class Stopping(callbacks.CallbackList):
        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, logs)
            self.model.stop_training = True

    model = net()
    return trained(fit, model, **DATA, callbacks=Stopping([], add_history=True, model=model))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_ends_as_with_keras(name):
    def outcome(fit):
        keras.utils.set_random_seed(1)
        return PROGRAMS[name](fit), random.random(), np.random.rand()

    expected, actual = outcome(lambda model, *args, **options: model.fit(*args, **options)), outcome(tfpar.fit)
    keras.tree.assert_same_structure(actual, expected)
    for got, wanted in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=1e-5)


def test_what_has_no_effect_is_told():
    with pytest.warns(UserWarning, match="no effect until you call model.compile"):
        frozen_between_calls_without_compile(tfpar.fit)

    class Alone(keras.Sequential):
        def predict(self, x):
            return self(x)

    with pytest.warns(UserWarning, match=r"Alone.predict did not call super\(\)"):
        tfpar.predict(net(kind=Alone), X, run_eagerly=True)


def test_each_call_shuffles_anew_although_no_random_number_is_used():
    keras.utils.set_random_seed(1)  # two of the three batches are the same by chance for one seed in 40
    model, firsts = net(optimizer=optimizers.SGD(0.0)), set()
    for _ in range(3):
        firsts.add(tfpar.fit(model, X, Y, batch_size=2, steps_per_epoch=1, verbose=0).history["loss"][0])
    assert len(firsts) == 3


@pytest.mark.parametrize("kind", ["generator", "dataset", "py_dataset"])
def test_fit_does_not_wait_for_a_batch_that_it_does_not_need(kind):
    released, waited = threading.Event(), threading.Event()

    def batch(index):
        if index == 3:
            released.wait(20)
            waited.set()
        return X[:4], Y[:4]

    class Batches(keras.utils.PyDataset):
        num_batches, __getitem__ = 6, staticmethod(batch)

    specs = tf.TensorSpec([4, 5]), tf.TensorSpec([4, 1])
    data = {
        "generator": (batch(index) for index in range(20)),
        "dataset": tf.data.Dataset.from_generator(lambda: map(batch, range(6)), output_signature=specs),
        "py_dataset": Batches(workers=2),
    }[kind]
    model = net()
    stop = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 2))
    tfpar.fit(model, data, callbacks=[stop], **QUIET)
    is_late = waited.is_set()
    threading.Timer(0.1, released.set).start()
    assert not is_late
    tfpar.fit(model, data, steps_per_epoch=1, verbose=0)  # the same data can be read again at once
    assert int(model.optimizer.iterations) == 4


def test_the_last_of_many_steps_in_a_call_does_not_wait_for_another_batch():
    released, waited = threading.Event(), threading.Event()

    def batches():
        yield from np.arange(12, dtype="float32")[:, None]
        released.wait(20)
        waited.set()

    data = tf.data.Dataset.from_generator(batches, output_signature=tf.TensorSpec([1]))
    assert tfpar.Loop(tf.reduce_sum, steps_per_call=5).run(data, steps=12) == 5.5
    assert not waited.is_set()
    released.set()


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}], ids=["traced for its length", "eager"])
def test_a_step_that_needs_a_sample_disturbs_no_input(tmp_path, options):
    def seen(data, folder):
        def step(batch):
            found.assign(found * 100 + tf.reduce_sum(batch) // batch.shape[0])

        found = tf.Variable(0, dtype=tf.int64)
        tfpar.Loop(step, [found], checkpoint_dir=tmp_path / folder, **options).run(data)
        return int(found)

    def shuffled():
        return tf.data.Dataset.range(1, 8).shuffle(7, seed=3).batch(1)

    assert seen((np.full(2, number) for number in range(1, 8)), "generator") == 1020304050607
    assert seen(shuffled(), "dataset") == int("".join(f"{int(each[0]):02}" for each in shuffled()))
