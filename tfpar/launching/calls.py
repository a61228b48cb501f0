"""The two messages of a launch: the caller sends a `Call`, and each worker sends back an `Outcome`."""

import dataclasses
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from tfpar.launching import pickling
from tfpar.launching.global_state import KerasSettings

CALL_FILE, GENERATORS_FILE = "call", "generators"
IMPORTING = "TFPAR_IMPORTING_THE_FUNCTION"  # an environment variable, set while a worker unpacks the call


def outcome_file(rank: int) -> str:
    return f"outcome-{rank}"


@dataclasses.dataclass(frozen=True)
class Call:
    function: Callable[..., object]
    arguments: tuple[object, ...]
    settings: KerasSettings | None
    known: list[object]  # the caller's classes and registered functions; they come back as themselves
    models: list[Any]
    command_line: Sequence[str] = ()  # the arguments of the caller's program


@dataclasses.dataclass(frozen=True)
class Outcome:
    value: bytes  # packed: the result, or the exception
    traceback: str | None = None  # of the exception
    left_behind: Sequence[str] = ()  # the types of what the result could not bring
    dropped_models: Sequence[str] = ()  # the names of the caller's that were trained, and are not in the result


def pack(function: Callable[..., object], arguments: Sequence[object]) -> tuple[bytes, list[object]]:
    """The call, and its `known` definitions."""
    settings, arguments = KerasSettings.read(), tuple(arguments)
    command_line = [] if "ipykernel" in sys.modules else sys.argv[1:]  # a kernel's are not the notebook's

    def as_call(packed: pickling.Packed) -> Call:
        registered = list(settings.registered.values()) if settings else []
        classes = [each for each in packed.definitions if isinstance(each, type)]
        return Call(function, arguments, settings, [*classes, *registered], list(packed.models), command_line)

    packed = pickling.pack((function, arguments, settings), then=as_call)
    if packed.left_behind:
        raise pickle.PicklingError(_why_not(packed, arguments))
    return packed.data, as_call(packed).known


def kind_of(value: object) -> str:
    """The name of its type. Datasets, which users meet most, get their public name."""
    is_dataset = any(base.__name__ == "DatasetV2" for base in type(value).__mro__)
    name = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
    return "tf.data.Dataset" if is_dataset else name


def _why_not(packed: pickling.Packed, arguments: tuple[object, ...]) -> str:
    culprit = packed.left_behind[0]
    named = [(f"args[{index}]", each) for index, each in enumerate(arguments)]
    named += pickling.variables_of(packed.definitions)
    holders = (
        f"`{name}`, which {'is' if value is culprit else 'holds'}"
        for name, value in sorted(named, key=lambda each: each[1] is not culprit)
        if not isinstance(value, type | types.FunctionType)
        and any(each is culprit for each in pickling.pack(value).left_behind)
    )
    return (
        f"The function cannot be sent to its workers. It uses {next(holders, 'something that holds')} a "
        f"{kind_of(culprit)}, and that cannot leave this process. Make it inside the function."
    )
