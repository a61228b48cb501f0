"""Surveys the hosts, runs a check-up on each backend, and names each trap that it finds with its fix."""

import collections
import contextlib
import dataclasses
import io
import json
import math
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfpar.cluster.launcher import hosts, jobs, preflight
from tfpar.cluster.launcher.commands import Launch
from tfpar.cluster.launcher.hosts import Host
from tfpar.cluster.launcher.preflight import Facts
from tfpar.diagnostics.scaling import Link
from tfpar.errors import SetupError

FORMAT = 1
PROGRAM = ["-m", "tfpar.diagnostics.checkup"]
MARK = "tfpar check-up: "
_LEVELS = ("failure", "warning", "note")
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_SAFE_CONNECTIONS, _MANY_PROCESSES = 16, 8


@dataclasses.dataclass(frozen=True)
class Finding:
    level: str
    problem: str
    fix: str


def examine(launch: Launch, listed: Sequence[Host], only: str | None, say: Callable[[str], None]) -> dict[str, object]:
    """`only` is the one backend to check; by default, all that could run this job."""
    wanted = hosts.first_slots(list(listed), launch.replicas) if listed else [Host("localhost", launch.replicas)]
    answers = preflight.survey(wanted, launch.ssh, [os.getcwd()], details=True)
    alive = {host: facts for host, facts in answers.items() if not isinstance(facts, str)}
    found = host_findings(answers, launch.exported)
    lone = launch.replicas == 1 and not listed
    outcomes: dict[str, dict[str, object]] = {}
    for backend in [only] if only else ["single"] if lone else ["mirrored"] * (not listed) + ["multiworker", "horovod"]:
        hindering = obstacles(backend, alive, required=bool(only))
        found += hindering
        if hindering or len(alive) < len(answers):
            outcomes[backend] = {"usable": False, "reason": "not run; see below"}
            continue
        say(f"Checking {backend} ...")
        outcomes[backend] = _check_up(dataclasses.replace(launch, backend=backend), listed)
        found += check_up_findings(backend, outcomes[backend], alive)
    unique: list[Finding] = sorted(dict.fromkeys(found), key=lambda each: _LEVELS.index(each.level))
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
            usable.pop("mirrored", None)  # its replicas use all cores together, so its step time would differ
        links = {f"measured, {name}": Link(**each["link"]) for name, each in usable.items()}
        if not links or not all(0 < value < math.inf for link in links.values() for value in vars(link).values()):
            raise ValueError("it has no measured link")
        return links, min(int(each["cores"]) for each in usable.values())
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        fix = "Make it with: tfpar doctor -n 2 --json > doctor.json"
        raise SetupError(f"{path} cannot serve as --link ({error}). {fix}") from error


def _check_up(launch: Launch, listed: Sequence[Host]) -> dict[str, object]:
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


def host_findings(answers: Mapping[Host, Facts | str], exported: Mapping[str, str]) -> list[Finding]:
    found = []
    kinds: dict[str, str] = {}
    for host, facts in answers.items():
        if isinstance(facts, str):
            found.append(_split("failure", facts))
            continue
        found += _shared_gpus(host.name, facts["gpu_processes"])
        kinds |= {f"{gpu['name']} ({gpu['memory'] / 1e9:.0f} GB)": host.name for gpu in facts["gpus"]}
        connections = exported.get(_CONNECTIONS, facts["max_connections"]).strip()
        if connections.isdecimal() and int(connections) > _SAFE_CONNECTIONS:
            problem = (
                f"{_CONNECTIONS} is {connections} on {host.name}, which runs {host.slots} process(es). With 32, jobs "
                "of 16 processes on a host are reported to run out of memory."
            )
            fix = f"Unset it, or set {_CONNECTIONS}={_SAFE_CONNECTIONS} or less."
            found.append(Finding("warning" if host.slots >= _MANY_PROCESSES else "note", problem, fix))
        own = facts["hostname"]
        if message := preflight.name_problem(own, facts["addresses"][own], host.name):
            found += [_split("warning", message)] if len(answers) == 1 else []  # with several, `obstacles` names it
    if len(kinds) > 1:
        listed = ", ".join(f"{kind} on {host}" for kind, host in kinds.items())
        problem = f"The GPUs are unlike: {listed}. Every step waits for the slowest, and the smallest limits the batch."
        found.append(Finding("warning", problem, "Use one kind in a job, by CUDA_VISIBLE_DEVICES or -H."))
    return found


def obstacles(backend: str, alive: dict[Host, Facts], required: bool) -> list[Finding]:
    """Why a backend cannot be tried. Horovod is optional, unless it is `required`."""
    for host, facts in alive.items() if backend == "horovod" else ():
        versions, built = facts["versions"], facts["horovod_built_for"]
        installed = versions["tensorflow"] if versions["tensorflow"] != "none" else versions["tensorflow-cpu"]
        if versions["horovod"] == "none":
            problem = f"Horovod is not installed on {host.name}. The other backends do not need it."
            return [Finding("failure" if required else "note", problem, "Run `tfpar install-horovod` there.")]
        if built != installed:
            made = f"for TensorFlow {built}" if built else "without TensorFlow"
            problem = f"On {host.name}, Horovod was built {made}, and TensorFlow {installed} is installed."
            return [Finding("failure", problem, "Run `tfpar install-horovod` there.")]
    return [_split("failure", problem) for problem in preflight.problems(alive, backend)] if alive else []


def check_up_findings(backend: str, outcome: Mapping[str, Any], alive: Mapping[Host, Facts]) -> Iterator[Finding]:
    if not outcome["usable"]:
        fix = f"Follow that message. `tfpar launch --backend {backend} ... -m tfpar.diagnostics.checkup` shows it all."
        yield Finding("failure", f"The check-up of {backend} ended with:\n{outcome['output']}", fix)
        return
    for check in (each for each in outcome["checks"] if each["error"]):
        problem = f"On {backend}, the net {describe_check(check)} failed:\n{check['error']}"
        yield Finding("failure", problem, "Do not train that way. Try another backend, and then one host at a time.")
    if "CPU" in outcome["devices"] and any(facts["gpus"] for facts in alive.values()):
        problem = "There are GPUs, but TensorFlow trains on the CPU."
        yield Finding("warning", problem, "Check CUDA_VISIBLE_DEVICES, and run `pip install 'tensorflow[and-cuda]'`.")
    elif backend == "horovod" and "CPU" not in outcome["devices"] and "NCCL" not in outcome["transports"]:
        problem = "Horovod was built without NCCL, so gradients pass through the host's memory."
        yield Finding("warning", problem, "Install nvcc and NCCL's headers, and run `tfpar install-horovod`.")
    for host, processes in outcome["gpu_processes"].items():
        yield from _shared_gpus(host, processes)


def describe_check(check: Mapping[str, object]) -> str:
    sharded = f", with shard={check['shard']!r}" * bool(check["shard"])
    return f"{check['net']} ({'compiled by XLA' if check['is_compiled'] else 'not compiled'}{sharded})"


def _shared_gpus(host: str, processes: list[list[str]]) -> list[Finding]:
    """One process may open all GPUs, as `mirrored` does. If several have, workers have failed to take one each."""
    counts = collections.Counter(pid for pid, _ in set(map(tuple, processes)))
    greedy = sorted(pid for pid, count in counts.items() if count > 1)
    if len(greedy) < 2:
        return []
    problem = f"On {host}, processes {', '.join(greedy)} have each opened several GPUs, and take memory on all of them."
    fix = "Put `import tfpar` above the first tensor or model, or give each process one GPU by CUDA_VISIBLE_DEVICES."
    return [Finding("warning", problem, fix)]


def _split(level: str, message: str) -> Finding:
    """The launcher's messages end with their fix."""
    problem, _, fix = message.rpartition(". ")
    return Finding(level, f"{problem}.", fix) if problem else Finding(level, message, "Check the host and its ssh.")
