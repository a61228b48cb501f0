"""The checkpoint format, and a folder of checkpoints. docs/reference/checkpoint-format.md describes both."""

import base64
import contextlib
import dataclasses
import json
import math
import os
import re
import secrets
import struct
import types
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from tfpar.checkpoints import migrations
from tfpar.storage import locks, paths
from tfpar.storage.objects import ObjectPath

FORMAT = 4
KEEP = 3
_NAME = re.compile(r"checkpoint-(\d+)\.zip")
_SHARDS = re.compile(r"checkpoint-(\d+)-[0-9a-f]+\.parts")
_FROZEN = re.compile(r"checkpoint-frozen-[0-9a-f]+\.parts")
_LITTER = re.compile(r"(\.?checkpoint-\d+|\.[0-9a-f]{8})\.partial|probe-[0-9a-f]{8}")
_UPLOAD = re.compile(r"checkpoint-(\d+|frozen)(-[0-9a-f]+\.parts/\d+)?\.zip")
_LOCK_SECONDS = 3  # a job that was just killed may not have let go yet
_READ_AT_ONCE_BYTES = 2**12
_WRITTEN_AT_ONCE_BYTES = 2**24  # a store's client copies what it is given
_LENGTHS_IN_HEADER = 26  # where a zip member's header has the lengths of its name and extra field
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError, OSError)


class NewerFormat(Exception):
    """Its argument is the number of the format."""


class Damaged(Exception):
    """All reads succeeded, and what they gave is no complete checkpoint."""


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

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._read(0, self.shape), dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        return self._read(start * self.nbytes // self.shape[0], (max(0, stop - start), *self.shape[1:]))

    def _read(self, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        # Members are not compressed, and reading the archive's index again for each would take quadratic time.
        array = np.empty(math.prod(shape) * self.dtype.itemsize, np.uint8)
        with paths.reading(self.path, ahead=False) as file:
            file.seek(start_of(self.member, file) + offset)
            if file.readinto(array.data) != array.size:  # type: ignore[attr-defined]
                raise OSError(f"{self.path} has been cut short since it was checked.")
        return array.view(self.dtype).reshape(shape)


@dataclasses.dataclass(frozen=True)
class JoinedArray:
    """A variable that was saved as shards along `axis`. It can be read at once, or some rows at a time."""

    axis: int
    shards: list[StoredArray | np.ndarray]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self.axis:
            return np.concatenate([shard[rows] for shard in self.shards], self.axis)
        firsts = np.cumsum([0, *(shard.shape[0] for shard in self.shards)]).tolist()
        start, stop, _ = rows.indices(firsts.pop())
        pairs = zip(self.shards, firsts, strict=True)
        return np.concatenate([shard[max(0, start - first) : max(0, stop - first)] for shard, first in pairs])


def start_of(member: zipfile.ZipInfo, file: IO[bytes]) -> int:
    """The offset of a zip member's data."""
    file.seek(member.header_offset + _LENGTHS_IN_HEADER)
    return int(sum(struct.unpack("<HH", file.read(4)))) + file.tell()


def write(path: Path, contents: Mapping[str, object]) -> None:
    """Writes plain data and arrays."""
    arrays: list[np.ndarray] = []
    manifest = json.dumps({"format": FORMAT, "contents": _encode(dict(contents), arrays)})
    with paths.writing(path) as file:
        # Without `seek`, which some file systems lack, zipfile puts each member's checksum after its data.
        forward_only: Any = types.SimpleNamespace(write=file.write, flush=lambda: None)
        with zipfile.ZipFile(forward_only, "w") as archive:
            archive.writestr("manifest.json", manifest)
            for index, array in enumerate(arrays):
                data = array.reshape(-1).view(np.uint8).data
                with archive.open(f"{index}.bin", "w", force_zip64=True) as member:
                    for start in range(0, len(data), _WRITTEN_AT_ONCE_BYTES):
                        member.write(data[start : start + _WRITTEN_AT_ONCE_BYTES])


def write_shards(folder: Path, rank: int, shards: dict[int, list[np.ndarray]]) -> None:
    """One worker's shards, labelled so that they fit no other checkpoint and no other rank."""
    write(folder / f"{rank}.zip", {"parts": shards, "label": f"{folder.name}/{rank}"})


def read(path: Path) -> dict[str, Any]:
    """Checks every member's CRC-32. Large arrays come as `StoredArray`s. An OSError says nothing about the file."""
    with paths.reading(path) as file, _parsing(), zipfile.ZipFile(file) as archive:
        if any(each.compress_type == zipfile.ZIP_LZMA for each in archive.infolist()):  # it has errors of its own
            raise Damaged("its index is wrong")
        manifest = json.loads(archive.read("manifest.json"))
        if manifest["format"] > FORMAT:
            raise NewerFormat(manifest["format"])
        if damaged := archive.testzip():
            raise Damaged(f"{damaged} has a wrong CRC-32")
        contents = migrations.upgraded(_decode(manifest["contents"], archive, path), manifest["format"])
    engine = contents.get("engine", {})
    if listed := engine.get("parts"):
        _join_shards(path.parent, listed, engine["variables"])
    if listed := engine.get("frozen"):
        try:
            _join_shards(path.parent, listed, engine["variables"])
        except Damaged as error:  # every checkpoint of the run refers to them, so an earlier one would be no help
            listed["damage"] = str(error)
    return contents


def _join_shards(home: Path, listed: dict[str, Any], variables: list[object]) -> None:
    workers = _read_shards(home, listed)
    with _parsing():
        for index, axis in listed["axes"].items():
            variables[index] = JoinedArray(axis, [shard for worker in workers for shard in worker["parts"][index]])


def _frozen_folder(path: Path) -> str | None:
    """The one that a checkpoint refers to."""
    with paths.reading(path) as file, _parsing(), zipfile.ZipFile(file) as archive:
        found = _FROZEN.search(archive.read("manifest.json").decode())
    return found and found[0]


def _read_shards(home: Path, listed: dict[str, Any]) -> list[dict[str, Any]]:
    if not (_SHARDS.fullmatch(listed["folder"]) or _FROZEN.fullmatch(listed["folder"])):
        raise Damaged(f"{listed['folder']!r} is no name for a folder of shards")
    folder, workers = home / listed["folder"], []
    names = paths.names_in(folder)
    for rank in range(listed["workers"]):
        label = f"{folder.name}/{rank}"
        if f"{rank}.zip" not in names:
            raise Damaged(f"{label}.zip is missing")
        workers.append(read(folder / f"{rank}.zip"))
        if workers[-1].get("label") != (label if listed["labelled"] else None):
            raise Damaged(f"{label}.zip is a shard of another checkpoint, or of another rank")
    return workers


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise Damaged(error) from error


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = paths.as_path(path)
        if not paths.is_url(self.path) and self.path.is_file():
            raise ValueError(f"checkpoint_dir is {str(path)!r}, which is a file. Pass a folder.")
        self._damaged: list[Path] = []
        self._is_held: Callable[[], bool] = lambda: True

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other jobs out."""
        with contextlib.ExitStack() as stack:
            try:
                self._is_held = stack.enter_context(locks.holding(self.path / "lock", _LOCK_SECONDS))
            except locks.Taken:
                message = f"Another running job holds {self.path}. Wait for it to end, or pass another checkpoint_dir."
                raise ValueError(message) from None
            yield

    def newest(self) -> dict[str, Any] | None:
        """The newest checkpoint that is intact; None if there is none at all."""
        found = next(filter(None, (self._read(path) for _, path in self._numbered()[::-1])), None)
        if found is None and not all(map(paths.is_unfinished, self._damaged)):
            raise ValueError(f"Every checkpoint in {self.path} is damaged. Restore one, or remove them to start again.")
        return found

    def new_shards(self) -> str:
        """Makes the folder for the shards of the next checkpoint. No worker of an earlier job knows its name."""
        self._require_held()
        self._remove_unlisted_shards()
        name = f"checkpoint-{self._next_number():06d}-{secrets.token_hex(4)}.parts"
        paths.make_folder(self.path / name)
        return name

    def new_frozen(self) -> str:
        """Makes the folder for the weights that this run does not train."""
        self._require_held()
        paths.make_folder(self.path / (name := f"checkpoint-frozen-{secrets.token_hex(4)}.parts"))
        return name

    def add(self, contents: dict[str, Any]) -> None:
        """Old checkpoints, and what killed saves have left, go only once the new one is safe."""
        self._require_held()
        self._remove_unlisted_shards(but=(contents.get("engine", {}).get("parts") or {}).get("folder"))
        write(self.path / f"checkpoint-{self._next_number():06d}.zip", contents)
        self._require_held()
        litter = [self.path / name for name in paths.names_in(self.path) if _LITTER.fullmatch(name)]
        bad = [*self._damaged, *(path for _, path in self._numbered() if path.with_suffix(paths.PARTIAL) in litter)]
        intact = [path for _, path in self._numbered() if path not in bad]
        for path in (*intact[:-KEEP], *bad, *litter):
            path.unlink(missing_ok=True)
        self._damaged = []
        self._remove_unlisted_shards()
        self._remove_unlisted_frozen(but=(contents.get("engine", {}).get("frozen") or {}).get("folder"))
        self._abort_uploads()

    def _read(self, path: Path) -> dict[str, Any] | None:
        try:
            return read(path)
        except NewerFormat as error:
            message = f"{path} has format {error}, and this tfpar reads up to {FORMAT}. Upgrade tfpar."
            raise ValueError(message) from None
        except Damaged as error:
            self._damaged.append(path)
            if not paths.is_unfinished(path):
                warnings.warn(f"{path} is damaged ({error}). Trying the checkpoint before it.", stacklevel=2)
            return None

    def _require_held(self) -> None:
        if not self._is_held():
            raise OSError("this job was silent for so long that another has taken the folder over")

    def _abort_uploads(self) -> None:
        if isinstance(self.path, ObjectPath):
            for path, upload in (self.path / "checkpoint-").open_uploads():
                if _UPLOAD.fullmatch(path.key.removeprefix(f"{self.path.key}/")):
                    path.abort(upload)

    def _remove_unlisted_shards(self, but: str | None = None) -> None:
        numbers = {number for number, _ in self._numbered()}
        for name in paths.names_in(self.path):
            if (match := _SHARDS.fullmatch(name)) and int(match[1]) not in numbers and name != but:
                with contextlib.suppress(OSError):
                    paths.remove(self.path / name)

    def _remove_unlisted_frozen(self, but: str | None) -> None:
        if others := {*filter(_FROZEN.fullmatch, paths.names_in(self.path))} - {but}:
            with contextlib.suppress(OSError, Damaged):  # they stay, until every checkpoint can be asked
                for name in others - {_frozen_folder(path) for _, path in self._numbered()}:
                    paths.remove(self.path / str(name))

    def _next_number(self) -> int:
        return max((number for number, _ in self._numbered()), default=0) + 1

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = filter(None, map(_NAME.fullmatch, paths.names_in(self.path)))
        return sorted((int(match[1]), self.path / match[0]) for match in matches)


def _encode(value: object, arrays: list[np.ndarray]) -> object:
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


def _decode(value: object, archive: zipfile.ZipFile, path: Path) -> Any:
    if isinstance(value, list):
        return [_decode(each, archive, path) for each in value]
    if not isinstance(value, dict):
        return value
    ((kind, body),) = value.items()
    if kind == "array":
        member, dtype = archive.getinfo(body["member"]), np.dtype(tf.as_dtype(body["dtype"]).as_numpy_dtype)
        if member.file_size > _READ_AT_ONCE_BYTES and member.compress_type == zipfile.ZIP_STORED:
            return StoredArray(path.absolute(), member, dtype, tuple(body["shape"]))
        return np.frombuffer(archive.read(member), dtype).reshape(body["shape"])[()]
    if kind == "bytes":
        return base64.b64decode(body)
    items = _decode(body, archive, path)
    return np.array(items, object) if kind == "strings" else {"dict": dict, "tuple": tuple}[kind](items)
