"""The graphs that a GPU gets, run on the CPU. test_gpus.py runs whole jobs on stand-in GPUs."""

import collections
import functools
import re
from unittest import mock

import added_ops
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers
from keras_cases import CASES, ROWS, Step
from rule_cases import call, gradient, w
from simulated import Simulation, assert_close
from tensorflow.python.framework import kernels

from tfpar.compiler.ir import ops, tags
from tfpar.compiler.ir.graph import compiled_nodes
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.lowering import reserves, xla_clusters, xla_ops
from tfpar.compiler.weight_sharding.plan import Strategy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ON_THE_HOST = {"Const", "Captured", "Replica", "Dims", "Equal", "All", "Assert"}  # lengths, and Keras's checks of them
IMAGES = np.random.RandomState(0).randn(5, 2, 3, 3).astype("float32") + 3


def for_a_gpu(step, replicas=1):
    return step.partitioned(replicas=replicas, is_on_cpu=False, can_overlap=True, xla="model")


def outline(simulation):
    graph = simulation.partitioned.lowered("model", allows_empty_shards=False)
    return [node for node in graph.nodes if node.type not in ON_THE_HOST]


def classifier(inputs, features, x, optimizer="adam"):
    model = keras.Model(inputs, layers.Dense(3)(features))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    return Step(model, (x, np.arange(ROWS) % 3), [inputs.shape[1:], ()])


def resnet50():
    base = keras.applications.ResNet50(False, None, input_shape=(32, 32, 3), pooling="avg")
    return classifier(base.input, layers.Dropout(0.2)(base.output), np.ones((ROWS, 32, 32, 3), "float32"))


def bert_layer():
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Dropout(0.1)(layers.LayerNormalization()(layers.Embedding(9000, 16)(tokens)))
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x)))
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.Dense(16)(layers.Dense(32, "gelu")(x))))
    return classifier(tokens, x[:, 0], np.arange(ROWS * 5, dtype="int32").reshape(ROWS, 5), "sgd")


@pytest.mark.slow
@pytest.mark.parametrize("make", [resnet50, bert_layer, CASES["optimizers/RMSprop, with an embedding"]])
def test_on_one_gpu_the_step_is_one_cluster_that_takes_no_mask(make):
    (cluster,) = outline(for_a_gpu(make()))
    assert cluster.type == "Compiled"
    assert {value.node.type for value in cluster.operands() if value.node} <= {"Const", "Captured", "Dims"}
    assert not any(node.type.startswith(("FusedBatchNorm", "Unique", "ResourceApply")) for node in cluster.walk())


@pytest.mark.slow
@pytest.mark.parametrize("make", [bert_layer, CASES["layers/BatchNormalization"]])
def test_on_several_it_is_cut_only_at_collectives(make):
    step = make()
    simulation = for_a_gpu(step, 3)
    kinds = "".join("x" if n.type == "Compiled" else "c" if n.type in COLLECTIVES else "?" for n in outline(simulation))
    assert re.fullmatch("(xc+)+x", kinds), kinds
    simulation.check(step.arrays, [ROWS - 1, 0, 1], 1e-4)


def test_an_assertion_does_not_cut_the_step_and_still_raises():
    def function(x):
        with tf.control_dependencies([tf.debugging.assert_positive(tf.tanh(x), "planted")]):
            return tf.sin(x)

    simulation = Simulation(function, [IMAGES], 1, xla="model", is_on_cpu=False, autograph=False)
    assert [node.type for node in outline(simulation)].count("Compiled") == 1
    simulation.check([abs(IMAGES)], [5])
    with pytest.raises(tf.errors.InvalidArgumentError, match="planted"):
        simulation([-IMAGES], [5])


def test_a_random_crop_is_cut_outside_xla():
    """XLA would pad a slice whose corner it does not know, and the resize after it would read the padding."""
    step = CASES["preprocessing/RandomCrop"]()
    for_a_gpu(step).check(step.arrays, [ROWS], 1e-4)


# Sharded weights inside XLA


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_table_with_fewer_rows_than_replicas(optimizer):
    tokens = keras.Input((4,), dtype="int32")
    features = layers.Flatten()(layers.Embedding(2, 4)(tokens))
    step = classifier(tokens, features, np.int32(np.arange(ROWS * 4).reshape(ROWS, 4) % 3 > 0), optimizer)
    simulation = step.partitioned(is_on_cpu=False, xla="model", strategy=Strategy.TENSOR_PARALLEL)
    assert simulation.partitioned.axes[id(step.model.layers[1].embeddings.value.handle)] == 0
    simulation.check(step.arrays, [3, 2, 2], 1e-4)


def test_ids_and_labels_out_of_range_give_what_a_gpus_kernels_do():
    table, head = tf.Variable(w(6, 4)), tf.Variable(w(4, 6))

    def function(x, ids):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(ids, x @ head), tf.gather(table.read_value(), ids)

    arrays = [np.ones((4, 4), "float32"), np.int64([5, 6, -1, 0])]
    simulation = Simulation(
        function, arrays, 2, is_on_cpu=False, xla="model", strategy=Strategy.TENSOR_PARALLEL, autograph=False
    )
    losses, rows, *_ = simulation(arrays, [2, 2])[0]
    assert len(simulation.partitioned.tensor_parallel) == 2 and np.isnan(losses).tolist() == [False, True, True, False]
    assert_close(rows, [table[5], np.zeros(4), np.zeros(4), table[0]], 0)


# Random ops

FLOATS = tf.bfloat16, tf.float16, tf.float32, tf.float64
WIDE = -(2**62) - 5, 2**62 + 7


def random_ops(x, seeds):
    shape, seed, short = tf.shape(x), seeds[0], tf.cast(seeds[1], tf.int32)
    exact = [tf.random.stateless_uniform(shape, seed, dtype=dtype) for dtype in FLOATS]
    exact += [
        tf.random.stateless_uniform(shape, short, -3, 1000, tf.int32),
        tf.random.stateless_uniform(shape, seed, *WIDE, tf.int64),
        *(tf.random.stateless_uniform(shape, seed, None, None, dtype) for dtype in (tf.int32, tf.int64)),
    ]
    return exact + [tf.random.stateless_normal(shape, short, dtype=dtype) for dtype in FLOATS]


@functools.cache
def compiled_random_ops(replicas):
    arrays = [np.zeros((5, 3), "float32"), np.zeros((2, 2), "int64")]
    simulation = Simulation(random_ops, arrays, replicas, rows=[0], xla="model", is_on_cpu=False, autograph=False)
    graph = simulation.partitioned.lowered("model")
    assert {node for node in graph.walk() if "Random" in node.type} <= compiled_nodes(graph)
    return simulation


@pytest.mark.slow
@settings(max_examples=20)
@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=4, max_size=4), st.sampled_from([[5], [3, 0, 2]]))
def test_xla_gives_the_numbers_of_the_uncompiled_kernels(seeds, counts):
    arrays = [np.zeros((5, 3), "float32"), np.int64(seeds).reshape(2, 2)]
    pairs = compiled_random_ops(len(counts)).pairs(arrays, counts)
    for (everyones, wanted), tolerance in zip(pairs, [0] * 8 + [1e-2, 1e-3, 2e-6, 1e-12], strict=True):
        for got in everyones:
            assert_close(got, wanted, tolerance)


def test_tf_random_runs_inside_on_one_gpu():
    tf.random.set_seed(1)
    simulation = Simulation(lambda x: tf.nn.dropout(x, 0.5, seed=2), [IMAGES], 1, xla="model", is_on_cpu=False)
    assert [node.type for node in outline(simulation)] == ["Compiled"]
    for _ in range(2):
        simulation.check([IMAGES], [5])


# BatchNorm and reserves


def normalized(x, scale, offset):
    return call("FusedBatchNormV3", x, scale, offset, [], [])


def with_gradients(x, normalize=normalized):
    return [*normalize(x, w(3), w(3))[:3], *gradient(lambda *inputs: normalize(*inputs)[0], x, w(3), w(3))]


def with_local_statistics(*inputs):
    with tags.tagged(tags.LOCAL_STATISTICS):
        return normalized(*inputs)


@pytest.mark.slow
@pytest.mark.parametrize("normalize", [normalized, with_local_statistics])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 1e-2)])
def test_batch_norm_in_plain_ops_equals_the_cpus_kernels(normalize, dtype, tolerance):
    def function(x):
        return with_gradients(tf.cast(x, dtype), normalize)

    on_cpu, on_gpu = (Simulation(function, [IMAGES], autograph=False, is_on_cpu=each) for each in (True, False))
    for got, wanted in zip(on_gpu([IMAGES], [4, 0, 1])[0], on_cpu([IMAGES], [4, 0, 1])[0], strict=True):
        assert_close(got, wanted, tolerance)
    emitted = on_gpu._run.graph.as_graph_def()
    assert not [node.op for node in emitted.node if "FusedBatchNorm" in node.op]


def in_a_branch(x, scale, offset):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: normalized(x, scale, offset)[:3], lambda: (x, scale, offset))


def in_a_loop(x, scale, offset):
    def body(x):
        return [tf.sin(normalized(x, scale, offset)[0])]

    return *tf.while_loop(lambda _: True, body, [x], maximum_iterations=2), scale, offset


@pytest.mark.parametrize("normalize", [normalized, in_a_branch, in_a_loop])
@pytest.mark.parametrize("left_out", ["FusedBatchNormV3", "FusedBatchNormGradV3"])
def test_an_op_and_its_gradient_are_on_the_same_side_of_xla(normalize, left_out):
    def function(x):
        return gradient(lambda *inputs: normalize(*inputs)[0], x, w(3), w(3))

    def compiled_kernels():
        graph = partitioned.lowered("model")
        return graph, {node.type for node in compiled_nodes(graph) if "FusedBatchNorm" in node.type}

    partitioned = Simulation(function, [IMAGES], 1, autograph=False, is_on_cpu=False).partitioned
    with mock.patch.dict(xla_ops.TYPES, {left_out: ()}), mock.patch.object(xla_clusters, "_FEWEST_NODES", 1):
        assert compiled_kernels()[1] == set()
        with mock.patch.object(reserves, "split_pairs", lambda _: []):
            split, inside = compiled_kernels()
    assert len(inside) == 1
    with pytest.raises(ValueError, match="FusedBatchNormV3 and its gradient"):
        reserves.refuse_split_pairs(split)


def test_a_split_pair_is_never_emitted():
    simulation = Simulation(with_gradients, [IMAGES], 2, autograph=False, is_on_cpu=False)
    for node in simulation.partitioned.step.walk():
        if node.type == "NormalizeGrad":  # with a function, the verifier does not count the inputs
            node.type, node.function = "FusedBatchNormGradV3", tf.raw_ops.FusedBatchNormGradV3
    with pytest.raises(ValueError, match="different implementations"):
        simulation([IMAGES], [3, 2])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
@pytest.mark.parametrize("is_masked", [False, True])
def test_cudnns_recurrent_kernels_as_keras_calls_them_are_partitioned(kind, is_masked):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Bidirectional(kind(4, return_sequences=True))(layers.Embedding(9, 4, mask_zero=is_masked)(tokens))
    step = classifier(tokens, kind(4)(x), np.ones((ROWS, 5), "int32"))
    with mock.patch.object(keras.src.backend.tensorflow.rnn, "cudnn_ok", lambda *args, **kwargs: True):
        simulation = for_a_gpu(step, 3)
    on_shards = (
        node.type for node in simulation.partitioned.step.walk() if "Cudnn" in node.type and node.output.is_sharded
    )
    assert collections.Counter(on_shards) == {"CudnnRNNV3": 3, "CudnnRNNBackpropV3": 3}
    assert simulation.gathers == []


# The ops that tfpar adds


def test_an_op_that_is_not_listed_fails_the_test_that_adds_it():
    def add_zeta(x):
        attrs = {"T": ops.attribute(type=tf.float32.as_datatype_enum)}
        return ops.run_op(ops.Node("Zeta", [], [ops.Value(tf.float32)], attrs), [x, x])

    with pytest.raises(AssertionError, match="tfpar adds Zeta"):
        tf.function(add_zeta, autograph=False)(tf.ones(1))
    Simulation(lambda x: tf.math.zeta(x, x), [abs(IMAGES) + 1]).check([abs(IMAGES) + 1], [2, 2, 1])


def test_the_ops_listed_for_a_gpu_have_a_kernel_there():
    for op in added_ops.listed()["On a GPU"]:
        assert {"GPU", "DEFAULT"} & {each.device_type for each in kernels.get_registered_kernels_for_op(op).kernel}, op
