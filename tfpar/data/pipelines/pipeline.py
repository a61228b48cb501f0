"""`pipeline`: shard, preprocess, cache, shuffle, augment and prefetch, in that order."""

import copy
import functools
import math
import os
import random
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar._digests import hashed
from tfpar.cluster import cache as cache_folders
from tfpar.data.adapters import dali
from tfpar.data.adapters.datasets import PREFETCH
from tfpar.data.batch_shards import checksum
from tfpar.data.digests import dataset_contents
from tfpar.data.digests.contents import Contents, Digests
from tfpar.data.pipelines import caching
from tfpar.data.pipelines.augmentation import Augmentation
from tfpar.data.pipelines.lanes import Lanes
from tfpar.data.pipelines.preprocessing import Preprocessing
from tfpar.data.pipelines.records import Records, Rows, Streamed, as_records
from tfpar.options import require_count
from tfpar.storage import paths

_PROBED_ROWS = 4
_FREEZES = "draws random numbers, which a cache would freeze: move them to `augment`"
Cache = str | bool | os.PathLike[str] | None


class Pipeline:
    """Batches for `fit` and `Loop`, made by `pipeline`. Iterating over it gives one pass of global batches."""

    _block: int | None = None  # how many examples `preprocess` takes at once, if not one

    def __init__(
        self,
        records: Records,
        batch_size: int,
        preprocess: Callable[..., Any] | None,
        augment: Callable[..., Any] | None,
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
        self._preprocessing = Preprocessing(
            preprocess or (lambda *x: x if type(records.spec) is tuple else x[0]), records.spec, self._block
        )
        self._is_ready = preprocess is None and isinstance(records, Rows)
        if self._preprocessing.is_random or records.is_random:
            self._do_without_cache(f"{'its source' if records.is_random else '`preprocess`'} {_FREEZES}")
        elif not self._preprocessing.is_dense:
            self._do_without_cache("`preprocess` returns ragged or sparse tensors: pad them")
        self._keeps_rows_apart: bool | None = None
        self._stores: dict[Lanes, Rows | None] = {}
        self._augmentation: Augmentation | None = None
        self._iterations = 0

    def __len__(self) -> int:
        """The number of batches in a pass."""
        return (math.floor if self._drop_remainder else math.ceil)(self._records.size / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        if not self._iterations:
            self._own_seed = random.getrandbits(31)
        self._iterations += 1
        lanes = Lanes(self._records.size, self.batch_size, workers=1, rank=0)
        return iter(self._batches(lanes, self._iterations - 1, self._own_seed).prefetch(PREFETCH) if len(self) else ())

    def digest(self) -> str:
        """Changes with the source's examples, their order and their files' contents, and not with their folder."""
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

    def _batches(
        self, lanes: Lanes, number: int, seed: int, skip: int = 0, ordered: bool = False, neighbours: int = 1
    ) -> tf.data.Dataset:
        """One worker's batches of pass `number`, from step `skip`. `neighbours` is its host's worker count."""
        seed = seed if self._seed is None else self._seed
        self._fill(lanes, neighbours)
        shuffled = functools.partial(
            self._plain_batches, lanes, [seed, number] if self._shuffle and not ordered else None
        )
        if self._augment is None:
            return shuffled(skip).take(len(self) - skip)
        self._augmentation = self._augmentation or Augmentation(self._augment, shuffled(0).element_spec)
        first = skip if self._augmentation.can_skip else 0
        draws = int(np.random.default_rng([seed, number, 1 + lanes.rank]).integers(1, 2**31))
        return self._augmentation.apply(shuffled(first), draws, first).skip(skip - first).take(len(self) - skip)

    def _fill(self, lanes: Lanes, neighbours: int) -> None:
        if lanes not in self._stores:
            self._stores[lanes] = self._store(lanes, neighbours)

    def _augments_rows_apart(self, lanes: Lanes, neighbours: int = 1) -> bool:
        self._fill(lanes, neighbours)
        if self._augment is not None and self._keeps_rows_apart is None:
            batches = self._plain_batches(lanes, None, 0)
            self._augmentation = self._augmentation or Augmentation(self._augment, batches.element_spec)
            if lanes.width < _PROBED_ROWS:
                batches = batches.repeat(_PROBED_ROWS).rebatch(_PROBED_ROWS)
            self._keeps_rows_apart = self._augmentation.keeps_rows_apart(next(iter(batches)))
        return self._keeps_rows_apart is not False

    def _plain_batches(self, lanes: Lanes, seeds: list[int] | None, skip: int) -> tf.data.Dataset:
        generator = None if seeds is None else np.random.default_rng(seeds)
        order, records = lanes.order(generator)[skip * lanes.width :], self._records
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

    def _store(self, lanes: Lanes, neighbours: int) -> Rows | None:
        if not self._cache or self._is_ready:
            return None
        self._preprocessing.choose_what_to_round(self._records.owned(lanes.on_one_worker()))
        owned, count = self._records.owned(lanes), len(lanes.members())
        (example,) = self._preprocessing.apply(owned.take(1), packed=True)
        first = [np.asarray(part, part.dtype.as_numpy_dtype) for part in example]
        examples = self._preprocessing.apply(owned, packed=True)
        arrays = self._cached(examples, count, count * caching.bytes_of(first), lanes, neighbours)
        if arrays is None:
            return None
        # NumPy's files do not keep a type such as bfloat16.
        arrays = [each.view(like.dtype) for each, like in zip(arrays, first, strict=True)]
        may_be_random_unseen = self._preprocessing.calls_python and not self._records.has_random_order
        if may_be_random_unseen and checksum([each[:1] for each in arrays]) != checksum([each[None] for each in first]):
            self._do_without_cache(f"`preprocess` {_FREEZES}")
            return None
        return Rows(tuple(arrays), exact_types=True)

    def _cached(
        self, examples: tf.data.Dataset, count: int, size: int, lanes: Lanes, neighbours: int
    ) -> list[np.ndarray] | None:
        if self._cache == "memory" or (self._cache == "auto" and caching.fits_in_memory(size, neighbours)):
            return caching.in_memory(examples, count)
        contents = self._cache_key()
        entry = self._folder / hashed((caching.FORMAT, contents, lanes, *lanes.weights))
        arrays = caching.stored(entry) if contents else None
        if arrays is None:
            caching.remove_unfinished(self._folder)
        if arrays is None and not caching.fits_on_disk(size, neighbours, self._folder):
            problem = f"The cache needs {size * neighbours / 1e9:.1f} GB, more than is free in {self._folder}"
            if self._cache == "disk":
                raise OSError(f"{problem}. Pass another folder as `cache`, or cache=None.")
            warnings.warn(
                f"{problem}, so every epoch will preprocess again. Set TFPAR_CACHE to a larger disk.",
                stacklevel=2,
            )
            return None
        if arrays is None and contents:
            arrays = caching.in_named_files(examples, count, entry)
        return arrays or caching.in_private_files(examples, count, self._folder)


def pipeline(
    source: Any,
    batch_size: int | None = None,
    preprocess: Callable[..., Any] | None = None,
    augment: Callable[..., Any] | None = None,
    cache: Cache = "auto",
    *,
    shuffle: bool = True,
    seed: int | None = None,
    drop_remainder: bool = False,
    split: str = "train",
) -> Any:
    """Input that each worker preprocesses only its share of, and only once, as a `Pipeline`.

    Args:
        source: Arrays (several as a tuple or dict), a dataset of single examples, TFRecord files (a path,
            pattern or list), the name of a TFDS data set, or an NVIDIA DALI pipeline. That one does its own
            preprocessing, shuffling and seeding.
        batch_size: The global batch. By default 32, or that of all shards of a DALI pipeline.
        preprocess: Maps one example, as in `Dataset.map`. Its result is cached, so it must not be random.
        augment: Maps one batch, anew in each pass. If it has a `seed` parameter, it gets a seed for
            stateless random ops. A Keras layer is applied to the first part of the batch.
        cache: "memory", "disk", a folder, None, or "auto": memory where it fits, else disk.
        shuffle: Gives each pass a new order. `predict` ignores it.
        seed: Fixes order and augmentation. By default they follow from `keras.utils.set_random_seed`.
        drop_remainder: Leaves out a short last batch.
        split: The split of a TFDS data set.
    """
    if dali.is_dali(source):
        if preprocess or augment or cache not in ("auto", None, False):
            raise ValueError("A DALI pipeline takes no preprocess, augment or cache. Do that work with its operators.")
        return dali.DaliPipeline(source, batch_size, drop_remainder)
    batch_size = 32 if batch_size is None else batch_size
    return Pipeline(as_records(source, split), batch_size, preprocess, augment, cache, shuffle, seed, drop_remainder)


def uncached(data: Pipeline) -> Pipeline:
    """A copy from which one batch can be read without filling the cache."""
    other = copy.copy(data)
    other._cache, other._stores = None, {}
    return other


def _read_cache_option(cache: Cache) -> tuple[str | None, Path]:
    if paths.is_url(cache):
        raise ValueError(f"cache is {cache!r}. A cache is mapped into memory, so pass a folder on a disk.")
    if isinstance(cache, os.PathLike) or (isinstance(cache, str) and os.sep in cache):
        return "disk", paths.as_path(cache)
    modes: dict[Any, str | None] = {
        True: "auto",
        False: None,
        None: None,
        "auto": "auto",
        "memory": "memory",
        "disk": "disk",
    }
    if cache not in modes:
        raise ValueError(f'cache is {cache!r}. Pass "auto", "memory", "disk", None, or a path such as "./cache".')
    return modes[cache], cache_folders.folder("data")
