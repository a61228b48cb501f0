"""Ops that pick or place elements by indices that are data, also in a table that is sharded by row."""

import dataclasses
import math
from collections.abc import Hashable

import tensorflow as tf

from tfpar.compiler.ir import lengths, ops
from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.ir.lengths import Length
from tfpar.compiler.spmd.placements import Partial, Segment, Sharded, weight_rows
from tfpar.compiler.spmd.rules.base import ELSEWHERE, Dims, OutputDims, Plan, Rule, WithinShard, axis_in, rule
from tfpar.compiler.spmd.rules.signatures import Adapter, ShapeOf, Signature, define, labels_of

_SEGMENTS_COMBINED_BY = {"UnsortedSegmentSum": "sum", "UnsortedSegmentMax": "max", "UnsortedSegmentMin": "min"}


def _named(name: str, count: int) -> list[Hashable]:
    return [(name, axis) for axis in range(count)]


@rule("GatherV2")
def gather(node: Node) -> Rule | None:
    table, indices, axis_value = node.inputs
    labels, axis, shared = labels_of(table.rank), axis_in(axis_value, table.rank), node.attr("batch_dims", 0)
    if axis is None:
        return None
    shared += indices.rank * (shared < 0)
    picked = _named("index", indices.rank - shared)
    output = [*labels[:axis], *picked, *labels[axis + 1 :]]
    general = Signature([labels, labels[:shared] + picked], [output], unsharded=[axis], needs_rows=bool(shared))
    return general if axis or shared else _Lookup(**vars(general))


class _Lookup(Signature):
    """Each replica gives the rows that its shard has, and zeros for the others. That is a partial sum."""

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        table, indices, _ = node.inputs
        if index or not _has_sharded_rows(placement, indices.dtype) or not table.dtype.is_floating:
            return super().from_input(node, index, placement)
        may_be_empty = _may_be_empty(placement)

        def look_up(shard: tf.Tensor, places: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            # An id out of range raises on a CPU, and gives zeros on a GPU. XLA would take each shard's nearest row.
            is_absent = (places < 0) | (places >= tf.shape(shard, places.dtype)[0])
            shard = ops.pad_along(shard, 0, 0, 1 - tf.sign(tf.shape(shard)[0])) if may_be_empty else shard
            rows = tf.gather(shard, tf.where(tf.equal(places, ELSEWHERE), tf.zeros_like(places), places))
            return tf.where(is_absent[(..., *[None] * (table.rank - 1))], tf.zeros([], rows.dtype), rows)

        return Plan.of(node, {0: placement, 1: WithinShard(placement)}, Partial(), function=look_up)


def _may_be_empty(placement: Sharded) -> bool:
    rows = weight_rows(placement)
    return rows is not None and not all(rows.counts)


def _has_sharded_rows(placement: Sharded, index_type: tf.DType) -> bool:
    is_of_rows = weight_rows(placement) is not None and placement.axis == 0 and placement.is_contiguous
    return is_of_rows and index_type in (tf.int32, tf.int64)


@rule("ResourceGather")
def look_up_rows(node: Node) -> Rule | None:
    labels, rank = labels_of(node.inputs[1].rank), node.output.shape.rank
    if rank is None or node.attr("batch_dims", 0):
        return None
    return Signature([(), labels], [labels + [None] * (rank - len(labels))], is_heavy=True)


@rule("GatherNd")
def gather_nd(node: Node) -> Rule | None:
    table, indices = node.inputs
    depth = indices.dims[-1]
    if not isinstance(depth, int):
        return None
    picked, rest = _named("index", indices.rank - 1), labels_of(table.rank)[depth:]
    if _starts_with_row_numbers(indices, table.dims[0] if depth else None):
        inputs = [[picked[0]] + [None] * (depth - 1) + rest, [*picked, None]]
        return Signature(inputs, [picked + rest], adapt=_from_own_first_row(node, 1, picked[0]))
    return Signature([[None] * depth + rest, [*picked, None]], [picked + rest], needs_rows=True)


@rule("ScatterNd")
def scatter_nd(node: Node) -> Rule | None:
    indices, shape = node.inputs[0], node.inputs[2].lengths()
    depth = indices.dims[-1] if indices.rank > 1 else None
    if not isinstance(depth, int) or shape is None or node.output.dtype in (tf.bool, tf.string):
        return None
    labels, picked = labels_of(len(shape)), _named("index", indices.rank - 1)
    inputs = [[*picked, None], picked + labels[depth:], ShapeOf(labels)]
    if _starts_with_row_numbers(indices, shape[0] if depth else None):
        inputs = [[0, *picked[1:], None], [0, *picked[1:], *labels[depth:]], ShapeOf(labels)]
        return Signature(inputs, [labels], unsharded=labels[1:], adapt=_from_own_first_row(node, 0, 0))
    general = Signature(inputs, [labels], "sum", labels, is_optional=True)
    return _row_by_row(node, general, 0) if depth == 1 else general


def _starts_with_row_numbers(indices: Value, rows: Length | None) -> bool:
    """Whether each index provably begins with the number of its own row, as in `stack([range(rows), picks], -1)`."""
    joined = _source(indices, {"Cast"} if indices.dtype == tf.int64 else set())
    if joined is None or indices.rank < 2 or indices.dims[0] != rows or joined.type not in ("Pack", "ConcatV2"):
        return False
    axes = [joined.attr("axis", 0)] if joined.type == "Pack" else joined.inputs[-1].constants()
    has_one_column = joined.type == "Pack" or (joined.inputs[0].dims or ())[-1:] == (1,)
    if axes not in ([-1], [indices.rank - 1]) or not has_one_column:
        return False
    value = joined.inputs[0]
    # Ops that keep the length of the first axis, and so what each row holds.
    while value.node and value.dims and value.dims[0] == rows and value.dtype in (tf.int32, tf.int64):
        node = value.node
        if node.type == "Range":
            return node.inputs[0].constants() == [0] and node.inputs[2].constants() == [1]
        is_view = node.type in ("Cast", "Reshape", "ExpandDims", "Tile") or _only_adds_axes(node)
        if not is_view and (node.type != "BroadcastTo" or len(node.inputs[0].dims or ()) != value.rank):
            return False
        value = node.inputs[0]
    return False


def _only_adds_axes(node: Node) -> bool:
    """As `x[:, None]` does."""
    if node.type != "StridedSlice" or node.attr("new_axis_mask", 0) & 1 or node.attr("shrink_axis_mask", 0):
        return False
    return set(node.inputs[3].constants() or [0]) == {1}


def _from_own_first_row(node: Node, position: int, rows: Hashable) -> Adapter:
    """The row numbers of a shard count from its own first row."""

    def adapt(plan: Plan, label: Hashable, _: Sharded) -> Plan | None:
        def renumbered(*inputs: tf.Tensor) -> list[tf.Tensor]:
            indices = inputs[position]
            own = tf.range(tf.shape(indices, indices.dtype)[0])[(..., *[None] * (indices.shape.rank - 1))]
            indices = tf.where(tf.range(node.inputs[position].dims[-1]) == 0, own, indices)
            return ops.run_op(node, [*inputs[:position], indices, *inputs[position + 1 :]])

        return dataclasses.replace(plan, function=renumbered) if label == rows else None

    return adapt


@rule("TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin")
def scatter_into(node: Node) -> Rule | None:
    tensor, indices, _ = node.inputs
    depth = indices.dims[-1] if indices.rank > 1 else None
    if not isinstance(depth, int):
        return None
    labels = labels_of(tensor.rank)
    inputs = [labels, (), [None] * (indices.rank - 1) + labels[depth:]]
    return Signature(inputs, [labels], unsharded=labels[:depth], needs_rows=True)


@rule("UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin")
def by_segment(node: Node) -> Rule:
    data, segments, count = node.inputs
    labels, known = labels_of(data.rank), count.lengths()
    inputs, output = [labels, labels[: segments.rank]], ["new", *labels[segments.rank :]]
    combine = _SEGMENTS_COMBINED_BY[node.type]
    general = _Segments(inputs, [output], combine, ["new"], {"new": known[0] if known else None}, is_optional=True)
    return _row_by_row(node, general, 1) if combine == "sum" and known and segments.rank else general


class _Segments(Signature):
    """The gradient of a lookup. Each replica adds up the rows of its shard, and the kernel skips those `ELSEWHERE`."""

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if not _has_sharded_rows(placement, node.inputs[1].dtype):
            return super().from_output(node, index, placement)

        def with_a_segment(rows: tf.Tensor, places: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
            """XLA refuses to scatter into no rows."""
            return ops.run_op(node, [rows, places, tf.maximum(count, 1)])[0][:count]

        function = with_a_segment if _may_be_empty(placement) else None
        return Plan.of(node, {1: WithinShard(placement), 2: Dims((placement.length,))}, placement, function=function)


@dataclasses.dataclass
class _RowByRow(Rule):
    """The gradient of `top_k`, or of a gather within each row, flattens the batch and adds each row's offset."""

    general: Signature
    position: int  # of the indices among the inputs
    rows: Length  # each has a stretch of the output to itself
    is_optional = True

    def dims(self, node: Node) -> OutputDims:
        return self.general.dims(node)

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if index > 1 or placement.axis or not placement.is_contiguous:
            return self.general.from_input(node, index, placement)
        rows, shape = placement.segments[0].rows, node.inputs[2].lengths()
        if not shape or lengths.quotient(self.rows, rows) is None or not (width := lengths.quotient(shape[0], rows)):
            return self.general.from_input(node, index, placement)
        output = Segment(1, rows, width)

        def scatter(*inputs: tf.Tensor) -> list[tf.Tensor]:
            *operands, start, length = inputs
            indices = operands[self.position]
            own = indices - tf.cast(start, indices.dtype)
            # An index of another row fails, as the gather that it came from did.
            operands[self.position] = tf.where(own < 0, tf.cast(length, own.dtype), own)
            return ops.run_op(node, operands)

        inputs: dict[int, Sharded | Dims] = {0: placement, 1: placement, 2: Dims.replacing(shape, 0, output.length)}
        place = [output.start * width, output.length]
        return Plan.of(node, inputs, Sharded(0, (output,)), function=scatter, lengths=place)

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        return self.general.from_output(node, index, placement)


def _row_by_row(node: Node, general: Signature, position: int) -> Rule:
    total = _source(node.inputs[position], {"Reshape", "ExpandDims"})
    if not total or total.type != "AddV2" or "gradient_tape/" not in total.origin.name or not total.output.dims:
        return general
    offsets, rows = total.inputs[1], total.output.dims[0]
    counter = _source(offsets, {"Reshape", "ExpandDims", "Cast", "Mul"})
    is_per_row = offsets.dims == (rows, *[1] * (total.output.rank - 1))
    return _RowByRow(general, position, rows) if counter and counter.type == "Range" and is_per_row else general


def _source(value: Value, skipped: set[str]) -> Node | None:
    while value.node is not None and value.node.type in skipped:
        value = value.node.inputs[0]
    return value.node


define("Stamp", "b..., b -> b...")  # see `canonicalize.densify_updates`


@rule("DenseCross")
def cross(node: Node) -> Rule:
    width = math.prod(value.shape[1] for value in node.inputs)
    inputs = [["row", None]] * len(node.inputs)
    return Signature(inputs, [["row", "cross"]], unsharded=["cross"], known={"cross": width}, needs_rows=True)


@rule("Bincount DenseBincount")
def count_values(node: Node) -> Rule | None:
    values, size, weights = node.inputs
    labels, known = labels_of(values.rank), size.lengths()
    if weights.dims not in (values.dims, (0,)):
        return None
    output = [0, "bin"] if node.type == "DenseBincount" and values.rank == 2 else ["bin"]
    inputs = [labels, (), labels if weights.dims == values.dims else ()]
    combine = "max" if node.attr("binary_output") else "sum"
    return Signature(inputs, [output], combine, ["bin"], {"bin": known[0] if known else None})


@rule("OneHot")
def one_hot(node: Node) -> Rule:
    labels, depth = labels_of(node.inputs[0].rank), node.inputs[1].lengths()
    axis = node.attr("axis", -1) % (len(labels) + 1)
    output = [*labels[:axis], "new", *labels[axis:]]
    return _Classes([labels], [output], unsharded=["new"], known={"new": depth[0] if depth else None})


class _Classes(Signature):
    """One-hot labels for a head that is sharded by class."""

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        if self.outputs[0][placement.axis] != "new" or not _has_sharded_rows(placement.on(0), node.inputs[0].dtype):
            return super().from_output(node, index, placement)
        return Plan.of(node, {0: WithinShard(placement), 1: Dims((placement.length,))}, placement)
