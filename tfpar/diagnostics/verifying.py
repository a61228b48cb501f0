"""`verify`: one step of tfpar beside one of plain Keras, undone afterwards."""

import contextlib
import dataclasses
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar, cast

import keras
import tensorflow as tf

from tfpar._random_state import keeping_random_state
from tfpar.backends.communicator import Communicator
from tfpar.backends.job import communicator
from tfpar.compiler.ir import effects, importer, tags
from tfpar.compiler.ir.graph import Effect, Node
from tfpar.data.adapters.iterables import SingleBatch
from tfpar.data.adapters.per_worker import PerWorker
from tfpar.data.batch_shards import count_rows, join, row_leaves, spec_of
from tfpar.data.source import NO_BATCHES
from tfpar.data.stream import Position, Stream
from tfpar.diagnostics import comparing, explaining, subjects, verification
from tfpar.diagnostics.comparing import Quantity, Run, Verdict
from tfpar.diagnostics.oracle import Oracle, UnfitError, named_scalars
from tfpar.diagnostics.subjects import Subject
from tfpar.diagnostics.verification import Verification
from tfpar.errors import VerificationError
from tfpar.options import Options, require_count
from tfpar.runtime.driver import Driver, Observer
from tfpar.runtime.sessions import JobState, session
from tfpar.runtime.tracing.undoing import keeping_values
from tfpar.runtime.tuning.agreement import coarsest
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.inventory import Inventory
from tfpar.training.fitting import fit
from tfpar.training.loop import Loop

T = TypeVar("T")
_MANY_EPOCHS = 10**6  # so that the step gets the compile config that the tuner remembers for a long run


def verify(
    model: keras.Model | Loop,
    x: object = None,
    y: object = None,
    batch_size: int | None = None,
    *,
    sample_weight: object = None,
    class_weight: Mapping[int, float] | None = None,
    **options: object,
) -> Verification:
    """Checks on the job's own devices that tfpar's step equals that of plain, uncompiled Keras, and undoes both.

    Every worker calls it, and gets the same result or error.

    Args:
        model: A compiled model, for the step of `fit`, or a `tfpar.Loop`.
        x: The inputs as arrays, or global batches; for a Loop, its data. Only the first batch is used, and an iterator
            loses it.
        y: The targets, if `x` holds arrays.
        batch_size: The rows of the global batch, if `x` holds arrays. By default 32.
        sample_weight: A weight in the loss for each row, if `x` holds arrays.
        class_weight: A weight in the loss for each class number. A Loop takes none.
        **options: Those of `fit`, such as `shard` or `xla`; by default, a Loop's own. Those that do not shape the step,
            such as `epochs` or `checkpoint_dir`, have no effect.

    Returns:
        What was compared, and the largest difference.

    Raises:
        tfpar.VerificationError: The steps differ by more than rounding. Its `layers` says where.
        ValueError: The step cannot be compared with one device's.
    """
    if unknown := sorted(set(options) - set(inspect.signature(fit).parameters)):
        raise TypeError(f"tfpar.verify has no option {unknown[0]!r}. It takes those of tfpar.fit.")
    job, names = communicator(), {each.name for each in dataclasses.fields(Options)}
    if JobState.of(job).open_epochs:
        raise ValueError("tfpar.verify was called in the middle of an epoch. Call it before fit, or between epochs.")
    steps = options.get("steps_per_epoch")
    with (
        subjects.examining(model, "verify", class_weight, {n: options[n] for n in names & set(options)}) as subject,
        contextlib.ExitStack() as undoing,
    ):
        data, outcome = subjects.packed(model, x, y, sample_weight, batch_size), None
        with session(job, "tfpar.verify"):
            try:
                source = _first_batch(job, subject, data, batch_size, steps if isinstance(steps, int) else None)
                outcome = _Check(job, subject, source, undoing).run()
            except (UnfitError, VerificationError) as error:  # all have it, and inside a session it would end NCCL
                failure = error
    if outcome is None:
        raise failure
    if outcome.unchecked and job.is_chief:
        warnings.warn(outcome.caveat, stacklevel=2)
    return outcome


def _first_batch(
    job: Communicator, subject: Subject, data: object, batch_size: int | None, steps: int | None
) -> SingleBatch:
    """The chief's, or the workers' own ones joined."""
    is_per_worker = isinstance(data, PerWorker) and job.num_workers > 1
    require_count("batch_size", batch_size)
    if isinstance(data, PerWorker):
        data, batch_size = data.data, math.ceil((batch_size or 32) / job.num_workers)
    source = subject.source(data, batch_size, steps)
    batch = source.sample() if source.length != 0 else None
    offers = job.exchange("the first batch", batch if is_per_worker or job.is_chief else None)
    batches = [each for each in offers if each is not None]
    if not batches:
        raise UnfitError(NO_BATCHES)
    if not is_per_worker:
        return SingleBatch(job, batches[0], source.spec())
    lengths = [[count_rows(leaf) for leaf in row_leaves(each)] for each in batches]
    batch = join(batches, list(zip(*lengths, strict=True)))
    return SingleBatch(job, batch, spec_of(batch, any_rows=True))


class _Check:
    """Plain Keras runs on the chief alone. The driver syncs its variables to all, and checks that they agree."""

    def __init__(self, job: Communicator, subject: Subject, source: SingleBatch, undoing: contextlib.ExitStack) -> None:
        self._job, self._step_spec, self._source = job, subject.step_spec, source
        _require_unsharded(entry.variable for entry in Inventory(self._step_spec.roots).entries)
        trace, _, self._rows = subject.trace(None, source, job.num_replicas, job.backend.is_on_cpu, shard=None)
        _require_unsharded(used := trace.variables)
        inventory = Inventory(self._step_spec.roots, used)
        undoing.enter_context(keeping_values(entry.variable for entry in inventory.entries))
        nodes = list(importer.read(trace.function).walk())
        self._on_chief(lambda: _require_comparable(nodes, job.num_replicas, self._step_spec.options, self._rows))
        self._precision, self._rounding = _rounding(nodes, job, self._step_spec.options)
        self._is_random = any(map(_is_stateful_random, nodes))
        self._trains = any(node.origin.is_backward for node in nodes)
        for metric in inventory.metrics:  # as `fit` does; earlier totals would hide a difference
            metric.reset_state()
        numeric = {id(each) for each in used if each.dtype != tf.string}
        self._variables = [entry.variable for entry in inventory.entries if id(entry.variable) in numeric]
        models = [each for each in self._step_spec.roots if isinstance(each, keras.Model)]
        self._quantities = comparing.describe(self._variables, inventory, models[0].name if len(models) == 1 else None)
        weights = (index for index, each in enumerate(self._quantities) if each.kind == "weights")
        step, batch = self._step_spec.step, source.sample()
        self._oracle = Oracle(step, batch, self._variables, weights, inventory, self._is_random)
        self._driver: Driver | None = None
        self._sharded_bytes = 0

    def run(self) -> Verification:
        job, runs, verdicts = self._job, list[Run](), list[Verdict]()
        self._on_chief(lambda: runs.extend(self._oracle.runs_to_compare()))
        for index in range(job.broadcast(len(runs))):
            verdicts.append(self._compare(runs[index] if job.is_chief else None))
            if verdicts[-1].differences:
                raise verification.failure(verdicts[-1].differences)
        owners = dict.fromkeys(job.broadcast([each.owner for each in self._quantities if each.is_learned]))
        checked = {owner for each in verdicts for owner in each.checked}
        largest = max(filter(None, (each.largest for each in verdicts)), key=lambda each: each.distance, default=None)
        if not (checked or any(each.learning for each in verdicts)) and (self._trains or largest is None):
            raise UnfitError(
                "Plain Keras's own step changes no weight here, so there is nothing to compare. Verify with a "
                "learning rate above zero, and a first batch whose gradients are not zero."
            )
        if self._trains and not checked:
            raise UnfitError(
                f"In {self._precision}, rounding alone changes this step as much as a fault would, so nothing can be "
                "verified. Pass a larger batch or learning rate, train a few steps first, or verify in float32."
            )
        assert self._driver
        return Verification(
            largest.distance if largest else 0.0,
            largest.name if largest else None,
            layers=tuple(owner for owner in owners if owner in checked),
            unchecked=tuple(owner for owner in owners if owner not in checked and self._trains),
            replicas=job.num_replicas,
            device="CPU" if job.backend.is_on_cpu else "GPU",
            batch_size=self._rows,
            xla=self._driver.tuner.config.xla,
            precision=self._precision,
            sharded_bytes=self._sharded_bytes,
        )

    def _compare(self, expected: Run | None) -> Verdict:
        if expected:
            self._oracle.write(expected.before)
        logs = named_scalars(self._step())

        def judge() -> Verdict:
            assert expected
            oracle, names = self._oracle, self._oracle.log_names
            ours = oracle.with_logs(expected.before, [logs.get(name, math.nan) for name in names])
            everything = [*self._quantities, *(Quantity(name, "logs", "logs") for name in names)]
            probes = oracle.probes(expected.before, self._rounding)
            return comparing.compare(everything, expected, ours, probes, self._rounding)

        return self._on_chief(judge)

    def _step(self) -> object:
        """As `fit` runs it, on a driver of its own, so that a later `fit` finds no trace of it."""
        if self._driver is None or self._is_random:
            self._driver = Driver(self._job, lambda: self._step_spec)
        self._driver.prepare(self._source)
        with keeping_random_state(), contextlib.closing(Stream(self._source, None, Position())) as stream:
            logs = self._driver.run(stream, Observer(), _MANY_EPOCHS).logs
        self._sharded_bytes = explaining.global_bytes(filter(sharding.is_sharded, self._variables))
        sharding.settle(self._job)
        return logs

    def _on_chief(self, function: Callable[[], T]) -> T:
        try:
            own = function() if self._job.is_chief else None
        except UnfitError as error:
            raise self._job.broadcast(error) from error.__cause__
        outcome = cast("T | UnfitError", self._job.broadcast(own))
        if isinstance(outcome, UnfitError):
            raise outcome
        return outcome


def _require_unsharded(variables: Iterable[tf.Variable]) -> None:
    if any(map(sharding.stays_sharded, variables)):
        raise UnfitError(
            "The model is held only in shards, so plain Keras cannot run it. Verify a copy that fits one device, "
            "built outside `with tfpar.sharded():` or loaded without shard=True, and pass shard='all'."
        )


def _require_comparable(nodes: list[Node], replicas: int, options: Options, rows: int) -> None:
    size = options.micro_batch_size
    has_micro_batches = isinstance(size, str) or (size is not None and size < rows)
    if (replicas > 1 or has_micro_batches) and any(tags.LOCAL_STATISTICS in node.origin.tags for node in nodes):
        option = "micro_batch_size" if size else 'batch_norm="local"'
        raise UnfitError(
            f"With {option}, BatchNorm does not normalise the global batch, so the step differs from one device's by "
            "design. Verify without that option."
        )
    for node in nodes:
        if _is_stateful_random(node) and not (node.attr("seed") or node.attr("seed2")):
            raise UnfitError(
                f"The step draws random numbers without a seed ({node.origin.name}), so no two runs of it agree. Call "
                "keras.utils.set_random_seed(0) first, or draw with keras.random."
            )
        if node.effect is Effect.WRITE and not effects.is_variable_op(node) and _uses_captured(node):
            raise UnfitError(
                f"The step changes state that is no variable ({node.origin.name}), which cannot be undone. Verify the "
                "step without that op."
            )


def _is_stateful_random(node: Node) -> bool:
    return node.effect is Effect.ONCE and "seed2" in node.attrs


def _uses_captured(node: Node) -> bool:
    return any(effects.is_captured(handle) for handle, _ in effects.accesses(node))


def _rounding(nodes: list[Node], job: Communicator, options: Options) -> tuple[str, float]:
    """The coarsest type in which the step computes or sends, and the relative error of rounding to it."""
    types = {value.dtype for node in nodes for value in node.outputs}
    types |= {tf.as_dtype(options.compression)} if options.compression and job.num_replicas > 1 else set()
    gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    has_tf32 = any(each.get("compute_capability", (0, 0)) >= (8, 0) for each in gpus)
    uses_tf32 = has_tf32 and tf.config.experimental.tensor_float_32_execution_enabled()
    return coarsest(types, any(job.exchange("TF32", uses_tf32)))
