"""What `import tfpar` must do before TensorFlow starts its runtime."""

import contextlib
import importlib
import os
import sys
import tempfile

from tfpar.cluster import cores, placement
from tfpar.errors import SetupError

_OWNER = "TFPAR_WORKER_PID"


def prepare_process() -> None:
    """Claims this worker's devices. Users build their model before `fit`, which would be too late."""
    if _is_command_line():
        return
    # A bad environment is reported by init(), where the program can catch the error.
    with contextlib.suppress(SetupError):
        place = placement.detect(os.environ)
        cores.configure(place.local_size)
        if place.backend in (None, "single") or _is_child_of_worker():
            return
        require_tensorflow_keras()
        from tfpar.backends import joining

        joining.prepare(place)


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


def _is_command_line() -> bool:
    if sys.argv[:1] == ["-m"]:  # Python is still importing the package of the module it will run
        return sys.orig_argv[-len(sys.argv)] in ("tfpar", "-mtfpar")
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "tfpar"


def _is_child_of_worker() -> bool:
    """A data loader's subprocess inherits the job's environment, but is no worker."""
    return os.environ.setdefault(_OWNER, str(os.getpid())) != str(os.getpid())
