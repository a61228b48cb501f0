"""Times `launch`, and a sweep of one-core trials, with one trial at a time and with one on each core.

python tools/sweep_speed.py --rounds 3
"""

import argparse
import contextlib
import functools
import io
import os
import statistics
import tempfile
import time
import timeit

import optuna

import tfpar
from tfpar.cluster import cores


def objective(trial: optuna.Trial) -> float:
    """A small convolutional net, on random images. Only the rate varies, so all trials do the same work."""
    import keras
    import numpy as np

    layers, generator = keras.layers, np.random.default_rng(0)
    x, y = generator.random((4096, 28, 28, 1), "float32"), generator.integers(10, size=4096)
    stack = [layers.Conv2D(32, 3, activation="relu"), layers.MaxPool2D(), layers.Conv2D(64, 3, activation="relu")]
    head = [layers.MaxPool2D(), layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input(x.shape[1:]), *stack, *head])
    rate = trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    return tfpar.fit(model, x, y, batch_size=128, epochs=5, verbose=0, xla="off").history["loss"][-1]


def seconds_of(trials: int, at_once: int, allowed: set[int]) -> float:
    os.sched_setaffinity(0, allowed)
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        study = tfpar.sweep(objective, trials, at_once)
    assert all(trial.state == optuna.trial.TrialState.COMPLETE for trial in study.trials)
    return time.perf_counter() - started


def small_fit() -> float:
    import keras
    import numpy as np

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return tfpar.fit(model, np.ones((64, 4)), np.ones(64), verbose=0).history["loss"][0]


def time_launches() -> None:
    for name, function in ("tfpar.init", lambda: tfpar.init().rank), ("a small fit", small_fit):
        seconds = timeit.repeat(functools.partial(tfpar.launch, function, 2), number=1, repeat=8)
        print(f"launch of {name} on two workers: {seconds[0]:.2f} s, then {statistics.median(seconds[1:]):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trials-per-core", type=int, default=2)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    everything, count = os.sched_getaffinity(0), cores.available()
    ways = {
        "side by side": (count, everything),
        "one at a time, on one core": (1, {min(everything)}),
        "one at a time, on all cores": (1, everything),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    with tempfile.TemporaryDirectory() as os.environ["TFPAR_CACHE"]:
        time_launches()
        for _ in range(options.rounds):
            for name, way in ways.items():
                times[name].append(seconds_of(options.trials_per_core * count, *way))
    for name, seconds in times.items():
        ratios = [each / fastest for each, fastest in zip(seconds, times["side by side"], strict=True)]
        listed = ", ".join(f"{each:.2f}" for each in ratios)
        print(f"{name}: {statistics.median(seconds):.1f} s, {statistics.median(ratios):.2f} times as long ({listed})")


if __name__ == "__main__":
    main()
