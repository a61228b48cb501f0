"""Several processes on MultiWorkerMirroredStrategy's cluster runtime, each with its GPUs or one CPU replica."""

import contextlib
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfpar import _porting, _private
from tfpar.backends import devices, rendezvous
from tfpar.backends.base import Backend, T
from tfpar.backends.collective_ops import CollectiveOps, Group
from tfpar.backends.collectives import Collectives
from tfpar.cluster import watchdog
from tfpar.cluster.environments import timeouts
from tfpar.cluster.environments.worker_info import WorkerInfo
from tfpar.cluster.network import listeners

_NO_PROXY = "grpc.enable_http_proxy=0"


class MultiWorker(Backend):
    """The strategy connects the workers. The model keeps its ordinary variables."""

    name = "multiworker"

    def __init__(self, place: WorkerInfo) -> None:
        given = place
        if place.size > 1 and not place.addresses:  # only the meeting tells which workers share this host's GPUs
            place = rendezvous.attend(given).place
        super().__init__(place, devices.claim_own_gpus(place, place.replicas))
        self._strategy = self._connect(given) if place.size > 1 else None
        self.uses_nccl = place.size * len(self.devices) > 1 and devices.have_nccl()
        self._groups = [Group([devices.CPU], place.rank, place.size)]
        self._on_host = CollectiveOps(self._groups[0], place.rank, devices.CPU)
        self._members = [self._on_host] * self.is_on_cpu
        self._failures = 0
        self._scope = self._listen() if place.size > 1 else contextlib.nullcontext()
        self._entered = contextlib.ExitStack()
        self._depth = 0

    def connect_devices(self) -> None:
        if not self._members:
            first = self.place.rank * len(self.devices)
            self._groups.append(group := Group(self.devices, first, self.place.size * len(self.devices)))
            self._members = [CollectiveOps(group, rank, device) for rank, device in enumerate(self.devices, first)]

    def collectives(self, local: int) -> Collectives:
        return self._members[local]

    def host_collectives(self) -> Collectives:
        return self._on_host

    def run(self, function: Callable[[int], T]) -> list[T]:
        with contextlib.ExitStack() as stack:
            for member in self._members:
                stack.enter_context(member.tracing_step())
            return super().run(function)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        self._enter(self._depth + 1)
        try:
            yield
        finally:
            self._enter(self._depth - 1)

    def lost_workers(self, error: BaseException) -> dict[int, str | None]:
        text = re.sub(r"\[\[.*?\]\]|\{\{.*?\}\}", "", str(error))  # these name this worker's own devices
        named = {int(task) for task in re.findall(r"/job:worker/replica:0/task:(\d+)", text)} - {self.place.rank}
        # Only rank 0, which runs the coordination service, is lost without being named by it.
        ranks = sorted(named) or ([0] if self.place.rank else [1] if self.place.size == 2 else [])
        return {rank: self.place.addresses[rank] for rank in ranks}

    def release_peers(self) -> None:
        # On a thread: with a frozen coordinator this never returns, and the next collective will say so.
        threading.Thread(target=_post, args=(f"tfpar/failure/{self._failures}",), daemon=True).start()
        self._failures += 1
        self._has_left_step.set()
        for group in self._groups:
            group.renew_keys()
        self._scope = self._listen()
        self._enter(self._depth)

    def _enter(self, depth: int) -> None:
        """Keeps this thread in the current scope for as long as any `interruptible` block is open."""
        self._depth = depth
        self._entered.close()
        if depth:
            self._entered.enter_context(self._scope)

    def _connect(self, given: WorkerInfo) -> tf.distribute.Strategy:
        devices.require_unstarted_runtime(self.name)
        meeting = rendezvous.attend(given)
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"worker": list(self.place.addresses)}),
            task_type="worker",
            task_id=self.place.rank,
            num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
            rpc_layer="grpc",
        )
        # TensorFlow's own limit on the start comes later, since it would not say who is missing.
        _private.set_cluster_timeouts(self.place.size, timeouts.silence(), 2 * timeouts.start() + 30)
        with watchdog.watching_start(timeouts.start(), self.place.addresses), _grpc_settings():
            if self.place.rank:
                rendezvous.await_server(self.place.addresses[0])
            strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
        listeners.keep_from_children(meeting.gate.port)
        _private.close_cluster(_refuse_another_strategy)
        if threading.current_thread() is threading.main_thread():
            # The strategy installs a handler that swallows SIGTERM.
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        return strategy

    def _listen(self) -> contextlib.AbstractContextManager[None]:
        scope, cancel = _private.cancellation_scope()
        self._has_left_step = threading.Event()
        arguments = (f"tfpar/failure/{self._failures}", cancel, self._has_left_step if self.uses_nccl else None)
        threading.Thread(target=_cancel_on_notice, args=arguments, daemon=True, name="tfpar-failures").start()
        return scope


@contextlib.contextmanager
def _grpc_settings() -> Iterator[None]:
    """TensorFlow's server shares its port with the firewall's decoy. Its channels, and no others, ignore http_proxy."""
    options = os.environ.get("TF_GRPC_DEFAULT_OPTIONS", "").split(",")
    os.environ["TF_GRPC_DEFAULT_OPTIONS"] = ",".join(filter(None, dict.fromkeys([*options, _NO_PROXY])))
    before, os.environ["TF_GRPC_REUSE_PORT"] = os.environ.get("TF_GRPC_REUSE_PORT", "false"), "true"
    try:
        yield
    finally:
        os.environ["TF_GRPC_REUSE_PORT"] = before


def _refuse_another_strategy(*_: object, **__: object) -> None:
    raise _porting.refusal(
        "`import tfpar` has joined the other workers already, and a process can do that once. Remove the "
        "MultiWorkerMirroredStrategy."
    )


def _post(key: str) -> None:
    with contextlib.suppress(tf.errors.OpError):  # another worker was first, or the coordinator is gone
        _private.post_notice(key, "released")


def _cancel_on_notice(key: str, cancel: Callable[[], None], has_left_step: threading.Event | None) -> None:
    """NCCL's kernels may ignore the cancellation, so with NCCL the worker must set `has_left_step` in time."""
    with contextlib.suppress(tf.errors.OpError):  # a lost coordinator ends the job too
        _private.await_notice(key)
    # A step that has its gradients should finish its update, rather than leave half of one.
    threading.Event().wait(0.2)
    if has_left_step is None:
        return cancel()
    with watchdog.deadline(timeouts.silence(), lambda: "Another worker has failed, and this one is stuck in NCCL."):
        cancel()
        has_left_step.wait()
