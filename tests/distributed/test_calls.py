"""`tfpar.launch`, from Python and from a notebook."""

import ast
import re
import signal
import sys
from pathlib import Path

import keras
import nbformat
import numpy as np
import pytest
from parity import dense, table
from processes import PROGRAMS, Started, run

import tfpar
from tfpar.launching import callee
from tfpar.launching.calls import Call

CALLERS = [sys.executable, PROGRAMS / "callers.py"]


@pytest.mark.parametrize("caller", ["calls", "warm_calls", "failures"])
def test_callers(caller, tmp_path):
    code, output = run([*CALLERS, caller, tmp_path])
    assert code == 0 and "Traceback" not in output, output


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 2), (signal.SIGTERM, 1), (signal.SIGKILL, 1)])
def test_a_signal_ends_every_worker(number, workers, tmp_path):
    with Started([*CALLERS, "waits", tmp_path], {"WORKERS": workers, "TMPDIR": tmp_path}) as caller:
        caller.await_output("ready", workers)  # and so output is shown as it comes
        caller.process.send_signal(number)
        assert caller.finish() == (0 if number == signal.SIGINT else -number), caller.output
        assert ("interrupted, and then 3" in caller.output) == (number == signal.SIGINT)


@pytest.fixture
def settings_of_a_notebook():
    keras.config.set_epsilon(1e-3)
    yield
    keras.config.set_epsilon(1e-7)
    keras.saving.get_custom_objects().pop("own>Shift", None)


@pytest.mark.filterwarnings("error:The workers trained copies")
@pytest.mark.parametrize(("backend", "n"), [("single", 1), ("mirrored", 3), ("multiworker", 2), ("horovod", 2)])
def test_a_function_gives_the_result_of_one_process(backend, n, settings_of_a_notebook, tmp_path):
    @keras.saving.register_keras_serializable("own")
    class Shift(keras.layers.Layer):
        __module__ = "__main__"

        def call(self, x):
            return x + keras.config.epsilon()

    job, (x, y) = tfpar.init(), table()
    base = keras.Sequential([keras.Input((5,)), keras.layers.Dense(4, "tanh"), keras.layers.BatchNormalization()])

    def train(fit):
        noise = np.random.normal(size=y.shape)
        model = keras.Sequential([keras.Input((5,)), base, keras.layers.Dropout(0.2), Shift(), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        history = fit(model, x, y + noise, batch_size=8, epochs=2, shuffle=False, verbose=0)
        if job.is_chief:
            model.save(tmp_path / f"{fit.__module__}.keras")
        with tfpar.sharded():
            wide = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1000)])
        return model, history, wide, (job.name, job.num_replicas)

    keras.utils.set_random_seed(5)
    model, history, wide, where = tfpar.launch(train, n, (tfpar.fit,), backend)
    keras.utils.set_random_seed(5)
    expected, expected_history, expected_wide, _ = train(keras.Model.fit)
    assert where == (backend, n) and type(model.layers[2]) is Shift
    np.testing.assert_allclose(history.history["loss"], expected_history.history["loss"], rtol=2e-4)
    np.testing.assert_allclose(wide.get_weights()[0], expected_wide.get_weights()[0], atol=1e-7)
    saved = keras.saving.load_model(tmp_path / f"{tfpar.fit.__module__}.keras")
    np.testing.assert_array_equal(saved(x), model(x))
    for each in model, expected:  # with the optimizer's state, and the next dropout mask
        each.train_step((x, y))
    for got, wanted in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5)


def test_a_trained_model_that_is_not_returned_gets_a_warning():
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)], name="forgotten")
    model.compile("sgd", "mse")
    batch = table()
    with pytest.warns(UserWarning, match="copies of the model 'forgotten'"):
        tfpar.launch(lambda: float(model.train_step(batch)["loss"]), n=1)


def test_a_history_alone_does_not_count_as_returning_the_model():
    model = dense()

    def dropped(returned):
        call = Call(lambda: returned(model.fit(*table(), verbose=0)), (), None, [], [model])
        return callee._run(call, 0).dropped_models

    assert dropped(lambda history: history) == [model.name] and dropped(lambda history: (model, history)) == []
    assert dropped(lambda history: {"runs": [history], "score": 0.5}) == [model.name]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "how many replicas"),
        ({"n": 0}, "whole number from 1"),
        ({"n": 2.0}, "whole number from 1"),
        ({"n": 2, "backend": "single"}, "one replica"),
        ({"n": 2, "backend": "nccl"}, "multiworker"),
        ({"hosts": "a,b", "backend": "mirrored"}, "one process"),
        ({"hosts": ["-oProxyCommand=x"]}, "is not a host"),
        ({"n": 1, "args": "abc"}, "Pass a tuple"),
        ({"n": 1, "function": None}, "without calling it"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tfpar.launch(**{"function": print} | arguments)


def test_the_notebook_runs_in_a_kernel(tmp_path):
    notebook = Path(__file__).parents[2] / "recipes" / "notebook.ipynb"
    command = ["jupyter", "execute", f"--output={tmp_path}/run.ipynb", notebook]
    code, output = run(command, timeout=400, env={"JUPYTER_RUNTIME_DIR": tmp_path, "IPYTHONDIR": tmp_path})
    assert code == 0, output
    cells = [cell.outputs for cell in nbformat.read(tmp_path / "run.ipynb", 4).cells if cell.cell_type == "code"]
    _, training, evaluation, plot, sweep = cells
    texts = [each.text for each in training if each.get("name") == "stdout"]
    assert "[0] Epoch 8/8" in "".join(texts) and any("/step" in text and not text.endswith("\n") for text in texts)
    last = float(re.findall(r"val_accuracy: (\S+)", "".join(texts))[-1])
    assert last > 0.8 and ast.literal_eval(evaluation[-1].data["text/plain"])["accuracy"] == pytest.approx(last, 1e-3)
    assert "image/png" in plot[-1].data
    assert "4 trial(s): 4 complete" in "".join(each.get("text", "") for each in sweep)
    assert "learning_rate" in sweep[-1].data["text/plain"]
