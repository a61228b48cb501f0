"""A table as a pipeline's examples. Rows reach TensorFlow in blocks of many batches."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tfpar._digests import repr_digest
from tfpar.compiler.analysis import functions
from tfpar.data.batch_shards import Batch
from tfpar.data.digests import fingerprints
from tfpar.data.digests.contents import Contents, Digests
from tfpar.data.pipelines import vectorizing
from tfpar.data.pipelines.lanes import Lanes
from tfpar.data.pipelines.preprocessing import Preprocessing, call
from tfpar.data.pipelines.records import Records
from tfpar.data.tables import streams, tensors
from tfpar.data.tables.table import Table

_BLOCK_BYTES, _MOST_BLOCK_ROWS = 4 * 2**20, 2**15  # the first of what `preprocess` gives
_BLOCKS_AHEAD = 4
_MOST_CACHED_ROWS = 10**6
_SCANNED = 256  # rows to a batch, where their order is all that counts
_COMPARED = 16


class TableRecords(Records):
    """Only the columns that `preprocess` uses are read. Give a pipeline `self.preprocess` in its place."""

    def __init__(self, table: Table, preprocess: Callable[..., Batch] | None) -> None:
        self._table, self.size, problems = table, sum(table.parts), dict(table.problems)
        if not self.size:
            raise ValueError("The table has no rows. Check how it was loaded or filtered.")
        codecs = {}
        for field in table.schema:
            try:
                codecs[field.name] = tensors.codec_for(field.type, functools.partial(table.has_nulls, field.name))
            except TypeError as error:
                codecs[field.name], problems[field.name] = tensors.codec_for(pa.null()), str(error)
        specs = {name: codec.spec for name, codec in codecs.items()}
        used = _used_columns(preprocess, specs, problems) if preprocess else list(specs)
        for name in filter(problems.__contains__, used):
            raise ValueError(f"The column {name!r} {problems[name]}")
        self._codecs = {name: codecs[name] for name in used or list(specs)[:1]}
        self.spec = {name: specs[name] for name in self._codecs}

        def with_stand_ins(row: dict[str, Batch]) -> Batch:
            full = {name: row[name] if name in row else tf.nest.map_structure(_zeros, specs[name]) for name in specs}
            return call(preprocess, full) if preprocess else full

        self.preprocess = with_stand_ins
        self._on_blocks: dict[Preprocessing, functions.Function | None] = {}

    def digest(self) -> str:
        return self._table.sampled_digest()

    def cache_key(self) -> str:
        return self._table.digest(Contents())

    def fingerprint(self, budget: int) -> fingerprints.Fingerprint:
        return fingerprints.Fingerprint({fingerprints.EXAMPLES: repr_digest(self.size)})

    def contents(self, seen: Contents) -> Digests:
        return Digests(self._table.digest(seen), order="")

    def unshuffled(self, seen: Contents) -> tf.data.Dataset:
        return self.owned(Lanes(self.size, _SCANNED, 1, 0))

    def owned(self, lanes: Lanes) -> tf.data.Dataset:
        lanes = dataclasses.replace(lanes, batch_size=_SCANNED) if lanes.workers == 1 else lanes
        return self._blocks(lanes, None, 0, _MOST_BLOCK_ROWS // 8, borrows=False).unbatch()

    def is_worth_caching(self, preprocessing: Preprocessing) -> bool:
        """What runs on whole blocks is quicker than reading a cache, and a large table is to stay out of memory."""
        return self.size <= _MOST_CACHED_ROWS and self._vectorized(preprocessing) is None

    def batches(
        self, lanes: Lanes, seeds: list[int] | None, skip: int, preprocessing: Preprocessing
    ) -> tf.data.Dataset:
        """This worker's preprocessed rows of each batch, from step `skip`."""
        if (function := self._vectorized(preprocessing)) is None:
            rows = self._blocks(lanes, seeds, skip, _MOST_BLOCK_ROWS // 8, borrows=True).unbatch()
            return preprocessing.apply(rows).batch(lanes.width)
        results = tf.nest.flatten(function.structured_outputs)
        row_bytes = sum(each.shape[1:].num_elements() * each.dtype.size for each in results)
        blocks = self._blocks(lanes, seeds, skip, min(_MOST_BLOCK_ROWS, _BLOCK_BYTES // max(1, row_bytes)), True)
        return blocks.map(function).prefetch(2).rebatch(lanes.width)

    def _vectorized(self, preprocessing: Preprocessing) -> functions.Function | None:
        if preprocessing not in self._on_blocks:
            first = self._decode(*map(tf.constant, self._encode(self._table.sample[0][:_COMPARED])))
            self._on_blocks[preprocessing] = vectorizing.vectorized(preprocessing.traced, first)
        return self._on_blocks[preprocessing]

    def _blocks(self, lanes: Lanes, seeds: list[int] | None, skip: int, rows: int, borrows: bool) -> tf.data.Dataset:
        order, lock = streams.Pass(self._table, list(self._codecs), lanes, seeds), threading.Lock()
        steps = min(order.window, 1 << (max(1, rows // lanes.width).bit_length() - 1))  # so it divides the window

        def load(number: np.int64) -> list[np.ndarray]:
            with lock:
                return self._encode(order.rows(max(skip, int(number) * steps), (int(number) + 1) * steps, borrows))

        dtypes = [each for codec in self._codecs.values() for each in codec.dtypes]
        numbers = tf.data.Dataset.range(skip // steps, math.ceil(lanes.steps / steps) if skip < lanes.steps else 0)
        blocks = numbers.map(lambda number: self._decode(*tf.nest.flatten(tf.numpy_function(load, [number], dtypes))))
        return blocks.prefetch(_BLOCKS_AHEAD)

    def _encode(self, rows: pa.Table) -> list[np.ndarray]:
        arrays = []
        for name, codec in self._codecs.items():
            try:
                arrays += codec.encode(rows[name].combine_chunks())
            except ValueError as error:
                raise ValueError(f"The column {name!r} {error}") from None
        return arrays

    def _decode(self, *arrays: tf.Tensor) -> dict[str, Batch]:
        remaining = iter(arrays)
        return {name: codec.decode(remaining) for name, codec in self._codecs.items()}


def _used_columns(preprocess: Callable[..., Batch], specs: dict[str, object], problems: dict[str, str]) -> list[str]:
    given: dict[str, list[tf.Tensor]] = {}

    def trace(row: dict[str, Batch]) -> Batch:
        given.update({name: tf.nest.flatten(row[name], expand_composites=True) for name in specs})
        return call(preprocess, {name: row[name] for name in specs})

    try:
        tf.function(trace).get_concrete_function(specs)
    except Exception as error:
        kinds = (f"{name!r} ({getattr(getattr(spec, 'dtype', None), 'name', 'dict')})" for name, spec in specs.items())
        error.add_note(f"`preprocess` gets one row as a dict, with the columns {', '.join(kinds)}.")
        for name, problem in problems.items():
            error.add_note(f"The column {name!r} {problem}")
        raise
    return [name for name, leaves in given.items() if any(each.consumers() for each in leaves)]


def _zeros(spec: tf.TypeSpec) -> tf.Tensor | tf.RaggedTensor:
    zeros = tf.zeros([length or 0 for length in spec.shape], spec.dtype)
    return (
        zeros if isinstance(spec, tf.TensorSpec) else tf.RaggedTensor.from_tensor(zeros, ragged_rank=spec.ragged_rank)
    )
