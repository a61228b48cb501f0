"""A flag's folder or file, which may be on a disk or in an object store."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from tfpar.storage import outputs, paths

as_path, is_url, drafting = paths.as_path, paths.is_url, outputs.drafting


def has_contents(path: Path) -> bool:
    try:
        with paths.reading(path, ahead=False) as file:
            return bool(file.read(1))
    except FileNotFoundError:
        return False


def write(path: Path, data: bytes) -> None:
    """Writes atomically, through any link, and keeps the permissions that the file had."""
    with drafting(path) as draft:
        draft.write_bytes(data)


def read_json(path: Path) -> dict[str, Any] | None:
    """None if the file is missing, torn or holds no JSON object. Any other error is raised."""
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, json.JSONDecodeError, UnicodeError):
        return None
    return value if isinstance(value, dict) else None


def write_arrays(path: Path, arrays: list[np.ndarray]) -> None:
    with drafting(path) as draft:
        np.savez(draft, *arrays)


def read_arrays(path: Path) -> list[np.ndarray] | None:
    """None if the file is missing."""
    try:
        return list(np.load(io.BytesIO(path.read_bytes())).values())
    except FileNotFoundError:
        return None
