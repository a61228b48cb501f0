"""Takes a job's workers from a Ray cluster.

Ray reserves each worker's resources for an actor, its `Agent`. That starts an ordinary worker on its node, and passes
files, output, signals and questions on. So a job on Ray is supervised like any other.
"""

import contextlib
import functools
import math
import numbers
import os
import queue
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tfpar.cluster import cores
from tfpar.cluster.environments import timeouts
from tfpar.cluster.environments.worker_info import address_of
from tfpar.cluster.launcher import commands, host_folders, output, probe, worker
from tfpar.cluster.launcher.commands import Command, Launch
from tfpar.cluster.network import peers
from tfpar.errors import Interrupted, SetupError, WorkerError
from tfpar.launching import questions, sites, warm

Resources = Mapping[str, float]
_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
_AGENT_THREADS = 8  # its two streams, its questions and its exit code each keep one waiting
_ENDING_SECONDS = 15


class Agent:
    """Runs in an actor, for one job after another."""

    def __init__(self, resources: Resources) -> None:
        self._resources, self._job = resources, contextlib.ExitStack()

    def begin(self) -> tuple[str, str, list[str]]:
        """The new job's folder, an address for its worker, and all addresses of this node."""
        self.end()
        self._folder = host_folders.LocalFolder(self._job.enter_context(tempfile.TemporaryDirectory(prefix="tfpar-")))
        self._signals: list[int] = []
        self._questions, self._answers = queue.SimpleQueue[bytes | None](), queue.SimpleQueue[bytes]()
        self._job.callback(self._questions.put, None)
        host = ray.util.get_node_ip_address()
        return self._folder.path, address_of(host, probe.free_ports(1)[0]), [host, *probe.own_addresses()]

    def write(self, name: str, data: bytes) -> None:
        self._folder.write(name, data)

    def read(self, name: str) -> bytes | None:
        return self._folder.read(name)

    def start(self, command: Command, folder: str, asks: bool) -> None:
        assert command.rank is not None
        if asks:
            self._job.enter_context(questions.answering(self._folder.path, command.rank, self._pass_on))
            self._job.callback(self._answers.put, b"")
        with contextlib.suppress(OSError):  # a node that lacks it stays in Ray's working directory
            os.chdir(folder)
        threads = cores.thread_settings(max(1, int(self._resources.get("CPU", 1))))
        own = cores.settings(1) | commands.own_environment() | threads | command.environment
        own["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
        own["PYTHONPATH"] = os.pathsep.join([*sys.path, own["PYTHONPATH"]])
        arguments = [sys.executable, worker.__file__, *command.program]
        self._process = warm.start(Command(command.rank, arguments, own, command.hosts), self._signals)
        self._job.callback(self._process.end)

    def output(self, name: str) -> bytes:
        """The next bytes of "stdout" or "stderr"; none once it has ended."""
        stream = getattr(self._process, name)
        if not (data := stream.read(2**16)):
            stream.close()
        return bytes(data)

    def wait(self) -> int:
        process = self._process
        while (code := process.poll()) is None:
            time.sleep(0.02)
        return code

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        self._signals.append(1)  # which ends a start that still waits for the imports
        self._process.end()

    def next_question(self, answer: bytes | None) -> bytes | None:
        """`answer` is to the one before. None means that the job has ended."""
        if answer is not None:
            self._answers.put(answer)
        return self._questions.get()

    def end(self) -> None:
        self._job.close()

    def _pass_on(self, question: bytes) -> bytes:
        self._questions.put(question)
        return self._answers.get()


class _Remote:
    """An agent's folder and worker, as the caller sees them."""

    path: str
    stdin: IO[bytes] | None = None
    stdout: IO[bytes] | None = None
    stderr: IO[bytes] | None = None

    def __init__(self, actor: Any, path: str, address: str) -> None:
        self._actor, self.path, self.address = actor, path, address
        self._code: int | None = None

    def write(self, name: str, data: bytes) -> None:
        ray.get(self._actor.write.remote(name, data))

    def read(self, name: str) -> bytes | None:
        try:
            return ray.get(self._actor.read.remote(name), timeout=timeouts.silence())
        except RayError as error:
            raise SetupError(f"The worker's files at {self.address} cannot be read: {error}") from None

    def start(self, command: Command, answer: questions.Answer | None) -> None:
        """It does not wait, so that all nodes import TensorFlow at the same time."""
        started = self._actor.start.remote(command, os.getcwd(), answer is not None)
        tasks: list[Callable[[], None]] = [functools.partial(self._wait, started)]
        tasks += [functools.partial(self._answer, answer)] if answer else []
        for name in "stdout", "stderr":
            reading, writing = os.pipe()
            setattr(self, name, open(reading, "rb", buffering=0))  # noqa: SIM115 - its reader closes it
            tasks.append(functools.partial(self._copy, started, name, writing))
        for task in tasks:
            threading.Thread(target=task, name="tfpar-ray", daemon=True).start()

    def poll(self) -> int | None:
        return self._code

    def send_signal(self, number: int) -> None:
        self._actor.send_signal.remote(int(number))

    def end(self) -> None:
        with contextlib.suppress(RayError):
            ray.get(self._actor.kill.remote(), timeout=_ENDING_SECONDS)

    def _wait(self, started: ray.ObjectRef) -> None:
        try:
            ray.get(started)
            self._code = ray.get(self._actor.wait.remote())
        except RayError as error:
            output.say(f"Ray has lost the worker at {self.address}: {str(error).strip().splitlines()[-1]}")
            self._code = 1

    def _copy(self, started: ray.ObjectRef, name: str, descriptor: int) -> None:
        with open(descriptor, "wb", buffering=0) as pipe, contextlib.suppress(RayError, BrokenPipeError):
            ray.get(started)
            while data := ray.get(self._actor.output.remote(name)):
                pipe.write(data)

    def _answer(self, answer: questions.Answer) -> None:
        reply = None
        with contextlib.suppress(RayError):
            while (question := ray.get(self._actor.next_question.remote(reply))) is not None:
                reply = answer(question)


class RaySite:
    """The agents of one job at a time. Ray starts one anew, on any node, if it is lost."""

    def __init__(self, actors: list[Any]) -> None:
        self._actors = actors

    @contextlib.contextmanager
    def prepared(self, launch: Launch, signals: list[int], answer: sites.Answer | None) -> Iterator[sites.Prepared]:
        def plan(launch: Launch) -> list[Command]:
            return commands.plan_for_addresses(launch, [each.address for each in remotes], sources)

        def start(command: Command) -> _Remote:
            assert command.rank is not None
            remotes[command.rank].start(command, answer and functools.partial(answer, command.rank))
            return remotes[command.rank]

        try:
            begun = _awaited([each.begin.options(max_task_retries=-1).remote() for each in self._actors], signals)
            remotes = [_Remote(actor, *place) for actor, (*place, _) in zip(self._actors, begun, strict=True)]
            sources = {peers.plain(address) for *_, addresses in begun for address in addresses}
            yield sites.Prepared(remotes, plan, start)
        except RayError as error:
            raise WorkerError(f"Ray could not run the job's workers. Every node needs tfpar. {error}") from None
        finally:
            ending = [each.end.remote() for each in self._actors]
            ray.wait(ending, num_returns=len(ending), timeout=_ENDING_SECONDS)


class RayCluster:
    """The connection to a cluster, and what each worker needs there. `asked` is the argument `ray`."""

    def __init__(self, asked: object) -> None:
        amounts = dict(asked) if isinstance(asked, Mapping) else {}
        is_valid = all(isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in amounts.values())
        if not (asked is True or (is_valid and any(amounts.values()))):
            raise SetupError(f'ray is {asked!r}. Pass True, or a worker\'s resources, as in {{"CPU": 4, "GPU": 1}}.')
        if not ray.is_initialized():
            try:
                ray.init(os.environ.get("RAY_ADDRESS") or "auto")
            except ConnectionError:
                raise SetupError("No Ray cluster was found. Call ray.init() first, or set RAY_ADDRESS.") from None
        amounts = amounts or {"GPU": min(1, ray.cluster_resources().get("GPU", 0))}
        self._resources = {name: amount for name, amount in ({"CPU": 1} | amounts).items() if amount}

    def free_workers(self) -> int:
        free = ray.available_resources()
        return min(int(free.get(name, 0) // amount) for name, amount in self._resources.items())

    @contextlib.contextmanager
    def reserved(self, launch: Launch, jobs: int, signals: list[int]) -> Iterator[list[RaySite]]:
        """A site for each of several jobs that run at once. A job's workers get as few nodes as can be."""
        bundle = {name: amount * launch.replicas / launch.processes for name, amount in self._resources.items()}
        options: dict[str, Any] = {option: bundle.get(name, 0) for name, option in _OPTIONS.items()}
        options["resources"] = {name: amount for name, amount in bundle.items() if name not in _OPTIONS}
        options["max_concurrency"] = _AGENT_THREADS
        agent: Any = ray.remote(max_restarts=-1, **options)(Agent)
        if self.free_workers() < (count := jobs * launch.replicas):
            output.say(f"Waiting for Ray to find room for {count} worker(s) with {self._resources} each.")
        with contextlib.ExitStack() as stack:
            found = []
            for _ in range(jobs):
                group = ray.util.placement_group([bundle] * launch.processes)
                stack.callback(ray.util.remove_placement_group, group)  # which ends its actors
                places = (PlacementGroupSchedulingStrategy(group, index) for index in range(launch.processes))
                found.append([agent.options(scheduling_strategy=each).remote(bundle) for each in places])
            try:
                _awaited([actor.end.remote() for actors in found for actor in actors], signals)
            except RayError as error:
                raise SetupError(f"Ray could not start a worker. Install tfpar on every node. {error}") from None
            yield [*map(RaySite, found)]


def _awaited(calls: list[ray.ObjectRef], signals: list[int]) -> list[Any]:
    deadline = time.monotonic() + timeouts.start()
    while ray.wait(calls, num_returns=len(calls), timeout=0.1)[1]:
        if signals:
            raise Interrupted(128 + signals[0])
        if time.monotonic() > deadline:
            raise SetupError(
                f"Ray has found no room for the workers in {timeouts.start():.0f} s. Ask for fewer, or add nodes; "
                "`ray status` shows what is free. TFPAR_TIMEOUT sets how long to wait."
            )
    return ray.get(calls)
