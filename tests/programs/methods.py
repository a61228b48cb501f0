"""Well-known training methods, written for one device, whose result must equal stock Keras on one device.

Each function returns a compiled model and the arguments of `fit`. `outcome` trains one with either `fit`.
The methods of method_steps.py run under `tfpar.Loop` instead, or in a plain loop.
"""

import keras
import method_steps
import numpy as np
import tensorflow as tf
from keras import layers, losses, metrics, ops, optimizers
from method_steps import mlp
from parity import BATCH, SIZE, table

import tfpar

STEPS = {each.__name__: each for each in (method_steps.wgan_gp, method_steps.policy_gradient, method_steps.seq2seq)}
CASES = dict(STEPS)
EPOCHS = 2


def case(function):
    CASES[function.__name__] = function
    return function


def outcome(name, fit):
    keras.utils.set_random_seed(7)
    if name in STEPS:
        return outcome_of_step(*CASES[name](), distributed=fit is not keras.Model.fit)
    model, arguments = CASES[name]()
    history = fit(model, **arguments, batch_size=BATCH, epochs=EPOCHS, shuffle=False, verbose=0)
    return {"history": history.history, "weights": model.get_weights()}


def outcome_of_step(step, state, data, distributed):
    if distributed:
        loop = tfpar.Loop(step, state=state)
        epochs = [loop.run(data, batch_size=BATCH) for _ in range(EPOCHS)]
    else:
        epochs = [plain_epoch(step, data) for _ in range(EPOCHS)]
    variables = [v for each in state for v in getattr(each, "weights", [each] if isinstance(each, tf.Variable) else [])]
    history = {key: [logs[key] for logs in epochs] for key in epochs[0]}
    return {"history": history, "weights": [np.array(variable) for variable in variables]}


def plain_epoch(step, data):
    batches = tf.data.Dataset.from_tensor_slices(data).batch(BATCH)
    results = [(step(batch), len(tf.nest.flatten(batch)[0])) for batch in batches]
    return {key: sum(float(logs[key]) * rows for logs, rows in results) / SIZE for key in results[0][0]}


def images(seed=0):
    return np.random.default_rng(seed).normal(size=(SIZE, 4, 4, 2)).astype("float32")


def classes():
    return table()[0][:, :3].argmax(1)


@case
def simclr():
    class SimCLR(keras.Model):
        def __init__(self):
            super().__init__()
            self.augment = keras.Sequential([keras.Input((5,)), layers.GaussianNoise(0.3), layers.Dropout(0.1)])
            self.encoder = mlp(5, 4, layers.BatchNormalization())
            self.loss_mean, self.accuracy = metrics.Mean(name="loss"), metrics.SparseCategoricalAccuracy(name="top")

        def call(self, x, training=False):
            return self.encoder(x, training=training)

        def train_step(self, x):
            count = tf.shape(x)[0]
            views = tf.concat([self.augment(x, training=True), self.augment(x, training=True)], 0)
            partners = tf.concat([tf.range(count) + count, tf.range(count)], 0)
            with tf.GradientTape() as tape:
                z = tf.math.l2_normalize(self.encoder(views, training=True), 1)
                logits = tf.matmul(z, z, transpose_b=True) / 0.5 - 1e9 * tf.eye(2 * count)
                loss = tf.reduce_mean(losses.sparse_categorical_crossentropy(partners, logits, from_logits=True))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            self.loss_mean.update_state(loss)
            self.accuracy.update_state(partners, logits)
            return {"loss": self.loss_mean.result(), "top": self.accuracy.result()}

    model = SimCLR()
    model.compile(optimizers.SGD(0.1, momentum=0.5))
    return model, {"x": table()[0]}


@case
def diffusion():
    signal_rates = np.cumprod(1 - np.linspace(0.05, 0.4, 8)).astype("float32")

    def denoiser():
        noisy, time = keras.Input((4, 4, 2)), keras.Input((), dtype="int32")
        hidden = layers.Conv2D(4, 3, padding="same")(noisy) + layers.Reshape((1, 1, 4))(layers.Embedding(8, 4)(time))
        hidden = layers.Activation("swish")(layers.GroupNormalization(2)(hidden))
        return keras.Model([noisy, time], layers.Conv2D(2, 1)(hidden))

    class Diffusion(keras.Model):
        def __init__(self):
            super().__init__()
            self.network, self.average = denoiser(), denoiser()
            self.average.set_weights(self.network.get_weights())
            self.seeds, self.error = keras.random.SeedGenerator(3), metrics.MeanSquaredError(name="error")

        def train_step(self, clean):
            time = keras.random.randint(ops.shape(clean)[:1], 0, 8, seed=self.seeds)
            noise = keras.random.normal(ops.shape(clean), seed=self.seeds)
            rate = ops.reshape(ops.take(signal_rates, time), (-1, 1, 1, 1))
            with tf.GradientTape() as tape:
                guess = self.network([ops.sqrt(rate) * clean + ops.sqrt(1 - rate) * noise, time], training=True)
                loss = self.loss(noise, guess)
            weights = self.network.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            for average, weight in zip(self.average.weights, self.network.weights, strict=True):
                average.assign(0.9 * average + 0.1 * weight)
            self.error.update_state(noise, guess)
            return {"error": self.error.result()}

    model = Diffusion()
    model.compile(optimizers.AdamW(0.01), losses.MeanSquaredError())
    return model, {"x": images()}


@case
def ctc():
    generator = np.random.default_rng(0)
    frames = generator.normal(size=(SIZE, 7, 3)).astype("float32")
    labels = generator.integers(1, 5, (SIZE, 3)) * (np.arange(3) < generator.integers(1, 4, (SIZE, 1)))
    model = keras.Sequential(
        [keras.Input((7, 3)), layers.Conv1D(4, 3, padding="same", activation="tanh"), layers.Dense(5)]
    )
    model.compile(optimizers.SGD(0.03), losses.CTC())
    return model, {"x": frames, "y": labels.astype("int32")}


@case
def vq_vae():
    class Quantizer(layers.Layer):
        """The codebook follows a moving average of the vectors that choose each code."""

        def build(self, shape):
            self.codebook = self.add_weight(shape=(5, shape[-1]), initializer="glorot_uniform", trainable=False)
            self.counts = self.add_weight(shape=(5,), initializer="ones", trainable=False)

        def call(self, x, training=False):
            flat = ops.reshape(x, (-1, x.shape[-1]))
            choices = ops.one_hot(ops.argmin(ops.sum((flat[:, None] - self.codebook) ** 2, -1), 1), 5)
            quantized = ops.reshape(choices @ self.codebook, ops.shape(x))
            self.add_loss(0.25 * ops.mean((ops.stop_gradient(quantized) - x) ** 2))
            if training:
                sums = 0.9 * self.counts[:, None] * self.codebook + 0.1 * ops.transpose(choices) @ flat
                self.counts.assign(0.9 * self.counts + 0.1 * ops.sum(choices, 0))
                self.codebook.assign(sums / self.counts[:, None])
            return x + ops.stop_gradient(quantized - x)

    model = keras.Sequential(
        [keras.Input((4, 4, 2)), layers.Conv2D(3, 2, strides=2), Quantizer(), layers.Conv2DTranspose(2, 2, strides=2)]
    )
    model.compile(optimizers.Adam(0.02), "mse")
    return model, {"x": images(), "y": images(), "validation_data": (images(1)[:7], images(1)[:7])}


@case
def masked_autoencoder():
    class MaskedAutoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.head, self.norm = layers.Dense(4), layers.Dense(8), layers.LayerNormalization()
            self.attention = layers.MultiHeadAttention(2, 2, dropout=0.1)
            self.positions = self.add_weight(shape=(4, 4), initializer="glorot_uniform")
            self.mask_token = self.add_weight(shape=(1, 1, 4), initializer="random_normal")
            self.seeds = keras.random.SeedGenerator(4)

        def call(self, pictures, training=False):
            count = ops.shape(pictures)[0]
            patches = ops.reshape(ops.image.extract_patches(pictures, 2), (count, 4, 8))
            order = ops.argsort(keras.random.uniform((count, 4), seed=self.seeds), axis=1)
            shown, hidden = order[:, :2], order[:, 2:]
            encoded = tf.gather(self.embed(patches) + self.positions, shown, batch_dims=1)
            queries = ops.tile(self.mask_token, (count, 2, 1)) + ops.take(self.positions, hidden, axis=0)
            guess = self.head(self.norm(queries + self.attention(queries, encoded, training=training)))
            self.add_loss(ops.mean((guess - tf.gather(patches, hidden, batch_dims=1)) ** 2))
            return guess

    model = MaskedAutoencoder()
    model(images()[:1])
    model.compile(optimizers.SGD(0.05, momentum=0.5))
    return model, {"x": images()}


@case
def mixup():
    class MixUp(keras.Model):
        def __init__(self):
            super().__init__()
            self.network, self.seeds = mlp(5, 3), keras.random.SeedGenerator(5)

        def call(self, x):
            return self.network(x)

        def train_step(self, data):
            count = ops.shape(data[0])[0]
            partners = keras.random.shuffle(ops.arange(count), seed=self.seeds)
            weight = keras.random.beta((count, 1), 0.8, 0.8, seed=self.seeds)
            return super().train_step(tuple(weight * a + (1 - weight) * ops.take(a, partners, axis=0) for a in data))

    model = MixUp()
    model.compile(optimizers.Adam(0.02), losses.CategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model, {"x": table()[0], "y": np.eye(3, dtype="float32")[classes()], "validation_split": 0.15}


@case
def focal_and_dice_segmentation():
    def focal_and_dice(masks, probabilities):
        focal = ops.mean(losses.binary_focal_crossentropy(masks, probabilities, apply_class_balancing=True))
        return focal + 1 - (2 * ops.sum(masks * probabilities) + 1) / (ops.sum(masks) + ops.sum(probabilities) + 1)

    source = keras.Input((4, 4, 2))
    skip = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(3, 3, padding="same", use_bias=False)(source)))
    coarse = layers.SpatialDropout2D(0.2)(layers.Conv2D(3, 1, activation="tanh")(layers.MaxPooling2D()(skip)))
    joined = layers.Concatenate()([layers.UpSampling2D()(coarse), skip])
    model = keras.Model(source, layers.Conv2D(1, 1, activation="sigmoid")(joined))
    model.compile(optimizers.Adam(0.02), focal_and_dice, metrics=[metrics.BinaryIoU(name="iou")])
    return model, {"x": images(), "y": (images()[..., :1] > 0.7).astype("float32")}


@case
def siamese():
    def contrastive(same, distances):
        """Matching and other pairs count equally, however many of each the batch has."""
        pull, push = same * distances**2, (1 - same) * ops.relu(2 - distances) ** 2
        return ops.sum(pull) / ops.maximum(ops.sum(same), 1) + ops.sum(push) / ops.maximum(ops.sum(1 - same), 1)

    tower, pair = mlp(5, 3, layers.BatchNormalization(), layers.Dropout(0.1)), [keras.Input((5,)), keras.Input((5,))]
    model = keras.Model(pair, ops.sqrt(ops.sum((tower(pair[0]) - tower(pair[1])) ** 2, 1, keepdims=True) + 0.01))
    model.compile(optimizers.SGD(0.03, momentum=0.5), contrastive)
    x, same = table()[0], classes() == np.roll(classes(), 1)
    return model, {"x": [x, np.roll(x, 1, 0)], "y": same[:, None].astype("float32")}


@case
def mixture_of_experts():
    class Switch(layers.Layer):
        """Sends each row to one expert. An expert takes the first four rows that choose it, and drops the others."""

        def __init__(self):
            super().__init__()
            self.router, self.experts = layers.Dense(3, "softmax"), [layers.Dense(6, "tanh") for _ in range(3)]
            self.seeds = keras.random.SeedGenerator(6)

        def build(self, shape):
            for layer in self.router, *self.experts:
                layer.build(shape)

        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            gates = self.router(x * keras.random.uniform(ops.shape(x), 0.9, 1.1, seed=self.seeds))
            choices = tf.one_hot(tf.argmax(gates, 1), 3)
            self.add_loss(0.3 * tf.reduce_sum(tf.reduce_mean(choices, 0) * tf.reduce_mean(gates, 0)))
            admitted = (choices > 0) & (tf.cumsum(choices) <= 4)
            output = x
            for index, expert in enumerate(self.experts):
                rows = tf.where(admitted[:, index])
                results = expert(tf.gather_nd(x, rows)) * tf.gather_nd(gates[:, index], rows)[:, None]
                output = tf.tensor_scatter_nd_add(output, rows, results)
            return output

    model = mlp(5, 3, Switch())
    model.compile(optimizers.Adam(0.02), losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model, {"x": table()[0], "y": classes()}
