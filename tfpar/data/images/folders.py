"""Finds the images in a folder, and their classes."""

import concurrent.futures
import os
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

from tfpar.data.images import pictures

_LITTER = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "thumbs.db",
    "lost+found",
}
_NAMED_IN_WARNING = 20


def entries(folder: Path) -> list[Path]:
    """A folder's contents without system litter, in the same order on every machine."""
    names = [name for name in os.listdir(folder) if not name.startswith(".") and name.lower() not in _LITTER]
    return [folder / name for name in sorted(names, key=normal)]


def normal(name: str) -> str:
    """macOS stores an accented letter as two characters."""
    return unicodedata.normalize("NFC", name)


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Files at any depth. Links are followed, except back up the tree."""
    if (real := folder.resolve()) in above:
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from files_under(entry, above | {real})
        elif entry.is_file() or entry.is_symlink():
            yield entry


def by_class(root: Path) -> dict[str, list[Path]]:
    """The files in each class folder."""
    folders = [entry for entry in entries(root) if entry.is_dir()]
    loose = [entry for entry in entries(root) if entry.suffix.lower() in pictures.SUFFIXES and entry.is_file()]
    if not folders:
        raise ValueError(
            f"{root} {'has images but no class folders' if loose else 'is empty, or has no images'}. Put each "
            f"class's images in a folder of its own, such as {root / 'cat'} and {root / 'dog'}."
        )
    if lost := [entry for entry in entries(root) if not entry.suffix and not entry.exists()]:
        raise ValueError(f"{lost[0]} links to a folder that is not there. Mount its disk, or remove the link.")
    if loose:
        warnings.warn(f"{len(loose)} image(s) in {root} are in no class folder, and are left out.", stacklevel=3)
    return {normal(folder.name): list(files_under(folder, frozenset({root.resolve()}))) for folder in folders}


def sort_out(files: list[Path], max_pixels: int, strict: bool) -> tuple[set[Path], dict[Path, str]]:
    """The usable images, and why each other image is not. Files that never were images are in neither."""
    with warnings.catch_warnings(), concurrent.futures.ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("ignore")  # Pillow's own, about single files
        problems = dict(zip(files, pool.map(lambda path: pictures.problem(path, max_pixels), files), strict=True))
    skipped = {
        path: problem
        for path, problem in problems.items()
        if problem and (problem != pictures.NOT_AN_IMAGE or path.suffix.lower() in pictures.SUFFIXES)
    }
    if skipped:
        listed = "".join(f"\n  {path}: {problem}" for path, problem in list(skipped.items())[:_NAMED_IN_WARNING])
        listed += f"\n  and {len(skipped) - _NAMED_IN_WARNING} more" * (len(skipped) > _NAMED_IN_WARNING)
        if strict:
            raise ValueError(f"{len(skipped)} image(s) cannot be read. Remove them, or pass strict=False:{listed}")
        warnings.warn(
            f"{len(skipped)} image(s) cannot be read and are left out; `skipped` lists all:{listed}",
            stacklevel=3,
        )
    return {path for path, problem in problems.items() if not problem}, skipped
