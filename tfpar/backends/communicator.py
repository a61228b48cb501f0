"""How the workers of a job exchange Python values, and fail together."""

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np
import tensorflow as tf

from tfpar import _porting
from tfpar.backends.base import Backend
from tfpar.backends.messages import Mailbox
from tfpar.cluster import watchdog
from tfpar.errors import WorkerError

T = TypeVar("T")

_REDUCTIONS: dict[str, Callable[..., np.ndarray]] = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}
_LARGE = 4096  # elements, from which an array is reduced in shards rather than gathered
_EXIT = "the end of the program"
_SHUTDOWN_SECONDS = 10
_NCCL_IS_SPENT = "A job on NCCL cannot go on after that. Start it again; with a checkpoint_dir it resumes."


class Communicator:
    """The job as tfpar's own modules see it. Its collectives span workers, and every worker must call them."""

    def __init__(self, backend: Backend) -> None:
        self.name: str = backend.name
        self.rank: int = backend.place.rank
        self.local_rank: int = backend.place.local_rank
        self.num_workers: int = backend.place.size
        self.num_replicas: int = backend.place.size * len(backend.devices)
        self.is_chief: bool = self.rank == 0
        self.backend = backend
        self._mailbox = Mailbox(backend)
        self._depth = 0  # how many `together` blocks are open
        self.broken: WorkerError | None = None
        self._in_step = False
        self._on_nccl = False  # whether other workers may be in one of NCCL's collectives
        self._pid = os.getpid()
        self.timing: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext  # per exchange

    def all_gather(self, value: T) -> list[T]:
        """Every worker's `value`, in rank order. Values may be of any picklable type and differ in shape."""
        return self._call("job.all_gather", value)

    def all_reduce(self, value: object, op: str = "sum") -> Any:
        """Combines numbers, arrays or nests of them by "sum", "mean", "min" or "max", into NumPy values."""
        if op not in _REDUCTIONS:
            raise ValueError(f"Unknown op {op!r}. Choose one of: {', '.join(_REDUCTIONS)}.")
        topic, reduction = f"job.all_reduce({op})", _REDUCTIONS[op]
        outlines = self._call(topic, value if self.num_workers == 1 else tf.nest.map_structure(_outline, value))
        shapes = [tf.nest.map_structure(lambda leaf: str(np.shape(leaf)), each) for each in outlines]
        if any(each != shapes[0] for each in shapes):
            raise ValueError(f"all_reduce needs the same shapes on every worker, but got {by_rank(shapes)}.")
        for other in outlines[1:]:
            tf.nest.assert_same_structure(outlines[0], other)
        leaves, results = tf.nest.flatten(value), {}
        large: dict[np.dtype, dict[int, np.ndarray]] = {}  # by type, and then by leaf
        for index, column in enumerate(zip(*map(tf.nest.flatten, outlines), strict=True)):
            if all(isinstance(each, _Outline) and each.dtype == column[0].dtype for each in column):
                large.setdefault(column[0].dtype, {})[index] = np.asarray(leaves[index])
            else:
                withheld = any(isinstance(each, _Outline) for each in column)  # and of another type on some worker
                values = self.exchange(topic, leaves[index]) if withheld else column
                results[index] = reduction(np.stack(values), axis=0)
        for arrays in large.values():
            vector = np.concatenate([array.ravel() for array in arrays.values()])
            with self._sending():
                total = self._mailbox.reduce(vector, reduction)
            totals = np.split(total, np.cumsum([array.size for array in arrays.values()])[:-1])
            results |= {index: each.reshape(arrays[index].shape) for index, each in zip(arrays, totals, strict=True)}
        return tf.nest.pack_sequence_as(outlines[0], [results[index] for index in range(len(leaves))])

    def broadcast(self, value: T, root: int = 0) -> T:
        """The `value` of worker `root`, on every worker."""
        if not 0 <= root < self.num_workers:
            raise ValueError(f"root is {root}, but the ranks of this job are 0 to {self.num_workers - 1}.")
        values: list[Any] = self._call(f"job.broadcast({root})", value if self.rank == root else None)
        return values[root]

    def barrier(self) -> None:
        """Returns once every worker has called it."""
        self._call("job.barrier", None)

    @contextlib.contextmanager
    def inside_step(self) -> Iterator[None]:
        """Makes a step that runs eagerly refuse the job's public collectives, as a traced one does."""
        outer, self._in_step = self._in_step, True
        try:
            yield
        finally:
            self._in_step = outer

    def _call(self, topic: str, value: T) -> list[T]:
        if self._in_step:
            raise _called_in_step(topic)
        return self.exchange(topic, value)

    def exchange(self, topic: str, value: T) -> list[T]:
        """`all_gather`, with a check that all workers are at the same point of the program."""
        if not tf.executing_eagerly():
            raise _called_in_step(topic)
        if self.num_workers == 1:
            return [value]
        with self._sending():
            topics, values = zip(*self._mailbox.gather((topic, value)), strict=True)
        if left := [rank for rank, other in enumerate(topics) if other == _EXIT != topic]:
            self.broken = WorkerError(
                f"The program ended on rank {left[0]} while rank {self.rank} was at {topic}. "
                "Every worker must make the same tfpar calls.",
                left,
            )
            raise self.broken
        if len(set(topics)) > 1 and topic != _EXIT:
            raise RuntimeError(
                f"The workers are at different calls: {by_rank(topics)}. Every worker must make the same "
                "tfpar calls in the same order, the chief included."
            )
        return list(values)

    def exchange_bytes(self, topic: str, data: np.ndarray) -> list[np.ndarray]:
        """`exchange` for a large vector of uint8."""
        sizes = self.exchange(topic, len(data))
        if self.num_workers == 1:
            return [data]
        with self._sending():
            return self._mailbox.gather_bytes(data, sizes)

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        """Surrounds each use of the mailbox. Inside `together`, that block deals with a failure."""
        if self.broken:
            raise self.broken
        try:
            with self.timing():
                yield
        except tf.errors.OpError as error:
            if self._depth:
                raise
            self._fail_together(error)

    def require_same(self, topic: str, facts: Mapping[str, object]) -> None:
        """Refuses, on every worker, facts that differ between them."""
        gathered = self.exchange(topic, dict(facts))
        for name in dict.fromkeys(name for each in gathered for name in each):
            values = [each.get(name, "none") for each in gathered]
            if any(value != values[0] for value in values):
                raise ValueError(
                    f"The workers differ in {name}: {by_rank(values)}. Give every worker the same model, "
                    "arguments and whole data set, or pass each worker's own shard as tfpar.data.per_worker(data)."
                    + _porting.advice()
                )

    @contextlib.contextmanager
    def together(self, topic: str, runs_steps: bool = False) -> Iterator[None]:
        """A block that ends on every worker once it fails on one.

        It leaves the job usable, unless it `runs_steps` on NCCL.
        """
        if self.num_workers == 1:
            yield
            return
        self._depth += 1
        outer = self._on_nccl
        try:
            with self.backend.interruptible():
                self.exchange(topic, None)
                self._on_nccl = runs_steps and self.backend.uses_nccl
                yield
                self.exchange(f"the end of {topic}", None)
        except BaseException as error:
            if self.broken or self.has_ended(error):
                raise
            self._fail_together(error)
        finally:
            self._depth, self._on_nccl = self._depth - 1, outer

    def has_ended(self, error: BaseException) -> bool:
        """Whether the other workers have left the current block over this error already."""
        return getattr(error, "_tfpar_depth", self._depth + 1) <= self._depth

    def _fail_together(self, error: BaseException) -> NoReturn:
        released = isinstance(error, WorkerError) or self.backend.was_released(error)
        cause = None if released else f"{type(error).__name__}: {_last_lines(error)}"
        if self._on_nccl and not self.backend.end_job():
            self.broken = WorkerError(f"A worker has failed, and its own output says why. {_NCCL_IS_SPENT}", [])
            raise self.broken if released else error from None
        try:
            if not self._on_nccl:
                self.backend.release_peers()
            gathered = self._mailbox.gather(("recovery", (socket.gethostname(), cause, self._depth, self._on_nccl)))
        except tf.errors.OpError as loss:
            lost = self.backend.lost_workers(loss)
            self.broken = WorkerError(
                f"{watchdog.naming(lost)} has ended, is frozen or is cut off, so the job cannot go on. "
                f"({_last_lines(loss)[-300:]})",
                list(lost),
            )
            raise (self.broken if isinstance(error, tf.errors.OpError) else error) from None
        reports = {rank: report for rank, (topic, report) in enumerate(gathered) if topic == "recovery"}
        failed = [rank for rank, (_, cause, *_) in reports.items() if cause]
        if any(on_nccl for *_, on_nccl in reports.values()):
            self.broken = WorkerError(f"A call has failed. {_NCCL_IS_SPENT}", failed)
        original = error
        if self.rank in failed:
            error = _with_rank(error, self.rank) if len(failed) < self.num_workers else error
        elif failed:
            host, cause, *_ = reports[failed[0]]
            message = f"The worker with rank {failed[0]} (on {host}) failed: {cause}"
            interrupted = cause.startswith("KeyboardInterrupt")
            error = KeyboardInterrupt(message) if interrupted else WorkerError(message, failed)
        error.__suppress_context__ |= error is not original
        error._tfpar_depth = min(depth for _, _, depth, _ in reports.values())  # type: ignore[attr-defined]
        raise error

    def leave(self) -> None:
        """Waits for the others at exit; TensorFlow reports a worker that leaves first as crashed."""
        if self.broken:
            signal.alarm(_SHUTDOWN_SECONDS)  # the runtime's own shutdown may wait for the lost worker
        if self.name != "multiworker" or hasattr(sys, "last_value") or os.getpid() != self._pid:
            return  # a crash should be seen at once, and a forked child is no worker
        with contextlib.suppress(WorkerError, tf.errors.OpError):
            self.exchange(_EXIT, None)


class _Outline:
    """Stands in for a large array of `all_reduce`, whose numbers travel once the workers have compared shapes."""

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.dtype = array.shape, array.dtype


def _outline(leaf: object) -> object:
    """The leaf itself, unless it is a large array of numbers."""
    is_array = type(leaf) is np.ndarray or (isinstance(leaf, tf.Tensor | tf.Variable) and tf.executing_eagerly())
    array = np.asarray(leaf) if is_array else np.zeros(0)
    return _Outline(array) if array.size >= _LARGE and array.dtype.kind in "biufc" else leaf


def by_rank(values: Iterable[object]) -> str:
    """Lists each rank's value, for an error message."""
    return "; ".join(f"rank {rank}: {value}" for rank, value in enumerate(values))


def _called_in_step(topic: str) -> RuntimeError:
    return RuntimeError(
        f"{topic} was called inside a compiled step. Call it between steps; within one, tfpar "
        "combines gradients, metrics and returned scalars itself."
    )


def _with_rank(error: BaseException, rank: int) -> BaseException:
    note = f"(This happened on rank {rank}, and ended the call on every worker.)"
    if isinstance(error, tf.errors.OpError) and type(error) is not tf.errors.OpError:
        return type(error)(error.node_def, error.op, f"{error.message} {note}").with_traceback(error.__traceback__)
    if isinstance(error, Exception) and error.args == (str(error),):
        error.args = (f"{error} {note}",)
    else:
        error.add_note(note)
    return error


def _last_lines(error: BaseException) -> str:
    """TensorFlow puts a long stack before the cause."""
    text = str(error).strip()
    return text if len(text) < 700 else "... " + text[-700:]
