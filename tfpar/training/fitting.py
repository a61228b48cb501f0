"""`fit`."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence

import keras

from tfpar.backends.job import communicator
from tfpar.checkpoints.saving import Checkpoints, require_folder
from tfpar.data.adapters.inputs import as_source
from tfpar.data.stream import Position
from tfpar.options import Auto, BatchNorm, Compression, Options, ShardMode, Xla, require_count
from tfpar.runtime.sessions import session
from tfpar.training import model_steps, models, overrides, porting, saving, trackers
from tfpar.training.callbacks import Callbacks, GivenCallbacks
from tfpar.training.epochs import Epochs, Resumption
from tfpar.training.inference import Validation
from tfpar.training.profiling import Profiler


@overrides.overridable
def fit(
    model: keras.Model,
    x: object = None,
    y: object = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: GivenCallbacks = None,
    validation_split: float = 0.0,
    validation_data: object = None,
    shuffle: bool | str = True,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: object = None,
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
    micro_batch_size: int | Auto | None = None,
    batch_norm: BatchNorm = "global",
    shares: Sequence[float] | Auto | None = None,
    shard: ShardMode | Sequence[str | keras.Layer] | None = None,
    run_eagerly: bool = False,
    xla: Xla = "auto",
    steps_per_call: int | None = None,
    compression: Compression | None = None,
) -> keras.callbacks.History:
    """`model.fit` on all replicas, with the result of one device.

    Every worker passes the same model and all of the data. The model is trained in place.

    Args:
        model: A compiled Keras model.
        x: The inputs as arrays, or global batches from a `tf.data.Dataset`, pipeline, PyDataset or iterator.
        y: The targets, if `x` holds arrays.
        batch_size: The rows of the global batch, over all replicas, if `x` holds arrays. By default 32.
        epochs: The number of the epoch after which training ends.
        verbose: 0 is silent, 1 and "auto" show a progress bar on the chief, and 2 a line for each epoch.
        callbacks: Keras callbacks. Those of Keras that write files or print progress run on the chief alone, as do
            MLflow's, W&B's and those from `tfpar.chief_only`.
        validation_split: The fraction of the arrays, taken from their end, to validate on.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or batches to validate on. It overrides `validation_split`.
        shuffle: Gives arrays and PyDatasets a new order in each epoch.
        class_weight: A weight in the loss for each class number.
        sample_weight: A weight in the loss for each row, if `x` holds arrays.
        initial_epoch: How many epochs earlier calls have trained.
        steps_per_epoch: Ends an epoch after this many batches. Data that never ends needs it.
        validation_steps: Ends a validation after this many batches.
        validation_batch_size: The global batch of validation arrays. By default `batch_size`.
        validation_freq: Validates after every so many epochs, or after the listed ones, counted from 1.
        checkpoint_dir: Saves checkpoints in this folder, and resumes from its newest one.
        checkpoint_every: Steps between checkpoints. By default, about a minute's.
        profile: Measures where the time goes, and puts the result in the History's `report`.
        recompute: Saves memory by computing activations again in the backward pass. True cuts the step into blocks;
            a list of layers, or of their names, makes those the blocks.
        micro_batch_size: Saves memory by running each batch shard in micro-batches of at most this many rows, with one
            update for all. "auto" finds the largest that fits. BatchNorm then normalises each micro-batch by itself.
        batch_norm: "global" normalises with the global batch's statistics. "local" uses each replica's own, which
            saves two all-reduces a layer, and gives another result than one device.
        shares: For devices of unequal speed: a number for each replica, in proportion to which it gets rows of each
            batch. "auto" measures their speeds. The result stays the same.
        shard: Saves memory by sharding large variables across replicas. "optimizer" shards the optimizer's state and
            the update (ZeRO). "all" also gathers each weight only while it is used (FSDP). A list of layers, or of
            their names, makes those tensor-parallel. The result stays the same.
        run_eagerly: Runs the step without tracing it, for debugging. Every worker then runs the global batch.
        xla: What XLA compiles: "model" (the entire step), "elementwise" (all but convolutions and large products),
            "optimizer" or "off". "auto" measures which is fastest.
        steps_per_call: Steps in one graph call. By default, as many as take about a third of a second.
        compression: "float16" or "bfloat16" halves what gradients take on the network, and rounds them.

    Returns:
        Keras's History, the same on every worker.
    """
    job = communicator()
    with session(job, "tfpar.fit"):
        models.require_model(model, "fit")
        porting.warn_of_another_horovod_job(job)
        options = Options(
            profile=profile,
            recompute=recompute,
            micro_batch_size=micro_batch_size,
            batch_norm=batch_norm,
            shares=shares,
            shard=shard,
            run_eagerly=run_eagerly,
            xla=xla,
            steps_per_call=steps_per_call,
            compression=compression,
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
        trackers.nest_runs(job)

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
            named = zip(("x", "y", "sample_weight"), keras.utils.unpack_x_y_sample_weight(held_out), strict=True)
            arguments = dict(named, batch_size=validation_batch_size or batch_size, steps=validation_steps)
            fewer = dataclasses.replace(options, steps_per_call=None, compression=None, profile=False, recompute=False)
            if options.shard == "optimizer":  # or every step would gather the same weights
                fewer = dataclasses.replace(fewer, shard=None)
            validation = Validation(job, model, arguments, fewer)
        agreed = {
            "epochs": (initial_epoch, epochs),
            "steps_per_epoch": steps_per_epoch,
            "validation": validation and (validation_steps, validation_freq),
            "class_weight": class_weight,
            "checkpointing": (bool(checkpoint_dir), checkpoint_every),
        }
        job.require_same("the arguments", agreed)
        driver = model_steps.driver_for(job, model, "train", options, class_weight)
        driver.prepare(source, needs_variables=bool(checkpoint_dir))
        stream.position.seed = models.agreed_seed(job, model, "train")
        length = steps_per_epoch or source.length
        source.restart()
        if validation and not validation.stream.source.runs_python:  # which Keras first runs after an epoch
            validation.prepare()
        hooks = Callbacks(job, model, callbacks, history=True, verbose=verbose, epochs=epochs, steps=length)
        checkpoints = Checkpoints(driver, checkpoint_dir, checkpoint_every, "fit") if checkpoint_dir else None
        resumption = None
        if checkpoints:
            deciding: dict[str, object] = {"shuffle": is_shuffled, "validation": bool(validation)}
            if validation:
                deciding["validation_steps"] = validation_steps
                deciding["validation_batch_size"] = validation.stream.source.batch_size
                deciding["validation_freq"] = _as_plain(validation_freq)
            resumption = Resumption(model, checkpoints, stream, validation, hooks, class_weight, deciding)
        profiler = Profiler(driver.runner) if profile else None
        with (
            contextlib.closing(stream),
            checkpoints.active(stream) if checkpoints else contextlib.nullcontext(),
            profiler.active() if profiler else contextlib.nullcontext(),
        ):
            training = Epochs(model, driver, stream, hooks, validation, validation_freq, resumption, profiler)
            training.run(initial_epoch, epochs)
        model.history.report = profiler and profiler.report()
        if profiler and verbose != 0 and job.is_chief:
            print(model.history.report, flush=True)
    return model.history


def _as_plain(frequency: int | Container[int]) -> object:
    """As a value that prints alike in every process."""
    if isinstance(frequency, Iterable):
        return sorted(map(int, frequency))
    return type(frequency).__name__ if isinstance(frequency, Container) else frequency
