"""The variables in parts of a checkpoint. Each worker writes and reads its own, so all must see the folder."""

import secrets
from pathlib import Path
from typing import Any

import numpy as np

from tfpar.backends.communicator import Communicator
from tfpar.checkpoints import files
from tfpar.runtime.runner import Runner
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.inventory import Inventory, is_finite


def may_have_shards(runner: Runner) -> bool:
    lasting = (sharding.is_lasting(entry.variable) for entry in Inventory(runner.step_spec.roots).entries)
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
            f"Rank {is_seen.index(False)} does not see the chief's {folder}. With variables in parts every worker "
            "writes its own, so pass a checkpoint_dir on a disk that all of them share."
        )


def write(runner: Runner, folder: files.Folder, watched: dict[int, str]) -> tuple[dict[str, Any] | None, str | None]:
    """What the checkpoint must list of them, if there are any; and what went wrong on any worker.

    Training waits for it, because a copy to write from would take the memory that parts are meant to save.
    """
    job, entries = runner.job, enumerate(runner.state.inventory.entries)
    variables = {index: entry.variable for index, entry in entries if sharding.is_sharded(entry.variable)}
    if not variables:
        return None, None
    sharding.arrange(
        job, [(each, sharding.longest_axis(each.shape)) for each in variables.values() if not sharding.own(each)]
    )
    own = {index: [np.asarray(part.value()) for part in sharding.own(each)] for index, each in variables.items()}
    problem = next(
        (f"{watched[i]} is not finite" for i in own if i in watched and not all(map(is_finite, own[i]))), None
    )
    name = None
    try:
        name = folder.new_shards() if job.is_chief else None
    except OSError as error:
        problem = str(error)
    name = job.broadcast(name)
    try:
        if name and not problem:
            files.write_shards(folder.path / name, job.rank, own)
    except OSError as error:
        problem = f"{error}, on rank {job.rank}"
    axes = {index: sharding.axis_of(each) for index, each in variables.items()}
    listed = {"folder": name, "workers": job.num_workers, "axes": axes, "labelled": True}
    return listed, next(filter(None, job.exchange("the parts of a checkpoint", problem)), None)


def restore(runner: Runner, snapshot: dict[str, Any]) -> None:
    """Sets the variables that are in parts now, however they were saved."""
    for index, entry in enumerate(runner.state.inventory.entries):
        if sharding.is_sharded(entry.variable):
            terms = snapshot["terms"].get(index, [snapshot["variables"][index]])
            axis = sharding.axis_of(entry.variable)
            axis = getattr(terms[0], "axis", None) if axis is None else axis
            sharding.fill(runner.job, entry.variable, axis, _sum_of(terms))


def _sum_of(terms: list[Any]) -> sharding.Rows:
    return lambda start, stop: sum((term[start:stop] for term in terms[1:]), terms[0][start:stop])
