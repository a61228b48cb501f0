"""The engine's state as plain data, in a form that fits any backend and number of workers."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from tfpar.engine.results import Totals
from tfpar.engine.runner import Runner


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
        "variables": [None if index in partial else state.read([index])[0] for index in range(count)],
        "terms": partial,
        "totals": totals and {name: getattr(totals, name) for name in ("steps", "rows", "sums")},
        "xla": runner.tuner.xla if runner.tuner.settled else None,
        "micro_batch_size": runner.tuner.piece_rows,
    }


def restore(runner: Runner, snapshot: dict[str, Any], resuming: bool = True) -> Totals | None:
    """Sets every variable. If the snapshot was taken within a pass and that is resumed, returns its totals."""
    state, terms = runner.state, snapshot["terms"]
    sums = {index: np.sum(each, axis=0, dtype=each[0].dtype) for index, each in terms.items()}
    values = [sums.get(index, value) for index, value in enumerate(snapshot["variables"])]
    state.write(range(len(values)), values)
    state.agree()
    runner.tuner.adopt(snapshot["xla"], snapshot["micro_batch_size"])
    if not (snapshot["totals"] and resuming):
        return None
    by_replica = [list(each) for each in zip(*terms.values(), strict=True)]
    if len(by_replica) == runner.job.num_replicas:
        state.set_terms(list(terms), by_replica)
    totals = snapshot["totals"]
    return Totals(totals["steps"], totals["rows"], totals["sums"] if runner.work.returns == "means" else np.zeros(1))


def describe(runner: Runner) -> list[str]:
    """What makes two models the same one. Names are left out: Keras numbers them by order of creation."""
    inventory = runner.state.inventory
    lines = []
    for layer in inventory.layers:
        activation = getattr(getattr(layer, "activation", None), "__name__", None)
        lines.append(f"a {type(layer).__name__} layer" + f" with {activation}" * bool(activation))
    lines += [f"a {type(optimizer).__name__} optimizer" for optimizer in inventory.optimizers]
    variables = (entry.variable for entry in inventory.entries)
    return lines + [f"a {each.dtype.name} variable of shape {each.shape.as_list()}" for each in variables]


def require_same_model(runner: Runner, snapshot: dict[str, Any], folder: Path) -> None:
    for saved, now in itertools.zip_longest(snapshot["model"], describe(runner), fillvalue="nothing"):
        if saved != now:
            raise ValueError(
                f"{folder} holds checkpoints of a different model, optimizer or metrics: they have {saved} "
                f"where this one has {now}. Pass another checkpoint_dir, or remove that one."
            )
