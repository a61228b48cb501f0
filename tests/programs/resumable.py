"""A small job that can be made to crash. As a program, it saves each worker's result in --results.

tests/fixtures/format1 was made with: tfpar launch -n 2 resumable.py --folder format1 --crash-at 5
"""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import keras
import numpy as np
from parity import table

import tfpar


class Crash(Exception):
    pass


def at_step(step, action):
    """A callback that acts just before the optimizer's step number `step`, counted from zero."""

    class Trigger(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if int(self.model.optimizer.iterations) == step:
                action()

    return Trigger()


def crash():
    raise Crash


def make_model():
    """Its start does not depend on how Keras draws weights, so that a stored checkpoint stays a part of this job."""
    stack = [
        keras.layers.Dense(4, "tanh"),
        keras.layers.BatchNormalization(synchronized=True),
        keras.layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((5,)), *stack])
    model.set_weights([0.5 + np.sin(np.arange(w.size)).reshape(w.shape) / 3 for w in model.get_weights()])
    model.compile(keras.optimizers.Adam(0.02), "mse", metrics=["mae"])
    return model


def train(*callbacks, model=None, **options):
    model = model or make_model()
    watchers = [keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9), *callbacks]
    arguments = {
        "batch_size": 8,
        "epochs": 4,
        "shuffle": False,
        "verbose": 0,
        "callbacks": watchers,
    } | options
    history = tfpar.fit(model, *table(), **arguments)
    return [*history.history["loss"], *np.concatenate([w.ravel() for w in model.get_weights()]).tolist()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder")
    parser.add_argument("--results", type=Path, help="not printed: launchers mix the long lines of their workers")
    parser.add_argument("--crash-at", type=int)
    parser.add_argument("--slow-chief", type=float, default=0)
    parser.add_argument("--freeze-at", type=int, help="the last rank stops itself there")
    parser.add_argument("--pause-at", type=int, help="the chief waits there for a moment")
    options, rest = parser.parse_known_args()
    job = tfpar.init()

    def freeze():
        print("survived the slow chief", flush=True)
        if job.rank == job.num_workers - 1:
            os.kill(os.getpid(), signal.SIGSTOP)

    def pause():
        print("pausing", flush=True)
        time.sleep(2 * job.is_chief)

    result = train(
        at_step(options.crash_at, crash),
        at_step(1, lambda: time.sleep(options.slow_chief * job.is_chief)),
        at_step(options.freeze_at, freeze),
        at_step(options.pause_at, pause),
        **({"checkpoint_dir": options.folder, "checkpoint_every": 1} if options.folder else {}),
    )
    if options.results:
        report = [job.name, job.rank, job.num_workers, rest, result]
        (options.results / f"{os.getpid()}.json").write_text(json.dumps(report))
