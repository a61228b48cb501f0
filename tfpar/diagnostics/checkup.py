"""Runs on every worker for `tfpar doctor`: times the link, and trains beside a single device."""

import dataclasses
import importlib
import json
import socket
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar.backends.communicator import Communicator
from tfpar.backends.joining import communicator
from tfpar.cluster import cores, probe
from tfpar.diagnostics.doctor import MARK
from tfpar.diagnostics.scaling import Link
from tfpar.training.fitting import fit

_ROUNDS = 7
_REPEATS = 4  # in one graph call, to hide Python
_LARGEST = 2**24  # bytes, about one bucket of gradients
_LONG_ENOUGH = 0.05


def difference_from_one_device(job: Communicator) -> float:
    """The largest in any weight, after batches that the replicas share unevenly."""
    tf.config.experimental.enable_tensor_float_32_execution(False)  # its rounding would hide a real fault
    batch_size = 4 * job.num_replicas + 1
    x = np.random.default_rng(0).normal(size=(3 * batch_size + 1, 8)).astype("float32")
    weights = []
    for train in keras.Model.fit, fit:
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse", jit_compile=False)
        train(model, x, np.sin(x[:, :1]), batch_size=batch_size, epochs=2, shuffle=False, verbose=0)
        weights.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    return float(job.all_reduce(np.abs(weights[0] - weights[1]).max(), "max"))


def measure_link(job: Communicator) -> tuple[Link, float]:
    """The link, and the seconds of an all-reduce of next to nothing."""
    empty, size, full = _median_of(job, _steps(job, 4)), 2**18, 0.0
    while size < _LARGEST and full < _LONG_ENOUGH:
        size *= 4
        full = _median_of(job, _steps(job, size))
    alone, together, ratios = _steps(job, 0, computing=True), _steps(job, 4, computing=True), []
    for _ in range(2 * _ROUNDS):
        job.barrier()
        ratios.append(job.broadcast(alone() if job.is_chief else 0.0) / (together() - empty))
    slowdown = max(1.0, 1 / statistics.median(ratios))
    return Link.from_ring(job.num_replicas, empty, size, full, slowdown), empty


def _steps(job: Communicator, size: int, computing: bool = False) -> Callable[[], float]:
    """A function that times steps which each sum `size` bytes. With a size of 0, one replica runs on its own."""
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


def _median_of(job: Communicator, seconds: Callable[[], float]) -> float:
    return float(job.all_reduce(statistics.median(seconds() for _ in range(_ROUNDS)), "mean"))


def describe(job: Communicator) -> dict[str, Any]:
    difference = difference_from_one_device(job)
    link, latency = measure_link(job) if job.num_replicas > 1 else (None, 0.0)
    gpus = tf.config.get_visible_devices("GPU")
    names = [tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus] or ["CPU"]
    processes = job.all_gather({socket.gethostname(): probe.gpu_processes()} if job.local_rank == 0 else {})
    hvd = importlib.import_module("horovod.tensorflow") if job.name == "horovod" else None
    return {
        "replicas": job.num_replicas,
        "devices": [name for worker in job.all_gather(names) for name in worker],
        "cores": cores.share(job.backend.place.local_size),
        "transports": [name for name in ("Gloo", "MPI", "NCCL") if hvd and getattr(hvd, f"{name.lower()}_built")()],
        "difference": difference,
        "all_reduce_seconds": latency,
        "link": link and dataclasses.asdict(link),
        "gpu_processes": {host: listed for worker in processes for host, listed in worker.items()},
    }


if __name__ == "__main__":
    joined = communicator()
    outcome = describe(joined)
    if joined.is_chief:
        print(MARK + json.dumps(outcome), flush=True)
