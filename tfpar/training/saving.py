"""Saves and loads models, so that any number of workers may use the same path at once."""

import contextlib
import functools
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import keras

from tfpar._digests import repr_digest
from tfpar.backends.communicator import Communicator
from tfpar.backends.joining import communicator
from tfpar.engine.inventory import Inventory
from tfpar.training import large_files, models


def save(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Writes the chief's model to a `.keras` file, or its weights to a `.weights.h5` file, whole or not at all.

    Every worker calls it, and returns once the file is there. Missing folders are made.
    """
    job = communicator()
    with job.together("tfpar.save"):
        models.require_model(model, "save", compiled=False)
        name = os.path.expanduser(path)
        if not name.endswith((".keras", ".weights.h5")):
            raise ValueError(f"The path is {name!r}. End it with .keras, or with .weights.h5 for the weights alone.")
        if large_files.variables_in_parts(model):
            with _private_folder(Path(name)) if job.is_chief else contextlib.nullcontext() as private:
                large_files.write(job, model, Path(private, Path(name).name) if private else None)
        elif job.is_chief:
            _atomically(model, "save" if name.endswith(".keras") else "save_weights", name)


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
        file = Path(path).expanduser().absolute()
        if not file.exists():
            raise FileNotFoundError(f"There is no {file}. Every worker needs the file, on a shared disk or as a copy.")
        if not zipfile.is_zipfile(file):
            raise ValueError(f"{file} is not a whole .keras file. Write one with tfpar.save(model, 'model.keras').")
        with zipfile.ZipFile(file) as archive:
            digest = repr_digest([each.CRC for each in archive.infolist()])
        if len(set(job.exchange("the file", digest))) > 1:
            raise ValueError(f"{file} is not the same file on every worker. Copy the chief's to the other hosts.")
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
    """What the block writes there is then moved beside `path`."""
    path = path.absolute()
    home = path.resolve().parent  # a rename stays on one disk, and the path may be a link
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=home) as private:
        yield private
        written = [file for file in Path(private).rglob("*") if file.is_file()]
        for file in sorted(written, key=lambda file: file.suffix == ".json"):  # an index comes after what it lists
            with open(file, "rb") as opened:
                os.fsync(opened.fileno())
            target = (path.parent / file.relative_to(private)).resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
