"""A Keras model's train, test or predict step as a `StepSpec`, for as long as Keras would keep its trace."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping

import keras
import tensorflow as tf

from tfpar import _private
from tfpar.backends.communicator import Communicator
from tfpar.options import Options
from tfpar.runtime.driver import Driver
from tfpar.runtime.tracing.batch_types import BatchTypes
from tfpar.runtime.tracing.trace import StepSpec

Step = Callable[[object], object]
ClassWeight = Mapping[int, float] | None


def driver_for(
    job: Communicator, model: keras.Model, mode: str, options: Options, class_weight: ClassWeight = None
) -> Driver:
    getattr(model, f"make_{mode}_function")()
    # Kept on Keras's function, so that `compile` and `make_train_function(force=True)` discard both.
    known = vars(keras_function(model, mode)).setdefault("tfpar_drivers", {})
    key = (_with_models_settings(options, model), repr(class_weight))
    if key not in known:
        steps = _ModelSteps(model, mode, options, class_weight)
        known[key] = steps, Driver(job, steps.current)
    steps, driver = known[key]
    steps.warn_if_frozen_since()
    return driver


def training_step(model: keras.Model, options: Options, class_weight: ClassWeight) -> StepSpec:
    """What `fit` would run now, for a caller that leaves the model's own drivers alone."""
    step_spec = _ModelSteps(model, "train", options, class_weight).current()
    return dataclasses.replace(step_spec, batch_types=copy.deepcopy(step_spec.batch_types))


def step_spec_for(
    model: keras.Model, mode: str, options: Options, class_weight: ClassWeight, step: Step | None = None
) -> StepSpec:
    step = step or getattr(model, f"{mode}_step")
    if class_weight:
        step = _with_class_weights(step, class_weight)
    is_declared = mode != "predict" and (model.steps_per_execution > 1 or _private.STEPS_SEE_DECLARED_SHAPES)
    fresh = BatchTypes(relaxes=True, is_declared=is_declared)
    types = vars(keras_function(model, mode)).setdefault("tfpar_batch_types", fresh)
    return StepSpec(step, (model,), options, "outputs" if mode == "predict" else "logs", types, f"{mode}_step")


def keras_function(model: keras.Model, mode: str) -> Step:
    if getattr(model, f"{mode}_function") is None:
        getattr(model, f"make_{mode}_function")()
    return getattr(model, f"{mode}_function")


class _ModelSteps:
    """Keras looks its function up for every step, so a callback may replace it at any time."""

    def __init__(self, model: keras.Model, mode: str, options: Options, class_weight: ClassWeight) -> None:
        self._model, self._mode, self._options, self._class_weight = model, mode, options, class_weight
        self._function = keras_function(model, mode)
        self._step_spec = self._make_step_spec()

    def current(self) -> StepSpec:
        function = keras_function(self._model, self._mode)
        if function is not self._function:
            self._function = function
            self._step_spec = self._make_step_spec()
        return self._step_spec

    def warn_if_frozen_since(self) -> None:
        if self._trained not in (None, _trainable(self._model)):
            warnings.warn(
                "Layers were frozen or unfrozen after the model was last trained. As in Keras, that has no effect "
                "until you call model.compile again.",
                stacklevel=4,
            )

    def _make_step_spec(self) -> StepSpec:
        model, mode = self._model, self._mode
        options, step = _with_models_settings(self._options, model), getattr(model, f"{mode}_step")
        self._trained: list[int] | None = None
        if not _is_keras_own(self._function):
            warnings.warn(
                f"The model has a {mode}_function of its own, which tfpar cannot partition: every worker runs it on "
                f"the global batch. Override {mode}_step instead.",
                stacklevel=2,
            )
            options = dataclasses.replace(options, run_eagerly=True)
            return step_spec_for(model, mode, options, self._class_weight, _on_one_batch(self._function, mode))

        def noting_what_is_trained(data: object) -> object:
            result = step(data)
            self._trained = _trainable(model) if mode == "train" and not options.run_eagerly else None
            return result

        return step_spec_for(model, mode, options, self._class_weight, noting_what_is_trained)


def _with_models_settings(options: Options, model: keras.Model) -> Options:
    xla = "model" if options.xla == "auto" and model.jit_compile and not options.recompute else options.xla
    eager = bool(options.run_eagerly or model.run_eagerly or tf.config.functions_run_eagerly())
    steps = options.steps_per_call or (model.steps_per_execution if model.steps_per_execution > 1 else None)
    return dataclasses.replace(options, xla=xla, run_eagerly=eager, steps_per_call=steps)


def _trainable(model: keras.Model) -> list[int]:
    return list(map(id, model.trainable_weights))


def _is_keras_own(function: object) -> bool:
    """By its code, since a wrapper may have copied its name."""
    function = getattr(function, "python_function", function)
    while (module := getattr(function, "__globals__", {}).get("__name__", "")).startswith("tensorflow."):
        function = getattr(function, "__wrapped__", None)
    return bool(module.startswith("keras."))


def _on_one_batch(function: Step, mode: str) -> Step:
    if mode == "predict":
        return lambda data: function([data])
    return lambda data: function(iter(tf.data.Dataset.from_tensors(data)))


def _with_class_weights(step: Step, class_weight: Mapping[int, float]) -> Step:
    try:
        weights = {int(label): float(weight) for label, weight in class_weight.items()}
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"class_weight is {class_weight!r}. Pass a dict from class numbers to weights.") from None

    def weighted(data: object) -> object:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if sample_weight is not None or y is None or tf.nest.is_nested(y):
            raise ValueError("class_weight needs one array of targets and no sample weights. Use sample_weight alone.")
        if y.shape.rank is None:
            raise ValueError("class_weight needs targets whose number of axes is known. Use tf.ensure_shape on them.")
        labels = tf.cast(y, tf.float64 if y.dtype == tf.float64 else tf.float32)
        if labels.shape.rank >= 2:
            only, largest = labels[..., 0], tf.cast(tf.argmax(labels, -1), labels.dtype)
            labels = tf.where((labels.shape[-1] or tf.shape(labels)[-1]) == 1, only, largest)
        matches = tf.cast(tf.round(labels)[..., None] == list(map(float, weights)), keras.config.floatx())
        return step((x, y, tf.reduce_sum(matches * list(weights.values()), -1) + (1 - tf.reduce_sum(matches, -1))))

    return weighted
