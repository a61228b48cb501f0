"""Weights that a run does not train are written once, and its checkpoints refer to them.

Every save checks their digests. One that has changed after all is in each later checkpoint, like any other variable.
"""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.checkpoints import snapshots
from tfpar.checkpoints.files import Folder
from tfpar.data.batch_shards import Replicas
from tfpar.runtime.runner import Runner
from tfpar.runtime.variables import row_blocks, sharding
from tfpar.runtime.variables.inventory import storage

Listing = dict[str, Any]  # a checkpoint's entry "engine.frozen"
_LEAST_BYTES = 2**20  # that are worth a file of their own
_AT_ONCE = 2**18  # elements


class Frozen:
    """All workers call its methods together."""

    def __init__(self, runner: Runner, folder: Folder) -> None:
        self._runner, self._folder = runner, folder
        self._listed: Listing | None = None
        self._is_chosen = False

    def save(self, watched: dict[int, str]) -> tuple[Listing | None, str | None]:
        """What the next checkpoint can refer to, if anything; and what went wrong on any worker."""
        if not self._is_chosen and (variables := self._untrained()):
            job, folder = self._runner.job, self._folder
            listed, problem = snapshots.write_shards(job, variables, folder.path, folder.new_frozen, watched)
            if problem:
                return None, problem
            self._listed = listed | {"digests": self._digests(list(variables))}
        elif self._listed:
            kept = self._unchanged(self._listed)
            self._listed = self._listed | {key: {i: self._listed[key][i] for i in kept} for key in ("axes", "digests")}
        self._is_chosen = True
        self._listed = self._listed if self._listed and self._listed["digests"] else None
        return self._listed, None

    def go_on_from(self, snapshot: snapshots.Snapshot) -> None:
        """Call it before the variables are set. A damaged file does no harm if the program has those weights."""
        listed = snapshot["frozen"]
        if listed and "damage" in listed and len(self._unchanged(listed)) < len(listed["digests"]):
            raise ValueError(
                f"The frozen weights in {self._folder.path / listed['folder']} are damaged ({listed['damage']}). "
                "Restore that folder, or give the model the weights that it had at the start of the run."
            )
        self._listed = None if not listed or "damage" in listed else listed
        self._is_chosen = self._listed is not None

    def _untrained(self) -> dict[int, tf.Variable]:
        state = self._runner.state
        optimizers, metrics = state.inventory.optimizers, state.inventory.metrics
        changing = [*_private.trained_by(optimizers), *(v for each in (*optimizers, *metrics) for v in each.variables)]
        if not optimizers:
            changing += [each for layer in state.inventory.layers for each in layer.trainable_weights]
        left_out = {id(storage(each)) for each in changing}
        of_layers = {id(storage(each)) for layer in state.inventory.layers for each in layer.weights} - left_out
        found = {
            index: entry.variable
            for index, entry in enumerate(state.inventory.entries)
            if id(entry.variable) in of_layers and index not in state.partial and _is_large(entry.variable)
        }
        size = sum(each.shape.num_elements() * each.dtype.size for each in found.values())
        chosen = self._runner.job.broadcast(list(found) if size >= _LEAST_BYTES else [])
        return {index: state.inventory.entries[index].variable for index in chosen}

    def _unchanged(self, listed: Listing) -> list[int]:
        state, entries = self._runner.state, self._runner.state.inventory.entries
        known = [i for i in listed["digests"] if i < len(entries) and i not in state.partial]
        now = self._digests([index for index in known if _is_large(entries[index].variable)])
        return [index for index in now if now[index] == listed["digests"][index]]

    def _digests(self, indices: list[int]) -> dict[int, int]:
        """Each is a sum over the elements, and so does not depend on how its variable is sharded."""
        job, variables = self._runner.job, [self._runner.state.inventory.entries[i].variable for i in indices]
        sharding.give_memory(job, variables)
        own = []
        for variable in variables:
            if (axis := sharding.axis_of(variable)) is None:
                own.append(_digest(np.asarray(variable.value()), variable.shape, 0, 0) if job.is_chief else 0)
                continue
            spans = row_blocks.spans(variable.shape[axis], job.num_replicas)
            shards = zip(sharding.local_shards(variable), Replicas.of(job).local, strict=True)
            own.append(sum(_digest(np.asarray(s.value()), variable.shape, axis, spans[n].start) for s, n in shards))
        sums = map(sum, zip(*job.exchange("the digests of frozen weights", own), strict=True))
        return {index: total % 2**64 for index, total in zip(indices, sums, strict=True)}


def _is_large(variable: tf.Variable) -> bool:
    return variable.dtype != tf.string and (variable.shape.num_elements() or 0) >= sharding.LEAST_ELEMENTS


def _digest(shard: np.ndarray, shape: tf.TensorShape, axis: int, start: int) -> int:
    """Modulo 2**64, the sum of each element's bits times an odd number for each of its indices."""
    factors = [np.random.PCG64([each, *shape]).random_raw(length) | np.uint64(1) for each, length in enumerate(shape)]
    factors[axis] = factors[axis][start : start + shard.shape[axis]]
    inner = functools.reduce(np.multiply.outer, factors[1:], np.ones((), np.uint64)).ravel()
    bits = shard.reshape(len(shard), math.prod(shard.shape[1:])).view(f"u{min(8, shard.itemsize)}")
    inner, step = inner.repeat(max(1, shard.itemsize // 8)), max(1, _AT_ONCE // max(1, inner.size))
    return sum(int(factors[0][n : n + step] @ (bits[n : n + step] @ inner)) for n in range(0, len(bits), step))
