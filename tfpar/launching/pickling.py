"""Carries values between a caller and its workers: cloudpickle, with source code and TensorFlow's objects."""

import builtins
import contextlib
import dataclasses
import importlib
import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle


@dataclasses.dataclass(frozen=True)
class Packed:
    data: bytes
    definitions: list[object]  # the classes and functions that went by value, because no import gives them
    left_behind: list[object]  # what cannot leave this process; None is in its place
    models: list[object]


def pack(value: object, known: Sequence[object] = (), then: Callable[[Packed], object] | None = None) -> Packed:
    """`known` are definitions that the receiver has sent, and that it gets back as its own.

    With `then`, the receiver gets `then(packed)` in the place of `value`.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, known)
    packed = Packed(b"", pickler.definitions, pickler.left_behind, pickler.keras.models if pickler.keras else [])
    pickler.dump([(id, (value,))])
    while pickler.keras and (steps := pickler.keras.next_steps()):
        pickler.dump(steps)
    pickler.dump([(_add_sources, (pickler.sources,))])
    pickler.dump(None)
    pickler.dump(then(packed) if then else value)  # what is in the pickler's memo is only referred to
    return dataclasses.replace(packed, data=file.getvalue())


def unpack(data: bytes, known: Sequence[object] = ()) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            is_lookup = (module, name) == (__name__, _known_definition.__name__)
            return known.__getitem__ if is_lookup else super().find_class(module, name)

    unpickler = Unpickler(io.BytesIO(data))
    for steps in iter(unpickler.load, None):
        for function, arguments in steps:
            function(*arguments)
    return unpickler.load()


def variables_of(definitions: Sequence[object]) -> Iterator[tuple[str, object]]:
    """The globals and closed-over variables that these functions may use, by name."""
    for function in (each for each in definitions if isinstance(each, types.FunctionType)):
        yield from ((name, function.__globals__[name]) for name in _names(function.__code__, function.__globals__))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                yield name, cell.cell_contents


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, known: Sequence[object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._known = {id(each): index for index, each in enumerate(known)}
        self.definitions: list[object] = []
        self.left_behind: list[object] = []
        self.sources: dict[str, list[str]] = {}
        self.keras: Any = None
        if "tensorflow" in sys.modules:
            self.keras = importlib.import_module("tfpar.launching.keras_objects").Reducer()

    def reducer_override(self, value: object) -> Any:
        if id(value) in self._known:
            return _known_definition, (self._known[id(value)],)
        if isinstance(value, type | types.FunctionType):
            return self._reduce_definition(value)
        if isinstance(value, types.CodeType):  # cloudpickle drops its file's name, and a notebook's cell is in no file
            self.sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if self.keras and (reduced := self.keras.reduce(value)) is not NotImplemented:
            return reduced or self._leave(value)
        try:
            reducer = self.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except MemoryError:
            raise
        except Exception:  # each library refuses with a type of its own
            return self._leave(value)
        if isinstance(value, BaseException) and not isinstance(type(value).__reduce__, types.FunctionType):
            return _exception, (type(value), reduced[1]), *reduced[2:]
        return reduced

    def _reduce_definition(self, definition: object) -> object:
        reduced = super().reducer_override(definition)
        if reduced is not NotImplemented:
            self.definitions.append(definition)
        return reduced

    def _leave(self, value: object) -> object:
        self.left_behind.append(value)
        return type(None), ()


def _known_definition(index: int) -> object:
    raise pickle.UnpicklingError("Only `unpack` can read this pickle.")


def _exception(kind: type[BaseException], arguments: tuple[object, ...]) -> BaseException:
    """Pickle would call the class with the message, which an `__init__` with other parameters refuses."""
    error = kind.__new__(kind, *arguments)
    built_in: Any = next(base for base in kind.__mro__ if vars(builtins).get(base.__name__) is base)
    built_in.__init__(error, *arguments)
    return error


def _add_sources(sources: dict[str, list[str]]) -> None:
    """Tracebacks and AutoGraph read them."""
    for name, lines in sources.items():
        if lines and linecache.getlines(name) != lines:
            linecache.cache[name] = sum(map(len, lines)), None, lines, name


def _names(code: types.CodeType, among: dict[str, object]) -> Iterator[str]:
    yield from (name for name in code.co_names if name in among)
    for inner in (each for each in code.co_consts if isinstance(each, types.CodeType)):
        yield from _names(inner, among)
