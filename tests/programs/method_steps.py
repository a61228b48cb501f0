"""Well-known training methods that people write as a step of their own. methods.py runs them.

Each function returns the step, its state and the data.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses, optimizers
from parity import table, tokens


def mlp(inputs, outputs, *middle):
    return keras.Sequential([keras.Input((inputs,)), layers.Dense(6, "tanh"), *middle, layers.Dense(outputs)])


def wgan_gp():
    generator, critic = mlp(3, 5, layers.BatchNormalization()), mlp(5, 1, layers.Dropout(0.2))
    generator_optimizer, critic_optimizer = optimizers.SGD(0.02, momentum=0.5), optimizers.SGD(0.02, momentum=0.5)
    seeds = keras.random.SeedGenerator(1)

    def generate(count):
        return generator(keras.random.normal((count, 3), seed=seeds), training=True)

    def gradient_penalty(real, fake):
        between = real + keras.random.uniform((tf.shape(real)[0], 1), seed=seeds) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(between)
            scores = critic(between, training=True)
        return tf.reduce_mean((tf.norm(tape.gradient(scores, between), axis=1) - 1) ** 2)

    def step(real):
        count = tf.shape(real)[0]
        for _ in range(2):
            fake = generate(count)
            with tf.GradientTape() as tape:
                real_scores, fake_scores = tf.split(critic(tf.concat([real, fake], 0), training=True), 2)
                penalty = gradient_penalty(real, fake)
                critic_loss = tf.reduce_mean(fake_scores) - tf.reduce_mean(real_scores) + 2 * penalty
            critic_optimizer.apply(tape.gradient(critic_loss, critic.trainable_weights), critic.trainable_weights)
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(critic(generate(count), training=True))
        generator_optimizer.apply(tape.gradient(loss, generator.trainable_weights), generator.trainable_weights)
        return {"critic": critic_loss, "penalty": penalty, "generator": loss}

    return step, [generator, critic, generator_optimizer, critic_optimizer], table()[0]


def policy_gradient():
    """REINFORCE on a contextual bandit, with a running baseline and advantages scaled over the batch."""
    policy, optimizer = mlp(5, 3), optimizers.Adam(0.02, global_clipnorm=0.5)
    baseline, seeds = tf.Variable(0.0), keras.random.SeedGenerator(2)

    def step(batch):
        states, payoffs = batch
        with tf.GradientTape() as tape:
            logits = policy(states)
            actions = keras.random.categorical(logits, 1, seed=seeds)[:, 0]
            rewards = tf.gather(payoffs, actions, batch_dims=1)
            advantages = (rewards - baseline) / (tf.math.reduce_std(rewards) + 0.1)
            log_probabilities = tf.nn.log_softmax(logits)
            chosen = tf.gather_nd(log_probabilities, tf.stack([tf.range(tf.shape(actions)[0]), actions], 1))
            entropy = -tf.reduce_mean(tf.reduce_sum(tf.exp(log_probabilities) * log_probabilities, 1))
            loss = -tf.reduce_mean(chosen * advantages) - 0.05 * entropy
        optimizer.apply(tape.gradient(loss, policy.trainable_weights), policy.trainable_weights)
        baseline.assign(0.8 * baseline + 0.2 * tf.reduce_mean(rewards))
        return {"loss": loss, "reward": tf.reduce_mean(rewards), "best": tf.reduce_max(rewards)}

    states = table()[0]
    return step, [policy, optimizer, baseline], (states, np.tanh(states[:, :3]))


def seq2seq():
    """Reverses padded sequences. The decoder attends, and stops after the longest target of the batch."""
    embedding, encoder = layers.Embedding(12, 4), layers.SimpleRNN(4, return_sequences=True)
    cell, head, optimizer = layers.GRUCell(4), layers.Dense(12), optimizers.SGD(0.5)
    for layer, shape in (embedding, (None,)), (encoder, (None, None, 4)), (cell, (None, 8)), (head, (None, 4)):
        layer.build(shape)
    weights = [weight for layer in (embedding, encoder, cell, head) for weight in layer.trainable_weights]

    def decode(memory, targets, length):
        def advance(time, previous, state, logits):
            attention = tf.nn.softmax(tf.einsum("btd,bd->bt", memory, state))
            context = tf.reduce_sum(attention[..., None] * memory, 1)
            state, _ = cell(tf.concat([embedding(previous), context], 1), [state])
            return time + 1, targets[:, time], state, logits.write(time, head(state))

        start = 0, tf.zeros_like(targets[:, 0]), memory[:, -1], tf.TensorArray(tf.float32, size=length)
        logits = tf.while_loop(lambda time, *_: time < length, advance, start)[-1]
        return tf.transpose(logits.stack(), [1, 0, 2])

    def step(sources):
        lengths = tf.math.count_nonzero(sources, 1, dtype=tf.int32)
        targets = tf.reverse_sequence(sources, lengths, seq_axis=1)[:, : tf.reduce_max(lengths)]
        mask = tf.sequence_mask(lengths, dtype=tf.float32)
        with tf.GradientTape() as tape:
            logits = decode(encoder(embedding(sources)), targets, tf.reduce_max(lengths))
            each = losses.sparse_categorical_crossentropy(targets, logits, from_logits=True)
            loss = tf.reduce_sum(each * mask) / tf.reduce_sum(mask)
        optimizer.apply(tape.gradient(loss, weights), weights)
        return {"loss": loss, "perplexity": tf.exp(loss)}

    # Sorted by length, so that the replicas' longest targets differ.
    sources = tokens()[np.argsort((tokens() > 0).sum(1), kind="stable")]
    return step, [embedding, encoder, cell, head, optimizer], sources
