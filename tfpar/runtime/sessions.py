"""Ends a public call on all workers alike, and puts their model together again after an exception."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from tfpar import _porting
from tfpar.backends.communicator import Communicator
from tfpar.errors import WorkerError
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.state import State

# Passes under way, outermost first. After an exception their partial variables must be summed.
open_passes: list[State] = []


@contextlib.contextmanager
def session(job: Communicator, topic: str) -> Iterator[None]:
    """Surrounds a public call. However it ends, it ends on all workers, and they hold the same model."""
    outer = len(open_passes)
    try:
        with job.together(topic, runs_steps=True):
            yield
            sharding.settle(job)
    except BaseException as error:
        if isinstance(error, AttributeError) and (advice := _porting.advice()):  # as Horovod's tape raises on Keras 3
            error.add_note(advice.lstrip())
        broken = open_passes[outer:]
        del open_passes[outer:]
        if not job.broken and not job.has_ended(error):
            with contextlib.suppress(WorkerError, tf.errors.OpError):  # the first error is the one to show
                _repair(job, broken, bystander=isinstance(error, WorkerError))
        raise


def _repair(job: Communicator, broken: list[State], bystander: bool) -> None:
    # A worker that failed in the middle of a step may hold half an update.
    reports = job.exchange("repair", (len(broken), bystander))
    source = next((rank for rank, (_, bystander) in enumerate(reports) if bystander), 0)
    sharding.settle(job, after_failure=True)
    for state in broken[: min(count for count, _ in reports)][::-1]:
        state.keep_partial([])
        state.sync(source)
