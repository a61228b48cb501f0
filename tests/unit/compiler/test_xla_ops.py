"""XLA gets only ops that mean the same there as in TensorFlow's own kernels."""

import functools
import os
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import xla_cases
from rule_cases import Batch, gradient, w
from simulated import Simulation

from tfpar.compiler import pipeline
from tfpar.compiler.ir import importer
from tfpar.compiler.ir.graph import compiled_nodes
from tfpar.compiler.lowering import emit, xla_clusters, xla_ops
from tfpar.compiler.passes import dead_code, invariants
from tfpar.compiler.unit import Input

GRIDS = {tf.float32: 2e-5, tf.int32: 0}  # with their tolerances
if os.environ.get("FULL"):
    GRIDS |= {tf.float64: 1e-9, tf.bfloat16: 3e-2, tf.float16: 4e-3, tf.int64: 1e-6, tf.uint8: 1e-6}


def differing(function, arrays, tolerance):
    """The keys of `function`'s dict whose values differ under XLA, and the types of the ops that XLA got."""
    tensors = list(map(tf.constant, arrays))
    traced = tf.function(function, autograph=False).get_concrete_function(*tensors)
    graph = importer.read(traced)
    invariants.drop_invariant_lists(graph)
    dead_code.remove_dead_code(graph)
    pipeline.infer(graph, [Input()] * len(arrays))
    xla_clusters.cluster(graph, "model", is_on_cpu=False)  # where no stretch is too short
    replica = emit.Replica(types.SimpleNamespace(rank=0, size=1))
    compiled = tf.function(lambda *inputs: emit.emit(graph, inputs, replica, "step"), autograph=False)
    wanted = traced(*tensors)
    got = tf.nest.pack_sequence_as(wanted, compiled(*tensors))

    def is_close(first, second):
        first, second = np.asarray(first), np.asarray(second)
        if first.shape != second.shape or first.dtype.kind not in "fcV":
            return np.array_equal(first, second)
        first, second = first.astype(np.complex128), second.astype(np.complex128)
        return np.allclose(first, second, tolerance, tolerance, equal_nan=True)

    names = [name for name in wanted if not all(map(is_close, *map(tf.nest.flatten, (got[name], wanted[name]))))]
    return names, {node.type for node in compiled_nodes(graph)}


@pytest.mark.slow
def test_each_listed_op_gives_what_its_kernel_does():
    def on_batch(cases, *tensors):
        batch = Batch(*tensors, text=None)
        return {name: case(batch) for name, case in cases.items() if name.split("/")[0] in xla_ops.TYPES}

    xla_cases.variables()
    outcomes = {
        key: differing(functools.partial(on_batch, cases), xla_cases.batch_arrays(), 5e-5)
        for key, cases in (("batch", xla_cases.CASES), ("lists", xla_cases.WITH_LISTS))
    }
    for dtype, tolerance in GRIDS.items():
        outcomes[dtype.name] = differing(xla_cases.on_grid, xla_cases.grid_arrays(dtype), tolerance)
    assert {key: names for key, (names, _) in outcomes.items() if names} == {}
    assert set(xla_ops.TYPES) - set().union(*(compiled for _, compiled in outcomes.values())) == set()


# Ops inside a step, on a CPU

X = np.round(2 * np.random.RandomState(0).randn(6, 4)).astype("float32") / 2
IDS = np.int32([0, 1, 2, 3, 2, 1])


def long_enough(x):
    """A shorter stretch would not be compiled."""
    return functools.reduce(lambda x, _: x * 2 / 2, range(5), x)


def in_a_loop(function, x):
    return tf.while_loop(lambda _: True, lambda x: [function(long_enough(x))], [x], maximum_iterations=2)[0]


def wrapped_around(x):
    return tf.cast(tf.cast(abs(x) * 300, tf.uint8), tf.float32)


def ties_at_the_edge(x):
    image = tf.reshape(tf.cast(tf.tile(x, [1, 9])[:, :25] > 0, tf.float32), [-1, 5, 5, 1])
    return gradient(lambda image: tf.nn.max_pool2d(long_enough(image), 2, 1, "SAME"), image)


OTHERWISE_IN_XLA = {
    "singular vectors": lambda x: tf.linalg.svd(x[:, None] * w(4, 4) + tf.eye(4))[2],
    "top k in any order": lambda x: tf.math.top_k(tf.tile(x, [1, 4]) * w(16), 7, sorted=False)[0],
    "a cast that wraps around": wrapped_around,
    "a cast that overflows": lambda x: long_enough(tf.cast(tf.cast(x * 1e10, tf.int32), tf.float32)),
    "a masked distance of zero": lambda x: gradient(lambda x: tf.where(x > 0, tf.sqrt(abs(x)), 0.0), x),
    "a missing value": lambda x: tf.raw_ops.Bucketize(input=tf.math.log(x), boundaries=[0.0]),
    "ties in max pooling": ties_at_the_edge,
    "an op in a loop": functools.partial(in_a_loop, wrapped_around),
    "an op in a branch": lambda x: tf.cond(x[0, 0] < 9, lambda: wrapped_around(long_enough(x)), lambda: x),
}


@pytest.mark.parametrize("name", OTHERWISE_IN_XLA)
def test_a_step_keeps_its_result(name):
    simulation = Simulation(lambda x: OTHERWISE_IN_XLA[name](long_enough(x)), [X], 1, xla="model", autograph=False)
    assert compiled_nodes(simulation.partitioned.lowered("model"))
    simulation.check([X], [6])


REFUSED_BY_KERNELS = {
    "id": lambda h, ids: h + tf.gather(w(4, 4), ids),
    "label": lambda h, ids: tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(ids, tf.int64), h),
    "label of a step": lambda h, ids: keras.losses.sparse_categorical_crossentropy(ids[:, None], h[:, None], True),
    "label after a loop": lambda h, ids: tf.nn.sparse_softmax_cross_entropy_with_logits(
        ids, tf.while_loop(lambda h: True, lambda h: [tf.sin(h)], [h], maximum_iterations=2)[0]
    ),
    "segment": lambda h, ids: tf.math.unsorted_segment_sum(h, ids, 4),
    "divisor": lambda h, ids: h * tf.cast(9 // (ids - 4), tf.float32)[:, None],
}


@pytest.mark.parametrize("name", REFUSED_BY_KERNELS)
def test_an_invalid_input_raises_before_any_update(name):
    weight = tf.Variable(w(4, 4))

    def step(x, ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(long_enough(REFUSED_BY_KERNELS[name](long_enough(x @ weight), ids))))
        weight.assign_sub(tape.gradient(loss, weight) / 9)
        return loss

    simulation = Simulation(step, [X, IDS], 1, xla="model", autograph=False)
    simulation.check([X, IDS], [6])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"= 4 is|division by zero"):
        simulation([X, IDS + 1], [6])
    np.testing.assert_array_equal(simulation._copies[id(weight.handle)][0], weight)
    if name in ("id", "label", "label of a step"):
        assert [node.type for node in simulation.partitioned.lowered("model").nodes].count("Compiled") == 1
