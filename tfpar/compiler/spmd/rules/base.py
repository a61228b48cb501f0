"""What a sharding rule is, and the registry of rules by op. An op without a rule runs replicated."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.ir.lengths import Length
from tfpar.compiler.spmd.placements import REPLICATED, Placement, Sharded

ELSEWHERE = -1  # in the place of the index of a row that another replica has
OutputDims: TypeAlias = Sequence[Sequence[Length | None] | None]  # each output's lengths, with None for unknown


@dataclasses.dataclass(frozen=True)
class Dims:
    """Takes the place of a small integer input, such as a shape, with these local lengths."""

    lengths: tuple[Length, ...]

    @classmethod
    def replacing(cls, lengths: Sequence[Length], position: int, length: Length) -> "Dims":
        return cls((*lengths[:position], length, *lengths[position + 1 :]))


@dataclasses.dataclass(frozen=True)
class WithinShard:
    """Takes the place of indices into a weight with this placement: all of them, counted within the local shard."""

    placement: Sharded


Wanted: TypeAlias = Placement | Dims | WithinShard


@dataclasses.dataclass
class Plan:
    """One way to run a node on every replica: the placements that its inputs need, and those that its outputs get."""

    inputs: list[Wanted]
    outputs: list[Placement]
    function: Callable[..., Any] | None = None  # replaces the op; takes the inputs, and then `lengths`
    lengths: Sequence[Length] = ()
    needs_rows: bool = False  # the kernel fails on an empty shard
    fillers: dict[int, int] = dataclasses.field(default_factory=dict)  # by input, what its added row holds if not 0
    broadcast: Sequence[Length] = ()  # global lengths that are broadcast together, and may not fit

    @classmethod
    def of(cls, node: Node, inputs: Mapping[int, Wanted], *outputs: Placement, **more: Any) -> "Plan":
        """Inputs that are not named are needed replicated."""
        return cls([inputs.get(index, REPLICATED) for index in range(len(node.inputs))], list(outputs), **more)

    @classmethod
    def replicated(cls, node: Node) -> "Plan":
        return cls([REPLICATED] * len(node.inputs), [REPLICATED] * len(node.outputs))


class Rule:
    """How one node may be sharded, and the shapes that it gives. A method returns None where it can prove nothing."""

    is_heavy = False  # worth sharding even if its inputs are replicated
    is_optional = False  # all-gathering the inputs may send less than all-reducing the output

    def dims(self, node: Node) -> OutputDims:
        return []

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        """A plan that takes input `index` in this placement."""
        return None

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        """A plan that gives output `index` in this placement."""
        return None


Maker = TypeVar("Maker", bound=Callable[[Node], Rule | None])
RULES: dict[str, Callable[[Node], Rule | None]] = {}


def rule(ops: str) -> Callable[[Maker], Maker]:
    """Registers a function that gives the rule for a node, if it has one. All its inputs have known ranks."""

    def register(maker: Maker) -> Maker:
        RULES.update(dict.fromkeys(ops.split(), maker))
        return maker

    return register


def axes_in(value: Value, rank: int) -> list[int] | None:
    axes = value.constants()
    return None if axes is None or not all(-rank <= axis < rank for axis in axes) else [axis % rank for axis in axes]


def axis_in(value: Value, rank: int) -> int | None:
    axes = axes_in(value, rank)
    return axes[0] if axes else None
