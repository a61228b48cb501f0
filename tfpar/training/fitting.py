"""`fit`."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import keras

from tfpar.backends.job import communicator
from tfpar.checkpoints.saving import Checkpoints, require_folder
from tfpar.data.adapters.inputs import as_source
from tfpar.data.stream import Position
from tfpar.options import Options, require_count
from tfpar.runtime.sessions import session
from tfpar.training import model_steps, models, overrides, porting, saving
from tfpar.training.callbacks import Callbacks
from tfpar.training.epochs import Epochs
from tfpar.training.inference import Validation
from tfpar.training.profiling import Profiler
from tfpar.training.resuming import Resumption


@overrides.overridable
def fit(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Mapping[Any, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Container[int] = 1,
    *,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    profile: bool = False,
    recompute: bool | Sequence[str | keras.Layer] = False,
    micro_batch_size: int | str | None = None,
    batch_norm: str = "global",
    shares: Sequence[float] | str | None = None,
    shard: str | Sequence[str | keras.Layer] | None = None,
    reduction: str = "mean",
    run_eagerly: bool = False,
    xla: str = "auto",
    steps_per_call: int | None = None,
    compression: str | None = None,
) -> keras.callbacks.History:
    """`model.fit` on all replicas, with the result of one device.

    Every worker passes the same model and all of the data. `batch_size`, and a dataset's batch, is the
    global batch. The model is trained in place. The keyword-only options are those of `tfpar.Loop`.
    With `profile`, the History has a `report`.
    """
    job = communicator()
    with session(job, "tfpar.fit"):
        models.require_model(model, "fit")
        porting.warn_of_another_horovod_job(job)
        options = Options(
            reduction,
            run_eagerly,
            xla,
            steps_per_call,
            compression,
            profile,
            recompute,
            micro_batch_size,
            batch_norm,
            shares,
            shard,
        )
        require_folder(checkpoint_dir, checkpoint_every)
        require_count("epochs", epochs, least=0)
        require_count("initial_epoch", initial_epoch, least=0)
        if not isinstance(validation_freq, Container):
            require_count("validation_freq", validation_freq)
        if (most := keras.config.max_epochs()) and most < epochs:
            warnings.warn(f"keras.config limits training to {most} epochs.", stacklevel=3)
            epochs = most
        saving.make_saves_atomic(job, [model])

        data, held_out = models.pack(x, y, sample_weight), validation_data
        if validation_data is None and validation_split:
            data, held_out = models.split_off(data, validation_split)
        steps_per_epoch = models.steps_like_keras(steps_per_epoch)
        # Keras's shuffle="batch" only reorders the rows within each batch, which changes no result.
        is_shuffled = bool(shuffle) and shuffle != "batch"
        source = as_source(job, data, batch_size, steps_per_epoch, is_shuffled)
        stream = models.stream_for(model, source, steps_per_epoch, Position(passes=initial_epoch))
        validation = None
        if held_out is not None:
            parts = zip(("x", "y", "sample_weight"), keras.utils.unpack_x_y_sample_weight(held_out), strict=True)
            arguments = dict(parts, batch_size=validation_batch_size or batch_size, steps=validation_steps)
            fewer = dataclasses.replace(options, steps_per_call=None, compression=None, profile=False, recompute=False)
            if options.shard == "optimizer":  # or every step would gather the same weights
                fewer = dataclasses.replace(fewer, shard=None)
            validation = Validation(job, model, arguments, fewer)
        job.require_same(
            "the arguments",
            {
                "epochs": (initial_epoch, epochs),
                "steps_per_epoch": steps_per_epoch,
                "validation": validation and (validation_steps, validation_freq),
                "class_weight": class_weight,
                "checkpointing": (bool(checkpoint_dir), checkpoint_every),
            },
        )
        runner = model_steps.runner_for(job, model, "train", options, class_weight)
        runner.prepare(source, needs_variables=bool(checkpoint_dir))
        stream.position.seed = models.agreed_seed(job, model, "train")
        length = steps_per_epoch or source.length
        source.restart()
        if validation and not validation.stream.source.runs_python:  # which Keras first runs after an epoch
            validation.prepare()
        hooks = Callbacks(job, model, callbacks, history=True, verbose=verbose, epochs=epochs, steps=length)
        checkpoints = Checkpoints(runner, checkpoint_dir, checkpoint_every, "fit") if checkpoint_dir else None
        resumption = None
        if checkpoints:
            deciding: dict[str, object] = {"shuffle": is_shuffled, "validation": bool(validation)}
            if validation:
                deciding |= {
                    "validation_steps": validation_steps,
                    "validation_batch_size": validation.stream.source.batch_size,
                }
                deciding["validation_freq"] = _as_plain(validation_freq)
            resumption = Resumption(model, runner, checkpoints, stream, validation, hooks, class_weight, deciding)
        profiler = Profiler(runner) if profile else None
        with (
            contextlib.closing(stream),
            checkpoints.active(stream) if checkpoints else contextlib.nullcontext(),
            profiler.active() if profiler else contextlib.nullcontext(),
        ):
            training = Epochs(model, runner, stream, hooks, validation, validation_freq, resumption, profiler)
            training.run(initial_epoch, epochs)
        model.history.report = profiler and profiler.report()
        if profiler and verbose != 0 and job.is_chief:
            print(model.history.report, flush=True)
    return model.history


def _as_plain(frequency: int | Container[int]) -> object:
    """In a form that prints alike in every process."""
    if isinstance(frequency, Iterable):
        return sorted(map(int, frequency))
    return type(frequency).__name__ if isinstance(frequency, Container) else frequency
