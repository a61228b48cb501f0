"""Recognises a table in what a user passes as a pipeline's source."""

import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa

from tfpar.data.tables import csv_files, csv_text
from tfpar.data.tables.table import HuggingFace, InMemory, Parquet, Table, require_distinct
from tfpar.storage import paths

_SUFFIXES = {".csv", ".tsv", ".parquet", ".pq"}


def of_object(source: Any, split: str) -> Table | None:
    library = sys.modules.get("datasets")
    if hasattr(library, "IterableDatasetDict"):  # and so is no module of the user's
        if isinstance(source, library.DatasetDict | library.IterableDatasetDict):  # type: ignore[union-attr]
            if split not in source:
                raise ValueError(f"The dataset has no split {split!r}. Pass one of {list(source)} as `split`.")
            source = source[split]
        if isinstance(source, library.Dataset | library.IterableDataset):  # type: ignore[union-attr]
            return HuggingFace(source)
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):  # its import is slow
        require_distinct([*map(str, source.columns)], "The DataFrame")
        return InMemory.of_frame(source)
    return InMemory(source, {}) if isinstance(source, pa.Table) else None


def is_named_like_one(name: str) -> bool:
    return not _SUFFIXES.isdisjoint(Path(name.lower()).suffixes[-2:])


def files_in(folder: str) -> list[str]:
    """The tables right in a folder, as Spark and others write them. Hidden files and notes are left out."""
    names = sorted(filter(is_named_like_one, paths.names_in(Path(folder)) if os.path.isdir(folder) else ()))
    return [os.path.join(folder, name) for name in names if not name.startswith((".", "_"))]


def of_files(names: list[str], text_columns: Collection[str]) -> Table | None:
    """None for TFRecord files."""
    files = [*map(Path, names)]
    kinds = {} if paths.is_url(names[0]) else {_kind(file): file for file in files if file.stat().st_size}
    if len(kinds) > 1:
        raise ValueError(f"The files are of several kinds, such as {' and '.join(map(str, kinds.values()))}.")
    if not kinds and is_named_like_one(names[0]):
        cause = "is too large for a copy. Set TFPAR_CACHE to a larger disk" if paths.is_url(names[0]) else "is empty"
        raise ValueError(f"{names[0]} {cause}.")
    return Parquet(files) if "Parquet" in kinds else csv_files.read(files, text_columns) if "CSV" in kinds else None


def _kind(file: Path) -> str:
    start = csv_text.start_of(file, 8)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{file} is a workbook or an archive. Save the sheet as CSV.")
    # A TFRecord file starts with a length of eight bytes, or is packed whatever its name is.
    is_record = start[4:] == bytes(4) or not start or start.startswith(b"\x1f\x8b")
    return "Parquet" if start.startswith(b"PAR1") else "TFRecord" if is_record else "CSV"
