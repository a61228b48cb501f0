"""Measures what tfpar costs at the edges: short jobs, large arrays, long jobs, growing data, profiling and tracing.

python tools/limits.py
"""

import argparse
import functools
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
from contests.workloads import WORKLOADS, make_model

# Rows for which stock `fit` takes about five seconds on two cores.
SHORT_JOBS = {"mlp": 80_000, "cnn": 32_000}


def trainer(workload: str, library: str = "tfpar") -> Callable[..., Any]:
    if library == "tfpar":
        import tfpar
    import keras

    model = make_model(workload)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    fit = tfpar.fit if library == "tfpar" else keras.Model.fit
    return lambda *data, **options: fit(model, *data, **{"batch_size": WORKLOADS[workload][0], "verbose": 0} | options)


def random_images(rows: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    return generator.random((rows, 28, 28, 1), np.float32), generator.integers(0, 10, rows)


def short_jobs(rounds: int) -> None:
    for workload in SHORT_JOBS:
        seconds: dict[str, list[float]] = {"keras": [], "tfpar": []}
        for _ in range(rounds):
            for library, times in seconds.items():
                started = time.perf_counter()
                subprocess.run([sys.executable, __file__, "--job", workload, library], check=True, capture_output=True)
                times.append(time.perf_counter() - started)
        extra = statistics.median(np.subtract(seconds["tfpar"], seconds["keras"]))
        print(
            f"short {workload} job: {statistics.median(seconds['keras']):.1f} s with Keras, {extra:+.1f} s with tfpar"
        )


def memory_and_growth(rounds: int) -> None:
    import keras

    def megabytes() -> float:
        return psutil.Process().memory_info().rss / 1e6

    fit = trainer("mlp")
    x, y = random_images(750_000)
    fit(x[:6000], y[:6000], xla="off")
    before = megabytes()
    fit(x, y, batch_size=1024, xla="off")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"arrays of {x.nbytes / 1e6:.0f} MB: the peak is {peak - before:.0f} MB above the start")

    sizes: list[float] = []
    watcher = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: sizes.append(megabytes()))
    fit(x[:64_000], y[:64_000], epochs=22, callbacks=[watcher])
    print(f"20,000 steps: from {sizes[1]:.0f} to {sizes[-1]:.0f} MB")

    def seconds(rows: int) -> float:
        started = time.perf_counter()
        fit(x[:rows], y[:rows])
        return time.perf_counter() - started

    ratio = statistics.median(seconds(200_000) / seconds(20_000) for _ in range(rounds))
    print(f"ten times the data: {ratio:.1f} times the time")


def profiling(rounds: int) -> None:
    """Whole calls of about a second, in many turns, since the cost is far below this machine's noise."""
    for workload, rows in ("mlp", 100_000), ("cnn", 10_000):
        fit, data = trainer(workload), random_images(rows)
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for turn in range(5 * rounds + 1):
            for profile in (False, True)[:: 1 if turn % 2 else -1]:
                started = time.perf_counter()
                fit(*data, profile=profile, xla="off")
                seconds[profile].append(time.perf_counter() - started)
        print(f"profiling {workload}: {np.median(np.divide(seconds[True], seconds[False])[1:]):.3f} times the time")


def tracing(rounds: int) -> None:
    """Each model is new, so both sides build its optimizer. `explain` traces and divides a step as `fit` does."""
    import tfpar  # isort: skip - before TensorFlow
    import keras
    import tensorflow as tf

    def stack(depth: int) -> keras.Model:
        return keras.Sequential([keras.Input((8,)), *(keras.layers.Dense(8, "relu") for _ in range(depth))])

    def seconds(model: keras.Model, library: str) -> float:
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        batch = np.zeros((8, *model.input_shape[1:]), np.float32), np.zeros(8, np.int32)
        started = time.perf_counter()
        if library == "tfpar":
            tfpar.explain(model, *batch, batch_size=8, replicas=2)
        else:
            tf.function(model.train_step, autograph=False).get_concrete_function(tuple(map(tf.constant, batch)))
        return time.perf_counter() - started

    resnet = functools.partial(keras.applications.ResNet50, weights=None)
    times = np.array([[seconds(resnet(), library) for library in ("keras", "tfpar")] for _ in range(rounds)])
    print(f"ResNet50: {np.median(times[:, 0]):.1f} s with Keras, {np.median(times[:, 1] / times[:, 0]):.2f} times that")
    ratio = statistics.median(seconds(stack(400), "tfpar") / seconds(stack(40), "tfpar") for _ in range(rounds))
    print(f"ten times the layers: {ratio:.1f} times the time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = {part.__name__: part for part in (short_jobs, memory_and_growth, profiling, tracing)}
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        trainer(*options.job)(*random_images(SHORT_JOBS[options.job[0]]))
    else:
        for name in [options.only] if options.only else parts:
            parts[name](options.rounds)
