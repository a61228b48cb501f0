"""What a step returns, and its totals over a pass."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf


@dataclasses.dataclass
class Totals:
    """One pass so far. It is the same on all workers."""

    steps: int = 0
    rows: int = 0
    sums: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))  # of the scalars, weighted by rows
    last: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))
    outputs: list[Any] = dataclasses.field(default_factory=list)  # of each step, where all are kept
    logs: Any = None  # once the pass has ended: what its last step returned

    def add(self, rows: int, scalars: np.ndarray) -> None:
        self.steps, self.rows, self.last = self.steps + 1, self.rows + rows, scalars
        self.sums = self.sums + rows * scalars


class Logs:
    """The form of a return value, of which only the numbers count."""

    def __init__(self, value: Any) -> None:
        self._template = tf.nest.map_structure(lambda _: None, value)
        leaves = tf.nest.flatten(value)
        self._positions = [index for index, leaf in enumerate(leaves) if _is_numeric(leaf)]
        self.tensors = [tf.convert_to_tensor(leaves[index]) for index in self._positions]
        self.names = set(self._template) if isinstance(self._template, dict) else set()

    def pack(self, numbers: Sequence[Any]) -> Any:
        """The return value with these in the place of `tensors`. None is left out."""
        found = dict(zip(self._positions, numbers, strict=True))
        value = tf.nest.pack_sequence_as(
            self._template, list(map(found.get, range(len(tf.nest.flatten(self._template)))))
        )
        if isinstance(value, dict):
            return {name: each for name, each in value.items() if each is not None}
        return {} if value is None else value


def as_vector(scalars: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.stack([tf.cast(each, tf.float64) for each in scalars] or [tf.zeros([], tf.float64)])


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, tf.Tensor | tf.Variable | keras.Variable):
        return tf.as_dtype(leaf.dtype).is_numeric or tf.as_dtype(leaf.dtype).is_bool
    return isinstance(leaf, numbers.Real)
