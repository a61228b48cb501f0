"""Closes listening sockets to all but some networks, without root.

TensorFlow, horovodrun and MPI listen on every interface, whatever they are told. So a second socket, the decoy, shares
the port (SO_REUSEPORT), and a BPF program has the kernel give it every connection from elsewhere, which it drops.
That also works before the real socket exists, and costs nothing once a connection stands. SO_ATTACH_FILTER would be
simpler, but newer kernels keep it for root.
"""

import contextlib
import ctypes
import errno
import functools
import ipaddress
import os
import select
import socket
import struct
import warnings
from collections.abc import Sequence

from tfpar.cluster.network.peers import Network

Instruction = tuple[int, int, int, int]  # classic BPF: the code, two jumps and a constant

_SO_ATTACH_REUSEPORT_CBPF, _IP_MINTTL, _IPV6_MINHOPCOUNT = 51, 21, 73
_LOAD_WORD, _LOAD_BYTE, _STORE, _RECALL = 0x20, 0x30, 0x02, 0x60
_AND, _JUMP, _IF_EQUAL, _RETURN = 0x54, 0x05, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000  # SKF_NET_OFF
_SOURCE_WORDS = {4: (12,), 6: (8, 12, 16, 20)}  # their offsets in the header, by IP version
_MOST_INSTRUCTIONS = 4096
_inodes: dict[int, int] = {}  # of `close_in_children`, by file descriptor, whose number may have been reused since


class Gate:
    """Guards one listening socket until `close`, or until the process has ended."""

    def __init__(self, listener: socket.socket, admitted: Sequence[Network]) -> None:
        self._family, self._address = listener.family, listener.getsockname()
        is_v6 = self._family == socket.AF_INET6
        self._is_dual = is_v6 and not listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
        self.port: int = self._address[1]
        self._real = 0  # the kernel numbers a port's sockets in the order in which they began to listen
        self._decoy: int | None = None  # no socket object, which Python would close while it shuts down
        self.decoy_inode = 0
        if not _kernel_can_steer():
            cause = "This system cannot filter connections"
            warnings.warn(f"{cause}, so the job's ports are open to every host that has a route.", stacklevel=2)
            return
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        with self.listen() as decoy:
            # No packet from an ordinary host has that many hops left, and nothing reads those that do.
            decoy.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, 255)
            if is_v6:
                decoy.setsockopt(socket.IPPROTO_IPV6, _IPV6_MINHOPCOUNT, 255)
            _steer(decoy, admitted, self._real)
            self.decoy_inode, self._decoy = os.fstat(decoy.fileno()).st_ino, decoy.detach()

    @classmethod
    def reserve(cls, port: int, admitted: Sequence[Network]) -> "Gate":
        """Takes a port on all interfaces, or with 0 a free one, for a socket with SO_REUSEPORT that listens later."""
        # A decoy works only for a socket like itself, and this is how gRPC chooses.
        family = socket.AF_INET6 if _has_ipv6_loopback() else socket.AF_INET
        with socket.create_server(("", port), family=family, dualstack_ipv6=family == socket.AF_INET6) as first:
            gate = cls(first, admitted)
            first.shutdown(socket.SHUT_RDWR)  # a child that is being started may have a copy
        gate._real = 1
        gate.admit(admitted)
        return gate

    def listen(self) -> socket.socket:
        """One more socket on this port."""
        made = socket.create_server(
            self._address, family=self._family, backlog=socket.SOMAXCONN, reuse_port=True, dualstack_ipv6=self._is_dual
        )
        close_in_children(made.fileno())
        return made

    def admit(self, admitted: Sequence[Network]) -> None:
        """Replaces the networks that may connect."""
        if self._decoy is not None:
            with socket.fromfd(self._decoy, self._family, socket.SOCK_STREAM) as decoy:
                _steer(decoy, admitted, self._real)

    def close(self) -> None:
        if self._decoy is not None:
            os.close(self._decoy)
        self._decoy = None


def close_in_children(descriptor: int) -> None:
    """A child that outlives this process, such as a data loader, would otherwise keep the next job off the port."""
    os.set_inheritable(descriptor, False)
    _inodes[descriptor] = os.fstat(descriptor).st_ino


def _close_in_child() -> None:
    while _inodes:
        descriptor, inode = _inodes.popitem()
        with contextlib.suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                with open(os.devnull, "rb") as nothing:  # the number stays taken, since its owner may still close it
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_close_in_child)


def _steer(member: socket.socket, admitted: Sequence[Network], real: int) -> None:
    """If the list is longer than the kernel takes, the networks are widened until enough of them merge."""
    while True:
        try:
            return _attach(member, _program(admitted, real, 1 - real))
        except OSError as error:
            if error.errno != errno.ENOMEM or not any(each.prefixlen for each in admitted):
                raise
            admitted = [each.supernet(min(each.prefixlen, each.max_prefixlen // 32)) for each in admitted]


def _program(admitted: Sequence[Network], real: int, decoy: int) -> list[Instruction]:
    """A BPF program that returns the number of the socket that gets the connection."""
    program = [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_AND, 0, 0, 0xF0)]
    for version, offsets in _SOURCE_WORDS.items():
        block = []
        for index, offset in enumerate(offsets):
            block += [(_LOAD_WORD, 0, 0, _IP_HEADER + offset), (_STORE, 0, 0, index)]
        for network in ipaddress.collapse_addresses(each for each in admitted if each.version == version):  # type: ignore[type-var]
            block += _if_in(network, (_RETURN, 0, 0, real))
        block.append((_RETURN, 0, 0, decoy))
        program += [(_IF_EQUAL, 1, 0, version << 4), (_JUMP, 0, 0, len(block)), *block]
    return [*program, (_RETURN, 0, 0, decoy)]


def _if_in(network: Network, then: Instruction) -> list[Instruction]:
    words, masks = (struct.iter_unpack("!I", each.packed) for each in (network.network_address, network.netmask))
    rest = [then]
    for index, ((word,), (mask,)) in enumerate(zip(words, masks, strict=True)):
        if mask:
            rest = [(_RECALL, 0, 0, index), (_AND, 0, 0, mask), (_IF_EQUAL, 0, len(rest), word), *rest]
    return rest


def _attach(member: socket.socket, program: list[Instruction]) -> None:
    if len(program) > _MOST_INSTRUCTIONS:
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    description = struct.pack("HP", len(program), ctypes.addressof(code))
    member.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, description)


@functools.cache
def _kernel_can_steer() -> bool:
    """A sandbox's kernel may take the program and ignore it. The decoy would then get half of the job's connections."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        first = stack.enter_context(socket.create_server(("127.0.0.1", 0), reuse_port=True))
        second = stack.enter_context(socket.create_server(first.getsockname(), reuse_port=True))
        _steer(first, [ipaddress.ip_network("127.0.0.0/8")], 1)
        arrivals = select.poll()
        arrivals.register(first, select.POLLIN)
        arrivals.register(second, select.POLLIN)
        for _ in range(24):
            with socket.create_connection(first.getsockname(), timeout=5):
                if [descriptor for descriptor, _ in arrivals.poll(5000)] != [second.fileno()]:
                    return False
                second.accept()[0].close()
        return True
    return False


def _has_ipv6_loopback() -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6) as trial:
        trial.bind(("::1", 0))
        return True
    return False
