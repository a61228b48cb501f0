"""A table is a list of parts, each of which can be read from its start without the others."""

import abc
import collections
import functools
import hashlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from tfpar._digests import hashed
from tfpar.data.digests.contents import Contents

if TYPE_CHECKING:
    import pandas as pd

_PART_ROWS = 1024  # where any rows can be read
_ROWS_AT_ONCE = 8192
_SAMPLED_PARTS, _SAMPLED_ROWS = 4, 256


class Table(abc.ABC):
    schema: pa.Schema
    parts: Sequence[int]  # the rows of each
    problems: dict[str, str]  # by column, why it cannot be used

    @abc.abstractmethod
    def read(self, part: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        """The part's rows, some at a time. Several parts may be read at once, from any thread."""

    def has_nulls(self, column: str) -> bool:
        return any(rows[column].null_count for rows in self.everything([column]))

    def digest(self, seen: Contents) -> str:
        """Of all rows."""
        return _digest(self.everything(self.schema.names))

    def everything(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        return itertools.chain.from_iterable(self.read(part, columns) for part in range(len(self.parts)))

    @functools.cached_property
    def sample(self) -> list[pa.Table]:
        """The first rows of a few parts."""
        parts = [part for part, rows in enumerate(self.parts) if rows]
        chosen = parts[:: -(-len(parts) // _SAMPLED_PARTS)]
        firsts = (next(self.read(part, self.schema.names))[:_SAMPLED_ROWS] for part in chosen)
        return [each.take(pa.array(range(len(each)))) for each in firsts]  # a slice would keep all rows in memory

    def sampled_digest(self) -> str:
        return hashed((sum(self.parts), _digest(iter(self.sample))))


def _digest(tables: Iterator[pa.Table]) -> str:
    digest = hashlib.sha256()
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            is_number = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
            digest.update(name.encode())
            digest.update(column.to_numpy().tobytes() if is_number else repr(column.to_pylist()).encode())
    return digest.hexdigest()


def _even_parts(rows: int) -> list[int]:
    return [min(_PART_ROWS, rows - start) for start in range(0, rows, _PART_ROWS)]


class InMemory(Table):
    def __init__(self, table: pa.Table, problems: dict[str, str]) -> None:
        self._table, self.schema, self.parts, self.problems = table, table.schema, _even_parts(len(table)), problems

    @classmethod
    def of_frame(cls, frame: "pd.DataFrame") -> "InMemory":
        columns, problems = [], {}
        for name, series in frame.items():
            try:
                columns.append(pa.array(series, from_pandas=True))
            except (pa.ArrowException, OverflowError) as error:
                columns.append(pa.nulls(len(frame)))
                problems[str(name)] = f"has values of several types ({error}). Give it one, as with `.astype(str)`."
        return cls(pa.table(columns, names=[*map(str, frame.columns)]), problems)

    def read(self, part: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        yield self._table.select(columns).slice(part * _PART_ROWS, _PART_ROWS)

    def has_nulls(self, column: str) -> bool:
        return bool(self._table[column].null_count)


class HuggingFace(Table):
    """A `datasets.Dataset`, with its selection and order of rows; or an `IterableDataset`, which is one part."""

    def __init__(self, dataset: Any) -> None:
        self._is_streamed, self.problems = not hasattr(dataset, "__len__"), {}
        if not self._is_streamed and dataset.format["type"] == "custom":
            raise ValueError("A pipeline does not run a dataset's transform. Apply it with `map`, or in `preprocess`.")
        dataset = dataset if self._is_streamed else dataset.select_columns(dataset.format["columns"])
        self._dataset = dataset.with_format("arrow")
        first = next(iter(self._dataset.iter(_PART_ROWS)), pa.table({}))
        self.schema, self._nulls = first.schema, set[str]()
        self.parts = [self._count()] if self._is_streamed else _even_parts(len(dataset))

    def _count(self) -> int:
        count = 0
        for rows in self._dataset.iter(_PART_ROWS):
            count += len(rows)
            self._nulls |= {name for name in rows.column_names if rows[name].null_count}
        return count

    def read(self, part: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        if self._is_streamed:
            return (rows.select(columns) for rows in self._dataset.iter(_PART_ROWS))
        return iter([self._dataset[part * _PART_ROWS : (part + 1) * _PART_ROWS].select(columns)])

    def has_nulls(self, column: str) -> bool:
        return column in self._nulls if self._is_streamed else bool(self._dataset.data[column].null_count)


class Parquet(Table):
    """Each row group is a part."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files, self._metadata, self.problems = files, [*map(_metadata, files)], {}
        self._places = [(n, group) for n, each in enumerate(self._metadata) for group in range(each.num_row_groups)]
        self.parts = [self._metadata[number].row_group(group).num_rows for number, group in self._places]
        schemas = [each.schema.to_arrow_schema() for each in self._metadata]
        for file, schema in zip(files, schemas, strict=True):
            require_same_columns(files[0], schemas[0].names, file, schema.names)
        try:
            self.schema = pa.unify_schemas(schemas, promote_options="permissive") if files[1:] else schemas[0]
        except pa.ArrowException as error:
            raise ValueError(f"The Parquet files differ in a column's type ({error}). Write them alike.") from None

    def read(self, part: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        number, group = self._places[part]
        schema = pa.schema(map(self.schema.field, columns))
        # With a buffer, Arrow holds a page of each column, and not the row group.
        options = {"metadata": self._metadata[number], "buffer_size": 2**16, "pre_buffer": False}
        try:
            with pq.ParquetFile(self._files[number], page_checksum_verification=True, **options) as file:
                for batch in file.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
                    yield pa.Table.from_batches([batch]).select(columns).cast(schema)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{self._files[number]} cannot be read ({error}). Is it damaged?") from None

    def has_nulls(self, column: str) -> bool:
        found = []
        for metadata in self._metadata:
            place = next(n for n in range(metadata.num_columns) if metadata.schema.column(n).path == column)
            found += [metadata.row_group(group).column(place).statistics for group in range(metadata.num_row_groups)]
        is_known = all(each is not None and each.has_null_count for each in found)
        return any(each.null_count for each in found) if is_known else super().has_nulls(column)

    def digest(self, seen: Contents) -> str:
        return _of_files(self._files, seen)


class Converted(Table):
    """An Arrow file that was made from the `originals`. Each record batch is a part."""

    def __init__(
        self, file: pa.NativeFile, originals: Sequence[Path], parts: Sequence[int], problems: dict[str, str]
    ) -> None:
        self._file, self._originals, self.parts, self.problems = file, originals, parts, problems
        self.schema, self._lock = pa.ipc.open_file(file).schema, threading.Lock()
        self._readers: dict[tuple[str, ...], pa.ipc.RecordBatchFileReader] = {}

    def read(self, part: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        with self._lock:
            if (key := tuple(columns)) not in self._readers:
                fields = [*map(self.schema.get_field_index, columns)]
                options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
                self._readers[key] = pa.ipc.open_file(self._file, options=options)
            batch = self._readers[key].get_batch(part)
        yield pa.Table.from_batches([batch]).select(columns)

    def has_nulls(self, column: str) -> bool:
        """Asked of integers and flags, which have become floats if any is missing."""
        return False

    def digest(self, seen: Contents) -> str:
        return hashed((_of_files(self._originals, seen), str(self.schema)))


def require_distinct(names: Sequence[str], owner: str) -> None:
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"{owner} has several columns named {twice[0]!r}. Give it a header with a name for each.")


def require_same_columns(first: Path, wanted: Sequence[str], file: Path, names: Sequence[str]) -> None:
    if differing := sorted(set(wanted) ^ set(names)):
        raise ValueError(f"{first} and {file} differ in the columns {differing}. Give all files the same columns.")


def _of_files(files: Sequence[Path], seen: Contents) -> str:
    had_files, digests = seen.has_files, seen.of_files([bytes(each.absolute()) for each in files])
    seen.has_files = had_files  # which tells of files that `preprocess` may read
    return hashed(digests)


def _metadata(file: Path) -> pq.FileMetaData:
    try:
        return pq.read_metadata(file)
    except pa.ArrowException as error:
        raise ValueError(f"{file} is cut off or damaged ({error}). Save it again.") from None
