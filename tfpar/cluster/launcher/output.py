"""Shows workers' output as it comes, each line labelled with its rank. A slow reader never blocks a worker."""

import codecs
import collections
import contextlib
import json
import math
import os
import queue
import re
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, TextIO

from tfpar.cluster.launcher.worker import MARK, Report

_MOST_BYTES = 256 * 2**20
_HEARTBEAT = f"{MARK}{json.dumps({'alive': True})}\n"
_HOROVOD_LABEL = re.compile(r"\[(\d+)\]<std(?:out|err)>:")
_JOINED_LINES = re.compile(rf"(?<=[^\r\n])(?={_HOROVOD_LABEL.pattern})")
# What TensorFlow prints at every start, whatever its log level, and horovodrun as workers end.
_CHATTER = re.compile(
    r"WARNING: All log messages before absl::InitializeLog|I0000 .* port\.cc:\d+\] oneDNN custom operations"
    r"|Process \d+ exit with status code|Terminated$"
)
_LONGEST_LINE = 2**16
_REMEMBERED_LINES, _HELD_SECONDS = 500, 0.5
# The standard streams belong to the process, so all of its jobs share these.
_lock = threading.Lock()
_spools: dict[TextIO, "_Spool"] = {}
_open_lines: dict[int, int] = {}  # by the id of a notebook's stream, the width of the bar that it shows


def say(text: str) -> None:
    """A message of the launcher's own."""
    _write(sys.stderr, f"tfpar: {text}\n")


def show(rank: int | None, text: str) -> None:
    _write(sys.stderr, "".join(f"{_label(rank)}{line}\n" for line in text.splitlines()))


def flush(seconds: float | None = None) -> None:
    """Waits until the output has been taken; with `seconds`, at most so long for each stream."""
    for stream in sys.stdout, sys.stderr:  # in this order, since the first may complain to the second
        if stream in _spools:
            _spools[stream].flush(seconds)


class JobOutput:
    """A job with a name runs beside others, so it shows a progress bar only once that is complete."""

    def __init__(self, name: str, on_report: Callable[[int | None, Report], None]) -> None:
        self._name, self._on_report = name, on_report
        self._first_writers: collections.OrderedDict[str, int | None] = collections.OrderedDict()  # of lines on stderr

    def forward(self, pipe: IO[bytes], target: TextIO, rank: int | None, is_stderr: bool) -> None:
        """Copies `pipe` to `target` until it closes. Without a `rank`, lines carry horovodrun's labels.

        A line that another worker has written to stderr waits for a moment, with those after it. If this worker then
        fails, the line was part of an error that they share, and is not shown again.
        """
        held: dict[int | None, list[str]] = {}
        due = math.inf

        def release(source: int | None, has_failed: bool = False) -> None:
            for text in held.pop(source, ()):
                if not (has_failed and self._is_repeated(source, text)):
                    _write(target, f"{_label(source, self._name)}{text}")

        for source, text, report in self._lines(pipe, target, rank):
            if text and is_stderr and (source in held or self._is_repeated(source, text)):
                held.setdefault(source, []).append(text)
                due = min(due, time.monotonic() + _HELD_SECONDS)
            elif text:
                _write(target, f"{_label(source, self._name)}{text}")
            if report:
                self._on_report(source, report)
                if "code" in report:
                    release(source, has_failed=bool(report["code"]))
            if time.monotonic() > due:  # heartbeats bring it here
                due = math.inf
                for each in list(held):
                    release(each)
        for each in list(held):
            release(each)

    def _is_repeated(self, source: int | None, line: str) -> bool:
        with _lock:
            if len(self._first_writers) > _REMEMBERED_LINES:
                self._first_writers.popitem(last=False)
            return line.endswith("\n") and self._first_writers.setdefault(line, source) != source

    def _lines(
        self, pipe: IO[bytes], target: TextIO, rank: int | None
    ) -> Iterator[tuple[int | None, str, Report | None]]:
        """Each line's writer, text and report. A progress bar's text has no line end."""
        shows_bars = not self._name and target is not None and (_is_notebook(target) or target.isatty())
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pending = ""
        while chunk := os.read(pipe.fileno(), 65536):
            text = pending + decoder.decode(chunk)
            if rank is not None and _HEARTBEAT in text:  # it may come in the middle of the worker's own line
                text = text.replace(_HEARTBEAT, "")
                yield rank, "", {"alive": True}
            # horovodrun joins one worker's line to another's unfinished one.
            *lines, pending = (text if rank is not None else _JOINED_LINES.sub("\n", text)).split("\n")
            if len(pending) > _LONGEST_LINE and MARK[0] not in pending:
                lines, pending = [*lines, pending], ""
            for line in lines:
                line, marked, facts = line.partition(MARK)
                source, text = _visible(line, rank)
                is_shown = (text or not marked) and not _CHATTER.match(text)
                yield source, f"{text}\n" if is_shown else "", _as_report(facts) if marked else None
            if "\r" in pending:  # a progress bar: only its newest state matters
                pending = "\r".join(pending.split("\r")[-2:])
                if shows_bars:
                    yield *_visible(pending, rank), None
        if pending:
            source, text = _visible(pending, rank)
            yield source, f"{text}\n", None
        pipe.close()


def _as_report(text: str) -> Report | None:
    with contextlib.suppress(ValueError, AttributeError):  # it was no report
        report: Report = json.loads(text)
        return report if report.keys() & {"alive", "code"} else None
    return None


def _visible(line: str, rank: int | None) -> tuple[int | None, str]:
    """Who wrote a line, and what a terminal would be left showing of it."""
    source, shown = rank, ""
    for text in line.split("\r"):
        if rank is None and (label := _HOROVOD_LABEL.match(text)):
            source, text = int(label[1]), text[label.end() :]
        shown = text.replace("\b", "") or shown
    return source, shown


def _label(rank: int | None, job_name: str = "") -> str:
    who = "horovodrun" if rank is None else str(rank)
    if job_name:
        who = job_name if rank == 0 else f"{job_name}, {who}"
    return f"[{who}] "


def _is_notebook(target: TextIO) -> bool:
    return any(kind.__module__.startswith("ipykernel.") for kind in type(target).__mro__)


def _over_the_bar(target: TextIO, text: str) -> str:
    """Pads `text` to cover the last progress bar: a notebook can return to a line's start, but cannot erase it."""
    line, end, rest = text.partition("\n")
    width = _open_lines.pop(id(target), 0)
    if not end:
        _open_lines[id(target)] = len(line)
    return "\r" * bool(width) + line.ljust(width) + end + rest


def _write(target: TextIO | None, text: str) -> None:
    if target is None:  # it was closed when the launcher started
        return
    with _lock:
        if id(target) not in (id(sys.__stdout__), id(sys.__stderr__)):  # a notebook, or a caller who collects it
            target.write(_over_the_bar(target, text) if _is_notebook(target) else text)
            target.flush()
            return
        if target not in _spools:
            _spools[target] = _Spool(target)
    _spools[target].write(f"\r\x1b[K{text}" if target.isatty() else text)


class _Spool:
    """Writes to `stream` on a thread, and queues what it cannot take yet. The first loss of output is reported."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._queue: queue.SimpleQueue[bytes | threading.Event] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._waiting, self._has_dropped = 0, False
        threading.Thread(target=self._drain, name="tfpar-output", daemon=True).start()

    def write(self, text: str) -> None:
        data = text.encode(self._stream.encoding, "replace")
        with self._lock:
            fits = self._waiting + len(data) <= _MOST_BYTES
            self._waiting += len(data) * fits
        if fits:
            self._queue.put(data)
        else:
            self._drop(f"{_MOST_BYTES >> 20} MB of it are waiting to be read")

    def flush(self, seconds: float | None) -> None:
        self._queue.put(written := threading.Event())
        written.wait(seconds)

    def _drain(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            try:
                self._write_all(memoryview(item))
            except BrokenPipeError:
                pass  # as after `| head`, nobody wants the rest
            except OSError as error:
                self._drop(str(error))
            with self._lock:
                self._waiting -= len(item)

    def _write_all(self, data: memoryview) -> None:
        # Not through the stream's buffer, whose lock a blocked thread would hold when Python exits.
        descriptor = self._stream.fileno()
        while data:
            select.select([], [descriptor], [])
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(descriptor, data) :]

    def _drop(self, cause: str) -> None:
        if not self._has_dropped:
            self._has_dropped = True
            say(f"The job goes on, but output is being lost: {cause}.")
