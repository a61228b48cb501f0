"""Turns a Keras model and the arguments of its methods into work and data for the engine."""

import dataclasses
import math
import random
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfpar.backends.communicator import Communicator
from tfpar.data import columns
from tfpar.data.arrays import common_length
from tfpar.data.inputs import are_arrays
from tfpar.data.shares import cut
from tfpar.engine.options import Options
from tfpar.engine.runner import Runner
from tfpar.engine.tracing import Work


def require_model(model: Any, call: str, compiled: bool = True) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"tfpar.{call} takes a Keras 3 model first, not {type(model).__name__}: tfpar.{call}(model, x, ...)."
        )
    if compiled and not model.compiled:
        raise ValueError(f"The model is not compiled. Call model.compile(optimizer, loss) before tfpar.{call}.")
    if model.distribute_strategy is not tf.distribute.get_strategy() or tf.distribute.has_strategy():
        raise ValueError("The model is in a tf.distribute scope. Remove the scope; tfpar distributes it itself.")


def runner_for(
    job: Communicator, model: keras.Model, mode: str, options: Options, class_weight: Mapping[Any, float] | None = None
) -> Runner:
    """The runner of a model's train, test or predict step, traced once as Keras's own function is."""
    xla = "model" if options.xla == "auto" and model.jit_compile and not options.recompute else options.xla
    eager = bool(options.run_eagerly or model.run_eagerly or tf.config.functions_run_eagerly())
    steps = options.steps_per_call or (model.steps_per_execution if model.steps_per_execution > 1 else None)
    options = dataclasses.replace(options, xla=xla, run_eagerly=eager, steps_per_call=steps)
    # Kept on Keras's function, so that `compile` and `make_train_function(force=True)` discard both.
    getattr(model, f"make_{mode}_function")()
    runners = vars(getattr(model, f"{mode}_function")).setdefault("tfpar_runners", {})
    key = (options, repr(class_weight), tuple(map(id, model.trainable_weights)) if model.built else None)
    if key not in runners:
        runners[key] = Runner(job, work_for(model, mode, options, class_weight))
    return runners[key]


def work_for(model: keras.Model, mode: str, options: Options, class_weight: Mapping[Any, float] | None) -> Work:
    step = getattr(model, f"{mode}_step")
    if class_weight:
        step = _with_class_weights(step, class_weight)
    return Work(step, (model,), options, "outputs" if mode == "predict" else "logs")


def pack(x: Any, y: Any, sample_weight: Any) -> Any:
    """The data in the form that a model's steps unpack."""
    if x is None:
        raise ValueError("x is missing. Pass arrays, a tf.data.Dataset, a PyDataset or a generator.")
    if not tf.nest.is_nested(x) and not columns.is_array(x):
        if y is not None or sample_weight is not None:
            raise ValueError(
                f"x is a {type(x).__name__}, so it must yield the targets and weights. Remove y and sample_weight."
            )
        return x
    if sample_weight is not None and tf.nest.is_nested(y) and not tf.nest.is_nested(sample_weight):
        sample_weight = tf.nest.map_structure(lambda _: sample_weight, y)
    return keras.utils.pack_x_y_sample_weight(x, y, sample_weight)


def split_off(data: Any, fraction: float) -> tuple[Any, Any]:
    """The arrays without and with their last rows, as `validation_split` means."""
    if not are_arrays(data):
        raise ValueError("validation_split works on arrays only. Pass validation_data instead.")
    arrays = tf.nest.map_structure(columns.as_column, data)
    size = common_length(arrays)
    cut_at = math.floor(size * (1.0 - fraction))
    if not 0 < cut_at < size:
        raise ValueError(
            f"validation_split={fraction} leaves {cut_at} of {size} rows to train on and {size - cut_at} to "
            "validate on. Pass a fraction that leaves rows for both."
        )
    return cut(arrays, slice(0, cut_at)), cut(arrays, slice(cut_at, size))


def agreed_seed(job: Communicator) -> int:
    """The chief's seed for shuffling. It follows from `keras.utils.set_random_seed`.

    Layers draw their seeds from the same generator as they are built, so this must come after the first trace.
    """
    return job.exchange("the seed", random.getrandbits(31))[0]


def _with_class_weights(step: Callable[[Any], Any], class_weight: Mapping[Any, float]) -> Callable[[Any], Any]:
    try:
        weights = {int(label): float(weight) for label, weight in class_weight.items()}
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"class_weight is {class_weight!r}. Pass a dict from class numbers to weights.") from None

    def weighted(data: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if sample_weight is not None or y is None or tf.nest.is_nested(y):
            raise ValueError("class_weight needs one array of targets and no sample weights. Use sample_weight alone.")
        labels = tf.cast(y, tf.float32)
        if labels.shape.rank >= 2:
            labels = labels[..., 0] if labels.shape[-1] == 1 else tf.cast(tf.argmax(labels, -1), tf.float32)
        matches = tf.cast(tf.round(labels)[..., None] == [float(label) for label in weights], tf.float32)
        by_row = tf.reduce_sum(matches * list(weights.values()), -1) + (1.0 - tf.reduce_sum(matches, -1))
        return step((x, y, tf.cast(by_row, keras.config.floatx())))

    return weighted
