"""Keeps a copy of objects on this host's disk, for readers that need files. Its workers share one."""

import concurrent.futures
import hashlib
import json
import shutil
from pathlib import Path, PurePosixPath
from typing import Any, cast

from tfpar.cluster import cache
from tfpar.storage import locks, paths

_THREADS = 32
_DISK_SHARE = 0.9


class NoRoom(OSError):
    pass


def local(location: Any) -> Path:
    """The path itself; or for a URL, a copy of that object or of all below it. Only what has changed is fetched."""
    path = paths.as_path(location)
    if not paths.is_url(path):
        return path
    with paths.reaching(path):
        return _copy(path, _store(path).find(_key(path), detail=True)) / _key(path)


def matching(pattern: str) -> list[Path]:
    """Copies of the objects that a URL with wildcards names, in the order of their names."""
    path = paths.as_path(pattern.replace("?", "*"))  # in a URL, that would open a query
    wanted = pattern.partition("://")[2]
    with paths.reaching(path):
        found = {key: each for key, each in _store(path).glob(wanted, detail=True).items() if each["type"] == "file"}
        home = _copy(path, found)
    return [home / key for key in sorted(found)]


def _copy(path: Path, objects: dict[str, Any]) -> Path:
    """Returns the folder under which each object has its whole key."""
    home = cache.folder("objects") / hashlib.sha256(str(path).encode()).hexdigest()[:16]
    files, index = home / "files", home / "versions.json"
    # Some tools make an empty object for each folder, with or without a slash.
    folders = {str(parent) for key in objects for parent in PurePosixPath(key).parents}
    objects = {key: each for key, each in objects.items() if key not in folders and not key.endswith("/")}
    if stray := next((key for key in objects if {"", ".", ".."} & set(key.split("/"))), None):
        raise ValueError(f"The object {stray!r} has a name that no file can have. Rename or remove it.")
    versions = {key: _version(each) for key, each in objects.items()}
    with locks.holding(home / "lock"):
        known = _read_index(index)
        kept = {key for key in versions if known.get(key) == versions[key] and _has(files / key, objects[key]["size"])}
        if kept != versions.keys() or kept != known.keys():
            _write_index(index, {key: versions[key] for key in kept})
            _remove_others(files, {files / key for key in kept})
            _fetch(path, {key: objects[key]["size"] for key in versions.keys() - kept}, files)
            _write_index(index, versions)
    return files


def _fetch(path: Path, sizes: dict[str, int], files: Path) -> None:
    def fetch(key: str) -> None:
        (files / key).parent.mkdir(parents=True, exist_ok=True)
        _store(path).get_file(key, str(files / key))

    if (size := sum(sizes.values())) > _DISK_SHARE * shutil.disk_usage(files.parent).free:
        raise NoRoom(
            f"A copy of {path} needs {size / 1e9:.1f} GB, more than is free in {files.parent}. Set TFPAR_CACHE to a "
            "larger disk, or mount the bucket and pass that path."
        )
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(fetch, sizes))


def _remove_others(folder: Path, kept: set[Path]) -> None:
    for path in sorted(folder.rglob("*"), reverse=True):
        if path not in kept and not (path.is_dir() and paths.names_in(path)):
            paths.remove(path)


def _read_index(index: Path) -> dict[str, str]:
    try:
        return dict(json.loads(index.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _write_index(index: Path, versions: dict[str, str]) -> None:
    with paths.writing(index) as file:
        file.write(json.dumps(versions).encode())


def _has(file: Path, size: int) -> bool:
    return file.is_file() and file.stat().st_size == size


def _version(facts: dict[str, Any]) -> str:
    return repr([facts.get(name) for name in ("size", "ETag", "generation", "md5Hash")])


def _store(path: Path) -> Any:
    return cast(Any, path).fs


def _key(path: Path) -> str:
    return str(cast(Any, path).path).rstrip("/")
