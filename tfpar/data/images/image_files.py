"""Image files: finds them in class folders, checks them, and reads each as the picture that a viewer shows."""

import concurrent.futures
import contextlib
import errno
import os
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# Left out: formats that Pillow guesses from weak signs, or reads by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .gif .bmp .tif .tiff .avif .heic .heif .jp2 .ppm .pgm .pbm".split()  # noqa: SIM905
)
_OF_THE_FILE = (None, errno.ENOENT, errno.ELOOP, errno.EACCES, errno.EINVAL, errno.EOVERFLOW)  # and not of the disk
_NOT_AN_IMAGE = "not an image of a known format"
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "lost+found"}
_MOST_LISTED = 20
INTERPOLATIONS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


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
    loose = [entry for entry in entries(root) if entry.suffix.lower() in SUFFIXES and entry.is_file()]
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


def sort_out(
    files: list[Path], max_pixels: int, strict: bool, may_be_others: bool = True
) -> tuple[set[Path], dict[Path, str]]:
    """The usable images, and why each other image is not. Other files, if there may be any, are in neither."""
    with warnings.catch_warnings(), concurrent.futures.ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("ignore")  # Pillow's own, about single files
        problems = dict(zip(files, pool.map(lambda path: _problem(path, max_pixels), files), strict=True))
    others = {path for path in files if problems[path] == _NOT_AN_IMAGE and path.suffix.lower() not in SUFFIXES}
    skipped = {
        path: problem for path, problem in problems.items() if problem and not (may_be_others and path in others)
    }
    if skipped:
        listed = as_lines([f"{path}: {problem}" for path, problem in skipped.items()])
        if strict:
            raise ValueError(f"{len(skipped)} image(s) cannot be read. Remove them, or pass strict=False:{listed}")
        message = f"{len(skipped)} image(s) cannot be read and are left out; `skipped` lists all:{listed}"
        warnings.warn(message, stacklevel=3)
    return {path for path, problem in problems.items() if not problem}, skipped


def as_lines(problems: list[str]) -> str:
    """The first few, indented, for the end of a message."""
    more = [f"and {len(problems) - _MOST_LISTED} more"] * (len(problems) > _MOST_LISTED)
    return "".join(f"\n  {each}" for each in problems[:_MOST_LISTED] + more)


def _problem(path: Path, max_pixels: int) -> str | None:
    """Why a file cannot be used, or None. Complete JPEGs and PNGs are recognised without decoding them."""
    try:
        with _open(path) as image:
            if image.width * image.height > max_pixels:
                return f"{image.width}x{image.height} is over the limit of {max_pixels:,} pixels (max_pixels)"
            if image.format == "PNG":
                image.verify()
            elif image.format != "JPEG" or not _ends_like_a_jpeg(path):
                image.draft(None, (1, 1))
                image.load()
    except Image.UnidentifiedImageError:
        return _NOT_AN_IMAGE
    except Image.DecompressionBombError:
        return f"over the limit of {min(max_pixels, 2 * int(Image.MAX_IMAGE_PIXELS or 0)):,} pixels"
    except Exception as error:  # Pillow's decoders raise many types for damaged data
        if isinstance(error, OSError) and error.errno not in _OF_THE_FILE:
            raise OSError(error.errno, error.strerror, str(path)) from None
        return str(error) or type(error).__name__
    return None


def read(path: Path, height: int, width: int, crop: bool, interpolation: str) -> np.ndarray:
    """RGB bytes of the given size: stretched, or with `crop`, cut from the centre."""
    with _open(path) as file:
        file.draft(None, (max(height, width),) * 2)  # a JPEG decodes at 1/2 to 1/8 scale where that is enough
        file.load()
        with contextlib.suppress(Exception):  # a viewer shows a picture whose EXIF block is damaged
            ImageOps.exif_transpose(file, in_place=True)
        image = _as_rgb(file)
    if crop:
        return np.asarray(ImageOps.fit(image, (width, height), INTERPOLATIONS[interpolation]))
    return np.asarray(image.resize((width, height), INTERPOLATIONS[interpolation], reducing_gap=3))


def _open(path: Path) -> Image.Image:
    Image.init()
    return Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])


def _ends_like_a_jpeg(path: Path) -> bool:
    with open(path, "rb") as file:
        file.seek(-2, os.SEEK_END)
        return file.read() == b"\xff\xd9"


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # converting would clip these, not scale them
        values = np.nan_to_num(np.asarray(image, np.float32))
        top = 65535 if image.mode != "F" else 1 if values.max() <= 1 else max(255, values.max())
        image = Image.fromarray(np.clip(np.rint(values * (255 / top)), 0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
