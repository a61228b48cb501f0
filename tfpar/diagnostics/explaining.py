"""`explain`: traces and partitions a step as the runtime does, and adds up its costs instead of running it."""

import dataclasses
import functools
import math
import numbers
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import keras
import tensorflow as tf

from tfpar.backends import devices
from tfpar.compiler.analysis import costs
from tfpar.compiler.ir.graph import Graph
from tfpar.compiler.ir.lengths import UNKNOWN_LENGTH
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.unit import Target
from tfpar.diagnostics import capacities, doctor, scaling, subjects
from tfpar.diagnostics.explanation import Choice, Entry, Explanation, Waits
from tfpar.options import Shard, require_count
from tfpar.runtime import memory
from tfpar.runtime.step import Compilation, MicroBatchSize
from tfpar.runtime.tracing.components import Components
from tfpar.runtime.tracing.trace import StepSpec, Trace
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.inventory import Inventory, storage
from tfpar.training.loop import Loop

_LEAST_TO_COMPARE = 10e6  # bytes of variables; comparing compiles the step four more times
_COPIES_TO_INITIALIZE = 3  # a random initializer draws, scales and shifts
_ASSUMED_LINK = "PCIe 4"
_ASSUMED_EFFICIENCY = 0.25  # not measured: the fraction of a GPU's memory bandwidth at which a step writes its tensors
ShardOption = str | Sequence[str] | Shard | None
Compiler = Callable[[ShardOption], Compilation]


def explain(
    model: keras.Model | Loop,
    x: object = None,
    y: object = None,
    batch_size: int | None = None,
    *,
    replicas: int = 2,
    sample_weight: object = None,
    class_weight: Mapping[int, float] | None = None,
    batch_norm: str | None = None,
    compression: str | None = None,
    micro_batch_size: int | str | None = None,
    shard: str | Sequence[str | keras.Layer] | None = None,
    device: str | None = None,
    link: str | os.PathLike[str] | None = None,
    step_ms: float | None = None,
) -> Explanation:
    """Shows what one step would all-reduce, gather and compute replicated. It runs no step, and needs no cluster.

    Args:
        model: A compiled model, for the step of `fit`, or a `tfpar.Loop`. It is left as it was.
        x: The inputs: arrays, a dataset or any other data that `fit` takes. For a Loop, the data of `Loop.run`. Only
            the first batch is read, and an iterator loses it.
        y: The targets, if `x` does not hold them.
        batch_size: The global batch, for data that is not batched yet. By default 32.
        replicas: The number of replicas to explain the step for, whatever job this process is in.
        sample_weight: A weight for each row's loss.
        class_weight: A weight for the loss of each class, by its index. Not for a Loop.
        batch_norm: "global" for statistics of the global batch, or "local" for those of each batch shard. This option
            and the next three default to a Loop's own, or else to the defaults of `fit`.
        compression: "float16" or "bfloat16", the type in which gradients are sent.
        micro_batch_size: The rows that a replica computes at a time, or "auto".
        shard: "optimizer" (ZeRO), "all" (FSDP), or a list of layers or their names to make tensor-parallel.
        device: A device's memory, as in "24GB", or a GPU's name; by default the memory that is free here. The result
            names the cheapest `shard` that fits. If it names a GPU, or there is one here, the step is that of GPUs.
        link: A file from `tfpar doctor --json`, whose latency replaces the assumed one. On CPUs it needs `step_ms`.
        step_ms: The milliseconds of one replica's step without collectives. On GPUs, the default is a rough estimate.

    Returns:
        The step's costs by layer. Print them for a table.

    Raises:
        ValueError: An argument is invalid, the data is empty, or the step runs eagerly and so has no graph.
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
        data = subjects.packed(model, x, y, sample_weight, batch_size)
        source, step_spec, own = subject.source(data, batch_size), subject.step_spec, subject.step_spec.options
        # With shard="all", the optimizer's state takes no memory.
        traced = functools.partial(subject.trace, data, source, replicas, not is_on_gpu, shard="all")
        trace, components, rows = traced()
        if replicas == 1:
            return Explanation(1, rows, 0, (), 0, None, None, is_on_gpu=is_on_gpu)
        compiled = _compiler(step_spec, trace, components, rows, replicas, is_on_gpu)
        found = _explanation(compiled, own.shard, components, rows, replicas, capacity)
        if not (is_on_gpu or link):
            return found
        remaining = found.waited_collectives
        has_batch_norm = any(isinstance(each, keras.layers.BatchNormalization) for each in trace.calls.values())
        if has_batch_norm and own.batch_norm == "global" and not own.micro_batch_size:
            local = _compiler(step_spec, *traced(batch_norm="local"), replicas, is_on_gpu)
            remaining = _count_waits(local(own.shard).partitioned.step)
    name, count = min(links, key=lambda name: links[name].latency), found.waited_collectives
    seconds = scaling.wait_seconds(name, links[name], scaling.METHODS[0], replicas, is_on_gpu)
    compute = step_ms / 1000 if step_ms else _gpu_seconds(compiled(own.shard).partitioned.step, replicas, device)
    label = name if link else f"assumed, {name}"
    waits = Waits(count, count - remaining, seconds, label, compute, is_compute_estimated=not step_ms)
    return dataclasses.replace(found, is_on_gpu=is_on_gpu, waits=waits)


def _compiler(
    step_spec: StepSpec, trace: Trace, components: Components, rows: int, replicas: int, is_on_gpu: bool
) -> Compiler:
    inputs, target = components.inputs(rows)[1], Target(replicas, is_on_cpu=not is_on_gpu, can_overlap=is_on_gpu)
    size = MicroBatchSize(1) if step_spec.options.micro_batch_size else None  # the graph is the same for any size

    @functools.cache
    def compiled(shard: ShardOption) -> Compilation:
        return Compilation(subjects.with_options(step_spec, {"shard": shard}), trace, inputs, size, target)

    return compiled


def _count_waits(step: Graph) -> int:
    """The collectives that hold the step up. A bucket of gradients that overlaps the backward pass does not."""
    return sum(node.type in COLLECTIVES and not node.attr("overlaps") for node in step.walk())


def _gpu_seconds(step: Graph, replicas: int, device: str | None) -> float:
    """A rough estimate, from the bytes that a replica's ops write. It counts no multiplications."""
    outputs = (value for node in step.walk() for value in node.outputs if value.dtype.is_floating)
    written = sum(value.bytes / (replicas if value.is_sharded else 1) for value in outputs)
    return written / (_ASSUMED_EFFICIENCY * capacities.bandwidth(device))


def _explanation(
    compiled: Compiler, shard: ShardOption, components: Components, rows: int, replicas: int, capacity: float | None
) -> Explanation:
    compilation, specs = compiled(shard), components.inputs(rows)[0]
    compares = capacity or shard or global_bytes(compilation.variables) >= _LEAST_TO_COMPARE
    free = memory.free(devices.default()) if compares and not capacity else math.inf
    found = costs.list_costs(compilation.partitioned.step)
    is_open = any(not spec.shape[1:].is_fully_defined() for spec in specs)
    return Explanation(
        replicas,
        rows,
        collectives=len({cost.message for cost in found} - {None}),
        entries=_entries(found, compilation),
        deferred_bytes=global_bytes(compilation.partial),
        assumed_length=UNKNOWN_LENGTH if is_open else None,
        warning=compilation.costly_fallback(),
        choices=compare(compiled, shard, replicas) if compares else (),
        capacity=capacity or (free if free < math.inf else None),
        waited_collectives=_count_waits(compilation.partitioned.step),
    )


def _entries(found: list[costs.Cost], compilation: Compilation) -> tuple[Entry, ...]:
    sizes: dict[tuple[str, str | None, str, str | None], Counter[str]] = defaultdict(Counter)
    for cost in found:
        sizes[cost.kind, compilation.layer_name(cost.tags), cost.phase, cost.inside][cost.op or "result"] += cost.bytes
    entries = (
        Entry(kind, layer, phase, inside, tuple(op for op, _ in by_op.most_common()), by_op.total())
        for (kind, layer, phase, inside), by_op in sizes.items()
    )
    return tuple(sorted(entries, key=lambda entry: -entry.bytes))


def compare(compiled: Compiler, given: ShardOption, replicas: int) -> tuple[Choice, ...]:
    """Tensor-parallel layers are offered where moving their activations sends less than gathering their weights."""
    layers = given if isinstance(given, tuple) else _tensor_parallel_layers(compiled(Shard.CHEAPEST))
    offered = None, "optimizer", *filter(None, [layers]), "all"
    return tuple(_choice(shard, compiled(shard), replicas) for shard in offered)


def global_bytes(variables: Iterable[tf.Variable]) -> int:
    return sum((each.shape.num_elements() or 0) * each.dtype.size for each in variables)


def _tensor_parallel_layers(compilation: Compilation) -> tuple[str, ...]:
    handles = compilation.partitioned.tensor_parallel
    weights = {id(each) for each in compilation.variables if id(each.handle) in handles and sharding.is_large(each)}
    layers = compilation.trace.inventory.layers
    outermost_first = sorted(layers, key=lambda layer: -len(Inventory([layer]).layers))
    owners = {id(storage(each)): layer for layer in outermost_first for each in layer.weights}
    chosen = {id(layer) for key, layer in owners.items() if key in weights}
    return tuple(dict.fromkeys(layer.name for layer in layers if id(layer) in chosen))


def _choice(shard: str | tuple[str, ...] | None, compilation: Compilation, replicas: int) -> Choice:
    optimizers = compilation.trace.inventory.optimizers
    of_optimizers = {id(storage(each)) for optimizer in optimizers for each in optimizer.variables}
    held = [0, 0]
    for variable, axis in compilation.axes:
        fraction = 1 if axis is None else math.ceil(variable.shape[axis] / replicas) / variable.shape[axis]
        held[id(variable) in of_optimizers] += round(fraction * global_bytes([variable]))
    step, name = compilation.partitioned.step, list(shard) if isinstance(shard, tuple) else shard
    peak, sent = costs.peak_bytes(step, replicas), costs.sent_bytes(step, replicas)
    runtime = costs.host_bytes(step) if compilation.partitioned.target.is_on_cpu else 0
    ordinary = [each for each in compilation.variables if not sharding.stays_sharded(each)]
    weights = [global_bytes([each]) for each in ordinary if id(each) not in of_optimizers]
    unsharded = max(sum(weights) + _COPIES_TO_INITIALIZE * max(weights, default=0), global_bytes(ordinary) + runtime)
    return Choice(name, held[0], held[1], peak, sent, runtime, unsharded)
