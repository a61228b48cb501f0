"""Times a step between two network namespaces on a slowed link, with and without sending during the backward pass.

    python tools/overlap.py

It needs root. Run it with nothing else running.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from namespaces import Cluster

ROWS, STEPS = 4096, 4  # for each worker


def train(xla: str, rounds: int) -> None:
    import tfpar  # isort: skip - before TensorFlow
    import keras
    import numpy as np

    from tfpar.backends.job import communicator

    job, models = communicator(), {}
    x = np.random.default_rng(0).random((2 * ROWS * STEPS, 384), np.float32)

    def step_seconds(model: keras.Model, rows: int = ROWS) -> float:
        started = time.perf_counter()
        tfpar.fit(model, x, x[:, :1], 2 * rows, steps_per_epoch=STEPS, verbose=0, xla=xla)
        return (time.perf_counter() - started) / STEPS

    assert job.backend.can_overlap
    for name, job.backend.can_overlap in ("overlapped", True), ("after the backward pass", False):
        stack = [keras.layers.Dense(384, "relu") for _ in range(8)]
        models[name] = keras.Sequential([keras.Input(x.shape[1:]), *stack, keras.layers.Dense(1)])
        models[name].compile("sgd", "mse")
        step_seconds(models[name])
    seconds = np.min([list(map(step_seconds, models.values())) for _ in range(rounds)], axis=0)
    found = dict(zip(models, seconds.tolist(), strict=True))
    found["sending alone"] = min(step_seconds(models["after the backward pass"], 1) for _ in range(3))
    if job.is_chief:
        Path("measured").write_text(json.dumps(found))


def compare(rate: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        cluster = Cluster(folder, stack)
        cluster.slow_down(rate)
        for backend in "multiworker", "horovod":
            for xla in "off", "model":
                launch = [
                    *cluster.on("a"),
                    sys.executable,
                    "-m",
                    "tfpar",
                    "launch",
                    "-H",
                    "a:1,b:1",
                    "--backend",
                    backend,
                ]
                job = [str(Path(__file__).absolute()), f"--job={xla}", f"--rounds={rounds}"]
                subprocess.run([*launch, *job], cwd=folder, check=True, capture_output=True)
                found = json.loads((folder / "measured").read_text())
                listed = ", ".join(f"{name} {1000 * seconds:.0f} ms" for name, seconds in found.items())
                print(f"{backend}, xla={xla}: {listed}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--rate", default="200mbit", help="of the slowed link, as tc spells it")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:  # each host gets a core of its own
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[os.uname().nodename == "b"]})
        train(options.job, options.rounds)
    else:
        compare(options.rate, options.rounds)
