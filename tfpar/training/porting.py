"""Refuses what a program written for tf.distribute or Horovod brings along."""

import sys
import warnings
from collections.abc import Iterable

import keras
import tensorflow as tf

from tfpar import _porting
from tfpar.backends.communicator import Communicator
from tfpar.runtime.variables.inventory import storage, walk


def require_plain(roots: Iterable[object]) -> None:
    if tf.distribute.has_strategy():
        raise _porting.refusal("tfpar was called in a tf.distribute scope. Remove `with strategy.scope():`.")
    state = list(walk(roots))
    if any(map(_belongs_to_a_strategy, state)):
        raise _porting.refusal(
            "The model or its optimizer was made in a tf.distribute scope, and tfpar distributes an ordinary one "
            "itself. Remove `with strategy.scope():`."
        )
    if any(map(_is_horovods, state)):
        raise _porting.refusal(
            "The optimizer is Horovod's, and tfpar sums the gradients itself. Remove hvd.DistributedOptimizer."
        )


def warn_of_another_horovod_job(job: Communicator) -> None:
    hvd = sys.modules.get("horovod.tensorflow")
    if hvd and job.num_workers > 1 and hvd.is_initialized() and hvd.size() != job.num_workers:
        warnings.warn(
            f"hvd.size() is {hvd.size()}, but this {job.name!r} job has {job.num_workers} workers, so hvd.rank() does "
            "not tell them apart. Replace hvd.init() with job = tfpar.init(), and use job.rank and job.num_workers.",
            stacklevel=4,
        )


def require_plain_callbacks(callbacks: Iterable[object]) -> None:
    if names := [type(each).__name__ for each in callbacks if _is_horovods(each)]:
        raise _porting.refusal(f"Horovod's callbacks have no place in tfpar. Remove {' and '.join(names)}.")


def _belongs_to_a_strategy(value: object) -> bool:
    if isinstance(value, keras.Model):
        return value.distribute_strategy is not tf.distribute.get_strategy()
    return isinstance(storage(value), tf.distribute.DistributedValues)


def _is_horovods(value: object) -> bool:
    return any(kind.__module__.startswith("horovod.") for kind in type(value).__mro__)
