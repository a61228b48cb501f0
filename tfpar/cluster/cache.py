"""The folder of tfpar's cache: tuning results, copies of objects, digests and Horovod's wheel."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

from tfpar.errors import SetupError


def folder(name: str) -> Path:
    """A folder under TFPAR_CACHE, by default in the user's cache. It may not exist yet."""
    return Path(os.environ.get("TFPAR_CACHE") or _in_users_cache(name) or _in_temporary_folder(), name)


def _in_users_cache(name: str) -> Path | None:
    """None where that cannot be written to: a container's or a compute node's user may have no home folder."""
    with contextlib.suppress(OSError, RuntimeError):  # the second if the home folder is unknown
        root = platformdirs.user_cache_path("tfpar")
        if root.is_absolute() and (os.environ.get("XDG_CACHE_HOME") or Path.home().is_dir()):
            root.mkdir(parents=True, exist_ok=True)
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
