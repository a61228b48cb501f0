"""`image_table`: a pipeline over the photos that a CSV or Parquet file lists with their labels."""

import collections
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd

from tfpar.data.batch_shards import Batch
from tfpar.data.images import image_files, table_files
from tfpar.data.images.image_folder import MAX_PIXELS, ImageFolder, Listing
from tfpar.data.images.label_columns import FILE_KEYS, SPLITS, Columns
from tfpar.data.pipelines.pipeline import Cache
from tfpar.storage import copies, paths


def image_table(
    path: str | os.PathLike[str],
    image_size: int | Sequence[int] = 224,
    batch_size: int = 32,
    shuffle: bool = True,
    *,
    split: str = "train",
    image_root: str | os.PathLike[str] | None = None,
    file_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    label_separator: str | None = None,
    augment: Callable[..., Batch] | None = None,
    cache: Cache = "auto",
    seed: int | None = None,
    crop: bool = False,
    interpolation: str = "bilinear",
    strict: bool = False,
    max_pixels: int = MAX_PIXELS,
) -> ImageFolder:
    """Builds an input pipeline over the images that a table lists. The other options are `image_folder`'s.

    Args:
        path: A CSV or Parquet file with a column of image files, and one of labels or one of 0 and 1 for each class.
        image_size: The size that every image is resized to: one number, or height and width.
        batch_size: The global batch.
        shuffle: Gives each pass a new order. `predict` ignores it.
        split: Reads the rows that a `split` column marks as "train", "validation" or "test". Without that column,
            all rows are for training. All splits have the same classes.
        image_root: The folder at which the files' paths start. By default, the table's own.
        file_column: The name of the column of files. By default it is recognised.
        label_column: The name of the column of labels, or the names of the columns of 0 and 1.
        label_separator: The characters between several labels in a cell, or "" if a cell is always one label.
        augment: Maps a batch's `(images, labels)`, anew in each pass.
        cache: Where the resized images are kept.
        seed: Fixes order and augmentation.
        crop: Cuts the centre out of each image instead of stretching it.
        interpolation: "bilinear" or "bicubic".
        strict: Refuses unreadable images instead of leaving them out.
        max_pixels: A larger image counts as unreadable.

    Returns:
        An `ImageFolder`. If an image can have several labels, each label is a row with a 0 or 1 for each class.

    Raises:
        ValueError: If a file is missing, a label is empty, or the columns are not clear. It names the rows.
    """
    file = paths.as_path(path)
    if not file.is_file():
        raise ValueError(f"{path} is not a file. Pass a CSV or Parquet file of image files and labels.")
    header_keys = [*FILE_KEYS, table_files.key(file_column or "file")]
    columns = Columns(table_files.read(file, header_keys), file)
    files, splits = columns.files(file_column).astype(str), columns.splits()
    labels, names = columns.labels([label_column] if isinstance(label_column, str) else label_column, label_separator)
    folder = copies.local(file.parent if image_root is None else image_root)
    found = files.map(_Finder(folder, files).find)
    columns.require(
        found.notna(), files, f"files are not in {folder}", "Pass their folder as image_root, or correct the rows"
    )

    rows = pd.DataFrame({"file": found, "label": [*map(np.ndarray.tobytes, labels[:, None])]})
    rows["split"] = "train" if splits is None else splits
    is_first = ~rows.duplicated()
    is_unambiguous = ~(is_first & rows.file[is_first].duplicated(keep=False).reindex(rows.index, fill_value=False))
    columns.require(is_unambiguous, files, "rows give one file other labels or splits", "Keep one row for each file")
    if not is_first.all():
        warnings.warn(f"{(~is_first).sum()} row(s) of {path} repeat an earlier one, and are left out.", stacklevel=2)
    chosen = is_first & (rows.split == SPLITS.get(split.lower()))
    split_names = sorted(set(rows.split))
    if not chosen.any():
        raise ValueError(f"{path} has no rows of the split {split!r}. It has {split_names}.")

    usable, skipped = image_files.sort_out([*map(folder.joinpath, found[chosen])], max_pixels, strict, False)
    kept = chosen & found.map(lambda each: folder / each in usable)
    if not kept.any():
        raise ValueError(f"None of the files in {path} is a readable image. Check its column {files.name!r}.")
    listing = Listing(folder, list(found[kept]), labels[kept.to_numpy()], names, [*map(str, skipped)], split_names)
    options = {"batch_size": batch_size, "shuffle": shuffle, "augment": augment, "cache": cache, "seed": seed}
    return ImageFolder(listing, image_size, crop, interpolation, **options)


class _Finder:
    """Finds a file as its name was written elsewhere: on Windows, in other letter case, or without its suffix."""

    def __init__(self, root: Path, names: pd.Series) -> None:
        self._root, self._listed = root, functools.cache(_by_loose_name)
        foreign = [PureWindowsPath(name).parent.parts for name in names if name[1:2] == ":" or name[:2] == "\\\\"]
        self._common = len([*itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*foreign, strict=False))])

    def find(self, name: str) -> Path | None:
        """The file's path from the root, or an absolute one."""
        if os.path.isfile(self._root / name):
            return Path(name)
        written = PureWindowsPath(name)
        if not written.drive:
            return self._follow(Path(written.as_posix()).parts)
        # Only folders that all rows share are dropped, or two files of one name could be taken for each other.
        tails = (self._follow(written.parts[start:]) for start in range(1, max(1, self._common) + 1))
        return next(filter(None, tails), None)

    def _follow(self, parts: Sequence[str]) -> Path | None:
        found = Path()
        for part in parts:
            if not os.path.exists(self._root / found / part):
                matches = self._listed(self._root / found)[part.casefold()]
                if len(matches) != 1:
                    return None
                (part,) = matches
            found /= part
        return found if os.path.isfile(self._root / found) else None


def _by_loose_name(folder: Path) -> dict[str, list[str]]:
    found = collections.defaultdict(list)
    for entry in image_files.entries(folder) if folder.is_dir() else ():
        for name in [entry.name, entry.stem] if table_files.names_an_image(entry.name) else [entry.name]:
            found[image_files.normal(name).casefold()].append(entry.name)
    return found
