"""A call as it travels to the workers, with the caller's seeds and settings, and its outcome on the way back."""

import dataclasses
import pickle
import random
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfpar.launching import pickling

CALL_FILE, GENERATORS_FILE = "call", "generators"
FOLDER = "TFPAR_CALL_FOLDER"  # an environment variable, with the worker's folder
IMPORTING = "TFPAR_IMPORTING_THE_FUNCTION"  # an environment variable, set while a worker unpacks the call


@dataclasses.dataclass(frozen=True)
class Generators:
    """Python's and NumPy's. Keras takes its seeds from the first, so all workers build the same model."""

    python: tuple[object, ...]
    numpy: Any

    @classmethod
    def take(cls) -> "Generators":
        """Reads the caller's generators, and then moves them on, so that the next call gets other numbers."""
        taken = cls(random.getstate(), np.random.get_state())
        random.seed(random.getrandbits(128))
        np.random.seed(np.random.randint(2**31, size=4))
        return taken

    def install(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)


@dataclasses.dataclass(frozen=True)
class KerasSettings:
    config: dict[str, object]  # each has a getter and a setter in keras.config
    seeds: tuple[int | None, int | None]
    is_deterministic: bool
    runs_eagerly: bool
    uses_tensor_float: bool
    registered: dict[str, object]

    @classmethod
    def read(cls) -> "KerasSettings | None":
        if "keras" not in sys.modules:
            return None
        import keras
        import tensorflow as tf

        from tfpar import _private

        names = ("floatx", "epsilon", "image_data_format", "dtype_policy", "max_epochs", "max_steps_per_epoch")
        return cls(
            {name: getattr(keras.config, name)() for name in names},
            _private.global_seeds(),
            _private.op_determinism_enabled(),
            tf.config.functions_run_eagerly(),
            tf.config.experimental.tensor_float_32_execution_enabled(),
            # A module registers its own when it is imported.
            {name: each for name, each in keras.saving.get_custom_objects().items() if each.__module__ == "__main__"},
        )

    def install(self) -> None:
        import keras
        import tensorflow as tf

        for name, value in self.config.items():
            getattr(keras.config, f"set_{name}")(value)
        if self.seeds[0] is not None:
            keras.utils.set_random_seed(self.seeds[0])
        tf.random.set_seed(self.seeds[1])
        if self.is_deterministic:
            tf.config.experimental.enable_op_determinism()
        tf.config.run_functions_eagerly(self.runs_eagerly)
        tf.config.experimental.enable_tensor_float_32_execution(self.uses_tensor_float)
        for name, each in self.registered.items():
            package, is_decorated, short_name = name.partition(">")
            if is_decorated:
                keras.saving.register_keras_serializable(package, short_name)(each)
            keras.saving.get_custom_objects()[name] = each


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
