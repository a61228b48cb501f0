"""The step and the data that `explain` and `verify` are given, traced in a way that can be undone."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfpar._random_state import keeping_random_state
from tfpar.backends.communicator import Communicator
from tfpar.backends.local import Single
from tfpar.cluster.environments.worker_info import WorkerInfo
from tfpar.data.adapters import inspection
from tfpar.data.adapters.inputs import as_source
from tfpar.data.batch_shards import count_rows, has_rows, row_leaves, spec_of, with_rows
from tfpar.data.pipelines import pipeline
from tfpar.data.source import NO_BATCHES, Source
from tfpar.options import Options
from tfpar.runtime.tracing.batch_types import Spec, shapes_of
from tfpar.runtime.tracing.components import Components
from tfpar.runtime.tracing.trace import StepSpec, Trace
from tfpar.runtime.tracing.trace_cache import TraceCache
from tfpar.runtime.tracing.undoing import Snapshot
from tfpar.runtime.variables import sharding
from tfpar.training import hub_tasks, models
from tfpar.training.loop import Loop, step_spec_of
from tfpar.training.model_steps import ClassWeight, training_step


class Subject:
    """Made by `examining`. `step_spec` is what `fit` or `Loop.run` would give the runtime."""

    def __init__(self, step_spec: StepSpec, alone: Communicator) -> None:
        self.step_spec, self._alone = step_spec, alone
        self.can_undo = True

    def source(self, data: object, batch_size: int | None, steps: int | None = None) -> Source:
        """The data as one device reads it, without the other workers."""
        data = pipeline.uncached(data) if isinstance(data, pipeline.Pipeline) else data
        return as_source(self._alone, data, batch_size, steps, shuffle=False, ordered=True)

    def trace(
        self, data: object, source: Source, replicas: int, is_on_cpu: bool, **options: object
    ) -> tuple[Trace, Components, int]:
        """The trace with these `options` changed, its inputs, and the rows of the first batch."""
        spec = source.spec() if source.length != 0 else None
        if spec is None:
            raise ValueError(NO_BATCHES)
        step_spec, first = with_options(self.step_spec, options), _first_batch(data, source, spec)
        lengths = [each.shape[0] for each in row_leaves(first)]
        trace = TraceCache(step_spec, replicas, is_on_cpu).choose(spec, shapes_of(first))
        self.can_undo &= _can_undo(trace)
        return trace, Components(trace.spec, tuple(map(lengths.index, lengths))), lengths[0]


@contextlib.contextmanager
def examining(
    model: keras.Model | Loop, call: str, class_weight: ClassWeight, options: Mapping[str, object]
) -> Iterator[Subject]:
    """Afterwards, what the block has built is not built, and Python's and NumPy's generators are as they were."""
    if not isinstance(model, keras.Model | Loop):
        fix = "For a step of your own, pass tfpar.Loop(step, state)."
        raise TypeError(f"tfpar.{call} takes a Keras 3 model or a tfpar.Loop first, not {type(model).__name__}. {fix}")
    with keeping_random_state():
        before = Snapshot(step_spec_of(model).roots if isinstance(model, Loop) else [model])
        alone, unsettled, subject = Communicator(Single(WorkerInfo())), sharding.unsettled(), None
        try:
            yield (subject := Subject(_step_spec(model, call, class_weight, options), alone))
        finally:
            can_undo = subject is None or subject.can_undo
            sharding.settle_new(alone, keeps=not can_undo, but=unsettled)
            if can_undo:
                before.restore()


def packed(model: keras.Model | Loop, x: object, y: object, sample_weight: object, batch_size: int | None) -> object:
    """The data in the form that the step takes."""
    if isinstance(y, numbers.Integral):
        raise ValueError(f"y is {y}, where the targets were expected. If that is the batch, pass batch_size={y}.")
    data = models.pack(x, y, sample_weight)
    if hub_tasks.preprocesses(model):
        return hub_tasks.preprocessed(model, data, batch_size)
    return x if isinstance(model, Loop) and y is None and sample_weight is None else data


def with_options(step_spec: StepSpec, options: Mapping[str, Any]) -> StepSpec:
    return dataclasses.replace(step_spec, options=dataclasses.replace(step_spec.options, **options))


def _step_spec(model: keras.Model | Loop, call: str, class_weight: ClassWeight, options: Mapping[str, Any]) -> StepSpec:
    if isinstance(model, Loop):
        if class_weight is not None:
            raise ValueError("class_weight is for a model's own step. Remove it, and weight the rows in the Loop's.")
        step_spec = with_options(step_spec_of(model), options)
    else:
        models.require_model(model, call)
        step_spec = training_step(model, Options(**options), class_weight)
    if step_spec.options.run_eagerly or tf.config.functions_run_eagerly():
        raise ValueError(
            f"This step runs eagerly, so it has no graph to {call}: every worker gathers the global batch and runs "
            "all of it. Remove run_eagerly, and any train_function of your own."
        )
    return step_spec


def _first_batch(data: object, source: Source, spec: Spec) -> Spec:
    """The type of the first batch, with its shapes."""
    stages = inspection.stages(data) if isinstance(data, tf.data.Dataset) else ()
    if source.batch_size and any(inspection.kind(stage) == "Shuffle" for stage in stages):
        # Reading it would move its order on.
        guess = tf.nest.map_structure(lambda each: with_rows(each, source.batch_size) if has_rows(each) else each, spec)
        if None not in shapes_of(guess):
            return guess
    sample = source.sample()
    if sample is None:
        raise ValueError(NO_BATCHES)
    count_rows(sample)  # refuses single values
    return spec_of(sample)


def _can_undo(trace: Trace) -> bool:
    """False if objects outside the state may hold on to what was built, or a nested tf.function has made variables.

    Such a function refuses to make them again. Its variables are told by their type.
    """
    listed, plain = {id(entry.variable) for entry in trace.inventory.entries}, type(tf.Variable(0.0))
    return all(id(each) in listed and (type(each) is plain or sharding.is_sharded(each)) for each in trace.variables)
