"""Keeps this process's listening sockets from the children that it forks, such as data loaders."""

import contextlib
import os

_inodes: dict[int, int] = {}  # by file descriptor, whose number may since have gone to another file


def keep_socket(descriptor: int) -> None:
    """Or a child that outlives this process would hold the port against the next job."""
    os.set_inheritable(descriptor, False)
    _inodes[descriptor] = os.fstat(descriptor).st_ino


def _undo_in_child() -> None:
    while _inodes:
        descriptor, inode = _inodes.popitem()
        with contextlib.suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                with open(os.devnull, "rb") as nothing:  # the number stays taken, since its owner may still close it
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_undo_in_child)
