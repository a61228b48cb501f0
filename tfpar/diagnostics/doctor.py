"""Surveys the hosts, runs a check-up on each backend, and gathers the findings."""

import contextlib
import dataclasses
import io
import json
import math
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tfpar.cluster.launcher import hosts, jobs, preflight
from tfpar.cluster.launcher.commands import Launch
from tfpar.cluster.launcher.hosts import Host
from tfpar.diagnostics import findings
from tfpar.diagnostics.findings import Finding
from tfpar.diagnostics.scaling import Link
from tfpar.errors import SetupError

FORMAT = 1
PROGRAM = ["-m", "tfpar.diagnostics.checkup"]
MARK = "tfpar check-up: "

Result = dict[str, Any]


def examine(launch: Launch, listed: Sequence[Host], only: str | None, say: Callable[[str], None]) -> Result:
    """`only` is the one backend to check; by default, all that could run this job."""
    wanted = hosts.first_slots(list(listed), launch.replicas) if listed else [Host("localhost", launch.replicas)]
    answers = preflight.survey(wanted, launch.ssh, [os.getcwd()], details=True)
    alive = {host: facts for host, facts in answers.items() if not isinstance(facts, str)}
    found = findings.of_hosts(answers, launch.exported)
    lone = launch.replicas == 1 and not listed
    outcomes: dict[str, Result] = {}
    for backend in [only] if only else ["single"] if lone else ["mirrored"] * (not listed) + ["multiworker", "horovod"]:
        obstacles = findings.against(backend, alive, required=bool(only))
        found += obstacles
        if obstacles or len(alive) < len(answers):
            outcomes[backend] = {"usable": False, "reason": "not run; see below"}
            continue
        say(f"Checking {backend} ...")
        outcomes[backend] = _check_up(dataclasses.replace(launch, backend=backend), listed)
        found += findings.of_check_up(backend, outcomes[backend], alive)
    unique: list[Finding] = sorted(dict.fromkeys(found), key=lambda each: findings.LEVELS.index(each.level))
    shown = "versions", "cores", "gpus", "horovod_built_for"
    return {
        "format": FORMAT,
        "ok": all(each.level != "failure" for each in unique),
        "hosts": {host.name: {key: facts[key] for key in shown} for host, facts in alive.items()},
        "backends": outcomes,
        "findings": [dataclasses.asdict(each) for each in unique],
    }


def read_links(path: Path) -> tuple[dict[str, Link], int]:
    """The links in a saved result, and how many cores each worker had."""
    try:
        saved = json.loads(path.read_bytes())  # as bytes, in whichever Unicode encoding a shell saved them
        if saved["format"] > FORMAT:
            raise ValueError("it comes from a newer tfpar")
        usable = {name: each for name, each in saved["backends"].items() if each["usable"] and each["link"]}
        if len(usable) > 1:
            usable.pop("mirrored", None)  # its replicas share all cores, so one step time cannot serve it too
        links = {f"measured, {name}": Link(**each["link"]) for name, each in usable.items()}
        if not links or not all(0 < value < math.inf for link in links.values() for value in vars(link).values()):
            raise ValueError("it has no measured link")
        return links, min(int(each["cores"]) for each in usable.values())
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(
            f"{path} cannot serve as --link ({error}). Make it with: tfpar doctor -n 2 --json > doctor.json"
        ) from error


def _check_up(launch: Launch, listed: Sequence[Host]) -> Result:
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            code = jobs.run(launch, listed)
    except SetupError as error:
        return {"usable": False, "reason": "it did not start", "output": str(error)}
    if code in (128 + signal.SIGINT, 128 + signal.SIGTERM) and "failed with exit code" not in output.getvalue():
        raise SystemExit(code)  # the signal was meant for this command
    _, marked, rest = output.getvalue().partition(MARK)
    if code or not marked:
        return {"usable": False, "reason": "it failed", "output": "\n".join(output.getvalue().splitlines()[-6:])}
    return {"usable": True} | json.loads(rest.splitlines()[0])
