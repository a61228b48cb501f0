"""Lets the backward pass compute activations again, block by block, instead of keeping them.

The traced graph is rewritten, and the model is not called again. Only ops without side effects are repeated,
on the values that they had. So dropout draws the same mask, and BatchNorm moves its statistics once.
"""

import contextlib
import difflib
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.engine import hooks
from tfpar.engine.replica import Replica

_SMALL = 2048  # values, such as a layer's statistics, that are cheaper to keep
_ASSUMED_LENGTH = 64  # of an axis that the trace leaves open; only the blocks' proportions depend on it
_SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank"}
_NEVER_REPEATED = re.compile("Placeholder|Const$|Horovod|Nccl|PyFunc|__")

Block = list[tf.Operation]


def layer_hooks(layers: list[keras.Layer], names: Sequence[str]) -> Iterator[hooks.Hook]:
    """Notes which ops the named layers make. A name is a layer's own, or that of the attribute that holds it."""
    known: dict[str, list[keras.Layer]] = {}
    for layer in layers:
        known.setdefault(layer.name, []).append(layer)
    for name, value in (item for layer in layers for item in vars(layer).items() if not item[0].startswith("_")):
        members = value if isinstance(value, list | tuple) else [value]
        if held := [each for each in members if isinstance(each, keras.Layer)]:
            known.setdefault(name, held)
    for name in names:
        if name not in known:
            nearest = ", ".join(difflib.get_close_matches(name, known, 5, cutoff=0))
            raise ValueError(f"recompute names {name!r}, but the model has no such layer. The nearest: {nearest}.")
    for layer in {id(layer): layer for name in names for layer in known[name]}.values():
        yield hooks.on_replicas(layer, "call", _noting_ops)


def _noting_ops(replica: Replica, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    graph = tf.compat.v1.get_default_graph()
    first = graph.version
    result = original(*args, **kwargs)
    replica.layer_spans.append((graph, first, graph.version))
    return result


@contextlib.contextmanager
def rewriting(replica: Replica) -> Iterator[None]:
    """Applies `recompute` to the ops that this replica traces in the block."""
    graph = tf.compat.v1.get_default_graph()
    first, device = graph.version, tf.no_op().device
    yield
    everything = graph.get_operations()
    ops = [op for op in everything[first:] if op.device == device]  # a process's replicas share the graph
    backward: set[tf.Operation] = set()
    for op in ops:
        if "gradient_tape/" in op.name or not backward.isdisjoint([*(t.op for t in op.inputs), *op.control_inputs]):
            backward.add(op)
    if replica.options.recompute is True:
        passes = (list(run) for is_backward, run in itertools.groupby(ops, backward.__contains__) if not is_backward)
        blocks = [block for forward in passes for block in _divide(forward, backward)]
    else:
        blocks = [everything[start:stop] for owner, start, stop in replica.layer_spans if owner is graph]
    if not _Rewiring(blocks, backward).run(ops) and replica.index == 0:
        warnings.warn(
            "recompute found nothing to save in this step. It needs several layers between which to cut, and does "
            "not look inside recurrent layers, loops, conditions or nested tf.functions.",
            stacklevel=2,
        )


def _divide(forward: Block, backward: set[tf.Operation]) -> list[Block]:
    """The blocks with the lowest peak: one block's activations, plus what was kept at all earlier cuts.

    The last block is left out, since the backward pass starts with it.
    """
    position = {op: index for index, op in enumerate(forward)}
    stored, crossing = np.zeros(len(forward) + 1), np.zeros(len(forward) + 2)
    for index, op in enumerate(forward):
        for tensor in op.outputs if _can_repeat(op) else ():
            users = _users(tensor)
            stored[index + 1] += _bytes(tensor) * any(user in backward for user in users)
            crossing[index + 1] += _bytes(tensor)
            crossing[max([index, *(position.get(user, 0) for user in users)]) + 1] -= _bytes(tensor)
    stored, crossing = stored.cumsum(), crossing.cumsum()

    def cuts_within(budget: float) -> list[int] | None:
        kept, previous = np.zeros(len(stored)), [0] * len(stored)
        for stop in range(1, len(stored)):
            options = np.where(kept[:stop] + stored[stop] - stored[:stop] <= budget, kept[:stop], np.inf)
            previous[stop] = int(options.argmin())  # the earliest of equals, which leaves more to the last block
            kept[stop] = options[previous[stop]] + crossing[stop]
        cuts = [previous[-1]]
        while cuts[0]:
            cuts.insert(0, previous[cuts[0]])
        return cuts if np.isfinite(kept[-1]) else None

    low, high, best = 0.0, float(stored[-1]), [0]
    while high - low > 0.02 * high > 1:
        middle = (low + high) / 2
        cuts = cuts_within(middle)
        low, high, best = (middle, high, best) if cuts is None else (low, middle, cuts)
    return [forward[start:stop] for start, stop in itertools.pairwise(best)]


class _Rewiring:
    def __init__(self, blocks: list[Block], backward: set[tf.Operation]) -> None:
        self._backward = backward
        self._block_of = {op: number for number, block in enumerate(blocks) for op in block if op not in backward}
        self._copies: dict[tf.Operation, tf.Operation] = {}
        self._gates: dict[int, tf.Operation] = {}

    def run(self, ops: Block) -> bool:
        """Points the backward pass at copies. False if it needs none."""
        unused: dict[tf.Operation, None] = {}  # the backward pass's latest results, in order
        to_come = set(self._backward)
        for op in (op for op in ops if op in self._backward):
            for index, tensor in enumerate(list(op.inputs)):
                if op.type in _SHAPE_OPS or not self._is_dropped(tensor):
                    continue
                if self._block_of[tensor.op] not in self._gates:
                    gate = self._gates[self._block_of[tensor.op]] = self._gate(unused, to_come)
                    unused = {gate: None}
                _private.replace_input(op, index, self._copy(tensor.op).outputs[tensor.value_index])
            for tensor in op.inputs:
                unused.pop(tensor.op, None)
            if op.type not in ("Const", *_SHAPE_OPS):
                unused[op] = None
            to_come.remove(op)
        return bool(self._copies)

    def _gate(self, latest: Iterable[tf.Operation], to_come: set[tf.Operation]) -> tf.Operation:
        """What a block's copies wait for. Without it they would all run straight after the forward pass.

        TensorFlow may fuse ops that read the same gradient, and one would then wait for itself. So where an op
        to come reads it too, the wait is for the gradient.
        """
        awaited = []
        for op in latest:
            gradients = [tensor for tensor in op.inputs if tensor.op in self._backward]
            is_shared = any(not to_come.isdisjoint(tensor.consumers()) for tensor in gradients)
            awaited += [tensor.op for tensor in gradients] if is_shared else [op]
        return tf.group(*awaited, name="recompute/gate")

    def _is_dropped(self, tensor: tf.Tensor) -> bool:
        """Whether it belongs to a block, and the forward pass has no use for it outside."""
        block = self._block_of.get(tensor.op)
        if block is None or not _bytes(tensor) or not _can_repeat(tensor.op):
            return False
        users = (user for user in _users(tensor) if user not in self._backward and "recompute/" not in user.name)
        return all(self._block_of.get(user) == block for user in users)

    def _copy(self, wanted: tf.Operation) -> tf.Operation:
        pending, gate = [wanted], self._gates[self._block_of[wanted]]
        while pending:
            op = pending.pop()
            if op in self._copies:
                continue
            dropped = [self._is_dropped(tensor) for tensor in op.inputs]
            missing = [t.op for t in itertools.compress(op.inputs, dropped) if t.op not in self._copies]
            if missing:
                pending += [op, *missing]
                continue
            with op.graph.name_scope("recompute/"), tf.control_dependencies([] if any(dropped) else [gate]):
                self._copies[op] = op.graph.create_op(
                    op.type,
                    [
                        self._copies[tensor.op].outputs[tensor.value_index] if is_dropped else tensor
                        for tensor, is_dropped in zip(op.inputs, dropped, strict=True)
                    ],
                    attrs={name: value for name, value in op.node_def.attr.items() if not name.startswith("_")},
                )
        return self._copies[wanted]


def _users(tensor: tf.Tensor) -> list[tf.Operation]:
    return [op for op in tensor.consumers() if op.type not in _SHAPE_OPS]


def _can_repeat(op: tf.Operation) -> bool:
    if _NEVER_REPEATED.match(op.type) or op.op_def.is_stateful:
        return False
    return not any("func" in attribute.type for attribute in op.op_def.attr)


def _bytes(tensor: tf.Tensor) -> int:
    """An estimate; zero for what is not worth dropping."""
    dtype, shape = tensor.dtype, tensor.shape
    if not (dtype.is_floating or dtype.is_complex or dtype.is_bool):
        return 0
    if shape.is_fully_defined() and shape.num_elements() <= _SMALL:
        return 0
    return dtype.size * _elements(tensor)


def _elements(tensor: tf.Tensor, depth: int = 3) -> int:
    """A dense layer on sequences folds their known axes into an open one, so such ops are sized by their input."""
    op, shape = tensor.op, tensor.shape
    if depth and not shape.is_fully_defined():
        if op.type == "Reshape" and (not shape.rank or shape.rank <= 2):
            return _elements(op.inputs[0], depth - 1)
        if op.type == "MatMul" and shape[1] and (weights := op.inputs[1].shape.num_elements()):
            return _elements(op.inputs[0], depth - 1) * shape[1] ** 2 // weights
    return math.prod(_ASSUMED_LENGTH if length is None else length for length in shape or ())
