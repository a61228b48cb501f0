"""`pipeline`: shard, preprocess, cache, shuffle, augment and prefetch, in that order."""

import copy
import dataclasses
import math
import os
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar._digests import hashed, repr_digest
from tfpar.backends.communicator import Communicator
from tfpar.cluster import cache as cache_folders
from tfpar.data.adapters import dali
from tfpar.data.adapters.datasets import PREFETCH, DatasetReader, Lengths, Prefetched
from tfpar.data.batch_shards import Batch, BatchShards, Replicas, ShardRatios, Spec, checksum
from tfpar.data.digests import dataset_contents, fingerprints
from tfpar.data.digests.contents import Contents, Digests
from tfpar.data.pipelines import caching
from tfpar.data.pipelines.augmentation import Augmentation, takes
from tfpar.data.pipelines.lanes import Lanes
from tfpar.data.pipelines.preprocessing import Preprocessing
from tfpar.data.pipelines.records import Records, Rows, Streamed, as_records
from tfpar.data.pipelines.table_records import TableRecords
from tfpar.data.source import Cursor, Source
from tfpar.data.tables.table import Table
from tfpar.options import require_count
from tfpar.storage import paths

_FREEZES = "uses random numbers, which a cache would freeze: move them to `augment`"
_UNDIVIDED = (
    "`augment` may mix a batch's rows, or calls Python, so every worker prepares global batches and keeps its shard. "
    "To spread that work, use TensorFlow's ops, and mix rows with those of its `partner`."
)
Cache = str | bool | os.PathLike[str] | None


class Pipeline:
    """Batches for `fit` and `Loop`, made by `pipeline`.

    Iterating over it gives one pass of global batches, and `len` tells how many there are.

    Attributes:
        batch_size: The number of examples in a global batch.
    """

    _block: int | None = None  # how many examples `preprocess` takes at once, if not one
    _finish: Callable[..., Batch] | None = None  # a model's own preprocessing of batches, after `augment`

    def __init__(
        self,
        records: Records,
        batch_size: int,
        preprocess: Callable[..., Batch] | None,
        augment: Callable[..., Batch] | None,
        cache: Cache,
        shuffle: bool,
        seed: int | None,
        drop_remainder: bool = False,
    ) -> None:
        require_count("batch_size", batch_size)
        require_count("seed", seed, least=0)
        self.batch_size, self._records, self._augment = batch_size, records, augment
        self._shuffle, self._seed, self._drop_remainder = shuffle, seed, drop_remainder
        self._cache, self._folder = _read_cache_option(cache)
        function = preprocess or (lambda *x: x if type(records.spec) is tuple else x[0])
        self._preprocessing = Preprocessing(function, records.spec, self._block)
        self._is_ready = preprocess is None and isinstance(records, Rows)
        if (
            isinstance(records, TableRecords)
            and self._cache == "auto"
            and not records.is_worth_caching(self._preprocessing)
        ):
            self._cache = None
        if self._preprocessing.is_random or records.is_random:
            self._do_without_cache(f"{'its source' if records.is_random else '`preprocess`'} {_FREEZES}")
        elif not self._preprocessing.is_dense:
            self._do_without_cache("`preprocess` returns ragged or sparse tensors: pad them")
        self._stores: dict[Lanes, Rows | None] = {}
        self._augmentation: Augmentation | None = None
        self._iterations = 0

    def __len__(self) -> int:
        """The number of batches in a pass."""
        return (math.floor if self._drop_remainder else math.ceil)(self._records.size / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        if not self._iterations:
            self._own_seed = random.getrandbits(31)
        self._iterations += 1
        lanes = Lanes(self._records.size, self.batch_size, workers=1, rank=0)
        return iter(self._batches(lanes, self._iterations - 1, self._own_seed).prefetch(PREFETCH) if len(self) else ())

    def digest(self) -> str:
        """Returns a hash of the examples, their order and their files' contents. Moving the files keeps it."""
        found = self._of_examples(Contents())
        return hashed((found.examples, found.order))

    def _of_examples(self, seen: Contents) -> Digests:
        found = self._records.contents(seen)
        files = self._preprocessing.of_files_read(lambda: self._records.unshuffled(seen), seen)
        return found._replace(examples=hashed((found.examples, files)))

    def _digests(self) -> Digests:
        """Call it once `augment` is traced."""
        applied = [self._preprocessing.traced, *([self._augmentation.traced] if self._augmentation else [])]
        return dataset_contents.with_functions(self._of_examples(seen := Contents()), applied, seen)

    def _do_without_cache(self, cause: str) -> None:
        if self._cache:
            warnings.warn(f"This pipeline is not cached, because {cause}.", stacklevel=4)
        self._cache = None

    def _cache_key(self) -> str | None:
        """Names the preprocessed examples, or None if not all is known that decides them."""
        function, records, seen = self._preprocessing.digest(), self._records, Contents()
        if function is None or records.has_random_order:
            return None
        files = self._preprocessing.of_files_read(lambda: records.owned(Lanes(records.size, 1, 1, 0)), seen)
        return hashed((function, records.cache_key(), files)) if seen.is_complete else None

    def _batches(self, lanes: Lanes, number: int, seed: int, skip: int = 0, ordered: bool = False) -> tf.data.Dataset:
        """One worker's batches of pass `number`, from step `skip`; or global ones, if `augment` cannot be divided."""
        lanes = lanes if self._can_divide(lanes) else lanes.on_one_worker()
        seed, read = seed if self._seed is None else self._seed, self._to_read(lanes)
        self._fill(read)
        seeds = [seed, number] if self._shuffle and not ordered else None
        if self._augment is None:
            return self._plain_batches(read, seeds, skip).take(len(self) - skip)
        augmentation = self._augmenting(read)
        first = skip if augmentation.can_skip else 0
        batches = self._to_augment(read, seeds, [seed, number, 2], first)
        own_seed = int(np.random.default_rng([seed, number, 1]).integers(1, 2**31))
        return augmentation.apply(batches, own_seed, first, lanes).skip(skip - first).take(len(self) - skip)

    def _fill(self, lanes: Lanes) -> None:
        if lanes not in self._stores:
            self._stores[lanes] = self._store(lanes)

    def _augmenting(self, lanes: Lanes) -> Augmentation:
        assert self._augment
        if self._augmentation is None:
            self._fill(lanes)
            spec = self._to_augment(lanes, None, None, 0).element_spec
            self._augmentation = Augmentation(self._augment, spec, self._finish)
        return self._augmentation

    def _can_divide(self, lanes: Lanes) -> bool:
        """Whether a worker can compute just its own rows of each batch."""
        return self._augment is None or lanes.workers == 1 or bool(self._augmenting(lanes).divided(lanes.workers))

    def _to_read(self, lanes: Lanes) -> Lanes:
        """The examples from which a worker computes the rows of its `lanes`."""
        divided = self._augment and lanes.workers > 1 and self._augmenting(lanes).divided(lanes.workers)
        return lanes.on_one_worker() if divided and divided.needs_global_batch else lanes

    def _to_augment(
        self, lanes: Lanes, seeds: list[int] | None, partner_seeds: list[int] | None, skip: int
    ) -> tf.data.Dataset:
        """A row's partner comes from the same lane, so the worker has it."""
        assert self._augment
        batches = self._plain_batches(lanes, seeds, skip)
        if not takes(self._augment, "partner"):
            return batches
        return tf.data.Dataset.zip(batches, self._plain_batches(lanes, partner_seeds, skip))

    def _plain_batches(self, lanes: Lanes, seeds: list[int] | None, skip: int) -> tf.data.Dataset:
        generator, records = None if seeds is None else np.random.default_rng(seeds), self._records
        if isinstance(records, TableRecords) and not self._stores[lanes]:
            return records.batches(lanes, seeds, skip, self._preprocessing)
        order = lanes.order(generator)[skip * lanes.width :]
        if store := self._stores[lanes]:
            return store.batches(order, lanes.width).map(self._preprocessing.unpack)
        if isinstance(records, Rows):
            batches = records.batches(lanes.members()[order], lanes.width)
            return batches if self._is_ready else self._preprocessing.apply(batches.unbatch()).batch(lanes.width)
        assert isinstance(records, Streamed)
        examples = records.owned(lanes, None if generator is None else int(generator.integers(1, 2**31)))
        # The example after the last is the row that a batch without rows of its own borrows.
        examples = examples.concatenate(records.owned(lanes).take(1)).skip(skip * lanes.width).take(len(order))
        return self._preprocessing.apply(examples).batch(lanes.width)

    def _store(self, lanes: Lanes) -> Rows | None:
        if not self._cache or self._is_ready:
            return None
        self._preprocessing.choose_what_to_round(self._records.owned(lanes.on_one_worker()))
        owned, count = self._records.owned(lanes), len(lanes.members())
        (example,) = self._preprocessing.apply(owned.take(1), packed=True)
        first = [np.asarray(leaf, leaf.dtype.as_numpy_dtype) for leaf in example]
        examples = self._preprocessing.apply(owned, packed=True)
        arrays = self._cached(examples, count, count * caching.bytes_of(first), lanes)
        if arrays is None:
            return None
        # NumPy's files do not keep a type such as bfloat16.
        arrays = [each.view(like.dtype) for each, like in zip(arrays, first, strict=True)]
        may_be_random_unseen = self._preprocessing.calls_python and not self._records.has_random_order
        if may_be_random_unseen and checksum([each[:1] for each in arrays]) != checksum([each[None] for each in first]):
            self._do_without_cache(f"`preprocess` {_FREEZES}")
            return None
        return Rows(tuple(arrays), exact_types=True)

    def _cached(self, examples: tf.data.Dataset, count: int, size: int, lanes: Lanes) -> list[np.ndarray] | None:
        if self._cache == "memory" or (self._cache == "auto" and caching.fits_in_memory(size, lanes.neighbours)):
            return caching.in_memory(examples, count)
        contents = self._cache_key()
        entry = self._folder / hashed((caching.FORMAT, contents, lanes, *lanes.ratios))
        if contents and (arrays := caching.stored(entry)):
            return arrays
        caching.remove_unfinished(self._folder)
        if not caching.fits_on_disk(size, lanes.neighbours, self._folder):
            problem = f"The cache needs {size * lanes.neighbours / 1e9:.1f} GB, more than is free in {self._folder}"
            if self._cache == "disk":
                raise OSError(f"{problem}. Pass another folder as `cache`, or cache=None.")
            advice = "Set TFPAR_CACHE to a larger disk."
            warnings.warn(f"{problem}, so every epoch will preprocess again. {advice}", stacklevel=2)
            return None
        if contents:
            return caching.in_named_files(examples, count, entry)
        return caching.in_private_files(examples, count, self._folder)


class PipelineBatches(Source):
    """A pipeline as one worker of a job reads it."""

    def __init__(self, job: Communicator, data: Pipeline, ordered: bool) -> None:
        self._job, self._data, self._ordered = job, data, ordered
        self.length, self.batch_size, on_host = len(data), data.batch_size, job.backend.place.local_size
        self._lanes = Lanes(data._records.size, data.batch_size, job.num_workers, job.rank, neighbours=on_host)

    def set_ratios(self, ratios: ShardRatios) -> None:
        """A worker's examples are fixed. If the ratios may change, every worker prepares global batches."""
        super().set_ratios(ratios)
        if ratios.may_change:
            self._lanes = self._lanes.on_one_worker()
        elif self._job.num_workers > 1:
            by_worker = np.reshape(ratios.values, (self._job.num_workers, -1)).sum(1)
            self._lanes = dataclasses.replace(self._lanes, ratios=tuple(by_worker.tolist()))

    def facts(self) -> dict[str, object]:
        data, records = self._data, self._data._records
        facts: dict[str, object] = {"examples": records.size, "batch size": self.batch_size}
        facts["shuffle and seed"] = data._shuffle, data._seed
        if self._job.num_workers > 1 and self._lanes not in data._stores:
            facts["the examples or their order (is the source shuffled?)"] = records.digest()[:8]
            computed = fingerprints.of_function(data._preprocessing.traced)
            facts["what `preprocess` computes (its constants or vocabulary?)"] = computed
        return facts

    def sync(self) -> None:
        """All workers must read in the same way, or their shards would not make up the batches."""
        job, data = self._job, self._data
        if job.num_workers == 1:
            return
        own = self._lanes
        if not all(job.exchange("the augmentation", data._can_divide(own))):
            if not data._finish:  # a tokenizer's ops have no rules, and cost little
                warnings.warn(_UNDIVIDED, stacklevel=2)
            self._lanes = own.on_one_worker()
        if (read := data._to_read(self._lanes)) != own:
            data._stores[own] = None
        data._fill(read)
        is_cached = all(job.exchange("the cache", data._stores[read] is not None))
        if not isinstance(data._records, Rows) and not is_cached:  # it is then shuffled in another way
            data._stores[read] = None

    def fingerprint(self, budget: int = fingerprints.THOROUGH) -> fingerprints.Fingerprint:
        data = self._data
        is_streamed = not isinstance(data._records, Rows) and data._stores.get(data._to_read(self._lanes)) is None
        if data._augment is not None:
            self.spec()  # which traces it
        if not self._job.is_chief:
            return fingerprints.Fingerprint()
        found = data._records.fingerprint(budget)
        order = repr_digest((found.hints, data._shuffle, data._seed, data._shuffle and is_streamed))
        sample = fingerprints.Fingerprint(found.facts, {fingerprints.ORDER: order})
        return fingerprints.completed(sample, data._digests())

    def repeats_its_order(self) -> bool:
        return not self._data._records.has_random_order

    def spec(self) -> Spec:
        return self._batches(0, 0, 0).element_spec if self.length else None

    def sample(self) -> Batch:
        return next(iter(self._batches(0, 0, 0))) if self.length else None

    def open(self, number: int, seed: int, skip: int) -> Cursor:
        batches, replicas = self._batches(number, seed, skip), self.replicas
        if self._lanes.workers == 1:
            lengths = Lengths.EQUAL if self._data._augment is None else Lengths.CHECKED
            return Prefetched(batches, DatasetReader(replicas, lengths))
        rows = tf.data.Dataset.from_tensor_slices(self._rows_by_replica()[skip:])
        shards = tf.data.Dataset.zip(batches, rows).map(lambda own, counts: BatchShards.of_one_length((own,), counts))
        return Prefetched(shards, DatasetReader(replicas, Lengths.OWN_ROWS))

    def _rows_by_replica(self) -> np.ndarray:
        """Each replica's row count in each batch."""
        each, by_worker = self._job.num_replicas // self._job.num_workers, []
        for worker, totals in enumerate(self._lanes.rows().T):
            ratios = self.ratios and ShardRatios(self.ratios.values[worker * each : (worker + 1) * each])
            counts = {total: Replicas(each, (), ratios).rows(total) for total in set(totals.tolist())}
            by_worker.append([counts[total] for total in totals.tolist()])
        return np.concatenate(by_worker, axis=1, dtype=np.int32)

    def _batches(self, number: int, seed: int, skip: int) -> tf.data.Dataset:
        return self._data._batches(self._lanes, number, seed, skip, self._ordered)


def pipeline(
    source: object,
    batch_size: int | None = None,
    preprocess: Callable[..., Batch] | None = None,
    augment: Callable[..., Batch] | None = None,
    cache: Cache = "auto",
    *,
    shuffle: bool = True,
    seed: int | None = None,
    drop_remainder: bool = False,
    split: str = "train",
    text_columns: Sequence[str] = (),
) -> Any:
    """Builds an input pipeline in which each worker preprocesses only its own shard of the data, and only once.

    The stages are always: shard, `preprocess`, cache, shuffle, `augment`, prefetch.

    Args:
        source: Arrays (several as a tuple or dict), a DataFrame, a Hugging Face dataset, a dataset of single examples,
            CSV, Parquet or TFRecord files (a path, pattern or list), the name of a TFDS data set, or an NVIDIA DALI
            pipeline. DALI does its own preprocessing, shuffling and seeding.
        batch_size: The global batch. By default 32, or that of all shards of a DALI pipeline together.
        preprocess: Maps one example, as in `Dataset.map`. A table's row comes as a dict by column. The result is
            cached, so it must not be random.
        augment: Maps one batch, anew in each pass. If it has a `seed` parameter, it gets a seed for
            stateless random ops. If it has a `partner` parameter, it gets a second batch of other examples, to mix
            with. A Keras layer is applied to the batch's first item.
        cache: Where the preprocessed examples are kept: "memory", "disk" (the folder in `TFPAR_CACHE`), the path of
            another folder, None for nowhere, or "auto" for memory if they fit and else the disk. "auto" streams a table
            that is large, or quick to preprocess.
        shuffle: Gives each pass a new order. `predict` ignores it.
        seed: Fixes order and augmentation. By default they follow from `keras.utils.set_random_seed`.
        drop_remainder: Leaves out a short last batch.
        split: The split of a TFDS data set, such as "test" or "train[:80%]", or of a Hugging Face `DatasetDict`.
        text_columns: Columns of a CSV file to read as text although they look like numbers, such as postcodes.

    Returns:
        A `Pipeline`, to pass to `fit`, `evaluate`, `predict` or `Loop`. For DALI, an iterable that they take too.

    Raises:
        ValueError: If the source is of another kind, is not found or never ends, or an option is invalid.
    """
    if dali.is_dali(source):
        if preprocess or augment or cache not in ("auto", None, False):
            raise ValueError("A DALI pipeline takes no preprocess, augment or cache. Do that work with its operators.")
        return dali.DaliPipeline(source, batch_size, drop_remainder)
    batch_size = 32 if batch_size is None else batch_size
    records = as_records(source, split, [text_columns] if isinstance(text_columns, str) else text_columns)
    if isinstance(records, Table):
        records = TableRecords(records, preprocess)
        preprocess = records.preprocess
    return Pipeline(records, batch_size, preprocess, augment, cache, shuffle, seed, drop_remainder)


def uncached(data: Pipeline) -> Pipeline:
    """A copy from which one batch can be read without filling the cache."""
    other = copy.copy(data)
    other._cache, other._stores = None, {}
    return other


def followed_by(data: Pipeline, function: Callable[..., Batch]) -> Pipeline:
    """A pipeline whose batches then pass through `function`. It shares the cache."""
    other = copy.copy(data)
    other._augment, other._finish, other._augmentation = data._augment or (lambda *batch: batch), function, None
    return other


def _read_cache_option(cache: Cache) -> tuple[str | None, Path]:
    if paths.is_url(cache):
        raise ValueError(f"cache is {cache!r}. A cache is mapped into memory, so pass a folder on a disk.")
    if isinstance(cache, os.PathLike) or (isinstance(cache, str) and os.sep in cache):
        return "disk", paths.as_path(cache)
    modes = {True: "auto", False: None, None: None, "auto": "auto", "memory": "memory", "disk": "disk"}
    if cache not in modes:
        raise ValueError(f'cache is {cache!r}. Pass "auto", "memory", "disk", None, or a path such as "./cache".')
    return modes[cache], cache_folders.folder("data")
