"""Shows each of a sweep's errors once, and notices an objective that fails whatever its parameters are."""

import contextlib
import logging
import re
import threading
from collections.abc import Iterator

from tfpar.cluster.launcher import output
from tfpar.errors import WorkerError

_LEAST_TRIALS = 3
_OPTUNAS_REPORT = re.compile(r"Trial \d+ failed with ")


class Failures:
    """The failures of one sweep. It judges by the trials that began first, since failing ones tend to end first."""

    def __init__(self, trials: int, at_once: int) -> None:
        self._count, self._lock = max(_LEAST_TRIALS, at_once), threading.Lock()
        self._first: dict[int, str | None] = {}  # by number, each one's error
        self._shown: dict[str, int] = {}  # by error, the trial
        self._may_stop, self.are_all_alike = trials > self._count, False

    def began(self, number: int) -> None:
        with self._lock:
            if len(self._first) < self._count:
                self._first[number] = None

    def succeeded(self) -> None:
        self._may_stop = False

    def failed(self, number: int, error: BaseException) -> None:
        text = re.sub(r"0x[0-9a-f]+", "", describe(error))  # an object's address differs between processes
        with self._lock:
            earlier = self._shown.setdefault(text, number)
            if number in self._first:
                self._first[number] = text
            # Divergence depends on the parameters, although its message is always the same.
            self._may_stop &= not isinstance(error, FloatingPointError)
            self.are_all_alike |= self._may_stop and [*self._first.values()] == [text] * self._count
        if earlier == number:
            has_traceback = isinstance(error.__cause__, WorkerError)
            output.say(f"Trial {number} failed. {error.__cause__ if has_traceback else error}".rstrip())
        else:
            output.say(f"Trial {number} failed like trial {earlier}.")

    def as_error(self) -> WorkerError:
        return WorkerError(
            f"The first {self._count} trials all failed with the error that is shown above, so the sweep has stopped. "
            "Fix the objective. If only some parameters cause that error, raise optuna.TrialPruned for those."
        )


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def without_optunas_reports() -> Iterator[None]:
    """Optuna would log two tracebacks for each failed trial."""

    def is_other(record: logging.LogRecord) -> bool:
        return not _OPTUNAS_REPORT.match(record.getMessage())

    logger = logging.getLogger("optuna.study._optimize")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)
