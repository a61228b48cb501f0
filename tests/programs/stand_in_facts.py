"""What a GPU does differently from a CPU, shown with plain TensorFlow on the stand-in. Each check raises if it fails.

The arguments are a file for the outcomes and a group of checks; "workers" also takes a rank and each worker's port.
"""

import collections
import contextlib
import itertools
import json
import os
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
import stand_in
import tensorflow as tf
from keras import layers
from stand_in import HOST
from tensorflow.python.framework import config

GROUPS = collections.defaultdict(dict)
EPSILON = 1e-3


def check(group="one process"):
    return lambda function: GROUPS[group].setdefault(function.__name__, function)


def function(body, **options):
    return tf.function(body, autograph=False, **options)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def counted(counter, call):
    before = counter()
    call()
    return counter() - before


def round_trip(call):
    """The bytes that it copies from the first GPU to the host, and back."""
    traffic = counted(stand_in.traffic, call)
    return traffic[0, HOST, 0], traffic[HOST, 0, 0]


@contextlib.contextmanager
def determinism():
    tf.random.set_seed(0)
    tf.config.experimental.enable_op_determinism()
    try:
        yield
    finally:
        config.disable_op_determinism()


def assert_all_close(got, wanted, tolerance=1e-5):
    for one, other in zip(tf.nest.flatten(got), tf.nest.flatten(wanted), strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, equal_nan=False)


@check()
def xla_runs_on_a_gpus_variables_in_a_loop_and_in_a_strategy():
    with tf.device("GPU:1"):
        total = tf.Variable(tf.zeros(1000))
        add = function(lambda: total.assign_add(tf.ones(1000))[0], jit_compile=True)
        loop = function(lambda: tf.while_loop(lambda last: last < 5, lambda _: [add()], [0.0]))
        assert list(counted(stand_in.launches, loop)[:2]) == [0, 5]
        assert counted(stand_in.traffic, add).sum() == 0
    np.testing.assert_array_equal(total, 6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="located in device"), tf.device("GPU:0"):
        add()

    strategy = tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"])
    with strategy.scope():
        weight = tf.Variable(2.0)
    triple = function(lambda: 3 * weight, jit_compile=True)
    step = function(lambda: strategy.reduce("sum", strategy.run(triple), None))
    assert list(counted(stand_in.launches, step)[:2]) == [1, 1] and step() == 12


@check()
def xla_wants_its_constants_on_the_host():
    x, lengths = tf.identity(normal(400)), tf.Variable([20, 20], dtype=tf.int64)
    reshape = function(tf.reshape, jit_compile=True)
    assert round_trip(lambda: reshape(x, tf.abs(lengths))) == (16, 0)
    assert round_trip(function(lambda: tf.reshape(x, lengths + 0), jit_compile=True)) == (16, 0)
    assert round_trip(function(lambda: (x + 1, lengths + 1), jit_compile=True)) == (0, 0)


@check()
def keras_compiles_by_default_and_learns_as_on_a_cpu():
    def fit(device, **options):
        keras.utils.set_random_seed(1)
        with tf.device(device):
            stack = [layers.Conv2D(2, 3), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()]
            model = keras.Sequential([keras.Input((6, 6, 1)), *stack, layers.Dense(3, "relu")])
            model.compile("sgd", "mse", **options)
            before = stand_in.launches()[0]
            model.fit(normal(12, 6, 6, 1), normal(12, 3), batch_size=4, shuffle=False, verbose=0)
        return model.get_weights(), stand_in.launches()[0] - before

    wanted, _ = fit("CPU", jit_compile=False)
    for options, launches in ({}, 3), ({"jit_compile": False}, 0):
        weights, launched = fit("GPU:0", **options)
        assert_all_close(weights, wanted)
        assert launched == launches


def batch_norm(x, is_training=True):
    ones = tf.ones(x.shape[-1])
    statistics = {"mean": ones, "variance": ones, "epsilon": EPSILON, "is_training": is_training}
    return tf.raw_ops.FusedBatchNormV3(x=x, scale=2 * ones, offset=ones, **statistics)


def batch_norm_gradient(x, reserves, is_training=True):
    given = {f"reserve_space_{number}": each for number, each in enumerate(reserves, 1)}
    return tf.raw_ops.FusedBatchNormGradV3(
        y_backprop=tf.sin(x), x=x, scale=2 * tf.ones(x.shape[-1]), epsilon=EPSILON, is_training=is_training, **given
    )[:3]


@check()
def batch_norm_reserves_the_inverse_deviation_and_only_its_own_gradient_reads_that():
    x = 3 * normal(4, 2, 2, 3)
    with tf.device("CPU"):
        on_cpu = batch_norm(x)
        wanted = batch_norm_gradient(x, on_cpu[3:])
    on_gpu = batch_norm(x)
    assert_all_close(on_gpu[:4], on_cpu[:4])
    assert_all_close(on_gpu.reserve_space_2, (x.var((0, 1, 2)) + EPSILON) ** -0.5)
    assert_all_close(batch_norm_gradient(x, on_gpu[3:]), wanted)
    in_xla = function(batch_norm_gradient, jit_compile=True)
    assert_all_close(in_xla(x, function(batch_norm, jit_compile=True)(tf.constant(x))[3:]), wanted)
    for mixed in in_xla(x, on_gpu[3:]), batch_norm_gradient(x, on_cpu[3:]):
        assert np.abs(mixed[0] - wanted[0]).max() > 1


@check()
def batch_norm_of_one_value_or_none_is_nan():
    one = batch_norm(normal(1, 1, 1, 3))
    assert np.isnan(one.batch_variance).all() and np.isfinite([one.y[0, 0, 0], one.batch_mean, *one[3:5]]).all()
    assert np.isfinite(batch_norm(normal(1, 1, 2, 3)).batch_variance).all()
    none = batch_norm(normal(0, 2, 2, 3))
    assert np.isnan(none[1:5]).all()
    np.testing.assert_array_equal(batch_norm_gradient(normal(0, 2, 2, 3), none[3:])[1:], 0)
    assert np.isnan(batch_norm(normal(4, 2, 2, 3), is_training=False)[1:5]).all()  # which it does not write


@check()
def determinism_refuses_some_kernels():
    x = normal(4, 2, 2, 3)
    calls = {
        "fused batch-norm backprop": lambda: batch_norm_gradient(x, [tf.ones(3)] * 3, is_training=False),
        "ResizeNearestNeighborGrad": lambda: tf.raw_ops.ResizeNearestNeighborGrad(grads=x, size=[1, 1]),
        "SparseTensorDenseMatMul": lambda: tf.sparse.sparse_dense_matmul(tf.sparse.eye(2), x[0, 0]),
        "SparseSoftmax": lambda: tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=x[0, 0], labels=[0, 1]),
        "FakeQuantWithMinMaxVarsGradient": lambda: tf.raw_ops.FakeQuantWithMinMaxVarsGradient(
            gradients=x, inputs=x, min=-1, max=1
        ),
    }
    for name, call in calls.items():
        call()
        with determinism(), pytest.raises(tf.errors.UnimplementedError, match=name):
            call()
    with determinism():
        batch_norm_gradient(x, batch_norm(x)[3:])


@check()
def determinism_sends_scatters_through_the_host():
    table, counts = tf.Variable(tf.zeros([1000, 4])), tf.Variable(tf.zeros([1000, 2], tf.int64))
    ids, rows, ones = tf.abs(tf.constant([3, 5], tf.int64)), tf.ones([2, 4]), tf.ones([2, 2], tf.int64)
    whole, arguments, column = 16000, 16 + 32, ids[:, None]
    with tf.device("CPU"):
        shape = tf.constant([1000, 4], tf.int64)
    scatters = {
        lambda: tf.raw_ops.ResourceScatterUpdate(resource=table.handle, indices=ids, updates=rows): whole,
        lambda: tf.raw_ops.ResourceScatterAdd(resource=table.handle, indices=ids, updates=rows): whole,
        lambda: tf.raw_ops.ResourceScatterNdAdd(ref=table.handle, indices=column, updates=rows): whole,
        lambda: tf.tensor_scatter_nd_add(table, column, rows): whole,
        lambda: tf.scatter_nd(column, rows, shape): 0,
    }
    for scatter, fetched in scatters.items():
        scatter()
        assert round_trip(scatter) == (0, 0)
        with determinism():
            assert round_trip(scatter) == (fetched + arguments, whole)
    np.testing.assert_array_equal(table[3], 7)
    count = partial(tf.raw_ops.ResourceScatterAdd, resource=counts.handle, indices=ids, updates=ones)
    assert round_trip(count) == (whole + arguments, whole)  # for integers, always


@check()
def two_filter_gradients_cannot_take_an_empty_batch():
    def filter_gradient(convolve, rank, rows):
        x, kernel = tf.ones([rows, *[4] * rank, 2]), tf.ones([*[3] * rank, 2, 1])
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            y = convolve(x, kernel, [1] * (rank + 2), "VALID")
        return tape.gradient(y, kernel)

    np.testing.assert_array_equal(filter_gradient(tf.nn.conv2d, 2, 0), 0)
    np.testing.assert_array_equal(filter_gradient(tf.nn.depthwise_conv2d, 2, 1), 4)
    assert np.isnan(filter_gradient(tf.nn.depthwise_conv2d, 2, 0)).all()
    np.testing.assert_array_equal(filter_gradient(tf.nn.conv3d, 3, 1), 8)
    with pytest.raises(tf.errors.UnknownError, match="CUDNN_STATUS_BAD_PARAM"):
        filter_gradient(tf.nn.conv3d, 3, 0)


@check()
def keras_emits_cudnns_lstm_and_gru_which_equal_its_own():
    x, mask = tf.constant(normal(3, 5, 2)), tf.sequence_mask([5, 1, 3])

    def outcome(layer, states):
        with tf.GradientTape() as tape:
            tape.watch([x, states])
            sequences, *last = layer(x, initial_state=states, mask=mask)
            sequences = tf.where(mask[..., None], sequences, 0)  # Keras repeats the last output, and cuDNN pads
            loss = sum(tf.reduce_sum(tf.sin(each)) for each in (sequences, *last))
        return sequences, last, tape.gradient(loss, [x, states, *(each.value for each in layer.trainable_weights)])

    for kind, count in (layers.LSTM, 2), (layers.GRU, 1):
        options = {"return_sequences": True, "return_state": True, "bias_initializer": "normal"}
        fused, plain = kind(4, **options), kind(4, use_cudnn=False, **options)
        fused.build(x.shape), plain.build(x.shape)
        plain.set_weights(fused.get_weights())
        states = tf.unstack(normal(count, 3, 4))
        traced = function(outcome).get_concrete_function(fused, states)
        assert {"CudnnRNNV3", "CudnnRNNBackpropV3"} <= {op.type for op in traced.graph.get_operations()}
        assert_all_close(traced(fused, states), outcome(plain, states))


def gru(x, lengths, time_major=False, dtype=tf.float32):
    """The arguments of a GRU of four units, and its results."""
    rows = len(lengths)
    given = {"input": x, "input_h": np.zeros((1, rows, 4) if time_major else (rows, 1, 4)), "input_c": 0}
    given = {name: tf.cast(each, dtype) for name, each in (given | {"params": normal(96) / 2}).items()}
    given |= {"sequence_lengths": tf.constant(lengths, tf.int32), "rnn_mode": "gru", "time_major": time_major}
    return given, tf.raw_ops.CudnnRNNV3(**given)._asdict()


def gru_gradient(given, results):
    gradients = {f"{name}_backprop": results[name] for name in ("output", "output_h", "output_c")}
    return tf.raw_ops.CudnnRNNBackpropV3(**given, **results, **gradients)


@check()
def cudnns_rnn_takes_either_order_of_axes_and_any_float():
    x, lengths = normal(3, 5, 2), [5, 1, 3]
    by_row, by_step = gru(x, lengths), gru(x.swapaxes(0, 1), lengths, time_major=True)
    np.testing.assert_array_equal(by_row[1]["output"][1, 1:], 0)
    assert_all_close(tf.transpose(by_step[1]["output"], [1, 0, 2]), by_row[1]["output"])
    wanted, got = gru_gradient(*by_row), gru_gradient(*by_step)
    assert_all_close([tf.transpose(got[0], [1, 0, 2]), got[3]], [wanted[0], wanted[3]])
    for dtype, tolerance in (tf.float64, 1e-5), (tf.float16, 0.01), (tf.bfloat16, 0.05):
        assert_all_close(tf.cast(gru_gradient(*gru(x, lengths, dtype=dtype))[3], tf.float32), wanted[3], tolerance)


@check()
def cudnns_rnn_needs_its_own_reserve_and_refuses_what_is_empty():
    x = normal(3, 5, 2)
    given, results = gru(x, [5, 5, 5])
    foreign = gru(-x, [5, 5, 5])[1]["reserve_space"]
    assert not np.allclose(
        gru_gradient(given, results | {"reserve_space": foreign})[3], gru_gradient(given, results)[3]
    )
    shorter = gru(x[:2], [5, 5])[1]["reserve_space"]
    for refused in (
        lambda: gru_gradient(given, results | {"reserve_space": shorter}),
        lambda: gru(x[:0], []),
        lambda: gru(x, [5, 0, 5]),
        lambda: gru(x, [5, 6, 5]),
    ):
        with pytest.raises(tf.errors.UnknownError, match="CUDNN_STATUS_BAD_PARAM"):
            refused()
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_seq_length <= 0"):
        gru(x[:, :0], [0, 0, 0])


class Members:
    """This process's two GPUs, in a group with those of the other workers."""

    def __init__(self, worker=0, workers=1):
        self.ranks, self.size = [2 * worker, 2 * worker + 1], 2 * workers
        self._keys, self._tokens = itertools.count(1), []
        for gpu in range(2):
            with tf.device(f"GPU:{gpu}"):  # without one of its own, each would wait for the one before
                self._tokens.append(tf.Variable(0.0))

    def value(self, rank):
        return 10.0 * rank + np.arange(self.size)

    def run(self, collective, dtype=tf.float32, hint="nccl", key=None):
        """Each one's result of `collective(rank, its value, **the group's arguments)`."""
        group = {"group_size": self.size, "group_key": 1, "instance_key": key or next(self._keys)}

        def on(gpu, rank):
            with tf.device(f"GPU:{gpu}"):
                value, token = tf.cast(self.value(rank), dtype), self._tokens[gpu].handle
                return collective(rank, value, ordering_token=[token], communication_hint=hint, **group)

        return np.array(function(lambda: [on(*each) for each in enumerate(self.ranks)])(), float)

    def failure(self, *arguments):
        """Why `run` fails. It may say only that it was cancelled, but any later collective gives the reason."""
        with pytest.raises(tf.errors.OpError):
            self.run(*arguments)
        with pytest.raises(tf.errors.OpError) as later:
            all_gather(0, [0.0], group_size=1, group_key=2, instance_key=1, ordering_token=[])
        return later.value.message

    def reduce_gather_and_broadcast(self):
        everyones = np.array([self.value(rank) for rank in range(self.size)])
        before = stand_in.nccl_calls()
        for dtype in tf.float16, tf.float32, tf.float64, tf.int64:
            np.testing.assert_array_equal(self.run(all_reduce, dtype), [everyones.sum(0)] * 2)
        np.testing.assert_array_equal(self.run(partial(all_reduce, merge_op="Max")), [everyones.max(0)] * 2)
        np.testing.assert_array_equal(self.run(partial(all_reduce, final_op="Div")), [everyones.mean(0)] * 2)
        np.testing.assert_array_equal(self.run(all_gather), [everyones.ravel()] * 2)
        np.testing.assert_array_equal(self.run(broadcast_from_one), [everyones[1]] * 2)
        np.testing.assert_array_equal(self.run(all_reduce, hint="ring"), [everyones.sum(0)] * 2)
        assert list((stand_in.nccl_calls() - before)[:2]) == [8, 8]
        return everyones


def all_reduce(rank, value, merge_op="Add", final_op="Id", **group):
    return tf.raw_ops.CollectiveReduceV2(input=value, merge_op=merge_op, final_op=final_op, **group)


def all_gather(rank, value, **group):
    return tf.raw_ops.CollectiveGatherV2(input=value, **group)


def reduce_scatter(rank, value, **group):
    return tf.raw_ops.CollectiveReduceScatterV2(input=value, merge_op="Add", final_op="Id", **group)


def all_to_all(rank, value, **group):
    return tf.raw_ops.CollectiveAllToAllV2(input=value, **group)


def broadcast_from_one(rank, value, ordering_token, **group):
    if rank == 1:
        return tf.raw_ops.CollectiveBcastSendV2(input=value, **group)
    return tf.raw_ops.CollectiveBcastRecvV2(T=value.dtype, shape=value.shape, **group)


@check()
def nccl_does_every_collective_within_a_process_but_not_in_bfloat16():
    """It must be the last: after an error, TensorFlow runs no more collectives."""
    assert tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])["compute_capability"]
    members = Members()
    everyones = members.reduce_gather_and_broadcast()
    np.testing.assert_array_equal(members.run(reduce_scatter), everyones.sum(0)[:, None])
    np.testing.assert_array_equal(members.run(all_to_all), everyones.T)
    assert "compatible with NCCL but instead got bfloat16" in members.failure(reduce_scatter, tf.bfloat16)


@check("workers")
def nccl_between_processes_reduces_gathers_and_broadcasts(members):
    members.reduce_gather_and_broadcast()


@check("workers")
def nccls_all_to_all_never_leaves_the_process(members):
    halves = np.array([members.value(rank).reshape(2, 2) for rank in members.ranks])
    np.testing.assert_array_equal(members.run(all_to_all), halves.swapaxes(0, 1).reshape(2, 4))


@check("workers")
def nccl_pairs_calls_by_their_order_and_not_by_their_key(members):
    total = sum(members.value(rank) for rank in range(4))
    np.testing.assert_array_equal(members.run(all_reduce, key=100 + members.ranks[0]), [total] * 2)


@check("workers")
def the_leader_cannot_resolve_a_reduce_scatter(members):
    """It must be the last. The leader's own members get past the resolver, and have nobody to talk to."""
    reason = members.failure(partial(reduce_scatter, timeout_seconds=30))
    assert members.ranks[0] == 0 or "did not find collective implementation undef" in reason, reason


def join(worker, *ports):
    cluster = {"worker": [f"localhost:{port}" for port in ports]}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": int(worker)}})
    tf.distribute.MultiWorkerMirroredStrategy()
    return Members(int(worker), len(ports))


if __name__ == "__main__":
    path, group, *place = sys.argv[1:]
    arguments, outcomes = [join(*place)] if place else [], {}
    for name, each in GROUPS[group].items():
        started = time.monotonic()
        try:
            outcomes[name] = each(*arguments)
        except BaseException:
            outcomes[name] = traceback.format_exc()
        print(f"{time.monotonic() - started:.1f} s: {name} {outcomes[name] or ''}", flush=True)
    Path(path).write_text(json.dumps(outcomes))
