"""Keeps this process's listening sockets and signal handlers from the children that it forks, such as data loaders."""

import contextlib
import dataclasses
import os
import signal
from collections.abc import Callable
from types import FrameType

Handler = Callable[[int, FrameType | None], object]
_inodes: dict[int, int] = {}  # by file descriptor, whose number may since have gone to another file


@dataclasses.dataclass(frozen=True)
class _OwnHandler:
    act: Handler
    before: Handler | int

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.act(number, frame)


def handle_signal(number: int, handler: Handler) -> Handler | int:
    """`signal.signal` for this process alone: a forked child gets the earlier handler, which is also returned."""
    own = _OwnHandler(handler, signal.getsignal(number) or signal.SIG_DFL)
    signal.signal(number, own)
    return own.before


def keep_socket(descriptor: int) -> None:
    """Or a child that outlives this process would hold the port against the next job."""
    os.set_inheritable(descriptor, False)
    _inodes[descriptor] = os.fstat(descriptor).st_ino


def _undo_in_child() -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        while isinstance(handler := signal.getsignal(number), _OwnHandler):
            signal.signal(number, handler.before)
    while _inodes:
        descriptor, inode = _inodes.popitem()
        with contextlib.suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                with open(os.devnull, "rb") as nothing:  # the number stays taken, since its owner may still close it
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_undo_in_child)
