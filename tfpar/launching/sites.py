"""Where a launched function's workers run: here, on hosts over ssh, or on Ray (`ray_site.py`)."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from tfpar.cluster.launcher import commands, host_folders, jobs, processes
from tfpar.cluster.launcher.commands import Command, Launch
from tfpar.cluster.launcher.hosts import Host
from tfpar.cluster.launcher.slots import Slot
from tfpar.launching import questions, warm

Answer = Callable[[int, bytes], bytes]  # takes a worker's rank and its question


class Folder(Protocol):
    path: str

    def write(self, name: str, data: bytes) -> None: ...

    def read(self, name: str) -> bytes | None: ...


@dataclasses.dataclass(frozen=True)
class Prepared:
    """All that one job needs to start."""

    folders: Sequence[Folder]  # by rank; the workers of a host may share one
    plan: Callable[[Launch], list[Command]]
    start: processes.Start


class Site(Protocol):
    def prepared(
        self, launch: Launch, signals: list[int], answer: Answer | None
    ) -> contextlib.AbstractContextManager[Prepared]:
        """With `answer`, the workers can ask questions through their folders."""


@dataclasses.dataclass(frozen=True)
class ThisMachine:
    slot: Slot | None = None  # by default all of it

    @contextlib.contextmanager
    def prepared(self, launch: Launch, signals: list[int], answer: Answer | None) -> Iterator[Prepared]:
        def plan(launch: Launch) -> list[Command]:
            own = self.slot.environment if self.slot else {}
            return commands.plan(dataclasses.replace(launch, exported={**launch.exported, **own}))

        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(host_folders.folder_on(Host("localhost", launch.replicas), launch.ssh))
            for rank in range(launch.processes) if answer else ():
                assert answer
                stack.enter_context(questions.answering(folder.path, rank, functools.partial(answer, rank)))
            if self.slot:
                stack.enter_context(self.slot.entered())
            yield Prepared([folder] * launch.processes, plan, functools.partial(warm.start, signals=signals))


@dataclasses.dataclass(frozen=True)
class Hosts:
    listed: Sequence[Host]

    @contextlib.contextmanager
    def prepared(self, launch: Launch, signals: list[int], answer: Answer | None) -> Iterator[Prepared]:
        assert answer is None
        places = jobs.find_places(launch, self.listed)
        with contextlib.ExitStack() as stack:
            folders = {host: stack.enter_context(host_folders.folder_on(host, launch.ssh)) for host in places}
            by_rank = [folders[host] for host in places for _ in range(host.slots)]
            yield Prepared(by_rank, functools.partial(commands.plan, places=places), processes.Child)
