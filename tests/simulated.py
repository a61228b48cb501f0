"""Runs a function on simulated replicas in this process, to compare it with one device."""

import tfpar  # isort: skip  # noqa: F401 - it sets up the process, and must come before TensorFlow

import contextlib
import dataclasses
import functools
import itertools

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends.collective_ops import local_collectives
from tfpar.compiler.ir import ordering
from tfpar.compiler.ir.graph import communicates
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.lowering import emit
from tfpar.compiler.native.lowering import Replica
from tfpar.compiler.pipeline import PartitionedStep
from tfpar.compiler.unit import Input, Result, Target, TracedStep
from tfpar.compiler.weight_sharding.plan import ShardingSpec, Strategy
from tfpar.options import Options

MOST_REPLICAS = 3


def claim_devices():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * MOST_REPLICAS)


class Simulation:
    """`function` takes arrays. Those in `rows` are sharded along their first axis, and have equally many rows.

    `shapes` replaces their static shapes. `settings` are fields of `Target`, `Options` or `TracedStep`. With
    `strategy`, every trainable variable is sharded, along `axis` unless the strategy decides it, and so is its state.
    With `native`, a dict of fields of `Replica`, the step has native kernels.
    """

    def __init__(
        self, function, arrays, replicas=3, rows=None, shapes=None, xla="off", micro_batch_rows=None, **settings
    ):
        autograph, self._native = settings.pop("autograph", True), settings.pop("native", None)
        self._rows = range(len(arrays)) if rows is None else rows
        shapes = shapes or [[None, *a.shape[1:]] if i in self._rows else a.shape for i, a in enumerate(arrays)]
        specs = [tf.TensorSpec(shape, tf.constant(each).dtype) for each, shape in zip(arrays, shapes, strict=True)]
        flat = tf.function(lambda *args: tf.nest.flatten(function(*args)), autograph=autograph)
        self.one_device = flat.get_concrete_function(*specs)
        self._devices, self._xla = [f"/device:CPU:{rank}" for rank in range(replicas)], xla
        self._variables = {id(each.handle): each for each in self.one_device.variables}
        self._generators = []
        self._limits = micro_batch_rows and tf.Variable([micro_batch_rows, 2**30])
        if strategy := settings.pop("strategy", None):
            axis = settings.pop("axis", 0)
            floats = [v for v in self.one_device.variables if v.shape.rank and v.dtype.is_floating]
            settings["specs"] = {id(v.handle): _sharding_spec(v, strategy, axis) for v in floats}
        settings = {"shares_process": True, "generator": self._generator} | settings
        target = Target(replicas, **_taken(settings, Target))
        options = Options(**_taken(settings, Options), shard="all" if settings.pop("regathers", False) else "optimizer")
        inputs = [Input(0 if index in self._rows else None, each.shape) for index, each in enumerate(arrays)]
        limits = self._limits.handle if micro_batch_rows else None
        step = TracedStep(self.one_device, inputs, variables=self._variables, micro_batch_limits=limits, **settings)
        self.partitioned = PartitionedStep(step, options, target)

    @property
    def collectives(self):
        return [node.type for node in self.partitioned.step.walk() if node.type in COLLECTIVES]

    @property
    def gathers(self):
        """The ops for which something is gathered."""
        members = (each for node in self.partitioned.step.walk() for each in node.attr("members") or [node])
        return [node.origin.name for node in members if node.type == "AllGather"]

    @property
    def op_types(self):
        return [node.type for node in self.partitioned.step.walk()]

    @property
    def rounds(self):
        """The most collectives that wait for each other. A loop or a branch with any counts as one."""
        before = ordering.predecessors(self.partitioned.step.nodes)
        talking = set(filter(communicates, before))
        return max(
            (height + (node in talking) for node, height in ordering.heights(before, talking).items()), default=0
        )

    def __call__(self, arrays, counts):
        """Each replica's results, and then its variables, where replica `r` holds `counts[r]` rows."""
        partial = set(map(id, self.partitioned.partial))
        for key, variable in self._variables.items():
            for rank, copy in enumerate(self._copies[key]):
                copy.assign(tf.zeros_like(variable) if rank and key in partial else self._held(variable, rank))
        starts = np.cumsum([0, *counts])
        shards = [
            [a[starts[r] : starts[r + 1]] if i in self._rows else a for i, a in enumerate(arrays)]
            + [np.int32([counts])]
            for r in range(len(counts))
        ]
        if self._native is not None:
            self.native_graphs = [self._native_graph(rank, shard) for rank, shard in enumerate(shards)]
        run = self._run if self._native is None else self._traced(self.native_graphs)
        results = run(tf.nest.map_structure(tf.constant, shards))

        def final(key, rank):
            if key in self.partitioned.axes:
                return tf.concat(self._copies[key], self.partitioned.axes[key])
            return tf.add_n(self._copies[key]) if key in partial else self._copies[key][rank].read_value()

        return [[*own, *(final(key, rank) for key in self._variables)] for rank, own in enumerate(results)]

    def pairs(self, arrays, counts):
        """For each result and each variable: what the replicas end with, and what one device does."""
        everyones = self(arrays, counts)
        results = zip(self.one_device(*map(tf.constant, arrays)), self.partitioned.results, strict=True)
        expected = [result for result, kind in results if kind is not Result.DROPPED]
        expected += [each.read_value() for each in self._variables.values()]
        return [
            ([got.numpy() for got in gots], wanted.numpy()) for wanted, *gots in zip(expected, *everyones, strict=True)
        ]

    def check(self, arrays, counts, tolerance=1e-5):
        """Every replica must end as one device does."""
        for everyones, wanted in self.pairs(arrays, counts):
            for got in everyones:
                assert_close(got, wanted, tolerance)

    def _generator(self, _, seed, seed2):
        self._generators.append(tf.Variable([seed if seed or seed2 else 1234, 0, seed2], dtype=tf.int64))
        return self._generators[-1].handle

    @functools.cached_property
    def _copies(self):
        found = len(tf.config.list_logical_devices("CPU"))  # with too few, the collectives would hang
        assert found >= len(self._devices), f"{found} CPU device(s): call claim_devices() before TensorFlow starts"
        variables = [*self._variables.values(), *self._generators]
        places = list(enumerate(self._devices))
        return {id(v.handle): [_copy(self._held(v, rank), device) for rank, device in places] for v in variables}

    def _held(self, variable, rank):
        axis = self.partitioned.axes.get(id(variable.handle))
        return variable.numpy() if axis is None else np.array_split(variable.numpy(), len(self._devices), axis)[rank]

    def _native_graph(self, rank, shard):
        variables = {key: tf.TensorSpec(own[rank].shape, own[rank].dtype) for key, own in self._copies.items()}
        arguments = [*(tf.TensorShape(each.shape) for each in shard[:-1]), shard[-1]]
        replica = Replica(rank, arguments, variables, **{"threads": 2, "team": rank} | self._native)
        return self.partitioned.lowered("off", allows_empty_shards=False, native=replica)

    @functools.cached_property
    def _run(self):
        return self._traced([self.partitioned.lowered(self._xla)] * len(self._devices))

    def _traced(self, graphs):
        copies = self._copies

        def on_replica(rank, peers, shard):
            own = {key: each[rank].handle for key, each in copies.items()}
            replica = emit.Replica(peers, lambda tensor: own.get(id(tensor), tensor), rank == 0)
            apart = _private.independent_of_other_replicas() if rank else contextlib.nullcontext()
            with tf.device(self._devices[rank]), apart:
                found = {
                    Result.STEP: iter(emit.emit(graphs[rank], shard, replica, "step")),
                    Result.READING: iter(emit.emit(self.partitioned.readings, shard[-1:], replica, "read")),
                }
            return [next(found[kind]) for kind in self.partitioned.results if kind in found]

        def on_replicas(shards):
            return list(map(on_replica, itertools.count(), local_collectives(self._devices), shards))

        shards = [[tf.TensorSpec(value.shape, value.dtype) for value in graph.params] for graph in graphs]
        return tf.function(on_replicas, autograph=False).get_concrete_function(shards)


def _sharding_spec(variable, strategy, axis):
    strategy, axis = (strategy, axis % variable.shape.rank) if variable.trainable else (Strategy.OPTIMIZER_STATE, None)
    return ShardingSpec(tuple(variable.shape), variable.dtype, strategy, axis)


def _taken(settings, owner):
    return {each.name: settings.pop(each.name) for each in dataclasses.fields(owner) if each.name in settings}


def _copy(value, device):
    with tf.device(device):
        return tf.Variable(value)


def assert_close(got, wanted, tolerance):
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert got.shape == wanted.shape
    if wanted.dtype.kind in "fcV":
        got, wanted = got.astype(np.complex128), wanted.astype(np.complex128)
        scale = max(1.0, np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(got, wanted)
