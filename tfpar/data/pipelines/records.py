"""A pipeline's raw examples: arrays, datasets, TFRecord files or a TFDS data set."""

import abc
import functools
import hashlib
import os
import sys
from collections.abc import Collection, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from upath import UPath

from tfpar._digests import hashed, repr_digest
from tfpar.data.adapters import columns, inspection
from tfpar.data.adapters.arrays import common_length
from tfpar.data.batch_shards import Batch, Spec, spec_of
from tfpar.data.digests import dataset_contents, fingerprints
from tfpar.data.digests.contents import Contents, Digests
from tfpar.data.pipelines import tfds
from tfpar.data.pipelines.lanes import Lanes
from tfpar.data.tables import opening
from tfpar.data.tables.table import Table
from tfpar.storage import copies, paths

_BLOCK = 256
_SHUFFLE_BUFFER = 10_000  # examples


class Records(abc.ABC):
    size: int
    spec: Spec  # of one example
    is_random = False  # whether each pass gives other values
    has_random_order = False

    @abc.abstractmethod
    def digest(self) -> str:
        """The digest of the examples as they are read, in their order."""

    def cache_key(self) -> str:
        return self.digest()

    @abc.abstractmethod
    def fingerprint(self, budget: int) -> fingerprints.Fingerprint: ...

    @abc.abstractmethod
    def contents(self, seen: Contents) -> Digests: ...

    @abc.abstractmethod
    def unshuffled(self, seen: Contents) -> tf.data.Dataset | None:
        """The examples, if they can be read without any effect."""

    @abc.abstractmethod
    def owned(self, lanes: Lanes) -> tf.data.Dataset:
        """The examples of `lanes.members()`."""


class Rows(Records):
    """Arrays, whose examples can be read in any order."""

    def __init__(self, data: object, exact_types: bool = False) -> None:
        """Without `exact_types`, floats are read in Keras's default precision."""
        self._exact_types = exact_types
        self._columns = tf.nest.map_structure(columns.as_column, keras.tree.lists_to_tuples(data))
        if not all(isinstance(column, np.ndarray) for column in tf.nest.flatten(self._columns)):
            raise ValueError("A pipeline reads dense arrays. Wrap others in tf.data.Dataset.from_tensor_slices.")
        self.size = common_length(self._columns)
        self._batch_spec = spec_of(self._take(np.arange(1)), any_rows=True)
        self.spec = tf.nest.map_structure(lambda spec: tf.TensorSpec(spec.shape[1:], spec.dtype), self._batch_spec)

    def digest(self) -> str:
        return _digest(self._take(np.arange(i, min(i + _BLOCK, self.size))) for i in range(0, self.size, _BLOCK))[0]

    def contents(self, seen: Contents) -> Digests:
        return seen.of_arrays(self._columns)

    def unshuffled(self, seen: Contents) -> tf.data.Dataset:
        return self.batches(np.arange(self.size), _BLOCK).unbatch()

    def fingerprint(self, budget: int) -> fingerprints.Fingerprint:
        return fingerprints.of_columns(self._columns, budget)

    def owned(self, lanes: Lanes) -> tf.data.Dataset:
        return self.batches(lanes.members(), _BLOCK).unbatch()

    def batches(self, indices: np.ndarray, size: int) -> tf.data.Dataset:
        specs = tf.nest.flatten(self._batch_spec)

        def load(batch: tf.Tensor) -> Batch:
            leaves = tf.numpy_function(self._take_flat, [batch], [spec.dtype for spec in specs], stateful=False)
            shaped = [*map(tf.ensure_shape, tf.nest.flatten(leaves), (spec.shape for spec in specs))]
            return tf.nest.pack_sequence_as(self._batch_spec, shaped)

        return tf.data.Dataset.from_tensor_slices(indices).batch(size).map(load)

    def _take(self, indices: np.ndarray) -> Batch:
        return tf.nest.pack_sequence_as(self._columns, [*map(tf.convert_to_tensor, self._take_flat(indices))])

    def _take_flat(self, indices: np.ndarray) -> list[np.ndarray]:
        flat = tf.nest.flatten(self._columns)
        return [np.asarray(each[indices]) if self._exact_types else columns.take_array(each, indices) for each in flat]


class Streamed(Records):
    """A dataset of single examples, which can only be read from its start."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("The pipeline's source never ends. Remove `.repeat()`; a pipeline repeats by itself.")
        options = tf.data.Options()
        options.deterministic = True
        self._dataset, self.spec = dataset.with_options(options), dataset.element_spec
        self.is_random = inspection.has_random_map(dataset)
        self.has_random_order = inspection.has_random_order(dataset) or inspection.reshuffles(dataset)

    @functools.cached_property
    def size(self) -> int:  # type: ignore[override]
        known = int(self._dataset.cardinality())
        return known if known >= 0 else self._scan[1]

    def digest(self) -> str:
        return self._scan[0]

    def contents(self, seen: Contents) -> Digests:
        return dataset_contents.of_dataset(self._dataset, seen)

    def unshuffled(self, seen: Contents) -> tf.data.Dataset | None:
        return dataset_contents.unshuffled(self._dataset, seen)

    def fingerprint(self, budget: int) -> fingerprints.Fingerprint:
        return fingerprints.of_dataset(self._dataset, budget)

    def owned(self, lanes: Lanes, seed: int | None = None) -> tf.data.Dataset:
        """With a `seed`, all examples are shuffled first, so that the batches do not depend on the workers."""
        examples = self._dataset if seed is None else self._dataset.shuffle(_SHUFFLE_BUFFER, seed)
        if lanes.workers == 1:
            return examples

        def mine(index: tf.Tensor, _: Batch) -> tf.Tensor:
            lane = index % lanes.batch_size
            return (lanes.span.start <= lane) & (lane < lanes.span.stop)

        return examples.enumerate().filter(mine).map(lambda _, example: example)

    @functools.cached_property
    def _scan(self) -> tuple[str, int]:
        return _digest(self._dataset.map(inspection.summary).batch(_BLOCK))


class _FromTfds(Streamed):
    """Known by its name and its files, so never scanned, and decoded only where it is owned."""

    def __init__(self, name: str, split: str) -> None:
        builder, library = tfds.prepare_tfds(name), sys.modules["tensorflow_datasets"]
        info = builder.info
        self._images = {key: each for key, each in info.features.items() if isinstance(each, library.features.Image)}
        try:
            decoders = {key: library.decode.SkipDecoding() for key in self._images}
            encoded = builder.as_dataset(split, decoders=decoders or None)
        except (AssertionError, KeyError) as error:
            raise ValueError(f"{name} has no split {split!r} ({error}). It has {list(info.splits)}.") from None
        super().__init__(encoded)
        self._name = f"{info.full_name} {split} {info.dataset_size} {info.splits}"
        self._files = sorted(os.fsencode(path) for each in info.splits.values() for path in each.filepaths)
        self._split, self._keys = split, info.supervised_keys
        self.spec = encoded.map(self._decode).element_spec

    def _decode(self, example: dict[str, Batch]) -> Batch:
        decoded = example | {key: feature.decode_example(example[key]) for key, feature in self._images.items()}
        return decoded if self._keys is None else tf.nest.map_structure(decoded.__getitem__, self._keys)

    def digest(self) -> str:
        return hashlib.sha256(self._name.encode()).hexdigest()

    def cache_key(self) -> str:
        return self.digest() + self.contents(Contents()).examples

    def contents(self, seen: Contents) -> Digests:
        return Digests(hashed((self._split, seen.of_files(self._files))), order="")

    def unshuffled(self, seen: Contents) -> tf.data.Dataset:
        return self._dataset.map(self._decode)

    def fingerprint(self, budget: int) -> fingerprints.Fingerprint:
        return fingerprints.Fingerprint({fingerprints.EXAMPLES: repr_digest(self._name)})

    def owned(self, lanes: Lanes, seed: int | None = None) -> tf.data.Dataset:
        return super().owned(lanes, seed).map(self._decode, num_parallel_calls=tf.data.AUTOTUNE)


def as_records(source: Any, split: str, text_columns: Collection[str] = ()) -> Records | Table:
    if isinstance(source, Records):
        return source
    if table := opening.of_object(source, split):
        return table
    if isinstance(source, tf.data.Dataset):
        return Streamed(source)
    names = source if isinstance(source, list | tuple) else [source]
    if not names or not all(isinstance(name, str | os.PathLike | UPath) for name in names):
        if not all(map(columns.is_array, tf.nest.flatten(source))):
            raise ValueError("A pipeline's source is arrays, a table, a dataset of examples, files or a TFDS name.")
        return Rows(source)
    is_name = isinstance(source, str) and not paths.is_url(source) and tfds.is_name(source)
    if is_name and not (os.path.isfile(source) or opening.is_named_like_one(source) or opening.files_in(source)):
        return _FromTfds(source, split)
    files = [file for name in names for file in _record_files(paths.as_text(name))]
    if table := opening.of_files(files, text_columns):
        return table
    with tf.io.gfile.GFile(files[0], "rb") as first:
        compression = "GZIP" if first.read(3) == b"\x1f\x8b\x08" else ""
    return Streamed(tf.data.TFRecordDataset(files, compression))


def _record_files(pattern: str) -> list[str]:
    files = _copied_files(pattern) if paths.is_url(pattern) else None
    if files is None:
        if not paths.is_url(pattern) and (tables := opening.files_in(pattern)):
            return tables
        if tf.io.gfile.isdir(pattern):
            advice = "Name its TFRecord files, or use tfpar.data.image_folder for images."
            raise ValueError(f"{pattern} is a folder. {advice}")
        if paths.is_url(pattern):
            files = [pattern] if tf.io.gfile.exists(pattern) else sorted(tf.io.gfile.glob(pattern))
        else:
            files = [*map(str, paths.matching(pattern))]
    if not files:
        raise ValueError(f"No file matches {pattern!r}. Check the path.")
    return files


def _copied_files(url: str) -> list[str] | None:
    """Copies of the files on this host. None if they cannot be copied, but TensorFlow can stream them itself."""
    can_stream = url.partition("://")[0] in tf.io.gfile.get_registered_schemes()
    try:
        return None if can_stream and not paths.has_client(url) else [*map(str, copies.matching(url))]
    except copies.NoRoom:
        if can_stream:
            return None
        raise


def _digest(blocks: Iterable[Batch]) -> tuple[str, int]:
    digest, count = hashlib.sha256(), 0
    for block in blocks:
        arrays = [np.asarray(leaf) for leaf in tf.nest.flatten(block)]
        count += len(arrays[0])
        for array in arrays:
            digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest(), count
