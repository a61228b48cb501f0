"""Keeps a worker's preprocessed examples in arrays: in memory, or in files mapped into it."""

import contextlib
import functools
import json
import os
import re
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import tensorflow as tf

from tfpar.cluster import memory
from tfpar.storage import locks, paths

FORMAT = 2  # part of every key, so files of another layout are never opened
_MEMORY_SHARE = 0.5  # the rest is for the model and its activations
_BLOCK = 64
_CHECKSUMS = "checksums.json"
_ENTRY = re.compile("[0-9a-f]{32}")
_PATIENCE = 0.05  # seconds


def fits_in_memory(size: int, workers_on_host: int) -> bool:
    return size * workers_on_host <= _MEMORY_SHARE * memory.available()


def fits_on_disk(size: int, workers_on_host: int, folder: Path) -> bool:
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    return size * workers_on_host <= 0.9 * shutil.disk_usage(existing).free


def bytes_of(example: list[np.ndarray]) -> int:
    return sum(sum(map(len, part.flat)) + 64 * part.size if part.dtype == object else part.nbytes for part in example)


def in_memory(examples: tf.data.Dataset, count: int) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []
    for first, parts in _blocks(examples, count):
        arrays = arrays or [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
        for array, part in zip(arrays, parts, strict=True):
            array[first : first + len(part)] = part
    return arrays


def in_private_files(examples: tf.data.Dataset, count: int, folder: Path) -> list[np.ndarray]:
    """Files without a name, which go away with the process however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        written = _write(examples, count, lambda _: stack.enter_context(tempfile.TemporaryFile(dir=folder)))
        return [each if isinstance(each, np.ndarray) else _mapped(each) for each in written]


def stored(entry: Path) -> list[np.ndarray] | None:
    """The arrays of a finished cache entry; None if there is none, or it is damaged."""
    try:
        listed = json.loads((entry / _CHECKSUMS).read_bytes())
        return _open_all(entry, listed) if listed == _checksums(entry) else None
    except (FileNotFoundError, ValueError):
        return None


def in_named_files(examples: tf.data.Dataset, count: int, entry: Path) -> list[np.ndarray]:
    """Fills `entry`, unless another process does so first. Its checksums come last, and mark it as finished."""
    with locks.holding(entry.with_suffix(".lock")):
        if (arrays := stored(entry)) is not None:
            return arrays
        if (entry / _CHECKSUMS).exists():
            warnings.warn(f"The cache in {entry} is damaged, and is being filled again.", stacklevel=2)
        shutil.rmtree(entry, ignore_errors=True)
        entry.mkdir(exist_ok=True)
        try:
            with contextlib.ExitStack() as stack:
                written = _write(examples, count, lambda i: stack.enter_context(open(entry / f"{i}.npy", "wb")))
            for index, strings in enumerate(written):
                if isinstance(strings, np.ndarray):
                    (entry / f"{index}.tensor").write_bytes(tf.io.serialize_tensor(strings).numpy())
            listed = _checksums(entry)
            (entry / _CHECKSUMS).write_text(json.dumps(listed))
        except BaseException:
            shutil.rmtree(entry, ignore_errors=True)
            raise
        return _open_all(entry, listed)


def remove_unfinished(folder: Path) -> None:
    """The entries whose writers were killed. A later run has another key once anything has changed."""
    for name in filter(_ENTRY.fullmatch, paths.names_in(folder)):
        entry, lock = folder / name, folder / f"{name}.lock"
        if lock.exists() and os.access(entry, os.W_OK) and not (entry / _CHECKSUMS).exists():
            with contextlib.suppress(locks.Taken), locks.holding(lock, _PATIENCE):
                if not (entry / _CHECKSUMS).exists():
                    shutil.rmtree(entry, ignore_errors=True)


def _write(examples: tf.data.Dataset, count: int, create: Callable[[int], IO[bytes]]) -> list[np.ndarray | IO[bytes]]:
    """Writes each part to an .npy file, without a seek. Strings cannot be mapped from a file, and stay in memory."""

    def start(index: int, part: np.ndarray) -> np.ndarray | IO[bytes]:
        shape = (count, *part.shape[1:])
        if part.dtype == object:
            return np.empty(shape, object)
        header = {"descr": np.lib.format.dtype_to_descr(part.dtype), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file := create(index), header)
        return file

    sinks: list[np.ndarray | IO[bytes]] = []
    for first, parts in _blocks(examples, count):
        sinks = sinks or [start(*each) for each in enumerate(parts)]
        for sink, part in zip(sinks, parts, strict=True):
            if isinstance(sink, np.ndarray):
                sink[first : first + len(part)] = part
            else:
                sink.write(part.tobytes())
    return sinks


def _mapped(file: IO[bytes]) -> np.ndarray:
    file.seek(0)
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    return np.memmap(file, dtype, "r", file.tell(), shape)


def _checksums(entry: Path) -> dict[str, int]:
    found = {}
    for path in (entry / name for name in os.listdir(entry) if name[0].isdigit()):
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


def _blocks(examples: tf.data.Dataset, count: int) -> Iterator[tuple[int, list[np.ndarray]]]:
    """The index of a block's first example, and its parts."""
    shapes: list[tuple[int, ...]] = []
    filled = 0
    for block in examples.batch(_BLOCK).prefetch(2):
        parts = [np.asarray(part) for part in block]
        shapes = shapes or [part.shape[1:] for part in parts]
        for shape, part in zip(shapes, parts, strict=True):
            if part.shape[1:] != shape:
                raise ValueError(
                    f"Examples have shapes {shape} and {part.shape[1:]}. Resize or pad them in `preprocess`."
                )
        yield filled, [part[: max(0, count - filled)] for part in parts]
        filled += len(parts[0])
    if filled != count:
        raise ValueError(
            f"The source gave {filled} examples where it had {count}. It must give the same ones each time."
        )
