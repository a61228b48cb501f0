"""All that tfpar knows of earlier checkpoint formats: it brings their contents up to the current one."""

import math
import re
from typing import Any

import numpy as np

_VARIABLE_OF_FORMAT_1 = re.compile(r"a (shared|metric|accumulator|average|seed) (\S+ variable of shape .*)")


def upgraded(contents: dict[str, Any], format_number: int) -> dict[str, Any]:
    if format_number == 1 and "engine" in contents:
        contents["engine"] = _engine_from_format_1(contents["engine"])
    if listed := contents.get("engine", {}).get("parts"):
        listed.setdefault("labelled", False)  # the first shard files of format 3 did not name their checkpoint
    return contents


def completed(contents: dict[str, Any]) -> dict[str, Any]:
    """With every entry that a checkpoint has today. One that it lacked is empty or None, which means not known."""
    contents = {"order": {}, "run": {}, "learning rates": []} | contents
    progress: dict[str, object] = {"examples": [], "contents": [], "rates": [], "arguments": {}}
    if contents["kind"] == "fit":
        progress = {"callback settings": None, "compiled in": []}
    return contents | {
        "engine": {"shapes": None, "frozen": None} | contents["engine"],
        "progress": progress | contents["progress"],
        "experiment": contents.get("experiment") or _experiment_of(contents),
    }


def _experiment_of(contents: dict[str, Any]) -> dict[str, object]:
    run = contents["run"]
    steps = (key for key in run if key.startswith(("another step/", "another train_step/")))
    size = contents["data"]["batch size"]
    return {
        "arguments": {} if size is None else {"batch_size": str(size)},
        "code": {f"step/{key.partition('/')[2]}": str(run[key]) for key in steps},
        "settings": {},
        "start": {},
        "step": None,
        "first epoch": math.inf,
        "versions": None,
    }


def _engine_from_format_1(engine: dict[str, Any]) -> dict[str, Any]:
    """Format 1 sorted variables into kinds. It kept each replica's own value of all but the "shared" ones."""
    matches = [_VARIABLE_OF_FORMAT_1.fullmatch(line) for line in engine["model"]]
    shared, by_replica = iter(engine["shared"]), zip(*engine["parts"], strict=True)
    by_worker = engine["tallies"]
    rows = np.asarray(by_worker[0]["rows"]) if by_worker else np.ones(1)
    totals = by_worker and {
        "steps": by_worker[0]["steps"],
        "rows": int(rows.sum()),
        "sums": np.sum([each["sums"] for each in by_worker], axis=0),
    }
    kinds = (match[1] for match in matches if match)
    return {
        "model": [f"a {match[2]}" if match else line for match, line in zip(matches, engine["model"], strict=True)],
        "variables": [next(shared) if kind == "shared" else _combined(kind, next(by_replica), rows) for kind in kinds],
        "terms": {},
        "totals": totals,
        "xla": engine["xla"],
        "micro_batch_size": engine.get("micro_batch_size"),
    }


def _combined(kind: str, saved: tuple[object, ...], rows: np.ndarray) -> np.ndarray:
    values = [np.asarray(each) for each in saved]
    first = values[0]
    if kind == "seed" or (kind == "average" and not rows.sum()):
        return first
    if kind == "average":  # as differences, so that a value nobody changed keeps its bits
        changes = (count / rows.sum() * (value - first) for count, value in zip(rows, values, strict=True))
        return np.asarray(first + sum(changes), first.dtype)
    return np.asarray(np.sum(values, axis=0), first.dtype)
