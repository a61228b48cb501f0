"""Checks that a graph is well formed, and has the properties that the passes claim for it."""

import enum
import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfpar import _private
from tfpar.compiler.ir import op_types, ops
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value, joined_values
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.ir.printer import Printer
from tfpar.compiler.passes import dead_code
from tfpar.compiler.spmd.placements import REPLICATED, Partial, Sharded

_MEASURES = ("Dims", "VariableShape", "TensorListLength", "OptionalHasValue")  # equal on all, whatever they measure
_Faults = Iterator[tuple[Node | None, str]]


class Property(enum.Flag):
    NONE = 0
    ONE_DEVICE = enum.auto()  # the graph takes the global batch, and has no collective
    SHAPES = enum.auto()  # every value of known rank has its symbolic `dims`
    PER_REPLICA = enum.auto()  # the graph takes a batch shard, and each collective one tensor
    PLACED = enum.auto()  # only a collective turns a sharded or partial value into a replicated one
    BUCKETED = enum.auto()  # all-reduces are joined in buckets
    LIVE = enum.auto()  # there is no dead code


NONE, ALL, LIVE = Property.NONE, ~Property.NONE, Property.LIVE
ONE_DEVICE, SHAPES = Property.ONE_DEVICE, Property.SHAPES
PER_REPLICA, PLACED, BUCKETED = Property.PER_REPLICA, Property.PLACED, Property.BUCKETED


class InvalidGraph(AssertionError):
    """A fault in tfpar's compiler, never in the user's step."""


def before_pass(graph: Graph) -> list[object]:
    """Each op's function and attributes. A copy of an op keeps both, so `verify` can tell which ops a pass has made."""
    return [each for node in graph.walk() for each in (node.function, node.attrs)]


def verify(graph: Graph, holds: Property, when: str, printer: Printer, before: Sequence[object] | None) -> None:
    """With a dump's `printer`, values have the numbers that they have there. With `before`, new ops are checked."""
    new_ops = () if before is None else _new_ops(graph, set(map(id, before)))
    for faults in _structure(graph, set(), printer), _properties(graph, holds), new_ops:
        for node, fault in faults:
            place = f"\n  {printer.node(node, ONE_DEVICE not in holds)}" if node else ""
            raise InvalidGraph(f"tfpar's graph is invalid {when}: {fault}.{place}\nTFPAR_DUMP=folder shows each pass.")


def _structure(graph: Graph, known: set[Value | Node], printer: Printer) -> _Faults:
    """`known` has what the graphs around this one define before it. It gains what this one defines."""
    known.update(graph.params)
    own: set[Node] = set()
    for node in graph.nodes:
        for value in (value for value in node.inputs if value not in known):
            yield node, f"{printer.name(value)} is used where it is not defined"
        for each in (each for each in node.control_inputs if each not in own):
            yield node, f"an op waits for a {each.type} that does not come before it in the same graph"
        for body in node.bodies:
            yield from _structure(body, known, printer)
            known.difference_update(body.params, (value for each in body.nodes for value in each.outputs))
            known.update(body.results if node.type == "Compiled" else ())
        for value in (value for value in node.outputs if value in known or value.node is not node):
            yield node, f"{printer.name(value)} is defined by two ops"
        if fault := _signature(node):
            yield node, fault
        known.update(node.outputs)
        own.add(node)
    for value in (value for value in graph.results if value not in known):
        yield None, f"{printer.name(value)} is returned where it is not defined"


def _signature(node: Node) -> str | None:
    if node.bodies:
        given = [body.results for body in node.bodies if node.type != "Compiled"]
        if node.type == "While":  # its condition gives a flag
            given = [node.inputs, given[1], *(body.params for body in node.bodies)]
        is_fitting = all([value.dtype for value in each] == [value.dtype for value in node.outputs] for each in given)
        return None if is_fitting else "the bodies do not take and give the types of the outputs"
    if node.type in op_types.OWN:
        return None
    if not _declared_types(node.type):
        return f"{node.type} is no op of TensorFlow, and `op_types.py` does not declare it"
    return None if node.function else _operands(node)


def _operands(node: Node) -> str | None:
    """Inputs and outputs that TensorFlow's definition of the op gives one type must have one."""
    types: dict[str, tf.DType] = {}
    for values, declared in zip((node.inputs, node.outputs), _declared_types(node.type), strict=True):
        if declared is not None and len(declared) != len(values):
            return f"{node.type} has {len(values)} inputs or outputs, not {len(declared)}"
        for value, wanted in zip(values, declared or (), strict=False):
            if value.dtype != (wanted := types.setdefault(wanted, value.dtype) if isinstance(wanted, str) else wanted):
                return f"{node.type} has {value.dtype.name} where it needs {wanted.name}"
    return None


@functools.cache
def _declared_types(kind: str) -> list[list[str | tf.DType] | None]:
    """For the inputs and for the outputs: each one's type, or the attribute that has it. None if there is a list."""
    definition = _private.op_definition(kind)
    return [
        None
        if any(each.number_attr or each.type_list_attr or each.is_ref for each in arguments)
        else [each.type_attr or tf.as_dtype(each.type) for each in arguments]
        for arguments in ((definition.input_arg, definition.output_arg) if definition else ())
    ]


def _new_ops(graph: Graph, earlier: set[int]) -> _Faults:
    for node in graph.walk():
        if node.function and id(node.function) not in earlier:
            yield node, "a function hides an op from patterns; use real ops, or declare one in `op_types.py`"
        is_plain = node.inputs and not (node.function or node.bodies or node.type in op_types.OWN)
        if is_plain and id(node.attrs) not in earlier and (fault := _inferred_shapes(node)):
            yield node, fault


def _inferred_shapes(node: Node) -> str | None:
    """Lets TensorFlow make the op from placeholders."""

    def stand_in(value: Value) -> tf.Tensor:
        is_constant = value.node is not None and value.node.type == "Const"
        return ops.run_op(value.node, [])[0] if is_constant else tf.compat.v1.placeholder(value.dtype, value.shape)

    definition = _private.op_definition(node.type)
    declared = {each.name for each in definition.attr} if definition else set()
    if unknown := [name for name in node.attrs if name not in declared and not name.startswith("_")]:
        return f"{node.type} has no attribute {unknown[0]}, only {sorted(declared)}"  # TensorFlow would ignore it
    try:
        with tf.Graph().as_default():
            tensors = ops.run_op(node, list(map(stand_in, node.inputs)))
    except (TypeError, ValueError) as error:
        return f"TensorFlow refuses the op: {error}"
    for value, tensor in zip(node.outputs, tensors, strict=True):
        if tensor.dtype != value.dtype or not tensor.shape.is_compatible_with(value.shape):
            return f"{node.type} gives {tensor.dtype.name} of shape {tensor.shape}; pass such a value as `like=`"
    return None


def _properties(graph: Graph, holds: Property) -> _Faults:
    nodes = list(graph.walk())
    live = dead_code.needed(graph, graph.results, dead_code.has_effect)[0] if LIVE in holds else set(nodes)
    for node in nodes:
        if node not in live:
            yield node, "an op is dead, although the pass is said to keep LIVE"
        if node.type == "Stuck" or (ONE_DEVICE in holds and node.type in COLLECTIVES):
            yield node, f"{node.type} must not be in the graph at this point"
        if SHAPES in holds and any(v.dims is None and v.shape.rank is not None for v in node.outputs):
            yield node, "a value has no symbolic shape; call `shapes.infer_op` on a new op"
        if PER_REPLICA in holds and node.type in COLLECTIVES and len(node.outputs) != 1:
            yield node, "a collective takes several tensors before bucketing"
        if BUCKETED in holds and node.type == "AllReduce" and not node.attr("members"):
            yield node, "an all-reduce is in no bucket"
        if PLACED in holds and _skips_a_collective(node):
            yield node, "a sharded or partial value becomes replicated without a collective"
    if PLACED in holds and any(value.placement != REPLICATED for value in graph.results):
        yield None, "a result is not replicated"


def _skips_a_collective(node: Node) -> bool:
    if node.type in (*COLLECTIVES, *_MEASURES) or node.effect is Effect.ONCE:
        return False
    for taken, given in joined_values(node) if node.bodies else [(node.outputs, node.inputs)]:
        is_split = any(isinstance(value.placement, Sharded | Partial) for value in given)
        if is_split and taken and all(value.placement == REPLICATED and value.is_uniform for value in taken):
            return True
    return False
