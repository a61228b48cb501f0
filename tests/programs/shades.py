"""Defines a TFDS data set that needs no download, and runs the custom-loop recipe."""

import numpy as np
import tensorflow_datasets as tfds
from tfpar.recipes import command, custom_loop


class Shades(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(12, 12, 3)),
            "label": tfds.features.ClassLabel(names=["dark", "light"]),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
        )

    def _split_generators(self, dl_manager):
        print("preparing the shades")
        return {"train": self._generate_examples(48), "test": self._generate_examples(10)}

    def _generate_examples(self, count):
        generator = np.random.default_rng(count)
        for key in range(count):
            yield (
                key,
                {"image": generator.integers(0, 90, (12, 12, 3), np.uint8) + np.uint8(key % 2 * 160), "label": key % 2},
            )


command.run(custom_loop.main)
