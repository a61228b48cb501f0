"""TensorLists and optionals, in which loops and branches keep tensors. All elements of one have the same placement."""

from typing import Final, Literal, NamedTuple

import numpy as np
import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Element, Facts, Node, Value
from tfpar.compiler.ir.lengths import Length
from tfpar.compiler.spmd.placements import REPLICATED, Sharded
from tfpar.compiler.spmd.rules.base import RULES, Dims, Plan, Rule

EMPTY: Final = "empty"  # in the place of the facts of the elements, when there are none


class _Roles(NamedTuple):
    """A letter for each input and output: a Container, an Element, a Stack of elements, the element's sHape, other."""

    inputs: str
    outputs: str


_ROLES = {
    "EmptyTensorList": _Roles("H-", "C"),
    "TensorListReserve": _Roles("H-", "C"),
    "TensorListFromTensor": _Roles("SH", "C"),
    "TensorListScatterV2": _Roles("S-H-", "C"),
    "TensorListScatterIntoExistingList": _Roles("CS-", "C"),
    "TensorListPushBack": _Roles("CE", "C"),
    "TensorListSetItem": _Roles("C-E", "C"),
    "TensorListResize": _Roles("C-", "C"),
    "TensorListPopBack": _Roles("CH", "CE"),
    "TensorListGetItem": _Roles("C-H", "E"),
    "TensorListStack": _Roles("CH", "S"),
    "TensorListGather": _Roles("C-H", "S"),
    "TensorListLength": _Roles("C", "-"),
    "TensorListElementShape": _Roles("C", "H"),
    "OptionalNone": _Roles("", "C"),
    "OptionalFromValue": _Roles("E", "C"),
    "OptionalGetValue": _Roles("C", "E"),
    "OptionalHasValue": _Roles("C", "-"),
}


def meet(first: Facts, second: Facts) -> Facts:
    """The facts that hold for both."""
    dims = content = None
    if first.dims is not None and second.dims is not None and len(first.dims) == len(second.dims):
        dims = tuple(a if a == b else None for a, b in zip(first.dims, second.dims, strict=True))
    if first.content is not None and second.content is not None and first.content.shape == second.content.shape:
        content = np.where(first.content == second.content, first.content, np.array(None))
    return Facts(dims, content, _meet_elements(first.element, second.element))


def _meet_elements(first: Element, second: Element) -> Element:
    if isinstance(first, Facts) and isinstance(second, Facts):
        return meet(first, second)
    return second if first == EMPTY else first if second == EMPTY else None


def element_dims(value: Value) -> tuple[Length | None, ...] | Literal["empty"] | None:
    """The lengths that a placement of `value` refers to: for a container, those of the tensors in it."""
    facts = value.element if value.dtype == tf.variant else value.facts
    while value.dtype == tf.variant and isinstance(facts, Facts) and facts.element is not None:
        facts = facts.element
    return facts.dims if isinstance(facts, Facts) else facts


def element_facts(node: Node) -> list[Facts] | None:
    """The facts of the outputs, if this is an op on containers."""
    roles = _roles(node)
    if roles is None:
        return None
    element: Element = EMPTY
    for role, value in zip(roles.inputs, node.inputs, strict=True):
        if role in "CES":
            stacked = Facts(value.dims and value.dims[1:])
            element = _meet_elements(element, value.element if role == "C" else value.facts if role == "E" else stacked)
    if isinstance(element, Facts) and node.type in ("ZerosLike", "AddN", "TensorListResize", "TensorListSetItem"):
        element = element._replace(content=None)  # the rest of such a list holds zeros
    known = element if isinstance(element, Facts) else Facts()
    if "E" in roles.outputs and element == EMPTY and node.outputs[-1].dtype == tf.variant:
        known = Facts((), None, EMPTY)
    facts = {"C": Facts((), None, element), "E": known, "-": Facts()}
    if known.dims is not None:
        facts["S"] = Facts((None, *known.dims))
        facts["H"] = Facts((len(known.dims),), np.array(known.dims, object)) if None not in known.dims else Facts()
    return [facts.get(role, Facts()) for role in roles.outputs]


def _roles(node: Node) -> _Roles | None:
    if node.type in ("ZerosLike", "AddN") and node.output.dtype == tf.variant:
        return _Roles("C" * len(node.inputs), "C")
    roles = _ROLES.get(node.type)
    fits = roles and (len(roles.inputs), len(roles.outputs)) == (len(node.inputs), len(node.outputs))
    return roles if fits else None


class OnContainers(Rule):
    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        roles = _roles(node)
        return roles and self._plan(node, roles, roles.inputs[index], placement)

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        roles = _roles(node)
        return roles and self._plan(node, roles, roles.outputs[index], placement)

    def _plan(self, node: Node, roles: _Roles, role: str, placement: Sharded) -> Plan | None:
        is_nested = node.attr("element_dtype") == tf.variant.as_datatype_enum  # then the element's shape is empty
        if role not in "CES" or (role == "S" and placement.axis == 0) or (is_nested and "S" in "".join(roles)):
            return None
        element = placement.on(placement.axis - (role == "S"))
        placements = {"C": element, "E": element, "S": element.on(element.axis + 1)}
        plan = Plan([placements.get(each, REPLICATED) for each in roles.inputs], [])
        for each, value in zip(roles.outputs, node.outputs, strict=True):
            plan.outputs.append(placements.get(each, REPLICATED))
            dims = element_dims(value)
            if each == "H":
                return None  # where the shape is proved, it is computed without the list
            if each in "CES" and dims != EMPTY and (dims is None or dims[placements[each].axis] != placement.total):
                return None
        if "H" in roles.inputs and not is_nested and (shape := node.inputs[roles.inputs.index("H")]).dims != ():
            if len(declared := shape.lengths() or ()) <= element.axis:
                return None
            plan.inputs[roles.inputs.index("H")] = Dims.replacing(declared, element.axis, element.length)
        if node.type == "OptionalGetValue":
            any_shape = ops.attribute(list={"shape": [{"unknown_rank": True}]})
            plan.function = lambda optional: ops.run_op(node, [optional], output_shapes=any_shape)
        return plan


RULES.update(dict.fromkeys(_ROLES, lambda _: OnContainers()))
