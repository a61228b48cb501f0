"""The benchmark's models in Keras, and random data for them. torch_workloads.py has their twins."""

from typing import Any, NamedTuple

import numpy as np

CLASSES = 10


class Workload(NamedTuple):
    batch: int  # of one worker
    steps: int  # in an epoch
    shape: tuple[int, ...] = (28, 28, 1)
    vocabulary: int = 0  # for inputs that are indices


WORKLOADS = {
    "mlp": Workload(64, 600),
    "cnn": Workload(128, 40),
    "resnet": Workload(64, 8),
    "gru": Workload(64, 150),
    "transformer": Workload(32, 20, (64,), 8000),
    "recommender": Workload(512, 80, (2,), 200_000),
    "lstm": Workload(64, 15, (64,), 8000),
    "vgg": Workload(64, 8, (32, 32, 3)),
    "mixer": Workload(64, 15, (32, 32, 3)),
    "dlrm": Workload(256, 60, (26,), 100_000),
    "jpeg": Workload(64, 157, (64, 64, 3)),
    "jpeg-light": Workload(64, 157, (64, 64, 3)),
}


def make_arrays(name: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    workload, generator = WORKLOADS[name], np.random.default_rng(0)
    shape, labels = (rows, *workload.shape), generator.integers(CLASSES, size=rows, dtype=np.int32)
    if workload.vocabulary:
        return generator.integers(workload.vocabulary, size=shape, dtype=np.int32), labels
    return generator.random(shape, np.float32), labels


def make_model(name: str) -> Any:
    import keras
    from keras import layers

    def chain(x: Any, *stack: Any) -> Any:
        for layer in stack:
            x = layer(x)
        return x

    def mlp(x: Any) -> Any:
        return chain(x, layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(128, "relu"))

    def cnn(x: Any) -> Any:
        for filters in 32, 64:
            x = chain(x, layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D())
        return chain(x, layers.Flatten(), layers.Dense(128, "relu"))

    def resnet(x: Any) -> Any:
        def normalised(x: Any) -> Any:
            return chain(x, layers.Conv2D(32, 3, padding="same", use_bias=False), layers.BatchNormalization())

        x = layers.Conv2D(32, 3, padding="same")(x)
        for _ in range(3):
            x = layers.ReLU()(x + normalised(layers.ReLU()(normalised(x))))
        return layers.GlobalAveragePooling2D()(x)

    def gru(x: Any) -> Any:
        return chain(x, layers.Reshape((28, 28)), layers.GRU(64))

    def transformer(x: Any) -> Any:
        def add_and_normalise(x: Any, branch: Any) -> Any:
            return layers.LayerNormalization()(x + layers.Dropout(0.1)(branch))

        x = layers.Embedding(workload.vocabulary, 128)(x)
        for _ in range(2):
            x = add_and_normalise(x, layers.MultiHeadAttention(4, 32, dropout=0.1)(x, x))
            x = add_and_normalise(x, chain(x, layers.Dense(256, "gelu"), layers.Dropout(0.1), layers.Dense(128)))
        return layers.GlobalAveragePooling1D()(x)

    def recommender(x: Any) -> Any:
        return chain(x, layers.Embedding(workload.vocabulary, 32), layers.Flatten(), layers.Dense(64, "relu"))

    def lstm(x: Any) -> Any:
        return chain(x, layers.Embedding(workload.vocabulary, 64), layers.LSTM(128))

    def vgg(x: Any) -> Any:
        for filters in 32, 64:
            pair = (layers.Conv2D(filters, 3, padding="same", activation="relu") for _ in range(2))
            x = chain(x, *pair, layers.MaxPooling2D(), layers.Dropout(0.25))
        return chain(x, layers.Flatten(), layers.Dense(256, "relu"), layers.Dropout(0.5))

    def mixer(x: Any) -> Any:
        def mixed(x: Any) -> Any:
            return chain(x, layers.Dense(2 * x.shape[-1], "gelu"), layers.Dense(x.shape[-1]))

        x = chain(x, layers.Conv2D(96, 4, 4), layers.Reshape((64, 96)))
        for _ in range(3):
            x = x + chain(x, layers.LayerNormalization(), layers.Permute((2, 1)), mixed, layers.Permute((2, 1)))
            x = x + chain(x, layers.LayerNormalization(), mixed)
        return layers.GlobalAveragePooling1D()(x)

    def dlrm(x: Any) -> Any:
        x = layers.Embedding(workload.vocabulary, 16)(x)
        x = layers.Concatenate()([layers.Flatten()(x), layers.Flatten()(layers.Dot(2)([x, x]))])
        return chain(x, layers.Dense(256, "relu"), layers.Dense(128, "relu"))

    def jpeg(x: Any) -> Any:
        return cnn(chain(x, layers.Rescaling(1 / 255), layers.Conv2D(16, 3, 2, activation="relu")))

    def jpeg_light(x: Any) -> Any:
        strided = (layers.Conv2D(filters, 3, 2, activation="relu") for filters in (16, 32, 64))
        return chain(x, layers.Rescaling(1 / 255), *strided, layers.GlobalAveragePooling2D())

    bodies = mlp, cnn, resnet, gru, transformer, recommender, lstm, vgg, mixer, dlrm, jpeg, jpeg_light
    body = next(each for each in bodies if each.__name__ == name.replace("-", "_"))
    workload = WORKLOADS[name]
    inputs = keras.Input(workload.shape, dtype="int32" if workload.vocabulary else "float32")
    return keras.Model(inputs, layers.Dense(CLASSES)(body(inputs)))
