"""The user's two functions in a pipeline, each traced once: `preprocess` for examples and `augment` for batches."""

import inspect
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tfpar._digests import hashed
from tfpar._random_state import keeping_random_state
from tfpar.compiler.analysis import file_names, function_digests, functions
from tfpar.data.batch_shards import Batch, Spec
from tfpar.data.digests import contents, dataset_contents

_PROBED_EXAMPLES = 32
_LEAST_LEVELS = 250  # so that rounding moves no value by more than 1/500 of the range
_TRIALS = 16  # a step such as CutMix may mix rows only now and then


def _call(function: Callable[..., Batch], element: Batch, **keywords: tf.Tensor) -> Batch:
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
        self.traced = tf.function(lambda example: _call(function, example)).get_concrete_function(spec)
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


class Augmentation:
    """Runs `augment` so that its random numbers follow from the seed and the step."""

    def __init__(self, function: Callable[..., Batch], spec: Spec) -> None:
        self._function, self._spec = function, spec
        self._takes_seed = not isinstance(function, keras.Layer) and "seed" in inspect.signature(function).parameters
        self.traced = self._trace(graph_seed=0)
        # The `tf.random` ops that take no seed tensor can only be replayed from the start of a pass.
        self.can_skip = not functions.has_random_ops(self.traced)

    def apply(self, batches: tf.data.Dataset, seed: int, first_step: int) -> tf.data.Dataset:
        traced = self.traced if self.can_skip else self._trace(seed)
        return batches.enumerate(first_step).map(
            lambda step, batch: traced(batch, tf.stack([seed, tf.cast(step, tf.int32)])),
            num_parallel_calls=tf.data.AUTOTUNE if self.can_skip else None,
            deterministic=True if self.can_skip else None,
        )

    def keeps_rows_apart(self, batch: Batch) -> bool:
        """Proved from its ops if none is random. Else tested: a change to some rows must change no others."""
        with_fixed_seed = tf.function(lambda batch: self._augment(batch, tf.zeros([2], tf.int32)))
        traced = with_fixed_seed.get_concrete_function(self._spec)
        if not functions.uses_any_randomness(traced) and not functions.calls_python(traced):
            return functions.is_row_wise(traced)
        if function_digests.changes_state(traced):  # a trial would change it
            return False
        leaves = tf.nest.flatten(batch)
        if not all(isinstance(leaf, tf.Tensor) and leaf.shape.rank and len(leaf) > 1 for leaf in leaves):
            return False
        # One scope for all trials: if each began from the same state, a Python call's random numbers would repeat.
        with keeping_random_state():
            return self._passes_trials(batch, np.arange(len(leaves[0])))

    def _passes_trials(self, batch: Batch, rows: np.ndarray) -> bool:
        def results(chosen: np.ndarray) -> list[tf.Tensor]:
            changed = tf.nest.map_structure(lambda leaf: tf.gather(leaf, chosen), batch)
            trials = tf.data.Dataset.from_tensors(changed).repeat(_TRIALS)
            return tf.nest.flatten(list(self.apply(trials, seed=1, first_step=0)))

        expected = results(rows)
        if not all(isinstance(each, tf.Tensor) and each.shape[:1] == [len(rows)] for each in expected):
            return False
        for kept in rows[::2], rows[1::2]:
            pairs = zip(results(np.where(np.isin(rows, kept), rows, kept[0])), expected, strict=True)
            if not all(np.array_equal(tf.gather(got, kept), tf.gather(wanted, kept)) for got, wanted in pairs):
                return False
        return True

    def _augment(self, batch: Batch, seed: tf.Tensor) -> Batch:
        with _SeededBy(seed):
            if not isinstance(self._function, keras.Layer):
                return _call(self._function, batch, **({"seed": seed} if self._takes_seed else {}))
            if isinstance(batch, tuple):
                return self._function(batch[0], training=True), *batch[1:]
            return self._function(batch, training=True)

    def _trace(self, graph_seed: int) -> functions.Function:
        def augment(batch: Batch, seed: tf.Tensor) -> Batch:
            tf.compat.v1.get_default_graph().seed = graph_seed
            return self._augment(batch, tf.random.fold_in(seed, 0))  # so that `seed + 1` is not the next step's seed

        return tf.function(augment).get_concrete_function(self._spec, tf.TensorSpec([2], tf.int32))


class _SeededBy(keras.StatelessScope):
    """Gives every Keras seed generator a state derived from `seed`, and leaves the real ones alone."""

    def __init__(self, seed: tf.Tensor) -> None:
        super().__init__()
        self._seed = seed

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        if variable.name == "seed_generator_state" and id(variable) not in self.state_mapping:
            state = tf.random.fold_in(self._seed, 1 + len(self.state_mapping)) % 2**30
            self.state_mapping[id(variable)] = tf.cast(state, variable.dtype)
        return super().get_current_value(variable)
