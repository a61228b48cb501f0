"""Finds the listening sockets that libraries and launchers have opened for a job, and closes them to other hosts."""

import contextlib
import ctypes
import errno
import gc
import os
import socket
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator

import psutil

from tfpar.cluster import forks, peers
from tfpar.cluster.firewall import Gate
from tfpar.cluster.placement import Placement

_PIDFD_OPEN, _PIDFD_GETFD = 434, 438  # system calls
_POLL_SECONDS = 0.02
_OF_MPI = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted", "prte", "hydra_pmi_proxy", "hydra_bstrap_proxy")
_PROGRAMS = {"horovodrun": ("horovodrun",), "mpirun": _OF_MPI, "mpiexec": _OF_MPI, "PMI": _OF_MPI}  # by launcher
_gates: dict[int, Gate] = {}  # by the inode of the socket that each guards


class OfLibrary:
    """The sockets on which a native library begins to listen while it starts. The program's own are left alone."""

    def __init__(self) -> None:
        self._own: set[int] = set()  # inodes
        self._found: set[int] = set()

    @contextlib.contextmanager
    def starting(self, is_known: bool) -> Iterator[None]:
        """If it `is_known` who may connect, they are closed as they appear: the start waits for the slowest worker."""
        self._own = set(_sockets(os.getpid()))
        ended = threading.Event()

        def watch() -> None:
            has_ended = False
            while not has_ended:
                has_ended = ended.wait(_POLL_SECONDS)
                self._look()
                if is_known:
                    self.close_to_all_but(())

        watcher = threading.Thread(target=watch, name="tfpar-listeners", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()

    def close_to_all_but(self, addresses: Iterable[str]) -> None:
        there = {inode: number for inode, number in _sockets(os.getpid()).items() if inode in self._found}
        for inode, listener in _listeners({inode: there[inode] for inode in there.keys() - _gates.keys()}, os.dup):
            with contextlib.suppress(OSError):  # Gloo closes each of its own after one connection
                _gates[inode] = Gate(listener, peers.networks(addresses))
        for inode in (self._found - there.keys()) & _gates.keys():
            _gates.pop(inode).close()

    def _look(self) -> None:
        new = {inode: number for inode, number in _sockets(os.getpid()).items() if inode not in self._own | self._found}
        listening = [inode for inode, _ in _listeners(new, os.dup)]
        # Another of the program's threads may be starting a server. Python's sockets are never inheritable.
        with contextlib.suppress(OSError):
            is_sure = all(os.get_inheritable(new[inode]) for inode in listening)
            objects = [] if is_sure else gc.get_objects()
            of_python = {each.fileno() for each in objects if issubclass(type(each), socket.socket)}
            for inode in listening:
                if new[inode] in of_python:
                    self._own.add(inode)
                else:
                    self._found.add(inode)
                    forks.keep_socket(new[inode])


def keep_from_children(port: int) -> None:
    """For this process's sockets on that port."""
    numbers = _sockets(os.getpid())
    for inode, listener in _listeners(numbers, os.dup):
        if listener.getsockname()[1] == port:
            forks.keep_socket(numbers[inode])


def close_launcher(place: Placement, addresses: Iterable[str] = ()) -> None:
    """Closes the ports of the horovodrun or mpirun above this process to all but the job's hosts, while it lives."""
    if place.launcher == "horovodrun" and peers.OF_HOSTS in os.environ:  # `tfpar launch` has done it
        return
    admitted = peers.networks(addresses)
    if set(peers.EVERYONE) <= set(map(str, admitted)):
        return
    for pid, name in _ancestors(_PROGRAMS.get(place.launcher, ())):
        try:
            numbers = {inode: number for inode, number in _sockets(pid).items() if inode not in _gates}
            with _copying_from(pid) as copy:
                _gates.update((inode, Gate(listener, admitted)) for inode, listener in _listeners(numbers, copy))
        except OSError as error:
            if place.local_rank == 0:
                warnings.warn(
                    f"The ports of {name} itself stay open to other hosts, since this system does not let a worker "
                    f"close them ({error.strerror}). Start the job with `tfpar launch` to have all ports closed.",
                    stacklevel=2,
                )


def _ancestors(programs: tuple[str, ...]) -> Iterator[tuple[int, str]]:
    """The nearest that run one of these programs. One further up, beyond another program, has another job."""
    has_found = False
    for process in psutil.Process().parents() if programs else ():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            word = words[1:2] if process.name().startswith(("python", "horovodrun")) else words[:1]
            if (name := os.path.basename("".join(word)).partition(".")[0]) in programs:  # as in mpiexec.hydra
                has_found = True
                yield process.pid, name
            elif has_found:
                return


@contextlib.contextmanager
def _copying_from(pid: int) -> Iterator[Callable[[int], int]]:
    """Yields `os.dup` for another process's file descriptors."""
    library = ctypes.CDLL(None, use_errno=True)

    def call(*arguments: int) -> int:
        if (result := int(library.syscall(*map(ctypes.c_long, arguments)))) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return result

    process = call(_PIDFD_OPEN, pid, 0)
    try:
        yield lambda number: call(_PIDFD_GETFD, process, number, 0)
    finally:
        os.close(process)


def _sockets(pid: int) -> dict[int, int]:
    """A process's file descriptors that are sockets, by their inodes."""
    found: dict[int, int] = {}
    folder = "/proc/self/fd" if pid == os.getpid() else f"/proc/{pid}/fd"  # /proc may be another PID namespace's
    for number in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):
            if (target := os.readlink(f"{folder}/{number}")).startswith("socket:["):
                found.setdefault(int(target[8:-1]), int(number))
    return found


def _listeners(numbers: dict[int, int], copy: Callable[[int], int]) -> Iterator[tuple[int, socket.socket]]:
    """Those of `_sockets` that listen for TCP, each as a copy that is open until the next."""
    for inode, number in numbers.items():
        try:
            descriptor = copy(number)
        except OSError as error:
            if error.errno == errno.EBADF:  # it has been closed since
                continue
            raise
        if os.fstat(descriptor).st_ino != inode:
            os.close(descriptor)
            continue
        # With this type Python leaves the blocking mode alone, which the copy shares with the original.
        with socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor) as found:
            is_ip = found.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                yield inode, found
