"""One replica a process, on Horovod's raw collectives.

Horovod's Keras wrappers do not work on Keras 3: DistributedOptimizer silently never reduces.
"""

import atexit
import concurrent.futures
import contextlib
import dataclasses
import importlib
import importlib.util
import math
import os
import socket
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from types import ModuleType

import tensorflow as tf

from tfpar import _porting
from tfpar.backends import devices
from tfpar.backends.base import Backend
from tfpar.backends.collectives import Collectives
from tfpar.backends.horovod_ops import HorovodOps, met_a_join
from tfpar.cluster import watchdog
from tfpar.cluster.environments import timeouts
from tfpar.cluster.environments.worker_info import WorkerInfo
from tfpar.cluster.launcher import probe
from tfpar.cluster.network import listeners, peers
from tfpar.errors import SetupError

_OTHER_MPI = (
    "It may have been built against another MPI. Run `tfpar install-horovod` with this one's mpicxx first on PATH, or "
    "set TFPAR_BACKEND=multiworker and MASTER_ADDR (the host of rank 0)."
)
_SHUT_DOWN = "Horovod has been shut down"
_BEAT_SECONDS = 1


class Horovod(Backend):
    name = "horovod"
    compressed_types = ("float16",)

    def __init__(self, place: WorkerInfo) -> None:
        self._hvd = hvd = _load()
        if place.knows_neighbours:
            devices.claim_own_gpus(place, 1)
        if place.launcher not in ("python", "horovodrun") and not hvd.mpi_built():
            raise SetupError(
                f"This job was started by {place.launcher}, but Horovod was built without MPI. Install MPI's "
                "development files and run `tfpar install-horovod` again, or start it with `tfpar launch`."
            )
        on_gloo = "HOROVOD_GLOO_RENDEZVOUS_PORT" in os.environ and os.environ.get("HOROVOD_CONTROLLER") == "gloo"
        self._heartbeats = _Heartbeats(place.rank, place.size) if on_gloo and place.size > 1 else None
        uses_nccl = place.size > 1 and devices.default() != devices.CPU and bool(hvd.nccl_built())
        is_watched = uses_nccl or (place.size > 1 and not on_gloo)
        alone = [hvd.ProcessSet([rank]) for rank in range(place.size) if is_watched]
        if alone and hvd.is_initialized():
            fix = "Replace it with job = tfpar.init(). After that, hvd.rank() and hvd.size() still work."
            raise SetupError(
                "On MPI or NCCL tfpar must start Horovod itself, or it could not notice a frozen worker. Replace "
                f"hvd.init() with tfpar.init().{_porting.advice(init=fix)}"
            )
        self._open_blocks, self._stuck_since = 0, math.inf
        self._listeners = listeners.OfLibrary()
        self._knows_hosts = place.is_on_one_host or peers.are_told_by_launch(place)
        # Gloo has one limit for the start and for silence, and aborts without a name. So wait here first.
        with watchdog.deadline(timeouts.start(), self._explain_absence):
            if self._heartbeats:
                self._heartbeats.await_all()
            try:
                with self._listeners.starting(peers.before_meeting(place)):
                    hvd.init(process_sets=alone)
            except ValueError as error:  # as it does when a rank of those sets is not in the job
                raise SetupError(f"Horovod did not start under {place.launcher}. {_OTHER_MPI}") from error
        if place.launcher != "python" and hvd.size() != place.size:
            mismatch = f"{place.launcher} started {place.size} workers, and Horovod sees {hvd.size()}."
            raise SetupError(f"{mismatch} {_OTHER_MPI}")
        found = {name: getattr(hvd, name)() for name in ("rank", "size", "local_rank", "local_size")}
        place = dataclasses.replace(place, **found)
        if not place.knows_neighbours:
            devices.claim_own_gpus(place, 1)
        super().__init__(place, [devices.default()])
        self.uses_nccl = uses_nccl
        self._collectives = HorovodOps(hvd, self.devices[0] if self.uses_nccl else devices.CPU, self.uses_nccl)
        self._host_collectives = HorovodOps(hvd, devices.CPU)
        if alone:
            _repeat(lambda: self._require_progress(alone[hvd.rank()]))

    def close_ports(self, gather: Callable[[list[str]], list[list[str]]]) -> None:
        if not self._knows_hosts:
            addresses = {address for own in gather(probe.own_addresses()) for address in own}
            self._listeners.admit(peers.networks(addresses))
            listeners.close_launcher(self.place, addresses)

    def collectives(self, local: int) -> Collectives:
        return self._collectives

    def host_collectives(self) -> Collectives:
        return self._host_collectives

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        self._open_blocks += 1
        try:
            yield
        finally:
            self._open_blocks -= 1

    def was_released(self, error: BaseException) -> bool:
        return super().was_released(error) or met_a_join(error) or (self.uses_nccl and _SHUT_DOWN in str(error))

    def lost_workers(self, error: BaseException) -> dict[int, str | None]:
        if self._heartbeats:
            return self._heartbeats.silent()
        return {1 - self.place.rank: None} if self.place.size == 2 else {}

    def release_peers(self) -> None:
        # TensorFlow takes the join op, which has no input, for a constant, and runs it once per function.
        with tf.device(devices.CPU):
            tf.function(lambda: self._hvd.join(), autograph=False).get_concrete_function()()

    def end_job(self) -> bool:
        """Shuts Horovod down: `join` answers on one device only, and peers may be waiting on the CPU or the GPU."""
        with watchdog.deadline(timeouts.silence(), lambda: "A worker has failed, and Horovod does not shut down."):
            self._hvd.shutdown()
        return False

    def _explain_absence(self) -> str:
        return watchdog.absence(self._heartbeats.silent() if self._heartbeats else {}, timeouts.start())

    def _require_progress(self, only_me: object) -> None:
        """MPI and NCCL have no timeout. Even a sum over one worker waits for every worker's background thread."""

        def explain() -> str:
            return f"{watchdog.naming(self.lost_workers(TimeoutError()))} is frozen or cut off."

        try:
            with watchdog.deadline(timeouts.silence(), explain), tf.device(devices.CPU):
                self._hvd.allreduce(tf.zeros(1), op=self._hvd.Sum, name="tfpar_alive", process_set=only_me)
        except (tf.errors.OpError, ValueError):  # Horovod has shut down, which a call under way may never notice
            self._stuck_since = min(self._stuck_since, time.monotonic()) if self._open_blocks else math.inf
            if self.uses_nccl and time.monotonic() - self._stuck_since > timeouts.silence():
                watchdog.abort("Another worker has failed, and this one is stuck in NCCL.")


class _Heartbeats:
    """Each worker counts up on horovodrun's rendezvous server, since Horovod's errors do not say who is missing."""

    def __init__(self, rank: int, size: int) -> None:
        host, port = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"]
        self._url = f"http://{host}:{port}/tfpar/"
        self._rank, self._size, self._beats = rank, size, 0
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        _repeat(self._beat)

    def await_all(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                if all(self._read_all()):
                    return
            threading.Event().wait(0.05 + 0.002 * self._size)

    def silent(self) -> dict[int, str | None]:
        """The ranks whose counter stands still, with their hosts. One that is cut off finds only itself."""
        try:
            before = self._read_all()
            threading.Event().wait(2.5 * _BEAT_SECONDS)
            after = self._read_all()
        except OSError:
            return {self._rank: socket.gethostname()}
        return {rank: now and now.split()[0] for rank, now in enumerate(after) if now == before[rank]}

    def _beat(self) -> None:
        self._beats += 1
        text = f"{os.environ.get('HOROVOD_HOSTNAME') or socket.gethostname()} {self._beats}"
        request = urllib.request.Request(f"{self._url}{self._rank}", text.encode(), method="PUT")
        with contextlib.suppress(OSError):
            self._opener.open(request, timeout=2).close()

    def _read_all(self) -> list[str | None]:
        def read(rank: int) -> str | None:
            try:
                with self._opener.open(f"{self._url}{rank}", timeout=2) as answer:
                    return answer.read().decode()
            except urllib.error.HTTPError:  # it has never written
                return None

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            return list(pool.map(read, range(self._size)))


def _repeat(beat: Callable[[], None]) -> None:
    """Calls `beat` on a thread until the program ends."""
    ended = threading.Event()

    def loop() -> None:
        beat()
        while not ended.wait(_BEAT_SECONDS):
            beat()

    thread = threading.Thread(target=loop, daemon=True, name="tfpar-heartbeat")
    thread.start()
    atexit.register(thread.join, 2)
    atexit.register(ended.set)  # runs first


def _load() -> ModuleType:
    if importlib.util.find_spec("horovod") is None:
        raise SetupError(
            "The 'horovod' backend was asked for, but Horovod is not installed. Run `tfpar install-horovod`, "
            "or use `tfpar launch --backend multiworker`, which needs nothing more."
        )
    os.environ.setdefault("HOROVOD_IDLE_MS", "20")  # for tfpar's build. In others, a collective waits for a cycle.
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "1")
    os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", "0")  # the gradients come fused, and would be copied again
    os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(math.ceil(timeouts.silence())))
    try:
        return importlib.import_module("horovod.tensorflow")
    except Exception as error:  # Horovod raises types of its own for a build that does not match
        raise SetupError(
            f"Horovod does not load with TensorFlow {tf.__version__} ({error}). Run `tfpar install-horovod`."
        ) from error
