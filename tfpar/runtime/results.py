"""What a step returns, and its totals over an epoch."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

_WIDEST_JOINED = 4096  # numbers in a row


@dataclasses.dataclass
class Totals:
    """One epoch so far. It is the same on all workers."""

    steps: int = 0
    rows: int = 0
    sums: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))  # of the scalars, weighted by rows
    last: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))
    outputs: list[object] = dataclasses.field(default_factory=list)  # of each graph call, where all are kept
    logs: object = None  # once the epoch has ended: what its last step returned

    def add(self, rows: int, scalars: np.ndarray) -> None:
        self.steps, self.rows, self.last = self.steps + 1, self.rows + rows, scalars
        self.sums = self.sums + rows * scalars


Kept: TypeAlias = "list[tf.Tensor] | list[tf.TensorArray]"


class Scalars:
    """How a compiled loop keeps its steps' scalars: their sums, and the last. The host never waits for them."""

    def __init__(self, step: tf.types.experimental.ConcreteFunction, device: str) -> None:
        self._shape, self._device = step.structured_outputs.shape, device

    def given(self, totals: Totals) -> tf.Tensor:
        return tf.constant(np.broadcast_to(totals.sums, self._shape))

    def started(self, sums: tf.Tensor) -> Kept:
        with tf.device(self._device):  # a variable of the loop stays on the device where it starts
            return [tf.identity(sums), tf.zeros_like(sums)]

    def added(self, kept: Kept, step: tf.Tensor, last: tf.Tensor, rows: tf.Tensor) -> Kept:
        with tf.device(self._device):
            return [kept[0] + last * rows, last]

    def finished(self, kept: Kept) -> tf.Tensor:
        with tf.device(self._device):
            return tf.stack(kept)

    def book(self, totals: Totals, result: tf.Tensor) -> None:
        totals.sums, totals.last = result.numpy()


class Outputs:
    """How a compiled loop keeps its steps' outputs: joined along their rows."""

    def __init__(self, step: tf.types.experimental.ConcreteFunction) -> None:
        self._template, self._leaves = step.structured_outputs, tf.nest.flatten(step.structured_outputs)

    @staticmethod
    def suits(step: tf.types.experimental.ConcreteFunction) -> bool:
        """Joining copies them, which for wide rows costs more than a call for each step."""
        leaves = tf.nest.flatten(step.structured_outputs)
        widths = [
            each.shape[1:].num_elements() if isinstance(each, tf.Tensor) and each.shape.rank else 0 for each in leaves
        ]
        return bool(widths) and all(widths) and sum(widths) <= _WIDEST_JOINED

    def given(self, totals: Totals) -> tf.Tensor:
        return tf.constant([], tf.float64)

    def started(self, given: tf.Tensor) -> Kept:
        shapes = ((each.dtype, [None, *each.shape[1:]]) for each in self._leaves)
        return [tf.TensorArray(dtype, 0, True, infer_shape=False, element_shape=shape) for dtype, shape in shapes]

    def added(self, kept: Kept, step: tf.Tensor, last: object, rows: tf.Tensor) -> Kept:
        return [array.write(step, each) for array, each in zip(kept, tf.nest.flatten(last), strict=True)]

    def finished(self, kept: Kept) -> list[tf.Tensor]:
        return [array.concat() for array in kept]

    def book(self, totals: Totals, result: list[tf.Tensor]) -> None:
        totals.outputs.append(tf.nest.pack_sequence_as(self._template, result))


class Logs:
    """The structure of a step's return value. Of a Loop's, whose `returns` is "means", only the real numbers count."""

    def __init__(self, value: object, returns: str) -> None:
        self._is_averaged, self.template = returns == "means", template_of(value)
        self.names = set(self.template) if isinstance(self.template, dict) else set()
        self._leaves: list[object] = []  # with its type in the place of each tensor
        self.tensors: list[tf.Tensor] = []
        for leaf in tf.nest.flatten(value):
            if not _is_numeric(leaf) and (self._is_averaged or not _becomes_tensor(leaf)):
                self._leaves.append(None if self._is_averaged else leaf)
                continue
            is_composite = isinstance(leaf, tf.RaggedTensor | tf.SparseTensor | tf.IndexedSlices)
            converted = leaf if is_composite else tf.convert_to_tensor(leaf)
            self._leaves.append(tf.type_spec_from_value(converted))
            self.tensors += tf.nest.flatten(converted, expand_composites=True)

    def pack(self, values: Sequence[object]) -> object:
        """The return value with these in the place of `tensors`. A Loop's leaves out what is None."""
        remaining = iter(values)

        def filled(leaf: object) -> object:
            if not isinstance(leaf, tf.TypeSpec):
                return leaf
            components = [next(remaining) for _ in tf.nest.flatten(leaf, expand_composites=True)]
            return tf.nest.pack_sequence_as(leaf, components, expand_composites=True)

        value = tf.nest.pack_sequence_as(self.template, list(map(filled, self._leaves)))
        if isinstance(value, dict) and self._is_averaged:
            return {name: each for name, each in value.items() if each is not None}
        return {} if value is None else value

    def value_of(self, tensor: tf.Tensor, number: float) -> object:
        """What stands for one of `tensors`, given its latest value and its place in the vector."""
        return number if is_number(tensor) else None if self._is_averaged else tensor


def template_of(value: object) -> object:
    return tf.nest.map_structure(lambda _: None, value)


def is_number(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank == 0 and _is_numeric(tensor)


def as_vector(results: Sequence[tf.Tensor]) -> tf.Tensor:
    """A number for each. One whose rank is not known may still turn out to be a scalar."""

    def number(each: tf.Tensor) -> tf.Tensor:
        if is_number(each):
            return tf.cast(each, tf.float64)
        may_be_number = _is_numeric(each) and each.shape.rank is None
        return tf.reduce_sum(tf.cast(each, tf.float64)) if may_be_number else tf.zeros([], tf.float64)

    return tf.stack(list(map(number, results)) or [tf.zeros([], tf.float64)])


def _becomes_tensor(leaf: object) -> bool:
    """A traced function returns nothing but tensors and None."""
    return tf.is_tensor(leaf) or isinstance(leaf, keras.Variable) or (leaf is not None and tf.inside_function())


def _is_numeric(leaf: object) -> bool:
    if isinstance(leaf, tf.Tensor | tf.Variable | keras.Variable):
        dtype = tf.as_dtype(leaf.dtype)
        return dtype.is_floating or dtype.is_integer or dtype.is_bool
    return isinstance(leaf, numbers.Real)
