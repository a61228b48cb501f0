"""Reads a CSV or Parquet file as a table of text, indexed by the row numbers that a spreadsheet shows."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from tfpar.data.images import image_files
from tfpar.data.tables import csv_text


def key(name: str) -> str:
    """Equal for `File Name`, `file_name` and `filename`."""
    return re.sub(r"[\W_]", "", name.casefold())


def names_an_image(text: str) -> bool:
    return f".{text.rpartition('.')[2].lower()}" in image_files.SUFFIXES and "." in text


def read(path: Path, header_keys: Collection[str]) -> pd.DataFrame:
    """A cell is a string, or from Parquet a tuple of strings. A row with one of `header_keys` is the header."""
    data = path.read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is a workbook or an archive. Save the sheet as CSV.")
    table = _parquet(path, data) if data[:4] == b"PAR1" else _under_header(path, _cells(path, data), header_keys)
    table = table.loc[(table != "").any(axis=1), (table != "").any() | (table.columns != "")]
    if table.empty:
        raise ValueError(f"{path} has no rows of images. Give it a header, and a row for each image.")
    return table


def _parquet(path: Path, data: bytes) -> pd.DataFrame:
    try:
        table = pd.read_parquet(io.BytesIO(data))
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} is cut off or damaged ({error}). Save it again.") from None
    table = table.reset_index(drop=not any(table.index.names)).astype(object).map(_as_text)
    return table.set_axis(range(1, len(table) + 1)).rename(columns=_as_text)


def _cells(path: Path, data: bytes) -> pd.DataFrame:
    text = csv_text.decoded(data)[0]
    lines = text.splitlines() or [""]
    try:
        delimiter = csv_text.delimiter_of(lines)
        cells = pd.read_csv(
            io.StringIO(text),
            sep=delimiter,
            names=range(1 + max(line.count(delimiter) for line in lines)),  # so that rows may differ in width
            index_col=False,
            dtype=object,
            na_filter=False,  # "NA" and "None" may be classes
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read as CSV ({str(error).strip()}). Check its quotes.") from None
    return cells.map(_as_text).astype(object).set_axis(range(1, len(cells) + 1))


def _under_header(path: Path, cells: pd.DataFrame, header_keys: Collection[str]) -> pd.DataFrame:
    """Titles above the header are dropped. A table without a header gets the columns "1", "2" and so on."""
    rows = [(number, row) for number, *row in cells.head(csv_text.SAMPLED_ROWS).itertuples() if sum(map(bool, row)) > 1]
    if not rows:
        raise ValueError(f"{path} has fewer than two columns. It needs one of image files, and one of labels.")
    first_image = next((number for number, row in rows if any(map(names_an_image, row))), np.inf)
    above = [(number, row) for number, row in rows if number < first_image]
    if not above:
        used = cells.loc[first_image:, (cells != "").any()]
        return used.set_axis([str(place + 1) for place in range(used.shape[1])], axis=1)
    number, header = next(((n, row) for n, row in above if any(key(each) in header_keys for each in row)), above[0])
    body, width = cells.loc[number + 1 :], max(place for place, name in enumerate(header) if name) + 1
    if len(wider := body.index[(body.iloc[:, width:] != "").any(axis=1)]):
        raise ValueError(f"Row {wider[0]} of {path} has more cells than its header. Put its labels in one cell.")
    return body[(body != header).any(axis=1)].set_axis(header, axis=1)  # joined files repeat their header


def _as_text(cell: object) -> str | tuple[str, ...]:
    if isinstance(cell, np.ndarray | list):
        return tuple(str(_as_text(each)) for each in cell)
    if isinstance(cell, dict | bytes):
        return "(binary)"
    if pd.isna(cell):
        return ""
    return image_files.normal(str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)).strip()
