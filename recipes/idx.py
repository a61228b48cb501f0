"""Reads image data sets in the IDX format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

_NAME = re.compile(r"(?:^|[-_])(train|t10k|test)[-_](images|labels)[-._]idx\d[-._]ubyte(\.gz)?$", re.IGNORECASE)
_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def find(folder: Path) -> dict[tuple[str, str], Path]:
    """The folder's IDX files, by split ("train" or "test") and content ("images" or "labels")."""
    files = (path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith("."))
    matches = ((_NAME.search(path.name), path) for path in files)
    return {(m[1].lower().replace("t10k", "test"), m[2].lower()): path for m, path in matches if m}


def load(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """A split's images, with a channel axis, and its labels."""
    files = find(folder)
    for content, rank in ("images", 3), ("labels", 1):
        if (split, content) not in files:
            name = f"{split.replace('test', 't10k')}-{content}-idx{rank}-ubyte.gz"
            raise ValueError(f"{folder} has no file of {split} {content}. Add one, named like {name}.")
    images, labels = read(files[split, "images"]), read(files[split, "labels"])
    if images.ndim not in (3, 4) or labels.shape != images.shape[:1]:
        raise ValueError(
            f"The {split} files in {folder} do not belong together: the images have shape {images.shape} and "
            f"the labels {labels.shape}. Download both again."
        )
    return (images[..., None] if images.ndim == 3 else images), labels.astype("int32")


def read(path: Path) -> np.ndarray:
    """One file, gzipped or not: browsers unpack downloads without renaming them."""
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{path} is cut off or damaged ({error}). Download it again.") from None
    start = 4 + 4 * data[3] if len(data) >= 4 else 0
    if not 4 < start <= len(data) or data[:2] != b"\0\0" or data[2] not in _TYPES:
        raise ValueError(f"{path} is not an IDX file, or is cut off in its header. Download it again.")
    shape, dtype = struct.unpack(f">{data[3]}I", data[4:start]), np.dtype(_TYPES[data[2]])
    expected = math.prod(shape) * dtype.itemsize
    if len(data) - start != expected:
        raise ValueError(
            f"{path} is cut off or damaged: its header promises {expected:,} bytes of data, and it has "
            f"{len(data) - start:,}. Download it again."
        )
    return np.frombuffer(data, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def write(path: Path, array: np.ndarray) -> None:
    """Writes bytes as a gzipped IDX file, the same bits every time."""
    header = struct.pack(f">2xBB{array.ndim}I", 0x08, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype("uint8").tobytes(), mtime=0))
