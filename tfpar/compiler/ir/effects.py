"""What an op does besides computing its outputs."""

import re
from collections.abc import Iterable, Iterator

import tensorflow as tf

from tfpar.compiler.ir.graph import Effect, Node, Value

ARITHMETIC = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}  # with the op that gives the new value
ASSIGNMENTS = frozenset({"AssignVariableOp", *ARITHMETIC})
_CHECKS = {"Assert", "CheckNumerics", "CheckNumericsV2"}
_READS = re.compile(r"ReadVariableOp|ResourceGather|VariableShape|VarIsInitialized|LookupTable(Find|Size|Export)")
_WRITES = re.compile(
    r"Assign|Resource|DisableCopyOnRead|Rng|Stateful|LookupTable|InitializeTable|TensorArray|Stack"
    r"|Horovod|Collective|Nccl"
)
# TensorFlow calls these stateful only to keep them from being merged.
_PURE = re.compile(r"Empty$|DeepCopy|CudnnRNN")
_OPAQUE_TYPES = (tf.resource, tf.variant)


def classify(op: tf.Operation, is_stateful: bool) -> Effect:
    """An op with state that is not known here runs once, and its results are broadcast."""
    kind = op.type
    if kind in _CHECKS:
        return Effect.CHECK
    if not is_stateful:
        return Effect.ONCE if "PyFunc" in kind else Effect.NONE
    if _READS.match(kind):
        return Effect.READ
    if _PURE.match(kind) and not ("dropout" in op.node_def.attr and op.get_attr("dropout")):
        return Effect.NONE
    makes_handle = op.outputs and all(each.dtype in _OPAQUE_TYPES for each in op.outputs) and "GetNext" not in kind
    return Effect.WRITE if _WRITES.match(kind) or makes_handle else Effect.ONCE


def of_new_op(kind: str) -> Effect:
    if kind in _CHECKS:
        return Effect.CHECK
    return Effect.READ if _READS.match(kind) else Effect.WRITE if _WRITES.match(kind) else Effect.NONE


def strongest(node: Node) -> Effect:
    return max(each.effect for each in node.walk()) if node.bodies else node.effect


def is_pure(node: Node) -> bool:
    return strongest(node) is Effect.NONE


def only_checks(node: Node) -> bool:
    if not node.bodies:
        return node.effect is Effect.CHECK
    return {each.effect for each in node.walk()} - {Effect.NONE, Effect.READ} == {Effect.CHECK}


def accesses(node: Node) -> Iterator[tuple[Value, bool]]:
    """Each resource that the node or its bodies use, and whether it may change."""
    for each in node.walk():
        if each.effect:
            changes = each.effect is not Effect.READ and each.type != "Demand"
            yield from ((value, changes) for value in each.inputs if value.dtype == tf.resource)


def unchanged_by(node: Node, handles: Iterable[Value]) -> set[Value]:
    """Those of the resources that the node and its bodies provably leave as they are."""
    changed = {handle for handle, changes in accesses(node) if changes}
    if strongest(node) is Effect.ONCE or not all(map(is_captured, changed)):
        return set()
    return set(filter(is_captured, handles)) - changed


def is_captured(value: Value) -> bool:
    """A resource that is not captured may be any of those that are."""
    return value.node is not None and value.node.type == "Captured"


def is_python_call(node: Node) -> bool:
    return "PyFunc" in node.type


def is_variable_op(node: Node) -> bool:
    return bool(re.match("ReadVariable|Variable|VarIs|Assign|Resource|DisableCopy|Rng|Stateful", node.type))
