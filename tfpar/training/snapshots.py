"""The engine's state as plain data, in a form that fits any backend and number of workers."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from tfpar.data.shares import Layout
from tfpar.engine.inventory import Kind
from tfpar.engine.logs import Tally
from tfpar.engine.runner import Runner
from tfpar.engine.state import LOCAL_KINDS


def take(runner: Runner, tally: Tally | None) -> dict[str, Any]:
    """All workers call it; only the chief's result is whole. With a `tally`, a pass is under way.

    Each replica's own part is kept, since combining and splitting them again would round differently.
    """
    job, state = runner.job, runner.state
    local = state.indices(LOCAL_KINDS)
    if tally is None and not job.is_chief:
        return {}
    parts = [state.read(local)] if tally is None else state.parts(local)
    tallies = tally and job._exchange("the tally", dataclasses.asdict(tally))
    if not job.is_chief:
        return {}
    return {
        "model": describe(runner),
        "shared": state.read(state.indices({Kind.SHARED})),
        "parts": parts,
        "tallies": tallies,
        "xla": runner.tuner.xla if runner.tuner.settled else None,
        "micro_batch_size": runner.tuner.piece_rows,
    }


def restore(runner: Runner, snapshot: dict[str, Any], resuming: bool = True) -> Tally | None:
    """Sets every variable. If the snapshot was taken within a pass and that is resumed, returns its tally."""
    job, state, layout = runner.job, runner.state, Layout.of(runner.job)
    local, parts, tallies = state.indices(LOCAL_KINDS), snapshot["parts"], snapshot["tallies"]
    state.write(state.indices({Kind.SHARED}), snapshot["shared"])
    state.write(local, state.combine(local, parts, tallies[0]["rows"]) if tallies else parts[0])
    state.agree()
    runner.tuner.adopt(snapshot["xla"], snapshot.get("micro_batch_size"))
    if not (tallies and resuming):
        return None
    if len(parts) == layout.count:
        for index, replica in enumerate(layout.local):
            state.write(local, parts[replica], index)
        rows = tallies[0]["rows"]
    else:
        state.split()
        rows = layout.rows(tallies[0]["rows"].sum())
    sums, last = (np.array([each[name] for each in tallies]) for name in ("sums", "last"))
    if len(tallies) != job.num_workers:  # the chief takes over all of them
        sums, last = (np.outer(np.arange(job.num_workers) == 0, each.sum(0)) for each in (sums, last))
    return Tally(np.array(rows, np.int64), tallies[0]["steps"], sums[job.rank], last[job.rank])


def describe(runner: Runner) -> list[str]:
    """What makes two models the same one. Names are left out: Keras numbers them by order of creation."""
    inventory = runner.state.inventory
    lines = []
    for layer in inventory.layers:
        activation = getattr(getattr(layer, "activation", None), "__name__", None)
        lines.append(f"a {type(layer).__name__} layer" + f" with {activation}" * bool(activation))
    lines += [f"a {type(optimizer).__name__} optimizer" for optimizer in inventory.optimizers]
    for entry in inventory.entries:
        variable = entry.variable
        lines.append(f"a {entry.kind.name.lower()} {variable.dtype.name} variable of shape {variable.shape.as_list()}")
    return lines


def require_same_model(runner: Runner, snapshot: dict[str, Any], folder: Path) -> None:
    for saved, now in itertools.zip_longest(snapshot["model"], describe(runner), fillvalue="nothing"):
        if saved != now:
            raise ValueError(
                f"{folder} holds checkpoints of a different model, optimizer or metrics: they have {saved} "
                f"where this one has {now}. Pass another checkpoint_dir, or remove that one."
            )
