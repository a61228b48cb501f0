"""Compares what two programs did to the variables, from summaries that are small enough to export."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from replay import cases
from replay.archive import Summary, Variable

_PROJECTIONS = 251  # a prime, so that they do not line up with a matrix's columns
_LOGS = "logs/"


class Tolerance(NamedTuple):
    """Relative errors. A gradient that is 0.6 of the right one has an error of 0.4."""

    update: float
    logs: float


FLOAT32, TF32, BFLOAT16 = Tolerance(0.05, 1e-5), Tolerance(0.15, 1e-3), Tolerance(0.3, 1e-2)
OTHER_MASKS = Tolerance(0.2, 1e-2)


class Difference(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def is_allowed(self) -> bool:
        return self.error <= self.limit  # not for NaN


def summary_of(variables: Sequence[Variable], read: Callable[[str], np.ndarray], logs: Mapping[str, float]) -> Summary:
    """The logs, and projections of each variable's change. Those keep norms and distances to about 5%."""
    compared = (each for each in variables if each.owner != "metrics")  # a replica holds only a partial sum of those
    changes = {each.name: _projected(read(each.name) - each.initial()) for each in compared}
    return changes | {_LOGS + name: np.array([value]) for name, value in logs.items()}


def _projected(values: np.ndarray) -> np.ndarray:
    rows = np.pad(values.reshape(-1), (0, -values.size % _PROJECTIONS)).reshape(-1, _PROJECTIONS)
    return (np.sign(cases.noise([len(rows)], (3,))) @ rows).astype(np.float32)


def differences(variables: Sequence[Variable], got: Summary, wanted: Summary, tolerance: Tolerance) -> list[Difference]:
    by_name, found = {each.name: each for each in variables}, []
    for name, expected in wanted.items():
        size, distance, variable = _norm(expected), _norm(got[name] - expected), by_name.get(name)
        if variable is None:
            found.append(Difference(name, distance / size, tolerance.logs))
        elif variable.dtype != "float32":
            found.append(Difference(name, distance, 0))
        else:  # an update cannot be seen more finely than its variable is rounded
            rounding = 2**-23 * np.hypot(variable.center, variable.spread) * np.sqrt(np.prod(variable.shape))
            error = np.maximum(distance - rounding, 0) / max(size, np.finfo(np.float32).tiny)
            power = 2 if "velocity" in name else 1  # Adam's holds squares, whose errors are twice as large
            found.append(Difference(name, float(error), power * tolerance.update))
    return found


def differences_with_other_masks(variables: Sequence[Variable], got: Summary, wanted: Summary) -> list[Difference]:
    """Other dropout masks give an update that points elsewhere, so only its size over all weights can be compared."""
    weights = [each.name for each in variables if each.owner == "model" and each.dtype == "float32"]
    sizes = [_norm(np.concatenate([summary[name] for name in weights])) for summary in (got, wanted)]
    logs = {name: value for name, value in wanted.items() if name.startswith(_LOGS)}
    size = Difference("the update's size", abs(sizes[0] / sizes[1] - 1), OTHER_MASKS.update)
    return [size, *differences(variables, got, logs, OTHER_MASKS)]


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values.astype(np.float64)))
