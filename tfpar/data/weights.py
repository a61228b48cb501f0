"""`shares=`: how many rows of each batch go to each replica, where they are not to get equally many."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar.backends import devices

_PERIOD = 1024  # rows, after which the order in which they are dealt repeats


def read_option(shares: Any) -> tuple[float, ...] | str | None:
    if shares is None or (isinstance(shares, str) and shares == "auto"):
        return shares
    is_sequence = isinstance(shares, Iterable) and not isinstance(shares, str | bytes | dict | set)
    weights = list(shares) if is_sequence else []
    if not weights or not all(isinstance(each, numbers.Real) and 0 < float(each) < math.inf for each in weights):
        raise ValueError(f'shares is {shares!r}. Pass a positive number for each replica, such as [2, 1], or "auto".')
    return tuple(map(float, weights))


class ShareWeights:
    """If they `may_change`, all workers must change them between the same two steps."""

    def __init__(self, weights: Sequence[float], may_change: bool = False) -> None:
        self.may_change = may_change
        self.values, self._table = tuple(weights), _dealt(weights)
        with tf.device(devices.CPU):
            self._variable = tf.Variable(self._table, trainable=False) if may_change else None

    def change(self, weights: Sequence[float]) -> None:
        assert self._variable is not None
        self.values, self._table = tuple(weights), _dealt(weights)
        self._variable.assign(self._table)

    def rows(self, total: Any) -> Any:
        """Each replica's row count. No replica has more rows of a shorter batch."""
        if not tf.is_tensor(total) and (tf.executing_eagerly() or not self.may_change):
            return (total // _PERIOD * self._table[-1] + self._table[total % _PERIOD]).astype(np.int32)
        table = tf.convert_to_tensor(self._table if self._variable is None else self._variable)
        return total // _PERIOD * table[-1] + tf.gather(table, total % _PERIOD)


def _dealt(weights: Sequence[float]) -> np.ndarray:
    """Row `n` has the counts after `n` rows were dealt, each to the replica that is furthest below its share."""
    due = (np.arange(_PERIOD)[:, None] + 0.5) / np.maximum(np.divide(weights, max(weights)), 1e-9)
    takers = np.argsort(due, axis=None, kind="stable")[:_PERIOD] % len(weights)
    return np.cumsum(np.pad(np.eye(len(weights))[takers], [(1, 0), (0, 0)]), axis=0).astype(np.int32)
