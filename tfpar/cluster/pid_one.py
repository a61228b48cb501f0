"""The first process of a container ignores every signal for which it has no handler, even its own SIGKILL."""

import ctypes
import os
import signal
import threading

from tfpar import _signals


def heed_signals() -> None:
    """Gives the signals that end any other process a handler that does so."""
    if os.getpid() != 1 or threading.current_thread() is not threading.main_thread():
        return
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:
            _signals.install(number, lambda number, _: os._exit(128 + number))
    # This one comes when Python is blocked or has shut down. C's `_exit` fits as a handler, and exits with 14.
    if signal.getsignal(signal.SIGALRM) == signal.SIG_DFL:
        library = ctypes.CDLL(None)
        library.signal(signal.SIGALRM, library._exit)
        os.register_at_fork(after_in_child=_restore_alarm)


def _restore_alarm() -> None:
    if signal.getsignal(signal.SIGALRM) == signal.SIG_DFL:  # Python does not know of the other handler
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
