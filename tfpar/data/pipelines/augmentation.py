"""A pipeline's `augment`. Its random numbers follow from the seed and the step, whatever the number of workers."""

import inspect
from collections.abc import Callable

import keras
import tensorflow as tf

from tfpar._garbage import without_collections
from tfpar.compiler.analysis import functions
from tfpar.compiler.batch_maps import BatchMap, DividedMap
from tfpar.data.batch_shards import Batch, Spec
from tfpar.data.pipelines.lanes import Lanes
from tfpar.data.pipelines.preprocessing import call

_SEED = tf.TensorSpec([2], tf.int32)


def takes(function: Callable[..., Batch], parameter: str) -> bool:
    return not isinstance(function, keras.Layer) and parameter in inspect.signature(function).parameters


class Augmentation:
    """`spec` is that of a batch; or, if the function takes a `partner`, that of a pair of batches."""

    def __init__(self, function: Callable[..., Batch], spec: Spec, finish: Callable[..., Batch] | None = None) -> None:
        self._function, self._spec, self._finish = function, spec, finish
        with without_collections():
            self.traced = self._trace(graph_seed=0)
            leaves = tf.nest.flatten((spec, self.traced.structured_outputs))
            compiled = BatchMap(self.traced) if all(map(_is_dense, leaves)) else None
        self._compiled = compiled if compiled and compiled.is_pure else None
        # Random ops that keep a state can only be replayed from the start of a pass.
        self.can_skip = bool(self._compiled) or not functions.has_random_ops(self.traced)
        self._divided: dict[int, DividedMap | None] = {}
        self._functions: dict[tuple[int, int], functions.Function] = {}

    def divided(self, workers: int) -> DividedMap | None:
        """None if workers cannot compute just their own rows."""
        if workers not in self._divided:
            self._divided[workers] = self._compiled.divided(workers) if self._compiled else None
        return self._divided[workers]

    def apply(self, batches: tf.data.Dataset, seed: int, first_step: int, lanes: Lanes) -> tf.data.Dataset:
        """Gives the rows of `lanes`. `batches` has those, or all rows if the divided map needs the global batch."""
        plain = self.traced if self.can_skip else self._trace(seed)
        compiled, counts = self._compiled and self._for_worker(lanes), tf.constant(lanes.rows())

        def augment(step: tf.Tensor, batch: Batch) -> Batch:
            own_seed = tf.stack([seed, tf.cast(step, tf.int32)])
            return compiled(batch, own_seed, counts[step]) if compiled else plain(batch, own_seed)

        return batches.enumerate(first_step).map(
            augment,
            num_parallel_calls=tf.data.AUTOTUNE if self.can_skip else None,
            deterministic=True if self.can_skip else None,
        )

    def _for_worker(self, lanes: Lanes) -> functions.Function:
        def augment(batch: Batch, seed: tf.Tensor, counts: tf.Tensor) -> Batch:
            assert self._compiled
            if lanes.workers == 1:
                results = self._compiled(tf.nest.flatten(batch), seed)
            else:
                divided = self.divided(lanes.workers)
                assert divided
                run = divided.on_global_batch if divided.needs_global_batch else divided.on_shard
                results = run(tf.nest.flatten(batch), seed, counts, lanes.rank)
            for result, like in zip(results, tf.nest.flatten(self.traced.structured_outputs), strict=True):
                result.set_shape(like.shape)
            return tf.nest.pack_sequence_as(self.traced.structured_outputs, results)

        if (key := (lanes.workers, lanes.rank)) not in self._functions:
            specs = self._spec, _SEED, tf.TensorSpec([lanes.workers], tf.int32)
            self._functions[key] = tf.function(augment, autograph=False).get_concrete_function(*specs)
        return self._functions[key]

    def _augment(self, batch: Batch, seed: tf.Tensor) -> Batch:
        keywords: dict[str, Batch] = {"seed": seed} if takes(self._function, "seed") else {}
        if takes(self._function, "partner"):
            assert isinstance(batch, tuple)
            batch, keywords["partner"] = batch
        with _SeededBy(seed):
            if not isinstance(self._function, keras.Layer):
                return call(self._function, batch, **keywords)
            if isinstance(batch, tuple):
                return self._function(batch[0], training=True), *batch[1:]
            return self._function(batch, training=True)

    def _trace(self, graph_seed: int) -> functions.Function:
        def augment(batch: Batch, seed: tf.Tensor) -> Batch:
            tf.compat.v1.get_default_graph().seed = graph_seed
            batch = self._augment(batch, tf.random.fold_in(seed, 0))  # so that `seed + 1` is not the next step's seed
            return call(self._finish, batch) if self._finish else batch

        return tf.function(augment).get_concrete_function(self._spec, _SEED)


def _is_dense(leaf: object) -> bool:
    return isinstance(leaf, tf.Tensor | tf.TensorSpec) and leaf.shape.rank is not None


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
