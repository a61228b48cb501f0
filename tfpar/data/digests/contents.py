"""Digests of everything in a source: each row of its arrays, and each byte of the files that it names."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfpar._digests import hashed
from tfpar.backends import devices
from tfpar.compiler.analysis.file_names import FileNames
from tfpar.data.adapters import columns
from tfpar.data.adapters.columns import Column
from tfpar.data.digests import file_digests

_BLOCK_BYTES = 16 * 2**20
_PROBED = 16  # texts, to tell whether they name files


def of_array(value: np.ndarray) -> str:
    data = repr(value.tolist()).encode() if value.dtype == object else value.ravel().view(np.uint8).data
    return hashed((value.shape, value.dtype.name, hashlib.sha256(data).digest()))


class Digests(NamedTuple):  # its `repr` goes into the key of an image folder's cache
    examples: str  # in any order
    order: str
    functions: str = ""  # that are applied to them, and their settings
    state: str = ""  # the variables that those read, and their Python code
    is_complete: bool = True


class Contents:
    """Hashes what one source holds. Files count by their names below their common folder, so they may move."""

    def __init__(self) -> None:
        self.is_complete = True  # whether all files were found that TensorFlow's ops will read
        self.has_files = False
        self._digests: dict[bytes, bytes | None] = {}
        self._folders: set[bytes] = set()

    def of_columns(self, data: Iterable[Column | None]) -> tuple[str, str]:
        """Digests of the rows in any order, and in their own."""
        rows, order = [], []
        with tf.device(devices.CPU):
            for group in by_length(data).values():
                joint = _row_hashes(np.stack([*map(self._of_rows, group)], 1))
                rows.append(([tuple(column.shape) for column in group], of_array(np.sort(joint))))
                order.append(of_array(joint))
        return hashed(rows), hashed((rows, order))

    def of_arrays(self, data: object) -> Digests:
        return Digests(*self.of_columns(tf.nest.flatten(data)))

    def of_constant(self, value: np.ndarray) -> str:
        """Call it last: a text may name a folder, and the folders are known only once the files have been seen."""
        if value.dtype != object:
            return of_array(value)
        texts = value.ravel().tolist()
        is_listing = len(texts) > 1 and names_files(value)
        return hashed((value.shape, self.of_files(texts) if is_listing else [*map(self._without_folder, texts)]))

    def of_files(self, names: Sequence[bytes]) -> list[bytes]:
        """For each name, its path below the common folder and the digest of its contents."""
        new = [name for name in dict.fromkeys(names) if name not in self._digests]
        self._digests.update(zip(new, file_digests.of_files(new), strict=True))
        files = [name for name in names if self._digests[name]]
        common = os.path.commonprefix(files) or b""  # noqa: RUF071 - cut back to a folder below
        self._folders.add(folder := common[: common.rfind(b"/") + 1])
        self.has_files |= bool(files)
        return [name.removeprefix(folder) + (self._digests[name] or b"") for name in names]

    def of_files_read(self, names: FileNames, found: tf.data.Dataset | None) -> str | None:
        """Hashes the files that a function reads. `found` has the `names` for each element, if they can be listed."""
        if found is not None and not names.is_exact:
            first = [[each.numpy().tolist() for each in element] for element in found.take(_PROBED)]
            kept = [any(map(file_digests.is_file, itertools.chain(*texts))) for texts in zip(*first, strict=True)]
            found = found.map(lambda *texts: tuple(itertools.compress(texts, kept))) if any(kept) else None
        if found is None:
            self.is_complete &= self.has_files or not names.reads_files
            return None
        groups: list[set[bytes]] = [set() for _ in found.element_spec]
        for block in found.padded_batch(1024).as_numpy_iterator():
            for group, texts in zip(groups, block, strict=True):
                group.update(texts.ravel().tolist())
        listed = [sorted(group - {b""}) for group in groups]
        digest = hashed([self.of_files(group) for group in listed])
        if names.is_exact and any(os.path.exists(name) for name in itertools.chain(*listed) if not self._digests[name]):
            self.is_complete = False  # such as a pipe
        return digest

    def _of_rows(self, column: Column) -> np.ndarray:
        if isinstance(column, tf.RaggedTensor | tf.SparseTensor):
            entries = column.to_sparse() if isinstance(column, tf.RaggedTensor) else column
            places, sums = entries.indices.numpy(), np.zeros(column.shape[0], np.uint64)
            if len(places):
                hashes = self._of_rows(entries.values), _row_hashes(places[:, 1:])
                np.add.at(sums, places[:, 0], _row_hashes(np.stack(hashes, 1)))
            return sums
        if column.dtype == tf.string if tf.is_tensor(column) else column.dtype.kind in "OSU":
            texts = np.asarray(tf.convert_to_tensor(column)).ravel()
            rows = self.of_files(texts.tolist()) if names_files(texts) else texts.tolist()
            return _row_hashes(tf.constant(rows, tf.string, column.shape))
        length = column.shape[0]
        step = max(1, int(_BLOCK_BYTES / max(1, columns.bytes_per_row(column[:1]))))
        spans = (np.arange(start, min(start + step, length)) for start in range(0, length, step))
        take = tf.gather if tf.is_tensor(column) else columns.take
        return np.concatenate([_row_hashes(take(column, span)) for span in spans])

    def _without_folder(self, text: bytes) -> bytes:
        for folder in sorted(self._folders - {b"", b"/"}, key=len, reverse=True):
            if text.startswith(folder):
                return text[len(folder) :]
            if text.strip(b"/") and folder.startswith(text.rstrip(b"/") + b"/"):
                return b""
        return text


def by_length(data: Iterable[Column | None]) -> dict[int, list[Column]]:
    """The columns that have rows, grouped by how many."""
    groups: dict[int, list[Column]] = {}
    for column in data:
        if column is not None and column.shape[0]:
            groups.setdefault(column.shape[0], []).append(column)
    return groups


def names_files(column: np.ndarray) -> bool:
    """Whether at least half of a sample of its texts are files. One word may be the name of a file by chance."""
    named = [each for each in column.ravel().tolist() if each] if column.dtype == object else []
    probed = named[:: len(named) // _PROBED + 1]
    return 2 * sum(map(file_digests.is_file, probed)) >= len(probed) > 0


def _row_hashes(rows: np.ndarray | tf.Tensor) -> np.ndarray:
    if not np.prod(rows.shape):
        return np.zeros(len(rows), np.uint64)
    return tf.fingerprint(tf.reshape(rows, [len(rows), -1])).numpy().view(np.uint64)[:, 0]
