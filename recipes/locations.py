"""A flag's folder or file, which may be on a disk or in an object store."""

from pathlib import Path
from typing import cast

from upath import UPath


def is_url(location: object) -> bool:
    return "://" in str(location)


def as_path(location: str | Path) -> Path:
    if not is_url(location):
        return Path(location).expanduser()
    try:
        path = UPath(str(location), use_listings_cache=False)
        assert path.fs  # its client is imported now
    except ImportError as error:
        raise ValueError(f'{location} needs an extra: pip install ".[s3]" or ".[gs]". ({error})') from None
    return cast(Path, path)


def has_contents(path: Path) -> bool:
    """A store's `exists` would answer no to any error."""
    try:
        with path.open("rb") as file:
            return bool(file.read(1))
    except FileNotFoundError:
        return False


def write(path: Path, data: bytes) -> None:
    """Through any link. Some mounted buckets cannot overwrite or rename a file."""
    if not is_url(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file():
            (path := path.resolve()).unlink()
    path.write_bytes(data)
