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


def write(path: Path, data: bytes) -> None:
    """Some mounted buckets cannot overwrite or rename a file."""
    if not is_url(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
    path.write_bytes(data)
