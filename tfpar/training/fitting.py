"""`fit`."""

import contextlib
import os
from collections.abc import Container, Mapping, Sequence
from typing import Any

import keras

from tfpar.backends.joining import communicator
from tfpar.checkpoints.saving import Checkpoints, require_folder
from tfpar.data.inputs import as_source
from tfpar.data.source import require_count
from tfpar.data.stream import Position, Stream
from tfpar.engine.options import Options
from tfpar.engine.sessions import session
from tfpar.training import models
from tfpar.training.callbacks import Callbacks
from tfpar.training.epochs import Epochs
from tfpar.training.inference import Evaluation
from tfpar.training.profiling import Profiler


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
        options = Options(
            reduction, run_eagerly, xla, steps_per_call, compression, profile, recompute, micro_batch_size, batch_norm
        )
        require_folder(checkpoint_dir, checkpoint_every)
        require_count("epochs", epochs, least=0)
        require_count("initial_epoch", initial_epoch, least=0)
        if not isinstance(validation_freq, Container):
            require_count("validation_freq", validation_freq)

        data, held_out = models.pack(x, y, sample_weight), None
        if validation_data is not None:
            held_out = models.pack(*keras.utils.unpack_x_y_sample_weight(validation_data))
        elif validation_split:
            data, held_out = models.split_off(data, validation_split)
        # Keras's shuffle="batch" only reorders the rows within each batch, which changes no result.
        source = as_source(job, data, batch_size, steps_per_epoch, bool(shuffle) and shuffle != "batch")
        stream = Stream(source, steps_per_epoch, Position(passes=initial_epoch))
        validation = None
        if held_out is not None:
            source = as_source(job, held_out, validation_batch_size or batch_size, validation_steps, False)
            fewer = Options(reduction, run_eagerly, xla, micro_batch_size=micro_batch_size, batch_norm=batch_norm)
            validation = Evaluation(job, model, source, validation_steps, fewer)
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
        runner = models.runner_for(job, model, "train", options, class_weight)
        runner.prepare(stream.source, needs_variables=bool(checkpoint_dir))
        stream.position.seed = models.agreed_seed(job)
        if validation:
            validation.prepare()
        hooks = Callbacks(
            job, model, callbacks, history=True, verbose=verbose, epochs=epochs, steps=stream.epoch_length
        )
        checkpoints = checkpoint_dir and Checkpoints(runner, checkpoint_dir, checkpoint_every, "fit")
        profiler = Profiler(runner) if profile else None
        with (
            contextlib.closing(stream),
            checkpoints.active(stream) if checkpoints else contextlib.nullcontext(),
            profiler.active() if profiler else contextlib.nullcontext(),
        ):
            training = Epochs(model, runner, stream, hooks, validation, validation_freq, checkpoints or None, profiler)
            training.run(initial_epoch, epochs)
        model.history.report = profiler and profiler.report()
        if profiler and verbose != 0 and job.is_chief:
            print(model.history.report, flush=True)
    return model.history
