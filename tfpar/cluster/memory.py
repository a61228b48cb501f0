"""How much memory this process can still take."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# By cgroup version: the controller's folder, then the names of its limit, its usage and its reclaimable memory.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available(root: Path = Path("/")) -> int:
    """Bytes, by the host's free memory and the limits of this process's cgroup and those above it."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_headroom(root)]))


def _cgroup_headroom(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controller, path in (line.split(":", 2) for line in memberships):
        if controller not in _CGROUPS:
            continue
        mount, limit, usage, reclaimable = _CGROUPS[controller]
        own = Path(path.lstrip("/"))
        for group in own, *own.parents:
            folder = root / "sys/fs/cgroup" / mount / group
            try:
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such group in this container's view, or a limit of "max"
                continue
            yield room + int(statistics.get(reclaimable, 0))
