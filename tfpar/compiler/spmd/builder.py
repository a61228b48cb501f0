"""A replica's graph while it is being built: the open loops and branches, and lengths as tensors."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar.compiler.ir import lengths, ops
from tfpar.compiler.ir.graph import Effect, Graph, Node, Origin, Value
from tfpar.compiler.ir.lengths import Derived, Length, LocalRows, Symbol
from tfpar.compiler.spmd.placements import WeightRows

_INDEX = Value(tf.int32, [])
_DERIVATIONS = {
    "max": tf.maximum,
    "min": tf.minimum,
    "div": tf.math.floordiv,
    "mod": tf.math.floormod,
    "broadcast": lambda first, second: tf.where(tf.equal(first, 1), second, first),
}


@dataclasses.dataclass
class _Scope:
    graph: Graph
    is_loop: bool = False
    made: dict[Any, Any] = dataclasses.field(default_factory=dict)


class Builder:
    """The graph is the same for all replicas. It learns which one runs it from a "Replica" node.

    With micro-batches, a replica's rows are divided again, and a "MicroBatch" node tells which piece of how many is meant.
    """

    def __init__(self, replicas: int, has_micro_batches: bool, measure: Callable[[Symbol], Value]) -> None:
        self.replicas, self.has_micro_batches, self._measure = replicas, has_micro_batches, measure
        self.graph = Graph()
        self._scopes = [_Scope(self.graph)]
        self._opened: dict[Graph, _Scope] = {}
        self.origin = Origin()  # of the nodes that are added
        self._counts: dict[Length, Value] = {}
        self.replica = self.add(Node("Replica", [], [_INDEX.like()]), is_uniform=False).output
        self.pieces: list[Value] = []
        if has_micro_batches:
            self.pieces = self.add(Node("MicroBatch", [], [_INDEX.like(), _INDEX.like()]), is_uniform=False).outputs

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def add(self, node: Node, is_uniform: bool | None = None) -> Node:
        is_uniform = all(value.is_uniform for value in node.inputs) if is_uniform is None else is_uniform
        for value in node.outputs:
            value.depth, value.is_uniform = self.depth, is_uniform
        self._scopes[-1].graph.nodes.append(node)
        return node

    def call(self, kind: str, function: Callable[..., Any], inputs: Sequence[Value], like: Value) -> Value:
        return self.add(ops.computed(kind, function, inputs, like, self.origin)).output

    def collective(self, kind: str, inputs: Sequence[Value], like: Value, **attrs: Any) -> Value:
        node = Node(kind, list(inputs), [like.like()], attrs, self.origin, Effect.NONE)
        return self.add(node, is_uniform=kind != "ReduceScatter").output

    @contextlib.contextmanager
    def inside(self, body: Graph, is_loop: bool) -> Iterator[None]:
        self._scopes.append(self._opened.setdefault(body, _Scope(body, is_loop)))
        try:
            yield
        finally:
            self._scopes.pop()

    def made(self, key: Any) -> Any:
        return next((scope.made[key] for scope in self._scopes if key in scope.made), None)

    def once(self, key: Any, depth: int, make: Callable[[], Any], is_cheap: bool = False) -> Any:
        """What `make` gives, made only once, and outside the loops that lie deeper than `depth`.

        It stays inside a branch, which may not be taken. Pieces cannot meet there, so then it does not.
        """
        if (found := self.made(key)) is not None:
            return found
        scopes = self._scopes
        home = self.depth
        while home > depth and (is_cheap or self.has_micro_batches or scopes[home].is_loop):
            home -= 1
        self._scopes = scopes[: home + 1]
        try:
            scopes[home].made[key] = found = make()
        finally:
            self._scopes = scopes
        return found

    def dims(self, wanted: Iterable[Length], dtype: tf.DType = tf.int32, shape: Any = None) -> Value:
        """The lengths as a tensor: a vector, unless `shape` says otherwise."""
        values = tuple(wanted)
        shape = (len(values),) if shape is None else tuple(shape)

        def make() -> Value:
            unknowns = lengths.unknowns(values)
            if not unknowns:
                return self.add(ops.constant(np.array(values).reshape(shape), dtype, self.origin)).output
            inputs = [self._unknown(each) for each in unknowns]
            if not shape and values[0] == lengths.length_of(unknowns[0]) and inputs[0].dtype == dtype:
                return inputs[0]

            def evaluate(*tensors: tf.Tensor) -> tf.Tensor:
                known = {each: tf.cast(tensor, dtype) for each, tensor in zip(unknowns, tensors, strict=True)}
                elements = [tf.convert_to_tensor(lengths.evaluate(each, known.get), dtype) for each in values]
                packed = tf.stack(elements) if shape else elements[0]
                return tf.reshape(packed, shape) if len(shape) > 1 else packed

            return self.call("Dims", evaluate, inputs, Value(dtype, shape))

        return self.once((values, dtype, shape), lengths.depth_of(values), make, is_cheap=True)

    def length(self, length: Length) -> Value:
        return self.dims([length], shape=())

    def divide(self, rows: Length, counts: Value) -> None:
        """Notes how many of an input's rows each replica holds."""
        self._counts[rows] = counts

    @property
    def input_rows(self) -> list[Length]:
        return list(self._counts)

    def counts(self, rows: Length) -> Value:
        """How many of so many rows each replica holds."""

        def evenly(total: tf.Tensor) -> tf.Tensor:
            return ops.even_counts(total, self.replicas)

        def make() -> Value:
            return self.call("Dims", evenly, [self.length(rows)], Value(tf.int32, [self.replicas]))

        return self._counts.get(rows) or self.once(("counts", rows), lengths.depth_of([rows]), make, is_cheap=True)

    def span(self, rows: Length) -> list[Value]:
        """The first of this share's rows, their number, and the first again, counted within the replica's."""

        def locate(counts: tf.Tensor, replica: tf.Tensor, *pieces: tf.Tensor) -> list[tf.Tensor]:
            start, count = tf.reduce_sum(counts[:replica]), counts[replica]
            if not pieces:
                return [start, count, tf.constant(0)]
            piece, number = pieces
            first, last = (each * (count // number) + tf.minimum(each, count % number) for each in (piece, piece + 1))
            return [start + first, last - first, first]

        def make() -> list[Value]:
            pieces = () if isinstance(rows, WeightRows) else self.pieces
            inputs, outputs = [self.counts(rows), self.replica, *pieces], [_INDEX.like() for _ in range(3)]
            return self.add(Node("Dims", inputs, outputs, origin=self.origin, function=locate)).outputs

        return self.once(("span", rows), lengths.depth_of([rows]), make, is_cheap=True)

    def _unknown(self, unknown: lengths.Unknown) -> Value:
        if isinstance(unknown, LocalRows):
            return self.span(unknown.rows)[not unknown.is_start]

        def make() -> Value:
            if isinstance(unknown, Derived):
                may_overflow = any(lengths.complexity(each) > 1 for each in unknown.operands)
                operands = [self.dims([each], tf.int64 if may_overflow else tf.int32, ()) for each in unknown.operands]
                return self.call("Dims", _DERIVATIONS[unknown.op], operands, operands[0])
            counts = self._counts.get(lengths.length_of(unknown))
            return self.call("Dims", tf.reduce_sum, [counts], _INDEX) if counts else self._measure(unknown)

        return self.once(unknown, unknown.depth, make, is_cheap=True)
