"""Callers of `launch` and `sweep` that never import TensorFlow themselves.

Each runs as a program of its own: python callers.py NAME [FOLDER]
"""

import concurrent.futures
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import optuna
import psutil
import pytest

import tfpar


def calls(_):
    class Point:
        def scale(self):
            return SCALE

    bystander, offset = subprocess.Popen(["sleep", "60"]), 10
    assert tfpar.launch(lambda a, b: a + b + offset, n=1, args=(1, 2)) == 13
    point, variable = tfpar.launch(lambda: (Point(), os.environ["GIVEN"]), n=1, env={"GIVEN": "$a b"})
    descriptors = psutil.Process().num_fds()  # with those of two servers, one for each environment
    globals()["SCALE"] = 7
    assert type(point) is Point and point.scale() == 7 and variable == "$a b"

    def draw():
        return random.random(), np.random.rand()

    def seeded(call):
        random.seed(1), np.random.seed(1)
        return call()

    first, second = seeded(lambda: [tfpar.launch(draw, n=1) for _ in range(2)])
    assert first == seeded(draw) and not set(first) & set(second)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda each: tfpar.launch(abs, 1, (each,)), [-1, -2])) == [1, 2]
    assert psutil.Process().num_fds() == descriptors and "tensorflow" not in sys.modules
    assert started() == [bystander.pid] and bystander.poll() is None
    bystander.kill()


def started():
    """This process's descendants, apart from the servers that wait for its next call."""
    servers = [each for each in psutil.Process().children() if "tfpar.launching.fork_server" in each.cmdline()]
    assert len(servers) <= 2
    deadline = time.monotonic() + 5  # a fork tells its exit code just before it ends
    while any(each.children() for each in servers) and time.monotonic() < deadline:
        time.sleep(0.01)
    return [each.pid for each in psutil.Process().children(recursive=True) if each not in servers]


def warm_calls(folder):
    def look():
        was_imported = "keras" in sys.modules
        import tensorflow as tf

        left = getattr(tf, "left", None), os.environ.get("LEFT"), tf.config.threading.get_inter_op_parallelism_threads()
        tf.config.threading.set_inter_op_parallelism_threads(3)
        tf.left, os.environ["LEFT"] = 1, "1"
        server = psutil.Process().parent().ppid()
        return was_imported and server, left, float(tf.random.uniform([])), os.getcwd(), os.environ.get("OWN")

    first, second = tfpar.launch(look, n=1), tfpar.launch(look, n=1)
    assert first[0] and first[:2] == second[:2] == (first[0], (None, None, 0)) and first[2] != second[2]
    os.chdir(folder)
    assert tfpar.launch(look, n=1)[::3] == (first[0], folder)
    Path(folder, "new_module.py").write_text("VALUE = 5")
    assert tfpar.launch(lambda: __import__("new_module").VALUE, n=1) == 5
    again, *_, own = tfpar.launch(look, n=1, env={"OWN": "x"})
    assert again not in (False, first[0]) and own == "x"
    psutil.Process(again).kill()
    assert tfpar.launch(abs, 1, (-1,), env={"OWN": "x"}) == 1  # although its server has just ended
    assert not tfpar.launch(lambda: "keras" in sys.modules, n=1, env={"TFPAR_WARM_WORKERS": "0"})
    assert tfpar.launch(abs, 1, (-2,), env={"KERAS_BACKEND": "jax"}) == 2  # no server can import that


SCALE = 1


def failures(folder):
    class OwnError(Exception):
        pass

    def fails():
        raise OwnError("as planned")

    with pytest.raises(OwnError, match="as planned") as caught:
        tfpar.launch(fails, n=1)
    shown = "".join(traceback.format_exception(caught.value))
    assert 'in fails\n    raise OwnError("as planned")' in shown and caught.value.__cause__.ranks == (0,)
    with pytest.raises(tfpar.WorkerError, match=r"rank 0 .* \(SIGKILL\).*memory runs out"):
        tfpar.launch(lambda: os.kill(os.getpid(), signal.SIGKILL), n=1)
    with pytest.raises(tfpar.WorkerError, match="before the function had returned"):
        tfpar.launch(os._exit, 1, (0,))
    with pytest.raises(pickle.PicklingError, match=r"result holds a _thread\.lock") as caught:
        tfpar.launch(lambda: ["kept", threading.Lock()], n=1)
    assert caught.value.result == ["kept", None]
    Path(folder, "unguarded.py").write_text("import tfpar\ndef f(): pass\ntfpar.launch(f, n=1)")
    sys.path.append(folder)
    with pytest.raises(tfpar.SetupError, match="__main__"):
        import unguarded  # noqa: F401


def waits(folder):
    def stubborn():
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("ready")
        time.sleep(600)

    try:
        tfpar.launch(stubborn, n=int(os.environ["WORKERS"]))
    except KeyboardInterrupt:
        assert not started() and not list(Path(folder).glob("tfpar-*"))
        print("interrupted, and then", tfpar.launch(abs, 1, (-3,)))


def mixed_trials(folder):
    def objective(trial):
        x = trial.suggest_float("x", -1, 1)
        assert isinstance(trial, optuna.Trial) and trial.params == {"x": x}
        trial.set_user_attr("devices", [sorted(os.sched_getaffinity(0)), os.environ["CUDA_VISIBLE_DEVICES"]])
        Path(folder, f"began-{trial.number}").touch()
        while trial.number < 2 and not Path(folder, f"began-{1 - trial.number}").exists():  # they run at once
            time.sleep(0.01)
        if trial.number == 2:
            np.ones(2**60, np.uint8)
        if trial.number == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if trial.number == 4:
            sys.exit(0)
        trial.report(100 * (trial.number == 5), 0)
        if trial.should_prune():
            raise optuna.TrialPruned
        return None if trial.number == 6 else np.float32(x)

    os.environ["CUDA_VISIBLE_DEVICES"] = "3,5"
    with pytest.raises(tfpar.SetupError, match="need 4 GPUs, and there are 2"):
        tfpar.sweep(objective, 1, n=2, workers_per_trial=2)
    study = tfpar.sweep(objective, trials=8, direction="maximize", pruner=optuna.pruners.ThresholdPruner(upper=50))
    Path(folder, "trials").write_bytes(pickle.dumps(study.trials))


def resumable_trials(folder):
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        print("began", trial.number, x)
        if str(trial.number) == os.environ.get("HANG_AT"):
            time.sleep(600)
        return x

    sampler = optuna.samplers.RandomSampler(seed=0)
    study = tfpar.sweep(objective, trials=4, n=1, storage=Path(folder, "new folder", "a?b%20.db"), sampler=sampler)
    assert [each.state.name for each in study.trials] == ["COMPLETE"] * 4


def broken_objective(_):
    def objective(trial):
        Path(sys.argv[2], f"ran-{trial.number}").touch()
        raise KeyError("no such " + "column")

    tfpar.sweep(objective, trials=20, n=1)


def grid(_):
    def objective(trial):
        return trial.suggest_int("a", 0, 1), len(trial.study.directions)

    sampler = optuna.samplers.GridSampler({"a": [0, 1]})
    study = tfpar.sweep(objective, trials=9, n=1, sampler=sampler, direction=["minimize", "maximize"])
    assert sorted(each.values for each in study.trials) == [[0, 2], [1, 2]]
    assert len(tfpar.sweep(lambda trial: trial.study.stop() or 0, trials=9, n=1).trials) == 1


def on_hosts(_):
    def where():
        return tfpar.init().all_gather(os.uname().nodename), np.arange(10**6)

    def fails():
        1 / (os.uname().nodename == "a")
        tfpar.init().barrier()

    before = set(Path("/tmp").glob("tfpar-" + "?" * 16))
    names, large = tfpar.launch(where, hosts=["b", "a"])
    assert names == ["b", "a"] and large.sum() == sum(range(10**6))
    with pytest.raises(ZeroDivisionError) as caught:
        tfpar.launch(fails, hosts={"a": 1, "b": 1}, backend="horovod")
    assert "rank 1 (on b)" in str(caught.value.__cause__) and set(Path("/tmp").glob("tfpar-" + "?" * 16)) == before


if __name__ == "__main__":
    globals()[sys.argv[1]]([*sys.argv, None][2])
