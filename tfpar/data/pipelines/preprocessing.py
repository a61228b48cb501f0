"""A pipeline's `preprocess`: traced once, named by what it computes, and packed for the cache."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfpar._digests import hashed
from tfpar.compiler.analysis import file_names, function_digests, functions
from tfpar.data.batch_shards import Batch, Spec
from tfpar.data.digests import contents, dataset_contents

_PROBED_EXAMPLES = 32
_LEAST_LEVELS = 250  # so that rounding moves no value by more than 1/500 of the range


def call(function: Callable[..., Batch], element: Batch, **keywords: Batch) -> Batch:
    """Calls `function` as `Dataset.map` would: a tuple's items are separate arguments."""
    result = function(*element, **keywords) if type(element) is tuple else function(element, **keywords)
    return tuple(result) if isinstance(result, list) else result


class Preprocessing:
    """Names `preprocess` by what it computes, and packs the images that it returns as bytes for the cache."""

    def __init__(self, function: Callable[..., Batch], spec: Spec, block: int | None = None) -> None:
        """With `block`, the function takes up to that many examples at once."""
        if block:
            spec = tf.nest.map_structure(lambda leaf: tf.TensorSpec([None, *leaf.shape], leaf.dtype), spec)
        self._spec, self._block = spec, block
        self.traced = tf.function(lambda example: call(function, example)).get_concrete_function(spec)
        self._outputs = tf.nest.flatten(self.traced.structured_outputs)
        self._pixels = [functions.as_pixels(output) for output in self._outputs]
        self._scales = [each.scale if each and not each.is_blended else None for each in self._pixels]
        self.calls_python = functions.calls_python(self.traced)
        self.is_random = functions.has_random_ops(self.traced)
        self._may_read_files = file_names.may_read_files(self.traced)
        self.is_dense = all(isinstance(output, tf.Tensor) for output in self._outputs)

    def choose_what_to_round(self, examples: tf.data.Dataset) -> None:
        """Resized pixels become bytes only if the first examples span nearly all levels, as photos do."""
        if not any(each and each.is_blended for each in self._pixels):
            return
        results = [tf.nest.flatten(each) for each in self.apply(examples.take(_PROBED_EXAMPLES))]
        for index, pixels in enumerate(self._pixels):
            if pixels and pixels.is_blended:
                values = np.concatenate([np.ravel(each[index]) for each in results])
                self._scales[index] = pixels.scale if np.ptp(values) >= _LEAST_LEVELS * abs(pixels.scale) else None

    def of_files_read(self, examples: Callable[[], tf.data.Dataset | None], seen: contents.Contents) -> str | None:
        return dataset_contents.of_files_read(self.traced, examples(), seen) if self._may_read_files else None

    def apply(self, examples: tf.data.Dataset, packed: bool = False) -> tf.data.Dataset:
        """With `packed`, images come out as uint8, for `unpack` to restore."""

        def apply(*example: Batch) -> Batch:
            result = self.traced(tf.nest.pack_sequence_as(self._spec, tf.nest.flatten(example)))
            if not packed:
                return result
            pairs = zip(tf.nest.flatten(result), self._scales, strict=True)
            return tuple(tf.saturate_cast(tf.round(leaf / scale), tf.uint8) if scale else leaf for leaf, scale in pairs)

        inputs = examples.batch(self._block) if self._block else examples
        results = inputs.map(apply, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
        return results.unbatch() if self._block else results

    def unpack(self, *leaves: tf.Tensor) -> Batch:
        restored = []
        for leaf, output, scale in zip(leaves, self._outputs, self._scales, strict=True):
            cast = tf.cast(leaf, output.dtype) if scale else leaf
            restored.append(cast if scale in (None, 1) else cast * scale)
        return tf.nest.pack_sequence_as(self.traced.structured_outputs, restored)

    def digest(self) -> str | None:
        """Equal for functions that compute the same; None if the result depends on more than can be seen."""
        found = function_digests.describe(self.traced, contents.of_array, with_seeds=True)
        if not found.is_complete or not file_names.FileNames(self.traced).is_exact:
            return None
        return hashed((found, str(self._spec), self._scales, tf.__version__))
