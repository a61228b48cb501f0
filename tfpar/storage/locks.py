"""Keeps other processes out, however the holder ends: with `flock`, or where that is lacking, with a lease."""

import contextlib
import fcntl
import itertools
import math
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tfpar.cluster import timeouts
from tfpar.storage import paths

_POLL_SECONDS = 0.1
_BEATS_IN_A_LEASE = 4


class Taken(TimeoutError):
    """A running process holds the lock."""


@contextlib.contextmanager
def holding(path: Path, patience: float = math.inf) -> Iterator[Callable[[], bool]]:
    """Waits `patience` seconds for a running holder. Yields a function that tells whether the lock is still held."""
    paths.make_folder(path.parent)
    with contextlib.ExitStack() as stack:
        if not paths.is_url(path) and _take_flock(path, patience, stack):
            yield lambda: True
            return
        lease = _Lease(path)
        stack.callback(lease.give_up)
        with paths.reaching(path):
            lease.take(patience)
        yield lambda: not lease.is_lost


def _take_flock(path: Path, patience: float, stack: contextlib.ExitStack) -> bool:
    """False without it: Lustre answers ENOSYS, NFS ENOLCK, and Mountpoint for S3 opens no file to append."""
    deadline = time.monotonic() + patience
    try:
        file = stack.enter_context(open(path, "a"))  # noqa: SIM115
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            time.sleep(_POLL_SECONDS)
    except OSError:
        return False
    raise Taken


class _Lease:
    """An empty file, `<lock>-<holder>-<seconds>-<beat>`, which its holder keeps replacing by the next.

    One that has stood for its seconds is left over. That needs no common clock, and no file is renamed or rewritten.
    """

    def __init__(self, path: Path) -> None:
        self._lock, self._holder = path, secrets.token_hex(8)
        self._seconds = math.ceil(timeouts.silence() / 3)
        self._names = re.compile(re.escape(path.name) + r"-([0-9a-f]{16})-(\d+)-\d+")
        self._beats = itertools.count()
        self._file: Path | None = None
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self.is_lost = False

    def take(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while True:
            self._await_others(deadline)
            self._renew()
            if not self._others():
                break
            self.give_up()  # two came at once
            time.sleep(secrets.randbelow(1000) / 1000)
        self._thread = threading.Thread(target=self._keep, name="tfpar-lease", daemon=True)
        self._thread.start()

    def give_up(self) -> None:
        if self._thread:
            self._ended.set()
            self._thread.join()
        if self._file:
            with contextlib.suppress(OSError), paths.reaching(self._lock):  # it will run out
                self._file.unlink(missing_ok=True)
        self._file = None

    def _await_others(self, deadline: float) -> None:
        others = self._others()
        seen = dict.fromkeys(others, time.monotonic())
        while others:
            now = time.monotonic()
            if now > deadline and others.keys() - seen.keys():
                raise Taken
            for name, seconds in others.items():
                if now - seen.setdefault(name, now) > seconds:
                    (self._lock.parent / name).unlink(missing_ok=True)
            time.sleep(self._seconds / 40)
            others = self._others()

    def _others(self) -> dict[str, int]:
        matches = filter(None, map(self._names.fullmatch, paths.names_in(self._lock.parent)))
        return {match[0]: int(match[2]) for match in matches if match[1] != self._holder}

    def _renew(self) -> None:
        file = self._lock.with_name(f"{self._lock.name}-{self._holder}-{self._seconds}-{next(self._beats)}")
        file.write_bytes(b"")
        earlier, self._file = self._file, file
        if earlier:
            earlier.unlink(missing_ok=True)

    def _keep(self) -> None:
        while not self._ended.wait(self._seconds / _BEATS_IN_A_LEASE) and not self.is_lost:
            with contextlib.suppress(OSError), paths.reaching(self._lock):  # the next beat tries again
                self.is_lost = self._file is not None and not self._file.exists()
                if not self.is_lost:
                    self._renew()
