"""Decides when to save, saves off the training thread, and turns a signal into a last checkpoint."""

import concurrent.futures
import contextlib
import dataclasses
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tfpar.checkpoints import snapshots
from tfpar.checkpoints.files import Folder
from tfpar.data.source import require_count
from tfpar.data.stream import Position, Stream
from tfpar.engine.observers import Observer
from tfpar.engine.results import Totals
from tfpar.engine.runner import Runner
from tfpar.errors import Interrupted

DEFAULT_SECONDS = 60
_TIME_PER_SAVE = 100  # by default, saving takes at most one part in this many


def require_folder(folder: Any, every: int | None) -> None:
    require_count("checkpoint_every", every)
    if every and not folder:
        raise ValueError("checkpoint_every is set, but not where to save. Pass checkpoint_dir too.")


class Checkpoints(Observer):
    """One folder's checkpoints. Only the chief touches the folder.

    `progress` is set by the caller, and gives what it needs to go on: History, epoch, results and so on.
    """

    progress: Callable[[Totals | None], dict[str, Any]]

    def __init__(self, runner: Runner, folder: str | os.PathLike[str], every: int | None, kind: str) -> None:
        self._runner, self._job, self._every, self._kind = runner, runner.job, every, kind
        self._folder = Folder(folder)
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "tfpar-checkpoints")
        self._writing: concurrent.futures.Future[None] | None = None
        self._steps = self._seen = self._signal = 0
        self._saved_at, self._cost = time.monotonic(), 0.0

    @contextlib.contextmanager
    def active(self, stream: Stream) -> Iterator[None]:
        """Holds the folder and catches SIGTERM and Ctrl-C."""
        self._stream = stream
        with contextlib.ExitStack() as stack:
            if self._job.is_chief:
                stack.enter_context(self._folder.held())
            stack.callback(self._finish_writing)
            if threading.current_thread() is threading.main_thread():
                for number in signal.SIGTERM, signal.SIGINT:
                    stack.callback(signal.signal, number, signal.signal(number, self._note_signal))
            yield
        late, self._signal = self._signal, 0
        if late:  # it came after the last look
            signal.raise_signal(late)

    def load(self) -> dict[str, Any] | None:
        """The newest checkpoint, on every worker, checked against the model. No variable is set yet."""
        saved = self._job.broadcast(self._folder.newest() if self._job.is_chief else None)
        if saved is None:
            return None
        if saved["kind"] != self._kind:
            raise ValueError(
                f"{self._folder.path} holds checkpoints of a {saved['kind']}. Pass another checkpoint_dir."
            )
        snapshots.require_same_model(self._runner, saved["engine"], self._folder.path)
        self._steps = saved["steps"]
        return saved

    def position(self, saved: dict[str, Any]) -> Position:
        """Where the data was, if that still has a meaning."""
        position = Position(**saved["position"])
        if position.offset and saved["data"] != self._data():
            raise ValueError(
                f"The checkpoint in {self._folder.path} was made in the middle of a pass over other data: "
                f"{saved['data']}, and now {self._data()}. Use the same data and batch size, or another checkpoint_dir."
            )
        return position

    def steps_until_due(self) -> int | None:
        return self._every and self._every - self._steps % self._every

    def before(self, totals: Totals) -> None:
        self._seen = totals.steps

    def after(self, totals: Totals) -> bool:
        self._steps += totals.steps - self._seen
        if self._every:
            self.offer(totals, self._steps % self._every == 0)
        else:
            self.offer(totals, self.is_cheap() and time.monotonic() - self._saved_at > DEFAULT_SECONDS)
        return False

    def is_cheap(self) -> bool:
        """Whether enough has been trained since the last save to pay for another."""
        return time.monotonic() - self._saved_at > _TIME_PER_SAVE * self._cost

    def offer(self, totals: Totals | None, wanted: bool = False) -> None:
        """A point at which all workers can save. They do if the chief wants to, or if any has had a signal."""
        wishes = self._job.exchange("a checkpoint", (wanted, self._signal))
        number = max(number for _, number in wishes)
        if wishes[0][0] or number:
            self._save(totals)
        if number:
            self._signal = 0
            saved = self._job.broadcast(self._finish_writing())
            outcome = f"saved step {self._steps}" if saved else "could not save"
            message = f"Stopped by {signal.Signals(number).name}, and {outcome} in {self._folder.path}."
            if self._job.is_chief:
                print(f"\n{message} Run the same command to go on.", flush=True)
            raise Interrupted(128 + number)

    def _save(self, totals: Totals | None) -> None:
        started = time.monotonic()
        self._finish_writing()
        engine, progress = snapshots.take(self._runner, totals), self.progress(totals)
        if self._job.is_chief:
            contents = {
                "kind": self._kind,
                "steps": self._steps,
                "engine": engine,
                "progress": progress,
                "position": dataclasses.asdict(self._stream.position),
                "data": self._data(),
            }
            self._writing = self._writer.submit(self._folder.add, contents)
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started

    def _finish_writing(self) -> bool:
        """A save that fails costs no training: the job goes on, and the earlier checkpoints stay."""
        writing, self._writing, started = self._writing, None, time.monotonic()
        try:
            if writing:
                writing.result()
        except OSError as error:
            warnings.warn(
                f"A checkpoint could not be written to {self._folder.path}: {error}. The earlier ones are whole.",
                stacklevel=2,
            )
            return False
        self._cost += time.monotonic() - started
        return True

    def _data(self) -> dict[str, Any]:
        source = self._stream.source
        return {"batches": source.length, "batch size": source.batch_size}

    def _note_signal(self, number: int, _: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signal = number


class Watching(Observer):
    """Lets a signal end a validation, which may take longer than a launcher waits."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints

    def after(self, totals: Totals) -> bool:
        self._checkpoints.offer(None)
        return False
