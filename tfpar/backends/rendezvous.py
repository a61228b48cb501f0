"""The workers of a multiworker job meet at rank 0 before TensorFlow starts.

The meeting makes sure that each worker holds its port before it connects to another, and that none enters another
job. It also tells all workers the addresses of the job's hosts, the only ones that their ports admit.
Each message is a line of JSON.
"""

import contextlib
import dataclasses
import ipaddress
import itertools
import json
import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import TypedDict

from tfpar.cluster import watchdog
from tfpar.cluster.environments import timeouts, worker_info
from tfpar.cluster.environments.worker_info import WorkerInfo, host_of, port_of
from tfpar.cluster.launcher import probe
from tfpar.cluster.network import listeners, peers
from tfpar.cluster.network.firewall import Gate
from tfpar.errors import SetupError

_POLL_SECONDS = 0.1
_BEAT_SECONDS = 1
_ANSWER_SECONDS = 10
_GRACE_SECONDS = 3  # for the job's own worker to come, after another of its rank has found the port taken
_LONGEST_LINE = 2**24
_MALFORMED = (ValueError, LookupError, TypeError)  # what a stranger's greeting may raise
_JOB_IDS = {"srun": ("SLURM_JOB_ID", "SLURM_STEP_ID"), "mpirun": ("PMIX_NAMESPACE",)}  # by launcher


class _Greeting(TypedDict):
    job: str
    rank: int
    address: str  # of its TensorFlow server
    sources: list[str]  # all addresses of its host
    error: str


class _Answer(TypedDict, total=False):
    absent: list[int]  # while rank 0 waits
    error: str
    addresses: list[str]
    sources: list[str]


@dataclasses.dataclass(frozen=True)
class Meeting:
    place: WorkerInfo  # with its addresses
    gate: Gate  # on this worker's port


_outcomes: dict[WorkerInfo, Meeting | str] = {}


def attend(place: WorkerInfo) -> Meeting:
    """Waits for all workers, once: after an error at the import, `init` comes here again."""
    if place not in _outcomes:
        try:
            _outcomes[place] = _Worker(place).attend()
        except SetupError as error:
            _outcomes[place] = str(error)
    if isinstance(outcome := _outcomes[place], str):
        raise SetupError(outcome)
    return outcome


def await_server(address: str) -> None:
    """Gives rank 0's server a moment to start, because gRPC waits a second after each connection that fails."""
    for _ in range(25):
        begun = time.monotonic()
        with contextlib.suppress(OSError):
            return socket.create_connection((host_of(address), port_of(address)), timeout=0.02).close()
        time.sleep(max(0, begun + 0.02 - time.monotonic()))


class _Worker:
    def __init__(self, place: WorkerInfo) -> None:
        self._place, self._meeting = place, place.addresses[0] if place.addresses else str(place.rendezvous)
        ids = [os.environ.get(name) for name in _JOB_IDS.get(place.launcher, ())]
        self._job = json.dumps([place.size, [port_of(each) for each in place.addresses], ids])
        self._absent, self._gates = [0], list[Gate]()

    def attend(self) -> Meeting:
        place = self._place
        try:
            with watchdog.deadline(timeouts.start(), self._explain_absence):
                answer = self._meet()
            if "error" in answer:
                raise SetupError(answer["error"])
        except BaseException:
            for gate in self._gates:
                gate.close()
            raise
        sources = [*answer["sources"], *peers.resolve(map(host_of, place.addresses))]
        for gate in self._gates:
            gate.admit(peers.networks(sources))
        listeners.close_launcher(place, sources)
        if not place.addresses:
            found = worker_info.on_hosts(place.launcher, answer["addresses"], place.rank)
            place = dataclasses.replace(found, replicas=place.replicas)
        return Meeting(place, self._gates[0])

    def _meet(self) -> _Answer:
        place = self._place
        greeting = _Greeting(job=self._job, rank=place.rank, address="", sources=probe.own_addresses(), error="")
        try:
            port = self._reserve(port_of(place.addresses[place.rank]) if place.addresses else 0, peers.networks()).port
        except SetupError as error:
            if place.rank:  # or the rest of its job would wait for it
                greeting["error"] = str(error)
                self._call(greeting, time.monotonic() + _ANSWER_SECONDS)
            raise
        if place.rank == 0 and not place.addresses:
            self._reserve(port_of(self._meeting), peers.before_meeting(place))
        greeting["address"] = "" if place.addresses else worker_info.address_of(_own_host(self._meeting), port)
        return self._call(greeting, math.inf) if place.rank else self._lead(greeting)

    def _reserve(self, port: int, admitted: list[peers.Network]) -> Gate:
        try:
            self._gates.append(Gate.reserve(port, admitted))
        except OSError as error:
            where = f"port {port} of {socket.gethostname()} ({os.strerror(error.errno or 0)})"
            raise SetupError(f"Rank {self._place.rank} cannot listen on {where}. {self._remedy()}") from None
        return self._gates[-1]

    def _lead(self, greeting: _Greeting) -> _Answer:
        place, gate = self._place, self._gates[-1]
        roster, listener = _Roster(place.size, greeting, self._busy()), gate.listen()
        threading.Thread(target=roster.serve, args=(listener,), name="tfpar-rendezvous", daemon=True).start()
        try:
            next_look_up = 0.0
            while (answer := roster.outcome(_POLL_SECONDS * bool(next_look_up))) is None:
                self._absent = roster.absent()
                if time.monotonic() > next_look_up:  # a pod's name resolves only some time after its start
                    if place.addresses:
                        gate.admit(peers.networks(peers.resolve(host_of(place.addresses[n]) for n in self._absent)))
                    next_look_up = time.monotonic() + _BEAT_SECONDS
        except BaseException:
            listener.shutdown(socket.SHUT_RDWR)
            raise
        if place.addresses or "error" in answer:  # TensorFlow's server takes its place. Otherwise it turns others away.
            listener.shutdown(socket.SHUT_RDWR)
        roster.announce()
        return answer

    def _call(self, greeting: _Greeting, deadline: float) -> _Answer:
        for connection in _connections(self._meeting, deadline):
            has_answered = False
            with connection, connection.makefile("rb") as lines:
                try:
                    connection.settimeout(_ANSWER_SECONDS)
                    _send(connection, greeting)
                    while first := lines.peek(1)[:1]:
                        if first != b"{":
                            return {"error": self._busy()}
                        answer: _Answer = json.loads(lines.readline(_LONGEST_LINE))
                        if "absent" not in answer:
                            return answer if answer.keys() & {"error", "sources"} else {"error": self._busy()}
                        self._absent, has_answered = answer["absent"], True
                except (TimeoutError, ValueError):
                    if not has_answered:
                        return {"error": self._busy()}
                except OSError:  # rank 0 has ended, or a tunnel to it leads nowhere yet
                    pass
        return {}

    def _busy(self) -> str:
        port, host = port_of(self._meeting), host_of(self._meeting)
        return f"Port {port} of {host} is taken by another job or program. {self._remedy()}"

    def _remedy(self) -> str:
        if self._place.launcher == "TF_CONFIG":
            return "End what uses it, or give this job other ports in TF_CONFIG."
        return "End what uses it, or set TFPAR_PORT to a free port."

    def _explain_absence(self) -> str:
        place = self._place
        absent = {rank: place.addresses[rank] if place.addresses else None for rank in self._absent}
        text = f"{watchdog.absence(absent, timeouts.start())} The workers meet at {self._meeting}."
        hint = f" If workers connect from other addresses than their names have, list those in {peers.ALLOW}."
        return text + hint * (not place.is_on_one_host)


class _Roster:
    """Rank 0's list of the workers that have come."""

    def __init__(self, size: int, own: _Greeting, refusal: str) -> None:
        self._size, self._job, self._refusal = size, own["job"], refusal
        self._present, self._failed = {0: own}, dict[int, tuple[str, float]]()
        self._changed, self._announced = threading.Condition(), threading.Event()
        self._answer: _Answer | None = None
        self._waiting: list[threading.Thread] = []

    def serve(self, listener: socket.socket) -> None:
        listener.settimeout(None)
        with listener, contextlib.suppress(OSError):  # until it is shut down
            while True:
                threading.Thread(target=self._receive, args=(listener.accept()[0],), daemon=True).start()

    def absent(self) -> list[int]:
        return [rank for rank in range(self._size) if rank not in self._present]

    def outcome(self, seconds: float) -> _Answer | None:
        with self._changed:
            if self._changed.wait_for(lambda: len(self._present) == self._size, seconds):
                everyone = [self._present[rank] for rank in range(self._size)]
                sources = sorted({source for each in everyone for source in each["sources"]})
                self._answer = {"addresses": [each["address"] for each in everyone], "sources": sources}
            for rank, (error, since) in self._failed.items():
                if rank not in self._present and time.monotonic() > since + _GRACE_SECONDS:
                    self._answer = {"error": error}
            return self._answer

    def announce(self) -> None:
        """Returns once all have been told: TensorFlow's start lets no other thread run."""
        self._announced.set()
        for thread in self._waiting:
            thread.join()

    def _receive(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError, *_MALFORMED):
            connection.settimeout(_ANSWER_SECONDS)
            greeting: _Greeting = json.loads(lines.readline(_LONGEST_LINE))
            greeting["sources"] = [peers.plain(each) for each in (*greeting["sources"], connection.getpeername()[0])]
            if not self._enter(greeting):
                return _send(connection, {"error": self._refusal})
            try:
                while not self._announced.is_set():
                    _send(connection, {"absent": self.absent()[:100]})
                    self._announced.wait(_BEAT_SECONDS)
                _send(connection, self._answer)
            except OSError:  # it has ended, and may be started again
                with self._changed:
                    del self._present[greeting["rank"]]

    def _enter(self, greeting: _Greeting) -> bool:
        with self._changed:
            if self._answer or greeting["job"] != self._job or greeting["rank"] not in self.absent():
                return False
            if greeting["error"]:
                self._failed[greeting["rank"]] = greeting["error"], time.monotonic()
                return False
            self._failed.pop(greeting["rank"], None)
            self._present[greeting["rank"]] = greeting
            self._waiting.append(threading.current_thread())
            self._changed.notify_all()
            return True


def _send(connection: socket.socket, message: object) -> None:
    connection.sendall(f"{json.dumps(message)}\n".encode())


def _connections(address: str, deadline: float) -> Iterator[socket.socket]:
    """Rank 0 may know this host by another address than the route has. So after silence, the next is tried."""
    others = itertools.cycle([None, *probe.own_addresses()])
    source = next(others)
    while time.monotonic() < deadline:
        try:
            yield socket.create_connection((host_of(address), port_of(address)), 2, (source, 0) if source else None)
        except OSError as error:
            if source or isinstance(error, TimeoutError):
                source = next(others)
        time.sleep(_POLL_SECONDS)


def _own_host(meeting: str) -> str:
    """The address by which this host reaches rank 0's; or on that host, the name that all were given."""
    while True:
        with contextlib.suppress(OSError):  # a pod's name resolves only some time after its start
            family, *_, target = socket.getaddrinfo(host_of(meeting), port_of(meeting), type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(target)  # only looks up the route
                own = route.getsockname()[0]
            return host_of(meeting) if own == target[0] or ipaddress.ip_address(own).is_loopback else own
        time.sleep(_POLL_SECONDS)
