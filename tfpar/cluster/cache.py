"""Where tfpar keeps what it can make again."""

import os
from pathlib import Path


def folder(name: str) -> Path:
    """A folder under TFPAR_CACHE, by default in the user's cache. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tfpar")
    return Path(os.environ.get("TFPAR_CACHE") or default, name)
