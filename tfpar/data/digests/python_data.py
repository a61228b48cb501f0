"""Finds the examples that Python code holds, without running it."""

import collections
import dis
import functools
import inspect
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar.data.digests import contents

_DEEPEST = 12
_MOST_CHILDREN = 32  # a longer list is a column, and a larger dict an index or a cache
_LIBRARIES = frozenset({"numpy", "tfpar", *sys.stdlib_module_names})
_NO_DATA = (type, types.ModuleType, keras.Layer, keras.Optimizer, keras.callbacks.Callback)


def columns_of(owner: object, more_rows_than: int = 1, without: Iterable[object] = ()) -> list[np.ndarray]:
    """The arrays and lists of files that `owner` leads to, and the lists that are as long as those, such as labels.

    Left out are other lists, in which a program collects things as it runs, and permutations, which are an order.
    """
    walked = _walk(owner, _DEEPEST, {id(each): each for each in without})
    found = [(is_list, each) for is_list, each in walked if len(each) > more_rows_than]
    lengths = {len(each) for is_list, each in found if not is_list or contents.names_files(each)}
    return [each for _, each in found if len(each) in lengths and not _is_permutation(each)]


def code_of(owner: object) -> list[object]:
    """The user's functions that `owner` leads to: each one's bytecode, and the numbers and texts that it refers to."""
    seen: dict[int, object] = {}
    collections.deque(_walk(owner, _DEEPEST, seen), maxlen=0)
    own = [each for each in seen.values() if isinstance(each, types.FunctionType) and _is_own(each.__globals__)]
    return [(f.__code__.co_code, [*filter(_is_setting, (*f.__code__.co_consts, *_children(f)))]) for f in own]


def global_names(code: types.CodeType) -> Iterator[str]:
    """The global names that the code reads, also in the functions inside it."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from global_names(inner)


def _is_setting(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and os.sep not in value)


def _is_own(namespace: dict[str, object]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] not in (*_LIBRARIES, "tensorflow", "keras")


def _walk(value: object, depth: int, seen: dict[int, object]) -> Iterator[tuple[bool, np.ndarray]]:
    """Each column, and whether it was a list."""
    if not depth or id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, np.ndarray | tf.Tensor) and not tf.is_symbolic_tensor(value):
        if len(value.shape) and value.dtype not in ((tf.variant, tf.resource) if tf.is_tensor(value) else ()):
            array = np.asarray(value)
            yield from ((False, each) for each in ([array] if array.dtype.kind in "biufc" else _as_columns([*array])))
    elif isinstance(value, list | tuple) and (listed := _as_columns(value)):
        yield from ((not isinstance(value[0], np.ndarray), each) for each in listed)
    else:
        for child in _children(value):
            yield from _walk(child, depth - 1, seen)


def _children(value: object) -> list[object]:
    if isinstance(value, list | tuple | dict):
        return [*(value.values() if isinstance(value, Mapping) else value)] if len(value) <= _MOST_CHILDREN else []
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy") and hasattr(value, "items"):
        return [each.to_numpy() for _, each in value.items()] if hasattr(value, "columns") else [value.to_numpy()]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.GeneratorType) and (frame := value.gi_frame):
        return [*frame.f_locals.values(), *_globals(frame.f_code, frame.f_globals)]
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
        return [*cells, *(value.__defaults__ or ()), *_globals(value.__code__, value.__globals__)]
    home = type(value).__module__.partition(".")[0]
    if home in _LIBRARIES or isinstance(value, _NO_DATA):
        return []
    if home == "tensorflow" and not re.search("Generator|Func$", type(value).__name__):
        return []
    methods = [inspect.getattr_static(value, name, None) for name in ("__getitem__", "__iter__", "__call__")]
    return [*getattr(value, "__dict__", {}).values(), *methods]


def _is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def _globals(code: types.CodeType, values: dict[str, object]) -> list[object]:
    return [*map(values.get, global_names(code))] if _is_own(values) else []


def _as_columns(items: Sequence[object]) -> list[np.ndarray]:
    """A list as columns. There are none unless all items are of one plain kind, or are records of such items."""
    if texts := _all_of(items, (str, bytes, os.PathLike)):
        return [np.array([*map(_as_bytes, texts)], object)]
    if numbers := _all_of(items, (int, float, np.number, np.bool_)):
        return [np.array(numbers, np.float64)]
    if len(items) <= _MOST_CHILDREN:
        return []
    if (arrays := _all_of(items, (np.ndarray,))) and all(each.dtype.kind in "biufc" for each in arrays):
        return [np.array([contents.of_array(each).encode() for each in arrays], object)]
    if (records := _all_of(items, (list, tuple))) and len(set(map(len, records))) == 1:
        return [column for field in zip(*records, strict=True) for column in _as_columns(field)]
    return []


def _all_of(items: Sequence[object], kinds: tuple[type, ...]) -> Sequence[Any]:
    return items if all(isinstance(each, kinds) for each in items) else ()


def _as_bytes(text: str | bytes | os.PathLike[str]) -> bytes:
    return text.encode(errors="surrogatepass") if isinstance(text, str) else os.fsencode(text)


def _is_permutation(column: np.ndarray) -> bool:
    return column.ndim == 1 and column.dtype.kind in "iuf" and np.array_equal(np.sort(column), np.arange(len(column)))
