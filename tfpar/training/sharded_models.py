"""`sharded`. Weights that are loaded in its block pass through memory a few rows at a time."""

import contextlib
import functools
import importlib
import importlib.util
import json
import mmap
from collections.abc import Iterator
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar.backends.job import communicator
from tfpar.runtime import memory
from tfpar.runtime.tracing import hooks
from tfpar.runtime.variables import creation, sharding
from tfpar.runtime.variables.inventory import storage
from tfpar.training import large_files

_FLOATS = {"F32": tf.float32, "F16": tf.float16, "BF16": tf.bfloat16}
_LEAST_TO_MAP = 2**20  # bytes


@contextlib.contextmanager
def sharded() -> Iterator[None]:
    """Shards every weight that is created in the `with` block, for a model that is too large for one device.

    Every worker runs the block. The weights start as they would on one device, or as keras-hub's `from_preset` loads
    them, and stay sharded: use the model through `fit`, `evaluate`, `predict`, `generate`, `Loop` and `save`. Eager
    code in the block gets a gathered copy of each weight that it uses. Vectors of under 4096 elements are replicated,
    and a job of one replica shards nothing.

    Raises:
        ValueError: The block neither created nor used a weight. Build the model in it, on a `keras.Input`.
    """
    job = communicator()
    if job.num_replicas == 1:
        yield
        return
    layers: dict[int, keras.Layer] = {}
    with job.together("tfpar.sharded"), creation.expecting_shards("tfpar.sharded()"), contextlib.ExitStack() as stack:

        def create(arguments: creation.Arguments, number: int) -> tf.Variable:
            if isinstance(owner := _private.variable_owner(), keras.Layer) and id(owner) not in layers:
                stack.enter_context(large_files.loading_by_rows(layers.setdefault(id(owner), owner)))
            return creation.initialized(job, arguments, number)

        if importlib.util.find_spec("safetensors"):
            opener = functools.partial(_Mapped, layers)
            stack.enter_context(hooks.wrapping(importlib.import_module("safetensors"), "safe_open", opener))
        with creation.creating(create), sharding.accessing(sharding.GATHERING):
            yield
    if job.backend.is_on_cpu:
        memory.return_unused()


class _Mapped(contextlib.ExitStack):
    """In the place of an open safetensors file, from which keras-hub converts a Hugging Face model.

    The library would copy each tensor, and keep all pages that it has read. Here a large tensor is a view of the file.
    """

    def __init__(self, layers: dict[int, keras.Layer], open_: hooks.Method, path: str, *args: object, **kwargs: object):
        super().__init__()
        self._file = self.enter_context(cast(Any, open_(path, *args, **kwargs)))  # which checks the header
        self._is_numpy = kwargs.get("framework", args[0] if args else None) in ("np", "numpy")
        with open(path, "rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._start = 8 + int.from_bytes(self._data[:8], "little")
        self._header = json.loads(self._data[8 : self._start])
        for variable in {id(each): each for layer in layers.values() for each in layer.weights}.values():
            if sharding.is_sharded(storage(variable)):
                self.enter_context(hooks.wrapping(variable, "assign", functools.partial(self._assign, variable)))

    def __getattr__(self, name: str) -> object:
        return getattr(self._file, name)

    def get_tensor(self, name: str) -> object:
        entry = self._header.get(name, {})
        if not self._is_numpy or entry.get("dtype") not in _FLOATS:
            return self._file.get_tensor(name)
        start, stop = (self._start + each for each in entry["data_offsets"])
        view = np.frombuffer(memoryview(self._data)[start:stop], _FLOATS[entry["dtype"]].as_numpy_dtype)
        return (view if view.nbytes >= _LEAST_TO_MAP else self._copied(view)).reshape(entry["shape"])

    def _assign(self, variable: keras.Variable, assign: hooks.Method, value: object) -> object:
        if not isinstance(value, np.ndarray) or value.shape != tuple(variable.shape):
            return assign(value)
        sharding.assign_rows(storage(variable), lambda start, stop: self._copied(value[start:stop]))
        return value

    def _copied(self, view: np.ndarray) -> np.ndarray:
        copy = np.array(view, order="C")
        self._data.madvise(mmap.MADV_DONTNEED)
        return copy
