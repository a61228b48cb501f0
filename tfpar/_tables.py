"""Tables, sizes and times as plain text."""

import io
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> list[str]:
    """The table's lines, which are the same in any terminal. The first columns hold text, and the rest numbers."""
    columns = [Column(justify="left" if index < text_columns else "right") for index in range(len(rows[0]))]
    grid, file = Table.grid(*columns, padding=(0, 2)), io.StringIO()
    for row in rows:  # as `Text`, a name such as "[bold]" is no markup; rich would measure a tab as nothing
        grid.add_row(*(Text(cell.expandtabs()) for cell in row))
    Console(file=file, width=sys.maxsize, force_terminal=False, force_jupyter=False).print(grid)
    return [line.rstrip() for line in file.getvalue().splitlines()]


def size_text(size: float) -> str:
    for least, unit, name in (1e9, 1e9, "GB"), (1e5, 1e6, "MB"), (1e3, 1e3, "kB"):
        if size >= least:
            return f"{size / unit:,.1f} {name}"
    return f"{size:.0f} B"


def time_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
