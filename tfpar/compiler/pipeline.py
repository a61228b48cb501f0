"""From the function that was traced for one device to the graph that each replica runs: all passes, in order."""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfpar.compiler.ir import importer, shapes, tags
from tfpar.compiler.ir.graph import Facts, Graph, Value
from tfpar.compiler.ir.lengths import UNKNOWN_LENGTH, Symbol, length_of
from tfpar.compiler.lowering import xla_clusters
from tfpar.compiler.passes import (
    bucketing,
    dead_code,
    invariants,
    micro_batches,
    pacing,
    readings,
    recompute,
    reconcile,
    speedups,
    thread_shards,
)
from tfpar.compiler.spmd import batch_norm, canonicalize, empty_shards
from tfpar.compiler.spmd.partial_sums import PartialSums, find_partial_sums
from tfpar.compiler.spmd.partitioner import MEASURED, partition
from tfpar.compiler.weight_sharding import plan
from tfpar.compiler.weight_sharding.op_plans import is_tensor_parallel
from tfpar.compiler.weight_sharding.plan import ShardingSpec


@dataclasses.dataclass(frozen=True)
class Input:
    """One argument of the traced function."""

    group: int | None = None  # inputs of one group have the same rows; None for one that all replicas get whole
    example: Sequence[int] = ()  # a typical shape, by which to choose among ways that are all exact


@dataclasses.dataclass(frozen=True)
class Settings:
    replicas: int = 1
    thread_shards: int = 1  # on the only replica
    is_on_cpu: bool = True
    variables: Mapping[int, Any] = dataclasses.field(default_factory=dict)  # by the id of their handle
    keeps_partial: bool = False  # whether variables may hold one term of a sum between steps
    returns: str = "outputs"  # or "means", for what may be a scalar; or "logs", to take out the readings
    generator: Callable[[int, int, int], tf.Tensor] | None = None  # see `rewrites.with_stateless_random_ops`
    micro_batch_limits: tf.Tensor | None = None  # see `micro_batches.loop_over`
    recompute: bool | Collection[str] = False
    compression: tf.DType | None = None
    can_overlap: bool = False
    specs: Mapping[int, ShardingSpec] = dataclasses.field(
        default_factory=dict
    )  # for variables, by the id of their handle
    regathers: bool = False  # whether the backward pass gathers the weights in parts again
    shares_process: bool = False  # whether several replicas run in one
    rank: int = 0
    exchange: reconcile.Exchange | None = None  # with the other workers, if there are any
    layer_name: reconcile.LayerName | None = None


class Result(enum.Enum):
    """Where one of the traced function's results is found."""

    STEP = enum.auto()
    READING = enum.auto()  # it only reads variables, as a metric's result does, and is computed when it is wanted
    DROPPED = enum.auto()


@dataclasses.dataclass
class PartitionedStep:
    """Both graphs take, last, a matrix of each group's rows on each replica. Their results are whole."""

    step: Graph
    readings: Graph
    results: list[Result]
    partial: list[tf.Tensor]  # the handles of the variables of which each replica holds a term
    axes: dict[int, int]  # along which variables are in parts, by the id of their handle
    tensor_parallel: set[int]  # those of them on whose parts the ops work
    has_recomputed: bool
    settings: Settings

    @functools.cached_property
    def trains(self) -> bool:
        return any(node.origin.is_backward for node in self.step.walk())

    @functools.cached_property
    def pads_empty_shards(self) -> bool:
        return bool(empty_shards.padded_for_the_batch(self.step))

    def compiled(self, mode: str, allows_empty_shards: bool = True) -> Graph:
        graph = self.step.copy()
        for node, function in {} if allows_empty_shards else empty_shards.padded_for_the_batch(graph).items():
            node.function = function
        xla_clusters.compile_stretches(graph, mode, self.settings.is_on_cpu)
        if self.settings.shares_process and self.settings.is_on_cpu:
            pacing.keep_pace(graph)
        return graph


def compile_step(function: Any, inputs: Sequence[Input], settings: Settings) -> PartitionedStep:
    graph = importer.read(function)
    invariants.without_lists_of_invariants(graph)
    dead_code.prune(graph)
    tags.remove_from_texts(graph)
    if settings.exchange:
        reconcile.reconcile(graph, settings.rank, settings.exchange, settings.layer_name or (lambda tags: None))
    specs = {handle: settings.specs[id(handle.node.attrs["tensor"])] for handle in _handles(graph, settings.specs)}
    later, results = _sort_results(graph, settings.returns, set(specs))
    has_micro_batches = settings.micro_batch_limits is not None
    is_divided = settings.replicas > 1 or has_micro_batches or settings.thread_shards > 1
    if is_divided or not settings.is_on_cpu:
        _prepare(graph, settings, is_divided)
    if specs:
        plan.with_plain_reads(graph, specs)
    infer(graph, inputs)
    canonicalize.with_known_broadcasts(graph)
    partial_sums, sharding = PartialSums(set(), set()), None
    if is_divided:
        canonicalize.with_dense_updates(
            graph, lambda handle: getattr(settings.variables.get(id(handle)), "shape", None)
        )
        sharding = plan.choose(graph, specs, settings.replicas) if specs else None
        keeps_partial = settings.keeps_partial and not has_micro_batches and settings.thread_shards == 1
        whole = _handles(graph, settings.variables) - set(sharding.variables if sharding else ())
        partial_sums = find_partial_sums(graph, whole if keeps_partial else set(), sharding.homes if sharding else ())
    groups = [each.group if is_divided else None for each in inputs]
    step = partition(
        graph, groups, settings.replicas * settings.thread_shards, has_micro_batches, partial_sums, sharding
    )
    if settings.thread_shards > 1:
        step = thread_shards.fold(step, groups, settings.thread_shards)
    if settings.is_on_cpu:
        speedups.speed_up(step)
    else:
        invariants.without_lists_of_invariants(step)
        dead_code.prune(step)
    if has_micro_batches:
        micro_batches.loop_over(step, settings.micro_batch_limits)
    blocks = None if isinstance(settings.recompute, bool) else settings.recompute
    has_recomputed = bool(settings.recompute) and recompute.recompute(step, blocks)
    bucketing.schedule(step, settings.compression, settings.can_overlap, settings.regathers and not has_micro_batches)
    partial = [node.attrs["tensor"] for node in graph.nodes if node.outputs and node.output in partial_sums.variables]
    later = _divide_readings(later, partial, settings.replicas)
    placements = {
        id(handle.node.attrs["tensor"]): each for handle, each in (sharding.variables if sharding else {}).items()
    }
    axes = {key: placement.axis for key, placement in placements.items()}
    tensor_parallel = {key for key, placement in placements.items() if is_tensor_parallel(placement)}
    return PartitionedStep(step, later, results, partial, axes, tensor_parallel, has_recomputed, settings)


def _sort_results(graph: Graph, returns: str, in_parts: set[Value]) -> tuple[Graph, list[Result]]:
    """Leaves those in `graph` that every step must give, and returns the graph of the readings."""
    later, is_reading = Graph(), [False] * len(graph.results)
    if returns == "logs":  # by the time that logs are wanted, a variable in parts may have been made whole
        later, is_reading = readings.split_readings(graph, in_parts)
    is_kept = [returns != "means" or not value.shape.rank for value in graph.results]
    if not all(is_kept):
        graph.results = list(itertools.compress(graph.results, is_kept))
        dead_code.prune(graph)
    others = (Result.STEP if kept else Result.DROPPED for kept in is_kept)
    return later, [Result.READING if each else next(others) for each in is_reading]


def _prepare(graph: Graph, settings: Settings, is_divided: bool) -> None:
    """Makes ops divisible. One GPU needs that too, so that XLA can have its random ops."""
    if is_divided:
        graph.rewrite(lambda node: batch_norm.divisible(node, settings.is_on_cpu))
    graph.rewrite(canonicalize.with_small_checks)
    if settings.generator:
        canonicalize.with_stateless_random_ops(graph, settings.generator)
    if settings.shares_process:
        canonicalize.with_one_user_of_changing_tables(graph)
    dead_code.prune(graph)


def infer(graph: Graph, inputs: Sequence[Input]) -> None:
    rows: dict[int | None, Any] = {}
    for param, each in zip(graph.params, inputs, strict=True):
        dims: Any = None if param.shape.rank is None else param.shape.as_list()
        for axis, length in enumerate(dims or ()):
            if length is None:
                example = each.example[axis] if axis < len(each.example) else UNKNOWN_LENGTH
                dims[axis] = length_of(Symbol(param, axis, is_axis=True, example=example))
        if dims and each.group not in (None, MEASURED):
            dims[0] = rows.setdefault(each.group, dims[0])
        shapes.settle(param, Facts(None if dims is None else tuple(dims)), 0)
    shapes.infer(graph)


def _handles(graph: Graph, ids: Collection[int]) -> set[Value]:
    return {node.output for node in graph.nodes if node.type == "Captured" and id(node.attrs["tensor"]) in ids}


def _divide_readings(graph: Graph, partial: list[tf.Tensor], replicas: int) -> Graph:
    shapes.infer(graph)
    everything = {value for node in graph.walk() for value in node.outputs}
    local = partition(graph, [], replicas, False, PartialSums(everything, _handles(graph, set(map(id, partial)))))
    bucketing.schedule(local, None, False)
    return local
