"""The checkpoint format, and a folder of checkpoints. docs/checkpoints.md describes both."""

import base64
import contextlib
import dataclasses
import fcntl
import json
import math
import os
import re
import struct
import time
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar.checkpoints import migrations

FORMAT = 2
KEEP = 3
_NAME = re.compile(r"checkpoint-(\d+)\.zip")
_LOCK_SECONDS = 3  # a job that was just killed may not have let go yet
_READ_AT_ONCE_BYTES = 2**12
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError, OSError)


class NewerFormat(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array that stays in its file until `np.asarray` asks for it, so that resuming never holds all of them."""

    path: Path
    member: zipfile.ZipInfo
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        # Members are not compressed, and reading the archive's index again for each would take quadratic time.
        with open(self.path, "rb") as file:
            file.seek(self.member.header_offset + 26)
            file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)  # past the name and the extra field
            return np.asarray(np.fromfile(file, np.uint8, self.nbytes).view(self.dtype).reshape(self.shape), dtype)


def write(path: Path, contents: dict[str, Any]) -> None:
    """Writes plain data and arrays to `path`, which appears whole or not at all."""
    arrays: list[np.ndarray] = []
    manifest = json.dumps({"format": FORMAT, "contents": _encode(contents, arrays)})
    partial = path.with_suffix(".partial")
    try:
        with open(partial, "wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("manifest.json", manifest)
                for index, array in enumerate(arrays):
                    with archive.open(f"{index}.bin", "w", force_zip64=True) as member:
                        member.write(array.reshape(-1).view(np.uint8).data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read(path: Path) -> dict[str, Any]:
    """Checks every member's CRC-32. Large arrays come as `StoredArray`s."""
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        if manifest["format"] > FORMAT:
            raise NewerFormat(manifest["format"])
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} has a wrong CRC-32")
        return migrations.upgraded(_decode(manifest["contents"], archive), manifest["format"])


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if "://" in os.fspath(path) or self.path.is_file():
            raise ValueError(f"checkpoint_dir is {os.fspath(path)!r}. Pass a folder on a local or mounted disk.")
        self._damaged: list[Path] = []

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other jobs out. The system releases the lock however this process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / "lock", "a") as lock:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _try_lock(lock):
                if time.monotonic() > deadline:
                    raise ValueError(
                        f"Another running job holds {self.path}. Wait for it to end, or pass another checkpoint_dir."
                    )
                time.sleep(0.1)
            yield

    def newest(self) -> dict[str, Any] | None:
        """The newest checkpoint that is whole; None if there is none at all."""
        for _, path in self._numbered()[::-1]:
            try:
                return read(path)
            except NewerFormat as error:
                raise ValueError(
                    f"{path} has format {error}, and this tfpar reads up to {FORMAT}. Upgrade tfpar."
                ) from None
            except PermissionError:
                raise
            except _DAMAGE as error:
                self._damaged.append(path)
                warnings.warn(f"{path} is damaged ({error}). Trying the checkpoint before it.", stacklevel=2)
        if self._damaged:
            raise ValueError(f"Every checkpoint in {self.path} is damaged. Restore one, or remove them to start again.")
        return None

    def add(self, contents: dict[str, Any]) -> None:
        """Old checkpoints go only once the new one is safe."""
        existing = self._numbered()
        write(self.path / f"checkpoint-{existing[-1][0] + 1 if existing else 1:06d}.zip", contents)
        whole = [path for _, path in self._numbered() if path not in self._damaged]
        for path in (*whole[:-KEEP], *self._damaged, *self.path.glob("checkpoint-*.partial")):
            path.unlink(missing_ok=True)

    def _numbered(self) -> list[tuple[int, Path]]:
        return sorted((int(match[1]), path) for path in self.path.iterdir() if (match := _NAME.fullmatch(path.name)))


def _try_lock(file: Any) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """JSON in which every object has one key, its type."""
    if isinstance(value, dict):
        return {"dict": [[_encode(key, arrays), _encode(each, arrays)] for key, each in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(each, arrays) for each in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if value is None or isinstance(value, str | int | float):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "OSU":
        if not all(isinstance(item, str | bytes) for item in array.flat):
            return str(value)  # something a callback logged, with no place in a file of plain data
        return {"strings": _encode(array.tolist(), arrays)}
    arrays.append(array)
    return {"array": {"member": f"{len(arrays) - 1}.bin", "dtype": array.dtype.name, "shape": array.shape}}


def _decode(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decode(each, archive) for each in value]
    if not isinstance(value, dict):
        return value
    ((kind, body),) = value.items()
    if kind == "array":
        member, dtype = archive.getinfo(body["member"]), np.dtype(tf.as_dtype(body["dtype"]).as_numpy_dtype)
        if member.file_size > _READ_AT_ONCE_BYTES and member.compress_type == zipfile.ZIP_STORED:
            return StoredArray(Path(str(archive.filename)).absolute(), member, dtype, tuple(body["shape"]))
        return np.frombuffer(archive.read(member), dtype).reshape(body["shape"])[()]
    if kind == "bytes":
        return base64.b64decode(body)
    items = _decode(body, archive)
    return np.array(items, object) if kind == "strings" else {"dict": dict, "tuple": tuple}[kind](items)
