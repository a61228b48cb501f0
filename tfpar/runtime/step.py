"""A step that was traced for one device, partitioned among replicas."""

import contextlib
import dataclasses
import functools
import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends import devices
from tfpar.backends.communicator import Communicator
from tfpar.cluster import cache, cores
from tfpar.compiler.analysis import costs
from tfpar.compiler.ir import effects, tags
from tfpar.compiler.ir.graph import Graph
from tfpar.compiler.lowering import device_placement, emit
from tfpar.compiler.native import programs, tables
from tfpar.compiler.native.invariants import Invariants
from tfpar.compiler.native.lowering import Replica
from tfpar.compiler.native.machine import jit
from tfpar.compiler.pipeline import PartitionedStep
from tfpar.compiler.unit import Input, Result, Target, TracedStep
from tfpar.data.batch_shards import BatchShards, Replicas, row_leaves
from tfpar.runtime.results import as_vector, is_number
from tfpar.runtime.sessions import JobState
from tfpar.runtime.stopwatch import CollectiveLog
from tfpar.runtime.tracing import hooks
from tfpar.runtime.tracing.components import Components
from tfpar.runtime.tracing.trace import StepSpec, Trace
from tfpar.runtime.upkeep import Upkeep
from tfpar.runtime.variables import sharding, sharding_specs

ALL = 2**30


class MicroBatchSize:
    """The most rows in a micro-batch. It is a variable, so that trying another needs no new trace."""

    def __init__(self, rows: int) -> None:
        with tf.device(devices.CPU):
            self.limits = tf.Variable([0, 0], trainable=False)
        self.set(rows)

    def set(self, rows: int, count: int = ALL) -> None:
        """A trial runs only the first `count` micro-batches."""
        self.limits.assign([min(rows, ALL), count])


class Compilation:
    """Partitions a trace among `replicas`. It needs no job, so it also serves to explain a step."""

    def __init__(
        self, step_spec: StepSpec, trace: Trace, inputs: Sequence[Input], size: MicroBatchSize | None, target: Target
    ) -> None:
        self.trace, self.variables = trace, trace.variables
        self._models = [each for each in step_spec.roots if isinstance(each, keras.Model)]
        self._generators: list[tf.Variable] = []
        step = TracedStep(
            trace.function,
            inputs,
            step_spec.name,
            step_spec.returns,
            variables={id(each.handle): each for each in self.variables},
            specs=sharding_specs.for_step(step_spec.options.shard, trace, target.replicas),
            keeps_partial=True,
            generator=self._generator,
            micro_batch_limits=size and size.limits.handle,
            layer_name=self.layer_name,
            layer_tags=self._tags_of,
        )
        self.partitioned = PartitionedStep(step, step_spec.options, target)
        handles = set(map(id, self.partitioned.partial))
        self.partial = [each for each in self.variables if id(each.handle) in handles]
        self.variables += self._generators
        self.axes = [(each, self.partitioned.axes.get(id(each.handle))) for each in self.variables]

    @property
    def sharded_bytes(self) -> int:
        return sum(each.shape.num_elements() * each.dtype.size for each, axis in self.axes if axis is not None)

    def layer_name(self, tags: Sequence[str]) -> str | None:
        """The layers around an op, as in "encoder/attention/query". A step's only model is left out."""
        layers = list(dict.fromkeys(self.trace.calls[tag] for tag in tags if tag in self.trace.calls))
        # A Sequential calls its layers through a model of Keras's own making.
        pairs = itertools.pairwise(layers)
        hidden = [inner for outer, inner in pairs if isinstance(outer, keras.Sequential) and inner not in outer.layers]
        shown = [layer for layer in layers if layer not in hidden and [layer] != self._models]
        return "/".join(layer.name for layer in shown or layers[:1]) or None

    def costly_fallback(self) -> str | None:
        """Describes the op whose fallback costs most, if that is much."""
        gather = costs.costly_gather(self.partitioned.step)
        if gather is None:
            return None
        layer = self.layer_name(gather.tags)
        return (
            f"{f'The layer {layer!r}' if layer else 'The step'} uses the op {gather.op} ({gather.name}) in a way that "
            f"needs the global batch. Every replica gathers {gather.bytes / 1e6:.1f} MB for it in each step, and "
            "computes all of it. The result is exact, but more replicas or micro-batches will gain little."
        )

    def _tags_of(self, names: Sequence[str]) -> set[str]:
        layers = set(map(id, hooks.layers_named(self.trace.inventory.layers, names, "recompute")))
        return {tag for tag, layer in self.trace.calls.items() if id(layer) in layers}

    def _generator(self, _: int, seed: int, seed2: int) -> tf.Tensor:
        """The chief's seed reaches the other workers as any variable's value does."""
        key = seed if seed or seed2 else random.SystemRandom().getrandbits(63)
        self._generators.append(tf.Variable([key, 0, seed2], dtype=tf.int64, trainable=False, name="random_state"))
        return self._generators[-1].handle


class DistributedStep:
    """Puts the graphs of this process's replicas into the function that is being traced."""

    def __init__(
        self,
        job: Communicator,
        step_spec: StepSpec,
        trace: Trace,
        components: Components,
        example_rows: int,
        micro_batch_size: MicroBatchSize | None,
    ) -> None:
        self._job, self._step_spec, self._components, self._replicas = job, step_spec, components, Replicas.of(job)
        backend, self.example_rows, self.first_device = job.backend, example_rows, job.backend.devices[0]
        self.keeps_outputs = step_spec.returns == "outputs"
        target = Target(
            job.num_replicas,
            is_on_cpu=backend.is_on_cpu,
            can_overlap=any(job.exchange("overlapping", backend.can_overlap)),
            shares_process=len(backend.devices) > 1,
            rank=job.rank,
            exchange=job.exchange if job.num_workers > 1 else None,
        )
        self.compilation = Compilation(step_spec, trace, components.inputs(example_rows)[1], micro_batch_size, target)
        self.graphs = self.compilation.partitioned
        axes = self.compilation.axes
        self._copies = {id(each.handle): sharding.local_variables(job, each, axis) for each, axis in axes}
        is_timed = (step_spec.options.profile or step_spec.options.shares == "auto") and job.num_replicas > 1
        self.timings = [CollectiveLog() for _ in backend.devices if is_timed]
        self._read: Callable[[], list[tf.Tensor]] | None = None
        self.upkeep: Upkeep | None = None  # once kernels defer the updates of tables
        self._latest = {} if self.keeps_outputs else self._holders()
        if job.is_chief:
            self._warn()

    def __call__(self, shards: BatchShards, graphs: Sequence[Graph]) -> object:
        """The step's scalars as a vector, or else its outputs. Each local replica has a graph, or all have one."""
        rows, gpus = shards.leaf_rows, self._replicas.gpus or itertools.repeat(None)
        with tf.device(devices.CPU):
            arguments = [
                [*self._components.of_shard(shard, rows, replica, gpu), rows]
                for shard, replica, gpu in zip(shards.batches, self._replicas.local, gpus, strict=False)
            ]
        results = self._emit(graphs, arguments, "step")
        if not self.keeps_outputs:
            for index, holder in self._latest.items():
                holder.assign(results[index], read_value=False)
            with tf.device(self.first_device):
                return as_vector(results)
        nest, remaining = self.compilation.trace.function.structured_outputs, iter(results)
        leaves = [None if leaf is None else next(remaining) for leaf in tf.nest.flatten(nest, expand_composites=True)]
        return tf.nest.pack_sequence_as(nest, leaves, expand_composites=True)

    @property
    def has_fixed_shapes(self) -> bool:
        """Apart from the number of rows."""
        specs = row_leaves(self._components.spec)
        return all(isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined() for spec in specs)

    @functools.cached_property
    def may_be_native(self) -> bool:
        """Whether kernels can be compiled for it. What the user has asked of XLA or of memory stays as it is."""
        options, nodes = self._step_spec.options, list(self.graphs.step.walk())
        handles = (handle for node in nodes for handle, _ in effects.accesses(node))
        is_plain = all(map(effects.is_captured, handles)) and not any(tags.COMPILED in n.origin.tags for n in nodes)
        is_plain &= not (options.recompute or options.micro_batch_size)
        return is_plain and self._job.backend.is_on_cpu and self.has_fixed_shapes and bool(jit.lanes())

    def native_graphs(self, rows: np.ndarray, defers: bool) -> list[Graph]:
        """For each local replica, the graph with kernels for batches whose `leaf_rows` are these.

        With `defers`, it may only be called within `upkeep.around_call()`.
        """
        (specs, inputs), graphs = self._components.inputs(0), []
        for replica in self._native_replicas:
            shapes = [
                spec.shape if each.group is None else tf.TensorShape([rows[each.group, replica.rank], *spec.shape[1:]])
                for spec, each in zip(specs, inputs, strict=True)
            ]
            own = dataclasses.replace(replica, arguments=[*shapes, rows], deferred=replica.deferred if defers else ())
            graphs.append(self.graphs.lowered("off", allows_empty_shards=False, native=own))
        if defers and not self.upkeep:
            deciding = (key for table in self._native_replicas[0].deferred for key in table.deciding)
            wake, flush = map(self._upkeep_function, (tables.Deferral.wake, tables.Deferral.flush))
            self.upkeep = Upkeep(wake, flush, [each for key in deciding for each in self._copies[key]])
        return graphs

    def begin_native_call(self) -> None:
        """Weights may have changed since the last."""
        for replica in self._native_replicas:
            assert replica.invariants
            replica.invariants.are_stale.fill(True)

    @property
    def can_defer(self) -> bool:
        """The last bits of a deferred update depend on where graph calls end."""
        return not _private.op_determinism_enabled() and bool(self._native_replicas[0].deferred)

    @functools.cached_property
    def _native_replicas(self) -> list[Replica]:
        local, found = self._replicas.local, []
        threads = max(1, cores.per_worker(self._job.backend.place.local_size) // len(local))
        threads = min(threads, tf.config.threading.get_intra_op_parallelism_threads() or threads)
        for index, rank in enumerate(local):
            variables = {key: tf.TensorSpec(own[index].shape, own[index].dtype) for key, own in self._copies.items()}
            deferred = list(tables.find(self.graphs.step, variables))
            found.append(Replica(rank, (), variables, threads, index, cache.folder("kernels"), deferred, Invariants()))
        return found

    def _upkeep_function(self, action: Callable[[tables.Deferral], None]) -> Callable[[], object]:
        graphs = [programs.compile_upkeep(self.graphs.step, each, action) for each in self._native_replicas]
        return device_placement.concrete_function(lambda: self._emit(graphs, [[]] * len(graphs), "upkeep"))

    @property
    def has_logged(self) -> bool:
        return self._read is not None

    def logs(self, scalars: Sequence[float]) -> object:
        """The step's return value: these scalars, and what it read from variables, as they are now."""
        if self._read is None:
            arguments = [[tf.zeros([0, self._replicas.count], tf.int32)]] * len(self._replicas.local)
            read = tf.function(lambda: self._emit([self.graphs.readings], arguments, "readings"), autograph=False)
            self._read = read.get_concrete_function() if self.graphs.readings.results else list
        logs, latest = self.compilation.trace.logs, self._latest
        steps = (logs.value_of(latest[i].value(), each) if i in latest else each for i, each in enumerate(scalars))
        sources: dict[Result, Iterator[object]] = {Result.STEP: steps, Result.READING: iter(self._read())}
        return logs.pack([next(sources[kind]) if kind in sources else None for kind in self.graphs.results])

    def _holders(self) -> dict[int, tf.Variable]:
        """For each of the step's results that is not plainly a number, a variable to hold the latest."""
        pairs = zip(self.compilation.trace.logs.tensors, self.graphs.results, strict=True)
        results = enumerate(tensor for tensor, kind in pairs if kind is Result.STEP)
        with tf.device(devices.CPU):
            return {
                index: tf.Variable(tf.zeros([0], each.dtype), shape=tf.TensorShape(None), trainable=False)
                for index, each in results
                if not is_number(each)
            }

    def _emit(self, graphs: Sequence[Graph], arguments: list[list[tf.Tensor]], name: str) -> list[tf.Tensor]:
        backend, timings = self._job.backend, self.timings

        def on_replica(local: int) -> list[tf.Tensor]:
            def own(tensor: tf.Tensor) -> tf.Tensor:
                return self._copies[id(tensor)][local].handle if id(tensor) in self._copies else tensor

            timed = timings[local].timed if timings else None
            replica = emit.Replica(backend.collectives(local), own, local == 0, timed)
            with _private.independent_of_other_replicas() if local else contextlib.nullcontext():
                return emit.emit(graphs[local % len(graphs)], arguments[local], replica, name)

        return backend.run(on_replica)[0]

    def _warn(self) -> None:
        if self._step_spec.options.recompute and not self.graphs.has_recomputed:
            warnings.warn(
                "recompute found nothing to save in this step. It needs several layers between which to cut, and does "
                "not look inside recurrent layers.",
                stacklevel=2,
            )
        owner = self._step_spec.step if self._step_spec.returns == "means" else self._step_spec.roots[0]
        warned = JobState.of(self._job).warned_of_gathers  # or validation and other batch types would repeat it
        if owner not in warned and (text := self.compilation.costly_fallback()):
            warned.add(owner)
            warnings.warn(f"{text} tfpar.explain tells more.", stacklevel=2)
