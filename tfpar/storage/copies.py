"""Keeps a copy of objects on this host's disk, for readers that need files. The host's workers share it."""

import concurrent.futures
import hashlib
import json
import shutil
from pathlib import Path, PurePosixPath

from tfpar.cluster import cache
from tfpar.storage import locks, paths
from tfpar.storage.objects import Facts, ObjectPath

_THREADS = 32
_DISK_FRACTION = 0.9
_VERSION_FIELDS = ("size", "ETag", "generation", "md5Hash")


class NoRoom(OSError):
    pass


def local(location: paths.Location) -> Path:
    """The path itself; or for a URL, a copy of that object or of all below it. Only what has changed is fetched."""
    path = paths.as_path(location)
    if not isinstance(path, ObjectPath):
        return path
    objects = path.objects()
    if not objects and (facts := path.facts()) and facts["type"] == "file":
        objects = {path.key: facts}
    return _copy(path, objects) / path.key


def matching(pattern: str) -> list[Path]:
    """The files of `paths.matching`; or for a URL, copies of those objects."""
    path, found = paths.as_path(pattern), paths.matching(pattern)
    if not isinstance(path, ObjectPath):
        return found
    if found == [path]:
        return [local(path)]
    listings = {folder: folder.entries() for folder in {each.parent for each in found}}
    home = _copy(path, {each.key: listings[each.parent][each.name] for each in found})
    return [home / each.key for each in found]


def _copy(path: ObjectPath, objects: dict[str, Facts]) -> Path:
    """Returns the folder under which each object has its full key."""
    home = cache.folder("objects") / hashlib.sha256(str(path).encode()).hexdigest()[:16]
    files, index = home / "files", home / "versions.json"
    # Some tools make an empty object for each folder, with or without a slash.
    folders = {str(parent) for key in objects for parent in PurePosixPath(key).parents}
    objects = {key: each for key, each in objects.items() if key not in folders and not key.endswith("/")}
    if stray := next((key for key in objects if {"", ".", ".."} & set(key.split("/"))), None):
        raise ValueError(f"The object {stray!r} has a name that no file can have. Rename or remove it.")
    versions = {key: repr([each.get(name) for name in _VERSION_FIELDS]) for key, each in objects.items()}
    with locks.holding(home / "lock"):
        known = _read_index(index)
        kept = {key for key in versions if known.get(key) == versions[key] and _has(files / key, objects[key]["size"])}
        if kept != versions.keys() or kept != known.keys():
            _write_index(index, {key: versions[key] for key in kept})
            _remove_others(files, {files / key for key in kept})
            _fetch(path, {key: objects[key]["size"] for key in versions.keys() - kept}, files)
            _write_index(index, versions)
    return files


def _fetch(path: ObjectPath, sizes: dict[str, int], files: Path) -> None:
    def fetch(key: str) -> None:
        (files / key).parent.mkdir(parents=True, exist_ok=True)
        path.at(key).download(files / key)

    if (size := sum(sizes.values())) > _DISK_FRACTION * shutil.disk_usage(files.parent).free:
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
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _write_index(index: Path, versions: dict[str, str]) -> None:
    with paths.writing(index) as file:
        file.write(json.dumps(versions).encode())


def _has(file: Path, size: int) -> bool:
    return file.is_file() and file.stat().st_size == size
