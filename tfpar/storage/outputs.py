"""Lets a library write files in a scratch folder, and then moves each into place atomically, on a disk or in a store.

A scratch folder that a killed process has left is removed by the next process that writes there.
"""

import contextlib
import hashlib
import math
import os
import re
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tfpar.cluster.environments import timeouts
from tfpar.storage import locks, paths
from tfpar.storage.objects import ObjectPath

_SCRATCH = re.compile(r"\.partial-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-(?P<made>\d+)-[0-9a-f]{8}")


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yields a private stand-in for `path`. What the block writes there, or beside it, then goes beside `path`."""
    path = path.absolute()
    home = paths.real(path).parent  # a rename stays on one disk
    paths.make_folder(home)
    with contextlib.ExitStack() as stack:
        near = None if paths.is_url(path) or paths.is_special(path) else _renaming_folder(home, stack)
        private = near or stack.enter_context(_scratch_folder(Path(tempfile.gettempdir())))
        yield private / path.name
        for file in sorted(_files_in(private), key=lambda file: file.suffix == ".json"):  # an index comes last
            target = paths.real(path.parent / file.relative_to(private).as_posix())
            paths.make_folder(target.parent)
            if isinstance(target, ObjectPath):
                _upload(file, target)
            elif paths.is_special(target):
                _copy(file, target)
            elif near and target.parent == home:
                _rename(file, target)
            else:
                _move(file, target)


def spare_of(path: Path) -> Path:
    """Where a complete copy is kept while `path` is written again, on a file system without rename."""
    path = paths.real(path)
    return path.with_name(f".spare-{path.name}")


def _renaming_folder(home: Path, stack: contextlib.ExitStack) -> Path | None:
    folder = stack.enter_context(_scratch_folder(home))
    return folder if paths.create_by_renaming(folder.with_name("probe")) else None


def _files_in(folder: Path) -> Iterator[Path]:
    """`rglob` would pass over a folder that it cannot list."""
    for each in folder.iterdir():
        yield from _files_in(each) if each.is_dir() else [each]


def _upload(file: Path, target: ObjectPath) -> None:
    earlier = [upload for path, upload in target.open_uploads() if path == target]
    with open(file, "rb") as source, target.uploading() as copy:
        shutil.copyfileobj(source, copy)
    for upload in earlier:
        target.abort(upload)


def _move(file: Path, target: Path) -> None:
    """`target` may be on another file system."""
    with contextlib.ExitStack() as stack:
        if near := _renaming_folder(target.parent, stack):
            _rename(Path(shutil.move(file, near / "file", shutil.copyfile)), target)
            return
    if target.exists() and not paths.is_unfinished(target):
        _copy(file, spare_of(target))
    _copy(file, target)
    spare_of(target).unlink(missing_ok=True)


def _rename(file: Path, target: Path) -> None:
    paths.require_writable(target)
    with open(file, "rb") as opened:
        os.fsync(opened.fileno())
    paths.replace(file, target)
    paths.sync_folder(target.parent)


def _copy(file: Path, target: Path) -> None:
    with open(file, "rb") as source, paths.writing(target) as copy:
        shutil.copyfileobj(source, copy)


@contextlib.contextmanager
def _scratch_folder(home: Path) -> Iterator[Path]:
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
        for match in filter(None, map(_SCRATCH.fullmatch, paths.names_in(home))):
            with contextlib.suppress(OSError):  # it is another user's, or has just gone
                if _has_ended(home / match[0], match, now) and not locks.is_flocked(home / match[0] / "lock"):
                    paths.remove(home / match[0])


def _has_ended(folder: Path, name: re.Match[str], now: float) -> bool:
    """Whether the folder's process has ended. One on another host lives while it writes files or renews its lease."""
    if name["host"] != _host():
        return now - max(each.lstat().st_mtime for each in (folder, *folder.rglob("*"))) > timeouts.silence()
    try:
        process = psutil.Process(int(name["pid"]))
        return process.status() == psutil.STATUS_ZOMBIE or process.create_time() > int(name["made"])
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _host() -> str:
    return hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:8]
