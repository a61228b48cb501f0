"""Whether two compile configs of a step compute the same, judged by one step of each from the same state.

No fixed tolerance tells that: Adam turns a gradient that is nothing but rounding into a full update. So where they
differ, the trusted one runs again from weights that are off by one rounding, which shows each variable's noise.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfpar.backends.communicator import Communicator
from tfpar.compiler.ir.graph import FRACTION_BITS
from tfpar.data.batch_shards import BatchShards
from tfpar.runtime.program import Program
from tfpar.runtime.step import DistributedStep
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.state import State

_WIDTH = 4093  # a prime, so that rows which change places do not land on each other
_NOISE_MARGIN = 4
_DROWNED = 0.3  # noise over change, from which a variable tells nothing
_MOST_PROBES = 6
_GROWTH = 6  # of each pair of probes. One rounding may flip a ReLU that few other roundings of that size do.
ERRORS = {dtype: 2.0 ** -(bits + 1) for dtype, bits in FRACTION_BITS.items()}  # relative
_LEAST_ERROR = 1e-6  # float32's, after long sums
_LEAST_TOLERANCE, _TOLERATED_ROUNDINGS = 1e-3, 8


class _Sketch(NamedTuple):
    """An array that is folded to a few thousand sums. That keeps distances, and needs no copy of a large model."""

    shape: tuple[int, ...]
    sums: np.ndarray
    floor: float  # the distance that storing the elements explains


def give_same_result(job: Communicator, state: State, trusted: Program, other: Program, shards: BatchShards) -> bool:
    """All workers call it together, and get the same answer. The variables are put back."""
    step = trusted.step
    held = [sharding.local_variables(job, each, axis) for each, axis in step.compilation.axes]
    weights = [own for own, (each, _) in zip(held, step.compilation.axes, strict=True) if each.trainable]
    error = _rounding(step)

    def variables() -> list[_Sketch]:
        return [_sketch(each.value()) for own in held for each in own]

    def outcome(program: Program, probe: int | None = None) -> list[_Sketch]:
        with state.undoing():
            if probe is not None:
                size = max(error, _LEAST_ERROR * _GROWTH ** (probe // 2))
                _disturb(weights, size * (-1) ** probe, seed=probe // 2)
            result = program.wait_for(shards)
            logs = result if step.keeps_outputs else step.logs(np.asarray(result).tolist())
            return [*variables(), *map(_sketch, tf.nest.flatten(logs, expand_composites=True))]

    before, expected, actual = variables(), outcome(trusted), outcome(other)
    changes = np.array([_length(each.sums) for each in expected])
    for index, old in enumerate(before):
        if old.shape == expected[index].shape:
            changes[index] = _length(expected[index].sums, old.sums)
    distances, noise = np.array([*map(_distance, expected, actual)]), np.zeros(len(expected))
    allowed = tolerance_of(error) * changes + [each.floor for each in expected]
    for probe in range(_MOST_PROBES + 1):
        is_drowned = (noise > _DROWNED * changes) & np.isfinite(distances)
        differs = bool(np.any((distances > allowed + _NOISE_MARGIN * noise) & ~is_drowned))
        if not any(job.exchange("the results of a trial", differs)):
            return True
        if probe < _MOST_PROBES:
            found = np.array([*map(_distance, expected, outcome(trusted, probe))])
            noise = np.maximum(noise, np.where(np.isfinite(found), found, 0))
    return False


def _rounding(step: DistributedStep) -> float:
    """The relative error of the coarsest type in which the step computes or sends."""
    types = {value.dtype for node in step.graphs.step.walk() for value in node.outputs}
    types |= {tf.as_dtype(name)} if (name := step.graphs.options.compression) else set()
    has_tf32 = not step.graphs.target.is_on_cpu and tf.config.experimental.tensor_float_32_execution_enabled()
    return coarsest(types, has_tf32)[1]


def _disturb(weights: list[list[tf.Variable]], size: float, seed: int) -> None:
    factors = 1 + size * np.random.default_rng(seed).standard_normal(_WIDTH, np.float32)
    for variable in (each for own in weights for each in own if each.dtype.is_floating):
        value = np.asarray(variable.value())
        variable.assign(np.asarray(value * np.resize(factors, value.shape), value.dtype))


def _sketch(value: object) -> _Sketch:
    array = np.asarray(value)
    if array.dtype.kind in "OSU":  # XLA does not compute text
        return _Sketch(array.shape, np.zeros(0), 0.0)
    flat = array.reshape(-1).view(array.real.dtype) if array.dtype.kind == "c" else array.reshape(-1)
    folded = flat.size - flat.size % _WIDTH
    with np.errstate(invalid="ignore", over="ignore"):
        sums = flat[:folded].reshape(-1, _WIDTH).sum(0, np.float64)
        sums[: flat.size - folded] += flat[folded:].astype(np.float64)
    return _Sketch(array.shape, sums, 4 * ERRORS.get(tf.as_dtype(flat.dtype), 0.0) * _length(sums))


def _distance(first: _Sketch, second: _Sketch) -> float:
    if first.shape != second.shape or not np.array_equal(np.isfinite(first.sums), np.isfinite(second.sums)):
        return np.inf
    return _length(first.sums, second.sums)


def _length(vector: np.ndarray, origin: np.ndarray | float = 0.0) -> float:
    """Of the finite elements."""
    with np.errstate(invalid="ignore", over="ignore"):
        vector = vector - origin
        return float(np.linalg.norm(vector[np.isfinite(vector)]))


def coarsest(types: Iterable[tf.DType], has_tf32: bool) -> tuple[str, float]:
    """The name of the coarsest float type among these, and the relative error of rounding to it."""
    errors = {each.name: ERRORS[each] for each in (tf.float32, *types) if each in ERRORS}
    if has_tf32:
        errors["TF32"] = ERRORS[tf.float16]
    name = max(errors, key=errors.__getitem__)
    return name, max(_LEAST_ERROR, errors[name])


def tolerance_of(error: float) -> float:
    """The fraction of a step's change by which two runs may differ."""
    return max(_LEAST_TOLERANCE, _TOLERATED_ROUNDINGS * error)
