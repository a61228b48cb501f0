"""Runs a step that was written for one device on every replica."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfpar import _private
from tfpar.backends import devices
from tfpar.backends.job import Job
from tfpar.data.shares import Layout, Shares
from tfpar.engine import batch_norm, building, gradients, losses, metrics, micro_batches, mirrors, recompute
from tfpar.engine.inventory import Inventory, Kind
from tfpar.engine.logs import Returned
from tfpar.engine.options import Options
from tfpar.engine.replica import NotCompilable, Replica, acting_as
from tfpar.engine.stopwatch import CollectiveLog


@dataclasses.dataclass(frozen=True)
class Work:
    """What to run, and what becomes of its return value.

    `returns` is "means" for every scalar, "logs" for those that are not a metric's result, or "rows" for
    the value itself from each local replica.
    """

    step: Callable[[Any], Any]
    roots: tuple[Any, ...]
    options: Options
    returns: str


class DistributedStep:
    """A function of one global batch, to be traced or run eagerly."""

    def __init__(self, job: Job, work: Work, inventory: Inventory, first_rows: tf.Variable) -> None:
        self._job, self._layout = job, Layout.of(job)
        self._work, self._inventory, self._first_rows = work, inventory, first_rows
        options, rows = work.options, work.options.micro_batch_size
        self.piece_size = micro_batches.PieceSize(1 if isinstance(rows, str) else rows) if rows else None
        self._divided = job.num_replicas > 1 or bool(self.piece_size)
        self._losses = losses.live_losses() if self._divided and work.returns != "rows" else []
        self.profiled = options.profile
        self.logs = [CollectiveLog() for _ in self._layout.local if options.profile and job.num_replicas > 1]
        self.returned: Returned | None = None
        self.trains = False  # known once it has been traced
        self.user_graph: tf.Graph | None = None  # the last that the user's step was traced into

    def __call__(self, shares: Shares, xla: str = "off") -> Any:
        backend = self._job._backend
        with self._hooks(), mirrors.switching(self._inventory, backend.devices) as switch:

            def on_replica(local: int) -> Any:
                switch(local)
                _private.use_global_seed_generator(self._inventory.seed_generator)
                index, batch = self._layout.local[local], shares.batches[local]
                log = self.logs[local] if self.logs else None
                replica = Replica(backend, index, shares.rows, batch, self._work.options, lambda: switch(local), log)
                with acting_as(replica), self._own_graph(index), self._undone_without_rows(replica):
                    return self._run(replica, xla)

            results = backend.run(on_replica)
        if self._work.returns == "rows":
            return results
        with tf.device(devices.CPU):
            return tf.add_n(results)

    def _run(self, replica: Replica, xla: str) -> Any:
        if xla == "model" and replica.options.recompute:
            raise NotCompilable("it would merge what `recompute` repeats with the forward pass again")
        replica.xla = "off" if xla == "off" else "optimizer"
        if self.piece_size:
            once_only = {
                id(entry.variable.handle): entry.name
                for entry in self._inventory.entries
                if entry.kind is Kind.SHARED and entry.variable is not self._first_rows
            }
            return micro_batches.run_in_pieces(replica, self._on_rows, self.piece_size, once_only, xla == "model")
        if xla != "model":
            return self._on_rows(replica)

        def in_xla(batch: Any) -> Any:
            replica.batch, replica.xla = batch, "off"
            return self._on_rows(replica)

        if replica.count == 1:
            return tf.function(in_xla, jit_compile=True, autograph=False)(replica.batch)
        return _with_updates_after_xla(replica, in_xla)

    def _on_rows(self, replica: Replica) -> Any:
        with recompute.rewriting(replica) if replica.options.recompute else contextlib.nullcontext():
            value = self._work.step(replica.batch)
        self.user_graph = tf.compat.v1.get_default_graph()
        self.trains |= replica.has_updated
        if self._work.returns == "rows":
            return value
        self.returned = Returned(replica, value, read_metrics=self._work.returns == "logs")
        return self.returned.vector

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        inventory, count, recomputed = self._inventory, self._layout.count, self._work.options.recompute
        wanted = [
            gradients.optimizer_hooks(inventory, self._divided),
            metrics.metric_hooks(inventory, self._divided, self._first_rows),
            batch_norm.batch_norm_hooks(inventory, self._divided),
        ]
        if self._divided:
            wanted.append(losses.loss_hooks(inventory, self._losses))
        if isinstance(recomputed, tuple):
            wanted.append(recompute.layer_hooks(inventory.layers, recomputed))
        with contextlib.ExitStack() as stack:
            for hook in itertools.chain(*wanted):
                stack.enter_context(hook)
            if count > 1 and tf.executing_eagerly():
                stack.enter_context(building.functions_inlined())
            yield

    @contextlib.contextmanager
    def _own_graph(self, index: int) -> Iterator[None]:
        """Gives the replica its own traces of nested functions and its own `tf.random` draws."""
        if tf.executing_eagerly():
            yield
            return
        graph = tf.compat.v1.get_default_graph()
        seed = graph.seed
        graph.seed = seed if seed is None else seed + index
        try:
            with _private.fresh_traces():
                yield
        finally:
            graph.seed = seed

    @contextlib.contextmanager
    def _undone_without_rows(self, replica: Replica) -> Iterator[None]:
        """A borrowed row must not count in metrics or moving statistics."""
        kinds = (Kind.METRIC, Kind.AVERAGE) if replica.count > 1 else ()
        variables = [entry.variable for entry in self._inventory.entries if entry.kind in kinds]
        before = [variable.read_value() for variable in variables]
        yield

        def undo() -> None:
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)

        if variables:
            tf.cond(replica.has_rows, lambda: None, undo)


def _with_updates_after_xla(replica: Replica, step: Callable[[Any], Any]) -> Any:
    """XLA cannot hold a collective. So compile the step without its updates, then sum and apply them."""
    updates: list[gradients.Update] = []

    def without_updates(batch: Any) -> tuple[Any, list[Any]]:
        replica.postponed = updates
        try:
            value = step(batch)
        finally:
            replica.postponed = None
        for update in updates:
            update.require_unused_afterwards()
        return value, [update.gradients for update in updates]

    value, all_gradients = tf.function(without_updates, jit_compile=True, autograph=False)(replica.batch)
    replica.xla = "optimizer"
    for update, own in zip(updates, all_gradients, strict=True):
        update.run(list(own))
    return value
