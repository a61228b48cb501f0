"""Starts as users' scripts do, and prints the GPUs that it ends up with."""

import tfpar  # isort: skip

import os

import keras
import tensorflow as tf

if "SETS_GROWTH" in os.environ:
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
replicas, visible = tfpar.init().num_replicas, tf.config.get_visible_devices("GPU")
grows = all(map(tf.config.experimental.get_memory_growth, visible))
print(f"{replicas} replicas, {len(visible)} visible, growth {grows}")
