"""A digest of what a dataset's function computes, equal in every process. It is stored, so it must never change."""

import dataclasses
import re
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar._digests import hashed
from tfpar.compiler.analysis.functions import Function, all_ops, bodies, op_types
from tfpar.compiler.ir import lookup_tables

_OfValue = Callable[[np.ndarray], object]
_NAMES_AND_SEEDS = re.compile(r"_.*|token|seed2?|shared_name|container|metadata|config(_proto)?|output_shapes")
_SEED_INPUTS = ("seed", "seed2", "key", "counter")
_READS = re.compile(r"LookupTable(Find|Size|Export)V2|ReadVariableOp|ResourceGather(Nd)?|VariableShape")
_WRITES = re.compile(r"Assign\w*VariableOp|ResourceScatter\w+|Rng\w+|LookupTable(Insert|Remove|Import)V2")
_HARMLESS = re.compile(
    r"Assert|PrintV2|ReadFile|(TFRecord|TextLine|FixedLengthRecord|CSV|Tensor|TensorSlice|Range)Dataset(V2)?"
)


@dataclasses.dataclass(frozen=True)
class Description:
    digest: str  # of its ops, constants and tables
    variables: str  # of the values of the variables that it only reads
    is_complete: bool  # whether those two, its arguments and the files that it reads decide its results


def describe(function: Function, of_value: _OfValue, with_seeds: bool = False) -> Description:
    """`of_value` stands for a constant. A table or variable that the function changes is state, and does not count."""
    graph, captured = function.graph, function.captured_inputs
    variables = {id(each.handle): each for each in function.variables}
    seeds = set() if with_seeds else _seeds(graph)
    first = len(graph.inputs) - len(captured)
    arguments: list[object] = [*range(first)]
    values, is_complete = [], is_repeatable(function)
    for inner, outer in zip(graph.inputs[first:], captured, strict=True):
        found: object = None
        if outer.dtype not in (tf.resource, tf.variant):
            found = "seed" if inner.name in seeds else of_value(_as_array(outer))
        elif outer.dtype == tf.resource and all(_READS.fullmatch(op.type) for op in _users(inner)):
            if id(outer) in variables:
                found = "variable"
                values.append(of_value(_as_array(variables[id(outer)].read_value())))
            else:
                types = (lookup_tables.types_looked_up(op.type, op.node_def.attr) for op in _users(inner))
                found = lookup_tables.digest(outer, filter(None, types))
        arguments.append(found)
        is_complete &= found is not None
    return Description(_of_graph(graph, arguments, of_value, with_seeds), hashed(values), is_complete)


def holds_other_data(function: Function) -> bool:
    """Whether it reads from a dataset, an iterator or the like, of which a graph has only a handle."""
    captured = function.graph.inputs[len(function.graph.inputs) - len(function.captured_inputs) :]
    users = (op for each in captured if each.dtype == tf.resource for op in _users(each))
    is_known = all(_READS.fullmatch(op.type) or _WRITES.fullmatch(op.type) for op in users)
    return not is_known or any(each.dtype == tf.variant for each in captured)


def is_repeatable(function: Function) -> bool:
    """Whether one more run changes nothing, and gives the same again."""
    return all(map(is_repeatable_op, all_ops(function.graph)))


def is_repeatable_op(op: tf.Operation) -> bool:
    """The functions that it calls are not looked at."""
    if "PyFunc" in op.type:
        return False
    is_known = _READS.fullmatch(op.type) or _HARMLESS.fullmatch(op.type)
    return bool(is_known or not op.op_def.is_stateful or (bodies(op) and "Dataset" not in op.type))


def may_never_end(function: Function) -> bool:
    return any("Repeat" in name for name in op_types(function.graph))


def keeps_count(function: Function) -> bool:
    """Whether it writes to a table, or to a variable without being random, which would explain that as a seed."""
    written = list(filter(_WRITES.fullmatch, op_types(function.graph)))
    return any("Table" in each for each in written) or bool(written and not _has_random_ops(function.graph))


def _users(handle: tf.Tensor) -> Iterator[tf.Operation]:
    """The ops that get this handle, followed into calls, loops and branches."""

    def handles(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return [each for each in tensors if each.dtype == tf.resource]

    for op in handle.consumers():
        given, inner = handles(op.inputs), [handles(body.inputs) for body in bodies(op)]
        if op.type == "Identity":
            yield from _users(op.outputs[0])
        elif inner and all(len(each) == len(given) for each in inner):
            places = [place for place, each in enumerate(given) if each is handle]
            yield from (user for each in inner for place in places for user in _users(each[place]))
        else:
            yield op


def _seeds(graph: tf.Graph) -> set[str]:
    """The small integers from which random ops get their seeds. Many programs pick those anew at each start."""
    pending = []
    for op in graph.get_operations():
        if _is_random(op):
            named = zip(op.inputs, op.op_def.input_arg, strict=False)
            pending += [each for each, arg in named if arg.name in _SEED_INPUTS]
        elif any(map(_has_random_ops, bodies(op))):
            pending += op.inputs
    found: dict[str, tf.Tensor] = {}
    while pending:
        if (tensor := pending.pop()).name not in found and tensor.dtype.is_integer:
            found[tensor.name] = tensor
            pending += tensor.op.inputs
    return {name for name, each in found.items() if each.shape.num_elements() in (1, 2)}


def _has_random_ops(graph: tf.Graph) -> bool:
    return any(map(_is_random, all_ops(graph)))


def _is_random(op: tf.Operation) -> bool:
    return any(arg.name == "seed" or arg.name == "counter" for arg in op.op_def.input_arg)


def _of_graph(graph: tf.Graph, arguments: list[object], of_value: _OfValue, with_seeds: bool) -> str:
    """Only what the results are computed from counts: an assertion's text has the names of layers."""
    seeds = set() if with_seeds else _seeds(graph)
    known = {each.op: hashed((argument, each.dtype)) for each, argument in zip(graph.inputs, arguments, strict=True)}

    def settings(op: tf.Operation) -> object:
        attrs = op.node_def.attr
        if op.type == "Const":
            value = "seed" if op.outputs[0].name in seeds else of_value(tf.make_ndarray(attrs["value"].tensor))
            return op.outputs[0].dtype, value
        kept = (name for name, value in attrs.items() if not (value.func.name or value.list.func))
        names = sorted(name for name in kept if not _NAMES_AND_SEEDS.fullmatch(name))
        plain = [(name, attrs[name].SerializeToString(deterministic=True)) for name in names]
        inner = [_of_graph(body, [*range(len(body.inputs))], of_value, with_seeds) for body in bodies(op)]
        return _private.calls_by_type(op) or op.type, plain, inner

    def named(tensors: list[tf.Tensor]) -> list[tuple[str, int]]:
        return [(known[each.op], each.value_index) for each in tensors]

    pending = [each.op for each in graph.outputs]
    while pending:
        op = pending.pop()
        if missing := [each.op for each in op.inputs if each.op not in known]:
            pending += [op, *missing]
        elif op not in known:
            known[op] = hashed((settings(op), named(op.inputs)))
    return hashed(named(graph.outputs))


def _as_array(tensor: tf.Tensor) -> np.ndarray:
    return np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)
