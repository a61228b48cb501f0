"""Looks into lookup tables, which a graph only has a handle of."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf


def types_looked_up(op_type: str, attrs: Any) -> tuple[int, int] | None:
    """The types of the keys and values, if this op reads a table."""
    return (attrs["Tin"].type, attrs["Tout"].type) if op_type.startswith("LookupTableFind") else None


def digest(handle: tf.Tensor, types: Iterable[tuple[int, int]]) -> int | None:
    """Equal for tables with the same entries. None if `handle` is no table of one of these types."""
    for keys, values in types:
        with contextlib.suppress(tf.errors.OpError):
            parts = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
            if not len(parts[0]):
                return 0
            hashes = tf.concat([tf.fingerprint(tf.reshape(part, [len(part), -1])) for part in parts], 1)
            return int(tf.fingerprint(hashes).numpy().view(np.uint64).sum())
    return None
