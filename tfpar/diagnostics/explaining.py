"""`explain`: traces and divides a step as the engine does, and adds up its costs instead of running it."""

import collections
import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfpar.backends import devices
from tfpar.backends.communicator import Communicator
from tfpar.backends.single import Single
from tfpar.cluster.placement import Placement
from tfpar.data import inspection, pipelines
from tfpar.data.inputs import as_source
from tfpar.data.shares import count_rows, has_rows, row_leaves, spec_of
from tfpar.data.source import NO_BATCHES, Source, require_count
from tfpar.diagnostics import capacities, choices
from tfpar.diagnostics.explanation import Entry, Explanation
from tfpar.diagnostics.undoing import Snapshot, keeping_random_state
from tfpar.engine import memory, parts
from tfpar.engine.components import Components
from tfpar.engine.options import Options
from tfpar.engine.step import Division, PieceSize
from tfpar.engine.tracing import Trace, Work
from tfpar.graph import costs
from tfpar.graph.lengths import UNKNOWN_LENGTH
from tfpar.training import model_steps, models
from tfpar.training.loop import Loop, work_of

_LEAST_TO_COMPARE = 10e6  # bytes of variables; comparing divides the step four more times


def explain(
    model: keras.Model | Loop,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    *,
    replicas: int = 2,
    sample_weight: Any = None,
    class_weight: Mapping[Any, float] | None = None,
    batch_norm: str | None = None,
    compression: str | None = None,
    micro_batch_size: int | str | None = None,
    shard: str | Sequence[str | keras.Layer] | None = None,
    device: str | None = None,
) -> Explanation:
    """What one step would sum, gather and compute whole on `replicas`. It runs no step, and needs no cluster.

    Args:
        model: A compiled model, for the step of `fit`, or a `tfpar.Loop`.
        x, y, batch_size, sample_weight, class_weight: As for `fit`. A Loop's data is `x`, as for `Loop.run`.
            An iterator loses its first batch.
        replicas: How many to explain it for, whatever job this process is in.
        batch_norm, compression, micro_batch_size, shard: As for `fit`. By default, a Loop's own.
        device: Its memory, as in "24GB", or a GPU's name. The result names the cheapest `shard` that fits it. By
            default it is what is free here.
    """
    require_count("replicas", 0 if replicas is None else replicas)
    given = {"batch_norm": batch_norm, "compression": compression, "micro_batch_size": micro_batch_size, "shard": shard}
    capacity = None if device is None else capacities.parse(str(device))
    work = _work(model, class_weight, {name: value for name, value in given.items() if value is not None})
    data = _data(model, x, y, sample_weight)
    with keeping_random_state():
        alone = Communicator(Single(Placement()))  # so that one worker of a job can call this without the others
        source = as_source(alone, data, batch_size, None, shuffle=False, ordered=True)
        before, can_undo = Snapshot(work.roots), True
        unsettled = parts.unsettled()
        try:
            first_rows = tf.Variable(0.0, trainable=False)
            frugal = dataclasses.replace(work.options, shard="all")  # so that the optimizer's state takes no memory
            trace, components, rows = _trace(
                dataclasses.replace(work, options=frugal), data, source, replicas, first_rows
            )
            can_undo = _can_undo(trace, first_rows)
            return _explanation(work, trace, components, rows, int(replicas), capacity)
        finally:
            parts.settle_new(alone, keeps=not can_undo, but=unsettled)
            if can_undo:
                before.restore()


def _work(model: Any, class_weight: Mapping[Any, float] | None, options: dict[str, Any]) -> Work:
    if isinstance(model, Loop):
        if class_weight is not None:
            raise ValueError("class_weight is for a model's own step. Remove it, and weight the rows in the Loop's.")
        work = work_of(model)
        is_eager = work.options.run_eagerly
    elif isinstance(model, keras.Model):
        models.require_model(model, "explain")
        work, is_eager = model_steps.work_for(model, "train", Options(), class_weight), model.run_eagerly
    else:
        raise TypeError(
            f"tfpar.explain takes a Keras 3 model or a tfpar.Loop first, not {type(model).__name__}. For a step of "
            "your own, pass tfpar.Loop(step, state)."
        )
    if is_eager or tf.config.functions_run_eagerly():
        raise ValueError(
            "This step runs eagerly, so it has no graph to explain: every worker gathers the whole batch and runs "
            "all of it. Remove run_eagerly."
        )
    return dataclasses.replace(work, options=dataclasses.replace(work.options, **options))


def _data(model: Any, x: Any, y: Any, sample_weight: Any) -> Any:
    if isinstance(y, numbers.Integral):
        raise ValueError(f"y is {y}, where the targets were expected. If that is the batch, pass batch_size={y}.")
    data = models.pack(x, y, sample_weight)
    if isinstance(model, Loop) and y is None and sample_weight is None:
        data = x
    return pipelines.uncached(data) if isinstance(data, pipelines.Pipeline) else data


def _trace(
    work: Work, data: Any, source: Source, replicas: int, first_rows: tf.Variable
) -> tuple[Trace, Components, int]:
    """The trace, its inputs, and the rows of the first batch."""
    spec = source.spec() if source.length != 0 else None
    if spec is None:
        raise ValueError(NO_BATCHES)
    lengths = _leaf_lengths(data, source, spec)
    components = Components(spec, tuple(map(lengths.index, lengths)))
    try:
        return Trace(work, components, replicas, first_rows), components, lengths[0]
    except (TypeError, ValueError):
        # As in training, a step that uses `x.shape[0]` is traced for the length of its batch.
        if (known := spec_of(source.sample())) == spec:
            raise
    components = Components(known, components.groups)
    return Trace(work, components, replicas, first_rows), components, lengths[0]


def _leaf_lengths(data: Any, source: Source, spec: Any) -> list[int]:
    """The rows of each tensor in the first batch."""
    leaves = row_leaves(spec)
    stages = inspection.stages(data) if isinstance(data, tf.data.Dataset) else ()
    if source.batch_size and any(inspection.kind(stage) == "Shuffle" for stage in stages):
        return [source.batch_size] * len(leaves)  # reading it would move its order on
    sample = source.sample()
    if sample is None:
        raise ValueError(NO_BATCHES)
    count_rows(sample)  # refuses single values
    pairs = zip(tf.nest.flatten(sample), tf.nest.flatten(spec), strict=True)
    return [int(count_rows(leaf)) if leaf.shape.rank else 1 for leaf, each in pairs if has_rows(each)]


def _can_undo(trace: Trace, plain: tf.Variable) -> bool:
    """Not if objects outside the state may hold on to what was built, or a nested tf.function has made variables.

    Such a function refuses to make them again. Its variables have a type of their own.
    """
    listed = {id(plain), *(id(entry.variable) for entry in trace.inventory.entries)}
    return all(
        id(each) in listed and (type(each) is type(plain) or parts.is_in_parts(each)) for each in trace.variables
    )


def _explanation(
    work: Work, trace: Trace, components: Components, rows: int, replicas: int, capacity: float | None
) -> Explanation:
    if replicas == 1:
        return Explanation(1, rows, 0, (), 0, None, None)
    specs, inputs = components.inputs(rows)
    piece_size = PieceSize(1) if work.options.micro_batch_size else None  # the graph is the same for any size
    divide = functools.cache(lambda shard: Division(work, trace, inputs, piece_size, replicas=replicas, shard=shard))
    division = divide(work.options.shard)
    compares = capacity or work.options.shard or choices.whole_bytes(trace.variables) >= _LEAST_TO_COMPARE
    free = memory.free(devices.default()) if compares and not capacity else math.inf
    found = costs.list_costs(division.divided.step)
    is_open = any(not spec.shape[1:].is_fully_defined() for spec in specs)
    return Explanation(
        replicas,
        rows,
        collectives=len({cost.message for cost in found} - {None}),
        entries=_entries(found, division),
        deferred_bytes=sum(each.shape.num_elements() * each.dtype.size for each in division.partial),
        assumed_length=UNKNOWN_LENGTH if is_open else None,
        warning=division.costly_fallback(),
        choices=choices.compare(divide, work.options.shard, replicas) if compares else (),
        capacity=capacity or (free if free < math.inf else None),
    )


def _entries(found: list[costs.Cost], division: Division) -> tuple[Entry, ...]:
    sizes: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for cost in found:
        sizes[cost.kind, division.layer_name(cost.tags), cost.phase, cost.inside][cost.op or "result"] += cost.bytes
    entries = (
        Entry(kind, layer, phase, inside, tuple(op for op, _ in by_op.most_common()), by_op.total())
        for (kind, layer, phase, inside), by_op in sizes.items()
    )
    return tuple(sorted(entries, key=lambda entry: -entry.bytes))
