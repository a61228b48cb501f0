"""`evaluate` and `predict`."""

import contextlib
import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends.communicator import Communicator
from tfpar.backends.job import communicator
from tfpar.data.adapters.inputs import as_source
from tfpar.data.source import NO_BATCHES, Source
from tfpar.data.stream import Position
from tfpar.options import Options, Xla
from tfpar.runtime.driver import Observer, Observers
from tfpar.runtime.runner import Runner
from tfpar.runtime.sessions import session
from tfpar.runtime.variables import sharding
from tfpar.training import model_steps, models, overrides, saving
from tfpar.training.callbacks import BatchHooks, Callbacks, GivenCallbacks, Logs, chiefs_logs


@overrides.overridable
def evaluate(
    model: keras.Model,
    x: object = None,
    y: object = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: object = None,
    steps: int | None = None,
    callbacks: GivenCallbacks = None,
    return_dict: bool = False,
    *,
    run_eagerly: bool = False,
    xla: Xla = "auto",
) -> Any:
    """`model.evaluate` on all replicas. Every worker returns the result for all of the data.

    Args:
        model: A compiled Keras model.
        x: The inputs as arrays, or global batches from a `tf.data.Dataset`, pipeline, PyDataset or iterator.
        y: The targets, if `x` holds arrays.
        batch_size: The rows of the global batch, over all replicas, if `x` holds arrays. By default 32.
        verbose: 0 is silent, 1 and "auto" show a progress bar on the chief, and 2 one line at the end.
        sample_weight: A weight for each row, if `x` holds arrays.
        steps: Stops after this many batches. Data that never ends needs it.
        callbacks: Keras callbacks. Those of Keras that write files or print progress run on the chief alone.
        return_dict: Returns the loss and metrics by name. Otherwise they come as a list, and a lone loss as a number.
        run_eagerly: Runs the step without tracing it, for debugging. Every worker then runs the global batch.
        xla: What XLA compiles: "model" (the entire step), "elementwise" (all but convolutions and large products) or
            "off". "auto" measures which is fastest.
    """
    job = communicator()
    with session(job, "tfpar.evaluate"):
        models.require_model(model, "evaluate")
        saving.make_saves_atomic(job, [model])
        source = as_source(job, models.pack(x, y, sample_weight), batch_size, steps, shuffle=False)
        evaluation = Evaluation(job, model, source, steps, Options(run_eagerly=run_eagerly, xla=xla))
        evaluation.prepare()
        length = evaluation.stream.epoch_length
        logs = evaluation.run(Callbacks(job, model, callbacks, verbose=verbose, epochs=1, steps=length), planned=None)
    return logs if return_dict else _private.logs_as_list(model, logs)


@overrides.overridable
def predict(
    model: keras.Model,
    x: object,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    steps: int | None = None,
    callbacks: GivenCallbacks = None,
    *,
    run_eagerly: bool = False,
) -> Any:
    """`model.predict` on all replicas. Every worker returns all of the outputs, in the order of `x`.

    Args:
        model: A Keras model. It need not be compiled.
        x: The inputs as arrays, or global batches from a `tf.data.Dataset`, pipeline, PyDataset or iterator.
        batch_size: The rows of the global batch, over all replicas, if `x` holds arrays. By default 32.
        verbose: 0 is silent, 1 and "auto" show a progress bar on the chief, and 2 one line at the end.
        steps: Stops after this many batches. Data that never ends needs it.
        callbacks: Keras callbacks. Those of Keras that write files or print progress run on the chief alone.
        run_eagerly: Runs the step without tracing it, for debugging. Every worker then runs the global batch.
    """
    job = communicator()
    with session(job, "tfpar.predict"):
        models.require_model(model, "predict", compiled=False)
        source = as_source(job, models.pack(x, None, None), batch_size, steps, shuffle=False, ordered=True)
        saving.make_saves_atomic(job, [model])
        stream = models.stream_for(model, source, models.steps_like_keras(steps), Position())
        driver = model_steps.driver_for(job, model, "predict", Options(run_eagerly=run_eagerly))
        driver.prepare(source)
        stream.position.seed = models.agreed_seed(job, model, "predict")
        hooks = Callbacks(job, model, callbacks, verbose=verbose, epochs=1, steps=stream.epoch_length)
        model.stop_predicting = False
        hooks.list.on_predict_begin()
        with contextlib.closing(stream):
            batches = driver.run(
                stream, BatchHooks(hooks, driver.runner, model, "predict"), driver.expected_calls()
            ).outputs
        hooks.list.on_predict_end()
        if not batches:
            raise ValueError(NO_BATCHES)
    return tf.nest.map_structure(_joined, *batches)


class Evaluation:
    """A model's test step on some data: all of `evaluate`, and the validation in `fit`."""

    def __init__(
        self, job: Communicator, model: keras.Model, source: Source, steps: int | None, options: Options
    ) -> None:
        self._job, self._model = job, model
        self.stream = models.stream_for(model, source, models.steps_like_keras(steps), Position())
        self._driver = model_steps.driver_for(job, model, "test", options)
        self._is_prepared = False

    def prepare(self) -> None:
        if not self._is_prepared:
            self._driver.prepare(self.stream.source)
            self.stream.position.seed = self.stream.position.seed or models.agreed_seed(self._job, self._model, "test")
        self._is_prepared = True

    def run(self, callbacks: Callbacks, planned: int | None, observer: Observer | None = None) -> Logs:
        """`planned` is the number of evaluations that follow, if that is known."""
        model, runner = self._model, self._driver.runner
        planned = self._driver.expected_calls() if planned is None else planned
        self.prepare()
        self.stream.source.restart()
        model.stop_evaluating = False
        callbacks.list.on_test_begin()
        model.reset_metrics()
        try:
            observer = Observers(BatchHooks(callbacks, runner, model, "test"), observer)
            totals = self._driver.run(self.stream, observer, planned)
        finally:
            self.stream.close()
            self.stream.position.offset = 0  # each evaluation starts at the first batch
        if not totals.steps:
            raise ValueError("The data to evaluate on has no batches. A generator can be read only once.")
        logs = final_logs(model, runner, totals.logs)
        callbacks.list.on_test_end(logs)
        return logs


class Validation(Evaluation):
    """Keras's `fit` validates through the model's own `evaluate`, and hands that the `arguments`."""

    def __init__(self, job: Communicator, model: keras.Model, arguments: dict[str, Any], options: Options) -> None:
        self._arguments = arguments
        data = models.pack(arguments["x"], arguments["y"], arguments["sample_weight"])
        source = as_source(job, data, arguments["batch_size"], arguments["steps"], shuffle=False)
        super().__init__(job, model, source, arguments["steps"], options)

    def run(self, callbacks: Callbacks, planned: int | None, observer: Observer | None = None) -> Logs:
        model, run = self._model, super().run
        if not overrides.is_overridden(model, "evaluate"):
            return run(callbacks, planned, observer)

        def inner(*args: Any, **kwargs: Any) -> object:
            if not kwargs.pop(_private.CACHED_VALIDATION_FLAG, False):
                return evaluate(model, *args, **kwargs)
            logs = run(callbacks, planned, observer)
            given = inspect.signature(evaluate).bind(model, *args, **kwargs).arguments
            return logs if given.get("return_dict") else _private.logs_as_list(model, logs)

        more = {"callbacks": callbacks.list, "return_dict": True, _private.CACHED_VALIDATION_FLAG: True}
        return dict(overrides.run(model, "evaluate", inner, (), self._arguments | more, has_options=False))


def final_logs(model: keras.Model, runner: Runner, latest: object) -> Logs:
    """As in Keras: the model's metrics, or what the last step returned if that is something else.

    They are the chief's, which alone runs the step's Python calls, and so alone has a metric's state in Python.
    """
    job, logs = runner.job, {}
    if job.is_chief or not runner.has_lasting_effects:
        with sharding.accessing(sharding.GATHERING):
            results = model.get_metrics_result()
        logs = _as_python(results if set(results) == runner.returned_names else latest)
    return chiefs_logs(job, logs)


def _as_python(logs: Any) -> Logs:
    result: Logs = {}
    for name, value in logs.items():
        if isinstance(value, dict):
            result |= _as_python(value)
        else:
            result[name] = value = np.asarray(value) if isinstance(value, tf.Tensor) else value
            with contextlib.suppress(TypeError, ValueError):
                result[name] = float(value)
    return result


def _joined(*batches: tf.Tensor) -> object:
    """Joins outputs along their rows. As in Keras, batches of different widths give a ragged tensor."""
    if batches[0] is None:
        return None
    if isinstance(batches[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(batches), expand_nonconcat_dims=True)
    if any(isinstance(batch, tf.RaggedTensor) for batch in batches):
        return tf.concat(list(batches), 0)
    arrays = [np.asarray(batch) for batch in batches]
    if arrays[0].ndim == 0:
        return arrays[0] if len(arrays) == 1 else np.stack(arrays)
    varying = [axis for axis in range(1, arrays[0].ndim) if len({array.shape[axis] for array in arrays}) > 1]
    if varying:
        return tf.concat([tf.RaggedTensor.from_tensor(array, ragged_rank=varying[-1]) for array in arrays], 0)
    return np.concatenate(arrays)
