"""A flag's folder or file, which may be on a disk or in an object store."""

from pathlib import Path

from tfpar.storage import outputs, paths

as_path, is_url = paths.as_path, paths.is_url


def has_contents(path: Path) -> bool:
    try:
        with paths.reading(path, ahead=False) as file:
            return bool(file.read(1))
    except FileNotFoundError:
        return False


def write(path: Path, data: bytes) -> None:
    """Whole or not at all, through any link, and with the permissions that the file had."""
    with outputs.drafting(path) as draft:
        draft.write_bytes(data)
