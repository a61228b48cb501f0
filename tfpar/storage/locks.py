"""Keeps other processes out, however the holder ends: with `flock`, or where that is lacking, with a lease.

A forked child holds neither, and its exit releases neither. `filelock` locks a file that is opened here: `FileLock`
would open it to read and write, which fails on another user's file and does not reveal a mount without append.
"""

import contextlib
import errno
import itertools
import math
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import filelock

from tfpar.cluster.environments import timeouts
from tfpar.storage import paths

_POLL_SECONDS = 0.1
_BEATS_IN_A_LEASE = 4
# Lustre answers ENOSYS, NFS ENOLCK, and Mountpoint for S3 opens no file to append. Other errors are raised.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL, errno.EPERM)

_open_files: set[IO[bytes]] = set()
_no_fork = threading.RLock()  # held from opening a file until it is in `_open_files`


class Taken(TimeoutError):
    """A running process holds the lock."""


@contextlib.contextmanager
def holding(path: Path, patience: float = math.inf) -> Iterator[Callable[[], bool]]:
    """Waits `patience` seconds for a running holder. Yields a function that tells whether the lock is still held."""
    pid = os.getpid()
    paths.make_folder(path.parent)
    with contextlib.ExitStack() as stack:
        if not paths.is_url(path) and _take_flock(path, patience, stack):
            yield lambda: os.getpid() == pid
            return
        lease = _Lease(path)
        try:
            lease.take(patience)
            yield lambda: os.getpid() == pid and lease.is_held()
        finally:
            if os.getpid() == pid:
                lease.give_up()


def is_flocked(path: Path) -> bool:
    """Whether a running process holds `path` by `flock`."""
    try:
        with _opened(path, "r+b") as file:  # NFS locks only what is open for writing
            return not filelock.lock_descriptor(file.fileno(), blocking=False)
    except OSError as error:
        if error.errno not in (*_NO_FLOCK, errno.ENOENT):
            raise
    return False


def _take_flock(path: Path, patience: float, stack: contextlib.ExitStack) -> bool:
    """Holds the lock until `stack` closes. False if the file system has no `flock`."""
    deadline = time.monotonic() + patience
    try:
        is_read_only = path.exists() and not os.access(path, os.W_OK)  # another user's, in a shared folder
        file = stack.enter_context(_opened(path, "rb" if is_read_only else "ab"))
        while time.monotonic() < deadline:
            if filelock.lock_descriptor(file.fileno(), blocking=False):
                return True
            time.sleep(_POLL_SECONDS)
    except OSError as error:
        if error.errno == errno.EBADF:  # NFS locks only what is open for writing
            raise PermissionError(f"{path} is another user's. Make it writable, or use another folder.") from error
        if error.errno not in _NO_FLOCK:
            raise
        return False
    raise Taken


@contextlib.contextmanager
def _opened(path: Path, mode: str) -> Iterator[IO[bytes]]:
    """An `flock` lasts until every process has closed the file, so a forked child closes it at once."""
    with _no_fork:
        _open_files.add(file := open(path, mode, buffering=0))  # noqa: SIM115
    try:
        yield file
    finally:
        with _no_fork, contextlib.closing(file):
            _open_files.discard(file)
            if not file.closed:
                with contextlib.suppress(OSError):  # for a child that is only just starting, or that C code forked
                    filelock.unlock_descriptor(file.fileno())


def _close_in_child() -> None:
    _no_fork.release()
    while _open_files:
        _open_files.pop().close()


os.register_at_fork(before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_close_in_child)


class _Lease:
    """An empty file, `<lock>-<holder>-<seconds>-<beat>`, which its holder replaces at every beat.

    A name that stays the same for `seconds` has a dead holder. This needs no common clock, no rename and no overwrite.
    """

    def __init__(self, path: Path) -> None:
        self._lock, self._holder = path, secrets.token_hex(8)
        self._seconds = math.ceil(timeouts.silence() / 3)
        self._names = re.compile(re.escape(path.name) + r"-([0-9a-f]{16})-(\d+)-\d+")
        self._beats = itertools.count()
        self._file: Path | None = None
        self._written: list[Path] = []
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._renewing = threading.RLock()

    def take(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while True:
            self._await_others(deadline)
            self._renew()
            if not self._others():
                break
            self._remove_all()  # another process came at the same time, so both back off
            time.sleep(secrets.randbelow(1000) / 1000)
        self._thread = threading.Thread(target=self._keep, name="tfpar-lease", daemon=True)
        self._thread.start()

    def is_held(self) -> bool:
        """Asks the store: after a pause or an outage, the last beat says nothing."""
        with self._renewing:
            return self._file is not None and self._file.name in paths.names_in(self._lock.parent)

    def give_up(self) -> None:
        """The garbage collector may call it on any thread, also on one that the beats wait for."""
        self._ended.set()
        if self._thread is None:
            self._remove_all()
        elif self._thread is not threading.current_thread() and not sys.is_finalizing():
            self._thread.join(self._seconds)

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
        with self._renewing:
            self._written.append(file)  # a write that fails may still have arrived
            file.write_bytes(b"")
            self._file = file
        self._remove_earlier()

    def _remove_all(self) -> None:
        self._file = None
        with contextlib.suppress(OSError):  # the lease will expire
            self._remove_earlier()

    def _remove_earlier(self) -> None:
        for file in [each for each in self._written if each != self._file]:
            file.unlink(missing_ok=True)
            self._written.remove(file)

    def _keep(self) -> None:
        while not self._ended.wait(self._seconds / _BEATS_IN_A_LEASE):
            with contextlib.suppress(OSError):  # the next beat tries again
                if self.is_held():
                    self._renew()
        self._remove_all()
