"""How far two runs of one step may differ through rounding alone."""

from collections.abc import Iterable

import tensorflow as tf

from tfpar.compiler.ir.graph import FRACTION_BITS

ERRORS = {dtype: 2.0 ** -(bits + 1) for dtype, bits in FRACTION_BITS.items()}  # relative
_LEAST_ERROR = 1e-6  # float32's, after long sums
_LEAST_TOLERANCE, _TOLERATED_ROUNDINGS = 1e-3, 8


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
