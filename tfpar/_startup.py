"""What `import tfpar` must do before TensorFlow starts its runtime."""

import contextlib
import ctypes
import os
import signal
import sys
import threading

from tfpar import _garbage, _signals
from tfpar.backends import imports
from tfpar.cluster import cores
from tfpar.cluster.environments import detection
from tfpar.cluster.network import listeners
from tfpar.errors import SetupError

_OWNER = "TFPAR_WORKER_PID"


def prepare_process() -> None:
    """Claims this worker's devices. Users build their model before `fit`, which would be too late."""
    _handle_signals_as_pid_one()
    _garbage.spare_imports()
    program = _program()
    if program in ("tfpar", "tfpar.cluster.launcher.horovod_services", "tfpar.launching.fork_server"):
        return
    # A bad environment is reported by init(), where the program can catch the error.
    with contextlib.suppress(SetupError):
        place = detection.detect(os.environ)
        cores.configure(place.local_size, place.size > place.local_size)
        is_worker = place.backend != "single" and (place.backend or place.replicas) and not _is_child_of_worker()
        if is_worker and place.is_on_one_host:  # before TensorFlow's import, which takes seconds
            listeners.close_launcher(place)
        if program.startswith("tfpar.recipes."):
            imports.import_tensorflow_quietly()
        if not is_worker:
            return
        if place.rank:  # so that `wandb.init` on every worker makes one run
            os.environ["WANDB_MODE"] = "disabled"
        if "ray.train" in sys.modules:  # Ray Train sets it for its own use of Keras 2, and `tf.keras` would obey
            os.environ.pop("TF_USE_LEGACY_KERAS", None)
        imports.require_tensorflow_keras()
        from tfpar.backends import job

        job.prepare(place)


def _program() -> str:
    """The name of the module or script that Python runs."""
    if sys.argv[:1] == ["-m"]:  # Python is still importing the package of the module it will run
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return os.path.basename(sys.argv[0]) if sys.argv else ""


def _is_child_of_worker() -> bool:
    """A data loader's subprocess inherits the job's environment, but is no worker."""
    return os.environ.setdefault(_OWNER, str(os.getpid())) != str(os.getpid())


def _handle_signals_as_pid_one() -> None:
    """A container's first process ignores every signal that has no handler, so it gets handlers that exit."""
    if os.getpid() != 1 or threading.current_thread() is not threading.main_thread():
        return
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:
            _signals.install(number, lambda number, _: os._exit(128 + number))
    # SIGALRM comes when Python is blocked or has shut down. C's `_exit` fits as a handler, and exits with 14.
    if signal.getsignal(signal.SIGALRM) == signal.SIG_DFL:
        library = ctypes.CDLL(None)
        library.signal(signal.SIGALRM, library._exit)
        os.register_at_fork(after_in_child=_restore_alarm)


def _restore_alarm() -> None:
    if signal.getsignal(signal.SIGALRM) == signal.SIG_DFL:  # Python does not know of the other handler
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
