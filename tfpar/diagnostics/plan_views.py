"""A plan as text and as a picture."""

from pathlib import Path
from typing import Any

from tfpar.diagnostics.explanation import choices_as_lines
from tfpar.diagnostics.scaling import METHODS
from tfpar.diagnostics.tables import size_text, table, time_text
from tfpar.diagnostics.waiting import Waits

Plan = dict[str, Any]


def as_text(plan: Plan) -> str:
    batch = f"{'a global' if plan['divided'] else 'on each device a'} batch of {plan['batch_size']}"
    memory = [
        [
            name,
            *(size_text(value) for key, value in usage.items() if key != "largest_batch"),
            f"{usage['largest_batch']:,}",
        ]
        for name, usage in plan["memory"].items()
    ]
    headings = ["", "weights", "gradients", "optimizer", "activations", "total"]
    lines = [
        f"{plan['model']}: {plan['parameters']:,} parameters, {plan['optimizer']}, and {batch}.",
        f"These are predictions, from steps of up to {plan['measured_up_to']} rows on this machine's "
        f"{plan['measured_on']}.",
        f"\nPredicted memory of one device, at a batch of {plan['batch_size']}",
        *table([[*headings, f"largest batch in {size_text(plan['capacity'])}"], *memory]),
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


def draw(plan: Plan, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((10, 4.5), layout="constrained")
    for axes, method in zip(figure.subplots(1, len(METHODS), sharey=True), METHODS, strict=True):
        curves = [curve for curve in plan["scaling"] if curve["method"] == method]
        workers = curves[0]["workers"]
        axes.plot(workers, workers, ":", color="gray", label="perfect")
        for curve in curves:
            gains = [count * share for count, share in zip(workers, curve["efficiency"], strict=True)]
            axes.plot(workers, gains, "-o", markevery=[workers.index(curve["pays_up_to"])], label=curve["link"])
        axes.set(xscale="log", yscale="log", xlabel="workers (a dot marks where more stop paying)", title=method)
        axes.set_xticks(workers, map(str, workers))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
    figure.axes[0].set_ylabel("predicted speed, as a multiple of one worker's")
    figure.axes[0].legend(frameon=False)
    figure.suptitle(f"Predicted scaling of {Path(plan['model']).name}", parse_math=False)
    figure.savefig(path, dpi=100)
