"""Puts measurements of one step together into a plan: memory for each device, and speed for many."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfpar.backends import devices
from tfpar.backends.job import init
from tfpar.diagnostics import capacities, doctor, explaining, footprint, model_files, scaling
from tfpar.diagnostics.samples import Samples
from tfpar.errors import SetupError
from tfpar.runtime import memory

FORMAT = 1
_TOO_LARGE = "is too large to run steps of here. `tfpar explain` compares the values of shard= without running any."


def make(
    name: str,
    batch_size: int,
    *,
    device: str | None,
    replicas: int,
    link: Path | None,
    divided: bool,
    step_seconds: float | None,
    open_lengths: Sequence[int],
) -> dict[str, Any]:
    """With `divided`, workers share the batch; otherwise each has one of that size."""
    init("single")
    links = (doctor.read_links(link)[0] if link else {}) | scaling.LINKS
    capacity = capacities.parse(device) if device else memory.free(devices.default())
    if capacity == float("inf"):
        raise SetupError("nvidia-smi does not tell this GPU's memory. Give it, as in --device 24GB.")
    if os.path.isfile(name) and 2 * os.path.getsize(name) > memory.free(devices.default()):
        raise SetupError(f"{name} {_TOO_LARGE}")
    model = model_files.load(name)
    if not model.trainable_weights:
        raise SetupError(f"{name} has no trainable weights, so there is no training to plan.")
    example = model_files.example(model, open_lengths)
    bench, rows = footprint.Bench(model, example), batch_size * (1 if divided else replicas)
    loop, batch = model_files.stand_in_loop(model, bench.optimizer), model_files.repeated(example, rows)
    is_timed_here = not capacities.names_gpu(device) or "GPU" in devices.default()
    explanation = explaining.explain(
        loop,
        batch,
        batch_size=rows,
        replicas=replicas,
        device=device or f"{capacity / 1e6:f}MB",
        link=link,
        step_ms=1 if is_timed_here else None,  # it is replaced once the step has been timed
    )
    explained, waits = explanation.as_dict(), explanation.waits
    needed = explained["choices"][0]["weights"] * 2 + explained["choices"][0]["optimizer"]
    if needed > memory.free(devices.default()):
        raise SetupError(f"{name} {_TOO_LARGE}")
    prints = {"plain": bench.footprint(batch_size), "recompute": bench.footprint(batch_size, recompute=True)}
    timed = min(batch_size, prints["plain"].step.rows[-1])
    sizes = sorted({timed, max(1, timed // 2), *((1, max(1, timed // 8)) if divided else ())})
    if step_seconds:
        compute = Samples([0, batch_size], [0, step_seconds])
    else:
        compute = bench.step_seconds(sizes[-1:] if timed == batch_size and not divided else sizes)
    if waits and (step_seconds or is_timed_here):  # a CPU's time says nothing of a GPU's
        waits = dataclasses.replace(waits, compute_seconds=compute.at(rows / replicas), is_compute_estimated=False)
    footprint.use_mixed_precision(model)
    prints["mixed precision"] = bench.footprint(batch_size)
    prints["both"] = bench.footprint(batch_size, recompute=True)
    batches = [batch_size / count if divided else batch_size for count in scaling.WORKERS]
    batches, size = [batch for batch in batches if batch >= 1], prints["plain"].gradients
    waiting = max(1, explanation.waited_collectives), explanation.is_on_gpu
    return {
        "format": FORMAT,
        "model": name,
        "parameters": model.count_params(),
        "optimizer": type(bench.optimizer).__name__,
        "batch_size": batch_size,
        "divided": divided,
        "measured_on": "GPU" if "GPU" in devices.default() else "CPU",
        "measured_up_to": timed,
        "step_seconds": compute.at(batch_size),
        "capacity": capacity,
        "memory": {
            key: each.breakdown(batch_size)
            | {
                "total": sum(each.breakdown(batch_size).values()),
                "largest_batch": each.largest_batch(capacities.USABLE * capacity),
            }
            for key, each in prints.items()
        },
        "sharding": {key: explained[key] for key in ("replicas", "capacity", "choices")},
        "scaling": [
            dataclasses.asdict(scaling.predict(key, each, method, size, batches, compute.at, *waiting))
            for method in scaling.METHODS
            for key, each in links.items()
        ],
        **{key: explained[key] for key in ("is_on_gpu", "waited_collectives")},
        "waits": waits and dataclasses.asdict(waits),
        "advice": waits and waits.advice,
    }
