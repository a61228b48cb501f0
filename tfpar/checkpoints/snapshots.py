"""A run's variables and state as plain data, which fits any backend and number of workers.

Each worker writes and reads its own weight shards, so with those all workers must see the folder.
"""

import functools
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import tensorflow as tf

from tfpar.backends.communicator import Communicator
from tfpar.backends.streaming import broadcast_arrays
from tfpar.checkpoints import files
from tfpar.options import Xla
from tfpar.runtime.driver import Driver, RunState
from tfpar.runtime.program import CompileConfig
from tfpar.runtime.results import Totals
from tfpar.runtime.runner import Runner, SeenShapes
from tfpar.runtime.variables import derived, sharding
from tfpar.runtime.variables.inventory import Inventory, is_finite, lengths_of, storage, variables_of


class Snapshot(TypedDict):
    """A checkpoint's "engine" entry. The keys belong to the stored format. Arrays may still be in their files."""

    model: list[str]
    variables: list[Any]  # None for a partial one, and for one in a file of shards until that is read
    frozen: dict[str, Any] | None  # what `frozen.py` lists
    terms: dict[int, list[Any]]  # each replica's partial sum, by the variable's index
    totals: dict[str, Any] | None  # within an epoch
    xla: Xla | None
    micro_batch_size: int | None
    shapes: SeenShapes | None


def take(driver: Driver, totals: Totals | None, frozen: dict[str, Any] | None) -> Snapshot | None:
    """All workers call it, and the chief gets the result. With `totals`, an epoch is under way.

    Partial sums are kept as they are, since adding them up and splitting them again would round differently.
    """
    state, count = driver.runner.state, len(driver.runner.state.inventory.entries)
    sums = state.partial_sums() if state.partial else []
    if not driver.runner.job.is_chief:
        return None
    run = driver.snapshot()
    partial = {index: [each[place] for each in sums] for place, index in enumerate(state.partial) if index < count}
    elsewhere = {*partial, *(frozen["axes"] if frozen else ()), *filter(state.is_sharded, range(count))}
    return {
        "model": _describe(driver.runner),
        "variables": [None if index in elsewhere else state.read([index])[0] for index in range(count)],
        "frozen": frozen,
        "terms": partial,
        "totals": {"steps": totals.steps, "rows": totals.rows, "sums": totals.sums} if totals else None,
        "xla": run.config.xla if run.config else None,
        "micro_batch_size": run.micro_batch_rows,
        "shapes": run.shapes,
    }


def run_state(snapshot: Snapshot, has_same_data: bool) -> RunState:
    config = CompileConfig(snapshot["xla"]) if snapshot["xla"] else None
    return RunState(snapshot["shapes"] if has_same_data else None, config, snapshot["micro_batch_size"])


def restore(runner: Runner, snapshot: Snapshot) -> None:
    """Sets every variable, reading one at a time. One that is sharded now may have been saved in any placement."""
    for index, entry in enumerate(runner.state.inventory.entries):
        if sharding.is_sharded(entry.variable) and _is_stored(snapshot, index):
            arrays, axis = _summands(snapshot, index), sharding.axis_of(entry.variable)
            axis = getattr(arrays[0], "axis", None) if axis is None else axis
            sharding.fill(runner.job, entry.variable, axis, functools.partial(_summed_rows, arrays))
    _write(runner, snapshot, range(len(snapshot["variables"])))
    derived.follow_shards(runner.job, runner.state.inventory)


def _summands(snapshot: Snapshot, index: int) -> list[Any]:
    """The arrays whose sum is a variable's value."""
    return snapshot["terms"].get(index, [snapshot["variables"][index]])


def _is_stored(snapshot: Snapshot, index: int) -> bool:
    """All are, but frozen weights whose file is damaged."""
    return _summands(snapshot, index)[0] is not None


def _summed_rows(arrays: list[Any], start: int, stop: int) -> np.ndarray:
    return sum((each[start:stop] for each in arrays[1:]), arrays[0][start:stop])


def restore_derived(runner: Runner, snapshot: Snapshot) -> None:
    """Sets only the variables from which layers derive constants, so that the step can be traced as it was."""
    state = runner.state
    sources = {id(each) for layer in filter(derived.derives, state.inventory.layers) for each in variables_of(layer)}
    indices = [index for index, entry in enumerate(state.inventory.entries) if id(entry.variable) in sources]
    if indices:
        _write(runner, snapshot, indices)


def _write(runner: Runner, snapshot: Snapshot, indices: Iterable[int]) -> None:
    state = runner.state
    if runner.job.is_chief:
        with derived.following(runner.job, state.inventory):
            for index in (each for each in indices if not state.is_sharded(each) and _is_stored(snapshot, each)):
                state.write([index], [functools.reduce(np.add, map(np.asarray, _summands(snapshot, index)))])
    state.sync()


def resume_epoch(runner: Runner, snapshot: Snapshot) -> Totals | None:
    """After `restore`. None unless the snapshot was taken within an epoch."""
    partial, totals = snapshot["terms"], snapshot["totals"]
    if not totals:
        return None
    if partial and all(len(each) == runner.job.num_replicas for each in partial.values()):
        runner.state.set_partial_sums(list(partial), fetched(runner.job, [*itertools.chain(*partial.values())]))
    sums = totals["sums"] if runner.step_spec.returns == "means" else np.zeros(1)
    return Totals(totals["steps"], totals["rows"], sums)


def fetched(job: Communicator, arrays: Sequence[np.ndarray | files.StoredArray]) -> Iterator[np.ndarray]:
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


def first_not_finite(snapshot: Snapshot, names: dict[int, str]) -> str | None:
    for index, name in names.items():
        if not all(is_finite(each) for each in _summands(snapshot, index) if each is not None):
            return name
    return None


def _describe(runner: Runner) -> list[str]:
    """What makes two models the same one. Names are left out: Keras numbers them by order of creation."""
    inventory = runner.state.inventory
    lines = []
    for layer in inventory.layers:
        activation = getattr(getattr(layer, "activation", None), "__name__", None)
        lines.append(f"a {type(layer).__name__} layer" + f" with {activation}" * bool(activation))
    lines += [f"a {type(optimizer).__name__} optimizer" for optimizer in inventory.optimizers]
    variables = (entry.variable for entry in inventory.entries)
    return lines + [f"a {each.dtype.name} variable of shape {lengths_of(each)}" for each in variables]


def require_same_model(runner: Runner, snapshot: Snapshot, folder: Path) -> None:
    for saved, now in itertools.zip_longest(snapshot["model"], _describe(runner), fillvalue="nothing"):
        if saved != now:
            raise ValueError(
                f"{folder} holds checkpoints of a different model, optimizer or metrics: they have {saved} "
                f"where this one has {now}. Pass another checkpoint_dir, or remove that one."
            )


def may_have_shards(runner: Runner) -> bool:
    lasting = (sharding.stays_sharded(entry.variable) for entry in Inventory(runner.step_spec.roots).entries)
    return runner.job.num_workers > 1 and (bool(runner.step_spec.options.shard) or any(lasting))


def require_shared(job: Communicator, folder: Path) -> None:
    probe = folder / job.broadcast(f"probe-{secrets.token_hex(4)}")
    if job.is_chief:
        probe.write_bytes(b"")
    job.exchange("the probe of the folder", None)
    is_seen = job.exchange("who sees the folder", probe.exists())
    if job.is_chief:
        probe.unlink()
    if not all(is_seen):
        raise ValueError(
            f"Rank {is_seen.index(False)} does not see the chief's {folder}. With sharded weights every worker "
            "writes its own shards, so pass a checkpoint_dir on a disk that all of them share."
        )


def sharded_variables(runner: Runner, frozen: dict[str, Any] | None) -> dict[int, tf.Variable]:
    """Those of which each checkpoint needs the shards, by index."""
    entries, left_out = enumerate(runner.state.inventory.entries), frozen["axes"] if frozen else ()
    return {i: entry.variable for i, entry in entries if sharding.is_sharded(entry.variable) and i not in left_out}


def write_shards(
    job: Communicator,
    variables: dict[int, tf.Variable],
    home: Path,
    new_folder: Callable[[], str],
    watched: dict[int, str],
) -> tuple[dict[str, Any], str | None]:
    """What a checkpoint must list of these variables' files, and what went wrong on any worker.

    A replicated variable is one shard, which the chief writes. Training waits for all this, because a copy to write
    from would take the memory that sharding is meant to save.
    """
    sharding.give_memory(job, variables.values())
    writers = job.num_workers if any(map(sharding.is_sharded, variables.values())) else 1
    held = {i: sharding.local_shards(v) if sharding.is_sharded(v) else [v] * job.is_chief for i, v in variables.items()}
    own = {index: [np.asarray(shard.value()) for shard in shards] for index, shards in held.items()}
    broken = (watched[index] for index in own if index in watched and not all(map(is_finite, own[index])))
    name, problem = None, next((f"{each} is not finite" for each in broken), None)
    try:
        name = new_folder() if job.is_chief else None
    except OSError as error:
        problem = str(error)
    name = job.broadcast(name)
    try:
        if name and not problem and job.rank < writers:
            files.write_shards(home / name, job.rank, own)
    except OSError as error:
        problem = f"{error}, on rank {job.rank}"
    axes = {index: sharding.axis_of(each) or 0 for index, each in variables.items()}
    listed = {"folder": name, "workers": writers, "axes": axes, "labelled": True}
    return listed, next(filter(None, job.exchange("the shards of a checkpoint", problem)), None)
