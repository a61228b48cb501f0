"""Prints the warnings that training gives, on several replicas, with and without a costly fallback."""

import tfpar  # isort: skip

import json
import warnings

import keras
import numpy as np
import tensorflow as tf
from keras import layers

X, Y = np.ones((1024, 4), "float32"), np.ones((1024, 1), "float32")


def model_with(layer):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1024), layer, layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def costly():
    return model_with(layers.Lambda(lambda x: tf.cumsum(x, axis=0), name="running"))


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        work()
    return [str(each.message) for each in caught if each.category is UserWarning]


def fit(model):
    return warnings_of(lambda: tfpar.fit(model, X, Y, batch_size=512, epochs=2, validation_data=(X, Y), verbose=0))


model = costly()
loop = tfpar.Loop(lambda x: {"mean": tf.reduce_mean(model(x))}, [model])
found = {
    "ordinary": fit(model_with(layers.BatchNormalization())),
    "explained": tfpar.explain(model, X, Y, batch_size=512).warning,
    "fit": fit(model),
    "loop": warnings_of(lambda: [loop.run(x, batch_size=512) for x in (X, X.astype("float64"))]),
}
print(json.dumps(found))
