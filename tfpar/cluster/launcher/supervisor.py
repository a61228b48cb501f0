"""Starts a job's processes, finds the one that failed first, and leaves none behind."""

import contextlib
import dataclasses
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from tfpar import _signals
from tfpar.cluster.launcher import output, processes, worker
from tfpar.cluster.launcher.commands import Command
from tfpar.errors import OUT_OF_MEMORY_ADVICE

_STOP_SECONDS = 10  # for workers to save and exit when asked to
_SETTLE_SECONDS = 3  # for the worker that caused a failure to show itself
_SUSPECT_SECONDS = 2.5  # of silence, when others have lost a worker and none has failed


@dataclasses.dataclass(frozen=True)
class Failure:
    rank: int | None  # None is horovodrun
    code: int
    text: str = ""
    bystander: bool = False  # it failed only because another worker did


class Supervisor:
    """One run of a job. A worker that is silent for `timeout` seconds is frozen or cut off.

    It stops the job once `signals` has an entry, and touches no process that it has not started.
    """

    def __init__(
        self,
        commands: Sequence[Command],
        timeout: float,
        signals: list[int],
        job_name: str = "",
        start: processes.Start = processes.Child,
    ) -> None:
        self._commands, self._timeout, self._hosts = commands, timeout, commands[0].hosts
        self._signals, self._starter, self._output = signals, start, output.JobOutput(job_name, self._on_report)
        self._processes: list[processes.Process] = []
        self._readers: list[threading.Thread] = []
        self._failures: dict[int | None, Failure] = {}
        self._heard: dict[int | None, float] = {}  # when each running worker last sent a heartbeat

    def run(self) -> list[Failure]:
        """Waits for the job, and returns its failures, the cause first."""
        try:
            for command in self._commands:
                self._start(command)
            self._wait(lambda: bool(self._failures or self._signals), float("inf"))
            self._wait(lambda: bool(self._signals) or self._cause_is_known(), _SETTLE_SECONDS)
            if self._failures and not self._cause_is_known():
                self._blame_silence(_SUSPECT_SECONDS)
            failures, asked = list(self._failures.values()), len(self._signals)
            self._ask_to_stop()
            self._wait(lambda: len(self._signals) > asked, _STOP_SECONDS if asked else _SETTLE_SECONDS)
        finally:
            for process in self._processes:
                process.end()
            for reader in self._readers:
                reader.join(2)
        return sorted(failures, key=lambda each: (each.rank is None, each.bystander))

    def describe(self, cause: Failure) -> str:
        who = "horovodrun" if cause.rank is None else f"rank {cause.rank} (on {self._hosts[cause.rank]})"
        was_killed = not cause.text and cause.code - 128 in set(signal.Signals)
        note = f" ({signal.Signals(cause.code - 128).name})" if was_killed else ""
        text = f"{who} failed with exit code {cause.code}{note}."
        if cause.code == 128 + signal.SIGKILL and not cause.text:
            text += f" That is also how the kernel ends a process when memory runs out. {OUT_OF_MEMORY_ADVICE}"
        return text

    def _start(self, command: Command) -> None:
        self._processes.append(process := self._starter(command))
        for pipe, target in (process.stdout, sys.stdout), (process.stderr, sys.stderr):
            arguments = pipe, target, command.rank, pipe is process.stderr
            self._readers.append(threading.Thread(target=self._output.forward, args=arguments, daemon=True))
            self._readers[-1].start()

    def _on_report(self, rank: int | None, report: worker.Report) -> None:
        if report.get("alive"):
            self._heard[rank] = time.monotonic()
            return
        self._heard.pop(rank, None)
        if code := report["code"]:
            self._failures.setdefault(rank, Failure(rank, code, report.get("text", ""), report.get("bystander", False)))

    def _wait(self, done: Callable[[], bool], seconds: float) -> None:
        deadline, checked = time.monotonic() + seconds, time.monotonic()
        while time.monotonic() < deadline:
            codes = [process.poll() for process in self._processes]
            time.sleep(0.05)  # a report that was written before an exit is read first
            for command, code in zip(self._commands, codes, strict=True):
                if code:
                    self._failures.setdefault(command.rank, Failure(command.rank, 128 - code if code < 0 else code))
            if time.monotonic() - checked > 1:  # it was this process that stood still, as after Ctrl-Z
                self._heard.update(dict.fromkeys(self._heard, time.monotonic()))
            checked = time.monotonic()
            self._blame_silence(self._timeout)
            if None not in codes or done():
                return

    def _blame_silence(self, seconds: float) -> None:
        for rank, heard in list(self._heard.items()):
            if rank is not None and (silence := time.monotonic() - heard) > seconds:
                text = f"No sign of life for {silence:.0f} s: the worker is frozen or cut off."
                self._failures.setdefault(rank, Failure(rank, 1, text))

    def _cause_is_known(self) -> bool:
        return any(not each.bystander and each.rank is not None for each in list(self._failures.values()))

    def _ask_to_stop(self) -> None:
        for command, process in zip(self._commands, self._processes, strict=True):
            # One that has reported is on its way out, and may be running its exit handlers.
            if process.poll() is not None or command.rank in self._failures:
                continue
            if process.stdin:
                process.stdin.close()
            else:
                interrupt = self._signals[:1] == [signal.SIGINT] and command.rank is not None
                process.send_signal(signal.SIGINT if interrupt else signal.SIGTERM)


@contextlib.contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Collects the signals that would stop this process. Only the main thread gets any."""
    caught: list[int] = []
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [each for each in worker.STOP_SIGNALS if not (each == signal.SIGHUP and is_under_nohup)]
    with _signals.handling(numbers, lambda number, _: caught.append(number)):
        yield caught
