"""One contestant of tools/benchmark.py. It trains an epoch each time it is told to, and reports the time."""

import argparse
import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# By workload: the batch of one worker, and the rows in an epoch.
WORKLOADS = {
    "mlp": (64, 60_000),
    "cnn": (128, 12_800),
    "lstm": (64, 25_600),
    "batchnorm": (128, 5_120),
    "jpeg": (64, 10_000),
    "jpeg-light": (64, 10_000),
}


class Turns:
    """Talks to the driver through files, which works under any launcher."""

    def __init__(self, folder: Path, is_chief: bool) -> None:
        self._folder, self._is_chief = folder, is_chief

    def begin(self, epoch: int, logs: Any = None) -> None:
        while epoch and not (self._folder / f"go{epoch}").exists():
            time.sleep(0.005)
        self._started = time.perf_counter()

    def end(self, epoch: int, logs: Any = None) -> None:
        if self._is_chief:
            (self._folder / "time").write_text(str(time.perf_counter() - self._started))
            (self._folder / "time").rename(self._folder / f"done{epoch}")


def make_model(workload: str) -> Any:
    import keras
    from keras import layers

    def convolutions(*extra: type) -> list[Any]:
        blocks = (
            [layers.Conv2D(filters, 3), *(kind() for kind in extra), layers.ReLU(), layers.MaxPooling2D()]
            for filters in (32, 64)
        )
        return [*(layer for block in blocks for layer in block), layers.Flatten(), layers.Dense(128, "relu")]

    stacks: dict[str, Callable[[], list[Any]]] = {
        "mlp": lambda: [layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(128, "relu")],
        "cnn": convolutions,
        "batchnorm": lambda: convolutions(layers.BatchNormalization),
        "lstm": lambda: [layers.Reshape((28, 28)), layers.LSTM(64)],
        "jpeg": lambda: [
            layers.Rescaling(1 / 255),
            layers.Conv2D(16, 3, 2, activation="relu"),
            *convolutions(),
        ],
        "jpeg-light": lambda: [
            layers.Rescaling(1 / 255),
            *(layers.Conv2D(filters, 3, 2, activation="relu") for filters in (16, 32, 64)),
            layers.GlobalAveragePooling2D(),
        ],
    }
    shape = (64, 64, 3) if "jpeg" in workload else (28, 28, 1)
    return keras.Sequential([keras.Input(shape), *stacks[workload](), layers.Dense(10)])


def load_arrays(folder: Path, rows: int) -> tuple[Any, Any]:
    import numpy as np

    images, labels = (np.load(folder / f"{name}.npy") for name in ("images", "labels"))
    return np.resize(images, (rows, 28, 28, 1)).astype("float32") / 255, np.resize(labels, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "kind", "workload":
        parser.add_argument(name)
    for name in "data", "turns":
        parser.add_argument(name, type=Path)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--no-cache", action="store_true")
    parser.add_argument("--checkpoints", action="store_true", help="saves once in every epoch")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--pinned", action="store_true", help="each worker on one core of its own")
    parser.add_argument("--apart", action="store_true", help="workers train side by side, and do not talk")
    options = parser.parse_args()
    own = 0
    kind, workload = options.kind, options.workload
    if options.pinned:
        own = int(
            os.environ.get("HOROVOD_RANK")
            or json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {}).get("index", 0)
        )
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[own]})
    if kind.startswith("tfpar"):
        import tfpar

        job = tfpar.init("single" if options.apart else None)
    import keras

    workers, is_chief = (job.num_workers, job.is_chief) if kind.startswith("tfpar") else (1, True)
    turns, (batch_size, rows) = Turns(options.turns, is_chief and own == 0), WORKLOADS[workload]
    if "jpeg" not in workload:
        batch_size *= workers
        data = load_arrays(options.data, options.rows or rows * workers)
    elif kind.startswith("tfpar"):
        data = (tfpar.data.image_folder(options.data / "jpeg", 64, batch_size, cache=not options.no_cache),)
    else:
        data = (
            keras.utils.image_dataset_from_directory(options.data / "jpeg", image_size=(64, 64), batch_size=batch_size),
        )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if kind in ("loop", "tfpar.Loop"):
        return run_loop(kind, make_model(workload), loss, data, batch_size, turns, options.epochs)
    with stock_mirrored_scope() if kind == "mirrored" else contextlib.nullcontext():
        model = make_model(workload)
        model.compile("adam", loss, metrics=["accuracy"], steps_per_execution=30 if kind == "tuned" else 1)
    arguments = {
        "epochs": options.epochs,
        "verbose": 0,
        "batch_size": batch_size if "jpeg" not in workload else None,
    }
    arguments["callbacks"] = [keras.callbacks.LambdaCallback(on_epoch_begin=turns.begin, on_epoch_end=turns.end)]
    if kind == "tfpar.fit":
        if options.checkpoints:  # in mid-epoch, so that the write overlaps with timed steps
            arguments |= {"checkpoint_dir": options.turns / "checkpoints", "checkpoint_every": rows // batch_size - 5}
        tfpar.fit(model, *data, **arguments, profile=options.profile)
    else:
        model.fit(*data, **arguments)


def stock_mirrored_scope() -> Any:
    import tensorflow as tf

    if not tf.config.list_physical_devices("GPU"):
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
        )
    return tf.distribute.MirroredStrategy(tf.config.list_logical_devices("GPU") or ["CPU:0", "CPU:1"]).scope()


def run_loop(kind: str, model: Any, loss_of: Any, data: Any, batch_size: int, turns: Turns, epochs: int) -> None:
    import keras
    import tensorflow as tf

    optimizer, accuracy = keras.optimizers.Adam(), keras.metrics.SparseCategoricalAccuracy()

    def step(batch: Any) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            logits = model(batch[0], training=True)
            loss = loss_of(batch[1], logits)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        accuracy.update_state(batch[1], logits)
        return {"loss": loss}

    if kind == "loop":
        compiled = tf.function(step)
        batches = (
            tf.data.Dataset.from_tensor_slices(data).shuffle(len(data[0])).batch(batch_size).prefetch(tf.data.AUTOTUNE)
        )
    else:
        import tfpar

        loop = tfpar.Loop(step, [model, optimizer, accuracy])
    for epoch in range(epochs):
        turns.begin(epoch)
        if kind == "loop":
            for batch in batches:
                compiled(batch)
        else:
            loop.run(data if len(data) > 1 else data[0], batch_size, shuffle=True)
        turns.end(epoch)


if __name__ == "__main__":
    main()
