"""Runs a job to its end: checks the hosts, starts the workers, and starts them again after a failure."""

import dataclasses
import os
import signal
from collections.abc import Sequence

from tfpar.cluster import commands, hosts, output, preflight
from tfpar.cluster.commands import Launch
from tfpar.cluster.hosts import Host
from tfpar.cluster.supervisor import Supervisor
from tfpar.errors import SetupError

_FLUSH_SECONDS: float | None = 2  # for a late reader of the output, once the job was told to stop


def run(launch: Launch, listed: Sequence[Host] = (), max_restarts: int = 0, min_workers: int | None = None) -> int:
    """The job's exit code. Without `listed` hosts it runs on this machine."""
    candidates, patience = list(listed), _FLUSH_SECONDS
    try:
        for restart in range(max_restarts + 1):
            places = _places(launch, candidates, min_workers) if listed else {}
            workers = sum(host.slots for host in places) or launch.replicas
            planned = commands.plan(dataclasses.replace(launch, replicas=workers), places)
            supervisor = Supervisor(planned, launch.timeout)
            failure = supervisor.run()
            if not failure or supervisor.signals or failure.code == 128 + signal.SIGINT or restart == max_restarts:
                break
            output.say(f"Restart {restart + 1} of {max_restarts}.")
        patience = patience if supervisor.signals else None
    finally:
        output.flush(patience)
    return failure.code if failure else 0


def _places(launch: Launch, candidates: list[Host], min_workers: int | None) -> dict[Host, list[int]]:
    """The hosts to use now, each with free ports for its workers."""
    script = [] if launch.program[0] == "-m" else [os.path.abspath(launch.program[0])]
    answers = preflight.survey(candidates, launch.ssh, [os.getcwd(), *script])
    alive = {host: facts for host, facts in answers.items() if not isinstance(facts, str)}
    silent = [reason for reason in answers.values() if isinstance(reason, str)]
    slots = sum(host.slots for host in alive)
    if slots < (min_workers or launch.replicas):
        raise SetupError(
            "\n  ".join(
                [
                    f"The hosts have {slots} slot(s), and the job needs {min_workers or launch.replicas}.",
                    *silent,
                ]
            )
        )
    for reason in silent:
        output.say(f"Going on without a host: {reason}")
    preflight.require_none(preflight.problems(alive, launch.backend))
    used = hosts.first_slots(list(alive), launch.replicas)
    return {host: facts["ports"] for host, facts in zip(used, alive.values(), strict=False)}
