"""Makes a job one run of an experiment tracker: the chief logs, and the other workers do not."""

import atexit
import contextlib
import inspect
import sys
import types
import warnings
from collections.abc import Callable
from typing import TypeVar

import keras
import tensorflow as tf
from keras.callbacks import Callback

from tfpar.backends.communicator import Communicator
from tfpar.backends.job import communicator
from tfpar.data.adapters import inspection
from tfpar.runtime.tracing.hooks import Method

AnyCallback = TypeVar("AnyCallback", bound=Callback)
_MARK = "_tfpar_chief_only"
_PACKAGES = ("mlflow.", "wandb.")
# The callbacks that only log numbers, each with its setting that makes it do so after batches too.
_LOGGERS = {"MlflowCallback": "log_every_n_steps", "WandbMetricsLogger": "logging_batch_wise"}
_PARENT_RUN = "mlflow.parentRunId"


def chief_only(callback: AnyCallback) -> AnyCallback:
    """Makes a callback run once for the job, on the chief. Keras's writers, MLflow's and W&B's callbacks do so anyway.

    If it stops the training, sets the learning rate or adds to an epoch's logs, that reaches all workers.

    Args:
        callback: A Keras callback that calls nothing of tfpar, since the other workers would not join in.

    Returns:
        The same callback, to put in `callbacks`.
    """
    if not isinstance(callback, Callback):
        raise TypeError(f"tfpar.chief_only takes one Keras callback, not {callback!r:.80}. Call it on each instance.")
    setattr(callback, _MARK, True)
    return callback


def is_chief_only(callback: Callback) -> bool:
    return getattr(callback, _MARK, False) is True


def is_a_trackers(callback: Callback) -> bool:
    return any(kind.__module__.startswith(_PACKAGES) for kind in type(callback).__mro__)


def only_logs_numbers(callback: Callback) -> bool:
    return type(callback).__module__.startswith(_PACKAGES) and type(callback).__name__ in _LOGGERS


def ignores_batches(callback: Callback) -> bool:
    return only_logs_numbers(callback) and not getattr(callback, _LOGGERS[type(callback).__name__], True)


def nest_runs(job: Communicator) -> None:
    """A script that opens an MLflow run does so on every worker. The others' runs go under the chief's."""
    mlflow = sys.modules.get("mlflow")
    run = mlflow.active_run() if mlflow else None
    chiefs, *_ = job.exchange("the tracker's run", run and run.info.run_id)
    if mlflow and run and chiefs not in (None, run.info.run_id):
        mlflow.set_tag(_PARENT_RUN, chiefs)
        client = mlflow.MlflowClient()

        @atexit.register
        def delete_if_empty() -> None:
            with contextlib.suppress(mlflow.MlflowException):  # the run then stays
                own, whole = client.get_run(run.info.run_id), client.get_run(chiefs)
                has_own = own.data.metrics or own.outputs.model_outputs or client.list_artifacts(run.info.run_id)
                if not has_own and own.data.params.items() <= whole.data.params.items():
                    client.delete_run(run.info.run_id)


def autologged(name: str, call: Method, model: keras.Model, /, *args: object, **kwargs: object) -> object:
    """`call(model, ...)`. On the chief, what MLflow's `autolog` has put around Keras's method runs around it."""
    method = getattr(keras.Model, name)
    if not _is_mlflows(method) or not communicator().is_chief:
        return call(model, *args, **kwargs)
    originals: dict[int, object] = {}

    def for_mlflow(data: object) -> object:
        """It reads a dataset, which would move a seeded shuffle on, and only on the chief."""
        if not isinstance(data, tf.data.Dataset) or (twin := inspection.with_seeds(data, 1, seeded_too=True)) is data:
            return data
        twin.batch_size, originals[id(twin)] = inspection.facts(data)["batch size"], data
        return twin

    def inner(model: keras.Model, *args: object, **kwargs: object) -> object:
        given = {key: originals.get(id(each), each) for key, each in kwargs.items()}
        return call(model, *(originals.get(id(each), each) for each in args), **given)

    given = {key: for_mlflow(each) for key, each in kwargs.items()}
    return _around(method, inner)(model, *map(for_mlflow, args), **given)


def _is_mlflows(method: object) -> bool:
    return bool(getattr(method, "__globals__", {}).get("__name__", "").startswith("mlflow."))


def _around(method: Callable[..., object], inner: Method) -> Method:
    """A copy of MLflow's wrapper that holds `inner` in the place of Keras's method. MLflow offers no other way in."""
    if not _is_mlflows(method):
        inner.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]  # for the parameters that it logs
        return inner
    cells = list(method.__closure__ or ())
    for place, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # an empty cell
            if inspect.isfunction(held := cell.cell_contents) and inspect.unwrap(held) is inspect.unwrap(method):
                cells[place] = types.CellType(_around(held, inner))
    if all(new is old for new, old in zip(cells, method.__closure__ or (), strict=True)):
        warnings.warn("This version of MLflow's autolog logs nothing under tfpar. Pass its callback.", stacklevel=2)
        return inner
    return types.FunctionType(method.__code__, method.__globals__, closure=tuple(cells))
