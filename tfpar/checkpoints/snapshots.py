"""The engine's state as plain data, in a form that fits any backend and number of workers."""

import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar.backends.communicator import Communicator
from tfpar.backends.streaming import broadcast_arrays
from tfpar.checkpoints import shard_files
from tfpar.runtime.results import Totals
from tfpar.runtime.runner import Runner
from tfpar.runtime.variables import derived
from tfpar.runtime.variables.inventory import is_finite, lengths_of, storage, variables_of


def take(runner: Runner, totals: Totals | None) -> dict[str, Any]:
    """All workers call it; only the chief's result is whole. With `totals`, a pass is under way.

    A partial variable's terms are kept, since summing and splitting them again would round differently.
    """
    state = runner.state
    terms = state.terms() if state.partial else []
    if not runner.job.is_chief:
        return {}
    count = len(state.inventory.entries)
    partial = {
        index: [each[position] for each in terms] for position, index in enumerate(state.partial) if index < count
    }
    return {
        "model": describe(runner),
        "variables": [
            None if index in partial or state.is_sharded(index) else state.read([index])[0] for index in range(count)
        ],
        "terms": partial,
        "totals": totals and {name: getattr(totals, name) for name in ("steps", "rows", "sums")},
        "xla": runner.tuner.config.xla if runner.tuner.has_chosen else None,
        "strands": runner.tuner.config.thread_shards,
        "micro_batch_size": runner.tuner.micro_batch_rows,
        "shapes": {"first": runner.first_shapes, "traced": copy.deepcopy(runner.step_spec.batch_types.traced)},
    }


def restore(runner: Runner, snapshot: dict[str, Any]) -> None:
    """Sets every variable, reading one at a time. A partial one gets the sum of its terms."""
    shard_files.restore(runner, snapshot)
    _write(runner, snapshot, range(len(snapshot["variables"])))
    derived.follow_shards(runner.state.inventory)


def restore_shapes(runner: Runner, snapshot: dict[str, Any]) -> None:
    """Before the step is traced, so that it sees the lengths that it would have seen without the restart."""
    if shapes := snapshot.get("shapes"):
        runner.show(shapes["first"], shapes["traced"])


def restore_derived(runner: Runner, snapshot: dict[str, Any]) -> None:
    """Sets only the variables from which layers derive constants, so that the step can be traced as it was."""
    state = runner.state
    sources = {id(each) for layer in filter(derived.derives, state.inventory.layers) for each in variables_of(layer)}
    indices = [index for index, entry in enumerate(state.inventory.entries) if id(entry.variable) in sources]
    if indices:
        _write(runner, snapshot, indices)


def _write(runner: Runner, snapshot: dict[str, Any], indices: Iterable[int]) -> None:
    state = runner.state
    if runner.job.is_chief:
        with derived.following(state.inventory):
            for index in itertools.filterfalse(state.is_sharded, indices):
                terms = snapshot["terms"].get(index, [snapshot["variables"][index]])
                state.write([index], [functools.reduce(np.add, map(np.asarray, terms))])
    state.sync()


def resume_pass(runner: Runner, snapshot: dict[str, Any]) -> Totals:
    """After `restore`, for a snapshot that was taken within a pass."""
    terms, totals = snapshot["terms"], snapshot["totals"]
    if terms and all(len(each) == runner.job.num_replicas for each in terms.values()):
        runner.state.set_partial_sums(
            list(terms), fetched(runner.job, [term for each in terms.values() for term in each])
        )
    return Totals(
        totals["steps"], totals["rows"], totals["sums"] if runner.step_spec.returns == "means" else np.zeros(1)
    )


def fetched(job: Communicator, arrays: Sequence[Any]) -> Iterator[np.ndarray]:
    """Arrays that may still be in the chief's file, on every worker."""
    sizes = [each.nbytes for each in arrays]
    received = broadcast_arrays(job, sizes, lambda index: np.asarray(arrays[index]), root=0)
    return (each.numpy() if tf.is_tensor(each) else each for each in received)


def watched(runner: Runner) -> dict[int, str]:
    """The names of the variables that should stay finite, by index. A metric need not."""
    inventory = runner.state.inventory
    of_metrics = {id(storage(variable)) for metric in inventory.metrics for variable in metric.variables}
    pairs = enumerate(zip(inventory.entries, runner.began_finite, strict=True))
    return {index: entry.name for index, (entry, began) in pairs if began and id(entry.variable) not in of_metrics}


def first_not_finite(snapshot: dict[str, Any], names: dict[int, str]) -> str | None:
    for index, name in names.items():
        values = snapshot["terms"].get(index, [snapshot["variables"][index]])
        if not all(is_finite(each) for each in values if each is not None):
            return name
    return None


def describe(runner: Runner) -> list[str]:
    """What makes two models the same one. Names are left out: Keras numbers them by order of creation."""
    inventory = runner.state.inventory
    lines = []
    for layer in inventory.layers:
        activation = getattr(getattr(layer, "activation", None), "__name__", None)
        lines.append(f"a {type(layer).__name__} layer" + f" with {activation}" * bool(activation))
    lines += [f"a {type(optimizer).__name__} optimizer" for optimizer in inventory.optimizers]
    variables = (entry.variable for entry in inventory.entries)
    return lines + [f"a {each.dtype.name} variable of shape {lengths_of(each)}" for each in variables]


def require_same_model(runner: Runner, snapshot: dict[str, Any], folder: Path) -> None:
    for saved, now in itertools.zip_longest(snapshot["model"], describe(runner), fillvalue="nothing"):
        if saved != now:
            raise ValueError(
                f"{folder} holds checkpoints of a different model, optimizer or metrics: they have {saved} "
                f"where this one has {now}. Pass another checkpoint_dir, or remove that one."
            )
