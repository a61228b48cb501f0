"""Checks of what cuDNN, XLA and NCCL do differently from the CPU's kernels. They run in jobs with stand-in GPUs."""

import contextlib

import keras
import numpy as np
import stand_in
import tensorflow as tf
from absl import flags
from keras import layers
from parity import SIZE, table, tokens
from stand_in import HOST
from tensorflow.python.framework import config
from tfpar.recipes.classifier import models, optimizing, training

import tfpar
from promises.gpus import arrays, check, network, traffic_of_a_step
from tfpar.backends.job import communicator
from tfpar.diagnostics import checkup

LABELS = np.arange(SIZE) % 3
IMAGES = np.random.default_rng(0).normal(size=(SIZE, 18, 18, 3)).astype("float32")


def classifier(*stack, optimizer="sgd"):
    model = keras.Sequential([*stack, layers.Dense(3)])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def convolutional():
    blocks = [each for _ in range(3) for each in (layers.Conv2D(16, 3), layers.BatchNormalization(), layers.ReLU())]
    return classifier(
        *blocks, layers.Dropout(0.2), layers.GlobalAveragePooling2D(), optimizer=keras.optimizers.SGD(0.1)
    )


def trained(make, x, fit, **options):
    """By default the last batch has one row."""
    keras.utils.set_random_seed(1)
    model = make()
    fit(model, x, LABELS, **{"batch_size": 10, "shuffle": False, "verbose": 0} | options)
    return model


def assert_same(model, twin):
    for got, wanted in zip(model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5, equal_nan=False)


def assert_like_keras(make, x, batch_size=10, **options):
    with stand_in.compiling_by_default(False):
        twin = trained(make, x, keras.Model.fit, batch_size=batch_size)
    assert_same(model := trained(make, x, tfpar.fit, batch_size=batch_size, **options), twin)
    return model


@contextlib.contextmanager
def deterministic():
    config.enable_op_determinism()
    try:
        yield
    finally:
        config.disable_op_determinism()


@check
def convolutions_before_batch_norm_get_their_gradients(job):
    assert_like_keras(convolutional, IMAGES, batch_size=SIZE)


@check
def local_batch_norm_is_the_same_with_xla(job):
    options = {"batch_norm": "local", "batch_size": SIZE}
    assert_same(*(trained(convolutional, IMAGES, tfpar.fit, xla=xla, **options) for xla in ("model", "off")))


@check
def batch_norm_trains_under_determinism(job):
    with deterministic():
        assert_like_keras(convolutional, IMAGES, batch_size=SIZE)


@check
def a_replica_with_one_row_gives_no_nan(job):
    def make():
        return classifier(layers.Dense(4), layers.BatchNormalization())

    assert_like_keras(make, table()[0], batch_size=5)
    local = trained(make, table()[0], tfpar.fit, batch_size=5, batch_norm="local")
    assert all(np.isfinite(each).all() for each in local.get_weights())


@check
def recurrent_layers_are_partitioned(job):
    def make():
        recurrent = layers.Bidirectional(layers.LSTM(4, return_sequences=True)), layers.GRU(4)
        return classifier(layers.Embedding(12, 4, mask_zero=True), *recurrent, optimizer=keras.optimizers.SGD(0.5))

    model = assert_like_keras(make, tokens(), xla="model")
    assert tfpar.explain(model, tokens(), LABELS, batch_size=8, replicas=4).gathered_bytes == 0


@check
def weights_are_sharded_over_nccl(job):
    def make():
        return classifier(
            layers.Dense(300, "tanh"), layers.Dense(300, "tanh"), optimizer=keras.optimizers.SGD(0.1, 0.9)
        )

    before = stand_in.nccl_calls().sum()
    for shard in "optimizer", "all":
        assert_like_keras(make, table()[0], batch_size=11, shard=shard)
    assert stand_in.nccl_calls().sum() > before


@check
def every_collective_works_on_nccl(job):
    backend, size = communicator().backend, job.num_replicas
    lengths, everyones = np.arange(size, dtype="int32"), np.arange(size * 3.0 * size, dtype="float32").reshape(size, -1)

    def on_replica(local):
        member = backend.collectives(local)
        own = tf.constant(everyones[member.rank])
        return [
            member.reduce_scatter(own[: lengths.sum()], lengths, "scatter"),
            member.all_to_all(own, "swap"),
            member.all_gather(own[: member.rank], lengths, "gather"),
            member.broadcast(own, size - 1, "send"),
        ]

    for local, results in enumerate(tf.function(lambda: backend.run(on_replica), autograph=False)()):
        rank = backend.collectives(local).rank
        expected = [
            everyones.sum(0)[lengths[:rank].sum() :][:rank],
            everyones.reshape(size, size, 3)[:, rank].ravel(),
            np.concatenate([row[:length] for row, length in zip(everyones, lengths, strict=True)]),
            everyones[-1],
        ]
        assert [each.numpy().tolist() for each in results] == [each.tolist() for each in expected]


@check
def a_large_table_stays_on_the_gpu_under_determinism(job):
    rows, width = 20_000, 16
    with deterministic():
        model = classifier(layers.Embedding(rows, width), layers.Flatten(), optimizer="adam")
        tfpar.fit(model, tokens(), LABELS, batch_size=7, verbose=0)
        before = stand_in.traffic()
        tfpar.fit(model, tokens(), LABELS, batch_size=7, verbose=0)
    assert (stand_in.traffic() - before)[0, HOST, 0] < rows * width


@check
def a_step_with_dropout_is_one_launch_and_copies_nothing_back(job):
    def fit(model, **data):
        tfpar.fit(model, **data, shuffle=False, verbose=0, steps_per_call=100)

    model = network()
    copies = traffic_of_a_step(fit, model, "arrays")[0, HOST, 1]
    assert copies < 0.5, copies  # each call fetches its results, but a call has many steps
    before = stand_in.launches()[0]
    fit(model, **dict(zip("xy", arrays(3), strict=True)), batch_size=64)
    assert stand_in.launches()[0] - before == 3


@check
def the_recipes_first_steps_equal_plain_keras(job):
    def first_steps(fit):
        data, settings, _ = training.prepare({})
        keras.utils.set_random_seed(0)
        model = models.with_head(models.features(settings, data, None, "float32"), settings, data)
        steps = settings.epochs * len(data.train.batches)
        model.compile(optimizing.make_optimizer(settings, model, steps), optimizing.make_loss(settings, data))
        before, losses = model.get_weights(), []
        note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: losses.append(logs["loss"]))
        fit(model, (each for each in data.train.batches), steps_per_epoch=4, callbacks=[note], verbose=0)
        return (
            model.jit_compile,
            losses,
            [after - each for after, each in zip(model.get_weights(), before, strict=True)],
        )

    flags.FLAGS(["recipe"])
    is_compiled, losses, changes = first_steps(tfpar.fit)
    with stand_in.compiling_by_default(False):
        _, plain_losses, plain_changes = first_steps(keras.Model.fit)
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(changes, plain_changes, strict=True)]
    print(f"losses {losses}, Keras's {plain_losses}; the changes of the weights differ by up to {max(errors):.1e}")
    np.testing.assert_allclose(losses, plain_losses, rtol=1e-5)
    assert is_compiled and len(losses) == 4 and max(errors) < 0.05  # Adam magnifies rounding; compiled Keras has 0.007


@check
def the_doctor_verifies_cudnn_xla_and_sharding(job):
    checks = checkup.verify_training(communicator())
    assert [each["error"] for each in checks] == [None] * 4, checks
    assert [each["is_compiled"] for each in checks] == [False, False, True, True]
