"""Digests of losses, functions and settings that are equal in every process that runs the same program."""

import functools
import inspect
import numbers
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar._digests import repr_digest
from tfpar.data.batch_shards import checksum
from tfpar.data.digests.python_data import global_names

# Bytecode and Keras's attributes change with these, so digests are compared only where they are equal.
VERSIONS = f"Python {sys.version_info.major}.{sys.version_info.minor}, Keras {keras.__version__}"
_LIBRARIES = ("keras", "tensorflow", "numpy", "tfpar", *sys.stdlib_module_names)
_DEEPEST = 8
_NO_SETTINGS = ("self", "name", "seed")  # a seed, like an initializer, only decides how a run starts


def digest(value: object) -> int:
    """Covers plain data, losses, regularizers, and functions with the values that they refer to. Names are ignored."""
    return repr_digest(_described(value, _DEEPEST))


def of_losses(layers: list[keras.Layer]) -> int:
    """A digest of the losses and regularizers of these layers and models."""
    found: list[object] = []
    for layer in layers:
        found += [(name, each) for name, each in vars(layer).items() if name.endswith("_regularizer") and each]
        if isinstance(layer, keras.Model) and layer.compiled:
            loss = keras.tree.map_structure(lambda x: keras.losses.get(x) if isinstance(x, str) else x, layer.loss)
            found.append((loss, (layer.get_compile_config() or {}).get("loss_weights"), type(layer).compute_loss))
    return digest(found)


def settings(owner: object, depth: int = 2) -> dict[str, str]:
    """The arguments that a layer, optimizer or metric has kept, as text. A function's digest is under a key with a
    slash. They are read from attributes, since `get_config` need not exist, and may be slow or run the user's code.
    """
    attributes, found = getattr(owner, "__dict__", {}), dict[str, str]()
    for name, is_keras_own in _parameters(type(owner)).items():
        value = attributes.get(name, attributes.get(f"_{name}", ...))
        if isinstance(value, str):
            found |= {name: value} if is_keras_own else {}  # the user's may be a path
        elif all(each is None or isinstance(each, numbers.Number) for each in _items(value)):
            found[name] = str(value) if not isinstance(value, list) else str(tuple(value))
        elif inspect.isroutine(value) and _is_of_a_library(value):
            found[name] = value.__name__
        elif inspect.isroutine(value) or isinstance(value, functools.partial):
            found |= {name: "a function", f"{name}/{VERSIONS}": str(digest(value))}
        elif depth and callable(value) and not isinstance(value, type | keras.Layer | keras.Metric):
            found[name] = type(value).__name__  # such as a schedule or a constraint
            found |= {f"{name}.{inner}": each for inner, each in settings(value, depth - 1).items()}
    return found | ({"dtype": owner.dtype_policy.name} if isinstance(owner, keras.Layer) else {})


def _items(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) and len(value) <= _DEEPEST else [value]


def _parameters(kind: type) -> dict[str, bool]:
    """The constructor parameters of a class and its bases, each with whether Keras defines it."""
    found: dict[str, bool] = {}
    for base in kind.__mro__:
        if code := getattr(inspect.unwrap(vars(base).get("__init__", object)), "__code__", None):
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            found |= dict.fromkeys(names, base.__module__.startswith("keras."))
    return {name: each for name, each in found.items() if name not in _NO_SETTINGS and "initializer" not in name}


def _is_of_a_library(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def _described(value: Any, depth: int) -> object:
    def inner(each: object) -> object:
        return _described(each, depth - 1)

    if value is None or isinstance(value, str | bytes | numbers.Number):
        return value
    if not depth:
        return None
    if isinstance(value, np.ndarray | tf.Tensor) and not tf.is_symbolic_tensor(value):
        return checksum(value)
    if isinstance(value, Mapping):
        return sorted(repr((inner(key), inner(each))) for key, each in value.items())
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, frozenset):
        return sorted(repr(inner(each)) for each in value)
    if isinstance(value, functools.partial):
        return inner((value.func, value.args, value.keywords))
    if isinstance(value, types.CodeType):
        return _described((value.co_code, value.co_names, value.co_consts), _DEEPEST)
    if inspect.isroutine(value) or hasattr(value, "python_function"):
        function = inspect.unwrap(getattr(value, "__func__", value))
        if not inspect.isfunction(function) or _is_of_a_library(function):
            return getattr(function, "__name__", None)
        return inner((function.__code__, function.__defaults__, function.__kwdefaults__, [*_referred_to(function)]))
    if callable(value) and not isinstance(value, type | keras.Layer | keras.Metric):  # such as a Loss
        settings = {name: each for name, each in getattr(value, "__dict__", {}).items() if name != "name"}
        return type(value).__name__, inner(getattr(type(value), "call", type(value).__call__)), inner(settings)
    return None


def _referred_to(function: types.FunctionType) -> Iterator[object]:
    """Its globals and closure, except lists and dicts, in which a program collects things as it runs."""
    values = [function.__globals__.get(name) for name in global_names(function.__code__)]
    cells = function.__closure__ or ()
    values += [cell.cell_contents for cell in cells if cell != types.CellType()]
    return (each for each in values if not isinstance(each, list | dict))
