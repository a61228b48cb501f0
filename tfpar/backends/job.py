"""The job that a process has joined, as users see it."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

from tfpar.backends.communicator import Communicator

T = TypeVar("T")


class Job:
    """Returned by `tfpar.init()`. Its collectives span workers (processes), and every worker must call them."""

    def __init__(self, communicator: Communicator) -> None:
        self.name: str = communicator.name
        self.rank: int = communicator.rank
        self.local_rank: int = communicator.local_rank
        self.num_workers: int = communicator.num_workers
        self.num_replicas: int = communicator.num_replicas
        self.is_chief: bool = communicator.is_chief
        self._communicator = communicator

    def __repr__(self) -> str:
        return f"<tfpar.Job {self.name}: rank {self.rank} of {self.num_workers}, {self.num_replicas} replicas>"

    def all_gather(self, value: T) -> list[T]:
        """Every worker's `value`, in rank order. Values may be of any picklable type and differ in shape."""
        return self._communicator.all_gather(value)

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        """Combines numbers, arrays or nests of them by "sum", "mean", "min" or "max", into NumPy values."""
        return self._communicator.all_reduce(value, op)

    def broadcast(self, value: T, root: int = 0) -> T:
        """The `value` of worker `root`, on every worker."""
        return self._communicator.broadcast(value, root)

    def barrier(self) -> None:
        """Returns once every worker has called it."""
        self._communicator.barrier()

    def print(self, *values: Any, **options: Any) -> None:
        """Python's `print`, on the chief alone. It waits for no other worker."""
        if self.is_chief:
            print(*values, **options)

    @contextlib.contextmanager
    def chief_first(self) -> Iterator[None]:
        """The chief runs the block, as to download or prepare something, and then the others do.

        If it fails on one worker, it raises on all. The block must not call the job's collectives.
        """
        with self._communicator.together("job.chief_first"):
            if not self.is_chief:
                self._communicator.exchange("the chief's turn in job.chief_first", None)
            yield
            if self.is_chief:
                self._communicator.exchange("the chief's turn in job.chief_first", None)
