"""Paths that may be in an object store, and files that are written atomically."""

import contextlib
import errno
import fnmatch
import importlib.util
import io
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar, cast

from tfpar.storage.objects import ObjectPath

_CLIENTS = {"s3": "s3fs", "gs": "gcsfs"}  # by scheme, which is also the name of the extra
PARTIAL = ".partial"
_NOT_IMPLEMENTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EACCES, errno.EXDEV)
_WILDCARD = re.compile(r"[*?\[]")
_Result = TypeVar("_Result")

Location = str | os.PathLike[str]  # a path or a URL


def is_url(location: object) -> bool:
    return "://" in str(location)


def as_text(location: Location) -> str:
    """A path in a store has no `__fspath__`, and another kind of path may have nothing else."""
    return str(location) if is_url(location) else os.fspath(location)


def has_client(location: Location) -> bool:
    client = _CLIENTS.get(str(location).partition("://")[0])
    return is_url(location) and client is not None and importlib.util.find_spec(client) is not None


def as_path(location: Location) -> Path:
    """For a URL, an `ObjectPath`, which acts like a `Path`."""
    if not is_url(location):
        return Path(location).expanduser()
    scheme, _, key = str(location).partition("://")
    if scheme not in _CLIENTS or not key.strip("/"):
        raise ValueError(f"{location} cannot be used. Pass a path on a disk, s3://bucket/path or gs://bucket/path.")
    if scheme == "s3" and "?versionId=" in key:
        raise ValueError(f"{location} cannot be used: s3fs would cut it off at ?versionId=. Pass a path without that.")
    if not has_client(location):
        raise ValueError(f'{location} needs {_CLIENTS[scheme]}. Install it, as with: pip install ".[{scheme}]"')
    options = dict(getattr(location, "storage_options", {}))
    if "target_protocol" in options:
        raise ValueError(f"UPath takes the :: in {location} for a chain of file systems. Pass the URL as a string.")
    return cast(Path, ObjectPath(scheme, key.strip("/"), options))


def make_folder(path: Path) -> None:
    """Does nothing in an object store, which has no folders. For a dangling link, it makes the target."""
    if not is_url(path) and not path.is_dir():
        path = real(path)
        path.mkdir(parents=True, exist_ok=True)
        sync_folder(path.parent)


def real(path: Path) -> Path:
    """Where the links in `path` lead. It need not exist."""
    if is_url(path):
        return path
    with contextlib.suppress(FileNotFoundError):
        path.stat()  # `realpath` would take an error, or a circle of links, for a missing file
    return Path(os.path.realpath(path))


def names_in(folder: Path) -> list[str]:
    """Empty if there is no such folder. Any other failure is raised."""
    try:
        return [each.name for each in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def matching(pattern: Location) -> list[Path]:
    """The files that a path with wildcards names, sorted. A name that exists as it is written is no pattern."""
    base, wanted = as_path(pattern), list[str]()
    while base != base.parent and _WILDCARD.search(str(base)) and not base.exists():
        base, wanted = base.parent, [base.name, *wanted]
    return sorted(set(_matching(base, wanted)), key=str) if wanted else [base] * base.is_file()


def _matching(folder: Path, wanted: list[str]) -> Iterator[Path]:
    first, *rest = wanted
    entries = _is_file_by_name(folder)
    if first == "**":
        yield from _matching(folder, rest or ["*"])
        names, rest = [name for name in entries if not entries[name]()], wanted
    else:
        names = [first] if first in entries else fnmatch.filter(entries, first.replace("[^", "[!"))
    for name in names:
        if rest:
            yield from _matching(folder / name, rest)
        elif entries[name]():
            yield folder / name


def _is_file_by_name(folder: Path) -> dict[str, Callable[[], bool]]:
    """A store's listing already tells. On a disk, a broken link counts as a file, so that reading it fails."""
    if isinstance(folder, ObjectPath):
        return {name: lambda facts=facts: facts["type"] == "file" for name, facts in folder.entries().items()}
    return {name: cast(Callable[[], bool], lambda name=name: not (folder / name).is_dir()) for name in names_in(folder)}


def remove(path: Path) -> None:
    """A file, or a folder with all in it. It need not exist. A link is removed, and not followed."""
    if isinstance(path, ObjectPath):
        for key in [*path.objects(), path.key]:
            path.at(key).unlink(missing_ok=True)
    elif path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    else:
        shutil.rmtree(path)


@contextlib.contextmanager
def reading(path: Path, ahead: bool = True) -> Iterator[IO[bytes]]:
    """If a read fails, the block raises that error, whatever a parser in it has made of the failure."""
    with path.open_to_read(ahead) if isinstance(path, ObjectPath) else path.open("rb") as file:
        reader = _Reader(file, path)
        try:
            yield cast(IO[bytes], reader)
        finally:
            if reader.failure:
                raise reader.failure


class _Reader:
    def __init__(self, file: io.BufferedIOBase, path: Path) -> None:
        self._file, self._reaching = file, path.reaching if isinstance(path, ObjectPath) else contextlib.nullcontext
        self.seekable, self.tell = file.seekable, file.tell
        self.failure: OSError | None = None

    def read(self, size: int = -1) -> bytes:
        return self._watched(lambda: self._file.read(size))

    def readinto(self, buffer: memoryview) -> int:
        return self._watched(lambda: self._file.readinto(buffer))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except OSError as error:
            if error.errno != errno.EINVAL:  # that is a damaged file's offset
                self.failure = error
            raise

    def _watched(self, read: Callable[[], _Result]) -> _Result:
        try:
            with self._reaching():
                return read()
        except OSError as error:
            self.failure = error
            raise


def is_unfinished(path: Path) -> bool:
    """Whether `writing` was cut short, on a file system where the file may then be torn."""
    return real(path).with_suffix(PARTIAL).exists()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A file for one writer to write from its start to its end. It is complete, or else `is_unfinished`."""
    if isinstance(path, ObjectPath):
        with path.uploading() as file:
            yield file
        return
    if is_special(path):
        with open(path, "wb") as file:
            yield file
        return
    path = real(path)
    require_writable(path)
    partial = path.with_suffix(PARTIAL)
    renames = create_by_renaming(partial)
    target = partial if renames else path
    if not renames:  # such a file system may refuse to overwrite, too
        if not partial.exists():
            partial.open("wb").close()
        path.unlink(missing_ok=True)
    try:
        with open(target, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if renames:
            replace(partial, path)
    except BaseException:
        target.unlink(missing_ok=True)
        raise
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def create_by_renaming(path: Path) -> bool:
    """Makes `path` an empty file, if the file system can rename. Mountpoint for S3, for one, cannot."""
    draft = path.with_name(f".{path.name}")
    draft.unlink(missing_ok=True)
    draft.open("wb").close()
    try:
        draft.replace(path)
    except OSError as error:
        draft.unlink()
        if error.errno not in _NOT_IMPLEMENTED:
            raise
        return False
    return True


def is_special(path: Path) -> bool:
    """Whether it is a pipe or a device, which is written to and never replaced."""
    return not is_url(path) and path.exists() and not path.is_file() and not path.is_dir()


def require_writable(path: Path) -> None:
    """A rename asks only the folder, and would replace a file that its owner has protected."""
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only. Allow writing, or pass another path", str(path))


def replace(new: Path, path: Path) -> None:
    """Renames `new`, after giving it the owner and permissions that a plain write to `path` would have kept."""
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        for owners in (-1, status.st_gid), (status.st_uid, -1):
            with _where_possible():
                os.chown(new, *owners)
        with _where_possible():
            shutil.copystat(path, new)  # with access control lists
            os.utime(new)
    try:
        new.replace(path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        shutil.copyfile(new, path)  # it is a mount of one file, as containers have
        new.unlink()


def sync_folder(path: Path) -> None:
    with _where_possible():
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def _where_possible() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_IMPLEMENTED:
            raise
