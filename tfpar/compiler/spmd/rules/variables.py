"""Ops on a variable in parts, and on the rows of a table in parts."""

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.effects import ASSIGNMENTS
from tfpar.compiler.ir.graph import Node
from tfpar.compiler.spmd.placements import REPLICATED, Partial, Sharded, weight_rows
from tfpar.compiler.spmd.rules.base import ELSEWHERE, Dims, Plan, WithinShard
from tfpar.compiler.spmd.rules.signatures import Signature

_SCATTERS = frozenset(f"ResourceScatter{how}" for how in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Update"))


def on_variable(node: Node, placement: Sharded) -> Plan | None:
    """The plan for an op whose first input is the handle of a variable in this layout; None if there is none."""
    if any(value.dims is None for value in (*node.inputs[1:], *node.outputs)):
        return None
    if node.type == "ReadVariableOp":
        return Plan.of(node, {}, placement)
    if node.type in ASSIGNMENTS:
        return Plan.of(node, {1: placement})
    if node.type in ("DisableCopyOnRead", "VarIsInitializedOp"):
        return Plan.of(node, {}, *[REPLICATED] * len(node.outputs))
    if node.type not in _SCATTERS:
        return None
    _, indices, rows = node.inputs
    if placement.axis:
        return Plan.of(node, {2: placement.on(placement.axis + indices.rank - 1)} if rows.rank else {})

    def scatter(handle: tf.Tensor, places: tf.Tensor, updates: tf.Tensor) -> None:
        own = tf.where(places[None] != ELSEWHERE)
        updates = tf.gather_nd(updates[None], own) if rows.rank else updates
        ops.run_op(node, [handle, tf.gather_nd(places[None], own), updates])

    return Plan.of(node, {1: WithinShard(placement)}, function=scatter)


class Lookup(Signature):
    """Each replica gives the rows that its part has, and zeros for the others."""

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        table, indices, _ = node.inputs
        if index or not _has_rows_in_parts(placement, indices.dtype) or not table.dtype.is_floating:
            return super().from_input(node, index, placement)
        may_be_empty = _may_be_empty(placement)

        def look_up(part: tf.Tensor, places: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            # An id out of range raises on a CPU, and gives zeros on a GPU. XLA would take each part's nearest row.
            is_absent = (places < 0) | (places >= tf.shape(part, places.dtype)[0])
            part = ops.pad_along(part, 0, 0, 1 - tf.sign(tf.shape(part)[0])) if may_be_empty else part
            rows = tf.gather(part, tf.where(tf.equal(places, ELSEWHERE), tf.zeros_like(places), places))
            return tf.where(is_absent[(..., *[None] * (table.rank - 1))], tf.zeros([], rows.dtype), rows)

        return Plan.of(node, {0: placement, 1: WithinShard(placement)}, Partial(), function=look_up)


class Segments(Signature):
    """The gradient of a lookup. Each replica adds up the rows of its part, and the kernel skips those `ELSEWHERE`."""

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if not _has_rows_in_parts(placement, node.inputs[1].dtype):
            return super().from_output(node, index, placement)

        def with_a_segment(rows: tf.Tensor, places: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
            """XLA refuses to scatter into no rows."""
            return ops.run_op(node, [rows, places, tf.maximum(count, 1)])[0][:count]

        function = with_a_segment if _may_be_empty(placement) else None
        return Plan.of(node, {1: WithinShard(placement), 2: Dims((placement.length,))}, placement, function=function)


class Classes(Signature):
    """One-hot labels for a divided head."""

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if self.outputs[0][placement.axis] != "new" or not _has_rows_in_parts(placement.on(0), node.inputs[0].dtype):
            return super().from_output(node, index, placement)
        return Plan.of(node, {0: WithinShard(placement), 1: Dims((placement.length,))}, placement)


def _may_be_empty(placement: Sharded) -> bool:
    rows = weight_rows(placement)
    return rows is not None and not all(rows.counts)


def _has_rows_in_parts(placement: Sharded, index_type: tf.DType) -> bool:
    is_of_rows = weight_rows(placement) is not None and placement.axis == 0 and placement.is_contiguous
    return is_of_rows and index_type in (tf.int32, tf.int64)
