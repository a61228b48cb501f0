"""Training set-ups whose result must equal stock Keras on one device.

Each function returns a compiled model and the arguments of `fit`. `outcome` trains one with either `fit`.
"""

import functools

import keras
import numpy as np
import pandas as pd
import scipy.sparse
import tensorflow as tf
from keras import callbacks, layers, losses, metrics, ops, optimizers

CASES = {}
OPTIONS = {}  # of tfpar alone, by case
SIZE, BATCH = 21, 10  # two batches that three replicas share unevenly, and one that leaves replicas empty


def case(function):
    CASES[function.__name__] = function
    return function


def outcome(name, fit):
    keras.utils.set_random_seed(7)
    model, arguments = CASES[name]()
    fit = fit if fit is keras.Model.fit else functools.partial(fit, **OPTIONS.get(name, {}))
    if callable(arguments):
        return {"history": arguments(fit), "weights": model.get_weights()}
    history = fit(model, **{"epochs": 2, "shuffle": False, "verbose": 0} | arguments)
    return {"history": history.history, "weights": model.get_weights()}


def table(size=SIZE, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(size, 5)).astype("float32")
    return x, np.tanh(x[:, :1] - x[:, 1:2]) + generator.normal(size=(size, 1)).astype("float32")


def tokens():
    generator = np.random.default_rng(1)
    ids = generator.integers(1, 12, (SIZE, 6)).astype("int32")
    return ids * (np.arange(6) < generator.integers(1, 7, (SIZE, 1))).astype("int32")


def batched(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays or table()).batch(BATCH)


def dense(*middle, outputs=1, optimizer=None, loss="mse", **compiled):
    model = keras.Sequential([keras.Input((5,)), layers.Dense(4, "tanh"), *middle, layers.Dense(outputs)])
    model.compile(optimizer or optimizers.SGD(0.05), loss, **compiled)
    return model


def on_table(model, **arguments):
    x, y = table()
    return model, {"x": x, "y": y, "batch_size": BATCH} | arguments


ROW_WEIGHTS = np.linspace(0.1, 3, SIZE, dtype="float32")

# Inputs


@case
def arrays_with_validation_and_weights():
    penalised = layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1")
    model = dense(penalised, metrics=["mae", metrics.R2Score()], weighted_metrics=["mse"])
    return on_table(model, x=table()[0].astype("float64"), sample_weight=ROW_WEIGHTS, validation_split=0.2)


@case
def class_weights_on_a_dataset():
    x, y = table()
    model = dense(loss=losses.BinaryCrossentropy(from_logits=True), metrics=[metrics.AUC(name="auc", from_logits=True)])
    data = batched(x, y > 0).map(lambda x, y: (x, tf.cast(y, "float32")))
    return model, {"x": data, "class_weight": {1: 3.0}, "validation_data": data, "validation_freq": 2}


@case
def endless_dataset_with_maps():
    data = tf.data.Dataset.from_tensor_slices(table()).repeat().map(lambda x, y: (2 * x, y)).batch(BATCH)
    return dense(), {"x": data, "steps_per_epoch": 3}


@case
def seeded_shuffle_before_maps():
    data = tf.data.Dataset.from_tensor_slices(table()).shuffle(SIZE, seed=3)
    return dense(), {
        "x": data.map(lambda x, y: (x + 1, y), num_parallel_calls=2).batch(BATCH).prefetch(1),
        "epochs": 3,
    }


@case
def filtered_dataset_and_a_map_that_mixes_rows():
    data = tf.data.Dataset.from_tensor_slices(table(40)).filter(lambda x, _: x[1] < 0.3).batch(BATCH)
    return dense(), {"x": data.map(lambda x, y: (x - tf.reduce_mean(x, 0), y))}


@case
def generator_of_varying_shapes():
    model = keras.Sequential([keras.Input((None, 5)), layers.GlobalAveragePooling1D(), layers.Dense(1)])
    model.compile(optimizers.SGD(0.05), "mse")
    x, y = table()
    batches = ((np.stack([x[: 2 + i]] * (1 + i % 3), 1), y[: 2 + i]) for i in range(8))
    return model, {"x": batches, "steps_per_epoch": 4}


@case
def threaded_py_dataset():
    class Rows(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return tuple(array[index * BATCH : (index + 1) * BATCH] for array in table())

    return dense(), {"x": Rows(workers=2)}


@case
def ragged_ids():
    class Bag(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = self.add_weight(shape=(12, 1), initializer=keras.initializers.RandomNormal(seed=1))

        def call(self, ids):
            return tf.reduce_mean(tf.gather(self.table.value, ids), 1)

    model = Bag()
    model.compile(optimizers.Adam(0.05), "mse")
    return on_table(model, x=tf.RaggedTensor.from_tensor(tokens(), padding=0))


@case
def sparse_matrix():
    source = keras.Input((5,), sparse=True)
    model = keras.Model(source, layers.Dense(1)(source))
    model.compile(optimizers.SGD(0.05), "mse")
    return on_table(model, x=scipy.sparse.csr_matrix(np.maximum(table()[0], 0)))


# Losses and metrics


@case
def ignored_class():
    model = keras.Sequential([keras.Input((6,), dtype="int32"), layers.Embedding(12, 12)])
    model.compile(optimizers.Adam(0.05), losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0))
    return on_table(model, x=tokens()[::-1].copy(), y=tokens())


@case
def outputs_with_every_reduction():
    source = keras.Input((5,))
    hidden = layers.Dense(3)(source)
    kinds = ("sum", "mean_with_sample_weight", "sum_over_batch_size")
    model = keras.Model(source, [layers.Dense(1, name=kind)(hidden) for kind in kinds])
    model.compile(optimizers.SGD(0.003), [losses.MeanSquaredError(reduction=kind) for kind in kinds])
    return on_table(model, y=[table()[1]] * 3, sample_weight=ROW_WEIGHTS)


@case
def unreduced_loss():
    return on_table(dense(optimizer=optimizers.SGD(0.005), loss=losses.MeanSquaredError(reduction=None)))


@case
def scalar_loss_over_some_rows():
    def loss(y, output):
        chosen = ops.cast(y > -0.5, "float32")
        return ops.sum(chosen * (y - output) ** 2) / (ops.sum(chosen) + 1)

    return on_table(dense(loss=loss))


@case
def loss_that_pairs_rows():
    model = keras.Sequential([keras.Input((5,)), layers.Dense(4), layers.UnitNormalization()])
    model.compile(optimizers.SGD(0.05), losses.Circle(gamma=2.0))
    return on_table(model, y=np.arange(SIZE) % 2, batch_size=16, sample_weight=ROW_WEIGHTS)


@case
def added_losses():
    class Penalties(layers.Layer):
        def call(self, x):
            self.add_loss(0.1 * ops.mean(x**2))
            self.add_loss(0.01 * ops.sum(ops.abs(x)))
            self.add_loss(0.02 * x[:, 0] ** 2)
            return x

    # The BatchNorm makes mirrored replicas take turns between adding these and reading them.
    return on_table(dense(Penalties(), layers.BatchNormalization(synchronized=True)))


@case
def metrics_that_are_not_sums():
    class Worst(keras.Metric):
        def __init__(self):
            super().__init__(name="worst")
            self.worst = self.add_variable((), "zeros")

        def update_state(self, y, output, sample_weight=None):
            self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y - output))))

        def result(self):
            return self.worst.value

    def spread(y, output):
        return ops.std(y - output)

    return on_table(dense(metrics=[Worst(), spread]))


# Optimizers and layers


@case
def clipping_decay_average_and_an_unused_weight():
    class Idle(layers.Layer):
        def build(self, _):
            self.unused = self.add_weight(shape=(2,))

        def call(self, x):
            return x

    return on_table(dense(Idle(), optimizer=optimizers.AdamW(0.02, weight_decay=0.2, clipnorm=0.3, use_ema=True)))


@case
def accumulation_across_epochs():
    optimizer = optimizers.Adam(0.05, gradient_accumulation_steps=2, global_clipnorm=0.5, loss_scale_factor=8.0)
    return on_table(dense(optimizer=optimizer), epochs=3)


@case
def overflow_in_one_row():
    optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(0.05), initial_scale=64.0)
    x, y = table()
    y[BATCH - 1] = 3e37
    return on_table(
        dense(optimizer=optimizer, loss=lambda y, output: (y - output) ** 2 * ops.cast(y < 1e37, "float32")),
        x=x,
        y=y,
    )


@case
def loss_scale_that_grows():
    """The optimizer is built in the first trace, where it still answers with its initial scale."""
    return on_table(dense(optimizer=optimizers.LossScaleOptimizer(optimizers.SGD(0.05), 4.0, dynamic_growth_steps=2)))


@case
def large_table_with_few_rows_used():
    model = keras.Sequential([keras.Input((6,), dtype="int32"), layers.Embedding(40_000, 4), layers.Flatten()])
    model.compile(optimizers.AdamW(0.02, 0.1), "mse")
    return on_table(model, x=tokens() * 3000)


@case
def compiled_with_xla():
    return on_table(dense(optimizer=optimizers.Adam(0.02), jit_compile=True, steps_per_execution=2, metrics=["mae"]))


@case
def eager_with_synchronized_batch_norm():
    return on_table(dense(layers.BatchNormalization(momentum=0.7, synchronized=True), run_eagerly=True), batch_size=8)


@case
def fused_batch_norm():
    """Its kernels fail without rows, so the last batch runs in the step's padded graph."""
    stack = [layers.Conv2D(8, 3), layers.BatchNormalization(momentum=0.5), layers.ReLU(), layers.MaxPooling2D()]
    model = keras.Sequential([keras.Input((18, 18, 1)), *stack, layers.GlobalAveragePooling2D(), layers.Dense(1)])
    model.compile(optimizers.SGD(0.1), "mse")
    return on_table(model, x=np.random.default_rng(0).normal(size=(SIZE, 18, 18, 1)))


@case
def built_by_its_first_step():
    class Attending(keras.Model):
        def __init__(self):
            super().__init__()
            self.attention, self.head = layers.MultiHeadAttention(1, 2, use_bias=False), layers.Dense(1)

        def call(self, x):
            return self.head(self.attention(x[..., None], x[..., None])[..., 0])

    model = Attending()
    model.compile(optimizers.SGD(0.05), "mse")
    return on_table(model)


@case
def callbacks_that_steer():
    def shrink(model):
        model.set_weights([weight * 0.98 for weight in model.get_weights()])

    model = dense()
    steering = [
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5),
        callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: shrink(model)),
        callbacks.EarlyStopping("loss", min_delta=50, patience=2, restore_best_weights=True),
    ]
    return on_table(model, callbacks=steering, epochs=6)


# Whole programs, as people write them


@case
def program_masked_text_model():
    lstm = layers.LSTM(4, return_sequences=True, zero_output_for_mask=True)  # as cuDNN does, and the metric sees it
    stack = [layers.Embedding(12, 4, mask_zero=True), lstm, layers.Dense(12)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizers.RMSprop(0.01), loss, weighted_metrics=["accuracy"])
    return on_table(model, x=tokens(), y=np.roll(tokens(), -1, 1))


@case
def program_transformer():
    ids = keras.Input((6,), dtype="int32")
    x = layers.Embedding(12, 8, mask_zero=True)(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, use_bias=False)(x, x, use_causal_mask=True))
    x = layers.LayerNormalization()(x + layers.Dense(8)(layers.Dense(16, "gelu")(x)))
    model = keras.Model(ids, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(x)))
    schedule = optimizers.schedules.CosineDecay(0.0, 4, warmup_target=0.05, warmup_steps=2)
    model.compile(optimizers.SGD(schedule, momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return on_table(model, x=tokens(), y=tokens()[:, 0] % 3)


@case
def program_vae():
    class Vae(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder = keras.Sequential([keras.Input((5,)), layers.Dense(4)])
            self.decoder = keras.Sequential([keras.Input((2,)), layers.Dense(5)])
            self.total, self.divergence = metrics.Mean("total"), metrics.Mean("kl")

        def train_step(self, data):
            x, noise = data  # noise that comes with the data is the same on any number of replicas
            with tf.GradientTape() as tape:
                mean, log_variance = tf.split(self.encoder(x), 2, 1)
                error = tf.reduce_mean((self.decoder(mean + noise * tf.exp(log_variance / 2)) - x) ** 2)
                divergence = tf.reduce_mean(tf.exp(log_variance) + mean**2 - 1 - log_variance) / 2
                loss = error + divergence
            self.optimizer.apply_gradients(
                zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights, strict=True)
            )
            self.total.update_state(loss)
            self.divergence.update_state(divergence)
            return {"total": self.total.result(), "kl": self.divergence.result(), "error": error}

    model = Vae()
    model.compile(optimizers.Adam(0.02))
    return on_table(model, y=table(seed=4)[0][:, :2])


@case
def program_tabular_on_pandas():
    x, y = table()
    frame = pd.DataFrame(x.astype("float64"), columns=list("abcde")).assign(
        city=["Oslo", "Lima", "Pune"] * 7, member=y > 0
    )
    inputs = {
        "numbers": keras.Input((5,)),
        "city": keras.Input((1,), dtype="string"),
        "member": keras.Input((1,), dtype="bool"),
    }
    city = layers.StringLookup(vocabulary=["Oslo", "Lima"], output_mode="one_hot")(inputs["city"])
    features = [inputs["numbers"], ops.cast(city, "float32"), ops.cast(inputs["member"], "float32")]
    model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(features)))
    model.compile(optimizers.Adam(0.02), "huber")
    columns = {
        "numbers": frame[list("abcde")],
        "city": tf.constant(frame[["city"]].to_numpy(object)),
        "member": frame["member"],
    }
    return on_table(model, x=columns, y=pd.Series(y[:, 0]))


@case
def program_fine_tuning():
    base = keras.Sequential([layers.Dense(4, "tanh"), layers.BatchNormalization()])
    model = keras.Sequential([keras.Input((5,)), base, layers.Dense(1)])

    def train(fit):
        history = {}
        for stage, rate in enumerate((0.05, 0.005)):
            base.trainable = bool(stage)
            base.layers[1].trainable = False
            model.compile(optimizers.Adam(rate), "mse")
            result = fit(
                model,
                *table(),
                batch_size=BATCH,
                epochs=stage + 1,
                initial_epoch=stage,
                shuffle=False,
                verbose=0,
            )
            history[f"loss{stage}"] = result.history["loss"]
        return history

    return model, train


@case
def program_distillation():
    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = dense(outputs=3), dense(outputs=3)
            self.teacher.trainable = False

        def call(self, x):
            return self.student(x)

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return losses.KLDivergence()(ops.softmax(self.teacher(x) / 2), ops.softmax(y_pred / 2))

    model = Distiller()
    model.compile(optimizers.SGD(0.5))
    return on_table(model)


# The same results in less memory


def mean_loss_of_ones_own():
    return on_table(dense(loss=lambda y, output: 0.5 * ops.mean((y - output) ** 2)), validation_split=0.2)


for base, options in (
    (ignored_class, {"micro_batch_size": 2}),
    (outputs_with_every_reduction, {"micro_batch_size": 2, "xla": "model"}),
    (metrics_that_are_not_sums, {"micro_batch_size": 3}),
    (mean_loss_of_ones_own, {"micro_batch_size": "auto"}),
    (program_transformer, {"micro_batch_size": 3, "recompute": True, "profile": True}),
):
    CASES[f"{base.__name__}_in_less_memory"], OPTIONS[f"{base.__name__}_in_less_memory"] = base, options
