"""`tfpar.explain`, its command, and the warning about a costly fallback."""

import json
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from processes import PROGRAMS, launch, run

import tfpar
from tfpar._tables import table
from tfpar.cli import main
from tfpar.diagnostics import scaling

ROWS = 64
X = np.random.default_rng(0).random((ROWS, 4, 8), "float32")
Y = X.sum(axis=(1, 2))[:, None]
DENSE_BYTES = 4 * (32 + 1)  # of the last layer, on X flattened


class RunningSum(layers.Layer):
    def call(self, x):
        return tf.cumsum(x, axis=0)


def stack(*body, x=X, optimizer="adam"):
    first = keras.Input(x.shape[1:], dtype=str(x.dtype))
    model = keras.Sequential([first, *body, layers.Flatten(), layers.Dense(1, name="head")])
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def sizes(explanation, kind, phase=None):
    entries = [each for each in explanation.entries if each.kind == kind and phase in (None, each.phase)]
    return {layer: sum(e.bytes for e in entries if e.layer == layer) for layer in {e.layer for e in entries}}


def loop_of(model, optimizer, wrap=lambda function: function, **options):
    @wrap
    def update(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"loss": loss}

    return tfpar.Loop(lambda batch: update(*batch), [model, optimizer], **options)


def test_an_ordinary_step_all_reduces_each_layers_gradients_and_nothing_else():
    shared = layers.Dense(8, name="shared")
    model = stack(keras.Sequential([shared, layers.Dropout(0.1), shared], name="block"), layers.LSTM(2, name="lstm"))
    found = tfpar.explain(model, X, Y, replicas=4)
    assert sizes(found, "sum") == {"block/shared": 4 * 72, "lstm": 4 * 88, "head": 4 * 3}
    assert (found.gathered_bytes, found.whole_bytes, found.collectives, found.warning) == (0, 0, 1, None)
    assert tfpar.explain(model, X, Y, compression="float16").summed_bytes == found.summed_bytes / 2
    assert tfpar.explain(model, X, Y, replicas=1).entries == ()


def test_batch_norm_costs_two_all_reduces_unless_it_is_local():
    model = stack(layers.Dense(8), layers.BatchNormalization(name="norm"))
    exact, local = (tfpar.explain(model, X, Y, batch_norm=mode) for mode in ("global", "local"))
    assert (exact.collectives, sizes(exact, "sum", "forward")) == (3, {"norm": 2 * 8 * 8})
    assert (local.collectives, local.gathered_bytes) == (1, 0)
    assert tfpar.explain(model, X, Y, micro_batch_size=4).gathered_bytes == 0


def test_local_batch_norm_is_advised_only_where_the_waits_of_gpus_make_it_pay(tmp_path):
    def normalised(**settings):
        return stack(layers.Dense(8), layers.BatchNormalization(**settings), optimizer="sgd")

    model, on_gpus = normalised(), {"replicas": 4, "device": "A100"}
    found = tfpar.explain(model, X, Y, **on_gpus)
    assert 'batch_norm="local"' in str(found) and "gives up the result of one device" in found.as_dict()["advice"]
    assert (found.is_on_gpu, found.waits.count, found.waits.of_batch_norm) == (True, 3, 2)
    assert found.waits.seconds == pytest.approx(scaling.HOST_WAIT + 6 * scaling.LINKS["PCIe 4"].latency)
    huge_batches = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().shuffle(2).batch(10**8)
    long_step = tfpar.explain(model, huge_batches, **on_gpus)
    assert long_step.advice is None and "3 collective(s), 0.16 ms each (assumed" in str(long_step)
    assert tfpar.explain(normalised(synchronized=True), X, Y, **on_gpus).advice is None
    assert tfpar.explain(stack(optimizer="sgd"), X, Y, **on_gpus).advice is None
    assert tfpar.explain(model, X, Y, replicas=4).waits is None
    link = {"usable": True, "cores": 1, "link": {"latency": 1e-3, "bandwidth": 1e9, "slowdown": 1.0}}
    (tmp_path / "doctor.json").write_text(json.dumps({"format": 1, "backends": {"horovod": link}}))
    measured = tfpar.explain(model, X, Y, link=tmp_path / "doctor.json", step_ms=22, **on_gpus).waits
    assert (measured.seconds, measured.saving) == pytest.approx((6e-3, 0.3))


def test_an_op_without_a_rule_is_named_with_its_layer():
    found = tfpar.explain(stack(RunningSum(name="running")), X, Y, batch_size=16)
    assert sizes(found, "gather") == sizes(found, "whole") == {"running": 16 * 32 * 4}
    assert found.warning is None  # it is too small to matter
    assert "running forward Cumsum 2.0 kB" in " ".join(str(found).split())
    data = json.loads(json.dumps(found.as_dict()))
    assert data == found.as_dict() and (data["format"], data["gathered_bytes"], data["batch_size"]) == (1, 2048, 16)


@pytest.mark.parametrize(
    "environment", [{}, {"COLUMNS": "20", "LINES": "2"}, {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "dumb"}]
)
def test_a_table_is_the_same_plain_text_everywhere(environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("rich.console._is_jupyter", lambda: bool(environment))
    long = "a long name " * 50
    assert table([["", "size"], ["  [bold]x", "1"], [":smile:", ""], ["a\tb", "22"], [long, "333"]]) == [
        f"{'':600}  size",
        f"{'  [bold]x':600}     1",
        ":smile:",
        f"{'a       b':600}    22",
        f"{long}   333",
    ]


def test_the_rows_of_a_large_embedding_are_gathered_without_a_warning():
    tokens = np.ones((ROWS, 128), "int32")
    found = tfpar.explain(stack(layers.Embedding(50_000, 64, name="table"), x=tokens), tokens, Y, batch_size=ROWS)
    assert sizes(found, "gather", "optimizer")["table"] >= tokens.size * 64 * 4 > 2**20 and found.warning is None


def test_every_kind_of_data_gives_its_batch(tmp_path):
    model, rows = stack(RunningSum()), tf.data.Dataset.from_tensor_slices((X, Y))
    cached = tfpar.data.pipeline((X, Y), 8, lambda x, y: (2 * x, y), cache=tmp_path / "examples")
    for data in rows.batch(8), rows.shuffle(9).batch(8), iter([(X[:8], Y[:8])]), cached:
        assert tfpar.explain(model, data).gathered_bytes == 8 * 32 * 4
    assert not (tmp_path / "examples").exists()


def test_an_open_length_is_said_to_be_assumed():
    model = keras.Sequential([layers.GlobalMaxPooling1D(), layers.Dense(1)])
    model.compile("sgd", "mse")
    data = tf.data.Dataset.range(1, 5).map(lambda n: (tf.ones([n, 2]), [1.0])).padded_batch(2)
    assert "counted as 64 long" in str(tfpar.explain(model, data))


def test_a_loop_brings_its_options_and_may_use_the_batchs_length():
    model = stack(layers.Lambda(lambda x: x / (x.shape[0] if tf.is_tensor(x) else 1), output_shape=(4, 8)))
    loop = loop_of(model, keras.optimizers.SGD(), compression="float16")
    found = tfpar.explain(loop, (X, Y), batch_size=16)
    assert sizes(found, "sum") == {"head": DENSE_BYTES / 2, None: 4}  # the second is the loss
    assert tfpar.explain(loop, X, Y, batch_size=16) == found


def test_training_afterwards_is_as_without_it():
    class Noisy(layers.Layer):
        def build(self, _):
            self.dense = layers.Dense(4)  # takes a seed and a name

        def call(self, x):
            return self.dense(x) + keras.random.normal([4])

    def train(explains):
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(3)
        data = tf.data.Dataset.from_tensor_slices((X, Y > 16)).shuffle(ROWS).batch(16)
        model = keras.Sequential([Noisy(), layers.Dropout(0.5), layers.Flatten(), layers.Dense(1, "sigmoid")])
        model.compile("adam", "mse", metrics=["AUC"])
        if explains:
            state = random.getstate()
            tfpar.explain(model, data)
            assert not (model.built or model.optimizer.built or model.weights) and random.getstate() == state
        return tfpar.fit(model, data, verbose=0).history, [(each.path, each.numpy()) for each in model.weights]

    np.testing.assert_equal(train(True), train(False))


def test_a_nested_function_keeps_the_variables_that_it_made():
    optimizer = keras.optimizers.Adam()
    loop = loop_of(stack(), optimizer, tf.function)
    assert sizes(tfpar.explain(loop, (X, Y)), "sum")["head"] == DENSE_BYTES
    loop.run((X, Y))
    assert optimizer.iterations.numpy() == 2


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((), {}, "x is missing"),
        ((X, Y), {"replicas": 0}, "replicas is 0. Pass a whole number"),
        ((X, Y), {"batch_norm": "sync"}, "batch_norm is 'sync'. Choose one of"),
        ((X, Y), {"step_ms": 0}, "step_ms is 0. Pass"),
        ((X, Y[:3]), {}, "differ in length"),
        ((iter([]),), {}, "The data is empty"),
        (((X, Y), 16), {}, "pass batch_size=16"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        tfpar.explain(stack(), *arguments, **options)


def test_steps_that_cannot_be_explained():
    with pytest.raises(TypeError, match=r"not function.*tfpar\.Loop\(step, state\)"):
        tfpar.explain(lambda batch: batch, X)
    with pytest.raises(ValueError, match=r"not compiled.*before tfpar\.explain"):
        tfpar.explain(keras.Sequential([layers.Dense(1)]), X, Y)
    with pytest.raises(ValueError, match="Remove run_eagerly"):
        tfpar.explain(tfpar.Loop(print, run_eagerly=True), X)


def test_the_command(tmp_path, capsys):
    keras.Sequential([keras.Input((None, 3)), layers.Dense(5, name="only")]).save(tmp_path / "a.keras")
    arguments = ["explain", str(tmp_path / "a.keras"), "-n", "8", "--batch-size", "100"]
    assert main.main(arguments) == 2 and "--lengths" in capsys.readouterr().err
    assert main.main([*arguments, "--lengths", "7", "--compression", "float16", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["replicas"], data["batch_size"], data["summed_bytes"]) == (8, 100, 2 * 20)
    assert main.main([*arguments, "--lengths", "7"]) == 0 and "  only " in capsys.readouterr().out


def test_only_a_costly_fallback_gets_a_warning_and_only_one():
    code, output = run(launch("mirrored", 2, PROGRAMS / "fallbacks.py"))
    assert code == 0, output
    found = json.loads(output.splitlines()[-1].removeprefix("[0] "))
    assert found["ordinary"] == []
    for case in "fit", "loop":
        (warning,) = found[case]
        assert warning.startswith(found["explained"]) and "layer 'running' uses the op Cumsum" in warning
