"""Ends a public call on all workers alike, and puts their model together again after an exception."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from tfpar.backends.job import Job
from tfpar.engine.logs import Tally
from tfpar.engine.state import State
from tfpar.errors import WorkerError

# Passes under way, outermost first. After an exception their split state must be put together again.
open_passes: list[tuple[State, Tally]] = []


@contextlib.contextmanager
def session(job: Job, topic: str) -> Iterator[None]:
    """Surrounds a public call. However it ends, it ends on all workers, and they hold the same model."""
    outer = len(open_passes)
    try:
        with job._together(topic):
            yield
    except BaseException as error:
        broken = open_passes[outer:]
        del open_passes[outer:]
        if not job._broken and not job._has_ended(error):
            with contextlib.suppress(WorkerError, tf.errors.OpError):  # the first error is the one to show
                _repair(job, broken, bystander=isinstance(error, WorkerError))
        raise


def _repair(job: Job, broken: list[tuple[State, Tally]], bystander: bool) -> None:
    # A worker that failed in the middle of a step may hold half an update.
    reports = job._exchange("repair", (len(broken), bystander))
    source = next((rank for rank, (_, bystander) in enumerate(reports) if bystander), 0)
    for state, tally in broken[: min(count for count, _ in reports)][::-1]:
        state.merge(tally.rows)
        state.agree(source)
