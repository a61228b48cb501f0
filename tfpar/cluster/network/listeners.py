"""Finds the listening sockets that libraries and launchers have opened for a job, and closes them to other hosts."""

import contextlib
import ctypes
import errno
import gc
import ipaddress
import os
import socket
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import psutil

from tfpar.cluster.environments.worker_info import WorkerInfo
from tfpar.cluster.network import peers
from tfpar.cluster.network.firewall import Gate, close_in_children
from tfpar.cluster.network.peers import Network

_PIDFD_OPEN, _PIDFD_GETFD = 434, 438  # system calls
_POLL_SECONDS = 0.01
_OF_MPI = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted", "prte", "hydra_pmi_proxy", "hydra_bstrap_proxy")
_PROGRAMS = {"horovodrun": ("horovodrun",), "mpirun": _OF_MPI, "mpiexec": _OF_MPI, "PMI": _OF_MPI}  # by launcher
_gates: dict[int, Gate] = {}  # by the inode of the socket that each guards

Copy = Callable[[int], int]  # `os.dup`, or the same for another process


class OfLibrary:
    """The sockets on which a native library begins to listen while it starts. The program's own are left alone."""

    def __init__(self) -> None:
        self._own: set[int] = set()  # inodes
        self._found: set[int] = set()

    @contextlib.contextmanager
    def starting(self, admitted: Sequence[Network]) -> Iterator[None]:
        """Guards the sockets as they appear, because the start waits for the slowest worker."""
        self._own = set(_sockets(os.getpid()))
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(_POLL_SECONDS):
                with contextlib.suppress(OSError):  # the last try, below, warns
                    self._guard(admitted)

        watcher = threading.Thread(target=watch, name="tfpar-listeners", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()
        with _warning("The ports of MPI or Gloo"):
            self._guard(admitted)

    def admit(self, admitted: Sequence[Network]) -> None:
        for inode in self._found & _gates.keys():
            _gates[inode].admit(admitted)

    def _guard(self, admitted: Sequence[Network]) -> None:
        there, decoys = _sockets(os.getpid()), {each.decoy_inode for each in _gates.values()}
        new = {inode: there[inode] for inode in there.keys() - self._own - self._found - decoys}
        listening = {inode: new[inode] for inode in _exposed_ports(new, os.dup)}
        # Another of the program's threads may be starting a server. Python's sockets are not inheritable.
        objects = [] if all(map(os.get_inheritable, listening.values())) else gc.get_objects()
        of_python = {each.fileno() for each in objects if issubclass(type(each), socket.socket)}
        for inode, number in listening.items():
            (self._own if number in of_python else self._found).add(inode)
            if number not in of_python:
                close_in_children(number)
        for inode in (self._found - there.keys()) & _gates.keys():  # Gloo closes each after one connection
            _gates.pop(inode).close()
        _add_gates({inode: there[inode] for inode in there.keys() & self._found}, there, os.dup, admitted)


def keep_from_children(port: int) -> None:
    """Calls `close_in_children` for this process's sockets that listen on `port`."""
    numbers = _sockets(os.getpid())
    for inode, found in _exposed_ports(numbers, os.dup).items():
        if found == port:
            close_in_children(numbers[inode])


def close_launcher(place: WorkerInfo, addresses: Iterable[str] = ()) -> None:
    """Closes the ports of the horovodrun or mpirun above this process to all but the job's hosts, while it lives."""
    if place.launcher not in _PROGRAMS or peers.are_told_by_launch(place):  # which has closed them itself
        return
    admitted = peers.networks(addresses)
    if set(peers.EVERYONE) <= set(map(str, admitted)):
        return
    for pid, name in _ancestors(_PROGRAMS[place.launcher]):
        with _warning(f"The ports of {name} itself", place.local_rank == 0), _copying_from(pid) as copy:
            numbers = _sockets(pid)
            _add_gates(numbers, numbers, copy, admitted)


def _add_gates(wanted: dict[int, int], numbers: dict[int, int], copy: Copy, admitted: Sequence[Network]) -> None:
    """Adds a gate to each socket of `wanted` that listens without one. `numbers` are all sockets of its process."""
    ports = _exposed_ports({inode: wanted[inode] for inode in wanted.keys() - _gates.keys()}, copy)
    if not ports:
        return
    for _, each in _copies(numbers, copy):
        if each.getsockname()[1] in ports.values():  # or a connection that was accepted keeps the decoy off the port
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    for inode, listener in _copies({inode: wanted[inode] for inode in ports}, copy):
        _gates[inode] = Gate(listener, admitted)


@contextlib.contextmanager
def _warning(subject: str, is_wanted: bool = True) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_wanted:
            warnings.warn(
                f"{subject} stay open to other hosts, since this system does not let a worker close them "
                f"({error.strerror}). Start the job with `tfpar launch` to have its ports closed.",
                stacklevel=1,
            )


def _ancestors(programs: tuple[str, ...]) -> Iterator[tuple[int, str]]:
    """The nearest ancestors that run one of `programs`. One beyond an unrelated program belongs to another job."""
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
def _copying_from(pid: int) -> Iterator[Copy]:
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


def _exposed_ports(numbers: dict[int, int], copy: Copy) -> dict[int, int]:
    """By inode, the ports of the sockets among `numbers` that listen beyond loopback."""
    return {
        inode: each.getsockname()[1]
        for inode, each in _copies(numbers, copy)
        if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        and not ipaddress.ip_address(peers.plain(each.getsockname()[0])).is_loopback
    }


def _copies(numbers: dict[int, int], copy: Copy) -> Iterator[tuple[int, socket.socket]]:
    """A copy of each TCP socket among `numbers`, with its inode. Each copy is closed before the next is yielded."""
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
            if is_ip and found.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM:
                yield inode, found
