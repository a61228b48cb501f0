"""Builds a replica's graph: tracks the open loops and branches, caches values, and turns lengths into tensors."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfpar.compiler.ir import lengths, ops
from tfpar.compiler.ir.graph import Graph, Node, Origin, Value
from tfpar.compiler.ir.lengths import Derived, Length, LocalRows, Symbol
from tfpar.compiler.spmd.placements import WeightRows

_T = TypeVar("_T")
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
    cache: dict[Hashable, Any] = dataclasses.field(default_factory=dict)


class Builder:
    """The graph is the same for all replicas. A "Replica" node tells it which one is running it.

    With micro-batches, each replica's rows are sharded again, and a "MicroBatch" node tells which of how many is meant.
    """

    def __init__(self, replicas: int, has_micro_batches: bool, measure: Callable[[Symbol], Value]) -> None:
        self.replicas, self.has_micro_batches, self._measure = replicas, has_micro_batches, measure
        self.graph = Graph()
        self._scopes = [_Scope(self.graph)]
        self._opened: dict[Graph, _Scope] = {}
        self.origin = Origin()  # of the nodes that are added
        self._counts: dict[Length, Value] = {}
        self.replica = self.add(Node("Replica", [], [_INDEX.like()]), is_uniform=False).output
        self.micro_batch: list[Value] = []  # its index, and the number of micro-batches
        if has_micro_batches:
            self.micro_batch = self.add(Node("MicroBatch", [], [_INDEX.like(), _INDEX.like()]), False).outputs

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def add(self, node: Node, is_uniform: bool | None = None) -> Node:
        is_uniform = all(value.is_uniform for value in node.inputs) if is_uniform is None else is_uniform
        for value in node.outputs:
            value.depth, value.is_uniform = self.depth, is_uniform
        self._scopes[-1].graph.nodes.append(node)
        return node

    def call(self, kind: str, function: Callable[..., tf.Tensor], inputs: Sequence[Value], like: Value) -> Value:
        return self.add(ops.computed(kind, function, inputs, like, self.origin)).output

    def collective(self, kind: str, inputs: Sequence[Value], like: Value, **attrs: object) -> Value:
        node = Node(kind, list(inputs), [like.like()], attrs, self.origin)
        return self.add(node, is_uniform=kind != "ReduceScatter").output

    @contextlib.contextmanager
    def inside(self, body: Graph, is_loop: bool) -> Iterator[None]:
        self._scopes.append(self._opened.setdefault(body, _Scope(body, is_loop)))
        try:
            yield
        finally:
            self._scopes.pop()

    def cached(self, key: Hashable) -> Any:
        return next((scope.cache[key] for scope in self._scopes if key in scope.cache), None)

    def once(self, key: Hashable, depth: int, make: Callable[[], _T], is_cheap: bool = False) -> _T:
        """Caches what `make` builds, and hoists it out of the loops that lie deeper than `depth`.

        It stays inside a branch, which may not be taken, unless it is cheap or there are micro-batches: those cannot
        be summed or joined inside a branch.
        """
        if (found := self.cached(key)) is not None:
            return found
        scopes, target = self._scopes, self.depth
        while target > depth and (is_cheap or self.has_micro_batches or scopes[target].is_loop):
            target -= 1
        self._scopes = scopes[: target + 1]
        try:
            scopes[target].cache[key] = found = make()
        finally:
            self._scopes = scopes
        return found

    def dims(self, wanted: Iterable[Length], dtype: tf.DType = tf.int32, shape: Sequence[int] | None = None) -> Value:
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

    def set_counts(self, rows: Length, counts: Value) -> None:
        """Notes how many of an input's rows each replica holds."""
        self._counts[rows] = counts

    @property
    def input_rows(self) -> list[Length]:
        return list(self._counts)

    def counts(self, rows: Length) -> Value:
        """How many of `rows` rows each replica holds: as an input has them, or else evenly."""

        def make() -> Value:
            like = Value(tf.int32, [self.replicas])
            return self.call("Dims", lambda total: ops.even_counts(total, self.replicas), [self.length(rows)], like)

        return self._counts.get(rows) or self.once(("counts", rows), lengths.depth_of([rows]), make, is_cheap=True)

    def span(self, rows: Length) -> list[Value]:
        """This shard's first row, its number of rows, and its first row counted within the replica's rows."""

        def locate(counts: tf.Tensor, replica: tf.Tensor, *micro_batch: tf.Tensor) -> list[tf.Tensor]:
            start, count = tf.reduce_sum(counts[:replica]), counts[replica]
            if not micro_batch:
                return [start, count, tf.constant(0)]
            index, number = micro_batch
            first, last = (each * (count // number) + tf.minimum(each, count % number) for each in (index, index + 1))
            return [start + first, last - first, first]

        def make() -> list[Value]:
            micro_batch = () if isinstance(rows, WeightRows) else self.micro_batch
            inputs, outputs = [self.counts(rows), self.replica, *micro_batch], [_INDEX.like() for _ in range(3)]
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
