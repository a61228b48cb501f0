"""Writes and reads an ordinary `.keras` file for a model in parts, a few rows of a weight at a time."""

import contextlib
import functools
import shutil
import types
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from tfpar import _archives, _private
from tfpar.backends.communicator import Communicator
from tfpar.engine import creation, hooks, parts
from tfpar.engine.inventory import Inventory, storage

_WEIGHTS = "model.weights.h5"
_MARK = 0x7466706172  # with a variable's number, what Keras is given to write in its place


def variables_in_parts(model: keras.Model) -> list[tf.Variable]:
    return [entry.variable for entry in Inventory([model]).entries if parts.is_in_parts(entry.variable)]


def write(job: Communicator, model: keras.Model, path: Path | None) -> None:
    """Only the chief has a `path`. Keras writes the file with marks for the variables, which are then replaced."""
    variables = variables_in_parts(model)
    folder = path.with_name("unzipped") if path and path.suffix == ".keras" else None
    with contextlib.ExitStack() as stack:
        datasets: dict[int, list[h5py.Dataset]] = {}
        if path:
            _save_with_marks(model, variables, path, folder)
            datasets = _replace_marks(
                stack.enter_context(h5py.File(folder / _WEIGHTS if folder else path, "r+")), variables
            )
        for number in job.broadcast(list(datasets)):
            for start, block in parts.blocks(job, variables[number]):
                for dataset in datasets.get(number, ()):
                    dataset[start : start + len(block)] = block.view(dataset.dtype)
    if path and folder:
        with zipfile.ZipFile(path, "w") as archive:
            for file in sorted(each for each in folder.rglob("*") if each.is_file()):
                archive.write(file, file.relative_to(folder))
        shutil.rmtree(folder)


def _save_with_marks(model: keras.Model, variables: list[tf.Variable], path: Path, folder: Path | None) -> None:
    with contextlib.ExitStack() as stack:
        for number, variable in enumerate(variables):
            stack.enter_context(hooks.wrapping(variable, "numpy", lambda _, number=number: np.array([[_MARK, number]])))
        if folder:
            keras.saving.save_model(model, folder, zipped=False)
        else:
            type(model).save_weights(model, path)


def _replace_marks(file: h5py.File, variables: list[tf.Variable]) -> dict[int, list[h5py.Dataset]]:
    found: list[Any] = []
    file.visititems(lambda _, item: found.append(item))
    datasets: dict[int, list[h5py.Dataset]] = {}
    for item in found:
        if (
            isinstance(item, h5py.Dataset)
            and item.size == 2
            and item.dtype.kind in "if"
            and np.isclose(item[()], _MARK).any()
        ):
            name, number = item.name, int(item[()].flat[1])
            if item.shape != (1, 2) or item.dtype != np.int64:
                raise ValueError(
                    f"The layer behind {name} changes a weight as it saves it, which needs the whole of it."
                )
            del file[name]
            dtype = variables[number].dtype
            dataset = file.create_dataset(
                name, variables[number].shape.as_list(), "V2" if dtype == tf.bfloat16 else dtype.name
            )
            dataset.attrs.update({"dtype": "bfloat16"} if dtype == tf.bfloat16 else {})  # as Keras notes it
            datasets.setdefault(number, []).append(dataset)
    return datasets


class _Unread:
    """An array in the file. A variable in parts takes its own rows of it, and anything else reads all."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self.shape = dataset, dataset.shape
        self.dtype = np.dtype(tf.bfloat16.as_numpy_dtype if dataset.attrs.get("dtype") == "bfloat16" else dataset.dtype)

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._dataset[start:stop].view(self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.rows(0, self.shape[0]), dtype)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(np.asarray(self), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


def read(
    job: Communicator | None, path: Path, custom_objects: Any = None, compile: bool = True, safe_mode: bool = True
) -> keras.Model:
    """Without a job, the variables that would be in parts get no values."""
    with contextlib.ExitStack() as stack:
        archive, file = stack.enter_context(zipfile.ZipFile(path)), stack.enter_context(open(path, "rb"))
        if not {_WEIGHTS, "config.json"} <= set(archive.namelist()) or (job and job.is_chief and archive.testzip()):
            raise ValueError(f"{path} is damaged, or is no Keras model. Write it again with tfpar.save.")
        with creation.creating(functools.partial(creation.unread, job)):
            model = _private.model_from_config(archive.read("config.json"), custom_objects, compile, safe_mode)
        inventory = Inventory([model])
        variables = {id(each): each for owner in (*inventory.layers, *inventory.optimizers) for each in owner.variables}
        in_parts = [each for each in variables.values() if parts.is_in_parts(storage(each))]
        for variable in in_parts:
            stack.enter_context(hooks.wrapping(variable, "assign", functools.partial(_assign, job, variable)))
        shapes, member = {tuple(each.shape) for each in in_parts}, archive.getinfo(_WEIGHTS)
        weights: Any = archive
        if member.compress_type == zipfile.ZIP_STORED:
            weights = types.SimpleNamespace(open=lambda *_: _archives.Member(file, member))
        has_assets = any(name.startswith("assets/") for name in archive.namelist())
        _private.load_weights(
            model,
            weights,
            archive if has_assets else None,
            lambda each: _Unread(each) if each.shape in shapes else None,
        )
    return model


def _assign(job: Communicator | None, variable: keras.Variable, assign: Any, value: Any) -> None:
    if job and isinstance(value, _Unread) and value.shape == tuple(variable.shape):
        parts.fill(job, storage(variable), None, value.rows)
    elif job:
        assign(value)
