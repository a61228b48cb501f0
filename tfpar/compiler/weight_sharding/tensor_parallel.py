"""Finds the axes along which the weights of model-parallel layers are divided.

A product's weight is divided by its outputs, such as classes or attention heads. The next product takes those shares
as they are, if its weight is divided by its inputs, and then needs one sum. A table is divided by row.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tfpar.compiler.ir.graph import Effect, Graph, Node, Value
from tfpar.compiler.spmd import rules
from tfpar.compiler.spmd.placements import Sharded
from tfpar.compiler.spmd.rules.base import Plan, Rule
from tfpar.compiler.weight_sharding.op_plans import is_sparse_lookup

_MOST_WIDENING = 8  # of a product that is summed; a wider output, such as a head's, is better left in shares


class _Option(NamedTuple):
    handle: Value
    of_variable: Sharded
    of_value: Sharded  # that follows from the variable alone, as by a cast or a reshape


def choose_axes(
    graph: Graph, candidates: Mapping[Value, list[Sharded]], optional: Collection[Value], of_batch: set[Value]
) -> dict[Value, Sharded]:
    """One of its `candidates` for each handle that has a use for one. The `optional` ones must also repay it."""
    chosen: dict[Value, Sharded] = {}
    options: dict[Value, list[_Option]] = {}
    shares: dict[Value, Sharded] = {}  # the activations that are divided as some weight is
    for node in graph.walk() if candidates else ():
        if node.type == "ReadVariableOp":
            options[node.output] = [_Option(node.inputs[0], each, each) for each in candidates.get(node.inputs[0], ())]
        rule = rules.find(node) if node.effect is Effect.NONE and not node.origin.is_backward else None
        if rule is None or not node.outputs:
            continue
        offers = [
            (option, plan)
            for index, value in enumerate(node.inputs)
            for option in options.get(value, ())
            if chosen.get(option.handle, option.of_variable) == option.of_variable
            if (plan := rule.from_input(node, index, option.of_value))
        ]
        if node.output not in of_batch:
            outputs = ((option, plan.outputs[0]) for option, plan in offers)
            options[node.output] = [o._replace(of_value=each) for o, each in outputs if isinstance(each, Sharded)]
            continue
        if best := _best(node, rule, offers, shares, optional, of_batch):
            chosen[best[0].handle] = best[0].of_variable
        passed = (rule.from_input(node, index, shares[v]) for index, v in enumerate(node.inputs) if v in shares)
        if plan := best[1] if best else next(filter(None, passed), None):
            shares.update(
                {v: each for v, each in zip(node.outputs, plan.outputs, strict=True) if isinstance(each, Sharded)}
            )
        elif node.type in ("Softmax", "LogSoftmax") and node.inputs[0] in shares:  # see `decompositions.py`
            shares[node.output] = shares[node.inputs[0]]
    return chosen


def _best(
    node: Node,
    rule: Rule,
    offers: list[tuple[_Option, Plan]],
    shares: Mapping[Value, Sharded],
    optional: Collection[Value],
    of_batch: set[Value],
) -> tuple[_Option, Plan] | None:
    for option, plan in offers:
        taken = [v for v, wanted in zip(node.inputs, plan.inputs, strict=True) if v in shares and shares[v] == wanted]
        if taken and node.output.size <= _MOST_WIDENING * taken[0].size:
            return option, plan
    moved = min(value.size for value in (*node.inputs, node.output) if value in of_batch)
    held = max((value.size for value in node.inputs if value not in of_batch), default=0)
    for option, plan in offers:
        if node.type == "GatherV2":
            if option.of_value.axis == 0 and (option.handle not in optional or is_sparse_lookup(node)):
                return option, plan
        elif rule.is_heavy and isinstance(plan.outputs[0], Sharded) and (option.handle not in optional or held > moved):
            return option, plan
    return None
