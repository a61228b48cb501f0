"""Runs a job to its end: checks the hosts, starts the workers, and starts them again after a failure."""

import dataclasses
import os
import signal
from collections.abc import Sequence

from tfpar.cluster.launcher import commands, hosts, output, preflight, worker
from tfpar.cluster.launcher.commands import Launch
from tfpar.cluster.launcher.hosts import Host
from tfpar.cluster.launcher.supervisor import Failure, Supervisor, catching_signals
from tfpar.errors import SetupError

_FLUSH_SECONDS: float | None = 2  # for a late reader of the output, once the job was told to stop


def run(launch: Launch, listed: Sequence[Host] = (), max_restarts: int = 0, min_workers: int | None = None) -> int:
    """The job's exit code, for a process that does nothing else. Without `listed` hosts it runs on this machine."""
    worker.adopt_orphans()
    patience = _FLUSH_SECONDS
    try:
        for restart in range(max_restarts + 1):
            places = find_places(launch, listed, min_workers)
            workers = sum(host.slots for host in places) or launch.replicas
            planned = commands.plan(dataclasses.replace(launch, replicas=workers), places)
            with catching_signals() as signals:
                supervisor = Supervisor(planned, launch.timeout, signals)
                try:
                    failures = supervisor.run()
                finally:
                    worker.kill_children()
            if signals:
                return 128 + signals[0]
            code = _explain(supervisor, failures)
            if code in (0, 128 + signal.SIGINT) or restart == max_restarts:
                break
            output.say(f"Restart {restart + 1} of {max_restarts}.")
        patience = None
    finally:
        output.flush(patience)
    return code


def _explain(supervisor: Supervisor, failures: list[Failure]) -> int:
    """Shows what ended the job, and returns its exit code."""
    if not failures:
        return 0
    cause, *others = failures
    output.show(cause.rank, cause.text)
    shown = set(cause.text.splitlines())
    for other in (each for each in others if each.text.strip() and each.rank is not None):
        if (line := other.text.strip().splitlines()[-1]) not in shown:
            output.show(other.rank, line)
            shown.add(line)
    output.say(supervisor.describe(cause))
    return cause.code


def find_places(launch: Launch, listed: Sequence[Host], min_workers: int | None = None) -> dict[Host, preflight.Facts]:
    """The hosts to use now, each with its description."""
    if not listed:
        return {}
    script = [] if launch.program[0] == "-m" else [os.path.abspath(launch.program[0])]
    answers = preflight.survey(list(listed), launch.ssh, [os.getcwd(), *script])
    alive = {host: facts for host, facts in answers.items() if not isinstance(facts, str)}
    silent = [reason for reason in answers.values() if isinstance(reason, str)]
    slots, needed = sum(host.slots for host in alive), min_workers or launch.replicas
    if slots < needed:
        raise SetupError("\n  ".join([f"The hosts have {slots} slot(s), and the job needs {needed}.", *silent]))
    for reason in silent:
        output.say(f"Going on without a host: {reason}")
    if problems := preflight.problems(alive, launch.backend):
        raise SetupError("\n  ".join(["The job was not started.", *problems]))
    used = hosts.first_slots(list(alive), launch.replicas)
    return dict(zip(used, alive.values(), strict=False))
