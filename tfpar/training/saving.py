"""Saves and loads models, so that any number of workers may use the same path at once."""

import contextlib
import functools
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfpar._digests import repr_digest
from tfpar.backends.communicator import Communicator
from tfpar.backends.joining import communicator
from tfpar.engine.inventory import Inventory
from tfpar.storage import copies, paths
from tfpar.training import large_files, models


def save(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Writes the chief's model to a `.keras` file, or its weights to a `.weights.h5` file, whole or not at all.

    Every worker calls it, and returns once the file is there. Missing folders are made. The path may be an s3:// or
    gs:// URL.
    """
    job = communicator()
    with job.together("tfpar.save"):
        models.require_model(model, "save", compiled=False)
        name = os.path.expanduser(paths.as_text(path))
        if not name.endswith((".keras", ".weights.h5")):
            raise ValueError(f"The path is {name!r}. End it with .keras, or with .weights.h5 for the weights alone.")
        write = functools.partial(getattr(type(model), "save" if name.endswith(".keras") else "save_weights"), model)
        in_parts = large_files.variables_in_parts(model)
        if not in_parts and _only_keras_writes(name):
            if job.is_chief:
                write(name)
            return
        target = paths.as_path(name)
        with _private_folder(target) if job.is_chief else contextlib.nullcontext() as private:
            if in_parts:
                large_files.write(job, model, Path(private, target.name) if private else None)
            elif private:
                write(os.path.join(private, target.name))


def _only_keras_writes(name: str) -> bool:
    """TensorFlow has clients of its own for some stores."""
    is_known = name.partition("://")[0] in tf.io.gfile.get_registered_schemes()
    return paths.is_url(name) and is_known and not paths.has_client(name)


def load(
    path: str | os.PathLike[str],
    shard: bool = False,
    *,
    custom_objects: dict[str, Any] | None = None,
    compile: bool = True,
    safe_mode: bool = True,
) -> keras.Model:
    """Reads a `.keras` file on every worker. The keyword-only arguments are those of `keras.saving.load_model`.

    With `shard`, each replica reads only its parts of the weights, and the model is as if built in `tfpar.sharded()`.
    """
    job = communicator()
    with job.together("tfpar.load"):
        if shard not in (True, False):
            raise ValueError(f"shard is {shard!r}. Pass True to read the model in parts, and choose how in tfpar.fit.")
        file = copies.local(path).absolute()
        if not file.exists():
            raise FileNotFoundError(f"There is no {path}. Every worker needs the file, on a shared disk or as a copy.")
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{path} is not a whole .keras file. Write one with tfpar.save(model, 'model.keras').")
        with zipfile.ZipFile(file) as archive:
            digest = repr_digest([each.CRC for each in archive.infolist()])
        if len(set(job.exchange("the file", digest))) > 1:
            raise ValueError(f"{path} is not the same file on every worker. Copy the chief's to the other hosts.")
        if shard and job.num_replicas > 1:
            return large_files.read(job, file, custom_objects, compile, safe_mode)
        return keras.saving.load_model(file, custom_objects, compile, safe_mode)


def make_saves_atomic(job: Communicator, roots: Iterable[Any]) -> None:
    """For scripts that call `model.save` on every worker, on one, or on some. None waits for another."""
    for model in Inventory(roots).layers if job.num_workers > 1 else ():
        for method in ("save", "save_weights") * isinstance(model, keras.Model):
            vars(model).setdefault(method, functools.partial(_atomically, model, method))


def _atomically(
    model: keras.Model, method: str, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any
) -> Any:
    """Saves into a private folder, and renames each file that Keras has written there."""
    write: Callable[..., Any] = getattr(model.__class__, method)
    args = args if overwrite and not args else (overwrite, *args)
    is_local = isinstance(filepath, str | os.PathLike) and "://" not in os.fspath(filepath)
    if not is_local or (not overwrite and os.path.exists(filepath)):  # Keras then asks what to do
        return write(model, filepath, *args, **kwargs)
    with _private_folder(Path(filepath)) as private:
        return write(model, os.path.join(private, Path(filepath).name), *args, **kwargs)


@contextlib.contextmanager
def _private_folder(path: Path) -> Iterator[str]:
    """What the block writes there is then moved or copied beside `path`."""
    path = path.absolute()
    home = path.resolve().parent  # a rename stays on one disk, and the path may be a link
    paths.make_folder(home)
    renames = paths.can_rename(home)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=home if renames else None) as private:
        yield private
        written = [file for file in Path(private).rglob("*") if file.is_file()]
        for file in sorted(written, key=lambda file: file.suffix == ".json"):  # an index comes after what it lists
            target = (path.parent / file.relative_to(private).as_posix()).resolve()
            paths.make_folder(target.parent)
            with open(file, "rb") as opened:
                if renames:
                    os.fsync(opened.fileno())
                    file.replace(target)
                else:
                    with paths.writing(target) as copy:
                        shutil.copyfileobj(opened, copy)
