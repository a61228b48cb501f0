"""Folders for files that are being written. What a killed process has left there, the next one removes."""

import contextlib
import hashlib
import math
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tfpar.cluster.environments import timeouts
from tfpar.storage import locks, paths

_NAME = re.compile(r"\.partial-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-(?P<made>\d+)-[0-9a-f]{8}")


@contextlib.contextmanager
def folder(home: Path) -> Iterator[Path]:
    """An empty folder within `home`. Any number of processes, on any hosts, may each have one there."""
    pid = os.getpid()
    own = home / f".partial-{_host()}-{pid}-{math.ceil(time.time())}-{secrets.token_hex(4)}"
    own.mkdir(0o700)
    try:
        with locks.holding(own / "lock"):
            (own / "files").mkdir()
            _remove_abandoned(home, now=(own / "files").stat().st_mtime)  # by the file system's own clock
            yield own / "files"
    finally:
        if os.getpid() == pid:
            with contextlib.suppress(OSError):  # the next process tries again
                paths.remove(own)


def _remove_abandoned(home: Path, now: float) -> None:
    with contextlib.suppress(PermissionError):  # one may write to a folder that one cannot list
        for match in filter(None, map(_NAME.fullmatch, paths.names_in(home))):
            with contextlib.suppress(OSError):  # it is another user's, or has just gone
                if _has_ended(home / match[0], match, now) and not locks.is_flocked(home / match[0] / "lock"):
                    paths.remove(home / match[0])


def _has_ended(folder: Path, name: re.Match[str], now: float) -> bool:
    """Of a process on another host, only the files tell: it writes them, or renews its lease."""
    if name["host"] != _host():
        return now - max(each.lstat().st_mtime for each in (folder, *folder.rglob("*"))) > timeouts.silence()
    try:
        process = psutil.Process(int(name["pid"]))
        return process.status() == psutil.STATUS_ZOMBIE or process.create_time() > int(name["made"])
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _host() -> str:
    return hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:8]
