"""Native kernels in `fit`, `evaluate`, `predict` and `Loop`, on one device. test_backends has them across workers."""

import ctypes

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from resumable import Crash, at_step, crash
from tensorflow.python.framework import config

import tfpar
from tfpar.compiler.native import invariants, programs
from tfpar.compiler.native.machine import assembly, jit, runtime
from tfpar.runtime import step
from tfpar.runtime.tuning import autotuner

RANDOM = np.random.RandomState(0)
IDS, LABELS = RANDOM.randint(0, 50, (45, 3)), RANDOM.randint(0, 4, 45)
QUIET = {"batch_size": 8, "verbose": 0}


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """Forces kernels on, and lists the rows of each batch for which they are compiled."""

    def native_graphs(self, rows, defers):
        found.append(int(rows.max()))
        return real(self, rows, defers)

    found, real = [], step.DistributedStep.native_graphs
    monkeypatch.setenv("TFPAR_NATIVE", "always")
    monkeypatch.setattr(step.DistributedStep, "native_graphs", native_graphs)
    return found


def classifier(rows=50, optimizer="sgd", first=None):
    keras.utils.set_random_seed(1)
    middle = first or layers.Flatten(), layers.Dense(40, "tanh"), layers.Dropout(0.2), layers.Dense(4)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(rows, 8), *middle])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    return model


def trained(fit, model=None, x=IDS, **options):
    model = model or classifier()
    history = fit(model, x, LABELS, epochs=2, shuffle=False, **QUIET, **options).history
    return [*model.get_weights(), *history.values()]


def assert_close(got, wanted):
    for first, second in zip(got, wanted, strict=True):
        np.testing.assert_allclose(first, second, rtol=0, atol=2e-5)


def test_each_size_of_batch_gets_its_kernels(compiled):
    assert_close(trained(tfpar.fit), trained(keras.Model.fit))
    assert compiled == [8, 5]


@pytest.mark.parametrize("rows", [1, 8, 45])
def test_predictions_keep_their_order(compiled, rows):
    source = keras.Input((3,))
    model = keras.Model(source, {"wide": layers.Dense(7, "softmax")(source), "sum": keras.ops.sum(source, 1)})
    x = IDS[:rows].astype("float32")
    for _ in range(2):
        got, wanted = tfpar.predict(model, x, **QUIET), model.predict(x, **QUIET)
        assert_close(tf.nest.flatten(got), tf.nest.flatten(wanted))
    assert compiled


@pytest.mark.parametrize(("room", "recurs"), [(0, False), (4000, False), (10**6, False), (4000, True), (10**6, True)])
def test_inference_keeps_what_it_derives_from_weights_and_sees_them_change(monkeypatch, room, recurs):
    def kept(self, *arguments):
        statements = real(self, *arguments)
        sizes.append(sum(each.nbytes for each in self._arrays))
        return statements

    model = classifier(first=layers.LSTM(8) if recurs else None)
    sizes, real, options = [], invariants.Invariants.kept, QUIET | {"batch_size": 15}
    monkeypatch.setattr(invariants, "_MOST_BYTES", room)
    monkeypatch.setattr(invariants.Invariants, "kept", kept)
    for _ in range(2):
        assert_close([tfpar.predict(model, IDS, **options)], [model.predict(IDS, **options)])
        assert_close(tfpar.evaluate(model, IDS, LABELS, **options), model.evaluate(IDS, LABELS, **options))
        model.set_weights([each * -2 for each in model.get_weights()])
    assert max(sizes) <= room and (max(sizes) > 0 or room < 10**6)


def test_a_frozen_layer_that_a_callback_changes_in_mid_epoch():
    def run(fit):
        model = classifier()
        model.layers[2].trainable = False
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True))
        hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: kernel.assign(kernel * -1.1))
        kernel = model.layers[2].kernel
        fit(model, IDS, LABELS, batch_size=15, epochs=2, shuffle=False, callbacks=[hook], verbose=0)
        return model.get_weights()

    assert_close(run(tfpar.fit), run(keras.Model.fit))


@pytest.mark.parametrize(("place", "value", "text"), [(0, 50, "indices"), (0, -51, "indices"), (1, 4, "label value")])
def test_an_id_or_a_label_out_of_range_raises_before_its_update(place, value, text):
    data, model, wanted = [IDS.copy(), LABELS.copy()], classifier(), classifier()
    data[place][19] = value
    with pytest.raises(tf.errors.InvalidArgumentError, match=text):
        tfpar.fit(model, *data, shuffle=False, **QUIET)
    wanted.fit(IDS[:16], LABELS[:16], shuffle=False, **QUIET)
    assert_close(model.get_weights(), wanted.get_weights())


def test_a_tensor_that_was_read_from_a_variable_keeps_its_value():
    weight, older = tf.Variable([1.0, 2.0, 3.0]), tf.Variable([0.0, 0.0, 0.0])

    def update(x):
        before = weight * 2
        weight.assign(weight[::-1] + tf.reduce_sum(x, 0))
        older.assign(before)
        return tf.reduce_sum(before)

    held = weight.read_value()
    assert tfpar.Loop(update, [weight, older]).run(np.ones([4, 3], "float32"), 2) == (12 + 24) / 2
    assert [each.numpy().tolist() for each in (held, weight, older)] == [[1, 2, 3], [5, 6, 7], [10, 8, 6]]


def test_the_bits_do_not_depend_on_which_threads_take_part(monkeypatch):
    def run():
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input((300,)), layers.Dense(200, "relu"), layers.Dense(1)])
        model.compile("adam", "mse")
        tfpar.fit(model, x, x[:, :1], batch_size=256, epochs=3, verbose=0)
        return model.get_weights()

    x = RANDOM.randn(1024, 300).astype("float32")
    together = run()
    monkeypatch.setattr(runtime, "team", lambda *_: 0)
    np.testing.assert_equal(run(), together)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [50, 40_000])
def test_a_resumed_job_ends_with_the_same_bits(tmp_path, request, rows):
    request.addfinalizer(config.disable_op_determinism)
    config.enable_op_determinism()
    options = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 2}
    with pytest.raises(Crash):
        trained(tfpar.fit, classifier(rows, "adam"), callbacks=[at_step(9, crash)], **options)
    resumed = trained(tfpar.fit, classifier(rows, "adam"), callbacks=[at_step(99, crash)], **options)
    np.testing.assert_equal(resumed, trained(tfpar.fit, classifier(rows, "adam")))


def test_the_tuner_takes_faster_kernels_and_spares_a_rare_size_of_batch(compiled, monkeypatch):
    monkeypatch.delenv("TFPAR_NATIVE")
    monkeypatch.setattr(autotuner, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(autotuner.Autotuner, "expect", lambda self, *_: setattr(self, "_steps_to_come", 1e12))
    monkeypatch.setattr(autotuner.Autotuner, "_compare", lambda *_: 0.5)
    assert_close(trained(tfpar.fit, steps_per_call=1), trained(keras.Model.fit))
    assert compiled == [8]
    monkeypatch.setenv("TFPAR_NATIVE", "never")
    monkeypatch.setattr(autotuner.Autotuner, "_compare", lambda *_: 2)
    trained(tfpar.fit, steps_per_call=1)
    assert compiled == [8]


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("TFPAR_NATIVE", "1")
    with pytest.raises(tfpar.SetupError, match="auto, always or never"):
        trained(tfpar.fit)


def test_the_plain_ops_run_on_a_processor_without_kernels(compiled, monkeypatch):
    monkeypatch.setattr(jit, "lanes", lambda: 0)
    assert_close(trained(tfpar.fit), trained(keras.Model.fit))
    assert compiled == []


def test_the_plain_ops_run_if_kernels_cannot_be_loaded(monkeypatch, caplog):
    def refuse(*_):
        raise OSError("planted")

    monkeypatch.delenv("TFPAR_VERIFY_PASSES")
    monkeypatch.setattr(programs, "_library", refuse)
    assert_close(trained(tfpar.fit), trained(keras.Model.fit))
    assert "without native kernels" in caplog.text and "planted" in caplog.text


def test_a_damaged_object_file_is_compiled_again(tmp_path):
    whole = jit._object_code(text := "define i64 @f() { ret i64 1 }", tmp_path)
    (path,) = tmp_path.iterdir()
    for damaged in b"", path.read_bytes()[:-9], path.read_bytes()[::-1]:
        path.write_bytes(damaged)
        assert jit._object_code(text, tmp_path) == whole and path.read_bytes().endswith(whole)


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    code = assembly.Code(1)
    code.finish(code.arguments[0] * 2)
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(*jit.load([code], tmp_path / "file"))(21) == 42
