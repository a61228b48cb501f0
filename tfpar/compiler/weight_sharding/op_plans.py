"""Chooses how to divide an op that meets a weight in parts, or what follows from one."""

import dataclasses
from collections.abc import Sequence

from tfpar.compiler.ir.graph import Effect, Node, Value
from tfpar.compiler.ir.lengths import Length
from tfpar.compiler.spmd import planning, rules
from tfpar.compiler.spmd.placements import REPLICATED, Layout, Partial, Sharded, WeightRows, weight_rows
from tfpar.compiler.spmd.redistribute import Holdings, can_scatter
from tfpar.compiler.spmd.rules import variables
from tfpar.compiler.spmd.rules.base import Plan

# A lookup in parts takes two collectives, while a gathered table joins other weights. Either bound repays them.
_WORTH_A_LOOKUP_BYTES = 4 << 20
_WORTH_A_LOOKUP_RATIO = 4  # many small tables share the collectives, and their bytes add up


@dataclasses.dataclass
class Sharding:
    variables: dict[Value, Sharded]  # by handle
    homes: dict[Value, Sharded]  # of the values that meet those element by element, such as gradients
    of_batch: set[Value]  # the values that do not follow from variables alone

    def on_variable(self, node: Node) -> Plan | None:
        layout = self.variables.get(node.inputs[0]) if node.inputs else None
        return variables.on_variable(node, layout) if layout else None

    def as_planned(self, node: Node, held: Sequence[Layout], batch_rows: Sequence[Length]) -> list[Layout]:
        """The layouts to plan with. A sum is scattered to where it belongs, and a weight gathered for the batch."""
        layouts = [self._preferred(value, layout, batch_rows) for value, layout in zip(node.inputs, held, strict=True)]
        pairs = zip(node.inputs, layouts, strict=True)
        meets_batch = any(self._is_activation(value) and not _is_gathered(layout) for value, layout in pairs)
        if (meets_batch or not all(value.has_fixed_dims for value in node.outputs)) and not is_sparse_lookup(node):
            return [REPLICATED if _is_gathered(layout) else layout for layout in layouts]
        return layouts

    def on_shares(self, node: Node, layouts: Sequence[Layout], holdings: Holdings) -> Plan | None:
        """A model-parallel weight stays where it is, whatever that takes of the other inputs."""
        rule = rules.find(node) if node.effect <= Effect.READ else None
        for index, layout in enumerate(layouts if rule else ()):
            is_kept = stays(layout) or (weight_rows(layout) is not None and is_sparse_lookup(node))
            if rule and isinstance(layout, Sharded) and is_kept and node.inputs[index] not in self.of_batch:
                plan = rule.from_input(node, index, layout)
                if plan and not _mixes_rows(plan):
                    return plan
        movable = node.inputs if any(map(stays, layouts)) else []
        at_hand = [value for value in movable if holdings.is_gathered(value) or holdings.is_blown_up(value)]
        plan = planning.on_shares(node, layouts, at_hand)
        return None if plan and _mixes_rows(plan) else plan

    def _preferred(self, value: Value, held: Layout, batch_rows: Sequence[Length]) -> Layout:
        if held not in (REPLICATED, Partial()):
            return held
        if value in self.homes:
            return self.homes[value]
        by_rows = (Sharded.rows(rows) for rows in batch_rows if held == Partial())
        return next((layout for layout in by_rows if can_scatter(value, layout)), held)

    def _is_activation(self, value: Value) -> bool:
        return value in self.of_batch and value not in self.homes and (value.size > 1 or not value.has_fixed_dims)


def stays(layout: object) -> bool:
    rows = weight_rows(layout)
    return rows is not None and rows.stays


def is_sparse_lookup(node: Node) -> bool:
    """Whether it picks rows of a table that are far less to send than the table."""
    if node.type != "GatherV2" or node.inputs[2].constants() != [0]:
        return False
    table, rows = node.inputs[0].bytes, node.output.bytes
    return table - rows >= _WORTH_A_LOOKUP_BYTES or table >= _WORTH_A_LOOKUP_RATIO * rows


def _is_gathered(layout: Layout) -> bool:
    return weight_rows(layout) is not None and not stays(layout)


def _mixes_rows(plan: Plan) -> bool:
    """Micro-batches divide all rows but a weight's, so one axis cannot have both kinds."""
    sharded = (each for each in (*plan.inputs, *plan.outputs) if isinstance(each, Sharded))
    return len({isinstance(segment.rows, WeightRows) for layout in sharded for segment in layout.segments}) > 1
