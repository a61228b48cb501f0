"""The checkpoint format, and a folder of checkpoints. docs/checkpoints.md describes both."""

import base64
import contextlib
import dataclasses
import fcntl
import json
import math
import os
import re
import secrets
import shutil
import time
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar import _archives
from tfpar.checkpoints import migrations

FORMAT = 3
KEEP = 3
_NAME = re.compile(r"checkpoint-(\d+)\.zip")
_PARTS = re.compile(r"checkpoint-(\d+)-[0-9a-f]+\.parts")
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
        return np.asarray(self._read(0, self.shape), dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        return self._read(start * self.nbytes // self.shape[0], (max(0, stop - start), *self.shape[1:]))

    def _read(self, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        # Members are not compressed, and reading the archive's index again for each would take quadratic time.
        with open(self.path, "rb") as file:
            file.seek(_archives.start_of(self.member, file) + offset)
            return np.fromfile(file, np.uint8, math.prod(shape) * self.dtype.itemsize).view(self.dtype).reshape(shape)


@dataclasses.dataclass(frozen=True)
class JoinedArray:
    """A variable that was saved in parts. It can be read whole, or some rows at a time."""

    axis: int
    parts: list[Any]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self.axis:
            return np.concatenate([part[rows] for part in self.parts], self.axis)
        firsts = np.cumsum([0, *(part.shape[0] for part in self.parts)]).tolist()
        start, stop, _ = rows.indices(firsts.pop())
        pairs = zip(self.parts, firsts, strict=True)
        return np.concatenate([part[max(0, start - first) : max(0, stop - first)] for part, first in pairs])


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
    _sync(path.parent)


def _sync(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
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
        contents = migrations.upgraded(_decode(manifest["contents"], archive), manifest["format"])
    if listed := contents.get("engine", {}).get("parts"):
        if not _PARTS.fullmatch(listed["folder"]):
            raise ValueError(f"{listed['folder']!r} is no name for a folder of parts")
        workers = [read(path.parent / listed["folder"] / f"{rank}.zip")["parts"] for rank in range(listed["workers"])]
        for index, axis in listed["axes"].items():
            contents["engine"]["variables"][index] = JoinedArray(axis, [part for own in workers for part in own[index]])
    return contents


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

    def new_parts(self) -> str:
        """Makes the folder for the parts of the next checkpoint. No worker of an earlier job knows its name."""
        self._remove_unlisted_parts()
        name = f"checkpoint-{self._next_number():06d}-{secrets.token_hex(4)}.parts"
        (self.path / name).mkdir()
        _sync(self.path)
        return name

    def add(self, contents: dict[str, Any]) -> None:
        """Old checkpoints go only once the new one is safe."""
        self._remove_unlisted_parts(but=(contents.get("engine", {}).get("parts") or {}).get("folder"))
        write(self.path / f"checkpoint-{self._next_number():06d}.zip", contents)
        whole = [path for _, path in self._numbered() if path not in self._damaged]
        for path in (*whole[:-KEEP], *self._damaged, *self.path.glob("checkpoint-*.partial")):
            path.unlink(missing_ok=True)
        self._remove_unlisted_parts()

    def _remove_unlisted_parts(self, but: str | None = None) -> None:
        numbers = {number for number, _ in self._numbered()}
        for path in self.path.iterdir():
            if (match := _PARTS.fullmatch(path.name)) and int(match[1]) not in numbers and path.name != but:
                shutil.rmtree(path, ignore_errors=True)

    def _next_number(self) -> int:
        return max((number for number, _ in self._numbered()), default=0) + 1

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
