"""Runs on every worker for `tfpar doctor`: times the link, and verifies training against plain Keras."""

import dataclasses
import importlib
import itertools
import json
import socket
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfpar.backends.communicator import Communicator
from tfpar.backends.job import communicator
from tfpar.cluster import cores
from tfpar.cluster.launcher import probe
from tfpar.diagnostics.doctor import MARK
from tfpar.diagnostics.scaling import Link
from tfpar.diagnostics.verifying import verify
from tfpar.errors import VerificationError

_ROWS = 5  # on each replica but the last
_WORDS = 300  # so that the table is large enough to be sharded
_ROUNDS = 7
_REPEATS = 4  # in one graph call, to hide Python
_LARGEST = 2**24  # bytes, about one bucket of gradients
_LONG_ENOUGH = 0.05


def verify_training(job: Communicator) -> list[dict[str, Any]]:
    """Verifies a net that has each kind of layer with GPU kernels of its own, both replicated and sharded.

    An LSTM makes Keras turn XLA off on a GPU, so where Keras compiles a net without one, that is verified too.
    """
    tf.config.experimental.enable_tensor_float_32_execution(False)  # its rounding would hide a small fault
    shares = [*[_ROWS] * (job.num_replicas - 1), 1] if job.num_replicas > 1 else [_ROWS]
    generator, rows = np.random.default_rng(0), sum(shares)
    x = [generator.normal(size=(rows, 16, 16, 3)).astype("float32"), generator.integers(_WORDS, size=(rows, 5))]
    y, checks = generator.integers(10, size=rows), []
    nets = {"with an LSTM": _net(recurrent=True)}
    if (compiled := _net(recurrent=False)).jit_compile and not nets["with an LSTM"].jit_compile:
        nets["without an LSTM"] = compiled
    for (name, net), shard in itertools.product(nets.items(), [None, "all"][: job.num_replicas]):
        check: dict[str, object] = {"net": name, "shard": shard, "is_compiled": bool(net.jit_compile), "error": None}
        try:
            found = verify(net, x, y, rows, shares=shares, shard=shard)
        except VerificationError as error:
            checks.append(check | {"difference": error.difference, "error": str(error).rpartition("\n")[0]})
            continue
        if found.unchecked or (shard and not found.sharded_bytes):
            check["error"] = found.caveat if found.unchecked else "Nothing was sharded."
        checks.append(check | {"difference": found.difference, "sharded_bytes": found.sharded_bytes})
    return checks


def _net(recurrent: bool) -> keras.Model:
    """On a replica with one row, the last BatchNorm sees a single value for each channel."""
    keras.utils.set_random_seed(0)
    images, words = keras.Input((16, 16, 3)), keras.Input((5,), dtype="int64")
    maps = layers.Conv2D(8, 3, padding="same", name="convolution")(images)
    maps = layers.ReLU()(layers.BatchNormalization(name="image_norm")(maps))
    maps = layers.Flatten()(layers.Conv2D(8, 4, 4, activation="tanh", name="strided_convolution")(maps))
    vectors = layers.Embedding(_WORDS, 16, name="embedding")(words)
    text = (layers.LSTM(8, name="lstm") if recurrent else layers.Flatten())(vectors)
    hidden = layers.Dense(32, "tanh", name="hidden")(layers.Concatenate()([maps, text]))
    hidden = layers.Dropout(0.25, name="dropout")(layers.BatchNormalization(name="hidden_norm")(hidden))
    net = keras.Model([images, words], layers.Dense(10, name="head")(hidden))
    net.compile(keras.optimizers.SGD(0.05, momentum=0.9), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return net


def measure_link(job: Communicator) -> tuple[Link, float]:
    """The link, and the seconds of an all-reduce of next to nothing."""
    empty, size, full = _all_reduce_seconds(job, 4), 2**18, 0.0
    while size < _LARGEST and full < _LONG_ENOUGH:
        size *= 4
        full = _all_reduce_seconds(job, size)
    alone, together, ratios = _steps(job, 0, computing=True), _steps(job, 4, computing=True), []
    for _ in range(2 * _ROUNDS):
        job.barrier()
        ratios.append(job.broadcast(alone() if job.is_chief else 0.0) / (together() - empty))
    slowdown = max(1.0, 1 / statistics.median(ratios))
    return Link.from_ring(job.num_replicas, empty, size, full, slowdown), empty


def _steps(job: Communicator, size: int, computing: bool = False) -> Callable[[], float]:
    """A function that times steps which each all-reduce `size` bytes. With a size of 0, one replica runs alone."""
    backend = job.backend
    vector, images = tf.Variable(tf.zeros(max(1, size // 4))), tf.Variable(tf.zeros((64, 28, 28, 32)))

    def on_replica(local: int) -> tf.Tensor:
        values = vector.read_value()
        for index in range(_REPEATS):
            if computing:
                maps = images + values[0]
                for _ in range(6):
                    maps = tf.nn.relu(tf.nn.conv2d(maps, tf.fill((3, 3, 32, 32), 0.01), 1, "SAME"))
                values += tf.reduce_sum(maps)
            values = backend.collectives(local).all_reduce(values, f"check{size}_{index}") if size else values
        return values[0]

    function = tf.function(lambda: tf.add_n(backend.run(on_replica)) if size else on_replica(0), autograph=False)
    function()

    def seconds() -> float:
        started = time.perf_counter()
        function().numpy()
        return (time.perf_counter() - started) / _REPEATS

    return seconds


def _all_reduce_seconds(job: Communicator, size: int) -> float:
    seconds = _steps(job, size)
    return float(job.all_reduce(statistics.median(seconds() for _ in range(_ROUNDS)), "mean"))


def describe(job: Communicator) -> dict[str, object]:
    checks = verify_training(job)
    link, latency = measure_link(job) if job.num_replicas > 1 else (None, 0.0)
    gpus = tf.config.get_visible_devices("GPU")
    names = [tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus] or ["CPU"]
    processes = job.all_gather({socket.gethostname(): probe.gpu_processes()} if job.local_rank == 0 else {})
    hvd = importlib.import_module("horovod.tensorflow") if job.name == "horovod" else None
    return {
        "replicas": job.num_replicas,
        "devices": [name for worker in job.all_gather(names) for name in worker],
        "cores": cores.per_worker(job.backend.place.local_size),
        "transports": [name for name in ("Gloo", "MPI", "NCCL") if hvd and getattr(hvd, f"{name.lower()}_built")()],
        "difference": max(each["difference"] for each in checks),
        "checks": checks,
        "all_reduce_seconds": latency,
        "link": link and dataclasses.asdict(link),
        "gpu_processes": {host: listed for worker in processes for host, listed in worker.items()},
    }


if __name__ == "__main__":
    joined = communicator()
    outcome = describe(joined)
    if joined.is_chief:
        print(MARK + json.dumps(outcome), flush=True)
