"""Runs the user's program for `tfpar launch`, in a child process that this one watches over.

The parent tells the launcher that the worker is alive and how it ended, passes signals on, and ends the
worker and all that it started once the launcher is gone. The file is started by its path and imports
nothing of tfpar, so the program starts as under plain `python`.
"""

import contextlib
import ctypes
import json
import os
import runpy
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import TypedDict, Unpack

MARK = "\x1etfpar "  # opens a line on stderr that is for the launcher
READ_ORDERS = "--orders-on-stdin"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REMOTE = "TFPAR_STOP_AT_END_OF_STDIN"
_GRACE_SECONDS = 5  # to save a checkpoint, once the launcher is gone
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Report(TypedDict, total=False):
    alive: bool  # a heartbeat has only this
    code: int
    text: str
    bystander: bool


def report(**facts: Unpack[Report]) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{MARK}{json.dumps(facts)}\n".encode())


def adopt_orphans() -> None:
    """Makes stray grandchildren this process's own, so that it can find and end them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_children() -> None:
    import psutil

    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        if psutil.wait_procs(children, timeout=5)[1]:
            break  # stuck in the kernel; it ends when it returns


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _watch(child: int, remote: bool) -> int:
    """Returns the child's exit code."""

    def pass_on(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, number)

    for number in STOP_SIGNALS:
        signal.signal(number, pass_on)
    poller = select.poll()
    poller.register(1, 0)  # however the launcher ends, the other end of stdout closes, through ssh too
    if remote:
        poller.register(0, select.POLLIN)  # ssh passes no signals, so the launcher closes stdin instead
    stopped, next_beat, deadline = False, 0.0, float("inf")
    while time.monotonic() < deadline:
        pid, status = os.waitpid(child, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            code = os.waitstatus_to_exitcode(status)
            return 128 - code if code < 0 else code
        stopped = os.WIFSTOPPED(status) if pid else stopped
        if not stopped and time.monotonic() > next_beat:
            next_beat = time.monotonic() + 1
            report(alive=True)
        for descriptor, _ in poller.poll(50):
            poller.unregister(descriptor)
            os.kill(child, signal.SIGTERM)
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS) if descriptor == 1 else deadline
    return 128 + signal.SIGTERM


def run(arguments: list[str], prepare: Callable[[], None] = lambda: None) -> None:
    pid = os.getpid()
    try:
        prepare()
        if arguments[0] == "-m":
            sys.argv, sys.path[0] = arguments[1:], os.getcwd()
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.realpath(arguments[0]))
            runpy.run_path(arguments[0], run_name="__main__")
    except BaseException as error:
        if os.getpid() != pid or (isinstance(error, SystemExit) and error.code in (None, 0)):
            raise
        if isinstance(error, SystemExit):
            code, text = (error.code, "") if isinstance(error.code, int) else (1, f"{error.code}\n")
        else:
            code, text = 130 if isinstance(error, KeyboardInterrupt) else 1, traceback_of(error)
        bystander = (type(error).__module__, type(error).__name__) == ("tfpar.errors", "WorkerError")
        report(code=code % 256, text=text, bystander=bystander)
        sys.last_value = error  # tells tfpar not to wait for the other workers at exit
        sys.exit(code)


def traceback_of(error: BaseException, *own_files: str) -> str:
    """The traceback from the program's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in (__file__, runpy.__file__, "<frozen runpy>", *own_files):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def fork_watched(remote: bool = False) -> int | None:
    """Returns None in the child, and later its exit code in the parent."""
    adopt_orphans()
    if child := os.fork():
        code = _watch(child, remote)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        report(code=code)
        kill_children()
        return code
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # shells ignore it in background jobs
    if remote:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return None


def main() -> None:
    if sys.argv[1] == READ_ORDERS:
        orders = json.loads(sys.stdin.readline())
        os.chdir(orders["folder"])
        environment = os.environ | orders["environment"] | {_REMOTE: "1"}
        os.execve(sys.executable, [sys.executable, __file__, *orders["program"]], environment)
    if (code := fork_watched(remote=os.environ.pop(_REMOTE, None) is not None)) is not None:
        sys.exit(code)
    run(sys.argv[1:])


if __name__ == "__main__":
    main()
