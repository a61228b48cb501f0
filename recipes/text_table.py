"""Reads the text recipe's table: finds its columns, checks its rows, and splits them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

import tfpar
from tfpar.data.images.label_columns import in_order, usual_spellings

_LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "target")


@dataclasses.dataclass(frozen=True)
class Texts:
    texts: np.ndarray
    labels: np.ndarray  # indices of `class_names`
    class_names: list[str]  # none for texts that are to be continued

    def split(self, fraction: float, seed: int) -> tuple["Texts", "Texts"]:
        """Shuffled rows to train on, and that fraction of each class to validate on."""
        order = np.random.default_rng(seed).permutation(len(self.texts))
        by_class = [order[self.labels[order] == label] for label in range(self.labels.max() + 1)]
        held = np.concatenate([rows[: max(round(fraction * len(rows)), len(rows) > 1)] for rows in by_class])
        if not len(held):
            raise ValueError("The table has too few rows to validate on some. It needs two texts, of one class.")
        kept = order[~np.isin(order, held)]
        train, validation = (Texts(self.texts[rows], self.labels[rows], self.class_names) for rows in (kept, held))
        return train, validation


def read(path: str, text_columns: Sequence[str], label_column: str, task: str | None) -> Texts:
    kinds = _column_types(path)
    for name in filter(None, [*text_columns, label_column]):
        if name not in kinds:
            raise ValueError(f"{path} has no column {name!r}. Its columns are {[*kinds]}.")
    label = label_column or next((name for name in kinds if name.casefold() in _LABEL_NAMES), "")
    if task == "classify" and not label:
        raise ValueError(f"Name the column of classes with --label_column. {path} has {[*kinds]}.")
    worded = [name for name, kind in kinds.items() if kind == tf.string and name != label]
    chosen = text_columns or [name for name in kinds if name.casefold() == "text"] or worded
    if not text_columns and len(chosen) != 1:
        raise ValueError(f"Name the column of texts with --text_column. {path} has {[*kinds]}.")
    wanted = [*chosen, label] if label and task != "generate" else [*chosen]
    columns = _cells(path, wanted)
    for name, cells in zip(wanted, columns, strict=True):
        if "" in cells:
            first, count = cells.index("") + 1, cells.count("")
            raise ValueError(f"{count} cell(s) of {name!r} are empty, first in data row {first}. Fill them in {path}.")
    texts = np.array(["\n".join(parts) for parts in zip(*columns[: len(chosen)], strict=True)], object)
    if len(wanted) == len(chosen):
        return Texts(texts, np.zeros(len(texts), int), [])
    usual = usual_spellings(columns[-1])
    names = in_order({*usual.values()})
    if not 1 < len(names) <= len(texts) / 2:
        raise ValueError(
            f"The column {label!r} has {len(names)} class(es) for {len(texts)} texts. Pass another --label_column, or "
            "--task=generate."
        )
    indices = {name: index for index, name in enumerate(names)}
    return Texts(texts, np.array([indices[usual[each]] for each in columns[-1]]), names)


def _column_types(path: str) -> dict[str, tf.DType | None]:
    found: dict[str, tf.DType | None] = {}

    def note(row: object) -> int:
        if not isinstance(row, dict):
            raise ValueError(f"{path} is no table. Pass a CSV or Parquet file as --dataset.")
        found.update({name: getattr(value, "dtype", None) for name, value in row.items()})
        return 0

    tfpar.data.pipeline(path, preprocess=note, cache=None)
    return found


def _cells(path: str, names: list[str]) -> list[list[str]]:
    def pick(row: dict[str, tf.Tensor]) -> tuple[tf.Tensor, ...]:
        return tuple(row[name] for name in names)

    batches = tfpar.data.pipeline(path, 4096, pick, cache=None, shuffle=False, text_columns=names)
    return [[_as_text(cell) for part in parts for cell in part.numpy()] for parts in zip(*batches, strict=True)]


def _as_text(cell: object) -> str:
    """A Parquet file's labels may be numbers, with NaN for a missing one."""
    return (cell.decode() if isinstance(cell, bytes) else str(cell) if cell == cell else "").strip()
