"""`tfpar.launch`: sends a function to the workers of a new job, and waits for its outcome."""

import contextlib
import dataclasses
import importlib.util
import numbers
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tfpar.cluster.environments import timeouts
from tfpar.cluster.launcher import commands, output, probe
from tfpar.cluster.launcher import hosts as host_lists
from tfpar.cluster.launcher.commands import Launch
from tfpar.cluster.launcher.hosts import Host
from tfpar.cluster.launcher.supervisor import Supervisor, catching_signals
from tfpar.errors import Interrupted, SetupError, WorkerError
from tfpar.launching import calls, pickling, sites
from tfpar.launching.calls import Generators, Outcome

if TYPE_CHECKING:
    from tfpar.launching.ray_site import RayCluster

T = TypeVar("T")
_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"


def launch(
    function: Callable[..., T],
    n: int | None = None,
    args: Sequence[object] = (),
    backend: str | None = None,
    hosts: str | Sequence[str] | Mapping[str, int] | None = None,
    *,
    env: Mapping[str, str] | None = None,
    ray: bool | Mapping[str, float] = False,
) -> T:
    """Runs `function(*args)` on every worker of a new job, and returns the chief's result.

    The workers get copies of all that the function uses, so return the model that it trains. A worker's exception is
    raised here, with its traceback as the cause.

    Args:
        function: Any function, also a closure or one from a notebook's cell.
        n: The number of replicas: devices for "mirrored", else processes. By default all slots of `hosts`, or all
            local GPUs.
        args: The function's arguments, as a tuple.
        backend: "multiworker", "horovod", "mirrored" or "single". By default `TFPAR_BACKEND`, or else "multiworker".
        hosts: Where to run, over ssh: "a:2,b:2", ["a:2", "b:2"] or {"a": 2, "b": 2}. By default this machine.
        env: Environment variables for every worker.
        ray: Takes the workers from the Ray cluster of `ray.init` or `RAY_ADDRESS`. True gives each one CPU, and one GPU
            if the cluster has any. Or pass each worker's resources, as in {"CPU": 4, "GPU": 1}.

    Raises:
        SetupError: The job cannot start with these replicas, hosts and backend.
        WorkerError: A worker was killed or lost.
        pickle.PicklingError: The function or its result holds something that cannot be copied, such as a dataset.
    """
    listed = _read_hosts(hosts)
    if listed and ray:
        raise SetupError("Both hosts and ray are given. Pass one: Ray chooses the hosts itself.")
    if n is None and (ray or not (n := sum(host.slots for host in listed) or len(probe.gpu_ids()))):
        raise SetupError("Say how many replicas to start, as in tfpar.launch(function, n=2), or name hosts.")
    job = FunctionJob(function, args, require_count("n", n), backend, listed, ray)
    with stoppable() as signals, contextlib.ExitStack() as stack:
        site: sites.Site = sites.Hosts(listed) if listed else sites.ThisMachine()
        if job.on_ray:
            (site,) = stack.enter_context(job.on_ray.reserved(job.launch, 1, signals))
        outcome = job.run(site, signals, Generators.take(), env or {})
    result = job.read(outcome)
    if outcome.dropped_models:
        warnings.warn(
            f"The workers trained copies of the model {outcome.dropped_models[0]!r}, and the one here is unchanged. "
            "Return it from the function: model = tfpar.launch(...).",
            stacklevel=2,
        )
    return result


class FunctionJob:
    """A function that is ready to be run as a job, any number of times and from any thread."""

    def __init__(
        self,
        function: object,
        args: Sequence[object],
        replicas: int,
        backend: str | None,
        listed: Sequence[Host] = (),
        ray: object = False,
    ) -> None:
        if calls.IMPORTING in os.environ:
            raise SetupError(
                "The module of a launched function starts a job when a worker imports it. Put that call under "
                '`if __name__ == "__main__":`.'
            )
        if not callable(function):
            kind = type(function).__name__
            raise TypeError(f"The function is a {kind}. Pass the function itself, without calling it.")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args is a {type(args).__name__}. Pass a tuple, as in args=(value,).")
        backend = commands.choose_backend(backend, replicas, bool(listed))
        self.launch = Launch(backend, replicas, ["-m", "tfpar.launching.callee"], timeouts.silence())
        self.on_ray = _ray_cluster(ray, backend) if ray else None
        commands.require_backend(backend)
        self._call, self._known = calls.pack(function, args)
        if not listed or any(host.is_local() for host in listed):
            _leave_gpu_memory()

    def run(
        self,
        site: sites.Site,
        signals: list[int],
        generators: Generators,
        env: Mapping[str, str],
        name: str = "",
        answer: sites.Answer | None = None,
    ) -> Outcome:
        """The chief's outcome, or that of the worker that failed. It raises `Interrupted` once there are `signals`."""
        launch = self.launch
        with site.prepared(launch, signals, answer) as prepared:
            by_rank = prepared.folders
            for folder in dict.fromkeys(by_rank):
                folder.write(calls.CALL_FILE, self._call)
                folder.write(calls.GENERATORS_FILE, pickle.dumps(generators))
            exported = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            exported |= {name: str(value) for name, value in env.items()}
            program = [*launch.program, *(folder.path for folder in by_rank)]
            planned = prepared.plan(dataclasses.replace(launch, program=program, exported=exported))
            supervisor = Supervisor(planned, launch.timeout, signals, name, prepared.start)
            failures = supervisor.run()
            if signals:
                raise Interrupted(128 + signals[0])
            rank, data = failures[0].rank if failures else 0, None
            if rank is not None:
                with contextlib.suppress(*[SetupError] * bool(failures)):  # its host may be lost
                    data = by_rank[rank].read(calls.outcome_file(rank))
        outcome: Outcome | None = pickle.loads(data) if data else None
        if outcome and outcome.traceback:
            text = f"This is the traceback of rank {rank} (on {planned[0].hosts[rank or 0]}).\n\n{outcome.traceback}"
            raise self._exception(outcome, WorkerError(text, [rank or 0]))
        if failures:
            text = f"The job's {supervisor.describe(failures[0])}\n{failures[0].text}"
            raise WorkerError(text.strip(), [] if rank is None else [rank])
        if not outcome:
            raise WorkerError("The chief's process ended before the function had returned.", [0])
        return outcome

    def read(self, outcome: Outcome) -> Any:
        result = pickling.unpack(outcome.value, self._known)
        if outcome.left_behind:
            error = pickle.PicklingError(
                f"The function has finished, but its result holds a {outcome.left_behind[0]}, which cannot leave the "
                "worker. This error's `result` attribute has the rest, with None in that place."
            )
            error.result = result  # type: ignore[attr-defined]
            raise error
        return result

    def _exception(self, outcome: Outcome, cause: WorkerError) -> BaseException:
        with contextlib.suppress(Exception):  # if it cannot be unpacked, the traceback still tells all
            if isinstance(error := pickling.unpack(outcome.value, self._known), BaseException):
                error.__cause__ = cause
                return error
        return cause


@contextlib.contextmanager
def stoppable() -> Iterator[list[int]]:
    """A signal in this block first ends the jobs that are given its list, and then acts on this process as usual."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    signals: list[int] = []
    try:
        with catching_signals() as signals:
            yield signals
    except BaseException:
        if not signals:
            raise
    finally:
        output.flush(2 if signals else None)
    if signals:
        signal.raise_signal(signals[0])
        raise KeyboardInterrupt if signals[0] == signal.SIGINT else Interrupted(128 + signals[0])


def _ray_cluster(asked: object, backend: str) -> "RayCluster":
    if backend == "horovod":
        raise SetupError("tfpar does not run Horovod on Ray. Use the multiworker backend.")
    if importlib.util.find_spec("ray") is None:
        raise SetupError("Ray is not installed. Install tfpar with its `ray` extra.")
    from tfpar.launching.ray_site import RayCluster

    return RayCluster(asked)


def require_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise SetupError(f"{name} is {value!r}. Pass a whole number from 1 up.")
    return int(value)


def _read_hosts(hosts: str | Sequence[str] | Mapping[str, int] | None) -> list[Host]:
    if isinstance(hosts, Mapping):
        hosts = [f"{name}:{slots}" for name, slots in hosts.items()]
    if hosts is None:
        return []
    return host_lists.from_list(hosts if isinstance(hosts, str) else ",".join(map(str, hosts)), "hosts")


def _leave_gpu_memory() -> None:
    """With its first tensor, such as a returned model's, TensorFlow would take all memory of every GPU."""
    if os.environ.get(_GROWTH) == "true":
        return
    if tf := sys.modules.get("tensorflow"):
        from tfpar import _private

        if _private.runtime_has_started():
            config = tf.config.experimental
            gpus = tf.config.get_visible_devices("GPU")
            if any(not tf.config.get_logical_device_configuration(g) and not config.get_memory_growth(g) for g in gpus):
                warnings.warn(
                    f"TensorFlow in this process holds the GPUs' memory, and the workers may find too little. Start "
                    f"it again with {_GROWTH}=true.",
                    stacklevel=4,
                )
            return
    os.environ.setdefault(_GROWTH, "true")
