"""The presets of `--augment`. Each image gets random numbers of its own, and no op mixes the rows of a batch.

So each worker computes only its own rows, and the batches are the same on any number of workers.
"""

import math
from collections.abc import Callable

import tensorflow as tf
from tfpar.recipes.classifier.settings import Settings

Batch = tuple[tf.Tensor, tf.Tensor]
# TrivialAugment gives each image one of these, at a random strength. The strengths' ranges are RandAugment's.
_OPERATIONS = """identity rotate shear_x shear_y translate_x translate_y brightness contrast color sharpness posterize
    solarize autocontrast equalize"""
_SMALLEST_CROP = 0.35  # of an image's area
_LEVELS = 256


def preset(settings: Settings, classes: int) -> Callable[..., Batch] | None:
    """With `strong`, labels become rows of each class's weight in the mixed image."""

    def basic(images: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor) -> Batch:
        moved = _shifted(images, seed, round(settings.shift * settings.image_size), settings.flip)
        return _erased(moved, seed + 1, settings.erase) if settings.erase else moved, labels

    def strong(images: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor, partner: Batch) -> Batch:
        def weights(labels: tf.Tensor) -> tf.Tensor:
            return tf.one_hot(labels, classes) if labels.shape.rank == 1 else labels

        seeds = tf.unstack(tf.random.split(seed, 6))
        strength = _trivial_augment(images, seeds[0])
        images = _cropped(images, seeds[1], settings, _distortion(strength))
        own = _erased(_recoloured(images, strength), seeds[2], settings.erase), weights(labels)

        def mixed() -> Batch:
            other = _cropped(partner[0], seeds[3], settings), weights(partner[1])
            return _mixed(own, other, seeds[4])

        return tf.cond(tf.random.stateless_uniform([], seeds[5]) < 0.5, mixed, lambda: own)

    return {"none": None, "basic": basic, "strong": strong}[settings.augment]


def _uniform(images: tf.Tensor, seed: tf.Tensor, count: int) -> list[tf.Tensor]:
    """`count` vectors, each with a number from 0 to 1 for each image."""
    return tf.unstack(tf.random.stateless_uniform([tf.shape(images)[0], count], seed), axis=1)


def _each(values: tf.Tensor) -> tf.Tensor:
    return values[:, None, None, None]


def _shifted(images: tf.Tensor, seed: tf.Tensor, reach: int, flips: bool) -> tf.Tensor:
    size, count = images.shape[1], tf.shape(images)[0]
    shift_seed, flip_seed = tf.unstack(tf.random.split(seed))
    offsets = tf.random.stateless_uniform([2, count, 1], shift_seed, -reach, reach + 1, tf.int32)
    rows, columns = tf.unstack(tf.clip_by_value(tf.range(size) + offsets, 0, size - 1))
    if flips:
        columns = tf.where(tf.random.stateless_uniform([count, 1], flip_seed) < 0.5, columns[:, ::-1], columns)
    moved = tf.gather(tf.gather(images, rows, axis=1, batch_dims=1), columns, axis=2, batch_dims=1)
    return tf.ensure_shape(moved, images.shape)


def _trivial_augment(images: tf.Tensor, seed: tf.Tensor) -> dict[str, tf.Tensor]:
    """Each operation's strength on each image, from -1 to 1. All but one of an image's are 0."""
    names, (choice, strength) = _OPERATIONS.split(), _uniform(images, seed, 2)
    strengths = tf.one_hot(tf.cast(choice * len(names), tf.int32), len(names)) * (2 * strength - 1)[:, None]
    return dict(zip(names, tf.unstack(strengths, axis=1), strict=True))


def _distortion(strength: dict[str, tf.Tensor]) -> list[tf.Tensor]:
    """The two rows of an affine map, on coordinates in which the image is 1 wide."""
    angle = math.radians(30) * strength["rotate"]
    cos, sin = tf.cos(angle), tf.sin(angle)
    shear_x, shear_y, x, y = (0.3 * strength[name] for name in ("shear_x", "shear_y", "translate_x", "translate_y"))
    return [cos, shear_x - sin, x, shear_y + sin, cos, y]


def _cropped(
    images: tf.Tensor, seed: tf.Tensor, settings: Settings, distortion: list[tf.Tensor] | None = None
) -> tf.Tensor:
    """A random resized crop, a flip and the distortion, in one pass over the pixels."""
    area, ratio, left, top, flip = _uniform(images, seed, 5)
    area, ratio = _SMALLEST_CROP + (1 - _SMALLEST_CROP) * area, (4 / 3) ** (2 * ratio - 1)
    width, height = tf.minimum(tf.sqrt(area * ratio), 1), tf.minimum(tf.sqrt(area / ratio), 1)
    mirror = tf.where(flip < 0.5, -1.0, 1.0) if settings.flip else 1.0
    size, source, affine = settings.image_size, images.shape[1], distortion or [1, 0, 0, 0, 1, 0]
    transform = []  # from a pixel of the result to its place in the source
    for (a, b, shift), extent, place, sign in (affine[:3], width, left, mirror), (affine[3:], height, top, 1.0):
        centre, scale = (place * (1 - extent) + extent / 2) * source - 0.5, sign * extent * source / size
        transform += [scale * a, scale * b, centre + scale * (shift * size - (a + b) * (size - 1) / 2)]
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=tf.stack([*transform, 0 * area, 0 * area], axis=1),
        output_shape=[size, size],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="NEAREST",
    )


def _recoloured(images: tf.Tensor, strength: dict[str, tf.Tensor]) -> tf.Tensor:
    """Most operations only map a channel's levels, so one table for each image does them all."""
    _, size, _, channels = images.shape
    entries = tf.cast(images, tf.int32) + _LEVELS * tf.range(channels)
    sample = entries[:, :: max(1, size // 32), :: max(1, size // 32)]
    counts = tf.raw_ops.DenseBincount(
        input=tf.reshape(sample, [-1, math.prod(sample.shape[1:])]), size=_LEVELS * channels, weights=tf.zeros([0])
    )
    table = _levels(tf.reshape(counts, [-1, channels, _LEVELS]), {k: v[:, None, None] for k, v in strength.items()})
    images = tf.gather(tf.reshape(table, [-1, channels * _LEVELS]), entries, batch_dims=1)
    color, sharpness = (0.9 * _each(strength[name]) for name in ("color", "sharpness"))
    grey = tf.nn.conv2d(images, tf.fill([1, 1, channels, channels], 1 / channels), 1, "VALID")
    blurred = tf.nn.avg_pool2d(images, 3, 1, "SAME")
    return tf.clip_by_value((1 + color + sharpness) * images - color * grey - sharpness * blurred, 0, 255)


def _levels(counts: tf.Tensor, strength: dict[str, tf.Tensor]) -> tf.Tensor:
    """What each level of each channel becomes, given how often it occurs."""
    levels, fractions = tf.range(float(_LEVELS)), counts / tf.reduce_sum(counts, 2, keepdims=True)
    mean = tf.reduce_mean(tf.reduce_sum(fractions * levels, 2, keepdims=True), 1, keepdims=True)
    low = tf.reduce_min(tf.where(counts > 0, levels, 255), 2, keepdims=True)
    high = tf.reduce_max(tf.where(counts > 0, levels, 0), 2, keepdims=True)
    table = levels * (1 + 0.9 * strength["brightness"]) + 0.9 * strength["contrast"] * (levels - mean)
    step = 2 ** tf.round(4 * tf.abs(strength["posterize"]))
    table = tf.floor(table / step) * step
    table = tf.where(levels > 255 * (1 - tf.abs(strength["solarize"])), 255 - table, table)
    table = tf.where((strength["autocontrast"] != 0) & (high > low), (levels - low) * 255 / (high - low), table)
    table = tf.where((strength["equalize"] != 0) & (high > low), 255 * (tf.cumsum(fractions, 2) - fractions / 2), table)
    return tf.clip_by_value(table, 0, 255)


def _box(size: int, height: tf.Tensor, width: tf.Tensor, top: tf.Tensor, left: tf.Tensor) -> tf.Tensor:
    """A mask of 0 and 1. `top` and `left` place the box within the room that it leaves."""
    centres = (tf.range(float(size)) + 0.5) / size
    rows, columns = (
        tf.cast(tf.abs(centres - (place * (1 - extent) + extent / 2)[:, None]) < extent[:, None] / 2, tf.float32)
        for extent, place in ((height, top), (width, left))
    )
    return rows[:, :, None, None] * columns[:, None, :, None]


def _erased(images: tf.Tensor, seed: tf.Tensor, fraction: float) -> tf.Tensor:
    chance, height, width, top, left, shade = _uniform(images, seed, 6)
    height = tf.where(chance < fraction, 0.15 + 0.45 * height, 0)
    return images + _box(images.shape[1], height, 0.15 + 0.45 * width, top, left) * (255 * _each(shade) - images)


def _mixed(own: Batch, other: Batch, seed: tf.Tensor) -> Batch:
    """CutMix for half of the images, and MixUp for the rest."""
    kind, amount, top, left = _uniform(own[0], seed, 4)
    box = _box(own[0].shape[1], tf.sqrt(amount), tf.sqrt(amount), top, left)
    mask = tf.where(_each(kind < 0.5), box, _each(tf.sin(amount * math.pi / 2) ** 2))  # the last is Beta(0.5, 0.5)
    weight = tf.reduce_mean(mask, [1, 2])
    return own[0] + mask * (other[0] - own[0]), own[1] + weight * (other[1] - own[1])
