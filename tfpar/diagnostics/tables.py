"""Tables, sizes and times as text."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> list[str]:
    """The first columns hold text, and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust if index < text_columns else str.rjust for index in range(len(widths))]
    return [
        "  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)).rstrip()
        for row in rows
    ]


def size_text(size: float) -> str:
    for least, unit, name in (1e9, 1e9, "GB"), (1e5, 1e6, "MB"), (1e3, 1e3, "kB"):
        if size >= least:
            return f"{size / unit:,.1f} {name}"
    return f"{size:.0f} B"


def time_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
