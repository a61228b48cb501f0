"""A job is one run of real MLflow, in a local store, and of real Weights & Biases, offline."""

import collections
import json
import sys

import numpy as np
import pytest
from processes import PROGRAMS, launch, run

import tfpar

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
OFFLINE |= {"MLFLOW_REQUIREMENTS_INFERENCE_TIMEOUT": "1"}  # it would load the logged model in a new process
READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient("sqlite:///mlflow.db")
def described(run):
    losses = [each.value for each in client.get_metric_history(run.info.run_id, "loss")]
    models = len(client.get_run(run.info.run_id).outputs.model_outputs)
    return {"loss": losses, "params": run.data.params, "is_nested": "mlflow.parentRunId" in run.data.tags,
            "models": models}
print(json.dumps({e.name: [*map(described, client.search_runs(e.experiment_id))] for e in client.search_experiments()}))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trackers")
    homes = dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], folder)
    code, output = run(launch("multiworker", 2, PROGRAMS / "tracked.py", folder), 400, env=OFFLINE | homes, cwd=folder)
    assert code == 0, output
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    code, output = run([sys.executable, "-c", READ_MLFLOW], env=OFFLINE, cwd=folder)
    assert code == 0, output
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("experiment", ["callback", "keras autolog", "any autolog"])
def test_mlflow_gets_one_run_with_each_epochs_loss_once(folder, runs, experiment):
    (only,) = runs[experiment]
    np.testing.assert_allclose(only["loss"], np.load(folder / "loss.npy"))
    assert experiment == "callback" or only["params"]["epochs"] == "2"


def test_autolog_logs_the_model_and_the_batch_size(runs):
    (only,) = runs["keras autolog"]
    assert only["models"] == 1 and only["params"]["batch_size"] == "8"


def test_another_workers_run_is_deleted_only_if_it_holds_nothing_of_its_own(runs):
    (only,) = runs["opened everywhere"]
    assert only["params"]["own"] == "1" and len(only["loss"]) > 2
    assert collections.Counter(each["is_nested"] for each in runs["keeps data"]) == {False: 1, True: 1}


def test_wandb_gets_one_run_with_each_epochs_loss(folder):
    (record,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(float(loss)).encode() in record.read_bytes() for loss in np.load(folder / "loss.npy"))


def test_chief_only_takes_a_callback():
    with pytest.raises(TypeError, match="one Keras callback"):
        tfpar.chief_only([])
