"""Knows files by their contents. A large set is read once, and again only when one of its files has been touched."""

import concurrent.futures
import contextlib
import errno
import hashlib
import os
import stat
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import tensorflow as tf

from tfpar.cluster import cache
from tfpar.storage import paths

T = TypeVar("T")
_SIZE = 16  # bytes of a digest
_THREADS = 16
_BLOCK = 2**20
_WORTH_REMEMBERING = 32 * 2**20  # bytes, where opening a file counts as `_OPENING` more
_OPENING = 2**15
_SETTLED_NS = 2 * 10**9  # a file that has changed since may change again within one tick of the disk's clock
_NO_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL, errno.EILSEQ)


class _State(NamedTuple):  # its `repr` goes into stored digests
    size: int
    modified: int
    changed: int = 0  # this time cannot be set back
    inode: int = 0


def is_file(name: bytes) -> bool:
    return _state(name) is not None


def of_files(names: Sequence[bytes]) -> list[bytes | None]:
    """Each file's digest. It is None for what is no regular file: reading a pipe would use it up."""
    states = _for_each(_state, names, in_threads=any(map(_is_url, names[:1])))
    files = {name: state for name, state in zip(names, states, strict=True) if state}
    digests = dict(zip(sorted(files), _remembered(dict(sorted(files.items()))), strict=True))
    return [digests.get(name) for name in names]


def _remembered(files: dict[bytes, _State]) -> list[bytes]:
    def read(in_threads: bool) -> list[bytes]:
        return _for_each(lambda name: _read(name, files[name]), list(files), in_threads)

    if sum(each.size + _OPENING for each in files.values()) < _WORTH_REMEMBERING:
        return read(in_threads=False)
    note = cache.folder("digests") / hashlib.sha256(b"\0".join([os.getcwdb(), *files])).hexdigest()[:32]
    states = repr(list(files.values())).encode()
    with contextlib.suppress(OSError):  # without the note, the files are read
        stored = note.read_bytes()
        if stored[:32] == hashlib.sha256(states + stored[32:]).digest():
            return [stored[start : start + _SIZE] for start in range(32, len(stored), _SIZE)]
    is_settled = max(each.changed for each in files.values()) < time.time_ns() - _SETTLED_NS
    joined = b"".join(digests := read(in_threads=True))
    if is_settled:
        with contextlib.suppress(OSError):
            paths.make_folder(note.parent)
            note.write_bytes(hashlib.sha256(states + joined).digest() + joined)  # a torn one fails its checksum
    return digests


def _state(name: bytes) -> _State | None:
    if b"\0" in name:
        return None
    if _is_url(name):
        try:
            found = tf.io.gfile.stat(name)
        except tf.errors.NotFoundError:
            return None
        return None if found.is_directory else _State(found.length, found.mtime_nsec)
    try:
        status = os.stat(name.removeprefix(b"file://"))
    except OSError as error:
        if error.errno in _NO_FILE:
            return None
        raise
    state = _State(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return state if stat.S_ISREG(status.st_mode) else None


def _read(name: bytes, state: _State) -> bytes:
    """An object in a store gets a new time whenever it is written, and may be too large to fetch."""
    if _is_url(name):
        return hashlib.sha256(repr(state).encode()).digest()[:_SIZE]
    digest = hashlib.sha256()
    with open(name.removeprefix(b"file://"), "rb", buffering=0) as file:
        while block := file.read(min(_BLOCK, state.size + 1)):
            digest.update(block)
    return digest.digest()[:_SIZE]


def _is_url(name: bytes) -> bool:
    scheme, found, _ = name[:16].decode("latin-1").partition("://")
    return bool(found) and scheme not in ("", "file") and scheme in tf.io.gfile.get_registered_schemes()


def _for_each(function: Callable[[bytes], T], names: Sequence[bytes], in_threads: bool) -> list[T]:
    if not in_threads:
        return list(map(function, names))
    size = len(names) // (4 * _THREADS) + 1
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        chunks = pool.map(lambda start: [*map(function, names[start : start + size])], range(0, len(names), size))
        return [each for chunk in chunks for each in chunk]
