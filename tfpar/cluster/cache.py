"""Where tfpar keeps what it can make again."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from tfpar.errors import SetupError


def folder(name: str) -> Path:
    """A folder under TFPAR_CACHE, by default in the user's cache. It may not exist yet."""
    return Path(os.environ.get("TFPAR_CACHE") or _in_users_cache(name) or _in_temporary_folder(), name)


def _in_users_cache(name: str) -> Path | None:
    """None where that cannot be written to: a container's or a compute node's user may have no home folder."""
    given, home = os.environ.get("XDG_CACHE_HOME"), os.path.expanduser("~")
    if given or (os.path.isabs(home) and os.path.isdir(home)):
        with contextlib.suppress(OSError):
            (root := Path(given or Path(home, ".cache"), "tfpar")).mkdir(parents=True, exist_ok=True)
            if os.access(root / name if (root / name).exists() else root, os.W_OK):
                return root
    return None


def _in_temporary_folder() -> Path:
    root = Path(tempfile.gettempdir(), f"tfpar-cache-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        root.mkdir(mode=0o700)
    found = root.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise SetupError(
            f"There is no home folder to write to, and {root} is not yours alone. Set TFPAR_CACHE to a folder of yours."
        )
    return root
