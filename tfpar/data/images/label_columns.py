"""Finds the files, the labels and the splits among a table's columns. It refuses what could be read in two ways."""

import ast
import collections
import contextlib
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tfpar.data.images.image_files import as_lines
from tfpar.data.images.table_files import key, names_an_image

_FILES = "file filename filepath path image imagefile imagename imagepath img imgpath fname photo picture"
_IDS = ["imageid", "id", "index", "row", "no", ""]
FILE_KEYS = [*_FILES.split(), *_IDS[:2]]
_PLURALS = ["labels", "classes", "categories", "tags"]
_LABEL_KEYS = [*_PLURALS, "label", "labelname", "class", "classname", "category", "tag", "target", "species", "breed"]
_SPLIT_KEYS = ["split", "set", "subset", "partition", "dataset"]
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "validation")
_NO_LABELS = [*_IDS, "note", "notes", "remark", "remarks", "comment", "comments"]
_NO_NUMBER = ["na", "n/a", "nan", "null", "inf"]
_SPREADSHEET_ERROR = r"#(N/A|NAME\?|[A-Z/0]+!)"
_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}


class Columns:
    """Takes each column out of the table as it finds its meaning."""

    def __init__(self, table: pd.DataFrame, path: Path) -> None:
        self._path, self._names = path, [name for name in table.columns if name]
        self._left = [table.iloc[:, place] for place in range(table.shape[1])]

    def files(self, name: str | None) -> pd.Series:
        if name is not None:
            return self._take(self._named(name))
        with_images = [each for each in self._left if each.astype(str).map(names_an_image).mean() > 0.5]
        by_name = [each for wanted in FILE_KEYS for each in with_images or self._left if key(each.name) == wanted]
        if len(with_images) != 1 and not by_name:
            raise self._unclear("image files", "file")
        return self._take((by_name or with_images)[0])

    def splits(self) -> pd.Series | None:
        for column in (each for wanted in _SPLIT_KEYS for each in self._left if key(each.name) == wanted):
            splits = column.astype(str).str.lower().map(SPLITS)
            if key(column.name) == "split" or splits.notna().mean() > 0.5:
                self.require(splits.notna(), self._take(column), "splits are not train, validation or test")
                return splits
        return None

    def labels(self, names: Sequence[str] | None, separator: str | None) -> tuple[np.ndarray, list[str]]:
        """The labels and the class names. A label is an index, or if there can be several, a row of 0 and 1."""
        columns = [*map(self._named, names)] if names else self._label_columns()
        if len(columns) > 1:
            values = [*map(_as_truth, columns)]
            for column, found in zip(columns, values, strict=True):
                self.require(found.notna(), column, f"cells under {column.name!r} are not 0 or 1")
            return np.stack(values, 1).astype(np.float32), [each.name for each in columns]
        cells = [*map(_as_list, self._checked(columns[0]))]
        if separator is None:
            separator = _separator({each for each in cells if isinstance(each, str)}, key(columns[0].name) in _PLURALS)
        lists = [each if isinstance(each, tuple) else _cut(each, separator) for each in cells]
        spelling = usual_spellings([label for each in lists for label in each])
        classes = in_order(set(spelling.values()))
        index = {name: place for place, name in enumerate(classes)}
        if all(len(each) == 1 for each in lists):
            return np.array([index[spelling[label]] for (label,) in lists], np.int32), classes
        rows = np.zeros((len(lists), len(classes)), np.float32)
        for row, each in zip(rows, lists, strict=True):
            row[[index[spelling[label]] for label in each]] = 1
        return rows, classes

    def require(self, is_good: pd.Series, cells: pd.Series, problem: str, fix: str = "") -> None:
        if bad := [f"row {number}: {cell!r}" for number, cell in cells[~is_good].items()]:
            fix = fix or "Correct or remove these rows"
            raise ValueError(f"In {self._path}, {len(bad)} {problem}. {fix}:{as_lines(bad)}")

    def _checked(self, column: pd.Series) -> pd.Series:
        """Among numbers, `1.0` is 1 and `NA` is missing. Among names, both are names."""
        text = column.astype(str)
        self.require((text != "") & ~text.str.fullmatch(_SPREADSHEET_ERROR), column, "labels are empty or errors")
        self.require(~text.str.contains(r"[\x00-\x1f]"), column, "labels have control characters or a stray quote")
        numbers = pd.to_numeric(text, errors="coerce")
        is_whole = numbers.abs().lt(2**53) & (numbers % 1 == 0)
        if not is_whole.any() or not (is_whole | text.str.lower().isin(_NO_NUMBER)).all():
            return column
        self.require(is_whole, column, "labels are not numbers like the others")
        return text.where(text.str.isdecimal(), numbers.astype(np.int64).astype(str))

    def _label_columns(self) -> list[pd.Series]:
        others = [each for each in self._left if key(each.name) not in _NO_LABELS and (each != "").any()]
        plain = [each for each in self._left if key(each.name) in ("label", "labels")]
        named = [each for each in others if key(each.name) in _LABEL_KEYS and _as_truth(each).isna().any()]
        for found in plain, named, others:
            if len(found) == 1:
                return found
        are_classes = all(_as_truth(each).notna().mean() > 0.5 for each in others)
        if plain or not others or not are_classes or len({each.name for each in others}) < len(others):
            raise self._unclear("labels", "label")
        return sorted(others, key=lambda each: each.name)

    def _named(self, name: str) -> pd.Series:
        found = [each for each in self._left if each.name == name]
        found = found or [each for each in self._left if key(each.name) == key(name)]
        if len(found) != 1:
            raise ValueError(f"{self._path} has {len(found) or 'no'} columns named {name!r}. It has {self._names}.")
        return found[0]

    def _take(self, column: pd.Series) -> pd.Series:
        self._left = [each for each in self._left if each is not column]
        return column

    def _unclear(self, content: str, name: str) -> ValueError:
        return ValueError(
            f"It is not clear which of the columns {self._names} of {self._path} has the {content}. Name exactly one "
            f"column {name!r}, or pass its name as {name}_column."
        )


def _as_truth(column: pd.Series) -> pd.Series:
    """0 or 1; NaN for anything else."""
    numbers = pd.to_numeric(column.astype(str).str.lower().replace(_TRUTH), errors="coerce")
    return numbers.where(numbers.isin([0, 1]))


def _as_list(cell: str | tuple[str, ...]) -> str | tuple[str, ...]:
    """pandas writes a list of labels to a CSV file as `['cat', 'dog']`."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return tuple(map(str, ast.literal_eval(cell)))
    return cell


def _cut(cell: str, separator: str) -> tuple[str, ...]:
    """At each of the separator's characters."""
    parts = re.split(f"[{re.escape(separator)}]", cell) if separator else [cell]
    return tuple(filter(None, map(str.strip, parts)))


def _separator(cells: set[str], is_plural: bool) -> str:
    """Names have commas and spaces too, so those separate labels only where the parts combine as labels do."""
    found = ";|"
    parts = {part for cell in cells if "," in cell for part in _cut(cell, f"{found},")}
    if parts & cells or 0 < len(parts) < sum("," in cell for cell in cells):
        found += ","
    elif len({word for cell in cells for word in _cut(cell, f"{found} ")}) < len({*_labels_in(cells, found)}):
        if is_plural:
            return f"{found} "
        advice = 'If spaces separate labels, pass label_separator=" "; if not, pass label_separator="".'
        warnings.warn(f"Labels such as {max(cells, key=len)!r} are read as one class each. {advice}", stacklevel=4)
    return found


def _labels_in(cells: set[str], separator: str) -> list[str]:
    return [label for cell in cells for label in _cut(cell, separator)]


def usual_spellings(labels: list[str]) -> dict[str, str]:
    """`cat`, `Cat` and `cat.` are one class, with the most frequent spelling. Single letters keep their case."""

    def loosely(label: str) -> str:
        plain = unicodedata.normalize("NFKC", label)
        return plain.casefold().removesuffix(".") if len(label) > 1 else plain

    usual: dict[str, str] = {}
    found = {label: usual.setdefault(loosely(label), label) for label, _ in collections.Counter(labels).most_common()}
    if merged := [f"{label!r} as {name!r}" for label, name in found.items() if label != name]:
        warnings.warn(f"Labels that are spelt almost alike are read as one:{as_lines(merged)}", stacklevel=4)
    return found


def in_order(names: set[str]) -> list[str]:
    """Whole numbers are sorted by value, so that the label 10 keeps the index 10."""
    return sorted(sorted(names), key=int) if all(map(str.isdecimal, names)) else sorted(names)
