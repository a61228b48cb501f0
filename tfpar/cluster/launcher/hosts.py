"""Lists of hosts, from `-H` or a host file."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

from tfpar.cluster.launcher import probe
from tfpar.errors import SetupError

# A name never starts with a dash, so that ssh cannot take it for an option.
_ENTRY = re.compile(
    r"(?P<name>\w[\w.-]*)(?:\s*:\s*(?P<count>\d+)|\s+slots\s*=\s*(?P<slots>\d+))?(?:\s+max[-_]slots\s*=\s*\d+)?",
    re.ASCII | re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    slots: int

    def is_local(self) -> bool:
        address = probe.address_of(self.name)
        return address is not None and (address.startswith("127.") or address in probe.own_addresses())


def from_list(text: str, origin: str = "-H") -> list[Host]:
    return _parse((origin, entry) for entry in text.split(","))


def from_file(path: str) -> list[Host]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise SetupError(f"The host file {path} cannot be read: {error.strerror}.") from None
    if any("\0" in line for line in lines):
        raise SetupError(f"The host file {path} is not UTF-8 text. Save it as UTF-8, not as UTF-16.")
    return _parse((f"{path}, line {number}", line.partition("#")[0]) for number, line in enumerate(lines, 1))


def first_slots(hosts: list[Host], count: int) -> list[Host]:
    """The hosts that `count` workers fill, in order."""
    used = []
    for host in hosts:
        if count > 0:
            used.append(Host(host.name, min(host.slots, count)))
        count -= host.slots
    return used


def _parse(entries: Iterable[tuple[str, str]]) -> list[Host]:
    """A host that is named again gains slots, as in the node files that schedulers write."""
    slots: dict[str, int] = {}
    for where, entry in entries:
        if not (entry := " ".join(entry.split())):
            continue
        match = _ENTRY.fullmatch(entry)
        count = int(match["count"] or match["slots"] or 1) if match else 0
        if not match or not count:
            raise SetupError(f"{where}: {entry!r} is not a host. Write `name`, `name:2` or `name slots=2`.")
        slots[match["name"].lower()] = slots.get(match["name"].lower(), 0) + count
    if not slots:
        raise SetupError("The list of hosts is empty. Name at least one, as in -H a:1,b:1.")
    return [Host(name, count) for name, count in slots.items()]
