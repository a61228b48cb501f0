"""Imports TensorFlow and Keras. This module itself loads without them."""

import importlib
import os
import sys
import tempfile

from tfpar.errors import SetupError


def require_tensorflow_keras() -> None:
    """Refuses a Keras that runs on JAX or PyTorch."""
    name = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if name == "tensorflow" or "keras" in sys.modules:
        try:
            name = importlib.import_module("keras").backend.backend()
        except ModuleNotFoundError as error:  # keras.json names a backend that is not installed
            name = str(error.name)
            if name not in ("jax", "torch", "openvino"):
                raise
    if name != "tensorflow":
        raise SetupError(
            f"Keras is set to its {name!r} backend, and tfpar trains on TensorFlow. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )


def import_tensorflow_quietly() -> None:
    """For tfpar's own programs. A few of TensorFlow's lines ignore the log level, and bypass `sys.stderr`."""
    if "tensorflow" in sys.modules or os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        return
    with tempfile.TemporaryFile() as chatter:
        stderr = os.dup(2)
        os.dup2(chatter.fileno(), 2)
        try:
            importlib.import_module("tensorflow").config.list_physical_devices()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
