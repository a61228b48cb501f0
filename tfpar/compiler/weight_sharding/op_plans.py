"""Picks the plan for an op that takes a sharded weight, or a value that follows from one."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.effects import ASSIGNMENTS
from tfpar.compiler.ir.graph import Effect, Node, Value
from tfpar.compiler.ir.lengths import Length
from tfpar.compiler.spmd import planning, rules
from tfpar.compiler.spmd.placements import REPLICATED, Partial, Placement, Sharded, WeightRows, weight_rows
from tfpar.compiler.spmd.redistribute import Redistributor, can_scatter
from tfpar.compiler.spmd.rules.base import ELSEWHERE, Plan, WithinShard

_SCATTERS = frozenset(f"ResourceScatter{how}" for how in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Update"))
# A sharded lookup takes two collectives, while a gathered table joins other weights. Either bound repays them.
_WORTH_A_LOOKUP_BYTES = 4 << 20
_WORTH_A_LOOKUP_RATIO = 4  # many small tables share the collectives, and their bytes add up


@dataclasses.dataclass
class Sharding:
    """The outcome of `plan.choose`, which the partitioner asks before it falls back on `spmd/planning.py`."""

    variables: dict[Value, Sharded]  # by handle
    preferred: dict[Value, Sharded]  # for the values that meet a sharded variable element by element, such as gradients
    of_batch: set[Value]  # the values that do not follow from variables alone

    def on_variable(self, node: Node) -> Plan | None:
        placement = self.variables.get(node.inputs[0]) if node.inputs else None
        return variable_plan(node, placement) if placement else None

    def as_planned(self, node: Node, current: Sequence[Placement], batch_rows: Sequence[Length]) -> list[Placement]:
        """The placements to plan with: a gradient is reduce-scattered, and an FSDP weight gathered for the batch."""
        placements = [self._preferred(*pair, batch_rows) for pair in zip(node.inputs, current, strict=True)]
        pairs = zip(node.inputs, placements, strict=True)
        meets_batch = any(self._is_activation(value) and not _is_fsdp(placement) for value, placement in pairs)
        if (meets_batch or not all(value.has_fixed_dims for value in node.outputs)) and not is_sparse_lookup(node):
            return [REPLICATED if _is_fsdp(placement) else placement for placement in placements]
        return placements

    def on_shards(self, node: Node, placements: Sequence[Placement], redistributor: Redistributor) -> Plan | None:
        """A tensor-parallel weight stays sharded, however the other inputs must be redistributed for that."""
        rule = rules.find(node) if node.effect <= Effect.READ else None
        for index, placement in enumerate(placements if rule else ()):
            is_kept = is_tensor_parallel(placement) or (weight_rows(placement) is not None and is_sparse_lookup(node))
            if rule and isinstance(placement, Sharded) and is_kept and node.inputs[index] not in self.of_batch:
                plan = rule.from_input(node, index, placement)
                if plan and not _mixes_rows(plan):
                    return plan
        movable = node.inputs if any(map(is_tensor_parallel, placements)) else []
        at_hand = [value for value in movable if redistributor.is_gathered(value) or redistributor.is_expanded(value)]
        plan = planning.on_shards(node, placements, at_hand)
        return None if plan and _mixes_rows(plan) else plan

    def _preferred(self, value: Value, current: Placement, batch_rows: Sequence[Length]) -> Placement:
        if current not in (REPLICATED, Partial()):
            return current
        if value in self.preferred:
            return self.preferred[value]
        by_rows = (Sharded.rows(rows) for rows in batch_rows if current == Partial())
        return next((placement for placement in by_rows if can_scatter(value, placement)), current)

    def _is_activation(self, value: Value) -> bool:
        return value in self.of_batch and value not in self.preferred and (value.size > 1 or not value.has_fixed_dims)


def variable_plan(node: Node, placement: Sharded) -> Plan | None:
    """The plan for an op whose first input is the handle of a variable with this placement; None if there is none."""
    if any(value.dims is None for value in (*node.inputs[1:], *node.outputs)):
        return None
    if node.type == "ReadVariableOp":
        return Plan.of(node, {}, placement)
    if node.type in ASSIGNMENTS:
        return Plan.of(node, {1: placement})
    if node.type in ("DisableCopyOnRead", "VarIsInitializedOp"):
        return Plan.replicated(node)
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


def is_tensor_parallel(placement: object) -> bool:
    rows = weight_rows(placement)
    return rows is not None and rows.is_tensor_parallel


def is_sparse_lookup(node: Node) -> bool:
    """Whether it picks rows of a table that are far less to send than the table."""
    if node.type != "GatherV2" or node.inputs[2].constants() != [0]:
        return False
    table, rows = node.inputs[0].bytes, node.output.bytes
    return table - rows >= _WORTH_A_LOOKUP_BYTES or table >= _WORTH_A_LOOKUP_RATIO * rows


def _is_fsdp(placement: Placement) -> bool:
    return weight_rows(placement) is not None and not is_tensor_parallel(placement)


def _mixes_rows(plan: Plan) -> bool:
    """Micro-batches shard all rows but a weight's, so one axis cannot have both kinds."""
    sharded = (each for each in (*plan.inputs, *plan.outputs) if isinstance(each, Sharded))
    return len({isinstance(segment.rows, WeightRows) for placement in sharded for segment in placement.segments}) > 1
