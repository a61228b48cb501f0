"""Checks the hosts of a job before anything is started on them."""

import concurrent.futures
import dataclasses
import json
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from tfpar.cluster.launcher import probe
from tfpar.cluster.launcher.hosts import Host

_ANSWER_SECONDS = 10

Facts = dict[str, Any]  # the JSON of `probe.describe`


@dataclasses.dataclass(frozen=True)
class Ssh:
    port: int | None = None
    identity: str | None = None

    @property
    def options(self) -> list[str]:
        """As ssh and horovodrun both spell them."""
        return ["-p", str(self.port)] * bool(self.port) + ["-i", str(self.identity)] * bool(self.identity)

    def command(self, host: Host, arguments: Sequence[str], *more_settings: str) -> list[str]:
        settings = ("BatchMode=yes", "StrictHostKeyChecking=accept-new", f"ConnectTimeout={_ANSWER_SECONDS}")
        options = [word for setting in (*settings, *more_settings) for word in ("-o", setting)]
        return ["ssh", *options, *self.options, host.name, shlex.join(arguments)]


def survey(hosts: list[Host], ssh: Ssh, paths: list[str], details: bool = False) -> dict[Host, Facts | str]:
    """Each host's description, or why it gave none."""
    names = [host.name for host in hosts]

    def ask(host: Host) -> Facts | str:
        if host.is_local():
            return probe.describe(names, paths, host.slots, details)
        question = json.dumps({"names": names, "paths": paths, "ports": host.slots, "details": details})
        command = ssh.command(host, [sys.executable, probe.__file__])
        try:
            done = subprocess.run(
                command, input=question, capture_output=True, text=True, errors="replace", timeout=3 * _ANSWER_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"{host.name} does not answer: {error}"
        if done.returncode == 0:
            return json.loads(done.stdout.splitlines()[-1])
        cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        if done.returncode == 255:
            return f"{host.name} does not answer ({cause}). `ssh {host.name} true` must work without a password."
        return f"{host.name} cannot run tfpar ({cause}). Install it there at the same path, for {sys.executable}."

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        return dict(zip(hosts, pool.map(ask, hosts), strict=True))


def problems(answers: dict[Host, Facts], backend: str) -> list[str]:
    """What would break a job on these hosts, each with its fix."""
    found = []
    everyones = {host.name: facts["versions"] for host, facts in answers.items()}
    for package in next(iter(everyones.values())):
        versions = {name: each.get(package) for name, each in everyones.items()}
        if len(set(versions.values())) > 1 and (package != "horovod" or backend == "horovod"):
            listed = ", ".join(f"{version} on {name}" for name, version in versions.items())
            found.append(f"The hosts have different versions of {package}: {listed}. Install the same one on all.")
    for host, facts in answers.items():
        for path in facts["missing"]:
            found.append(f"{path} does not exist on {host.name}. Copy it there, or share the folder.")
        if not all(each.is_local() for each in answers):
            # Gloo tells the others the address that its own host name has. gRPC listens on all of them.
            own = [facts["hostname"]] if backend == "horovod" else []
            names = [each.name for each in answers if each != host or backend == "horovod"] + own
            for name in dict.fromkeys(names):
                if problem := name_problem(name, facts["addresses"][name], host.name):
                    found.append(problem)
    return found


def name_problem(name: str, address: str | None, host: str) -> str | None:
    if address is None:
        return f"On {host}, the name {name!r} does not resolve. Add it to /etc/hosts there, or use addresses."
    if address.startswith("127."):
        return (
            f"On {host}, the name {name!r} resolves to {address}, which other hosts cannot reach. Give it the "
            "host's network address in /etc/hosts there, and name hosts in -H as the others know them."
        )
    return None
