"""The caller's seeds and settings, which a launched function must also find in its workers."""

import dataclasses
import random
import sys
from typing import Any

import numpy as np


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
