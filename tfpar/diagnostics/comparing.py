"""Tells a fault from rounding, in what two runs of one step did to each variable.

No fixed tolerance can: under mixed precision, rounding alone may change a deep net's gradients by their own size. So
plain Keras is run again from weights that are off by one rounding, and what that changes is each variable's noise.
"""

import collections
import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.compiler.ir.graph import FRACTION_BITS
from tfpar.diagnostics.verification import Difference
from tfpar.runtime.tuning.agreement import tolerance_of
from tfpar.runtime.variables.inventory import Inventory, storage

_NOISE_MARGIN, _SIZE_NOISE_MARGIN = 3, 4
_DROWNED = 0.3  # noise over size, from which only the sizes of two changes can be compared
_SIZE_TOLERANCE = 0.15
_NEGLIGIBLE = 0.1  # of similar variables' changes; a bias before BatchNorm has a gradient that is nothing but rounding
_FEWEST_PROBES, _MOST_PROBES = 2, 16
_SCALED = 0.6  # a variable counts as checked if a change of this much of the right one would be caught
_AVERAGE = "average"  # the state of `use_ema`, which follows the weight and not its gradient


@dataclasses.dataclass(frozen=True)
class Quantity:
    """A variable, or a number that the step returns."""

    name: str
    owner: str  # the layer, optimizer or metric
    kind: str  # "weights", an optimizer's name for its state such as "momentum", "state" or "logs"
    is_layers: bool = False
    is_learned: bool = False  # a trainable weight, or an optimizer's state for one
    shows_scale: bool = True  # of its gradient; False for a weight with optimizer state, as Adam hides the scale


@dataclasses.dataclass(frozen=True)
class Run:
    """Each quantity's value before and after one step."""

    before: Sequence[np.ndarray]
    after: list[np.ndarray]

    def change(self, index: int) -> np.ndarray:
        before, after = self.before[index], self.after[index]
        if tf.as_dtype(after.dtype).is_integer:
            return np.asarray(np.subtract(after, before), np.float64)
        wide = np.complex128 if after.dtype.kind == "c" else np.float64
        return np.asarray(after.astype(wide) - np.nan_to_num(before.astype(wide), posinf=0, neginf=0))


class _Measure:
    """Lengths of changes, as vectors. Differences of up to `floor` in an element are those of storing its value."""

    def __init__(self, quantity: Quantity, expected: np.ndarray, actual: np.ndarray, floor: float) -> None:
        self.quantity, self.count = quantity, max(1, expected.size)
        self.is_broken = expected.shape != actual.shape or bool((np.isfinite(expected) != np.isfinite(actual)).any())
        self.size, self.actual_size = _length(expected), _length(actual)
        self.distance, self.excess = (
            math.inf if self.is_broken else _length(_beyond(each, actual, expected)) for each in (0, floor)
        )
        self.scaled_excess = _length(_beyond(floor, _SCALED * expected, expected))
        self.noise = self.size_noise = self.typical = 0.0

    def add_probe(self, expected: np.ndarray, probe: np.ndarray) -> None:
        if expected.shape == probe.shape and np.array_equal(np.isfinite(expected), np.isfinite(probe)):
            self.noise = max(self.noise, _length(_beyond(0, probe, expected)))
            self.size_noise = max(self.size_noise, abs(_length(probe) - self.size))

    @property
    def is_drowned(self) -> bool:
        return self.noise >= _DROWNED * self.size and (self.size > 0 or self.quantity.is_learned)

    def differs(self, tolerance: float) -> bool:
        return self.is_broken or self._exceeds(self.excess, self.actual_size, tolerance)

    def is_checked(self, tolerance: float) -> bool:
        return self._exceeds(self.scaled_excess, _SCALED * self.size, tolerance)

    def as_difference(self) -> Difference:
        quantity = self.quantity
        distance, ratio = (each / self.size if self.size else math.inf for each in (self.distance, self.actual_size))
        return Difference(quantity.name, quantity.owner if quantity.is_layers else None, distance, ratio)

    def _exceeds(self, distance: float, size: float, tolerance: float) -> bool:
        if not self.is_drowned and distance > tolerance * self.size + _NOISE_MARGIN * self.noise:
            return True
        has_size = self.quantity.shows_scale and max(size, self.size) >= _NEGLIGIBLE * self.typical * self.count**0.5
        gap = min(abs(size - self.size), distance)
        return has_size and gap > _SIZE_TOLERANCE * self.size + _SIZE_NOISE_MARGIN * self.size_noise


@dataclasses.dataclass(frozen=True)
class Verdict:
    differences: list[Difference]
    largest: Difference | None  # of those in which a fault would have been caught
    checked: set[str]  # the owners of the learned quantities in which a wrong scale would have been caught
    learning: set[str]  # those of all that Keras has changed


def compare(quantities: Sequence[Quantity], keras: Run, ours: Run, probes: Iterable[Run], rounding: float) -> Verdict:
    """`probes` are runs of plain Keras that differ from `keras` by errors of about `rounding`.

    Where rounding has turned a ReLU or a sign between `keras` and `ours`, it is then likely to turn it in a probe too.
    """
    tolerance, floors = tolerance_of(rounding), _floors(quantities, keras)
    measures = [_Measure(each, keras.change(i), ours.change(i), floors[i]) for i, each in enumerate(quantities)]
    _note_typical(measures)
    for count, probe in enumerate(itertools.islice(probes, _MOST_PROBES), 1):
        for index, measure in enumerate(measures):
            measure.add_probe(keras.change(index), probe.change(index))
        if count >= _FEWEST_PROBES and not any(each.differs(tolerance) and not each.is_broken for each in measures):
            break
    checked = [each for each in measures if each.quantity.shows_scale and each.is_checked(tolerance)]
    return Verdict(
        [each.as_difference() for each in measures if each.differs(tolerance)],
        max((each.as_difference() for each in checked), key=lambda each: each.distance, default=None),
        {each.quantity.owner for each in checked if each.quantity.is_learned},
        {each.quantity.owner for each in measures if each.quantity.is_learned and each.size},
    )


def _floors(quantities: Sequence[Quantity], run: Run) -> list[float]:
    """The last two bits of the largest value among an owner's variables of one kind."""
    largest: dict[tuple[str, str], float] = collections.defaultdict(float)
    for quantity, value in zip(quantities, run.after, strict=True):
        if _spacing(value):
            key = quantity.owner, quantity.kind
            largest[key] = max(largest[key], float(np.abs(value[np.isfinite(value)]).max(initial=0)))
    return [2 * _spacing(v) * largest[each.owner, each.kind] for each, v in zip(quantities, run.after, strict=True)]


def _spacing(value: np.ndarray) -> float:
    dtype = tf.as_dtype(value.dtype).real_dtype
    return 2.0 ** -FRACTION_BITS[dtype] if dtype in FRACTION_BITS else 0.0


def _note_typical(measures: list[_Measure]) -> None:
    """The change of one element: the largest in the same layer, or the median in the model if that is more."""
    by_kind, by_owner = collections.defaultdict(list), collections.defaultdict(list)
    for each in measures:
        by_kind[each.quantity.kind].append(each.size / each.count**0.5)
        by_owner[each.quantity.owner, each.quantity.kind].append(each.size / each.count**0.5)
    medians = {kind: statistics.median(sizes) for kind, sizes in by_kind.items()}
    for each in measures:
        each.typical = max(medians[each.quantity.kind], *by_owner[each.quantity.owner, each.quantity.kind])


def _beyond(floor: float, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.maximum(np.abs(first - second) - floor, 0))


def _length(values: np.ndarray) -> float:
    values = np.asarray(values)
    return float(np.linalg.norm(values[np.isfinite(values)]))


def describe(variables: Sequence[tf.Variable], inventory: Inventory, root: str | None) -> list[Quantity]:
    """`root` is the name of the step's only model, which is left out of the layers' names."""
    paths = {id(entry.variable): entry.name for entry in inventory.entries}
    of_layers = {id(storage(each)) for layer in inventory.layers for each in layer.variables}
    of_metrics = {id(storage(each)) for metric in inventory.metrics for each in metric.variables}
    trained = {id(storage(each)) for layer in inventory.layers for each in layer.trainable_weights}
    trained |= {id(storage(each)) for each in _private.trained_by(inventory.optimizers)}
    of_optimizers = {id(storage(each)): each for optimizer in inventory.optimizers for each in optimizer.variables}
    weights = {id(each): paths[id(each)] for each in variables if id(each) in trained and each.dtype.is_floating}
    by_prefix = {path.replace("/", "_").replace(":", "_"): path for path in weights.values()}
    slots = {key: slot for key, each in of_optimizers.items() if (slot := _slot(each, by_prefix))}
    with_slots = {path for path, kind in slots.values() if kind != _AVERAGE}

    def described(key: int) -> Quantity:
        path, kind = slots.get(key) or (paths[key], "weights" if key in weights else "state")
        name = path.removeprefix(f"{root}/")
        owner = name.rpartition("/")[0] or name
        if key in slots:
            name = f"{name}'s {kind}"
            return Quantity(name, owner, kind, is_layers=True, is_learned=True, shows_scale=kind != _AVERAGE)
        is_layers = key in weights or (key in of_layers and key not in of_metrics)
        return Quantity(name, owner, kind, is_layers, key in weights, shows_scale=path not in with_slots)

    return [described(id(each)) for each in variables]


def _slot(variable: keras.Variable, by_prefix: dict[str, str]) -> tuple[str, str] | None:
    """The weight and the kind of an optimizer's state, which Keras names as in "dense_kernel_momentum"."""
    prefix = variable.name
    while prefix := prefix.rpartition("_")[0]:
        if prefix in by_prefix:
            return by_prefix[prefix], variable.name[len(prefix) + 1 :]
    return None
