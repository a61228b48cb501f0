"""A script for tf.distribute or Horovod is told which lines to delete, and then trains as one device does."""

import functools
import json
import re
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import ported
import pytest
import tensorflow as tf
from processes import PROGRAMS, launch, run

import tfpar

STRATEGIES = ["MirroredStrategy", "MultiWorkerMirroredStrategy"]
NAMED_LINES = {
    "MirroredStrategy": ["MirroredStrategy()", "num_replicas_in_sync", "scope()"],
    "MultiWorkerMirroredStrategy": ["MirroredStrategy()", "num_replicas_in_sync", "distribute_dataset", "scope()"],
    "Horovod": [".shard(", "DistributedOptimizer", "BroadcastGlobalVariables", "MetricAverage"],
}


@functools.cache
def results_of(backend):
    with tempfile.TemporaryDirectory() as folder:
        kinds = ["Horovod"] if backend == "horovod" else STRATEGIES
        code, output = run(launch(backend, 2, PROGRAMS / "ported.py", folder, *kinds), timeout=240)
        assert code == 0, output
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]


@functools.cache
def on_one_device():
    return ported.run(ported.after("MirroredStrategy").replace("tfpar.fit(model,", "model.fit("))


def assert_names_its_lines(error, kind):
    lines = ported.before(kind).splitlines()
    named = re.findall(r"train\.py, line (\d+): (.*)\n    \w.*", error)
    assert error.startswith("ValueError") and "global batch" in error, error
    assert [text for _, text in named] == [lines[int(number) - 1].strip() for number, _ in named]
    assert all(part in text for part, (_, text) in zip(NAMED_LINES[kind], named, strict=True)), error


@pytest.mark.parametrize("kind", NAMED_LINES)
def test_before_and_after_on_two_workers(kind):
    for results in results_of("horovod" if kind == "Horovod" else "multiworker"):
        assert_names_its_lines(results[f"{kind} before"], kind)
        np.testing.assert_allclose(results[f"{kind} after"], on_one_device(), atol=2e-5)


def test_each_of_horovods_parts_is_refused_by_itself():
    for results in results_of("horovod"):
        assert re.search(r"dataset's shard.*line \d+: dataset = dataset.shard", results["shard"], re.DOTALL)
        assert "Remove hvd.DistributedOptimizer" in results["evaluate"]
        assert "Remove BroadcastGlobalVariablesCallback and MetricAverageCallback" in results["callbacks"]
        assert re.search(r"line \d+: hvd.DistributedGradientTape.*\n.*plain tape", results["tape"]), results["tape"]
        np.testing.assert_allclose(results["per_worker"], on_one_device(), atol=2e-5)


def test_on_mpi_hvd_init_is_named(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import horovod.tensorflow as hvd, tfpar\nhvd.init()\ntfpar.init()")
    code, output = run(["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2, sys.executable, script])
    assert code and "train.py, line 2: hvd.init()" in output and "line 3: tfpar" not in output, output


def test_before_and_after_in_one_process():
    assert_names_its_lines(ported.run(ported.before("MirroredStrategy")), "MirroredStrategy")
    np.testing.assert_allclose(ported.run(ported.after("Horovod")), on_one_device(), atol=2e-5)


def test_other_things_that_were_made_under_a_strategy():
    strategy, model, x = tf.distribute.MirroredStrategy(["CPU:0"]), ported.build_model(), ported.X
    with strategy.scope():
        optimizer, layer = keras.optimizers.Adam(), keras.layers.Dense(1)
        layer.build((None, 4))
    data = tf.data.Dataset.from_tensor_slices((x, x)).batch(4)
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="distributed already"):
        tfpar.fit(model, strategy.distribute_datasets_from_function(lambda _: data))
    with strategy.scope(), pytest.raises(ValueError, match=r"called in a tf\.distribute scope"):
        tfpar.predict(model, x)
    model.compile(optimizer, "mse")
    for call in lambda: tfpar.fit(model, data), lambda: tfpar.Loop(layer, [layer]):
        with pytest.raises(ValueError, match=r"(?s)made in a tf\.distribute scope.*test_moving_over.py, line"):
            call()
