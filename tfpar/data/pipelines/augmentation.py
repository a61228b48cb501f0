"""Runs a pipeline's `augment` so that its random draws follow from the seed and the step."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar._random_state import keeping_random_state
from tfpar.compiler.analysis import function_digests, functions
from tfpar.data.pipelines.preprocessing import call

_TRIALS = 16  # a step such as CutMix may mix rows only now and then


class Augmentation:
    def __init__(self, function: Callable[..., Any], spec: Any) -> None:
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

    def keeps_rows_apart(self, batch: Any) -> bool:
        """Proved from its ops if it draws nothing. Else tried: a change to some rows must change no others."""
        traced = tf.function(lambda batch: self._augment(batch, tf.zeros([2], tf.int32))).get_concrete_function(
            self._spec
        )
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

    def _passes_trials(self, batch: Any, rows: np.ndarray) -> bool:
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

    def _augment(self, batch: Any, seed: tf.Tensor) -> Any:
        with _SeededBy(seed):
            if not isinstance(self._function, keras.Layer):
                return call(self._function, batch, **({"seed": seed} if self._takes_seed else {}))
            if isinstance(batch, tuple):
                return self._function(batch[0], training=True), *batch[1:]
            return self._function(batch, training=True)

    def _trace(self, graph_seed: int) -> Any:
        def augment(batch: Any, seed: tf.Tensor) -> Any:
            tf.compat.v1.get_default_graph().seed = graph_seed
            return self._augment(batch, tf.random.fold_in(seed, 0))  # so that `seed + 1` is not the next step's seed

        return tf.function(augment).get_concrete_function(self._spec, tf.TensorSpec([2], tf.int32))


class _SeededBy(keras.StatelessScope):
    """Gives every Keras seed generator a state derived from `seed`, and leaves the real ones alone."""

    def __init__(self, seed: tf.Tensor) -> None:
        super().__init__()
        self._seed = seed

    def get_current_value(self, variable: keras.Variable) -> Any:
        if variable.name == "seed_generator_state" and id(variable) not in self.state_mapping:
            state = tf.random.fold_in(self._seed, 1 + len(self.state_mapping)) % 2**30
            self.state_mapping[id(variable)] = tf.cast(state, variable.dtype)
        return super().get_current_value(variable)
