"""Reads what a tf.data pipeline does, and rebuilds it: with seeds for its shuffles, or for one worker's shard."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf

from tfpar import _private
from tfpar._garbage import without_collections
from tfpar._private import dataset_argument as argument
from tfpar._private import dataset_kind as kind
from tfpar.compiler.analysis import function_digests, functions
from tfpar.compiler.batch_maps import BatchMap
from tfpar.data.batch_shards import Batch, BatchShards, Replicas, Spec

Dataset: TypeAlias = tf.data.Dataset
OnShards: TypeAlias = Callable[[BatchShards], BatchShards]
_MAPS = {"Map", "ParallelMap"}
_BATCHES = {"Batch", "ParallelBatch"}
_INERT = {"Prefetch", "Options"}
_KEEP_ELEMENTS = _INERT | {"Cache", "Shuffle", "Repeat", "Take", "Skip", "Filter", "Shard", "AssertCardinality"}
# Transformations that give every worker the same elements, given the same input, functions and seeds.
_PREDICTABLE = (_MAPS | _BATCHES | _KEEP_ELEMENTS).union(
    """TensorSlice Tensor SparseTensorSlice Range TFRecord TextLine FixedLengthRecord Csv Zip Concatenate TakeWhile
    FlatMap Interleave ParallelInterleave PaddedBatch Unbatch Rebatch Window GroupByWindow Scan Restructured Load Name
    Variant IgnoreErrors""".split()  # noqa: SIM905
)


def stages(dataset: Dataset, into_readers: bool = False) -> Iterator[Dataset]:
    """The dataset and all that it is made from, last first; with `into_readers`, also a reader's list of files."""
    pending = [dataset]
    while pending:
        stage = pending.pop()
        yield stage
        behind = _private.dataset_behind(stage) if into_readers else None
        pending.extend(_private.dataset_inputs(stage) if behind is None else [behind])


def applied_functions(dataset: Dataset) -> list[functions.Function]:
    return [each for stage in stages(dataset, into_readers=True) for each in _private.dataset_functions(stage)]


def facts(dataset: Dataset) -> dict[str, Any]:
    """The settings in which workers' datasets must not differ."""
    found = list(stages(dataset))
    return {
        "batch size": next((argument(s, "batch_size") for s in found if "Batch" in kind(s)), None),
        "the dataset's shard": [argument(stage, "index") for stage in found if kind(stage) == "Shard"],
    }


def warn_of_frozen_randomness(dataset: Dataset) -> None:
    caches = [stage for stage in stages(dataset) if kind(stage) == "Cache"]
    if frozen := [cache for cache in caches if reshuffles(cache) or has_random_map(cache)]:
        warnings.warn(
            f"This dataset has cache() after a {'shuffle' if reshuffles(frozen[0]) else 'random map'}, so every "
            "epoch repeats the first one's random numbers. Move cache() before it, or use tfpar.data.pipeline.",
            stacklevel=2,
        )


def is_batched_together(dataset: Dataset) -> bool:
    """Whether all leaves of an element come from one `batch`, and so are equally long."""
    while kind(dataset) in _KEEP_ELEMENTS:
        dataset = _private.dataset_inputs(dataset)[0]
    return kind(dataset) in _BATCHES | {"PaddedBatch"}


def may_reorder(dataset: Dataset) -> bool:
    """Whether parallel reads might be unordered; an interleave does not keep its `deterministic` setting."""
    return any(kind(stage) == "ParallelInterleave" for stage in stages(dataset))


def has_python_source(dataset: Dataset) -> bool:
    """Whether it comes from `from_generator`, whose examples cannot be seen, and may be long in coming."""
    return any(_applies(stage, functions.starts_generator) for stage in stages(dataset))


def has_random_order(dataset: Dataset) -> bool:
    """Whether it has another order in each process, although the program is the same."""

    def reorders(stage: Dataset) -> bool:
        inner = _applies(stage, functions.shuffles_unseeded)
        return inner or _is_unseeded(stage) or argument(stage, "deterministic") == "false"

    return any(map(reorders, stages(dataset, into_readers=True)))


def _is_unseeded(stage: Dataset) -> bool:
    return kind(stage) in ("Shuffle", "Random") and not (argument(stage, "seed") or argument(stage, "seed2"))


def reshuffles(dataset: Dataset) -> bool:
    """Whether its order depends on how often it has been read."""
    return any(kind(stage) == "Shuffle" and argument(stage, "reshuffle_each_iteration") for stage in stages(dataset))


def has_random_map(dataset: Dataset) -> bool:
    return any(kind(stage) in _MAPS and _applies(stage, functions.has_random_ops) for stage in stages(dataset))


def sharded(dataset: Dataset, replicas: Replicas, divided: list[OnShards] | None) -> Dataset | None:
    """Pairs of a global batch and its checksum, or None if workers may read different batches.

    Where the maps next to the last `batch` can run on the worker's own rows only, the pairs hold those rows,
    as `Replicas.worker_shard` gives them. `divided` is from `divided_maps`.
    """
    may_change = replicas.ratios and replicas.ratios.may_change  # so a batch cannot be sharded ahead
    before, batching, head = ([], None, dataset) if may_change or divided is None else _split_tail(dataset)
    if not all(map(_is_predictable, stages(head))):
        return None

    def with_checksum(*element: Batch) -> tuple[Batch | BatchShards, tf.Tensor]:
        batch = _unwrap(element, head.element_spec)
        return batch if batching is None else replicas.worker_shard(batch), summary(batch)

    if batching is None:
        result = head.map(with_checksum)
    else:
        size = argument(batching, "batch_size")
        result = head.batch(size, argument(batching, "drop_remainder")).map(with_checksum)
        result = _map_rows(result, before, rows=max(1, int(replicas.rows(size)[list(replicas.local)].sum())))
        for function in divided or ():
            result = result.map(lambda shards, digest, function=function: (function(shards), digest))
    options = tf.data.Options().merge(dataset.options())
    options.deterministic = True
    return result.with_options(options)


def summary(*element: object) -> tf.Tensor:
    """A checksum of an element that is computed in the graph. It has one shape, so that checksums can be batched."""
    leaves = [each for each in tf.nest.flatten(element, expand_composites=True) if each is not None]
    return tf.concat([tf.fingerprint(tf.reshape(each, [1, -1]))[0] for each in leaves], 0)


def _split_tail(dataset: Dataset) -> tuple[list[Dataset], Dataset | None, Dataset]:
    """The maps before the last batch, that batch, and the dataset that feeds them."""
    after, batch = _peel_maps(dataset)
    if kind(batch) in _BATCHES:
        before, head = _peel_maps(_private.dataset_inputs(batch)[0])
        while before and not _is_batchable(head):  # elements of varying shape cannot be cut in blocks
            head = before.pop(0)
        if (before or after) and _is_batchable(head):
            return before, batch, head
    return [], None, dataset


def _peel_maps(dataset: Dataset) -> tuple[list[Dataset], Dataset]:
    maps: list[Dataset] = []
    # What a map that keeps count gives for an element may depend on which others it has seen.
    while kind(dataset) in _MAPS | _INERT and not _applies(dataset, function_digests.keeps_count):
        if kind(dataset) in _MAPS:
            maps.insert(0, dataset)
        dataset = _private.dataset_inputs(dataset)[0]
    return maps, dataset


def _map_rows(batches: Dataset, maps: list[Dataset], rows: int) -> Dataset:
    """Applies element-wise maps to the shards in `batches`; all but the last have `rows` rows."""
    if not maps:
        return batches
    elements = batches.flat_map(
        lambda shards, digest: Dataset.zip(
            Dataset.from_tensor_slices(shards.batches[0]),
            Dataset.from_tensors(shards.rows).repeat(),
            Dataset.from_tensors(digest).repeat(),
        )
    )
    for stage in maps:
        function = _private.mapped_function(stage)
        elements = elements.map(
            lambda element, counts, digest, function=function: (function(element), counts, digest),
            num_parallel_calls=argument(stage, "num_parallel_calls"),
        )
    batched = elements.batch(rows)
    return batched.map(lambda batch, counts, digests: (BatchShards.of_one_length((batch,), counts[0]), digests[0]))


def divided_maps(dataset: Dataset, replicas: Replicas) -> list[OnShards] | None:
    """The maps after the last `batch`, each for a worker's own rows. None if one of them needs other rows."""
    after, batch = _peel_maps(dataset)
    if after and kind(batch) not in _BATCHES:
        return None
    found = [_divided(stage, replicas) for stage in after]
    return None if None in found else [*filter(None, found)]


def _divided(stage: Dataset, replicas: Replicas) -> OnShards | None:
    function, spec = _private.mapped_function(stage), _private.dataset_inputs(stage)[0].element_spec
    leaves, results = tf.nest.flatten(spec), tf.nest.flatten(stage.element_spec)
    is_dense = all(isinstance(each, tf.TensorSpec) and each.shape.rank for each in (*leaves, *results))
    if not is_dense or _applies(stage, functions.has_random_ops):
        return None
    workers, rank = replicas.count // len(replicas.local), replicas.local[0] // len(replicas.local)
    flat = tf.function(lambda tensors, seed: tf.nest.flatten(function(tf.nest.pack_sequence_as(spec, tensors))))
    with without_collections():
        whole = BatchMap(flat.get_concrete_function(leaves, tf.TensorSpec([2], tf.int32)))
        divided = whole.divided(workers) if whole.is_pure else None
    if divided is None or divided.needs_global_batch:
        return None

    @tf.function(autograph=False, reduce_retracing=True)
    def on_shards(shards: BatchShards) -> BatchShards:
        counts = tf.reduce_sum(tf.reshape(shards.rows, [workers, -1]), 1)
        own = divided.on_shard(tf.nest.flatten(shards.batches[0]), tf.zeros([2], tf.int32), counts, rank)
        own = [tf.ensure_shape(each, [None, *like.shape[1:]]) for each, like in zip(own, results, strict=True)]
        return shards._replace(batches=(tf.nest.pack_sequence_as(stage.element_spec, own),))

    return on_shards


def _is_predictable(stage: Dataset) -> bool:
    if kind(stage) == "Shuffle":
        return not _is_unseeded(stage)
    hazards = functions.calls_python, functions.has_random_ops, function_digests.keeps_count
    unordered = argument(stage, "deterministic") == "false"
    return kind(stage) in _PREDICTABLE and not unordered and not any(_applies(stage, each) for each in hazards)


def _applies(stage: Dataset, is_such: Callable[[functions.Function], bool]) -> bool:
    """Whether the stage applies such a function."""
    return any(map(is_such, _private.dataset_functions(stage)))


def _is_batchable(dataset: Dataset) -> bool:
    specs = tf.nest.flatten(dataset.element_spec)
    return all(isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() for spec in specs)


def with_seeds(dataset: Dataset, seed: int, seeded_too: bool = False) -> Dataset:
    """Seeds each unseeded shuffle, so that all workers, and a resumed job, read the dataset in one order.

    The stages after such a shuffle are rebuilt. Where one of them cannot be, the shuffle stays as it is.
    With `seeded_too` all shuffles are replaced, so reading the result does not move the dataset's own on.
    """
    seeded = _seeded(dataset, itertools.count(seed), seeded_too)
    return dataset if seeded is dataset else seeded.with_options(dataset.options())


def _unwrap(arguments: tuple[Batch, ...], like: Spec) -> Batch:
    """The element behind a mapped function's arguments: `map` unpacks a tuple, and passes anything else as it is."""
    return tf.nest.pack_sequence_as(like, tf.nest.flatten(arguments))


def _spread(stage: Dataset) -> Callable[..., Batch]:
    """The stage's function, as `map` and its like call one."""
    function, like = _private.mapped_function(stage), _private.dataset_inputs(stage)[0].element_spec
    return lambda *element: function(_unwrap(element, like))


def rebuilt(stage: Dataset, sources: list[Dataset]) -> Dataset | None:
    """The same transformation of other inputs, if it is of a kind that can be rebuilt."""
    return _REBUILD[kind(stage)](stage, *sources) if kind(stage) in _REBUILD else None


def _seeded(stage: Dataset, seeds: Iterator[int], seeded_too: bool) -> Dataset:
    name, inputs = kind(stage), _private.dataset_inputs(stage)
    # A shuffle that is fixed once may define a train and validation split, and must stay as it is.
    if name not in _REBUILD or (name == "Shuffle" and not argument(stage, "reshuffle_each_iteration")):
        return stage
    sources = [_seeded(each, seeds, seeded_too) for each in inputs]
    is_new = any(new is not old for new, old in zip(sources, inputs, strict=True))
    # With its own seed, a shuffle that is rebuilt would start each pass with its first order.
    if name == "Shuffle" and (is_new or seeded_too or _is_unseeded(stage)):
        return sources[0].shuffle(argument(stage, "buffer_size"), next(seeds))
    return _REBUILD[name](stage, *sources) if is_new else stage


def _arguments(stage: Dataset, *names: str) -> list[object]:
    return [argument(stage, name) for name in names]


def _interleave(stage: Dataset, source: Dataset) -> Dataset:
    return source.interleave(_spread(stage), *_arguments(stage, "cycle_length", "block_length", "num_parallel_calls"))


def _padded_batch(stage: Dataset, source: Dataset) -> Dataset:
    size, drops = _arguments(stage, "batch_size", "drop_remainder")
    return source.padded_batch(size, *_private.dataset_padding(stage), drops)


_REBUILD: dict[str, Callable[..., Dataset]] = {
    "Map": lambda stage, source: source.map(_spread(stage), argument(stage, "num_parallel_calls")),
    "Interleave": _interleave,
    "Batch": lambda stage, source: source.batch(*_arguments(stage, "batch_size", "drop_remainder")),
    **dict.fromkeys(["Shuffle", "Options"], lambda stage, source: source),
    "PaddedBatch": _padded_batch,
    "Prefetch": lambda stage, source: source.prefetch(argument(stage, "buffer_size")),
    "FlatMap": lambda stage, source: source.flat_map(_spread(stage)),
    "Filter": lambda stage, source: source.filter(_spread(stage)),
    "Unbatch": lambda stage, source: source.unbatch(),
    "Restructured": _private.restructured_like,
    "Repeat": lambda stage, source: source.repeat(argument(stage, "count")),
    "Take": lambda stage, source: source.take(argument(stage, "count")),
    "Skip": lambda stage, source: source.skip(argument(stage, "count")),
    "Shard": lambda stage, source: source.shard(*_arguments(stage, "num_shards", "index")),
    "Concatenate": lambda stage, first, second: first.concatenate(second),
    "Zip": lambda stage, *sources: _private.zipped_like(stage, list(sources)),
}
_REBUILD |= {f"Parallel{name}": _REBUILD[name] for name in ("Map", "Interleave", "Batch")}
