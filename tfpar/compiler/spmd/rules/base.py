"""What a rule is, and the registry of rules by op."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.ir.lengths import Length
from tfpar.compiler.spmd.placements import REPLICATED, Placement, Sharded

ELSEWHERE = -1  # in the place of the index of a row that another replica has


@dataclasses.dataclass(frozen=True)
class Dims:
    """Takes the place of a small integer input, such as a shape."""

    lengths: tuple[Length, ...]

    @classmethod
    def replacing(cls, lengths: Any, position: int, length: Length) -> "Dims":
        return cls((*lengths[:position], length, *lengths[position + 1 :]))


@dataclasses.dataclass(frozen=True)
class WithinShard:
    """Takes the place of indices into a weight in this layout: all of them, counted within the replica's part."""

    placement: Sharded


@dataclasses.dataclass
class Plan:
    """One way to run a node on shares."""

    inputs: list[Placement | Dims | WithinShard]
    outputs: list[Placement]
    function: Callable[..., Any] | None = None  # replaces the op; takes the inputs, and then `lengths`
    lengths: Sequence[Length] = ()
    needs_rows: bool = False  # the kernel fails on an empty share
    fillers: dict[int, int] = dataclasses.field(default_factory=dict)  # by input, what its added row holds if not 0
    broadcast: Sequence[Length] = ()  # lengths of the whole that are broadcast together, and may not fit

    @classmethod
    def of(cls, node: Node, inputs: dict[int, Any], *outputs: Placement, **more: Any) -> "Plan":
        """Inputs that are not named are needed whole."""
        return cls([inputs.get(index, REPLICATED) for index in range(len(node.inputs))], list(outputs), **more)


class Rule:
    """How one node may be divided. A method returns None where it can prove nothing."""

    is_heavy = False  # worth dividing even if its inputs are whole
    is_optional = False  # gathering the inputs may send less than summing the output

    def dims(self, node: Node) -> Sequence[Sequence[Any] | None]:
        """The lengths of each output's axes, with None for unknown."""
        return []

    def from_input(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        """A plan that takes input `index` in this layout."""
        return None

    def from_output(self, node: Node, index: int, placement: Sharded) -> Plan | None:
        """A plan that gives output `index` in this layout."""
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
