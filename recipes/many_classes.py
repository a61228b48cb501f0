"""Trains a classifier with a very large, tensor-parallel head, of which each worker only ever holds a shard.

Every image is a class of its own, as each person is in face recognition. The model must name the image that a shifted,
noisy copy was made from.

tfpar launch -n 2 -m tfpar.recipes.many_classes
"""

from pathlib import Path

import keras
import numpy as np
from absl import flags
from keras import layers
from tfpar.recipes import command, idx, locations

import tfpar

flags.DEFINE_string("dataset", str(Path(__file__).parent / "data"), "An IDX folder. Default: a Fashion-MNIST sample.")
flags.DEFINE_string("output_dir", "runs/many_classes", "For the checkpoints and model.keras. All workers must see it.")
flags.DEFINE_integer("epochs", 20, "Passes over the images.", lower_bound=1)
flags.DEFINE_integer("batch_size", 128, "The global batch, whatever the number of workers.", lower_bound=1)
flags.DEFINE_integer("width", 128, "Of the features. The head has this many weights for each class.", lower_bound=1)

_NOISE = 0.05
_MOST_TEST_IMAGES = 10_000


def build(shape: tuple[int, ...], classes: int) -> keras.Model:
    images = keras.Input(shape, name="image")
    x = layers.Rescaling(1 / 255)(images)
    x = layers.GaussianNoise(_NOISE)(layers.RandomTranslation(1 / shape[0], 1 / shape[1], "constant")(x))
    for filters in 16, 32:
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
    x = layers.BatchNormalization(momentum=0.9)(layers.Dense(flags.FLAGS.width)(layers.Flatten()(x)))
    return keras.Model(images, layers.Dense(classes, use_bias=False, name="head")(x))


def altered(images: np.ndarray) -> np.ndarray:
    generator = np.random.default_rng(0)
    shifted = [np.roll(image, generator.integers(-1, 2, 2), (0, 1)) for image in images]
    return (shifted + generator.normal(0, 255 * _NOISE, images.shape)).astype("float32")


def main() -> None:
    options, output = flags.FLAGS, locations.as_path(flags.FLAGS.output_dir)
    images, _ = idx.load(locations.as_path(options.dataset), "train")
    labels = np.arange(len(images))
    keras.utils.set_random_seed(0)
    with tfpar.sharded():
        model = build(images.shape[1:], classes=len(images))
    steps = options.epochs * -(-len(images) // options.batch_size)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.005, steps))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    checkpoints = output / "checkpoints"
    tfpar.fit(model, images, labels, options.batch_size, options.epochs, shard=["head"], checkpoint_dir=checkpoints)
    tfpar.save(model, output / "model.keras")

    served = tfpar.load(output / "model.keras", shard=True)  # as a job that only serves it would
    copies = altered(images[:_MOST_TEST_IMAGES])
    _, accuracy = tfpar.evaluate(served, copies, labels[: len(copies)], options.batch_size, verbose=0)
    command.say(f"It finds {accuracy:.2%} of {len(copies):,} altered images among {len(images):,} classes.")


if __name__ == "__main__":
    command.run(main)
