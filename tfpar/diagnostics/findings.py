"""The traps that `tfpar doctor` knows, each with its fix."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from tfpar.cluster.launcher import preflight
from tfpar.cluster.launcher.hosts import Host
from tfpar.cluster.launcher.preflight import Facts

LEVELS = ("failure", "warning", "note")
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_SAFE_CONNECTIONS, _MANY_PROCESSES = 16, 8


@dataclasses.dataclass(frozen=True)
class Finding:
    level: str
    problem: str
    fix: str


def of_hosts(answers: Mapping[Host, Facts | str], exported: Mapping[str, str]) -> list[Finding]:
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
            found.append(
                Finding(
                    "warning" if host.slots >= _MANY_PROCESSES else "note",
                    f"{_CONNECTIONS} is {connections} on {host.name}, which runs {host.slots} process(es). With 32, "
                    "jobs of 16 processes on a host are reported to run out of memory.",
                    f"Unset it, or set {_CONNECTIONS}={_SAFE_CONNECTIONS} or less.",
                )
            )
        own = facts["hostname"]
        if problem := preflight.name_problem(own, facts["addresses"][own], host.name):
            found += [_split("warning", problem)] if len(answers) == 1 else []  # else it stands against a backend
    if len(kinds) > 1:
        listed = ", ".join(f"{kind} on {host}" for kind, host in kinds.items())
        problem = f"The GPUs are unlike: {listed}. Every step waits for the slowest, and the smallest limits the batch."
        found.append(Finding("warning", problem, "Use one kind in a job, by CUDA_VISIBLE_DEVICES or -H."))
    return found


def against(backend: str, alive: dict[Host, Facts], required: bool) -> list[Finding]:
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


def of_check_up(backend: str, outcome: dict[str, Any], alive: Mapping[Host, Facts]) -> Iterator[Finding]:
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
    """One process on all GPUs is `mirrored`. Several are workers that have not each taken one."""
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
