"""Reads CSV files once, finds each column's type from all its cells, and keeps the result as an Arrow file.

That file can be read from any place, and without parsing. The workers of a host share it.
"""

import contextlib
import dataclasses
import errno
import io
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from tfpar._digests import hashed
from tfpar._version import __version__
from tfpar.cluster import cache
from tfpar.data.tables.csv_text import Layout
from tfpar.data.tables.table import Converted, InMemory, Table, require_distinct, require_same_columns
from tfpar.storage import locks, paths

_MOST_IN_MEMORY = 4 * 2**20  # bytes of CSV
_MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "<na>"]
_FLAGS = ["true", "false"]
_LIKE_A_NUMBER = r"^[(\-+−]?\p{Sc}?\s?[\-−]?(\p{Nd}[\p{Nd}.,'’_\p{Zs}]*|\.\d+)([eE][\-+]?\d+)?\s?[%\p{Sc}]?[)\-]?$"  # noqa: RUF001
_INTEGER, _GROUPED = r"^[\-+]?\d+$", r"^[\-+]?[1-9]\d{0,2}([.,]\d{3})+$"
_DECIMAL = r"(?i)^[\-+]?((\d+\.?\d*|\.\d+)(e[\-+]?\d+)?|inf(inity)?)$"
_DATE = r"^\d\d?\.\d\d?\.(\d\d){1,2}$"
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt)\b:?", re.IGNORECASE)


class _Refused(Exception):
    """Its arguments are the cells that do not fit a column's type, as flags, and what they are not."""


@dataclasses.dataclass
class _Column:
    """The first cells that hold anything tell numbers from text. Later ones can only widen the type."""

    type: pa.DataType = dataclasses.field(default_factory=pa.null)
    has_missing: bool = False
    mark: str = "."  # before the decimals
    problem: str | None = None

    @property
    def stored_as(self) -> pa.DataType:
        is_whole = self.type in (pa.int64(), pa.bool_(), pa.null())
        return pa.float64() if is_whole and self.has_missing else self.type

    def convert(self, cells: pa.Array, delimiter: str, where: str, first_row: int) -> pa.Array:
        if self.type == pa.string():
            return cells
        if self.type == pa.float64() and self.mark == ".":
            with contextlib.suppress(pa.ArrowInvalid):
                return cells.cast(self.type)
        if self.type == pa.int64() and pc.all(pc.ascii_is_decimal(cells)).as_py():  # a cast also takes 0x1F
            with contextlib.suppress(pa.ArrowInvalid):
                return cells.cast(self.type).cast(self.stored_as, safe=False)
        lower = pc.ascii_lower(cells)
        values = pc.if_else(pc.is_in(lower, pa.array(_MISSING)), None, lower)
        self.has_missing |= values.null_count > 0
        try:
            if self.type == pa.null():
                self._choose(values, delimiter)
            return cells if self.type == pa.string() else self._parsed(values).cast(self.stored_as, safe=False)
        except _Refused as refused:
            place = pc.index(refused.args[0], True).as_py()
            self.type = pa.string()
            self.problem = (
                f"has {cells[place].as_py()!r:.60} in row {first_row + place} below the header of {where}, which "
                f"{refused.args[1]}. Mend the file, or name the column in `text_columns`."
            )
            return cells

    def _choose(self, values: pa.Array, delimiter: str) -> None:
        given = values.drop_null()
        if not len(given):
            return
        if pc.all(pc.is_in(given, pa.array(_FLAGS))).as_py():
            self.type = pa.bool_()
        elif 2 * (_count(given, _LIKE_A_NUMBER) - _count(given, _DATE)) <= len(given):
            self.type = pa.string()
        else:
            self.type = pa.int64()
            has_comma, has_point = (pc.any(pc.match_substring(given, each)).as_py() for each in ",.")
            self.mark = "," if has_comma and not has_point else "."
            is_marked = pc.match_substring(values, self.mark)
            may_group = pc.all(pc.match_substring_regex(values.filter(is_marked), _GROUPED)).as_py()
            if may_group and (self.mark == "," or delimiter == ";"):
                raise _Refused(is_marked, "may have decimals or a thousands separator")

    def _parsed(self, values: pa.Array) -> pa.Array:
        if self.type == pa.null():
            return pa.nulls(len(values))
        if self.type == pa.bool_():
            _require(pc.or_(pc.is_in(values, pa.array(_FLAGS)), values.is_null()), "is neither true nor false")
            return pc.equal(values, "true")
        if self.mark == ",":
            _require(pc.invert(pc.match_substring(values, ".")), "has a point, where other rows have a decimal comma")
            values = pc.replace_substring(values, ",", ".")
        values = pc.utf8_ltrim(values, "+")
        if self.type == pa.int64() and pc.all(pc.match_substring_regex(values, _INTEGER), min_count=0).as_py():
            _require(pc.less(pc.abs(values.cast(pa.float64())), 2.0**63), "is too large for an integer")
            return values.cast(self.type)
        _require(pc.match_substring_regex(values, _DECIMAL), "is no plain number, unlike most of the column")
        self.type = pa.float64()
        return values.cast(self.type)


def _count(values: pa.Array, pattern: str) -> int:
    return int(pc.sum(pc.match_substring_regex(values, pattern)).as_py())


def _require(is_fine: pa.Array, otherwise: str) -> None:
    if not pc.all(is_fine, min_count=0).as_py():
        raise _Refused(pc.invert(is_fine), otherwise)


def read(files: Sequence[Path], text_columns: Collection[str]) -> Table:
    if sum(each.stat().st_size for each in files) <= _MOST_IN_MEMORY:
        _, problems = _convert(files, text_columns, memory := io.BytesIO())
        return InMemory(pa.ipc.open_file(memory.getvalue()).read_all(), problems)
    copy = cache.folder("tables") / f"{hashed(([each.resolve() for each in files], sorted(text_columns)))}.arrow"
    note = copy.with_suffix(".json")  # written last
    paths.make_folder(copy.parent)
    with locks.holding(copy.with_suffix(".lock")):
        states = hashed((__version__, [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]))
        with contextlib.suppress(FileNotFoundError, ValueError):  # then it is made again
            was, size, parts, problems = json.loads(note.read_bytes())
            if was == states and size == copy.stat().st_size:
                return Converted(pa.OSFile(str(copy)), files, parts, problems)
        note.unlink(missing_ok=True)
        copy.unlink(missing_ok=True)  # a job that has it open keeps its own
        try:
            with open(copy, "wb") as file:
                parts, problems = _convert(files, text_columns, file)
                file.flush()
                os.fsync(file.fileno())
        except BaseException as error:
            copy.unlink(missing_ok=True)
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                error.add_note(f"tfpar keeps a copy of {files[0]} in {copy.parent}. Set TFPAR_CACHE to a larger disk.")
            raise
        note.write_text(json.dumps([states, copy.stat().st_size, parts, problems]))
        return Converted(pa.OSFile(str(copy)), files, parts, problems)


def _convert(files: Sequence[Path], text_columns: Collection[str], sink: IO[bytes]) -> tuple[list[int], dict[str, str]]:
    """The rows of each record batch, and the columns' problems. If a type widens on the way, it starts once more."""
    layouts = [*map(Layout.of, files)]
    names = layouts[0].names
    for layout in layouts:
        require_same_columns(files[0], names, layout.path, layout.names)
        require_distinct(layout.names, str(layout.path))
    if unknown := sorted(set(text_columns) - set(names)):
        raise ValueError(f"text_columns names {unknown}, but {files[0]} has only {names}.")
    columns = {name: _Column(pa.string()) if name in text_columns else _Column() for name in names}
    while (parts := _write(_converted(layouts, columns), sink)) is None:
        sink.seek(0)
        sink.truncate()
    if not parts:
        raise ValueError(f"{files[0]} has no rows. Give it a header, and a row for each example.")
    return parts, {name: each.problem for name, each in columns.items() if each.problem}


def _converted(layouts: list[Layout], columns: dict[str, _Column]) -> Iterator[pa.RecordBatch]:
    for layout in layouts:
        row, last = 1, ""
        for block in filter(len, layout.blocks()):
            where = layout.delimiter, str(layout.path), row
            arrays = {name: each.convert(block[name].combine_chunks(), *where) for name, each in columns.items()}
            if row == 1 and _has_units(block, arrays):
                raise ValueError(
                    f"The row below the header of {layout.path} has no number, and is no example. Remove it."
                )
            row, last = row + len(block), next(filter(None, (each[-1].as_py() for each in block.columns)))
            yield pa.record_batch(arrays)
        if _TOTAL.fullmatch(last):
            raise ValueError(f"The last row of {layout.path} starts with {last!r}, and is no example. Remove it.")


def _has_units(block: pa.Table, arrays: dict[str, pa.Array]) -> bool:
    """Whether several columns of numbers all start with a stand-in, such as a dash."""
    firsts = [(block[name][0].as_py(), each[0].as_py()) for name, each in arrays.items() if each.type != pa.string()]
    return len(firsts) > 1 and all(value is None for _, value in firsts) and any(text for text, _ in firsts)


def _write(batches: Iterator[pa.RecordBatch], sink: IO[bytes]) -> list[int] | None:
    """None if the batches have turned out to differ in their types."""
    if (first := next(batches, None)) is None:
        return []
    parts, is_alike = [], True
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_file(sink, first.schema, options=options) as writer:
        for batch in itertools.chain([first], batches):
            if is_alike := is_alike and batch.schema == first.schema:
                writer.write_batch(batch)
                parts.append(len(batch))
    return parts if is_alike else None
