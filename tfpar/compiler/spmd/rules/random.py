"""Random ops. A shard of a random tensor is the same op with Philox's counter moved on to the shard's first number."""

import dataclasses
import math
from collections.abc import Callable

import tensorflow as tf

from tfpar.compiler.ir import ops, tags
from tfpar.compiler.ir.graph import Node
from tfpar.compiler.ir.lengths import Length
from tfpar.compiler.spmd.placements import Sharded
from tfpar.compiler.spmd.rules.base import Dims, OutputDims, Plan, Rule, rule

_RANDOM_OPS = """StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2
    StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2"""
RANDOM_OPS = frozenset(_RANDOM_OPS.split())
PHILOX, CHOSEN_BY_DEVICE = 1, 3  # outside XLA, every device chooses Philox
SCRAMBLING_KEY = 0x02461E29_3EC8F720  # with which Philox turns a seed into a key and a counter
_MOST_RANGES = 16
_BYTES_PER_COUNT = 16
_COUNTS_PER_TRUNCATED = 64  # set aside for each number, since some are drawn again


@rule(_RANDOM_OPS)
@dataclasses.dataclass
class RandomOp(Rule):
    node: Node

    def dims(self, node: Node) -> OutputDims:
        return [node.inputs[0].lengths()]

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        shape, segments = node.inputs[0].lengths(), placement.unrolled()
        if shape is None or node.inputs[3].constants() not in ([PHILOX], [CHOSEN_BY_DEVICE]):
            return None
        if tags.COMPILED in node.origin.tags:  # XLA has its own way from the counter to the numbers
            return None
        repeats, width = math.prod(shape[: placement.axis]), math.prod(shape[placement.axis + 1 :])
        if not isinstance(repeats, int) or any(each.outer != 1 for each in segments):
            return None
        if not 0 < repeats * len(segments) <= _MOST_RANGES:
            return None
        ranges: list[Length] = []
        offset: Length = 0
        for segment in segments * repeats:
            ranges += [offset + segment.start * segment.inner, segment.length]
            offset += segment.total
        local = Dims.replacing(shape, placement.axis, placement.length)
        return Plan.of(node, {0: local}, placement, function=RandomShard(node), lengths=[width, *ranges])


@dataclasses.dataclass(frozen=True)
class RandomShard:
    node: Node
    generate: Callable[..., tf.Tensor] | None = None  # takes the place of the node's op

    def __call__(self, shape: tf.Tensor, *more: tf.Tensor) -> tf.Tensor:
        count = len(self.node.inputs) - 1
        width, *ranges = (tf.cast(each, tf.int64) for each in more[count:])
        pairs = zip(ranges[::2], ranges[1::2], strict=True)
        numbers = [self._range(start * width, length * width, shape.dtype, *more[:count]) for start, length in pairs]
        return tf.reshape(tf.concat(numbers, 0) if len(numbers) > 1 else numbers[0], shape)

    def _range(self, start: tf.Tensor, length: tf.Tensor, shape_type: tf.DType, *more: tf.Tensor) -> tf.Tensor:
        key, counter, *rest = more
        group = _BYTES_PER_COUNT // max(4, self.node.output.dtype.size)
        counts = group * _COUNTS_PER_TRUNCATED if "Truncated" in self.node.type else 1
        surplus = start % group
        inputs = [tf.cast([surplus + length], shape_type), key, _advanced(counter, start // group * counts), *rest]
        numbers = self.generate(*inputs) if self.generate else ops.run_op(self.node, inputs)[0]
        return numbers[tf.cast(surplus, tf.int32) :]  # a GPU would hold the constants of an int64 slice


def _advanced(counter: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """Adds to a number of 128 bits."""
    halves = tf.bitcast(counter, tf.int64)
    low, high = halves[0], halves[1]  # a GPU would unstack them on the host
    moved = low + steps
    carry = tf.cast((low < 0) & (moved >= 0), tf.int64)
    return tf.bitcast(tf.stack([moved, high + carry]), tf.uint64)
