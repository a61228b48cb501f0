"""From the function that was traced for one device to the graph that each replica runs. Start at `PASSES`."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import tensorflow as tf

from tfpar.compiler import pass_manager
from tfpar.compiler.ir import importer, shapes, tags
from tfpar.compiler.ir.graph import Facts, Graph
from tfpar.compiler.ir.lengths import UNKNOWN_LENGTH, Length, Symbol, length_of
from tfpar.compiler.ir.verifier import ALL, BUCKETED, LIVE, NONE, ONE_DEVICE, PER_REPLICA, PLACED, SHAPES
from tfpar.compiler.lowering import xla_clusters
from tfpar.compiler.pass_manager import Pass
from tfpar.compiler.passes import (
    bucketing,
    common_subexpressions,
    dead_code,
    invariants,
    micro_batches,
    pacing,
    readings,
    recompute,
    reconcile,
    thread_shards,
)
from tfpar.compiler.passes.speedups import convolutions, products, slices, sparse_updates
from tfpar.compiler.spmd import batch_norm, canonicalize, empty_shards
from tfpar.compiler.spmd.partial_sums import PartialSums, find_partial_sums
from tfpar.compiler.spmd.partitioner import MEASURED, partition
from tfpar.compiler.unit import Input, Result, Target, TracedStep, Unit
from tfpar.compiler.weight_sharding import plan
from tfpar.compiler.weight_sharding.op_plans import is_tensor_parallel
from tfpar.options import Options


def _on_cpu(unit: Unit) -> bool:
    return unit.target.is_on_cpu


def _must_canonicalize(unit: Unit) -> bool:
    """One GPU needs that too, so that XLA can have its random ops."""
    return unit.splits_batch or not unit.target.is_on_cpu


def _import(unit: Unit) -> None:
    unit.graph = importer.read(unit.step.function)


def _reconcile(unit: Unit) -> None:
    assert unit.target.exchange
    reconcile.reconcile(unit.graph, unit.target.rank, unit.target.exchange, unit.step.layer_name)


def _find_specs(unit: Unit) -> None:
    specs = unit.step.specs
    unit.specs = {handle: specs[id(handle.node.attrs["tensor"])] for handle in unit.handles(specs)}


def _sort_results(unit: Unit) -> None:
    """Leaves those in the graph that every step must give."""
    graph, is_reading = unit.graph, [False] * len(unit.graph.results)
    if unit.step.returns == "logs":  # by the time that logs are wanted, a sharded variable may have been gathered
        unit.readings, is_reading = readings.split_readings(graph, set(unit.specs))
    is_kept = [unit.step.returns != "means" or not value.shape.rank for value in graph.results]
    if not all(is_kept):
        graph.results = list(itertools.compress(graph.results, is_kept))
        dead_code.prune(graph)
    others = (Result.STEP if kept else Result.DROPPED for kept in is_kept)
    unit.results = [Result.READING if each else next(others) for each in is_reading]


def _stateless_random_ops(unit: Unit) -> None:
    assert unit.step.generator
    canonicalize.with_stateless_random_ops(unit.graph, unit.step.generator)


def infer(graph: Graph, inputs: Sequence[Input]) -> None:
    rows: dict[int | None, Length] = {}
    for param, each in zip(graph.params, inputs, strict=True):
        dims = None if param.shape.rank is None else param.shape.as_list()
        for axis in (axis for axis, length in enumerate(dims or ()) if length is None):
            example = each.example[axis] if axis < len(each.example) else UNKNOWN_LENGTH
            dims[axis] = length_of(Symbol(param, axis, is_axis=True, example=example))  # type: ignore[index]
        if dims and each.group not in (None, MEASURED):
            dims[0] = rows.setdefault(each.group, dims[0])
        shapes.settle(param, Facts(None if dims is None else tuple(dims)), 0)
    shapes.infer(graph)


def _dense_updates(unit: Unit) -> None:
    variables = unit.step.variables
    canonicalize.with_dense_updates(unit.graph, lambda handle: getattr(variables.get(id(handle)), "shape", None))


def _plan_weight_shards(unit: Unit) -> None:
    unit.sharding = plan.choose(unit.graph, unit.specs, unit.target.replicas)


def _find_partial_sums(unit: Unit) -> None:
    sharded, homes = (unit.sharding.variables, unit.sharding.homes) if unit.sharding else ({}, {})
    keeps_partial = unit.step.keeps_partial and not unit.has_micro_batches and unit.target.thread_shards == 1
    replicated = unit.handles(unit.step.variables) - set(sharded)
    unit.partial_sums = find_partial_sums(unit.graph, replicated if keeps_partial else set(), homes)


def _partition(unit: Unit) -> None:
    count = unit.target.replicas * unit.target.thread_shards
    unit.graph = partition(unit.graph, unit.groups, count, unit.has_micro_batches, unit.partial_sums, unit.sharding)


def _fold_thread_shards(unit: Unit) -> None:
    unit.graph = thread_shards.fold(unit.graph, unit.groups, unit.target.thread_shards)


def _recompute(unit: Unit) -> None:
    names = unit.options.recompute
    unit.has_recomputed = recompute.recompute(
        unit.graph, None if isinstance(names, bool) else unit.step.layer_tags(names)
    )


def _bucket(unit: Unit) -> None:
    compression = tf.as_dtype(unit.options.compression) if unit.options.compression else None
    regathers = unit.options.shard != "optimizer" and not unit.has_micro_batches
    bucketing.schedule(unit.graph, compression, unit.target.can_overlap, regathers)


def _drop_padding(unit: Unit) -> None:
    for node, function in empty_shards.padded_for_the_batch(unit.graph).items():
        node.function = function


# fmt: off
PASSES = (
    # The graph of one device
    Pass("import", _import, needs=NONE, keeps=NONE, gives=ONE_DEVICE),
    Pass("invariant_lists", lambda u: invariants.without_lists_of_invariants(u.graph), needs=NONE, keeps=ONE_DEVICE),
    Pass("dead_code", lambda u: dead_code.prune(u.graph), needs=NONE, keeps=ALL, gives=LIVE),
    Pass("untag_strings", lambda u: tags.remove_from_texts(u.graph), needs=NONE, keeps=ALL),
    Pass("reconcile_workers", _reconcile, needs=ONE_DEVICE | LIVE, keeps=ALL, when=lambda u: u.target.exchange),
    Pass("find_sharding_specs", _find_specs, needs=ONE_DEVICE | LIVE, keeps=ALL, when=lambda u: u.step.specs),
    Pass("sort_results", _sort_results, needs=ONE_DEVICE, keeps=ALL),
    Pass("split_batch_norm", lambda u: u.graph.rewrite(lambda node: batch_norm.divisible(node, u.target.is_on_cpu)),
         needs=ONE_DEVICE, keeps=ONE_DEVICE, when=lambda u: u.splits_batch),
    Pass("small_checks", lambda u: u.graph.rewrite(canonicalize.with_small_checks),
         needs=ONE_DEVICE, keeps=ONE_DEVICE, when=_must_canonicalize),
    Pass("stateless_random_ops", _stateless_random_ops,
         needs=ONE_DEVICE, keeps=ONE_DEVICE, when=lambda u: _must_canonicalize(u) and u.step.generator),
    Pass("shared_tables", lambda u: canonicalize.with_one_user_of_changing_tables(u.graph),
         needs=ONE_DEVICE, keeps=ALL, when=lambda u: _must_canonicalize(u) and u.target.shares_process),
    Pass("dead_code", lambda u: dead_code.prune(u.graph), needs=NONE, keeps=ALL, gives=LIVE, when=_must_canonicalize),
    Pass("plain_reads", lambda u: plan.with_plain_reads(u.graph, u.specs),
         needs=ONE_DEVICE, keeps=ONE_DEVICE, when=lambda u: u.specs),
    Pass("infer_shapes", lambda u: infer(u.graph, u.step.inputs), needs=ONE_DEVICE, keeps=ALL, gives=SHAPES),
    Pass("known_broadcasts", lambda u: canonicalize.with_known_broadcasts(u.graph),
         needs=SHAPES, keeps=ONE_DEVICE | SHAPES),
    Pass("dense_updates", _dense_updates, needs=SHAPES, keeps=ONE_DEVICE | SHAPES, when=lambda u: u.splits_batch),
    Pass("plan_weight_shards", _plan_weight_shards, needs=SHAPES, keeps=ALL, when=lambda u: u.splits_batch and u.specs),
    Pass("find_partial_sums", _find_partial_sums, needs=SHAPES, keeps=ALL, when=lambda u: u.splits_batch),
    # The graph of one replica
    Pass("partition", _partition, needs=ONE_DEVICE | SHAPES, keeps=NONE, gives=PER_REPLICA | PLACED | LIVE),
    Pass("thread_shards", _fold_thread_shards,
         needs=PER_REPLICA, keeps=PER_REPLICA, when=lambda u: u.target.thread_shards > 1),
    Pass("invariant_lists", lambda u: invariants.without_lists_of_invariants(u.graph),
         needs=NONE, keeps=PER_REPLICA, when=lambda u: not _on_cpu(u)),
    # Speed-ups. They were timed on CPUs, and apply only there.
    Pass("hoist_invariants", lambda u: invariants.hoist(u.graph), needs=PER_REPLICA, keeps=PER_REPLICA, when=_on_cpu),
    Pass("common_scalars", lambda u: common_subexpressions.compute_once(u.graph),
         needs=PER_REPLICA, keeps=PER_REPLICA, when=_on_cpu),
    Pass("flat_products", lambda u: products.with_flat_rows(u.graph),
         needs=PER_REPLICA, keeps=PER_REPLICA, when=_on_cpu),
    Pass("fold_transposes", lambda u: products.without_transposes(u.graph),
         needs=PER_REPLICA, keeps=PER_REPLICA, when=_on_cpu),
    Pass("slice_gradients", lambda u: slices.join_gradients(u.graph),
         needs=PER_REPLICA, keeps=PER_REPLICA, when=_on_cpu),
    Pass("pooled_gradients", lambda u: convolutions.with_pooled_gradients(u.graph),
         needs=PER_REPLICA, keeps=PER_REPLICA, when=_on_cpu),
    Pass("bias_gradients", lambda u: convolutions.with_separate_bias_gradients(u.graph),
         needs=PER_REPLICA, keeps=PER_REPLICA, when=_on_cpu),
    Pass("dead_code", lambda u: dead_code.prune(u.graph), needs=NONE, keeps=ALL, gives=LIVE, when=_on_cpu),
    Pass("sparse_updates", lambda u: sparse_updates.without_dense_gradients(u.graph),
         needs=PER_REPLICA | LIVE, keeps=PER_REPLICA, when=_on_cpu),
    Pass("no_copy_on_read", lambda u: sparse_updates.without_copies_on_read(u.graph),
         needs=PER_REPLICA, keeps=PER_REPLICA, when=_on_cpu),
    Pass("dead_code", lambda u: dead_code.prune(u.graph), needs=NONE, keeps=ALL, gives=LIVE),
    # Memory and communication
    Pass("micro_batches", lambda u: micro_batches.loop_over(u.graph, u.step.micro_batch_limits),
         needs=PER_REPLICA | LIVE, keeps=PER_REPLICA | LIVE, when=lambda u: u.has_micro_batches),
    Pass("recompute", _recompute, needs=PER_REPLICA | LIVE, keeps=PER_REPLICA, when=lambda u: u.options.recompute),
    Pass("bucketing", _bucket, needs=PER_REPLICA, keeps=NONE, gives=BUCKETED),
    # Lowering. These run on a copy of the graph, once for each `CompileConfig` that is tried.
    Pass("drop_padding", _drop_padding, needs=BUCKETED, keeps=ALL, when=lambda u: not u.allows_empty_shards),
    Pass("xla_clusters", lambda u: xla_clusters.compile_stretches(u.graph, u.options.xla, u.target.is_on_cpu),
         needs=BUCKETED, keeps=BUCKETED),
    Pass("pacing", lambda u: pacing.keep_pace(u.graph),
         needs=BUCKETED, keeps=ALL, when=lambda u: u.target.shares_process and _on_cpu(u)),
)
# fmt: on
_LOWERING = next(index for index, each in enumerate(PASSES) if BUCKETED in each.needs)
_FOR_READINGS = ("infer_shapes", "partition", "bucketing")


class PartitionedStep:
    """The graphs `step` and `readings` take, last, a matrix of each group's rows on each replica.

    Their results are replicated.
    """

    def __init__(self, step: TracedStep, options: Options, target: Target) -> None:
        unit = Unit(step, options, target)
        pass_manager.run(PASSES[:_LOWERING], unit, NONE)
        self._traced, self.options, self.target = step, options, target
        self.step, self.results, self.has_recomputed = unit.graph, unit.results, unit.has_recomputed
        # The handles of the variables that are partial sums between steps
        self.partial = [handle.node.attrs["tensor"] for handle in unit.partial_sums.variables]
        sharded = unit.sharding.variables if unit.sharding else {}
        placements = {id(handle.node.attrs["tensor"]): each for handle, each in sharded.items()}
        self.axes = {key: each.axis for key, each in placements.items()}  # by the id of a sharded variable's handle
        self.tensor_parallel = {key for key, each in placements.items() if is_tensor_parallel(each)}
        self.readings = self._partition_readings(unit.readings)

    @functools.cached_property
    def trains(self) -> bool:
        return any(node.origin.is_backward for node in self.step.walk())

    @functools.cached_property
    def pads_empty_shards(self) -> bool:
        return bool(empty_shards.padded_for_the_batch(self.step))

    def lowered(self, xla: str, allows_empty_shards: bool = True) -> Graph:
        """The step's graph, ready for `emit`."""
        step = dataclasses.replace(self._traced, name=f"{self._traced.name}, xla {xla}")
        options = dataclasses.replace(self.options, xla=xla)
        unit = Unit(step, options, self.target, self.step.copy(), allows_empty_shards=allows_empty_shards)
        pass_manager.run(PASSES[_LOWERING:], unit, BUCKETED)
        return unit.graph

    def _partition_readings(self, graph: Graph) -> Graph:
        step = dataclasses.replace(
            self._traced, name=f"{self._traced.name}, readings", inputs=(), micro_batch_limits=None
        )
        unit = Unit(step, Options(), Target(self.target.replicas, rank=self.target.rank), graph)
        everything = {value for node in graph.walk() for value in node.outputs}
        unit.partial_sums = PartialSums(everything, unit.handles(set(map(id, self.partial))))
        pass_manager.run((each for each in PASSES if each.name in _FOR_READINGS), unit, ONE_DEVICE)
        return unit.graph
