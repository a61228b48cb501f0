"""Measures a model's training step on this device, at batches that are quick to run."""

import dataclasses
import statistics
import time
import warnings
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tfpar.backends import devices
from tfpar.diagnostics.explaining import global_bytes
from tfpar.diagnostics.model_files import optimizer_for, stand_in_loop
from tfpar.options import Xla
from tfpar.runtime import memory
from tfpar.runtime.variables.inventory import Inventory, storage

_LONGEST_STEP = 1.5  # seconds; no larger batch is run after one that took this long
_LONGEST_FLAT_STEP = 6.0  # the same while gradients set the peak, whose growth then says too little
_TIMED_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Samples:
    """A quantity that grows with the batch, known at a few sizes. It is linear between them and beyond the last."""

    rows: list[int]
    values: list[float]

    def at(self, rows: float) -> float:
        within = float(np.interp(rows, self.rows, np.maximum.accumulate(self.values)))
        return within + self._slope * max(0, rows - self.rows[-1])

    def most_rows_within(self, limit: float) -> int:
        low, high = 0, 2**31
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.at(middle) <= limit else (low, middle)
        return low

    @property
    def _slope(self) -> float:
        (before, last), (less, more) = [0, *self.rows][-2:], [0, *self.values][-2:]
        return (more - less) / (last - before) if more > less else more / last


@dataclasses.dataclass(frozen=True)
class Footprint:
    """In bytes. `step` is what a step adds at its peak: gradients, activations and the ops' scratch space."""

    weights: int
    gradients: int
    optimizer: int
    step: Samples

    def breakdown(self, rows: float) -> dict[str, int]:
        rest = max(0, round(self.step.at(rows)) - self.gradients)
        sizes = {"weights": self.weights, "gradients": self.gradients, "optimizer": self.optimizer, "activations": rest}
        return sizes | {"total": sum(sizes.values())}

    def largest_batch(self, capacity: float) -> int:
        room = capacity - self.weights - self.optimizer
        return self.step.most_rows_within(room) if room >= self.gradients else 0


class Bench:
    """Trains a model, with its own optimizer or else Adam, on copies of one example."""

    def __init__(self, model: keras.Model, example: object) -> None:
        self._model, self._example = model, example
        self.optimizer = optimizer_for(model)

    def footprint(self, batch_size: int, recompute: bool = False) -> Footprint:
        run = self._runner(xla="off", recompute=recompute)
        run(1, 1)
        gradients = global_bytes(map(storage, self._model.trainable_weights))
        sizes, peaks, rows, free = [], [], 1.0, memory.free(devices.default())
        while True:
            started = time.perf_counter()
            sizes.append(int(rows))
            peaks.append(float(memory.added_by(lambda: run(sizes[-1], 1), devices.default())))
            seconds = time.perf_counter() - started
            # Go on past the batch until activations set the peak, since the largest batch follows from their growth.
            is_flat = peaks[-1] <= 4 * gradients
            is_slow = seconds > (_LONGEST_FLAT_STEP if is_flat else _LONGEST_STEP) and len(sizes) > 2
            if (rows >= batch_size and not is_flat) or is_slow or 4 * peaks[-1] > free:
                break
            growth = 4 if seconds < _LONGEST_STEP / 4 and 16 * peaks[-1] < free else 2
            rows = min(growth * rows, batch_size) if rows < batch_size else growth * rows
        weights, optimizer = (global_bytes(map(storage, of)) for of in (self._model.weights, self.optimizer.variables))
        return Footprint(weights, gradients, optimizer, Samples(sizes, peaks))

    def step_seconds(self, sizes: list[int]) -> Samples:
        run = self._runner()
        seconds: list[float] = []
        run(sizes[-1], 2)
        for rows in reversed(sizes):  # tuning happens on the first, which matters most
            steps, timings = 1, [run(rows, 1)]
            for _ in range(7 if rows == sizes[-1] else 3):
                steps = int(np.clip(_TIMED_SECONDS / timings[-1], 1, 20 * steps))
                timings.append(run(rows, steps))
            seconds.insert(0, statistics.median(timings[len(timings) // 3 + 1 :]))
        return Samples(sizes, seconds)

    def _runner(self, xla: Xla = "auto", recompute: bool = False) -> Callable[[int, int], float]:
        """A function of rows and steps, which returns the seconds that a step took."""
        loop = stand_in_loop(self._model, self.optimizer, profile=True, xla=xla, recompute=recompute)
        example = keras.tree.map_structure(tf.constant, self._example)
        totals = [0.0, 0]

        def copies(count: tf.Tensor) -> object:
            return tf.nest.map_structure(lambda each: tf.repeat(each, count, 0), example)

        def run(rows: int, steps: int) -> float:
            batch = tf.data.Dataset.from_tensors(rows).map(copies)  # the count is a tensor, so one trace serves all
            with warnings.catch_warnings(action="ignore"):  # about a step that is not the user's
                loop.run(batch.cache().repeat(steps))
            assert loop.report
            before, totals[:] = list(totals), [loop.report.workers[0].compute, loop.report.steps]
            return max((totals[0] - before[0]) / max(1, totals[1] - before[1]), 1e-6)

        return run


def use_mixed_precision(model: keras.Layer) -> None:
    """CPUs get bfloat16, which takes the same memory, because few of them compute in float16."""
    for layer in Inventory([model]).layers:
        if layer.dtype_policy.name == "float32":
            layer.dtype_policy = "mixed_float16" if "GPU" in devices.default() else "mixed_bfloat16"
