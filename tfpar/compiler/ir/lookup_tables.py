"""Digests the entries of lookup tables, of which a graph has only a handle."""

from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

Types = tuple[int, int]  # of the keys and the values


def types_looked_up(op_type: str, attrs: Mapping[str, tf.compat.v1.AttrValue]) -> Types | None:
    """The types of the keys and values, if this op reads a table."""
    if op_type.startswith("LookupTableExport"):
        return attrs["Tkeys"].type, attrs["Tvalues"].type
    return (attrs["Tin"].type, attrs["Tout"].type) if op_type.startswith("LookupTableFind") else None


def digest(handle: tf.Tensor, types: Iterable[Types]) -> int | None:
    """Equal for tables with the same entries. `types` are those of the ops that read this very table.

    None unless they are one pair: with any other types than its own, exporting a table aborts the process.
    """
    if len(pairs := set(types)) != 1:
        return None
    if not tf.raw_ops.LookupTableSizeV2(table_handle=handle):  # also one that is not initialized yet
        return 0
    ((keys, values),) = pairs
    try:
        columns = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
    except tf.errors.UnimplementedError:  # another library's kind of table
        return None
    hashes = tf.concat([tf.fingerprint(tf.reshape(each, [len(each), -1])) for each in columns], 1)
    return int(tf.fingerprint(hashes).numpy().view(np.uint64).sum())
