"""A driver on a Ray cluster of two nodes with two CPUs each: python on_ray.py FOLDER"""

import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import ray

import tfpar

FOLDER, SCRIPT = Path(sys.argv[1]), Path(__file__).with_name("resumable.py")
A_NODE_EACH = {"CPU": 2}


def launches():
    def where():
        print("hello")
        return tfpar.init().all_gather((os.uname().nodename, os.environ["GIVEN"], os.environ["OMP_NUM_THREADS"]))

    assert sorted(tfpar.launch(where, 2, ray=A_NODE_EACH, env={"GIVEN": "$x"})) == [("a", "$x", "2"), ("b", "$x", "2")]
    with pytest.raises(tfpar.SetupError, match="no room"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFPAR_TIMEOUT", "3")
        tfpar.launch(print, 5, ray=True)
    for bad, message in ({"ray": "yes"}, "Pass True"), ({"ray": True, "backend": "horovod"}, "Horovod"):
        with pytest.raises(tfpar.SetupError, match=message):
            tfpar.launch(print, 2, **bad)


def sweeps():
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.set_user_attr("host", os.uname().nodename)
        (FOLDER / f"began-{trial.number}").touch()
        while trial.number < 2 and not (FOLDER / f"began-{1 - trial.number}").exists():  # they run at once
            time.sleep(0.01)
        if trial.number == 2:
            raise KeyError("as planned")
        if trial.number == 3:  # as when its node is lost
            next(each for each in psutil.Process().parents() if each.name().startswith("ray::")).kill()
            time.sleep(600)
        while trial.number == 4 and not (FOLDER / "began-5").exists():  # which needs the agent that was lost
            time.sleep(0.01)
        return x

    trials = tfpar.sweep(objective, trials=6, n=2, ray=A_NODE_EACH).trials
    assert [each.state.name for each in trials] == ["COMPLETE"] * 2 + ["FAIL"] * 2 + ["COMPLETE"] * 2
    assert {each.user_attrs["host"] for each in trials[:2]} == {"a", "b"} and trials[0].value == trials[0].params["x"]
    assert "as planned" in trials[2].user_attrs["error"]


def ray_train():
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.tensorflow import TensorflowTrainer

    def train():
        import tensorflow as tf
        from ray.train.tensorflow.keras import ReportCheckpointCallback

        script = runpy.run_path(str(SCRIPT))
        assert tf.keras.Model is script["keras"].Model
        model, steps = script["make_model"](), []

        def die():
            if tfpar.init().rank == 1 and not (FOLDER / "died").exists():
                (FOLDER / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)

        counter = tf.keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: steps.append(batch))
        callbacks = script["at_step"](6, die), counter, ReportCheckpointCallback(checkpoint_on="train_end")
        result = script["train"](*callbacks, model=model, checkpoint_dir=FOLDER / "run", checkpoint_every=1)
        report = [os.uname().nodename, int(model.optimizer.iterations) - len(steps), result]
        (FOLDER / f"rank-{tfpar.init().rank}.json").write_text(json.dumps(report))

    scaling = ScalingConfig(num_workers=2, resources_per_worker=A_NODE_EACH)
    config = RunConfig(storage_path=str(FOLDER / "ray"), failure_config=FailureConfig(max_failures=1))
    assert "loss" in TensorflowTrainer(train, scaling_config=scaling, run_config=config).fit().metrics


for case in sys.argv[2:]:
    started = time.monotonic()
    globals()[case]()
    print(f"{case} has passed in {time.monotonic() - started:.0f} s", flush=True)
ray.shutdown()
