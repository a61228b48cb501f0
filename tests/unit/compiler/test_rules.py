"""Each sharding rule alone, on simulated replicas, against the op on one device."""

import re
from unittest import mock

import numpy as np
import pytest
import rule_cases
import tensorflow as tf
from rule_cases import FAMILIES, WIDTH, Batch, call, w
from simulated import Simulation, assert_close

from tfpar.compiler.ir import lengths, tags
from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.spmd import redistribute
from tfpar.compiler.spmd.placements import REPLICATED, Partial, Reserve, Sharded
from tfpar.compiler.spmd.rules import RULES, find

CUDNN = [f"CudnnRNN{kind}{version}" for kind in ("", "Backprop") for version in ("", "V2", "V3")]
PLAIN_BATCH_NORM = {"LocalBatchNorm", "LocalBatchNormGrad", "NormalizeInputGrad"}  # see test_gpu_graphs.py
SPED_UP = {"FlatMatMul": "BatchMatMulV2", "UpdateSlice": "XlaDynamicUpdateSlice"}
ONLY_LENGTHS = {"Range", "TensorListElementShape"}  # their rules prove lengths, and shard nothing


class Cases:
    """Many cases in one traced function, since tracing takes most of the time."""

    def __init__(self, cases, rows=None, replicas=3, prepare=lambda tensor: tensor):
        self._rows = rows
        self.scopes = {name: f"case{index}/" for index, name in enumerate(cases)}

        def function(*arrays):
            batch, self.owners, results = Batch(*map(prepare, arrays)), [], []
            for name, case in cases.items():
                with tf.name_scope(self.scopes[name][:-1]):
                    results += tf.nest.flatten(case(batch))
                self.owners += [name] * (len(results) - len(self.owners))
            return results

        arrays = Batch.arrays(rows or 7)
        shapes = rows and [each.shape for each in arrays]
        rule_cases.tables()
        self._placements, gather = {}, redistribute.all_gather

        def leave_results_sharded(builder, value, shard, placement):
            """Looking at the shards is far quicker than tracing a collective for each."""
            known = lengths.symbols(length for segment in placement.segments for length in segment)
            if builder.origin.op is not None or any(symbol.source.node for symbol in known):
                return gather(builder, value, shard, placement)
            result = builder.call("Identity", tf.identity, [shard], shard)
            result.placement, self._placements[result] = REPLICATED, placement  # or the verifier would object
            return result

        with mock.patch.object(redistribute, "all_gather", leave_results_sharded):
            self.simulation = Simulation(function, arrays, replicas, shapes=shapes, autograph=False)

    def nodes(self):
        found = {scope: [] for scope in self.scopes.values()}
        for node in self.simulation.partitioned.step.walk():
            if scope := re.search(r"case\d+/", node.origin.name):
                found[scope[0]].append(node)
        return {name: found[scope] for name, scope in self.scopes.items()}

    def unsharded(self):
        """The cases that gather, or whose op runs replicated or not at all."""

        def is_sharded(op, nodes):
            own = [node for node in nodes if SPED_UP.get(node.type, node.type) == op]
            on_shards = [any(not each.is_uniform for each in [*node.outputs, *node.inputs]) for node in own]
            return op in ONLY_LENGTHS or any(on_shards)

        return [
            name
            for name, nodes in self.nodes().items()
            if any(node.type == "AllGather" for node in nodes) or not is_sharded(name.split("/")[0], nodes)
        ]

    def wrong(self, counts, tolerance=1e-5):
        found = []
        pairs = self.simulation.pairs(Batch.arrays(sum(counts)), counts)
        placements = map(self._placements.get, self.simulation.partitioned.step.results)
        for name, placement, (everyones, wanted) in zip(self.owners, placements, pairs, strict=False):  # no variables
            try:
                for rank, got in enumerate(everyones):
                    held = placement and indices(placement, counts, rank, self._rows)
                    assert_close(got, wanted.take(held, placement.axis) if placement else wanted, tolerance)
            except AssertionError:
                found.append(name)
        return found


def indices(placement, counts, rank, fixed_rows):
    """Those that a replica holds. Rows other than the batch's are split evenly."""
    found, offset = [], 0
    for segment in placement.segments:
        outer, rows, inner = (lengths.evaluate(each, lambda _: sum(counts)) for each in segment)
        is_batch = not isinstance(segment.rows, int) or segment.rows == fixed_rows
        own = np.array_split(np.arange(rows), np.cumsum(counts) if is_batch else len(counts))[rank]
        found += list(offset + np.arange(outer * rows * inner).reshape(outer, rows, inner)[:, own].ravel())
        offset += outer * rows * inner
    return np.int64(found)


def test_every_rule_has_a_case():
    tested = {name.split("/")[0] for cases in FAMILIES.values() for name in cases}
    assert tested | set(CUDNN) | PLAIN_BATCH_NORM == set(RULES)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_number_of_rows(family):
    cases = Cases(FAMILIES[family], replicas=2)
    assert cases.unsharded() == []
    for counts in [5, 2], [0, WIDTH], [1, 0], [1, 2]:
        assert cases.wrong(counts, 0 if family == "random" else 1e-5) == [], counts


@pytest.mark.slow
@pytest.mark.parametrize("family", ["reductions", "matrices", "shapes", "contiguous", "containers"])
def test_a_fixed_batch_as_long_as_a_layer_is_wide(family):
    cases = Cases(FAMILIES[family], rows=WIDTH, replicas=2)
    assert cases.unsharded() == []
    for counts in [1, 3], [WIDTH, 0]:
        assert cases.wrong(counts) == [], counts


@pytest.mark.slow
@pytest.mark.parametrize("family", ["pointwise", "reductions", "matrices", "shapes", "containers"])
def test_a_fixed_batch_of_one_row(family):
    """Its axis cannot be told from one that is broadcast."""
    assert Cases(FAMILIES[family], rows=1, replicas=2).wrong([1, 0]) == []


@pytest.mark.parametrize("family", ["shapes", "contiguous", "random"])
def test_rows_that_were_joined(family):
    chosen = {name: case for name, case in FAMILIES[family].items() if family != "random" or "UniformV2" in name}
    cases = Cases(chosen, replicas=2, prepare=lambda tensor: tf.concat([tensor, tensor], 0))
    assert family == "contiguous" or cases.unsharded() == []
    for counts in [1, 2], [0, 2]:
        assert cases.wrong(counts, 0 if family == "random" else 1e-5) == [], counts


def with_another_partial_sum(cases):
    """Adding it makes it pay to put off the all-reduce."""

    def added(case, b):
        result = case(b)
        column = tf.cast(b.i[:, 0], result.dtype)[(..., *[None] * result.shape.rank)]
        return result + tf.reduce_sum(column * tf.ones(result.shape, result.dtype), 0)

    return {name: lambda b, case=case: added(case, b) for name, case in cases.items()}


def test_linear_ops_run_on_partial_sums():
    cases = Cases(with_another_partial_sum(rule_cases.LINEAR))
    for name, nodes in cases.nodes().items():
        assert [node.type for node in nodes].count("AllReduce") == 0, name
    assert cases.simulation.rounds == 1
    for counts in [4, 1, 2], [0, 3, 1]:
        assert cases.wrong(counts) == []


def test_other_ops_wait_for_the_all_reduce():
    def on_partial_sums(ops, count):
        return rule_cases.each_of(
            ops, lambda op, b: tf.cast(call(op, *[b.partial, -0.3 * b.partial][:count]), tf.float32)
        )

    others = {
        "RealDiv/by a sum": lambda b: w(4) / b.partial,
        "Cast/to integers": lambda b: tf.cast(b.partial, tf.int32),
        "Cast/of integers": lambda b: tf.cast(tf.cast(tf.reduce_sum(b.i * 70, 0), tf.uint8), tf.int32),
        "Div/of integers": lambda b: tf.reduce_sum(b.i, 0) // 3,
        "PadV2": lambda b: tf.pad(b.partial, [[1, 0]], constant_values=2.0),
        "Max": lambda b: tf.reduce_max(b.partial),
        "Neg/of a maximum": lambda b: -tf.reduce_max(b.x, 0),
        "AddV2/of maxima": lambda b: tf.reduce_max(b.x, 0) + tf.reduce_max(b.p, 0),
        "AddV2/to shards": lambda b: tf.reduce_sum(b.x + b.partial, 0),
    }
    cases = Cases(
        with_another_partial_sum(on_partial_sums(rule_cases.UNARY, 1) | on_partial_sums(rule_cases.BINARY, 2) | others),
        replicas=2,
    )
    assert cases.wrong([3, 4], 1e-4) == []


def test_local_batch_norm_normalizes_each_shard_and_averages_the_statistics():
    def normalize(image):
        with tags.tagged(tags.LOCAL_STATISTICS):
            return call("FusedBatchNormV3", image, w(3), w(3), [], [])[:3]

    def function(image):
        return [*normalize(image), *rule_cases.gradient(lambda image: normalize(image)[0], image)]

    image = Batch.arrays(5)[4]
    simulation = Simulation(function, [image], autograph=False)
    y, mean, variance, gradient = simulation([image], [3, 0, 2])[0]
    apart = [function(tf.constant(shard)) for shard in (image[:3], image[3:])]
    assert_close(y, np.concatenate([each[0] for each in apart]), 1e-5)
    assert_close(gradient, np.concatenate([each[3] for each in apart]), 1e-5)
    assert_close(mean, image.mean((0, 1, 2)), 1e-5)
    assert_close(variance, (47 * apart[0][2] + 31 * apart[1][2]) / 79, 1e-5)


@pytest.mark.parametrize("op", CUDNN)
@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_the_plan_for_cudnn(op, mode):
    """It has no kernel for a CPU. Sequences are `[time, rows, width]`, and states `[layers, rows, width]`."""
    rows, is_lstm = Sharded.rows(7), mode == "lstm"
    sequence, state, steps = ((5, 7, 3), rows.on(1)), ((1, 7, 3), rows.on(1)), ((7,), rows)
    cell, reserve = state if is_lstm else ((), REPLICATED), (None, Reserve(rows.segments))
    reserves = [reserve] * (1 if "V" not in op else 2)
    inputs = [sequence, state, cell, ((99,), REPLICATED), *[steps] * op.endswith("V3")]
    outputs = [sequence, state, cell, *reserves]
    if "Backprop" in op:
        inputs, outputs = [*inputs, *outputs[:3] * 2, *reserves], [*outputs[:3], ((99,), Partial())]

    def value(dims):
        result = Value(tf.float32, dims)
        result.dims = dims
        return result

    node = Node(op, [value(dims) for dims, _ in inputs], [value(dims) for dims, _ in outputs], {"rnn_mode": mode})
    plan = find(node).from_input(node, 0, rows.on(1))
    assert (plan.inputs, plan.outputs) == ([each for _, each in inputs], [each for _, each in outputs])
    assert plan.needs_rows
    assert find(node).from_input(node, 0, rows) is None  # time cannot be sharded
