"""Custom steps whose result under `tfpar.Loop` must equal a plain Python loop's.

Each function returns the step, its state and the options of `Loop`.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses, metrics, optimizers
from parity import BATCH, SIZE, dense, table

import tfpar

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def outcome(name, distributed):
    keras.utils.set_random_seed(7)
    step, state, options = CASES[name]()
    x, y = table()
    loop = tfpar.Loop(step, state=state, **options) if distributed else None
    history = {}
    for _ in range(2):
        if loop:
            logs = loop.run((x, y), batch_size=BATCH)
        else:
            batches = [(tf.constant(x[i : i + BATCH]), tf.constant(y[i : i + BATCH])) for i in range(0, SIZE, BATCH)]
            results = [(step(batch), len(batch[0])) for batch in batches]
            logs = {key: sum(float(each[key]) * rows for each, rows in results) / SIZE for key in results[0][0]}
        logs |= {each.name: float(each.result()) for each in state if isinstance(each, keras.Metric)}
        for key, value in logs.items():
            history.setdefault(key, []).append(value)
    variables = [v for each in state for v in getattr(each, "weights", [each] if isinstance(each, tf.Variable) else [])]
    return {"history": history, "weights": [np.array(variable) for variable in variables]}


def descend(optimizer, model, loss_of):
    with tf.GradientTape() as tape:
        loss = loss_of()
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


@case
def decorated_step_with_metrics():
    model, optimizer = dense(), optimizers.Adam(0.02, global_clipnorm=0.3)
    mean, error = metrics.Mean("mean"), metrics.RootMeanSquaredError("rmse")

    @tf.function
    def update(x, y):
        return descend(optimizer, model, lambda: tf.reduce_mean((model(x) - y) ** 2))

    @tf.function
    def step(batch):
        loss = update(*batch)
        mean.update_state(loss)
        error.update_state(batch[1], model(batch[0]))
        return {"loss": loss}

    return step, [model, optimizer, mean, error], {}


@case
def clipping_by_hand():
    model, optimizer = dense(layers.Dense(3, kernel_regularizer="l2")), optimizers.SGD(0.3)

    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(batch[0]) - batch[1]) ** 2) + sum(model.losses)
        gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 0.2)
        optimizer.apply(gradients, model.trainable_weights)
        return {"norm": norm}

    return step, [model, optimizer], {}


@case
def summed_loss():
    model, optimizer = dense(), optimizers.SGD(0.005)

    def step(batch):
        return {"loss": descend(optimizer, model, lambda: tf.reduce_sum((model(batch[0]) - batch[1]) ** 2))}

    return step, [model, optimizer], {}


@case
def unlisted_loss_object_with_an_ignored_class():
    model, optimizer = dense(outputs=3), optimizers.SGD(0.2)
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)

    def step(batch):
        labels = tf.cast(batch[1][:, 0] > -0.5, "int32") + tf.cast(batch[1][:, 0] > 0.5, "int32")
        return {"loss": descend(optimizer, model, lambda: loss(labels, model(batch[0])))}

    return step, [model, optimizer], {}


@case
def gan_with_a_conditional_update_and_a_target_network():
    generator, target = dense(), dense()
    critic = keras.Sequential([keras.Input((1,)), layers.Dense(3, "tanh"), layers.Dense(1, use_bias=False)])
    first, second, count = optimizers.Adam(0.02), optimizers.SGD(0.1), tf.Variable(0)
    second.build(generator.trainable_weights)

    def step(batch):
        noise, real = batch

        def critic_loss():
            with tf.GradientTape() as inner:
                inner.watch(real)
                score = critic(real)
            return tf.reduce_mean(critic(generator(noise)) - score + inner.gradient(score, real) ** 2)

        loss = descend(first, critic, critic_loss)
        if count % 2 == 0:
            descend(second, generator, lambda: -tf.reduce_mean(critic(generator(noise))))
        count.assign_add(1)
        for slow, fast in zip(target.weights, generator.weights, strict=True):
            slow.assign(0.9 * slow + 0.1 * fast)
        return {"critic": loss}

    return step, [generator, critic, target, first, second, count], {}


@case
def plain_variables_and_a_python_batch_length():
    weights, optimizer = tf.Variable(tf.ones((5, 1))), optimizers.SGD(0.05)

    def step(batch):
        x, y = batch
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((x @ weights - y) ** 2) / float(x.shape[0])
        optimizer.apply([tape.gradient(loss, weights)], [weights])
        return {"loss": loss}

    return step, [weights, optimizer], {}


@case
def eager_step_that_calls_numpy():
    model, optimizer = dense(), optimizers.SGD(0.05)

    def step(batch):
        loss = descend(optimizer, model, lambda: tf.reduce_mean((model(batch[0]) - batch[1]) ** 2))
        return {"loss": float(loss.numpy())}

    return step, [model, optimizer], {"run_eagerly": True}


@case
def xla_around_the_update():
    model, optimizer = dense(), optimizers.Adam(0.02)

    def step(batch):
        return {"loss": descend(optimizer, model, lambda: tf.reduce_mean((model(batch[0]) - batch[1]) ** 2))}

    return step, [model, optimizer], {"xla": "model"}
