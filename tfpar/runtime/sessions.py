"""Ends a public call on all workers alike, and syncs their model after an exception."""

import contextlib
import weakref
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfpar import _porting
from tfpar.backends.communicator import Communicator
from tfpar.errors import WorkerError
from tfpar.runtime.variables import sharding


class JobState:
    """What the calls on one job must know of each other, also when one runs in another's callback."""

    def __init__(self) -> None:
        self.open_epochs: list[Callable[[int], None]] = []  # the `State.repair` of each, outermost first
        self.derived_changes = 0  # a graph that was traced before one may hold a layer's old values as constants
        self.warned_of_gathers: weakref.WeakSet[object] = weakref.WeakSet()  # models, and the steps of Loops

    @classmethod
    def of(cls, job: Communicator) -> "JobState":
        return vars(job).setdefault("_runtime_state", cls())


@contextlib.contextmanager
def session(job: Communicator, topic: str) -> Iterator[None]:
    """Surrounds a public call. However it ends, it ends on all workers, and they hold the same model."""
    open_epochs = JobState.of(job).open_epochs
    outer = len(open_epochs)
    try:
        with job.together(topic, runs_steps=True):
            yield
            sharding.settle(job)
    except BaseException as error:
        if isinstance(error, AttributeError) and (advice := _porting.advice()):  # as Horovod's tape raises on Keras 3
            error.add_note(advice.lstrip())
        broken = open_epochs[outer:]
        del open_epochs[outer:]
        if not job.broken and not job.has_ended(error):
            with contextlib.suppress(WorkerError, tf.errors.OpError):  # the first error is the one to show
                _repair(job, broken, bystander=isinstance(error, WorkerError))
        raise


def _repair(job: Communicator, broken: list[Callable[[int], None]], bystander: bool) -> None:
    # A worker that failed in the middle of a step may hold half an update.
    reports = job.exchange("repair", (len(broken), bystander))
    source = next((rank for rank, (_, bystander) in enumerate(reports) if bystander), 0)
    sharding.settle(job, after_failure=True)
    for repair in broken[: min(count for count, _ in reports)][::-1]:
        repair(source)
