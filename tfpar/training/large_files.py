"""Writes and reads Keras's ordinary files for a sharded model.

Keras saves and loads the model. Where it is known only to pass a weight to or from the file, the weight moves a few
rows at a time. Any other code, such as the merge of LoRA's factors, gets a gathered copy of each weight that it uses.
"""

import contextlib
import functools
import inspect
import io
import os
import shutil
import types
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends.communicator import Communicator
from tfpar.checkpoints.files import start_of
from tfpar.runtime.tracing import hooks
from tfpar.runtime.variables import creation, row_blocks, sharding
from tfpar.runtime.variables.inventory import Inventory, storage

_WEIGHTS = "model.weights.h5"
_REQUEST = "the next weight to save"
# Like the base classes, these do nothing with a store but set its entries, or assign them to variables.
_PLAIN_LAYERS = (keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding, keras.layers.Conv2D)
_VALUELESS = sharding.Access(lambda variable: tf.zeros(variable.shape, variable.dtype), lambda variable, value: None)
Owner: TypeAlias = keras.Layer | keras.Optimizer
Fill: TypeAlias = Callable[..., None]  # takes a sharded variable and its `rows`


def sharded_variables(model: keras.Model) -> list[tf.Variable]:
    return [entry.variable for entry in Inventory([model]).entries if sharding.is_sharded(entry.variable)]


def write(job: Communicator, model: keras.Model, path: Path | None, method: str) -> None:
    """Only the chief has a `path`, and runs Keras's `method`. The others send or take each weight that it asks for."""
    requests = _Requests(job, sharded_variables(model))
    if path is None:
        requests.serve()
        return
    is_overridden = not getattr(type(model), method).__module__.startswith(("keras.", "keras_hub."))
    folder = path.with_name("unzipped") if method == "save" and not is_overridden else None
    access = sharding.Access(requests.read, requests.write)
    with (
        sharding.accessing(
            access if is_overridden or method == "save_lora_weights" else access._replace(read=sharding.refuse)
        ),
        _hooked(model, "save", access, functools.partial(_save_by_rows, requests)),
    ):
        if folder:
            keras.saving.save_model(model, folder, zipped=False)
        else:
            getattr(type(model), method)(model, str(path))
    requests.end()
    if folder:
        with zipfile.ZipFile(path, "w") as archive:
            for file in sorted(each for each in folder.rglob("*") if each.is_file()):
                archive.write(file, file.relative_to(folder))
        shutil.rmtree(folder)


def is_writing() -> bool:
    """Whether this is within Keras's code in `write`."""
    return isinstance(getattr(sharding.current_access().write, "__self__", None), _Requests)


def read(
    job: Communicator | None, path: Path, custom_objects: object = None, compile: bool = True, safe_mode: bool = True
) -> keras.Model:
    """Without a job, the variables that would be sharded get no values."""
    access = sharding.GATHERING if job else _VALUELESS
    with contextlib.ExitStack() as stack:
        archive, file = stack.enter_context(zipfile.ZipFile(path)), stack.enter_context(open(path, "rb"))
        if not {_WEIGHTS, "config.json"} <= set(archive.namelist()) or (job and job.is_chief and archive.testzip()):
            raise ValueError(f"{path} is damaged, or is no Keras model. Write it again with tfpar.save.")
        with (
            creation.expecting_shards("tfpar.load") if job else contextlib.nullcontext(),
            creation.creating(functools.partial(creation.unread, job)),
            sharding.accessing(access),
        ):
            model = _private.model_from_config(archive.read("config.json"), custom_objects, compile, safe_mode)
        member = archive.getinfo(_WEIGHTS)
        weights: object = archive
        if member.compress_type == zipfile.ZIP_STORED:
            weights = types.SimpleNamespace(open=lambda *_: _Member(file, member))
        has_assets = any(name.startswith("assets/") for name in archive.namelist())
        fill = functools.partial(sharding.fill, job, axis=None) if job else None
        with _hooked(model, "load", access, functools.partial(_load_by_rows, fill)):
            _private.load_weights(model, weights, archive if has_assets else None)
    if job:  # a weight that the file lacks has another random value on each worker until it has memory
        sharding.give_memory(job, map(storage, model.weights))
    return model


def loading_by_rows(layer: keras.Layer) -> hooks.Hook:
    """In the block, `load_weights` reads this layer's sharded weights a few rows at a time."""

    def load(method: hooks.Method, store: _private.FileStore) -> None:
        if _private.is_file_store(store):
            _load_by_rows(sharding.assign_rows, layer, method, store)
        else:
            method(store)

    is_plain = _is_plain(layer, "load_own_variables")
    return hooks.wrapping(layer, "load_own_variables", load) if is_plain else contextlib.nullcontext()


def _is_plain(owner: Owner, name: str) -> bool:
    plain = [getattr(kind, name, None) for kind in (keras.Layer, keras.Optimizer, *_PLAIN_LAYERS)]
    method = getattr(inspect.unwrap(getattr(owner, name), stop=inspect.ismethod), "__func__", False)
    return name.endswith("_own_variables") and method in plain


@contextlib.contextmanager
def _hooked(model: keras.Model, verb: str, access: sharding.Access, by_rows: hooks.Method) -> Iterator[None]:
    """Only the save or load methods get `access`: Keras also evaluates every property, in its search for layers."""

    def call(owner: Owner, is_plain: bool, method: hooks.Method, *args: object, **kwargs: object) -> object:
        with sharding.accessing(access):
            if is_plain and args and _private.is_file_store(args[0]):
                return by_rows(owner, method, *args)
            return method(*args, **kwargs)

    inventory, own, assets = Inventory([model]), f"{verb}_own_variables", f"{verb}_assets"
    with contextlib.ExitStack() as stack:
        for owner in (*inventory.layers, *inventory.optimizers):
            for name in filter(functools.partial(hasattr, owner), (own, assets)):
                is_plain = _is_plain(owner, name)
                stack.enter_context(hooks.wrapping(owner, name, functools.partial(call, owner, is_plain)))
        yield


class _Requests:
    """The chief announces each use of a sharded variable, so that the other workers can join in."""

    def __init__(self, job: Communicator, variables: list[tf.Variable]) -> None:
        self._job, self._variables = job, variables
        self._numbers = {id(each): number for number, each in enumerate(variables)}

    def blocks(self, variable: tf.Variable) -> Iterator[row_blocks.Block]:
        self._ask(variable, is_write=False)
        return sharding.blocks(self._job, variable)

    def read(self, variable: tf.Variable) -> tf.Tensor:
        return row_blocks.joined(variable, self.blocks(variable))

    def write(self, variable: tf.Variable, value: tf.Tensor | tf.Variable) -> None:
        gathered = self.read(value) if sharding.is_sharded(value) else value
        self._ask(variable, is_write=True)
        sharding.scatter(variable, gathered)

    def end(self) -> None:
        self._job.exchange(_REQUEST, None)

    def serve(self) -> None:
        while request := self._job.exchange(_REQUEST, None)[0]:
            number, is_write = request
            if is_write:
                sharding.scatter(self._variables[number], None)
            else:
                for _ in sharding.blocks(self._job, self._variables[number]):
                    pass

    def _ask(self, variable: tf.Variable, is_write: bool) -> None:
        if id(variable) not in self._numbers:  # it belongs to another model
            sharding.refuse(variable)
        self._job.exchange(_REQUEST, (self._numbers[id(variable)], is_write))


class _Writing:
    """A store that writes a sharded variable by rows."""

    def __init__(self, store: _private.FileStore, requests: _Requests) -> None:
        self._store, self._requests = store, requests

    def __setitem__(self, key: str, value: object) -> None:
        if not sharding.is_sharded(variable := storage(value)):
            self._store[key] = value
            return
        dataset = _private.new_dataset(self._store, key, variable.shape.as_list(), variable.dtype.as_numpy_dtype)
        for start, block in self._requests.blocks(variable):
            dataset[start : start + len(block)] = block.view(dataset.dtype)


def _save_by_rows(requests: _Requests, owner: Owner, save: hooks.Method, store: _private.FileStore) -> None:
    with contextlib.ExitStack() as stack:
        for variable in _sharded(owner) if isinstance(owner, keras.Optimizer) else ():  # it stores variable.numpy()
            stack.enter_context(hooks.wrapping(variable, "numpy", lambda _, variable=variable: variable))
        save(_Writing(store, requests))


class _Member(io.RawIOBase):
    """An uncompressed member of the open zip `file`. To seek in one, Python 3.11 would read all that comes before."""

    def __init__(self, file: io.BufferedReader, member: zipfile.ZipInfo) -> None:
        self._file, self._start, self._size, self._position = file, start_of(member, file), member.file_size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer).cast("B")[: max(0, self._size - self._position)])
        self._position += count
        return count


class _Unread:
    """An array in the file. A sharded variable takes its own rows of it, and any other takes all."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self.shape = dataset, dataset.shape
        self.dtype = np.dtype(tf.bfloat16.as_numpy_dtype if dataset.attrs.get("dtype") == "bfloat16" else dataset.dtype)

    def rows(self, start: int, stop: int) -> np.ndarray:
        return self._dataset[start:stop].view(self.dtype)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.rows(0, self.shape[0]), dtype)


class _Reading:
    """A store that leaves the arrays of some shapes unread."""

    def __init__(self, store: _private.FileStore, shapes: set[tuple[int, ...]]) -> None:
        self._store, self._shapes, self.keys = store, shapes, store.keys

    def __getitem__(self, key: str) -> np.ndarray | _Unread:
        dataset = _private.stored_dataset(self._store, key)
        return _Unread(dataset) if dataset.shape in self._shapes else self._store[key]


def _load_by_rows(fill: Fill | None, owner: Owner, load: hooks.Method, store: _private.FileStore) -> None:
    """Without `fill`, the sharded variables get no values."""
    with contextlib.ExitStack() as stack:
        for variable in (variables := _sharded(owner)):
            stack.enter_context(hooks.wrapping(variable, "assign", functools.partial(_assign, fill, variable)))
        load(_Reading(store, {tuple(each.shape) for each in variables}))


def _assign(fill: Fill | None, variable: keras.Variable, assign: hooks.Method, value: object) -> None:
    if fill and isinstance(value, _Unread) and value.shape == tuple(variable.shape):
        fill(storage(variable), rows=value.rows)
    elif fill:
        assign(value)


def _sharded(owner: Owner) -> list[keras.Variable]:
    return list({id(each): each for each in owner.variables if sharding.is_sharded(storage(each))}.values())
