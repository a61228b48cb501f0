"""The table of rules. A rule takes the builder, the node and its inputs, and returns its outputs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from tfpar.compiler.native.products import Sum
from tfpar.compiler.native.tensors import Buffer, Shape, Tensor, Unsupported, of_buffer

_NAMES = ["float32", "float64", "bool", "int8", "int16", "int32", "int64", "uint8", "uint32", "uint64"]
# As XLA does, kernels keep a bfloat16 with more digits than it has.
TYPES = {tf.as_dtype(name): np.dtype(name) for name in _NAMES} | {tf.bfloat16: np.dtype("float32")}


class TensorList(NamedTuple):
    """While a loop is unrolled, a list is just Python's. An item that was never set is None, and reads as zeros."""

    items: tuple[Tensor | None, ...]


class Variable(NamedTuple):
    buffer: Buffer
    shape: Shape

    def read(self) -> Tensor:
        return of_buffer(self.buffer, self.shape)


Item: TypeAlias = Tensor | Sum | TensorList
Function = TypeVar("Function", bound=Callable[..., Item | Sequence[Item]])


class Rule(NamedTuple):
    function: Callable[..., Item | Sequence[Item]]
    computes: bool  # if not, it also serves for constants, which TensorFlow would otherwise compute at once
    takes_all: bool  # kinds of item, and not just tensors
    takes_variables: bool  # if not, it has no side effect


RULES: dict[str, Rule] = {}


def rule(
    types: str, computes: bool = True, takes_all: bool = False, takes_variables: bool = False
) -> Callable[[Function], Function]:
    """A rule raises a ValueError for a use that it does not cover, an invalid one included."""

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(types.split(), Rule(function, computes, takes_all, takes_variables)))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise Unsupported("no kernel covers this use")


def numpy_type(dtype: tf.DType) -> np.dtype:
    require(dtype in TYPES)
    return TYPES[dtype]
