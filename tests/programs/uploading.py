"""A job whose checkpoints and weight shards are large enough for multipart uploads."""

import json
import sys

import keras
import numpy as np
from parity import dense, table

import tfpar


def train(**options):
    keras.utils.set_random_seed(1)
    model = dense(*(keras.layers.Dense(1200, "tanh") for _ in range(2)), optimizer=keras.optimizers.SGD(0.01, 0.9))
    history = tfpar.fit(model, *table(), batch_size=8, epochs=2, shuffle=False, verbose=0, **options)
    return model, [*history.history["loss"], *(float(np.abs(each).mean()) for each in model.get_weights())]


if __name__ == "__main__":
    model, result = train(checkpoint_dir=f"{sys.argv[1]}/checkpoints", checkpoint_every=2, shard="all")
    tfpar.save(model, f"{sys.argv[1]}/model.keras")
    tfpar.init().print("result", json.dumps(result))
