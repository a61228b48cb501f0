"""Saves models so that any number of workers may write the same path at once."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras

from tfpar.backends.communicator import Communicator
from tfpar.backends.joining import communicator
from tfpar.engine.inventory import Inventory
from tfpar.training import models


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
        if job.is_chief:
            _atomically(model, "save" if name.endswith(".keras") else "save_weights", name)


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
    path = Path(filepath).absolute()
    home = path.resolve().parent  # a rename stays on one disk, and the path may be a link
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=home) as private:
        result = write(model, os.path.join(private, path.name), *args, **kwargs)
        written = [file for file in Path(private).rglob("*") if file.is_file()]
        for file in sorted(written, key=lambda file: file.suffix == ".json"):  # an index comes after what it lists
            with open(file, "rb") as opened:
                os.fsync(opened.fileno())
            target = (path.parent / file.relative_to(private)).resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    return result
