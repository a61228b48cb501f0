"""Random flips and shifts, different for each image but computed for a whole batch at once."""

from collections.abc import Callable

import tensorflow as tf
from tfpar.recipes.settings import Settings


def make(settings: Settings) -> Callable[..., tuple[tf.Tensor, tf.Tensor]]:
    size, reach = settings.image_size, round(settings.shift * settings.image_size)

    def augment(images: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        count = tf.shape(images)[0]
        shift_seed, flip_seed = tf.unstack(tf.random.split(seed))
        offsets = tf.random.stateless_uniform([2, count, 1], shift_seed, -reach, reach + 1, tf.int32)
        rows, columns = tf.unstack(tf.clip_by_value(tf.range(size) + offsets, 0, size - 1))
        if settings.flip:
            columns = tf.where(tf.random.stateless_uniform([count, 1], flip_seed) < 0.5, columns[:, ::-1], columns)
        moved = tf.gather(tf.gather(images, rows, axis=1, batch_dims=1), columns, axis=2, batch_dims=1)
        return tf.ensure_shape(moved, images.shape), labels

    return augment
