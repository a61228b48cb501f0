"""Pictures of a run."""

import io
import warnings

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_MOST_LABELLED = 40
_MOST_NUMBERED = 20


def curves(history: dict[str, list[float]]) -> bytes:
    figure = Figure((9, 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for key, label in (name, "training"), (f"val_{name}", "validation"):
            axes.plot(range(1, len(history[key]) + 1), history[key], marker="o", markersize=3, label=label)
        axes.set(title=name.capitalize(), xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return _as_png(figure)


def confusion_matrix(counts: np.ndarray, names: list[str]) -> bytes:
    shares = counts / np.maximum(1, counts.sum(1, keepdims=True))
    side = min(12, 4 + 0.3 * len(names))
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.8)
    axes.set(title="Test images", xlabel="predicted class", ylabel="true class")
    if len(names) <= _MOST_LABELLED:
        short = [name if len(name) <= 24 else name[:23] + "…" for name in names]
        axes.set_xticks(range(len(names)), short, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(len(names)), short, parse_math=False)
    for row, column in np.argwhere(counts) if len(names) <= _MOST_NUMBERED else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize=8)
    with warnings.catch_warnings(action="ignore"):  # about scripts that the font lacks
        return _as_png(figure)


def _as_png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=120)
    return file.getvalue()
