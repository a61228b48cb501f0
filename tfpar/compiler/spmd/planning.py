"""Picks the plan for one op, given the placements that its inputs have."""

from collections.abc import Collection, Sequence

from tfpar.compiler.ir import lengths
from tfpar.compiler.ir.effects import ASSIGNMENTS
from tfpar.compiler.ir.graph import Effect, Node, Value
from tfpar.compiler.ir.lengths import Length
from tfpar.compiler.spmd import rules
from tfpar.compiler.spmd.partial_sums import PartialSums, linear_inputs, shrinks
from tfpar.compiler.spmd.placements import Partial, Placement, Segment, Sharded
from tfpar.compiler.spmd.rules.base import Plan

COST_OF_A_GATHER = 1 << 14  # in elements sent. It is a collective of its own, while all-reduces go in buckets.
_LEAST_TO_SHARD = 1 << 13  # elements of an output that has nothing to do with the batch's length


def on_shards(node: Node, placements: Sequence[Placement], at_hand: Collection[Value] = ()) -> Plan | None:
    """The plan that sends least among those that leave an input sharded as it is. `at_hand` cost nothing to gather."""
    rule = rules.find(node) if node.effect <= Effect.READ else None
    if rule is None:
        return None

    def sent(plan: Plan) -> int:
        triples = zip(node.inputs, placements, plan.inputs, strict=True)
        moved = (value for value, has, wanted in triples if isinstance(has, Sharded) and not has.lines_up_with(wanted))
        reduced = (value for value, each in zip(node.outputs, plan.outputs, strict=True) if isinstance(each, Partial))
        return sum(value.size for value in moved if value not in at_hand) + 2 * sum(value.size for value in reduced)

    found = (rule.from_input(node, index, each) for index, each in enumerate(placements) if isinstance(each, Sharded))
    plans = [plan for plan in found if plan]
    best = min(plans, key=sent) if len(plans) > 1 else plans[0] if plans else None
    return None if best and rule.is_optional and sent(best) > sent(Plan.replicated(node)) + COST_OF_A_GATHER else best


def on_partial_sums(node: Node, placements: Sequence[Placement], sums: PartialSums) -> Plan | None:
    """A plan that puts off an all-reduce, if that saves one or takes it out of a loop or out of the step."""
    if node.inputs and node.inputs[0] in sums.variables and node.type != "VariableShape":
        return Plan.of(node, {1: Partial()}) if node.type in ASSIGNMENTS else Plan.of(node, {}, Partial())
    partial = {i for i, value in enumerate(node.inputs) if placements[i] == Partial() and value not in sums.reduced}
    if not partial or any(isinstance(placement, Sharded) for placement in placements):
        return None
    for group in linear_inputs(node):
        if len(partial.intersection(group)) >= (2 if sums.needs_all_reduce(node) and not shrinks(node, group) else 1):
            return Plan.of(node, dict.fromkeys(group, Partial()), Partial())
    return None


def on_new_shards(node: Node, input_rows: Sequence[Length], is_batch_like: bool) -> Plan | None:
    """Shards a costly op on replicated inputs, such as the first layer of a generator that is fed by noise.

    `is_batch_like` tells that its input comes from a random op or from gathered rows, rather than from weights.
    """
    rule = rules.find(node)
    if rule is None or not rule.is_heavy or not node.output.dims:
        return None
    length = node.output.dims[0]
    if length == 0 or any(symbol.source.node is node for symbol in lengths.symbols([length])):
        return None
    for rows in input_rows:
        inner = lengths.quotient(length, rows)
        if inner is not None and (is_batch_like or not isinstance(rows, int)) and lengths.is_natural(inner):
            return rule.from_output(node, 0, Sharded(0, (Segment(1, rows, inner),)))
    is_worth_it = is_batch_like and length != 1 and node.output.size >= _LEAST_TO_SHARD
    return rule.from_output(node, 0, Sharded.rows(length)) if is_worth_it else None
