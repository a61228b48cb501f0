"""Keeps a worker's preprocessed examples in arrays: in memory, or in files mapped into it."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeAlias, cast

import numpy as np
import tensorflow as tf

from tfpar.cluster import memory
from tfpar.storage import locks, paths

_Sink: TypeAlias = np.ndarray | IO[bytes]
FORMAT = 2  # part of every key, so files of another format are never opened
_MEMORY_FRACTION = 0.5  # the rest is for the model and its activations
_BLOCK = 64
_CHECKSUMS = "checksums.json"
_ENTRY = re.compile("[0-9a-f]{32}")
_PATIENCE = 0.05  # seconds


def fits_in_memory(size: int, workers_on_host: int) -> bool:
    return size * workers_on_host <= _MEMORY_FRACTION * memory.available()


def fits_on_disk(size: int, workers_on_host: int, folder: Path) -> bool:
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    return size * workers_on_host <= 0.9 * shutil.disk_usage(existing).free


def bytes_of(example: list[np.ndarray]) -> int:
    return sum(sum(map(len, leaf.flat)) + 64 * leaf.size if leaf.dtype == object else leaf.nbytes for leaf in example)


def in_memory(examples: tf.data.Dataset, count: int) -> list[np.ndarray]:
    return cast(list[np.ndarray], _write(examples, count, create=None))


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
        return [*_open(entry, len(listed))] if listed == _checksums(entry) else None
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
        return [*_open(entry, len(listed))]


def remove_unfinished(folder: Path) -> None:
    """Removes the entries whose writers were killed. No later run would refill one whose key has changed since."""
    for name in filter(_ENTRY.fullmatch, paths.names_in(folder)):
        entry, lock = folder / name, folder / f"{name}.lock"
        if lock.exists() and os.access(entry, os.W_OK) and not (entry / _CHECKSUMS).exists():
            with contextlib.suppress(locks.Taken), locks.holding(lock, _PATIENCE):
                if not (entry / _CHECKSUMS).exists():
                    shutil.rmtree(entry, ignore_errors=True)


def _write(examples: tf.data.Dataset, count: int, create: Callable[[int], IO[bytes]] | None) -> list[_Sink]:
    """Writes each leaf to the .npy file that `create` opens, without a seek, or else to an array in memory."""

    def start(index: int, leaf: np.ndarray) -> _Sink:
        shape = (count, *leaf.shape[1:])
        if create is None or leaf.dtype == object:  # strings cannot be mapped from a file
            return np.empty(shape, leaf.dtype)
        header = {"descr": np.lib.format.dtype_to_descr(leaf.dtype), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file := create(index), header)
        return file

    sinks: list[_Sink] = []
    filled = 0
    for block in examples.batch(_BLOCK).prefetch(2):
        leaves = [np.asarray(leaf) for leaf in block]
        if not sinks:
            sinks, shapes = [start(*each) for each in enumerate(leaves)], [leaf.shape[1:] for leaf in leaves]
        for sink, shape, leaf in zip(sinks, shapes, leaves, strict=True):
            if (other := leaf.shape[1:]) != shape:
                raise ValueError(f"Examples have shapes {shape} and {other}. Resize or pad them in `preprocess`.")
            rows = leaf[: max(0, count - filled)]
            if isinstance(sink, np.ndarray):
                sink[filled : filled + len(rows)] = rows
            else:
                sink.write(rows.tobytes())
        filled += len(leaves[0])
    if filled != count:
        raise ValueError(f"The source gave {filled} examples where it had {count}. It must always give the same ones.")
    return sinks


def _mapped(file: IO[bytes]) -> np.ndarray:
    file.seek(0)
    np.lib.format.read_magic(file)
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    return np.memmap(file, dtype, "r", file.tell(), shape)


def _checksums(entry: Path) -> dict[str, int]:
    found = dict.fromkeys((name for name in os.listdir(entry) if name[0].isdigit()), 0)
    for name in found:
        with open(entry / name, "rb") as file:
            while block := file.read(2**22):
                found[name] = zlib.crc32(block, found[name])
    return found


def _open(entry: Path, count: int) -> Iterator[np.ndarray]:
    for index in range(count):
        if (strings := entry / f"{index}.tensor").exists():
            yield tf.io.parse_tensor(strings.read_bytes(), tf.string).numpy()
        else:
            yield np.load(entry / f"{index}.npy", mmap_mode="r")
