"""How a CSV file is spelled: its encoding, its delimiter and its header."""

import collections
import csv
import dataclasses
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import bs4
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

SAMPLED_ROWS = 50
_ENCODINGS = ["utf-8", "cp1252"]  # what spreadsheets write without a byte order mark, in the order to try
_DELIMITERS = ",;\t|"
_SAMPLED_BYTES = _BLOCK_BYTES = 2**20


def start_of(path: Path, size: int) -> bytes:
    """A file that ends in .gz, .bz2 or .zst is unpacked."""
    with pa.input_stream(path) as file:
        try:
            return bytes(file.read(size))
        except OSError as error:
            raise ValueError(f"{path} cannot be read ({error}). Is it cut off?") from None


def decoded(data: bytes) -> tuple[str, str]:
    """The text, and the name of its encoding."""
    found = bs4.UnicodeDammit(data, user_encodings=_ENCODINGS)
    return found.unicode_markup or "", found.original_encoding or _ENCODINGS[0]


def delimiter_of(lines: list[str]) -> str:
    """The one that cuts most rows into the same number of cells."""

    def equally_wide(delimiter: str) -> int:
        rows = itertools.islice(csv.reader(lines, delimiter=delimiter), SAMPLED_ROWS)
        return max(collections.Counter(len(row) for row in rows if len(row) > 1).values(), default=0)

    return max(_DELIMITERS, key=equally_wide)


@dataclasses.dataclass(frozen=True)
class Layout:
    path: Path
    encoding: str
    delimiter: str
    header: list[str]  # as written, with empty names too
    lines_to_skip: int  # to the end of the header
    is_spaced: bool  # whether a space follows each delimiter, which hides the quotes after it from Arrow

    @classmethod
    def of(cls, path: Path) -> "Layout":
        data = start_of(path, _SAMPLED_BYTES)
        if len(data) == _SAMPLED_BYTES:  # cut between two characters, in UTF-16 too
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) // (unit := 1 + (b"\0" in data[:99])) * unit]
        text, encoding = decoded(data)
        if text.lstrip().startswith(("{", "[{", "<")):
            raise ValueError(f"{path} holds JSON or markup. Convert it to CSV or Parquet, or pass a DataFrame.")
        lines = io.StringIO(text, newline="").readlines()
        limit = csv.field_size_limit(_SAMPLED_BYTES)
        try:
            delimiter = delimiter_of(lines)
            reader = csv.reader(lines, delimiter=delimiter)
            rows = [(row, reader.line_num) for row in itertools.islice(reader, SAMPLED_ROWS) if "".join(row).strip()]
        except csv.Error as error:
            raise ValueError(f"{path} cannot be read as CSV ({error}). Check its quotes.") from None
        finally:
            csv.field_size_limit(limit)
        if len(rows) < 2:
            raise ValueError(f"{path} has no rows. Give it a header, and a row for each example.")
        widths = collections.Counter(len(row) for row, _ in rows)
        width = max(widths, key=lambda each: (widths[each], each))
        rows = [(row, end) for row, end in rows if len(row) == width]
        # A title fills one cell, and the header all that are used. An index that pandas wrote has no name.
        used = [place for place in range(width) if any(row[place].strip() for row, _ in rows)]
        header, end = next((each for each in rows if all(each[0][place].strip() for place in used[1:])), rows[0])
        is_spaced = width > 1 and all(each.startswith(" ") for each in header[1:] if each)
        names = [_unquoted(each.strip()) if is_spaced else each.strip() for each in header]
        return cls(path, encoding, delimiter, names, end, is_spaced)

    @property
    def names(self) -> list[str]:
        return [name for name in self.header if name]

    def blocks(self) -> Iterator[pa.Table]:
        """The rows as trimmed text. Empty rows, and the headers of files that were joined, are left out."""
        wrong: list[pyarrow.csv.InvalidRow] = []

        def judge(row: pyarrow.csv.InvalidRow) -> str:
            wrong.extend([row] if row.text.strip(f"{self.delimiter} \t\r\n\x1a") else [])
            return "error" if wrong else "skip"

        names = [name or f"\0{place}" for place, name in enumerate(self.header)]
        reading = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=_BLOCK_BYTES, skip_rows=self.lines_to_skip, column_names=names
        )
        reading.encoding = "utf8" if self.encoding in ("utf-8", "ascii") else self.encoding
        parsing = pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=judge)
        types = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), include_columns=self.names)
        try:
            with pyarrow.csv.open_csv(self.path, reading, parsing, types) as reader:
                for batch in reader:
                    yield self._tidied(pa.Table.from_batches([batch]))
        except (pa.ArrowInvalid, UnicodeError, OSError) as error:
            if not wrong:
                advice = "Save it as UTF-8, check its quotes, and keep each row under 1 MB."
                raise ValueError(f"{self.path} cannot be read as CSV ({error}). {advice}") from None
            raise ValueError(
                f"Row {wrong[0].number} of {self.path} has {wrong[0].actual_columns} cell(s), and the header has "
                f"{len(names)}: {wrong[0].text[:80]!r}. Mend or remove it."
            ) from None

    def _tidied(self, rows: pa.Table) -> pa.Table:
        cells = [pc.utf8_trim_whitespace(each) for each in rows.columns]
        if self.is_spaced:
            cells = [pc.replace_substring_regex(each, '^"([^"]*)"$', r"\1") for each in cells]
        rows = pa.table(cells, names=self.names)
        for unwanted in [""] * len(cells), self.names:
            is_kept = pc.not_equal(rows.column(0), unwanted[0])
            if not pc.all(is_kept, min_count=0).as_py():
                for column, text in zip(rows.columns[1:], unwanted[1:], strict=True):
                    is_kept = pc.or_(is_kept, pc.not_equal(column, text))
                rows = rows.filter(is_kept)
        return rows


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] == '"' else name
