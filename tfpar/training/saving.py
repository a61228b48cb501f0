"""Saves and loads models, so that any number of workers may use the same path at once."""

import contextlib
import functools
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfpar._digests import repr_digest
from tfpar.backends.communicator import Communicator
from tfpar.backends.job import communicator
from tfpar.runtime.variables.inventory import Inventory
from tfpar.storage import copies, outputs, paths
from tfpar.training import large_files, models

_WRITERS = ("save", "save_weights", "save_lora_weights", "save_to_preset")  # the last two are keras-hub's


def save(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Writes the chief's model to a file, completely or not at all.

    Every worker calls it, and returns once the file is there. A sharded model is written a few rows at a time.

    Args:
        model: A Keras model, sharded or not.
        path: Ends in `.keras`, or in `.weights.h5` for the weights alone. For a keras-hub model it may end in
            `.lora.h5` for LoRA's factors, or name a folder for a preset. It may be an s3:// or gs:// URL. Missing
            folders are made.
    """
    job = communicator()
    with job.together("tfpar.save"):
        models.require_model(model, "save", compiled=False)
        name = os.path.expanduser(paths.as_text(path))
        model, method = _writer(model, name)
        write = functools.partial(getattr(type(model), method), model)
        sharded = large_files.sharded_variables(model)
        if not sharded and _only_keras_writes(name):
            if job.is_chief:
                write(name)
            return
        target = paths.as_path(path if paths.is_url(path) else name)
        with outputs.drafting(target) if job.is_chief else contextlib.nullcontext() as draft:
            if sharded:
                large_files.write(job, model, draft, method)
            elif draft:
                write(str(draft))


def _writer(model: keras.Model, name: str) -> tuple[keras.Model, str]:
    """The model, or the part of it, whose method writes such a file; and that method's name."""
    if name.endswith(".lora.h5") and hasattr(owner := getattr(model, "backbone", None) or model, "save_lora_weights"):
        return owner, "save_lora_weights"
    if name.endswith((".keras", ".weights.h5")):
        return model, "save" if name.endswith(".keras") else "save_weights"
    if hasattr(model, "save_to_preset") and not name.endswith((".h5", ".hdf5", ".json")):
        return model, "save_to_preset"
    raise ValueError(f"The path is {name!r}. End it with .keras, or with .weights.h5 for the weights alone.")


def _only_keras_writes(name: str) -> bool:
    """TensorFlow has clients of its own for some stores."""
    is_known = name.partition("://")[0] in tf.io.gfile.get_registered_schemes()
    return paths.is_url(name) and is_known and not paths.has_client(name)


def load(
    path: str | os.PathLike[str],
    shard: bool = False,
    *,
    custom_objects: dict[str, object] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> keras.Model:
    """Reads a `.keras` file on every worker, and returns the model.

    Args:
        path: The file, or its s3:// or gs:// URL. Every worker needs it, on a shared disk or as a copy.
        shard: Whether each replica reads only its shards of the weights, as if they were built in `tfpar.sharded()`.
        custom_objects: Your own classes and functions that the model uses, by name.
        compile: Whether to restore the optimizer, loss and metrics.
        safe_mode: Whether to refuse a file that holds Python code, such as a `Lambda` layer's.

    Raises:
        FileNotFoundError: The file is missing.
        ValueError: The file is damaged, or differs between workers.
    """
    job = communicator()
    with job.together("tfpar.load"):
        if shard not in (True, False):
            raise ValueError(f"shard is {shard!r}. Pass True to load the model sharded, and choose how in tfpar.fit.")
        file = copies.local(path).absolute()
        digest = _digest(file, path)
        if len(set(job.exchange("the file", digest))) > 1:
            raise ValueError(f"{path} is not the same file on every worker. Copy the chief's to the other hosts.")
        if shard and job.num_replicas > 1:
            return large_files.read(job, file, custom_objects, compile, safe_mode)
        return keras.saving.load_model(file, custom_objects, compile, safe_mode)


def _digest(file: Path, given: object) -> int:
    problem: Exception
    try:
        with paths.reading(file) as opened, zipfile.ZipFile(opened) as archive:
            return repr_digest([each.CRC for each in archive.infolist()])
    except FileNotFoundError:
        problem = FileNotFoundError(f"There is no {given}. Every worker needs the file, on a shared disk or as a copy.")
    except (zipfile.BadZipFile, IsADirectoryError):
        problem = ValueError(f"{given} is not a whole .keras file. Write one with tfpar.save(model, 'model.keras').")
    if (spare := outputs.spare_of(file)).exists():
        problem = type(problem)(f"The last save to {given} was cut short. Load {spare}, which has that model.")
    raise problem


def make_saves_atomic(job: Communicator, roots: Iterable[object]) -> None:
    """For scripts that call `model.save` on every worker, on one, or on some. None waits for another."""
    for model in Inventory(roots).layers if job.num_workers > 1 else ():
        for method in filter(functools.partial(hasattr, model), _WRITERS if isinstance(model, keras.Model) else ()):
            writer = _save_preset if method == "save_to_preset" else _atomically
            vars(model).setdefault(method, functools.partial(writer, model, method))


def _save_preset(
    model: keras.Model, method: str, preset_dir: str | os.PathLike[str], *args: object, **kwargs: object
) -> None:
    """Every worker must call it for a sharded model, unless the chief is saving that already."""
    if large_files.sharded_variables(model) and not large_files.is_writing():
        save(model, preset_dir)
        return
    with outputs.drafting(Path(preset_dir)) as draft:
        getattr(model.__class__, method)(model, str(draft), *args, **kwargs)


def _atomically(
    model: keras.Model, method: str, filepath: Any, overwrite: bool = True, *args: object, **kwargs: object
) -> object:
    """Saves into a private folder, and renames each file that Keras has written there."""
    write = getattr(model.__class__, method)
    args = args if overwrite and not args else (overwrite, *args)
    is_local = isinstance(filepath, str | os.PathLike) and "://" not in os.fspath(filepath)
    if not is_local or (not overwrite and Path(filepath).exists()):  # Keras then asks what to do
        return write(model, filepath, *args, **kwargs)
    with outputs.drafting(Path(filepath)) as draft:
        return write(model, str(draft), *args, **kwargs)
