"""Opens the model that `tfpar plan` or `tfpar explain` was given, and makes up batches and a step for it."""

import difflib
import inspect
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar.errors import SetupError
from tfpar.training import large_files
from tfpar.training.loop import Loop


def load(name: str, with_values: bool = True) -> keras.Model:
    """A .keras file, in safe mode, or a keras.applications model without its weights.

    Without values, a file's weights take no memory, and the model can only be traced.
    """
    known = {key.lower(): each for key, each in vars(keras.applications).items() if inspect.isfunction(each)}
    path = Path(name).absolute()  # so that Keras takes no name for an address to download from
    if not path.is_file():
        if name.lower() in known:
            return known[name.lower()](weights=None)
        nearest = [known[key].__name__ for key in difflib.get_close_matches(name.lower(), known)]
        hint = f"Did you mean {' or '.join(nearest)}?" if nearest else "Save one with model.save('model.keras')."
        raise SetupError(f"{name!r} is neither a file nor a keras.applications model. {hint}")
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise SetupError(
            f"{name} is not a complete .keras file, the only format with a safe mode. Save the model again with "
            "model.save('model.keras')."
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # about the optimizer's values, which do not matter here
            return keras.saving.load_model(path, safe_mode=True) if with_values else large_files.read(None, path)
    except Exception as error:  # Keras raises many types for a file that it cannot rebuild
        cause = str(error).strip().splitlines()[0][:300] if str(error).strip() else type(error).__name__
        raise SetupError(
            f"{name} does not load in Keras's safe mode, which runs no code from a file: {cause}\n"
            "Save a model of Keras's own layers, or load it yourself for tfpar.explain or tfpar.fit(..., profile=True)."
        ) from error


def example(model: keras.Model, open_lengths: Sequence[int]) -> object:
    """One row of input. `open_lengths` fills the axes that the model leaves open; the last one repeats."""
    lengths = list(open_lengths)

    def length(known: int | None) -> int:
        if known is None and not lengths:
            raise SetupError("The model's input has an axis of any length. Give it, as in --lengths 224 224.")
        return known or (lengths.pop(0) if len(lengths) > 1 else lengths[0])

    def row(tensor: keras.KerasTensor) -> np.ndarray:
        shape = [1, *map(length, tensor.shape[1:])]
        if tensor.dtype == "string":
            return np.full(shape, "a", object)
        values = np.random.default_rng(0).random(shape)
        return (values if "float" in tensor.dtype else np.ones(shape)).astype(tensor.dtype)

    if not getattr(model, "inputs", None):
        raise SetupError("The model does not say what input it takes. Start it with keras.Input, and save it again.")
    return keras.tree.map_structure(row, model.inputs[0] if isinstance(model, keras.Sequential) else model.input)


def repeated(row: object, rows: int) -> object:
    """`rows` copies of an example, which take no memory."""
    return keras.tree.map_structure(lambda each: np.broadcast_to(each, (rows, *each.shape[1:])), row)


def optimizer_for(model: keras.Model) -> keras.Optimizer:
    return getattr(model, "optimizer", None) or keras.optimizers.Adam()


def stand_in_loop(model: keras.Model, optimizer: keras.Optimizer, **options: Any) -> Loop:
    """A file does not tell what the targets look like, so the loss is the mean square of the outputs."""

    def step(batch: object) -> None:
        with tf.GradientTape() as tape:
            outputs = [each for each in tf.nest.flatten(model(batch, training=True)) if each.dtype.is_floating]
            loss = sum(tf.reduce_mean(tf.square(tf.cast(each, tf.float32))) for each in outputs)
            loss = optimizer.scale_loss(loss + sum(tf.reduce_sum(each) for each in model.losses))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return Loop(step, [model, optimizer], **options)
