"""`explain`: traces and divides a step as the engine does, and adds up its costs instead of running it."""

import collections
import dataclasses
import functools
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from tfpar.backends import devices
from tfpar.compiler.analysis import costs
from tfpar.compiler.ir.graph import Graph
from tfpar.compiler.ir.lengths import UNKNOWN_LENGTH
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.unit import Target
from tfpar.diagnostics import capacities, choices, doctor, scaling, subjects
from tfpar.diagnostics.explanation import Entry, Explanation
from tfpar.diagnostics.waiting import Waits
from tfpar.options import Shard, require_count
from tfpar.runtime import memory
from tfpar.runtime.step import Compilation, MicroBatchSize
from tfpar.runtime.tracing.components import Components
from tfpar.runtime.tracing.trace import StepSpec, Trace
from tfpar.training.loop import Loop

_LEAST_TO_COMPARE = 10e6  # bytes of variables; comparing divides the step four more times
_ASSUMED_LINK = "PCIe 4"
_ASSUMED_EFFICIENCY = 0.25  # not measured: the part of a GPU's memory bandwidth at which a step writes its tensors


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
    link: str | os.PathLike[str] | None = None,
    step_ms: float | None = None,
) -> Explanation:
    """What one step would sum, gather and compute whole on `replicas`. It runs no step, and needs no cluster.

    Args:
        model: A compiled model, for the step of `fit`, or a `tfpar.Loop`.
        x, y, batch_size, sample_weight, class_weight: As for `fit`. A Loop's data is `x`, as for `Loop.run`.
            An iterator loses its first batch.
        replicas: How many to explain it for, whatever job this process is in.
        batch_norm, compression, micro_batch_size, shard: As for `fit`. By default, a Loop's own.
        device: Its memory, as in "24GB", or a GPU's name. The result names the cheapest `shard` that fits it. By
            default it is what is free here. If it names a GPU, or there is one here, the step is that of GPUs.
        link: A file from `tfpar doctor --json`. Its latency replaces the assumed one in the time of each wait.
        step_ms: The time of one replica's share of the step, without collectives. On GPUs, it is roughly estimated.
    """
    require_count("replicas", 0 if replicas is None else replicas)
    if step_ms is not None and not (isinstance(step_ms, numbers.Real) and 0 < step_ms < math.inf):
        raise ValueError(f"step_ms is {step_ms!r}. Pass one step's milliseconds, above 0.")
    given = {"batch_norm": batch_norm, "compression": compression, "micro_batch_size": micro_batch_size, "shard": shard}
    capacity, replicas = None if device is None else capacities.parse(str(device)), int(replicas)
    is_on_gpu = capacities.names_gpu(device) or "GPU" in devices.default()
    links = doctor.read_links(Path(link))[0] if link else {_ASSUMED_LINK: scaling.LINKS[_ASSUMED_LINK]}
    if link and not (is_on_gpu or step_ms):
        raise ValueError("To weigh a link's latency on CPUs, explain needs the time of a step. Pass step_ms too.")
    options = {name: value for name, value in given.items() if value is not None}
    with subjects.examining(model, "explain", class_weight, options) as subject:
        data = subjects.packed(model, x, y, sample_weight)
        source, step_spec = subject.source(data, batch_size), subject.step_spec
        # With shard="all", the optimizer's state takes no memory.
        traced = functools.partial(subject.trace, data, source, replicas, not is_on_gpu, shard="all")
        trace, components, rows = traced()
        if replicas == 1:
            return Explanation(1, rows, 0, (), 0, None, None, is_on_gpu=is_on_gpu)
        divide = _divider(step_spec, trace, components, rows, replicas, is_on_gpu)
        found = _explanation(step_spec, divide, components, rows, replicas, capacity)
        if not (is_on_gpu or link):
            return found
        remaining = found.waited_collectives
        has_batch_norm = any(isinstance(each, keras.layers.BatchNormalization) for each in trace.calls.values())
        if has_batch_norm and step_spec.options.batch_norm == "global" and not step_spec.options.micro_batch_size:
            local = _divider(step_spec, *traced(batch_norm="local"), replicas, is_on_gpu)
            remaining = _count_waits(local(step_spec.options.shard).partitioned.step)
    name = min(links, key=lambda name: links[name].latency)
    waits = Waits(
        found.waited_collectives,
        of_batch_norm=found.waited_collectives - remaining,
        seconds=scaling.wait_seconds(name, links[name], scaling.METHODS[0], replicas, is_on_gpu),
        link=name if link else f"assumed, {name}",
        compute_seconds=step_ms / 1000 if step_ms else _gpu_seconds(divide(step_spec.options.shard), replicas, device),
        is_compute_estimated=not step_ms,
    )
    return dataclasses.replace(found, is_on_gpu=is_on_gpu, waits=waits)


def _divider(
    step_spec: StepSpec, trace: Trace, components: Components, rows: int, replicas: int, is_on_gpu: bool
) -> choices.Divide:
    inputs, target = components.inputs(rows)[1], Target(replicas, is_on_cpu=not is_on_gpu, can_overlap=is_on_gpu)
    size = MicroBatchSize(1) if step_spec.options.micro_batch_size else None  # the graph is the same for any size

    @functools.cache
    def compiled(shard: str | tuple[str, ...] | Shard | None) -> Compilation:
        options = dataclasses.replace(step_spec.options, shard=shard)
        return Compilation(dataclasses.replace(step_spec, options=options), trace, inputs, size, target)

    return compiled


def _count_waits(step: Graph) -> int:
    """A bucket of gradients that is sent during the backward pass holds nothing up."""
    return sum(node.type in COLLECTIVES and not node.attr("overlaps") for node in step.walk())


def _gpu_seconds(compilation: Compilation, replicas: int, device: str | None) -> float:
    """A rough estimate, from the bytes that a replica's ops write. It counts no multiplications."""
    outputs = (
        value for node in compilation.partitioned.step.walk() for value in node.outputs if value.dtype.is_floating
    )
    written = sum(value.bytes / (replicas if value.is_sharded else 1) for value in outputs)
    return written / (_ASSUMED_EFFICIENCY * capacities.bandwidth(device))


def _explanation(
    step_spec: StepSpec,
    divide: choices.Divide,
    components: Components,
    rows: int,
    replicas: int,
    capacity: float | None,
) -> Explanation:
    compilation, specs = divide(step_spec.options.shard), components.inputs(rows)[0]
    compares = capacity or step_spec.options.shard or choices.whole_bytes(compilation.variables) >= _LEAST_TO_COMPARE
    free = memory.free(devices.default()) if compares and not capacity else math.inf
    found = costs.list_costs(compilation.partitioned.step)
    is_open = any(not spec.shape[1:].is_fully_defined() for spec in specs)
    return Explanation(
        replicas,
        rows,
        collectives=len({cost.message for cost in found} - {None}),
        entries=_entries(found, compilation),
        deferred_bytes=sum(each.shape.num_elements() * each.dtype.size for each in compilation.partial),
        assumed_length=UNKNOWN_LENGTH if is_open else None,
        warning=compilation.costly_fallback(),
        choices=choices.compare(divide, step_spec.options.shard, replicas) if compares else (),
        capacity=capacity or (free if free < math.inf else None),
        waited_collectives=_count_waits(compilation.partitioned.step),
    )


def _entries(found: list[costs.Cost], compilation: Compilation) -> tuple[Entry, ...]:
    sizes: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for cost in found:
        sizes[cost.kind, compilation.layer_name(cost.tags), cost.phase, cost.inside][cost.op or "result"] += cost.bytes
    entries = (
        Entry(kind, layer, phase, inside, tuple(op for op, _ in by_op.most_common()), by_op.total())
        for (kind, layer, phase, inside), by_op in sizes.items()
    )
    return tuple(sorted(entries, key=lambda entry: -entry.bytes))
