"""Checks that run on every worker of a job with stand-in GPUs. Each raises if it fails."""

import collections
import re
import time
from unittest import mock

import keras
import numpy as np
import pytest
import stand_in
import tensorflow as tf
from keras import layers
from parity import batched, dense, table
from stand_in import HOST
from tensorflow.python.eager import context

import tfpar
from tfpar.backends import devices
from tfpar.backends.collective_ops import CollectiveOps
from tfpar.backends.horovod_ops import HorovodOps
from tfpar.backends.job import communicator

CHECKS = {}
ROWS, PIXELS = 64, 1024
BATCH_BYTES = ROWS * PIXELS * 4
LENGTHS = 4, 24  # of two passes, whose difference is what steps alone cost


def check(function):
    CHECKS[function.__name__] = function
    return function


def network():
    keras.utils.set_random_seed(1)
    stack = [layers.Conv2D(2, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2)]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(3)]
    model = keras.Sequential([keras.Input((32, 32, 1)), *stack, *head])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def arrays(steps):
    generator = np.random.default_rng(0)
    return generator.normal(size=(steps * ROWS, 32, 32, 1)).astype("float32"), generator.integers(0, 3, steps * ROWS)


def dataset(steps):
    with tf.device("CPU"):
        return tf.data.Dataset.from_tensor_slices(arrays(steps)).batch(ROWS)


def generator(steps):
    return (tuple(each[step * ROWS :][:ROWS] for each in data) for data in [arrays(steps)] for step in range(steps))


INPUTS = {
    "arrays": lambda steps: dict(zip("xy", arrays(steps), strict=True), batch_size=ROWS),
    "dataset": lambda steps: {"x": dataset(steps)},
    "pipeline": lambda steps: {"x": tfpar.data.pipeline(arrays(steps), ROWS, shuffle=False)},
    "generator": lambda steps: {"x": generator(steps)},
}


def fit(model, **data):
    tfpar.fit(model, **data, shuffle=False, verbose=0, steps_per_call=100, xla="off")


def stock_fit(model, **data):
    model.fit(**data, shuffle=False, verbose=0)


def traffic_of_a_step(train, model, kind):
    """By source and destination, the bytes and the copies."""
    totals = []
    for steps in LENGTHS[0], *LENGTHS:  # the first traces the step
        data, before = INPUTS[kind](steps), stand_in.traffic()
        train(model, **data)
        totals.append(stand_in.traffic() - before)
    return (totals[2] - totals[1]) / (LENGTHS[1] - LENGTHS[0])


@check
def each_link_carries_one_batch_shard_and_no_more_round_trips_than_keras(job):
    model, twin = network(), network()
    twin.set_weights(model.get_weights())
    for kind in INPUTS:
        stock, ours = traffic_of_a_step(stock_fit, twin, "dataset"), traffic_of_a_step(fit, model, kind)
        gpus = np.flatnonzero(ours[HOST, :, 0])
        fractions = ours[HOST, gpus, 0] / BATCH_BYTES
        print(f"{kind}: batches to each GPU {fractions}; copies back {ours[gpus, HOST, 1]}, Keras {stock[0, HOST, 1]}")
        np.testing.assert_allclose(fractions, [1 / job.num_replicas] * (job.num_replicas // job.num_workers), atol=0.01)
        assert ours[:HOST, :, 0].sum() < 0.05 * BATCH_BYTES, kind
        if job.num_workers == 1:  # without NCCL, what goes to another worker passes through the host
            assert ours[gpus, HOST, 1].max() < stock[0, HOST, 1].round() + 0.5, kind
    for got, wanted in zip(model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5)


@check
def every_op_is_on_its_replicas_gpu_or_computes_an_index(job):
    context.enable_graph_collection()
    fit(network(), x=dataset(3))
    functions = context.export_run_metadata().function_graphs
    context.disable_graph_collection()
    loop = max(functions, key=lambda each: sum(len(graph.node) for graph in each.partition_graphs))
    kinds = collections.defaultdict(collections.Counter)
    for node in (node for graph in loop.partition_graphs for node in graph.node):
        device = node.device.partition("device:")[2]
        kinds[device][node.op] += 1
        if not re.match(r"while/body/_\d+/while/StatefulPartitionedCall/", node.name) or node.op.startswith("_"):
            continue  # not of the step, or added to pass on tensors and the loop's turns
        if device == "CPU:0":
            types = [tf.as_dtype(value.type) for value in node.attr.values() if value.WhichOneof("value") == "type"]
            is_signal = node.op == "Const" and not tf.make_ndarray(node.attr["value"].tensor).size
            assert is_signal or not any(each.is_floating for each in types), node
        elif "replica_" in node.name and node.op != "Const":
            assert f"replica_{device[-1]}/" in node.name, node
    assert sorted(kinds) == ["CPU:0", *(f"GPU:{index}" for index in range(job.num_replicas))]
    for op in "Conv2D", "Conv2DBackpropFilter", "MatMul", "StatelessRandomUniformV2", "AssignSubVariableOp":
        assert kinds["CPU:0"][op] == 0 and len({kinds[gpu][op] for gpu in kinds if gpu != "CPU:0"} - {0}) == 1, op
        assert all(kinds[gpu][op] for gpu in kinds if gpu != "CPU:0"), op
    for op in "IteratorGetNextAsOptional", "OptionalGetValue", "OptionalHasValue":
        assert [device for device in kinds if kinds[device][op]] == ["CPU:0"], op


@check
def the_next_batch_shard_is_on_the_gpu_during_a_step(job):
    copied = []

    class Watch(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            time.sleep(0.3)  # for the threads that read ahead
            copied.append(stand_in.traffic()[HOST, job.num_replicas - 1, 0])

    model = network()
    for kind, make in INPUTS.items():
        data, before = make(3), stand_in.traffic()[HOST, job.num_replicas - 1, 0]
        copied.clear()
        fit(model, **data, callbacks=[Watch()])
        fractions = (np.array(copied) - before) / (BATCH_BYTES / job.num_replicas)
        assert all(fractions >= [1, 2, 3]), (kind, fractions)


@check
def batches_of_any_form_are_sent_ahead(job):
    x, y = table(40)

    def reshaped(number, batch):
        """A scalar of unknown rank, and from the third batch on, a leaf of another length."""
        scale = tf.numpy_function(lambda: np.float32(2), [], tf.float32, stateful=False)
        return {"x": batch[0], "scale": scale, "names": tf.as_string(batch[1]), "some": batch[1][: 12 - 2 * number]}

    def step(batch):
        return {"value": tf.reduce_sum(batch["x"]) + tf.reduce_sum(batch["some"])}

    with tf.device("CPU"):
        data = batched(x, y).enumerate().map(reshaped)
    expected = np.mean([step(batch)["value"] for batch in data])
    assert tfpar.Loop(step, []).run(data)["value"] == pytest.approx(expected, rel=1e-5)


@check
def nccl_gets_only_its_own_types(job):
    """Nothing here can run NCCL, so this reads what would be asked of it."""
    backend, asked = communicator().backend, set()
    with mock.patch.object(devices, "have_nccl", lambda: True):
        member = CollectiveOps(backend.collectives(0)._group, 0, backend.devices[0])
    lengths = tf.constant([2] * job.num_replicas)

    def everything(dtype):
        values = tf.zeros(2 * job.num_replicas, dtype)
        with member.tracing_step():
            member.all_reduce(values, "inline")
        member.all_reduce(values, "called")
        member.all_gather(values[:2], lengths, "site")
        member.reduce_scatter(values, lengths, "site")
        member.broadcast(values, 0, "site")
        member.all_to_all(values, "site")

    for dtype in tf.bfloat16, tf.float16, tf.float32, tf.float64, tf.int32, tf.int64:
        graph = tf.function(everything, autograph=False).get_concrete_function(dtype).graph.as_graph_def()
        for node in (*graph.node, *(node for function in graph.library.function for node in function.node_def)):
            if node.op.startswith("Collective") and node.attr["communication_hint"].s == b"nccl":
                asked.add(tf.as_dtype(node.attr["T"].type))
    assert asked == {tf.float16, tf.float32, tf.float64, tf.int64}


def as_if_on_nccl():
    backend = communicator().backend
    backend.uses_nccl = True
    if backend.name == "horovod":
        backend._collectives = HorovodOps(backend._hvd, devices.CPU, on_nccl=True)


@check
def on_nccl_an_error_ends_the_job(job):
    """It must be a job's last check."""
    as_if_on_nccl()
    model, twin = dense(), dense()
    twin.set_weights(job.broadcast(model.get_weights()))
    tfpar.fit(model, batched(), verbose=0)
    twin.fit(batched(), verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], twin.get_weights()[0], atol=2e-5)
    with pytest.raises((OSError, tfpar.WorkerError), match="planted"), job.chief_first():
        raise OSError("planted")
    job.barrier()  # no step was running, so the job lives on

    class Fragile(layers.Layer):
        def call(self, x):
            tf.debugging.Assert(tf.logical_or(job.rank == 0, model.optimizer.iterations < 2), ["planted"])
            return x

    model = keras.Sequential([layers.Dense(1), Fragile()])
    model.compile("sgd", "mse")
    with pytest.raises(tf.errors.OpError if job.rank else tfpar.WorkerError, match=r"planted|its own output"):
        tfpar.fit(model, *table(), batch_size=4, verbose=0)
    with pytest.raises(tfpar.WorkerError, match="A job on NCCL cannot go on"):
        tfpar.fit(dense(), batched(), verbose=0)
