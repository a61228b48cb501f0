"""What a step returns: packed into one vector inside the graph, and added up over a pass."""

import dataclasses
import numbers
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar.engine.replica import Replica, times


@dataclasses.dataclass
class Tally:
    """One pass so far. The vectors hold this worker's part; `rows` is the same on all workers."""

    rows: np.ndarray  # by replica
    steps: int = 0
    sums: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))  # weighted by rows
    last: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))


class Returned:
    """The form of a step's return value, learnt from one call."""

    def __init__(self, replica: Replica, value: Any, read_metrics: bool) -> None:
        """With `read_metrics`, a metric's result is read from the metric when needed, not in every step."""
        self._template = tf.nest.map_structure(lambda _: None, value)
        self._origins: list[int | tuple[Any, int] | None] = []
        scalars: list[tf.Tensor] = []
        for leaf in tf.nest.flatten(value):
            if read_metrics and id(leaf) in replica.metric_results:
                self._origins.append(replica.metric_results[id(leaf)][1:])
            elif _is_scalar(leaf):
                self._origins.append(len(scalars))
                scalars.append(tf.cast(tf.convert_to_tensor(leaf), tf.float64))
            else:
                self._origins.append(None)
        self.vector = times(tf.stack(scalars or [tf.zeros([], tf.float64)]), replica.weight)

    def unpack(self, vector: np.ndarray) -> Any:
        """The step's return value with `vector`'s numbers in it. What is not a scalar is left out."""

        def leaf(origin: int | tuple[Any, int] | None) -> Any:
            if isinstance(origin, tuple):
                return tf.nest.flatten(origin[0].result())[origin[1]]
            return None if origin is None else float(vector[origin])

        value = tf.nest.pack_sequence_as(self._template, [leaf(origin) for origin in self._origins])
        if isinstance(value, dict):
            return {name: each for name, each in value.items() if each is not None}
        return {} if value is None else value

    @property
    def names(self) -> set[str]:
        return set(self._template) if isinstance(self._template, dict) else set()


def _is_scalar(leaf: Any) -> bool:
    if isinstance(leaf, tf.Tensor | tf.Variable | keras.Variable):
        return leaf.shape.rank == 0 and tf.as_dtype(leaf.dtype) != tf.string
    return isinstance(leaf, numbers.Real)
