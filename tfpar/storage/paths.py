"""Paths that may be in an object store, and files that appear whole or not at all."""

import contextlib
import errno
import importlib.util
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from upath import UPath

_CLIENTS = {"s3": "s3fs", "gs": "gcsfs"}  # by scheme, which is also the name of the extra
PARTIAL = ".partial"
_NOT_IMPLEMENTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EACCES, errno.EXDEV)


def is_url(location: Any) -> bool:
    return "://" in str(location)


def as_text(location: Any) -> str:
    """A path in a store has no `__fspath__`, and another kind of path may have nothing else."""
    return str(location) if is_url(location) else os.fspath(location)


def has_client(location: Any) -> bool:
    client = _CLIENTS.get(str(location).partition("://")[0])
    return is_url(location) and client is not None and importlib.util.find_spec(client) is not None


def as_path(location: Any) -> Path:
    """For a URL, an object that acts like a `Path`, and never answers from an earlier listing."""
    if not is_url(location):
        return Path(location).expanduser()
    scheme, _, key = str(location).partition("://")
    if scheme not in _CLIENTS or not key.strip("/"):
        raise ValueError(f"{location} cannot be used. Pass a path on a disk, s3://bucket/path or gs://bucket/path.")
    if not has_client(location):
        raise ValueError(f'{location} needs {_CLIENTS[scheme]}. Install it, as with: pip install ".[{scheme}]"')
    options: Any = dict(getattr(location, "storage_options", {})) | {"use_listings_cache": False}
    return cast(Path, UPath(str(location), **options))


@contextlib.contextmanager
def reaching(path: Path) -> Iterator[None]:
    """Turns the many errors of an object store's client into OSError."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError | ValueError) or not is_url(path):
            raise
        raise OSError(f"{path} cannot be reached ({error}). Check the credentials and the endpoint.") from error


def make_folder(path: Path) -> None:
    if not is_url(path) and not path.is_dir():  # an object store has none, and its client would make a bucket
        path.mkdir(parents=True, exist_ok=True)
        _sync_folder(path.parent)


def names_in(folder: Path) -> list[str]:
    try:
        return [each.name for each in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove(path: Path) -> None:
    """A file, or a folder with all in it. It need not exist."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    for name in names_in(path):
        remove(path / name)
    if not is_url(path):
        path.rmdir()


def open_to_seek(path: Path) -> IO[bytes]:
    """A store's client would otherwise read 50 MB ahead."""
    return cast(Any, path).open("rb", cache_type="none") if is_url(path) else path.open("rb")


def can_rename(folder: Path) -> bool:
    """Mountpoint for S3, for one, cannot."""
    if is_url(folder):
        return False
    first, second = (folder / f".{secrets.token_hex(4)}{PARTIAL}" for _ in range(2))
    try:
        first.open("wb").close()
        try:
            first.replace(second)
        except OSError as error:
            if error.errno not in _NOT_IMPLEMENTED:
                raise
            return False
        return True
    finally:
        first.unlink(missing_ok=True)
        second.unlink(missing_ok=True)


def is_unfinished(path: Path) -> bool:
    """Whether `writing` was cut short, on a file system where the file may then be torn."""
    return path.with_suffix(PARTIAL).exists()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A file to write from its start to its end. It appears whole, or else `is_unfinished`."""
    if is_url(path):
        with reaching(path), _uploading(path) as file:
            yield file
        return
    partial, renames = path.with_suffix(PARTIAL), can_rename(path.parent)
    target = partial if renames else path
    if not renames:  # such a file system may refuse to overwrite, too
        partial.unlink(missing_ok=True)
        partial.open("wb").close()
        path.unlink(missing_ok=True)
    try:
        with open(target, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if renames:
            partial.replace(path)
    except BaseException:
        target.unlink(missing_ok=True)
        raise
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


@contextlib.contextmanager
def _uploading(path: Path) -> Iterator[IO[bytes]]:
    """An object exists only once its upload is complete."""
    file: Any = path.open("wb")
    try:
        yield file
        file.close()
    except BaseException:
        file.closed = True  # or it would complete the upload as it is collected
        with contextlib.suppress(Exception):
            file.discard()
        raise


def _sync_folder(path: Path) -> None:
    try:
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        if error.errno not in _NOT_IMPLEMENTED:
            raise
