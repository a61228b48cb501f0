"""Jobs that were stopped and saved in each checkpoint format. `check` finishes one and judges the result.

Each of tests/fixtures/format*_jobs was written by a version of that format, and no later one can write it again:

    tfpar launch -n WORKERS stored.py stop FOLDER NAME...
    python stored.py expect FOLDER    # for format 1

The checkpoints refer to the layers, optimizers and metrics below, so a change to a job breaks its fixture.
"""

import contextlib
import dataclasses
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers, metrics, ops, optimizers
from parity import table

import tfpar

FIXTURES = {version: Path(__file__).parent.parent / "fixtures" / f"format{version}_jobs" for version in (1, 2, 3, 4)}
# Two workers get three rows and two, so a plain mean of their statistics is not the row-weighted one.
SIZE, BATCH, STEPS_PER_EPOCH, EPOCHS = 23, 5, 5, 3


class Stopped(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Stored:
    train: Callable
    workers: int = 2
    steps: int = 7  # made before the checkpoint
    # Whether those steps were one device's in format 1. If not, expected.json has 0.1.0's result on one device.
    exact: bool = True
    formats: tuple[int, ...] = (1, 2)  # that it is stored in


def set_start(model, phase):
    """Independent of how Keras draws weights. A resumed job gets another phase, which only the checkpoint undoes."""
    angles = (np.arange(w.size).reshape(w.shape) % 64 for w in model.get_weights())  # large ones compress in git
    model.set_weights([0.5 + np.sin(phase + each) / 3 for each in angles])
    return model


def stack(*middle):
    return keras.Sequential([keras.Input((5,)), layers.Dense(4, "tanh"), *middle, layers.Dense(1)])


def with_fit(make, folder=None, phase=0, stop=None, counts=True):
    """Trains with tfpar if there is a folder, else with stock Keras. Returns the result and the steps it made."""
    model, arguments = make()
    steps = []

    def count(batch, logs):
        if len(steps) == stop:
            raise Stopped
        steps.append(batch)

    x, y = table(SIZE)
    settings = {"x": x, "y": y, "batch_size": BATCH, "epochs": EPOCHS, "shuffle": False, "verbose": 0} | arguments
    if stop and stop % STEPS_PER_EPOCH == 0:  # the checkpoint that ends a `fit`
        settings["epochs"] = stop // STEPS_PER_EPOCH
    fit = partial(tfpar.fit, checkpoint_dir=folder, checkpoint_every=stop) if folder else keras.Model.fit
    counter = keras.callbacks.LambdaCallback(on_train_batch_begin=count)
    history = fit(set_start(model, phase), **settings, callbacks=[counter] * counts)
    return {"history": history.history, "weights": model.get_weights()}, len(steps) if counts else None


def batch_norm():
    model = stack(layers.BatchNormalization(momentum=0.8))
    model.compile(optimizers.SGD(0.03, momentum=0.5), "mse", metrics=["mae"])
    return model, {"validation_data": table(6, seed=1)}


def dropout():
    model = stack(layers.Dropout(0.3, seed=11), layers.Dense(3), layers.GaussianNoise(0.2, seed=12))
    model.compile(optimizers.SGD(0.02), "mse")
    return model, {}


def accumulation():
    model = stack()  # seven steps leave one gradient waiting
    model.compile(optimizers.Adam(0.05, gradient_accumulation_steps=3), "mse")
    return model, {}


class WorstError(keras.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y, output, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y - output))))

    def result(self):
        return self.worst.value


class TotalError(keras.Metric):
    def __init__(self):
        super().__init__(name="total")
        self.total = self.add_variable((), "zeros")

    def update_state(self, y, output, sample_weight=None):
        self.total.assign_add(ops.sum(ops.abs(y - output)))

    def result(self):
        return self.total.value


class MeanOfBatchPeaks(keras.Metric):
    """Its variables are only added to, like those of `TotalError`, but 0.1.0 kept them replicated."""

    def __init__(self):
        super().__init__(name="peaks")
        self.total, self.count = self.add_variable((), "zeros"), self.add_variable((), "zeros")

    def update_state(self, y, output, sample_weight=None):
        self.total.assign_add(ops.max(ops.abs(y - output)))
        self.count.assign_add(1.0)

    def result(self):
        return self.total / self.count


def custom_metrics():
    model = stack()
    model.compile(optimizers.SGD(0.05), "mse", metrics=[WorstError(), TotalError(), MeanOfBatchPeaks()])
    return model, {}


def named_outputs():
    source = keras.Input((5,))
    hidden = layers.Dense(4, "tanh")(source)
    outputs = {"value": layers.Dense(1, name="value")(hidden), "sign": layers.Dense(1, "sigmoid", name="sign")(hidden)}
    model = keras.Model(source, outputs)
    model.compile(
        optimizers.Adam(0.02),
        {"value": "mse", "sign": "binary_crossentropy"},
        loss_weights={"value": 1.0, "sign": 0.5},
        metrics={"value": ["mae"], "sign": ["accuracy"]},
    )
    y = table(SIZE)[1]
    return model, {"y": {"value": y, "sign": (y > 0).astype("float32")}}


def epoch_end_on_one_device():
    model = stack(layers.BatchNormalization(momentum=0.8), layers.Dropout(0.3, seed=11))
    model.compile(optimizers.SGD(0.03, momentum=0.5), "mse", metrics=["mae"])
    return model, {"validation_data": table(6, seed=1)}


class Ramp(layers.Layer):
    """Just enough frozen weights for a file of their own. Only the checkpoint has their values."""

    def build(self, shape):
        self.values = self.add_weight((2**18,), "zeros", trainable=False)

    def call(self, x):
        return x * ops.mean(self.values)


def frozen():
    model = stack(Ramp())
    model.compile(optimizers.Adam(0.02), "mse")
    return model, {}


def with_loop(folder=None, phase=0, stop=None, sharded=False):
    """As `with_fit`, for a `Loop` or a plain Python loop."""
    model, optimizer = set_start(stack(), phase), optimizers.Adam(0.02)
    error, count = metrics.MeanAbsoluteError(), tf.Variable(0)

    def step(batch):
        x, y = batch
        if stop:
            tf.debugging.assert_less(count, stop)
        with tf.GradientTape() as tape:
            output = model(x)
            loss = tf.reduce_mean((output - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        error.update_state(y, output)
        count.assign_add(1)
        return {"loss": loss}

    x, y = table(SIZE)
    options = {"checkpoint_dir": folder, "checkpoint_every": stop, "shard": model.layers if sharded and stop else None}
    loop = folder and tfpar.Loop(step, [model, optimizer, error, count], **options)
    losses, errors = [], []
    for _ in range(EPOCHS):
        error.reset_state()
        if loop:
            losses.append(loop.run((x, y), batch_size=BATCH)["loss"])
        else:
            batches = [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, SIZE, BATCH)]
            losses.append(sum(float(step(batch)["loss"]) * len(batch[0]) for batch in batches) / SIZE)
        errors.append(float(error.result()))
    # After a run that was only replayed, the metric holds the checkpoint's value.
    history = {"loss": losses, "error": errors[1:], "count": [int(count)]}
    return {"history": history, "weights": model.get_weights()}, None


JOBS = {
    "loop": Stored(with_loop),
    "in_parts": Stored(partial(with_loop, sharded=True), formats=(3,)),
    "frozen": Stored(partial(with_fit, frozen), formats=(4,)),
    "batch_norm": Stored(partial(with_fit, batch_norm), exact=False),
    "dropout": Stored(partial(with_fit, dropout), exact=False),
    "accumulation": Stored(partial(with_fit, accumulation)),
    "custom_metrics": Stored(partial(with_fit, custom_metrics)),
    "named_outputs": Stored(partial(with_fit, named_outputs)),
    "epoch_end_on_one_device": Stored(partial(with_fit, epoch_end_on_one_device), workers=1, steps=STEPS_PER_EPOCH),
    # Without a batch's hook, the digest of its traced step decides. So a change to how tfpar traces a step, or hashes
    # one, needs a new version in `_version.py`, or users' finished folders would be refused like this one.
    "finished": Stored(
        partial(with_fit, epoch_end_on_one_device, counts=False), 1, EPOCHS * STEPS_PER_EPOCH, formats=(3,)
    ),
}


def check(name, folder, version=1):
    """Finishes a job from `folder`, a copy of `FIXTURES[version] / name` that the chief can see and write to."""
    job = JOBS[name]
    is_exact = job.exact or version > 1
    expected = job.train()[0] if is_exact else json.loads((FIXTURES[1] / "expected.json").read_text())[name]
    actual, steps = job.train(folder, phase=1)
    assert actual["history"].keys() == expected["history"].keys()
    for key, values in expected["history"].items():
        np.testing.assert_allclose(actual["history"][key], values, rtol=1e-4, atol=1e-5, err_msg=key)
    for got, wanted in zip(actual["weights"], expected["weights"], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5, equal_nan=False)
    assert steps in (None, EPOCHS * STEPS_PER_EPOCH - job.steps)


def write_checkpoint(root, name):
    assert tfpar.init().num_workers == JOBS[name].workers
    with contextlib.suppress(Stopped, tf.errors.InvalidArgumentError):
        JOBS[name].train(root / name, stop=JOBS[name].steps)


def write_expected(root):
    results = {}
    for name in (name for name, job in JOBS.items() if not job.exact):
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = JOBS[name].train(shutil.copytree(root / name, Path(scratch, name)), phase=1)[0]
    (root / "expected.json").write_text(json.dumps(results, default=np.ndarray.tolist) + "\n")


if __name__ == "__main__":
    action, root, *names = sys.argv[1:]
    if action == "expect":
        write_expected(Path(root))
    for name in names:
        write_checkpoint(Path(root), name)
