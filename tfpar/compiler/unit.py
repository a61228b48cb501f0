"""What the compiler is given, and the unit of work that its passes share."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, TypeAlias

import tensorflow as tf

from tfpar.compiler.ir.graph import Graph, Value
from tfpar.compiler.native.lowering import Replica
from tfpar.compiler.passes.reconcile import Exchange, LayerName
from tfpar.compiler.spmd.partial_sums import PartialSums
from tfpar.compiler.weight_sharding.op_plans import Sharding
from tfpar.compiler.weight_sharding.plan import ShardingSpec
from tfpar.options import Options

# What becomes of a step's return value: every step's is kept, each scalar is averaged, or only the latest counts.
Returns: TypeAlias = Literal["outputs", "means", "logs"]


@dataclasses.dataclass(frozen=True)
class Input:
    """One argument of the traced function."""

    group: int | None = None  # inputs of one group have the same rows; None for a replicated one
    example: Sequence[int] = ()  # a typical shape, by which to choose among ways that are all exact


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """A step that was traced for one device and the global batch, and what its graph does not tell."""

    function: tf.types.experimental.ConcreteFunction
    inputs: Sequence[Input]
    name: str = "step"  # in dumps and logs
    returns: Returns = "outputs"
    variables: Mapping[int, tf.Variable] = dataclasses.field(default_factory=dict)  # by the id of their handle
    specs: Mapping[int, ShardingSpec] = dataclasses.field(default_factory=dict)  # likewise, for those to shard
    keeps_partial: bool = False  # whether variables may stay partial sums between steps
    # From a random op's ordinal, seed and seed2: the handle of a variable of int64 that starts as [seed, 0, seed2]
    generator: Callable[[int, int, int], tf.Tensor] | None = None
    # The handle of two int32: the most rows in a micro-batch, and the most micro-batches to run
    micro_batch_limits: tf.Tensor | None = None
    layer_name: LayerName = lambda tags: None
    layer_tags: Callable[[Sequence[str]], Collection[str]] = set  # of the calls of the layers with these names


@dataclasses.dataclass(frozen=True)
class Target:
    """The replicas that a step is compiled for."""

    replicas: int = 1
    is_on_cpu: bool = True
    can_overlap: bool = False  # whether collectives run beside the backward pass
    shares_process: bool = False  # whether several replicas run in one
    rank: int = 0
    exchange: Exchange | None = None  # with the other workers, if there are any


class Result(enum.Enum):
    """Where one of the traced function's results is found."""

    STEP = enum.auto()
    READING = enum.auto()  # it only reads variables, as a metric's result does, and is computed when it is wanted
    DROPPED = enum.auto()


@dataclasses.dataclass
class Unit:
    """A step on its way through the passes. They change `graph`, and leave their findings in the later fields."""

    step: TracedStep
    options: Options
    target: Target
    graph: Graph = dataclasses.field(default_factory=Graph)
    readings: Graph = dataclasses.field(default_factory=Graph)
    results: list[Result] = dataclasses.field(default_factory=list)
    specs: dict[Value, ShardingSpec] = dataclasses.field(default_factory=dict)  # by handle
    sharding: Sharding | None = None
    partial_sums: PartialSums = dataclasses.field(default_factory=lambda: PartialSums(set(), set()))
    has_recomputed: bool = False
    allows_empty_shards: bool = True
    native: Replica | None = None  # for which to compile kernels

    @property
    def has_micro_batches(self) -> bool:
        return self.step.micro_batch_limits is not None

    @property
    def splits_batch(self) -> bool:
        return self.target.replicas > 1 or self.has_micro_batches

    @property
    def groups(self) -> list[int | None]:
        return [each.group if self.splits_batch else None for each in self.step.inputs]

    def handles(self, ids: Collection[int]) -> set[Value]:
        """The values that stand for the captured tensors with these ids."""
        return {node.output for node in self.graph.nodes if node.type == "Captured" and id(node.attrs["tensor"]) in ids}
