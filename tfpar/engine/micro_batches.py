"""Runs a replica's share in pieces, one after another, and updates once with the sum of their gradients.

A piece is one more part of the global batch, so the hooks that make replicas exact make pieces exact too.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfpar import _private
from tfpar.backends import devices
from tfpar.data.shares import count_rows, cut, spec_of
from tfpar.engine.gradients import Update
from tfpar.engine.replica import NotCompilable, Replica, acting_as, over, times

ALL = 2**30


def _cannot_split(reason: object) -> ValueError:
    return ValueError(
        f"This step cannot be split into micro-batches, because {reason}. Remove micro_batch_size, and save "
        "memory with recompute=True, a smaller batch or more replicas."
    )


class PieceSize:
    """The most rows in a piece. It is a variable, so that trying another needs no new trace."""

    def __init__(self, rows: int) -> None:
        with tf.device(devices.CPU):
            self.limits = tf.Variable([0, 0], trainable=False)
        self.set(rows)

    def set(self, rows: int, pieces: int = ALL) -> None:
        """A trial runs only the first `pieces`."""
        self.rows = min(rows, ALL)
        self.limits.assign([self.rows, pieces])


class Piece(Replica):
    """Some of a replica's rows. What needs the other pieces is noted, and done before or after them."""

    def __init__(self, replica: Replica, batch: Any, pieces: tf.Tensor, totals: tf.Tensor) -> None:
        vars(self).update(vars(replica))
        self.batch, self.is_whole, self.is_piece = batch, False, True
        self.parts = self.count * tf.cast(pieces, tf.float32)
        self._hold(tf.minimum(tf.cast(count_rows(batch), tf.float32), replica.rows))
        self.postponed: list[Update] = []
        self.scaled_optimizers = set()
        self.refusal: str | None = None
        self.counts: list[tf.Tensor] = []
        self.deferred: list[tuple[Callable[..., Any], Any]] = []
        self._totals, self._graph = totals, tf.compat.v1.get_default_graph()

    def sum_vectors(self, vectors: Any) -> Any:
        self._refuse(
            "it needs all rows at once, for synchronized BatchNorm, for a loss that is no mean or sum over rows, or "
            "to clip gradients (which the optimizer's `clipnorm` can do instead)"
        )

    def total_of(self, count: tf.Tensor) -> tf.Tensor:
        self._require_own_graph()
        self.counts.append(count)
        return self._totals[len(self.counts) - 1]

    def with_all_rows(self, function: Callable[[Replica, Any], Any], values: Any) -> None:
        self._require_own_graph()
        self.deferred.append((function, values))

    def _require_own_graph(self) -> None:
        if tf.compat.v1.get_default_graph() is not self._graph:
            self._refuse("it calls a loss or metric inside a condition, loop or nested function")

    def _refuse(self, reason: str) -> None:
        self.refusal = reason  # Keras and AutoGraph wrap what is raised through them
        raise _cannot_split(reason)


def run_in_pieces(
    replica: Replica, step: Callable[[Replica], tf.Tensor], size: PieceSize, once_only: dict[int, str], xla: bool
) -> tf.Tensor:
    """The sum of what `step` returns. `once_only` names, by their handles' ids, variables that it must not change."""
    length = count_rows(replica.batch)
    with tf.device(devices.CPU):
        most_rows, most_pieces = tf.unstack(size.limits.read_value())
        pieces = (length + most_rows - 1) // most_rows
    traced: list[tuple[Piece, list[_Joined]]] = []

    def rows_of(index: tf.Tensor) -> Any:
        # As even as can be, so that BatchNorm never meets a last piece of one row.
        start, stop = (each * (length // pieces) + tf.minimum(each, length % pieces) for each in (index, index + 1))
        return cut(replica.batch, slice(start, stop))

    def on_piece(batch: Any, pieces: tf.Tensor, totals: tf.Tensor) -> tuple[Piece, tf.Tensor]:
        piece = Piece(replica, batch, pieces, totals)
        try:
            with acting_as(piece):
                return piece, step(piece)
        except (TypeError, ValueError) as error:
            if piece.refusal:
                raise _cannot_split(piece.refusal) from None
            if tf.is_tensor(length):
                raise
            # It has been traced for this fixed length already.
            raise _cannot_split("it needs the batch's length as a Python number, not as tf.shape(x)[0]") from error

    def packed(*arguments: Any) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        piece, value = on_piece(*arguments)
        _require_splittable(piece, once_only)
        parts = [_Joined(value), *(_Joined(_weighted(update, replica)) for update in piece.postponed)]
        parts += [_Joined(values, over(piece.weight, replica.weight)) for _, values in piece.deferred]
        traced.append((piece, parts))
        return [each for part in parts for each in part.sums], [each for part in parts for each in part.rows]

    specs = spec_of(replica.batch, any_rows=True), tf.TensorSpec([], tf.int32), tf.TensorSpec([None], tf.float32)
    function = tf.function(packed, autograph=False, jit_compile=xla or None).get_concrete_function(*specs)
    (piece, parts), runs, totals = traced[-1], tf.minimum(pieces, most_pieces), tf.zeros(0)
    if piece.counts:
        # A masked loss divides by a count over all pieces. So first run just the ops that lead to those counts.
        def counts(index: tf.Tensor) -> tf.Tensor:
            return tf.stack(on_piece(rows_of(index), pieces, tf.zeros(len(piece.counts)))[0].counts)

        whole = tf.compat.v1.wrap_function(counts, [tf.TensorSpec([], tf.int32)])
        pruned = whole.prune(whole.inputs[0], whole.outputs[0])
        (own,), _ = _repeat(lambda index: ([pruned(index)], []), runs, whole.outputs, [])
        totals = replica.sum_vector(own)
    sums, rows = map(iter, _repeat(lambda i: function(rows_of(i), pieces, totals), runs, *function.structured_outputs))
    value, *rest = (part.unpack(sums, rows) for part in parts)
    for update, gradients in zip(piece.postponed, rest, strict=False):
        update.optimizer.apply(gradients, update.variables)
    for (finish, _), values in zip(piece.deferred, rest[len(piece.postponed) :], strict=True):
        finish(replica, values)
    return value


def _repeat(
    function: Callable[[tf.Tensor], Any], count: tf.Tensor, sums_like: list[Any], rows_like: list[Any]
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Adds up the first list that `function(index)` returns, and joins the second along its rows."""

    def body(index: tf.Tensor, sums: list[tf.Tensor], arrays: list[tf.TensorArray]) -> Any:
        new_sums, new_rows = function(index)
        with tf.control_dependencies([*new_sums, *new_rows]):
            return (
                index + 1,
                [tf.ensure_shape(old + new, old.shape) for old, new in zip(sums, new_sums, strict=True)],
                [array.write(index, new) for array, new in zip(arrays, new_rows, strict=True)],
            )

    zeros = [tf.zeros(each.shape, each.dtype) for each in sums_like]
    arrays = [tf.TensorArray(each.dtype, count, infer_shape=False) for each in rows_like]
    _, sums, arrays = tf.while_loop(lambda index, *_: index < count, body, (0, zeros, arrays), parallel_iterations=1)
    shapes = ([None, *each.shape[1:]] if each.shape.rank else None for each in rows_like)
    return sums, [tf.ensure_shape(array.concat(), shape) for array, shape in zip(arrays, shapes, strict=True)]


class _Joined:
    """A nest of one piece's values, and how those of all pieces become one.

    Without a `weight` its dense tensors are added up. With one they are rows, or scalars that stand for all rows.
    """

    def __init__(self, values: Any, weight: tf.Tensor | None = None) -> None:
        self._values, self._holds_rows = values, weight is not None
        self.sums: list[tf.Tensor] = []
        self.rows: list[tf.Tensor] = []

        def add(tensor: tf.Tensor) -> tf.Tensor:
            self.sums.append(tensor if weight is None else times(tf.cast(tensor, tf.float32), weight))
            return tensor

        def append(tensor: tf.Tensor) -> tf.Tensor:
            self.rows.append(tensor)
            return tensor

        self._map(add, append)

    def unpack(self, sums: Any, rows: Any) -> Any:
        def next_sum(like: tf.Tensor) -> tf.Tensor:
            return tf.cast(next(sums) if like.dtype.is_floating else tf.round(next(sums)), like.dtype)

        return self._map(next_sum, lambda _: next(rows))

    def _map(self, on_sum: Callable[[Any], Any], on_rows: Callable[[Any], Any]) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, _Sparse):
                return tf.IndexedSlices(on_rows(value.values), on_rows(value.indices), tf.constant(value.shape))
            if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
                raise _cannot_split("a metric of your own takes ragged or sparse values")
            if not isinstance(value, tf.Tensor):
                return value
            if not self._holds_rows or value.shape.rank == 0:
                return on_sum(value)
            result, mask = on_rows(value), _private.keras_mask(value)
            if mask is not None:
                _private.set_keras_mask(result, on_rows(mask))
            return result

        return tf.nest.map_structure(convert, self._values)


class _Sparse:
    def __init__(self, values: tf.Tensor, indices: tf.Tensor, shape: list[int]) -> None:
        self.values, self.indices, self.shape = values, indices, shape


def _weighted(update: Update, replica: Replica) -> list[Any]:
    """A piece's gradients as their part of the replica's."""
    factor = over(update.weight, replica.weight)

    def weighted(gradient: Any, variable: Any) -> Any:
        if isinstance(gradient, tf.IndexedSlices):
            return _Sparse(times(gradient.values, factor), gradient.indices, list(variable.shape))
        return None if gradient is None else tf.ensure_shape(times(gradient, factor), variable.shape)

    return list(map(weighted, update.gradients, update.variables))


def _require_splittable(piece: Piece, once_only: dict[int, str]) -> None:
    graph = tf.compat.v1.get_default_graph()
    try:
        for update in piece.postponed:
            update.require_unused_afterwards()
    except NotCompilable as reason:
        raise _cannot_split(reason) from None
    names = {id(inner): once_only[id(outer)] for outer, inner in graph.captures if id(outer) in once_only}
    for op in graph.get_operations():
        for handle in _private.written_resources(op):
            if id(handle) in names:
                raise _cannot_split(f"it changes {names[id(handle)]} itself, and would do so once for each piece")
