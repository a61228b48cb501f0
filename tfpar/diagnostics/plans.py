"""Turns measurements of one step into a plan, of one device's memory and many devices' speed, and shows it."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfpar._tables import size_text, table, time_text
from tfpar.backends import devices
from tfpar.backends.job import init
from tfpar.diagnostics import capacities, doctor, footprint, model_files, scaling
from tfpar.diagnostics.explaining import explain
from tfpar.diagnostics.explanation import Waits, choices_as_lines
from tfpar.diagnostics.scaling import METHODS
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
    is_global_batch: bool,
    step_seconds: float | None,
    open_lengths: Sequence[int],
) -> dict[str, object]:
    """The plan, as data for JSON. Without `is_global_batch`, each worker has `batch_size` rows."""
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
    bench, rows = footprint.Bench(model, example), batch_size * (1 if is_global_batch else replicas)
    loop, batch = model_files.stand_in_loop(model, bench.optimizer), model_files.repeated(example, rows)
    is_timed_here = not capacities.names_gpu(device) or "GPU" in devices.default()
    step_ms = 1 if is_timed_here else None  # it is replaced once the step has been timed
    device = device or f"{capacity / 1e6:f}MB"
    explanation = explain(loop, batch, batch_size=rows, replicas=replicas, device=device, link=link, step_ms=step_ms)
    explained, waits = explanation.as_dict(), explanation.waits
    if 2 * explanation.choices[0].weights + explanation.choices[0].optimizer > memory.free(devices.default()):
        raise SetupError(f"{name} {_TOO_LARGE}")
    footprints = {"plain": bench.footprint(batch_size), "recompute": bench.footprint(batch_size, recompute=True)}
    timed = min(batch_size, footprints["plain"].step.rows[-1])
    sizes = sorted({timed, max(1, timed // 2), *((1, max(1, timed // 8)) if is_global_batch else ())})
    if step_seconds:
        compute = footprint.Samples([0, batch_size], [0, step_seconds])
    else:
        compute = bench.step_seconds(sizes[-1:] if timed == batch_size and not is_global_batch else sizes)
    if waits and (step_seconds or is_timed_here):  # a CPU's time says nothing of a GPU's
        waits = dataclasses.replace(waits, compute_seconds=compute.at(rows / replicas), is_compute_estimated=False)
    footprint.use_mixed_precision(model)
    footprints["mixed precision"] = bench.footprint(batch_size)
    footprints["both"] = bench.footprint(batch_size, recompute=True)
    batches = [batch_size / count if is_global_batch else batch_size for count in scaling.WORKERS]
    batches, size = [batch for batch in batches if batch >= 1], footprints["plain"].gradients
    waiting = max(1, explanation.waited_collectives), explanation.is_on_gpu
    return {
        "format": FORMAT,
        "model": name,
        "parameters": model.count_params(),
        "optimizer": type(bench.optimizer).__name__,
        "batch_size": batch_size,
        "divided": is_global_batch,
        "measured_on": "GPU" if "GPU" in devices.default() else "CPU",
        "measured_up_to": timed,
        "step_seconds": compute.at(batch_size),
        "capacity": capacity,
        "memory": {
            key: each.breakdown(batch_size) | {"largest_batch": each.largest_batch(capacities.USABLE * capacity)}
            for key, each in footprints.items()
        },
        "sharding": {key: explained[key] for key in ("replicas", "capacity", "choices")},
        "scaling": [
            dataclasses.asdict(scaling.predict(key, each, method, size, batches, compute.at, *waiting))
            for method in METHODS
            for key, each in links.items()
        ],
        **{key: explained[key] for key in ("is_on_gpu", "waited_collectives")},
        "waits": waits and dataclasses.asdict(waits),
        "advice": waits and waits.advice,
    }


def as_text(plan: Mapping[str, Any]) -> str:
    batch = f"{'a global' if plan['divided'] else 'on each device a'} batch of {plan['batch_size']}"
    measured = f"{plan['measured_up_to']} rows on this machine's {plan['measured_on']}"
    columns = "weights", "gradients", "optimizer", "activations", "total"
    usages = [["", *columns, f"largest batch in {size_text(plan['capacity'])}"]]
    for name, usage in plan["memory"].items():
        usages.append([name, *(size_text(usage[column]) for column in columns), f"{usage['largest_batch']:,}"])
    lines = [
        f"{plan['model']}: {plan['parameters']:,} parameters, {plan['optimizer']}, and {batch}.",
        f"These are predictions, from steps of up to {measured}.",
        f"\nPredicted memory of one device, at a batch of {plan['batch_size']}",
        *table(usages),
        *choices_as_lines(plan["sharding"]),
    ]
    for method in METHODS:
        curves = [curve for curve in plan["scaling"] if curve["method"] == method]
        rows = [
            [str(count), *(f"{time_text(c['step_seconds'][index])} {c['efficiency'][index]:4.0%}" for c in curves)]
            for index, count in enumerate(curves[0]["workers"])
        ]
        ends = [f"{c['pays_up_to']}{' or more' * (c['pays_up_to'] == c['workers'][-1])}" for c in curves]
        lines.append(f"\nPredicted step time and scaling efficiency, with {'a ' * (method != METHODS[0])}{method}")
        lines += table([["workers", *(curve["link"] for curve in curves)], *rows, ["pays up to", *ends]])
    lines.append('\nMore workers stop paying after "pays up to": it has 80% of the best speed that any number reaches.')
    if plan["waits"]:
        lines += [f"\nOn {plan['sharding']['replicas']} replicas", *Waits(**plan["waits"]).lines()]
    return "\n".join(lines)


def draw(plan: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((10, 4.5), layout="constrained")
    for axes, method in zip(figure.subplots(1, len(METHODS), sharey=True), METHODS, strict=True):
        curves = [curve for curve in plan["scaling"] if curve["method"] == method]
        workers = curves[0]["workers"]
        axes.plot(workers, workers, ":", color="gray", label="perfect")
        for curve in curves:
            gains = [count * each for count, each in zip(workers, curve["efficiency"], strict=True)]
            axes.plot(workers, gains, "-o", markevery=[workers.index(curve["pays_up_to"])], label=curve["link"])
        axes.set(xscale="log", yscale="log", xlabel="workers (a dot marks where more stop paying)", title=method)
        axes.set_xticks(workers, map(str, workers))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
    figure.axes[0].set_ylabel("predicted speed, as a multiple of one worker's")
    figure.axes[0].legend(frameon=False)
    figure.suptitle(f"Predicted scaling of {Path(plan['model']).name}", parse_math=False)
    figure.savefig(path, dpi=100)
