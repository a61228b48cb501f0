"""From the function that was traced for one device to the graph that each replica runs. Start at `PASSES`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence

from tfpar.compiler import pass_manager
from tfpar.compiler.ir import importer, shapes, tags
from tfpar.compiler.ir.graph import Facts, Graph
from tfpar.compiler.ir.lengths import UNKNOWN_LENGTH, Length, Symbol, length_of
from tfpar.compiler.ir.verifier import ALL, BUCKETED, LIVE, NONE, ONE_DEVICE, PER_REPLICA, PLACED, SHAPES, Property
from tfpar.compiler.lowering import xla_clusters
from tfpar.compiler.native import programs
from tfpar.compiler.native.lowering import Replica
from tfpar.compiler.pass_manager import Pass, on_graph
from tfpar.compiler.passes import (
    bucketing,
    common_subexpressions,
    dead_code,
    invariants,
    kv_cache,
    micro_batches,
    pacing,
    readings,
    recompute,
    reconcile,
)
from tfpar.compiler.passes.speedups import convolutions, products, slices, sparse_updates, sums
from tfpar.compiler.spmd import batch_norm, canonicalize, empty_shards
from tfpar.compiler.spmd.partial_sums import PartialSums, find_partial_sums
from tfpar.compiler.spmd.partitioner import MEASURED, partition
from tfpar.compiler.unit import Input, Target, TracedStep, Unit
from tfpar.compiler.weight_sharding import plan
from tfpar.compiler.weight_sharding.op_plans import is_tensor_parallel
from tfpar.options import Options, Xla


def _on_cpu(unit: Unit) -> bool:
    return unit.target.is_on_cpu


def _must_canonicalize(unit: Unit) -> bool:
    """One GPU needs that too, so that XLA can have its random ops."""
    return unit.splits_batch or not unit.target.is_on_cpu


def _import(unit: Unit) -> None:
    unit.graph = importer.read(unit.step.function)


def _reconcile_workers(unit: Unit) -> None:
    assert unit.target.exchange
    reconcile.reconcile(unit.graph, unit.target.rank, unit.target.exchange, unit.step.layer_name)


def _find_sharding_specs(unit: Unit) -> None:
    specs = unit.step.specs
    unit.specs = {handle: specs[id(handle.node.attrs["tensor"])] for handle in unit.handles(specs)}


def _split_batch_norm(unit: Unit) -> None:
    batch_norm.split(unit.graph, is_on_cpu=unit.target.is_on_cpu, is_partitioned=False)


def _read_weights_once(unit: Unit) -> None:
    plan.read_weights_once(unit.graph, unit.specs)


def _infer_shapes(unit: Unit) -> None:
    infer(unit.graph, unit.step.inputs)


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


def _plan_weight_shards(unit: Unit) -> None:
    unit.sharding = plan.choose(unit.graph, unit.specs, unit.target.replicas)


def _find_partial_sums(unit: Unit) -> None:
    sharded, preferred = (unit.sharding.variables, unit.sharding.preferred) if unit.sharding else ({}, {})
    keeps_partial = unit.step.keeps_partial and not unit.has_micro_batches
    replicated = unit.handles(unit.step.variables) - set(sharded)
    unit.partial_sums = find_partial_sums(unit.graph, replicated if keeps_partial else set(), preferred)


def _partition(unit: Unit) -> None:
    count = unit.target.replicas
    unit.graph = partition(unit.graph, unit.groups, count, unit.has_micro_batches, unit.partial_sums, unit.sharding)


def _drop_padding(unit: Unit) -> None:
    for node, function in empty_shards.padded_for_the_batch(unit.graph).items():
        node.function = function


def _cluster_for_xla(unit: Unit) -> None:
    xla_clusters.cluster(unit.graph, unit.options.xla, unit.target.is_on_cpu)


def _split_every_batch_norm(unit: Unit) -> None:
    batch_norm.split(unit.graph, is_on_cpu=True, is_partitioned=True)


def _compile_kernels(unit: Unit) -> None:
    assert unit.native
    unit.graph = programs.compile_graph(unit.graph, unit.native)


def _speedup(rewrite: Callable[[Graph], None], needs: Property = PER_REPLICA) -> Pass:
    """The speed-ups were timed on CPUs, and apply only there. To find a faulty one, each can be skipped."""

    def applies(unit: Unit) -> bool:
        skipped = os.environ.get("TFPAR_SKIP_SPEEDUPS", "").replace(",", " ").split()
        return _on_cpu(unit) and "all" not in skipped and rewrite.__name__ not in skipped

    return Pass(on_graph(rewrite), needs, keeps=PER_REPLICA, when=applies)


_prune = functools.partial(Pass, on_graph(dead_code.remove_dead_code), needs=NONE, keeps=ALL, gives=LIVE)
_SHAPED = ONE_DEVICE | SHAPES

# A pass has the name of its function.
# fmt: off
PASSES = (
    # The graph of one device
    Pass(_import, needs=NONE, keeps=NONE, gives=ONE_DEVICE),
    Pass(on_graph(invariants.drop_invariant_lists), needs=NONE, keeps=ONE_DEVICE),
    _prune(),
    Pass(on_graph(tags.untag_strings), needs=NONE, keeps=ALL),
    Pass(_reconcile_workers, needs=ONE_DEVICE | LIVE, keeps=ALL, when=lambda u: u.target.exchange),
    Pass(_find_sharding_specs, needs=ONE_DEVICE | LIVE, keeps=ALL, when=lambda u: u.step.specs),
    Pass(readings.sort_results, needs=ONE_DEVICE, keeps=ALL),
    Pass(_split_batch_norm, needs=ONE_DEVICE, keeps=ONE_DEVICE, when=lambda u: u.splits_batch),
    Pass(on_graph(canonicalize.shrink_numeric_checks), needs=ONE_DEVICE, keeps=ONE_DEVICE, when=_must_canonicalize),
    Pass(on_graph(canonicalize.cross_densely), needs=ONE_DEVICE, keeps=ONE_DEVICE, when=lambda u: u.splits_batch),
    Pass(canonicalize.make_random_ops_stateless, needs=ONE_DEVICE, keeps=ONE_DEVICE,
         when=lambda u: _must_canonicalize(u) and u.step.generator),
    Pass(on_graph(canonicalize.change_shared_tables_once), needs=ONE_DEVICE, keeps=ALL,
         when=lambda u: _must_canonicalize(u) and u.target.shares_process),
    _prune(when=_must_canonicalize),
    Pass(on_graph(kv_cache.unstack_loop_variables), needs=ONE_DEVICE, keeps=ONE_DEVICE),
    Pass(on_graph(products.fold_weight_transposes), needs=ONE_DEVICE, keeps=ONE_DEVICE,
         when=lambda u: u.step.returns == "outputs"),
    _prune(when=lambda u: u.step.returns == "outputs"),
    Pass(_read_weights_once, needs=ONE_DEVICE, keeps=ONE_DEVICE, when=lambda u: u.specs),
    Pass(_infer_shapes, needs=ONE_DEVICE, keeps=ALL, gives=SHAPES),
    Pass(on_graph(canonicalize.resolve_broadcasts), needs=SHAPES, keeps=_SHAPED),
    Pass(canonicalize.densify_updates, needs=SHAPES, keeps=_SHAPED, when=lambda u: u.splits_batch),
    Pass(_plan_weight_shards, needs=SHAPES, keeps=ALL, when=lambda u: u.splits_batch and u.specs),
    Pass(_find_partial_sums, needs=SHAPES, keeps=ALL, when=lambda u: u.splits_batch),
    # The graph of one replica
    Pass(_partition, needs=_SHAPED, keeps=NONE, gives=PER_REPLICA | PLACED | LIVE, sets_functions=True),
    Pass(on_graph(invariants.drop_invariant_lists), needs=NONE, keeps=PER_REPLICA, when=lambda u: not _on_cpu(u)),
    _speedup(invariants.hoist_invariants),
    _speedup(common_subexpressions.merge_equal_scalars),
    _speedup(products.flatten_products),
    _speedup(products.flatten_product_gradients),
    _speedup(products.fold_output_transposes),
    _speedup(products.fold_input_transposes),
    _speedup(slices.join_slice_gradients),
    Pass(on_graph(kv_cache.update_slices_in_place), needs=PER_REPLICA, keeps=PER_REPLICA),
    _speedup(convolutions.pool_relu_gradients),
    _speedup(convolutions.pool_bias_gradients),
    _speedup(sums.widen_sums),
    _speedup(convolutions.unfuse_bias_gradients),
    _speedup(sparse_updates.trust_divisors),
    _speedup(sparse_updates.gather_first),
    _prune(when=_on_cpu),
    _speedup(sparse_updates.split_sparse_updates, needs=PER_REPLICA | LIVE),
    _speedup(sparse_updates.disable_copies_on_read),
    _prune(),
    # Memory and communication
    Pass(micro_batches.loop_over_micro_batches, needs=PER_REPLICA | LIVE, keeps=PER_REPLICA | LIVE,
         when=lambda u: u.has_micro_batches),
    Pass(recompute.recompute, needs=PER_REPLICA | LIVE, keeps=PER_REPLICA, when=lambda u: u.options.recompute),
    Pass(bucketing.bucket_collectives, needs=PER_REPLICA, keeps=NONE, gives=BUCKETED),
    # Lowering. These run on a copy of the graph, once for each `CompileConfig` that is tried.
    Pass(_drop_padding, needs=BUCKETED, keeps=ALL, when=lambda u: not u.allows_empty_shards, sets_functions=True),
    Pass(_cluster_for_xla, needs=BUCKETED, keeps=BUCKETED, sets_functions=True),
    Pass(_split_every_batch_norm, needs=BUCKETED, keeps=BUCKETED, when=lambda u: u.native),
    Pass(_compile_kernels, needs=BUCKETED, keeps=BUCKETED, when=lambda u: u.native, sets_functions=True),
    Pass(on_graph(pacing.keep_pace), needs=BUCKETED, keeps=ALL,
         when=lambda u: u.target.shares_process and _on_cpu(u) and not u.native),
)
# fmt: on
_LOWERING = next(index for index, each in enumerate(PASSES) if BUCKETED in each.needs)
_FOR_READINGS = (_infer_shapes, _partition, bucketing.bucket_collectives)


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

    def lowered(self, xla: Xla, allows_empty_shards: bool = True, native: Replica | None = None) -> Graph:
        """The step's graph, ready for `emit`. With `native`, it has kernels for just that replica and batch size."""
        step = dataclasses.replace(self._traced, name=f"{self._traced.name}, {'native' if native else f'xla {xla}'}")
        options = dataclasses.replace(self.options, xla=xla)
        unit = Unit(
            step, options, self.target, self.step.copy(), allows_empty_shards=allows_empty_shards, native=native
        )
        pass_manager.run(PASSES[_LOWERING:], unit, BUCKETED)
        return unit.graph

    def _partition_readings(self, graph: Graph) -> Graph:
        name = f"{self._traced.name}, readings"
        step = dataclasses.replace(self._traced, name=name, inputs=(), micro_batch_limits=None)
        unit = Unit(step, Options(), Target(self.target.replicas, rank=self.target.rank), graph)
        everything = {value for node in graph.walk() for value in node.outputs}
        unit.partial_sums = PartialSums(everything, unit.handles(set(map(id, self.partial))))
        pass_manager.run((each for each in PASSES if each.run in _FOR_READINGS), unit, ONE_DEVICE)
        return unit.graph
