"""Finds the axes along which the weights of tensor-parallel layers are sharded.

A product's weight is sharded by its outputs, such as classes or attention heads (column-parallel). The next product
takes those shards as they are, with its weight sharded by its inputs (row-parallel), and then needs one all-reduce.
A table is sharded by row.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tfpar.compiler.ir.graph import Effect, Graph, Node, Value
from tfpar.compiler.spmd import rules
from tfpar.compiler.spmd.placements import Sharded
from tfpar.compiler.spmd.rules.base import Plan, Rule
from tfpar.compiler.weight_sharding.op_plans import is_sparse_lookup

_MOST_WIDENING = 8  # of a row-parallel product; a wider output, such as a head's, is better left sharded


class _Option(NamedTuple):
    handle: Value
    of_variable: Sharded
    of_value: Sharded  # that follows from the variable alone, as by a cast or a reshape


def choose_axes(
    graph: Graph, candidates: Mapping[Value, list[Sharded]], optional: Collection[Value], of_batch: set[Value]
) -> dict[Value, Sharded]:
    """One of its `candidates` for each handle that has a use for one. The `optional` ones must also send less so."""
    chosen: dict[Value, Sharded] = {}
    options: dict[Value, list[_Option]] = {}
    sharded: dict[Value, Sharded] = {}  # the activations that are sharded as some weight is

    def is_row_parallel(node: Node, plan: Plan) -> bool:
        taken = [v for v, wanted in zip(node.inputs, plan.inputs, strict=True) if sharded.get(v) == wanted]
        return bool(taken) and node.output.size <= _MOST_WIDENING * taken[0].size

    def is_column_parallel(node: Node, rule: Rule, option: _Option, plan: Plan) -> bool:
        is_required = option.handle not in optional
        if node.type == "GatherV2":
            return option.of_value.axis == 0 and (is_required or is_sparse_lookup(node))
        activation = min(value.size for value in (*node.inputs, node.output) if value in of_batch)
        weight = max((value.size for value in node.inputs if value not in of_batch), default=0)
        return rule.is_heavy and isinstance(plan.outputs[0], Sharded) and (is_required or weight > activation)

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
        best = next((each for each in offers if is_row_parallel(node, each[1])), None)
        if best := best or next((each for each in offers if is_column_parallel(node, rule, *each)), None):
            chosen[best[0].handle] = best[0].of_variable
        passed = (rule.from_input(node, index, sharded[v]) for index, v in enumerate(node.inputs) if v in sharded)
        if plan := best[1] if best else next(filter(None, passed), None):
            given = zip(node.outputs, plan.outputs, strict=True)
            sharded.update({value: each for value, each in given if isinstance(each, Sharded)})
        elif node.type in ("Softmax", "LogSoftmax") and node.inputs[0] in sharded:  # see `decompositions.py`
            sharded[node.output] = sharded[node.inputs[0]]
    return chosen
