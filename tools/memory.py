"""Measures what recompute and micro-batches save and cost, and how well `tfpar plan` predicts memory.

    python tools/memory.py

Memory is the peak of TensorFlow's allocator. Run it with nothing else running.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")  # the CPU allocator that counts every tensor

import tfpar  # isort: skip - before TensorFlow, so that oneDNN is on

import keras
import numpy as np
import tensorflow as tf
from keras import layers

DEVICE = "GPU:0" if tf.config.list_physical_devices("GPU") else "CPU:0"
SAVED = {"deep": 64, "residual": 32}  # models, with their batches
PLANNED = {"wide": 4096, "MobileNetV2": 64, "transformer": 256}


def make_model(name: str) -> keras.Model:
    if name == "MobileNetV2":
        return keras.applications.MobileNetV2(weights=None)
    if name == "wide":
        inputs = x = keras.Input((1024,))
        for _ in range(4):
            x = layers.Dense(2048, "relu")(x)
    elif name == "transformer":
        inputs = keras.Input((256,), dtype="int32")
        x = layers.Embedding(8000, 128)(inputs)
        for _ in range(4):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
            x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "gelu")(x)))
        x = layers.GlobalAveragePooling1D()(x)
    else:
        inputs = keras.Input((32, 32, 3))
        x = layers.Conv2D(32, 1)(inputs)
        for _ in range(24):
            skipped = x
            for _ in range(2):
                x = layers.Conv2D(32, 3, padding="same")(x)
                x = layers.ReLU()(layers.BatchNormalization()(x) if name == "residual" else x)
            x = skipped + layers.Dropout(0.1)(x) if name == "residual" else x
        x = layers.GlobalAveragePooling2D()(x)
    return keras.Model(inputs, layers.Dense(10, "softmax")(x))


def trainer(name: str, rows: int, steps: int, **options: Any) -> Any:
    model = make_model(name)
    model.compile("adam", "sparse_categorical_crossentropy")
    x = (1.99 * np.random.default_rng(0).random((rows * steps, *model.input.shape[1:]))).astype(model.input.dtype)
    return functools.partial(tfpar.fit, model, x, np.zeros(len(x)), rows, verbose=0, xla="off", **options)


def savings(rounds: int) -> None:
    for name, rows in SAVED.items():
        choices = {"plain": {}, "recompute": {"recompute": True}, "4 micro-batches": {"micro_batch_size": rows // 4}}
        trainers = {key: trainer(name, rows, 3, **options) for key, options in choices.items()}
        peaks, seconds = {}, {key: [] for key in trainers}
        for turn in range(rounds + 1):
            for key, train in trainers.items():
                tf.config.experimental.reset_memory_stats(DEVICE)
                before, started = tf.config.experimental.get_memory_info(DEVICE)["current"], time.perf_counter()
                train()
                seconds[key] += [time.perf_counter() - started] * bool(turn)
                peaks[key] = tf.config.experimental.get_memory_info(DEVICE)["peak"] - before
        for key, peak in peaks.items():
            ratio = statistics.median(np.divide(seconds[key], seconds["plain"]))
            print(
                f"{name}, {key}: {peak / 1e6:.0f} MB, {peaks['plain'] / peak:.1f} times less, in {ratio:.2f} the time"
            )


def predictions() -> None:
    for name, rows in PLANNED.items():
        with tempfile.TemporaryDirectory() as folder:
            make_model(name).save(f"{folder}/model.keras")
            command = [sys.executable, "-m", "tfpar", "plan", "model.keras", f"--batch-size={rows}", "--json"]
            plan = json.loads(subprocess.check_output([*command, "--step-ms=1"], cwd=folder))
        measured = int(subprocess.check_output([sys.executable, __file__, "--job", name], stderr=subprocess.DEVNULL))
        predicted = plan["memory"]["plain"]["total"]
        print(
            f"{name}, batch {rows}: predicted {predicted / 1e6:.0f} MB from up to {plan['measured_up_to']} rows, "
            f"measured {measured / 1e6:.0f} MB ({predicted / measured - 1:+.0%})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        trainer(arguments.job, PLANNED[arguments.job], 1)(epochs=2)
        print(tf.config.experimental.get_memory_info(DEVICE)["peak"])
    else:
        savings(arguments.rounds)
        predictions()
