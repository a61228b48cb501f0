"""Extracts from a traced function the ops that compute the names of the files that it reads."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfpar import _private
from tfpar.compiler.analysis import functions
from tfpar.compiler.analysis.function_digests import is_repeatable_op
from tfpar.compiler.analysis.functions import Function
from tfpar.compiler.ir.importer import CALLS, attrs_of

_READERS = re.compile(r"ReadFile|(TFRecord|TextLine|FixedLengthRecord|CSV)Dataset(V2)?")


class _Call(NamedTuple):
    """The call whose body a tensor is in."""

    op: tf.Operation
    caller: "_Call | None"


_Place = tuple[tf.Tensor, _Call | None]


def may_read_files(function: Function) -> bool:
    return any(_READERS.fullmatch(name) or "PyFunc" in name for name in functions.op_types(function.graph))


class FileNames:
    """Where a name cannot be computed apart, as inside a loop, it gives the texts that the name is made from.

    A Python call may read any file, so its text arguments count too.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._computable: dict[tuple[tf.Operation, _Call | None], bool] = {}
        self.reads_files = False  # with TensorFlow's ops
        self.is_exact = True  # whether it gives all the files that are read, and nothing else
        self._places = list(self._find(function.graph, None))

    def __bool__(self) -> bool:
        return bool(self._places)

    def __call__(self, arguments: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        """Adds to the current graph a vector of names for each op that reads."""
        graph = tf.compat.v1.get_default_graph()
        given = [*arguments, *self._function.captured_inputs]
        inputs = {inner.op: outer for inner, outer in zip(self._function.graph.inputs, given, strict=True)}

        @functools.cache
        def outputs(op: tf.Operation, call: _Call | None) -> list[tf.Tensor]:
            if op in inputs and call is None:
                return [inputs[op]]
            operands, types = [copy(each, call) for each in op.inputs], [each.dtype for each in op.outputs]
            return list(_private.create_op(graph, op.type, operands, types, attrs_of(op), None).outputs)

        def copy(tensor: tf.Tensor, call: _Call | None) -> tf.Tensor:
            tensor, call = _through_calls(tensor, call)
            return outputs(tensor.op, call)[tensor.value_index]

        return tuple(tf.reshape(copy(*place), [-1]) for place in self._places)

    def _find(self, graph: tf.Graph, call: _Call | None) -> Iterator[_Place]:
        for op in graph.get_operations():
            bodies = functions.bodies(op)
            if op.type in CALLS:
                yield from self._find(bodies[0], _Call(op, call))
                continue
            types = {op.type}.union(*map(functions.op_types, bodies))
            reads = any(map(_READERS.fullmatch, types))
            self.reads_files |= reads
            if _READERS.fullmatch(op.type) and self._can_compute(op.inputs[0], call):
                yield op.inputs[0], call
            elif reads or any("PyFunc" in each for each in types):
                self.is_exact = False
                yield from self._texts_behind(op, call)

    def _texts_behind(self, op: tf.Operation, call: _Call | None) -> Iterator[_Place]:
        pending, seen = [(each, call) for each in op.inputs], set()
        while pending:
            tensor, call = _through_calls(*pending.pop())
            if (tensor.name, call) in seen:
                continue
            seen.add((tensor.name, call))
            if tensor.dtype == tf.string and self._can_compute(tensor, call):
                yield tensor, call
            elif tensor.dtype in (tf.string, tf.variant):
                pending += [(each, call) for each in tensor.op.inputs]

    def _can_compute(self, tensor: tf.Tensor, call: _Call | None) -> bool:
        tensor, call = _through_calls(tensor, call)
        if (key := (tensor.op, call)) not in self._computable:
            op = tensor.op
            is_plain = is_repeatable_op(op) and not functions.bodies(op)
            is_light = op.type != "ReadFile" and "Dataset" not in op.type
            self._computable[key] = is_plain and is_light and all(self._can_compute(each, call) for each in op.inputs)
        return self._computable[key]


def _through_calls(tensor: tf.Tensor, call: _Call | None) -> _Place:
    """The same value, where an op makes it or the outermost function gets it."""
    if tensor.op.type in CALLS:
        return _through_calls(functions.bodies(tensor.op)[0].outputs[tensor.value_index], _Call(tensor.op, call))
    if call and tensor.op.type == "Placeholder":
        place = [each.op for each in tensor.graph.inputs].index(tensor.op)
        return _through_calls(call.op.inputs[place], call.caller)
    return tensor, call
