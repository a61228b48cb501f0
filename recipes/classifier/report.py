"""What a person reads of a run: report.html, its plots, and the last lines on the terminal."""

import base64
import dataclasses
import html
import io
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image
from tfpar.recipes.classifier.datasets import Data
from tfpar.recipes.classifier.scores import Scores
from tfpar.recipes.classifier.settings import Settings

_MOST_LABELLED, _MOST_NUMBERED = 40, 20  # classes in the confusion matrix
_CONFUSIONS, _MISTAKES, _THUMBNAIL = 10, 24, 160
_HEADLINES = {
    "balanced_accuracy": "balanced accuracy",
    "mean_average_precision": "mean average precision",
    "test_accuracy": "accuracy",
}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1, td, figcaption { overflow-wrap: anywhere } h2 { margin-top: 2rem } img { max-width: 100% }
small, .note { color: #5a6575 }
.row { display: flex; flex-wrap: wrap; gap: 1rem 2.5rem; align-items: start }
.row b { display: block; font-size: 1.9rem }
table { border-collapse: collapse } th, td { padding: .25rem .7rem; border-bottom: 1px solid #dde2e9; text-align: left }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
.matrix { width: 34rem } .photos { display: grid; grid-template-columns: repeat(auto-fill, 9.5rem); gap: 1rem }
figure { margin: 0; font-size: 13px } figure img { width: 100%; border-radius: 4px }
"""


def summary(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Names the weakest class, which the accuracy can hide."""
    if "per_class" not in metrics:
        return
    figures = [f"{text} {metrics[key]:.2%}" for key, text in _HEADLINES.items() if key in metrics][:-1]
    name, worst = _weakest_first(metrics)[0]
    yield f"Epoch {metrics['best_epoch']} validated best. On the test set: {', '.join(figures)}."
    yield f"The weakest class is {name!r}: {worst['recall']:.0%} of its {worst['images']} test images were found."


def files(settings: Settings, data: Data, metrics: Mapping[str, Any], test: Scores) -> dict[str, bytes]:
    confusions = test.confusions()
    curves = _draw_curves(metrics, test.is_multi_label)
    matrix = _draw_confusions(confusions, data.class_names, test)
    title = html.escape(f"{settings.model} on {Path(settings.dataset).name}")
    headlines = (f"<div><b>{metrics[key]:.1%}</b>{text}</div>" for key, text in _HEADLINES.items() if key in metrics)
    columns = [name.replace("_", " ") for name in next(iter(metrics["per_class"].values()))]
    per_class = ([name, *figures.values()] for name, figures in _weakest_first(metrics))
    used = ([f"--{name}", str(value)] for name, value in dataclasses.asdict(settings).items())
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1>
<div class="row">{"".join(headlines)}</div>
<p class="note">On {metrics["test_images"]:,} test images, with the weights of epoch {metrics["best_epoch"]} of
{len(metrics["history"]["loss"])}, which did best on the validation images. Balanced accuracy counts all classes alike.
<h2>Training</h2>{_image(curves, "png", "Loss and accuracy by epoch")}
<h2>Classes, the weakest first</h2>
<p class="note">Recall is how many of a class's images were found. Precision is how often that answer was right.
{_table(["class", *columns], per_class)}
<h2>Confusions</h2>
<div class="row"><div class="matrix">{_image(matrix, "png", "Confusion matrix")}</div>
{_table(["label", "wrong answer", "images"], _most_confused(confusions, data.class_names))}</div>
<h2>Most confidently wrong</h2><p class="note">Check these first: often it is the label that is wrong.
<div class="photos">{"".join(_mistakes(data, test)) or "No test image was wrong."}</div>
<h2>Settings</h2><details><summary>All flags</summary>{_table(["flag", "value"], used)}</details>
</html>
"""
    return {"curves.png": curves, "confusion_matrix.png": matrix, "report.html": page.encode(errors="backslashreplace")}


def _weakest_first(metrics: Mapping[str, Any]) -> list[tuple[str, dict[str, float | None]]]:
    return sorted(metrics["per_class"].items(), key=lambda item: 2 if item[1]["recall"] is None else item[1]["recall"])


def _table(header: list[str], rows: Iterable[list[str | float | None]]) -> str:
    def cell(value: str | float | None) -> str:
        if isinstance(value, str):
            return f"<td>{html.escape(value)}"
        return f'<td class="number">{"" if value is None else format(value, "," if isinstance(value, int) else ".1%")}'

    body = "".join(f"<tr>{''.join(map(cell, row))}\n" for row in rows)
    return f"<table><tr>{''.join(f'<th>{name}' for name in header)}\n{body}</table>" if body else ""


def _image(content: bytes, kind: str, description: str) -> str:
    return f'<img alt="{html.escape(description)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'


def _most_confused(counts: np.ndarray, names: list[str]) -> list[list[str | float | None]]:
    pairs = sorted((each for each in np.argwhere(counts).tolist() if each[0] != each[1]), key=lambda at: -counts[*at])
    return [[names[row], names[column], int(counts[row, column])] for row, column in pairs[:_CONFUSIONS]]


def _mistakes(data: Data, test: Scores) -> Iterator[str]:
    indices, names = test.worst_mistakes(_MISTAKES), data.class_names
    for index, (name, pixels) in zip(indices, data.test.pictures(indices, _THUMBNAIL), strict=True):
        Image.fromarray(pixels.astype(np.uint8).squeeze()).convert("RGB").save(file := io.BytesIO(), "JPEG", quality=85)
        label = ", ".join(names[each] for each in np.flatnonzero(test.truth[index]))
        answers = (
            f"{names[each]} ({test.probabilities[index, each]:.0%})" for each in np.flatnonzero(test.answers[index])
        )
        label, answer = html.escape(label or "none"), html.escape(", ".join(answers) or "none")
        caption = f"Label: <b>{label}</b><br>Answer: <b>{answer}</b><br><small>{html.escape(name)}</small>"
        yield f"<figure>{_image(file.getvalue(), 'jpeg', name)}<figcaption>{caption}</figcaption></figure>\n"


def _draw_curves(metrics: Mapping[str, Any], is_multi_label: bool) -> bytes:
    figure, history = Figure((9, 3.4), layout="constrained"), metrics["history"]
    score = "mean average precision" if is_multi_label else "balanced"
    for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        lines = {name: "training", f"val_{name}": "validation"}
        for key, label in (lines | {"val_score": f"validation, {score}"} if name == "accuracy" else lines).items():
            values = np.array(history[key], float)
            axes.plot(range(1, len(values) + 1), values, marker="o", markersize=3, label=label)
        axes.axvline(metrics["best_epoch"], color="grey", linestyle=":", label="kept")
        axes.set(title=name.capitalize(), xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return _as_png(figure)


def _draw_confusions(counts: np.ndarray, names: list[str], test: Scores) -> bytes:
    fractions = counts / np.maximum(1, test.truth.sum(0))[:, None]
    side = min(12, 4 + 0.3 * len(names))
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="fraction of the label's images", shrink=0.8)
    axes.set(title="Test images", xlabel="wrong answer" if test.is_multi_label else "answer", ylabel="label")
    if len(names) <= _MOST_LABELLED:
        short = [name if len(name) <= 24 else name[:23] + "…" for name in names]
        short = [name.encode(errors="backslashreplace").decode() for name in short]
        axes.set_xticks(range(len(names)), short, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(len(names)), short, parse_math=False)
    for row, column in np.argwhere(counts) if len(names) <= _MOST_NUMBERED else ():
        colour = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize=8)
    return _as_png(figure)


def _as_png(figure: Figure) -> bytes:
    with warnings.catch_warnings(action="ignore"):  # about scripts that the font lacks
        figure.savefig(file := io.BytesIO(), format="png", dpi=120)
    return file.getvalue()
