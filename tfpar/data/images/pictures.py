"""Reads an image file as the picture that a viewer shows."""

import errno
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# Left out: formats that Pillow guesses from weak signs, or reads by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .gif .bmp .tif .tiff .avif .heic .heif .jp2 .ppm .pgm .pbm".split()  # noqa: SIM905
)
_OF_THE_FILE = (None, errno.ENOENT, errno.ELOOP, errno.EACCES, errno.EINVAL, errno.EOVERFLOW)  # and not of the disk
NOT_AN_IMAGE = "not an image of a known format"


def problem(path: Path, max_pixels: int) -> str | None:
    """Why a file cannot be used, or None. Whole JPEGs and PNGs are recognised without decoding them."""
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
        return NOT_AN_IMAGE
    except Image.DecompressionBombError:
        return f"over the limit of {min(max_pixels, 2 * int(Image.MAX_IMAGE_PIXELS or 0)):,} pixels"
    except Exception as error:  # Pillow's decoders raise many types for damaged data
        if isinstance(error, OSError) and error.errno not in _OF_THE_FILE:
            raise OSError(error.errno, error.strerror, str(path)) from None
        return str(error) or type(error).__name__
    return None


def read(path: Path, height: int, width: int, crop: bool) -> np.ndarray:
    """RGB bytes of the given size: stretched, or with `crop`, cut from the centre."""
    with _open(path) as file:
        file.draft(None, (max(height, width),) * 2)  # a JPEG decodes at 1/2 to 1/8 scale where that is enough
        image = _as_rgb(_upright(file))
    if crop:
        return np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3))


def _open(path: Path) -> Image.Image:
    Image.init()
    return Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])


def _ends_like_a_jpeg(path: Path) -> bool:
    with open(path, "rb") as file:
        file.seek(-2, os.SEEK_END)
        return file.read() == b"\xff\xd9"


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # a viewer shows a picture whose EXIF block is damaged
        return image
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # converting would clip these, not scale them
        values = np.nan_to_num(np.asarray(image, np.float32))
        top = 65535 if image.mode != "F" else 1 if values.max() <= 1 else max(255, values.max())
        image = Image.fromarray(np.clip(np.rint(values * (255 / top)), 0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
