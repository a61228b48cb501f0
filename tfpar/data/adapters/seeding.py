"""Gives a dataset's unseeded shuffles a seed, so that all workers, and a resumed job, read it in one order."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, TypeAlias

import tensorflow as tf

from tfpar import _private
from tfpar._private import dataset_argument as argument
from tfpar._private import dataset_kind as kind

Dataset: TypeAlias = tf.data.Dataset


def with_seeds(dataset: Dataset, seed: int, seeded_too: bool = False) -> Dataset:
    """Makes the stages after such a shuffle again. Where one of them cannot be, the shuffle stays as it is.

    With `seeded_too` all shuffles are replaced, so reading the result does not move the dataset's own on.
    """
    seeded = _seeded(dataset, count(seed), seeded_too)
    return dataset if seeded is dataset else seeded.with_options(dataset.options())


def is_unseeded(stage: Dataset) -> bool:
    return kind(stage) in ("Shuffle", "Random") and not (argument(stage, "seed") or argument(stage, "seed2"))


def unwrap(arguments: tuple[Any, ...], like: Any) -> Any:
    """`map` spreads a tuple over a function's arguments and passes anything else whole."""
    return tf.nest.pack_sequence_as(like, tf.nest.flatten(arguments))


def spread(stage: Dataset) -> Callable[..., Any]:
    """The stage's function, as `map` and its like call one."""
    function, like = _private.mapped_function(stage), _private.dataset_inputs(stage)[0].element_spec
    return lambda *element: function(unwrap(element, like))


def made_again(stage: Dataset, sources: list[Dataset]) -> Dataset | None:
    """The same transformation of other inputs, if it is of a kind that can be made again."""
    return _AGAIN[kind(stage)](stage, *sources) if kind(stage) in _AGAIN else None


def _seeded(stage: Dataset, seeds: Iterator[int], seeded_too: bool) -> Dataset:
    name, inputs = kind(stage), _private.dataset_inputs(stage)
    # A shuffle that is fixed once may define a train and validation split, and must stay as it is.
    if name not in _AGAIN or (name == "Shuffle" and not argument(stage, "reshuffle_each_iteration")):
        return stage
    sources = [_seeded(each, seeds, seeded_too) for each in inputs]
    is_new = any(new is not old for new, old in zip(sources, inputs, strict=True))
    # With its own seed, a shuffle that is made again would start each pass with its first order.
    if name == "Shuffle" and (is_new or seeded_too or is_unseeded(stage)):
        return sources[0].shuffle(argument(stage, "buffer_size"), next(seeds))
    if not is_new:
        return stage
    return _AGAIN[name](stage, *sources)


def _arguments(stage: Dataset, *names: str) -> list[Any]:
    return [argument(stage, name) for name in names]


def _map(stage: Dataset, source: Dataset) -> Dataset:
    return source.map(spread(stage), argument(stage, "num_parallel_calls"))


def _interleave(stage: Dataset, source: Dataset) -> Dataset:
    return source.interleave(spread(stage), *_arguments(stage, "cycle_length", "block_length", "num_parallel_calls"))


def _batch(stage: Dataset, source: Dataset) -> Dataset:
    return source.batch(*_arguments(stage, "batch_size", "drop_remainder"))


def _padded_batch(stage: Dataset, source: Dataset) -> Dataset:
    size, drops = _arguments(stage, "batch_size", "drop_remainder")
    return source.padded_batch(size, *_private.dataset_padding(stage), drops)


_AGAIN: dict[str, Callable[..., Dataset]] = {
    **dict.fromkeys(["Map", "ParallelMap"], _map),
    **dict.fromkeys(["Interleave", "ParallelInterleave"], _interleave),
    **dict.fromkeys(["Batch", "ParallelBatch"], _batch),
    **dict.fromkeys(["Shuffle", "Options"], lambda stage, source: source),
    "PaddedBatch": _padded_batch,
    "Prefetch": lambda stage, source: source.prefetch(argument(stage, "buffer_size")),
    "FlatMap": lambda stage, source: source.flat_map(spread(stage)),
    "Filter": lambda stage, source: source.filter(spread(stage)),
    "Unbatch": lambda stage, source: source.unbatch(),
    "Restructured": _private.restructured_like,
    "Repeat": lambda stage, source: source.repeat(argument(stage, "count")),
    "Take": lambda stage, source: source.take(argument(stage, "count")),
    "Skip": lambda stage, source: source.skip(argument(stage, "count")),
    "Shard": lambda stage, source: source.shard(*_arguments(stage, "num_shards", "index")),
    "Concatenate": lambda stage, first, second: first.concatenate(second),
    "Zip": lambda stage, *sources: _private.zipped_like(stage, list(sources)),
}
