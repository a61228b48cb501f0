"""Chooses how to divide one op, given the layouts that its inputs have."""

from collections.abc import Collection, Sequence

from tfpar.compiler.ir import lengths
from tfpar.compiler.ir.effects import ASSIGNMENTS
from tfpar.compiler.ir.graph import Effect, Node, Value
from tfpar.compiler.ir.lengths import Length
from tfpar.compiler.spmd import rules
from tfpar.compiler.spmd.partial_sums import PartialSums, linear_inputs
from tfpar.compiler.spmd.placements import REPLICATED, Partial, Placement, Segment, Sharded
from tfpar.compiler.spmd.rules.base import Plan

COST_OF_A_GATHER = 1 << 14  # in elements sent. It is a collective of its own, while a sum travels with others.
_LEAST_TO_DIVIDE = 1 << 13  # elements of an output that has nothing to do with the batch's length


def on_shards(node: Node, placements: Sequence[Placement], at_hand: Collection[Value] = ()) -> Plan | None:
    """The plan that sends least among those that keep an input as it is divided. `at_hand` cost nothing to gather."""
    rule = rules.find(node) if node.effect <= Effect.READ else None
    if rule is None:
        return None

    def sent(plan: Plan) -> int:
        triples = zip(node.inputs, placements, plan.inputs, strict=True)
        gathered = sum(
            v.size
            for v, held, wanted in triples
            if isinstance(held, Sharded) and not held.lines_up_with(wanted) and v not in at_hand
        )
        pairs = zip(node.outputs, plan.outputs, strict=True)
        return gathered + sum(2 * value.size for value, placement in pairs if isinstance(placement, Partial))

    found = (rule.from_input(node, index, held) for index, held in enumerate(placements) if isinstance(held, Sharded))
    plans = [plan for plan in found if plan]
    best = min(plans, key=sent) if len(plans) > 1 else plans[0] if plans else None
    if best and rule.is_optional:
        whole = Plan.of(node, {}, *[REPLICATED] * len(node.outputs))
        return None if sent(best) > sent(whole) + COST_OF_A_GATHER else best
    return best


def on_partial_sums(node: Node, placements: Sequence[Placement], partial_sums: PartialSums) -> Plan | None:
    """A plan that puts off a sum, if that saves one or takes it out of a loop or out of the step."""
    if node.inputs and node.inputs[0] in partial_sums.variables and node.type != "VariableShape":
        return Plan.of(node, {1: Partial()}) if node.type in ASSIGNMENTS else Plan.of(node, {}, Partial())
    terms = {
        i for i, value in enumerate(node.inputs) if placements[i] == Partial() and value not in partial_sums.summed
    }
    if not terms or any(isinstance(placement, Sharded) for placement in placements):
        return None
    for group in linear_inputs(node):
        if len(terms.intersection(group)) >= 1 + (
            node.output in partial_sums.summed and not partial_sums.leads_to_scatter(node)
        ):
            return Plan.of(node, dict.fromkeys(group, Partial()), Partial())
    return None


def on_new_shards(node: Node, input_rows: Sequence[Length], is_of_rows: bool) -> Plan | None:
    """Divides a costly op on whole inputs, such as the first layer of a generator that is fed by noise.

    `is_of_rows` tells that its input comes from a draw or from gathered rows, rather than from weights.
    """
    rule = rules.find(node)
    if rule is None or not rule.is_heavy or not node.output.dims:
        return None
    length = node.output.dims[0]
    if length == 0 or any(symbol.source.node is node for symbol in lengths.symbols([length])):
        return None
    for rows in input_rows:
        inner = lengths.quotient(length, rows)
        if inner is not None and (is_of_rows or not isinstance(rows, int)) and lengths.is_natural(inner):
            return rule.from_output(node, 0, Sharded(0, (Segment(1, rows, inner),)))
    is_worth_it = is_of_rows and length != 1 and node.output.size >= _LEAST_TO_DIVIDE
    return rule.from_output(node, 0, Sharded.rows(length)) if is_worth_it else None
