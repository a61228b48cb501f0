"""`evaluate` and `predict`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends.job import Job
from tfpar.backends.joining import init
from tfpar.data.inputs import as_source
from tfpar.data.shares import Layout
from tfpar.data.source import NO_BATCHES, Source
from tfpar.data.stream import Position, Stream
from tfpar.engine.logs import Tally
from tfpar.engine.observers import Observer, Observers
from tfpar.engine.options import Options
from tfpar.engine.runner import Runner
from tfpar.engine.sessions import session
from tfpar.training import models
from tfpar.training.callbacks import BatchHooks, Callbacks

_BATCHES_PER_GATHER = 32


def evaluate(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
    *,
    reduction: str = "mean",
    run_eagerly: bool = False,
    xla: str = "auto",
) -> Any:
    """`model.evaluate` on all replicas. Every worker returns the result for all of the data.

    The keyword-only options are those of `tfpar.Loop`.
    """
    job = init()
    with session(job, "tfpar.evaluate"):
        models.require_model(model, "evaluate")
        source = as_source(job, models.pack(x, y, sample_weight), batch_size, steps, shuffle=False)
        evaluation = Evaluation(job, model, source, steps, Options(reduction, run_eagerly, xla))
        evaluation.prepare()
        length = evaluation.stream.epoch_length
        logs = evaluation.run(Callbacks(job, model, callbacks, verbose=verbose, epochs=1, steps=length), planned=0)
    return logs if return_dict else _private.logs_as_list(model, logs)


def predict(
    model: keras.Model,
    x: Any,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    steps: int | None = None,
    callbacks: Any = None,
    *,
    run_eagerly: bool = False,
) -> Any:
    """`model.predict` on all replicas. Every worker returns all of the outputs, in the order of `x`."""
    job = init()
    with session(job, "tfpar.predict"):
        models.require_model(model, "predict", compiled=False)
        source = as_source(job, models.pack(x, None, None), batch_size, steps, shuffle=False, ordered=True)
        stream = Stream(source, steps, Position(models.agreed_seed(job)))
        runner = models.runner_for(job, model, "predict", Options(run_eagerly=run_eagerly))
        runner.prepare(source)
        hooks = Callbacks(job, model, callbacks, verbose=verbose, epochs=1, steps=stream.epoch_length)
        model.stop_predicting = False
        hooks.list.on_predict_begin()
        runner.state.agree()
        try:
            batches = _predict_batches(runner, stream, hooks)
        finally:
            stream.close()
        hooks.list.on_predict_end()
        if not batches:
            raise ValueError(NO_BATCHES)
    return tf.nest.map_structure(_joined, *batches)


class Evaluation:
    """A model's test step on some data: all of `evaluate`, and the validation in `fit`."""

    def __init__(self, job: Job, model: keras.Model, source: Source, steps: int | None, options: Options) -> None:
        self._job, self._model = job, model
        self.stream = Stream(source, steps, Position(models.agreed_seed(job)))
        self._runner = models.runner_for(job, model, "test", options)

    def prepare(self) -> None:
        self._runner.prepare(self.stream.source)

    def run(self, callbacks: Callbacks, planned: int, observer: Observer | None = None) -> dict[str, Any]:
        model, runner = self._model, self._runner
        model.stop_evaluating = False
        callbacks.list.on_test_begin()
        model.reset_metrics()
        try:
            tally = runner.run(self.stream, Observers(BatchHooks(callbacks, runner, model, "test"), observer), planned)
        finally:
            self.stream.close()
            self.stream.position.offset = 0  # each evaluation starts at the first batch
        if not tally.steps:
            raise ValueError("The data to evaluate on has no batches. A generator can be read only once.")
        logs = final_logs(model, runner, tally)
        callbacks.list.on_test_end(logs)
        return logs


def final_logs(model: keras.Model, runner: Runner, tally: Tally) -> dict[str, Any]:
    """As in Keras: the model's metrics, or what the last step returned if that is something else."""
    latest, results = runner.latest(tally), model.get_metrics_result()
    return _as_python(results if set(results) == runner.returned_names else latest)


def _as_python(logs: dict[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for name, value in logs.items():
        if isinstance(value, dict):
            result |= _as_python(value)
        elif value is not None:
            result[name] = float(value) if np.ndim(value) == 0 else value
    return result


def _predict_batches(runner: Runner, stream: Stream, hooks: Callbacks) -> list[Any]:
    job, cursor = runner.job, stream.begin_epoch()
    stride = 1 if hooks.every_batch("predict") else _BATCHES_PER_GATHER
    batches: list[Any] = []
    while not hooks.stopped("predict") and stream.steps_left(len(batches)) != 0 and cursor.fill():
        hooks.list.on_predict_batch_begin(len(batches))
        own: list[list[Any]] = []
        while len(own) < stride and stream.steps_left(len(batches) + len(own)) != 0 and cursor.fill():
            values, rows = runner.outputs(cursor)
            own.append([value for value, replica in zip(values, Layout.of(job).local, strict=True) if rows[replica]])
            stream.position.offset += 1
        for parts in zip(*job._exchange("predictions", own), strict=True):
            batches.append(tf.nest.map_structure(_joined, *(value for worker in parts for value in worker)))
        with hooks.deciding(runner, "predict"):
            hooks.list.on_predict_batch_end(len(batches) - 1, {"outputs": batches[-1]})
    stream.end_epoch(len(batches), hooks.stopped("predict"))
    return batches


def _joined(*parts: Any) -> Any:
    """Joins outputs along their rows. As in Keras, batches of different widths give a ragged tensor."""
    if parts[0] is None:
        return None
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
    if any(isinstance(part, tf.RaggedTensor) for part in parts):
        return tf.concat(list(parts), 0)
    arrays = [np.asarray(part) for part in parts]
    if arrays[0].ndim == 0:
        return arrays[0] if len(arrays) == 1 else np.stack(arrays)
    varying = [axis for axis in range(1, arrays[0].ndim) if len({array.shape[axis] for array in arrays}) > 1]
    if varying:
        return tf.concat([tf.RaggedTensor.from_tensor(array, ragged_rank=varying[-1]) for array in arrays], 0)
    return np.concatenate(arrays)
