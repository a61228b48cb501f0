"""Reads what a tf.data pipeline does, and rearranges it where that cannot change its batches."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfpar import _private
from tfpar._private import dataset_argument as argument
from tfpar._private import dataset_kind as kind
from tfpar.compiler.analysis import function_digests, functions
from tfpar.data.adapters import seeding
from tfpar.data.batch_shards import BatchShards, Replicas

_MAPS = {"Map", "ParallelMap"}
_BATCHES = {"Batch", "ParallelBatch"}
_INERT = {"Prefetch", "Options"}
_KEEP_ELEMENTS = _INERT | {"Cache", "Shuffle", "Repeat", "Take", "Skip", "Filter", "Shard", "AssertCardinality"}
# Transformations that give every worker the same elements, given the same input, functions and seeds.
_PREDICTABLE = (
    _MAPS
    | _BATCHES
    | _INERT
    | set(
        """TensorSlice Tensor SparseTensorSlice Range TFRecord TextLine FixedLengthRecord Csv Zip Concatenate
        Shuffle Repeat Take Skip TakeWhile Cache Filter FlatMap Interleave ParallelInterleave PaddedBatch
        Unbatch Rebatch Window GroupByWindow Scan AssertCardinality Shard Restructured Load Name
        Variant IgnoreErrors""".split()  # noqa: SIM905
    )
)


def stages(dataset: tf.data.Dataset, into_readers: bool = False) -> Iterator[tf.data.Dataset]:
    """The dataset and all that it is made from, last first; with `into_readers`, also a reader's list of files."""
    pending = [dataset]
    while pending:
        stage = pending.pop()
        yield stage
        behind = _private.dataset_behind(stage) if into_readers else None
        pending.extend(_private.dataset_inputs(stage) if behind is None else [behind])


def applied_functions(dataset: tf.data.Dataset) -> list[function_digests.Function]:
    return [each for stage in stages(dataset, into_readers=True) for each in _private.dataset_functions(stage)]


def facts(dataset: tf.data.Dataset) -> dict[str, Any]:
    """The settings in which workers' datasets must not differ."""
    found = list(stages(dataset))
    return {
        "batch size": next((argument(s, "batch_size") for s in found if "Batch" in kind(s)), None),
        "the dataset's shard": [argument(stage, "index") for stage in found if kind(stage) == "Shard"],
    }


def warn_of_frozen_randomness(dataset: tf.data.Dataset) -> None:
    for cache in (stage for stage in stages(dataset) if kind(stage) == "Cache"):
        if reshuffles(cache) or has_random_map(cache):
            warnings.warn(
                f"This dataset has cache() after a {'shuffle' if reshuffles(cache) else 'random map'}, so every "
                "epoch repeats the first one's draws. Move cache() before it, or use tfpar.data.pipeline.",
                stacklevel=2,
            )
            return


def is_batched_together(dataset: tf.data.Dataset) -> bool:
    """Whether all leaves of an element come from one `batch`, and so are equally long."""
    while kind(dataset) in _KEEP_ELEMENTS:
        dataset = _private.dataset_inputs(dataset)[0]
    return kind(dataset) in _BATCHES | {"PaddedBatch"}


def may_reorder(dataset: tf.data.Dataset) -> bool:
    """Whether parallel reads might be unordered; an interleave does not keep its `deterministic` setting."""
    return any(kind(stage) == "ParallelInterleave" for stage in stages(dataset))


def has_python_source(dataset: tf.data.Dataset) -> bool:
    """Whether it comes from `from_generator`, whose examples cannot be seen, and may be long in coming."""
    return any(
        functions.starts_generator(each) for stage in stages(dataset) for each in _private.dataset_functions(stage)
    )


def has_random_order(dataset: tf.data.Dataset) -> bool:
    """Whether it has another order in each process, although the program is the same."""

    def reorders(stage: tf.data.Dataset) -> bool:
        inner = any(map(functions.shuffles_unseeded, _private.dataset_functions(stage)))
        return inner or seeding.is_unseeded(stage) or argument(stage, "deterministic") == "false"

    return any(map(reorders, stages(dataset, into_readers=True)))


def reshuffles(dataset: tf.data.Dataset) -> bool:
    """Whether its order depends on how often it has been read."""
    return any(kind(stage) == "Shuffle" and argument(stage, "reshuffle_each_iteration") for stage in stages(dataset))


def has_random_map(dataset: tf.data.Dataset) -> bool:
    return any(kind(stage) in _MAPS and _is_random(stage) for stage in stages(dataset))


def shared(dataset: tf.data.Dataset, replicas: Replicas) -> tf.data.Dataset | None:
    """Pairs of a global batch and its checksum, or None if workers may read different batches.

    Where the maps next to the last `batch` can run on the worker's own rows only, the pairs hold those rows,
    as `Replicas.of_worker` gives them.
    """
    may_change = replicas.weights and replicas.weights.may_change  # so a batch cannot be divided ahead
    before, size, after, head = ([], None, [], dataset) if may_change else _split_tail(dataset)
    if not all(map(_is_predictable, stages(head))):
        return None

    def with_checksum(*element: Any) -> tuple[Any, tf.Tensor]:
        batch = seeding.unwrap(element, head.element_spec)
        return batch if size is None else replicas.of_worker(batch), _fingerprint(batch)

    if size is None:
        result = head.map(with_checksum)
    else:
        result = head.batch(argument(size, "batch_size"), argument(size, "drop_remainder")).map(with_checksum)
        rows = max(1, int(replicas.rows(argument(size, "batch_size"))[list(replicas.local)].sum()))
        result = _map_rows(result, before, rows)
        for stage in after:
            result = result.map(_on_shards(_private.mapped_function(stage)))
    options = tf.data.Options().merge(dataset.options())
    options.deterministic = True
    return result.with_options(options)


def _split_tail(dataset: tf.data.Dataset) -> tuple[list[Any], Any, list[Any], tf.data.Dataset]:
    """The maps before the last batch, that batch, the maps after it, and the dataset that feeds them."""
    after, batch = _peel_maps(dataset)
    if kind(batch) in _BATCHES:
        before, head = _peel_maps(_private.dataset_inputs(batch)[0])
        while before and not _is_batchable(head):  # elements of varying shape cannot be cut in blocks
            head = before.pop(0)
        if (before or after) and all(map(_is_row_wise, after)) and _is_batchable(head):
            return before, batch, after, head
    return [], None, [], dataset


def _peel_maps(dataset: tf.data.Dataset) -> tuple[list[Any], tf.data.Dataset]:
    maps: list[Any] = []
    while kind(dataset) in _MAPS | _INERT and not _keeps_count(dataset):
        if kind(dataset) in _MAPS:
            maps.insert(0, dataset)
        dataset = _private.dataset_inputs(dataset)[0]
    return maps, dataset


def _map_rows(batches: tf.data.Dataset, maps: list[Any], rows: int) -> tf.data.Dataset:
    """Applies element-wise maps to the shares in `batches`; all but the last have `rows` rows."""
    if not maps:
        return batches
    elements = batches.flat_map(
        lambda shares, digest: tf.data.Dataset.zip(
            tf.data.Dataset.from_tensor_slices(shares.batches[0]),
            tf.data.Dataset.from_tensors(shares.rows).repeat(),
            tf.data.Dataset.from_tensors(digest).repeat(),
        )
    )
    for stage in maps:
        function = _private.mapped_function(stage)
        elements = elements.map(
            lambda element, counts, digest, function=function: (function(element), counts, digest),
            num_parallel_calls=argument(stage, "num_parallel_calls"),
        )
    return elements.batch(rows).map(
        lambda batch, counts, digests: (BatchShards.of_one_length((batch,), counts[0]), digests[0])
    )


def _on_shards(function: Callable[[Any], Any]) -> Callable[[BatchShards, tf.Tensor], tuple[BatchShards, tf.Tensor]]:
    return lambda shares, digest: (shares._replace(batches=(function(shares.batches[0]),)), digest)


def _is_predictable(stage: tf.data.Dataset) -> bool:
    if kind(stage) == "Shuffle":
        return not seeding.is_unseeded(stage)
    opaque = any(functions.calls_python(function) for function in _private.dataset_functions(stage))
    unordered = argument(stage, "deterministic") == "false"
    return kind(stage) in _PREDICTABLE and not (opaque or unordered or _is_random(stage) or _keeps_count(stage))


def _keeps_count(stage: tf.data.Dataset) -> bool:
    """Whether what it gives for an element may depend on which others it has seen."""
    return any(map(function_digests.keeps_count, _private.dataset_functions(stage)))


def _is_random(stage: tf.data.Dataset) -> bool:
    return any(functions.has_random_ops(function) for function in _private.dataset_functions(stage))


def _is_row_wise(stage: tf.data.Dataset) -> bool:
    return all(functions.is_row_wise(function) for function in _private.dataset_functions(stage))


def _is_batchable(dataset: tf.data.Dataset) -> bool:
    specs = tf.nest.flatten(dataset.element_spec)
    return all(isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() for spec in specs)


def _fingerprint(batch: Any) -> tf.Tensor:
    parts = [part for part in tf.nest.flatten(batch, expand_composites=True) if part is not None]
    return tf.concat([tf.fingerprint(tf.reshape(part, [1, -1]))[0] for part in parts], 0)
