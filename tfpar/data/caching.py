"""Keeps a worker's preprocessed examples in arrays: in memory, or in files mapped into it."""

import contextlib
import functools
import json
import os
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np
import tensorflow as tf

from tfpar.cluster import memory

FORMAT = 2  # part of every key, so files of another layout are never opened
_MEMORY_SHARE = 0.5  # the rest is for the model and its activations
_BLOCK = 64

Allocate = Callable[[int, tuple[int, ...], np.dtype], np.ndarray]


def fits_in_memory(size: int, workers_on_host: int) -> bool:
    return size * workers_on_host <= _MEMORY_SHARE * memory.available()


def fits_on_disk(size: int, workers_on_host: int, folder: Path) -> bool:
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    return size * workers_on_host <= 0.9 * shutil.disk_usage(existing).free


def bytes_of(example: list[np.ndarray]) -> int:
    return sum(sum(map(len, part.flat)) + 64 * part.size if part.dtype == object else part.nbytes for part in example)


def in_memory(examples: tf.data.Dataset, count: int) -> list[np.ndarray]:
    return _fill(examples, count, lambda _, shape, dtype: np.empty(shape, dtype))


def in_private_files(examples: tf.data.Dataset, count: int, folder: Path) -> list[np.ndarray]:
    """Files without a name, which go away with the process however it ends."""
    folder.mkdir(parents=True, exist_ok=True)

    def allocate(_: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        with tempfile.TemporaryFile(dir=folder) as file:
            array = np.memmap(file, dtype, "w+", shape=shape)
            _reserve(file.fileno())
            return array

    return _fill(examples, count, allocate)


def stored(entry: Path) -> list[np.ndarray] | None:
    """The arrays of a finished cache entry; None if there is none, or it is damaged."""
    try:
        listed = json.loads((entry / "checksums.json").read_bytes())
        return _open_all(entry, listed) if listed == _checksums(entry) else None
    except (OSError, ValueError):
        return None


def in_named_files(examples: tf.data.Dataset, count: int, entry: Path) -> list[np.ndarray]:
    """Fills `entry`, unless another process does so first. It appears whole or not at all."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(entry.with_suffix(".lock")):
        if (arrays := stored(entry)) is not None:
            return arrays
        if entry.exists():
            warnings.warn(f"The cache in {entry} is damaged, and is being filled again.", stacklevel=2)
        with _replacing(entry) as partial:
            listed = _write(examples, count, partial)
        return _open_all(entry, listed)


@contextlib.contextmanager
def _replacing(entry: Path) -> Iterator[Path]:
    partial = entry.with_suffix(".partial")
    for leftover in entry, partial:
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        yield partial
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(examples: tf.data.Dataset, count: int, folder: Path) -> dict[str, int]:
    def allocate(index: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = np.lib.format.open_memmap(folder / f"{index}.npy", "w+", dtype, shape)
        with open(folder / f"{index}.npy", "r+b") as file:
            _reserve(file.fileno())
        return array

    arrays = _fill(examples, count, allocate)
    for index, array in enumerate(arrays):
        if isinstance(array, np.memmap):
            array.flush()
        else:
            (folder / f"{index}.tensor").write_bytes(tf.io.serialize_tensor(array).numpy())
    listed = _checksums(folder)
    (folder / "checksums.json").write_text(json.dumps(listed))
    return listed


def _checksums(entry: Path) -> dict[str, int]:
    found = {}
    for path in entry.glob("[0-9]*"):
        with open(path, "rb") as file:
            found[path.name] = functools.reduce(
                lambda crc, block: zlib.crc32(block, crc), iter(functools.partial(file.read, 2**22), b""), 0
            )
    return found


def _open_all(entry: Path, listed: dict[str, int]) -> list[np.ndarray]:
    return [_open(entry, index) for index in range(len(listed))]


def _open(entry: Path, index: int) -> np.ndarray:
    if (strings := entry / f"{index}.tensor").exists():
        return tf.io.parse_tensor(strings.read_bytes(), tf.string).numpy()
    return np.load(entry / f"{index}.npy", mmap_mode="r")


def _reserve(descriptor: int) -> None:
    """A write to a mapped file on a full disk kills the process. This raises OSError instead."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, os.fstat(descriptor).st_size)


def _fill(examples: tf.data.Dataset, count: int, allocate: Allocate) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []
    filled = 0
    for block in examples.batch(_BLOCK).prefetch(2):
        parts = [np.asarray(part) for part in block]
        if not arrays:  # strings cannot be mapped from a file, and stay in memory
            shapes = [(count, *part.shape[1:]) for part in parts]
            arrays = [
                np.empty(shape, object) if part.dtype == object else allocate(index, shape, part.dtype)
                for index, (shape, part) in enumerate(zip(shapes, parts, strict=True))
            ]
        for array, part in zip(arrays, parts, strict=True):
            if part.shape[1:] != array.shape[1:]:
                raise ValueError(
                    f"Examples have shapes {array.shape[1:]} and {part.shape[1:]}. Resize or pad them in `preprocess`."
                )
            array[filled : filled + len(part)] = part[: max(0, count - filled)]
        filled += len(parts[0])
    if filled != count:
        raise ValueError(
            f"The source gave {filled} examples where it had {count}. It must give the same ones each time."
        )
    return arrays
