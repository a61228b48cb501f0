"""Reads TF_CONFIG, as TFJob, SageMaker, Vertex AI and `tfpar launch` set it."""

import json
from collections.abc import Mapping

from tfpar.cluster.environments.worker_info import WorkerInfo, on_hosts
from tfpar.errors import SetupError

_EXAMPLE = '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'
_REFUSED_TASKS = {
    "evaluator": "tfpar validates inside `fit`, on all workers. Pass validation_data, and remove the evaluator.",
    "ps": "tfpar trains with all-reduce, and needs no parameter servers or reduction servers. Remove them.",
}


def read(environment: Mapping[str, str]) -> WorkerInfo | None:
    text = environment.get("TF_CONFIG", "").strip()
    if not text:
        return None
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _malformed(f"it is not JSON ({error})") from None
    if config == {}:
        return None
    if isinstance(config, dict) and "sparseCluster" in config:
        raise _malformed('a "sparseCluster" lists only some workers; turn enableDynamicWorker off')
    if not isinstance(config, dict) or not all(isinstance(config.get(k), dict) for k in ("cluster", "task")):
        raise _malformed('it needs a "cluster" object and a "task" object')
    for name, remedy in _REFUSED_TASKS.items():
        if config["task"].get("type") == name:
            raise SetupError(f"TF_CONFIG makes this process a task of type {name!r}. {remedy}")
    jobs = {name: tasks for name, tasks in config["cluster"].items() if tasks and name != "evaluator"}
    if others := sorted(jobs.keys() - {"chief", "master", "worker"}):
        raise _malformed(f"tfpar trains with all-reduce and has no use for {others} tasks; remove them")
    addresses: list[str] = []
    ranks = {}
    for name in "chief", "master", "worker":
        tasks = jobs.get(name, [])
        if not isinstance(tasks, list):
            raise _malformed(f'"{name}" must be a list of addresses')
        for index, address in enumerate(tasks):
            _check_address(address, addresses)
            ranks[name, str(index)] = len(addresses)
            addresses.append(address)
    if len(addresses) - len(jobs.get("worker", [])) > 1:
        raise _malformed("it has more than one chief")
    task = config["task"]
    rank = ranks.get((str(task.get("type")), str(task.get("index", 0 if task.get("type") != "worker" else ""))))
    if rank is None:
        counts = {name: len(tasks) for name, tasks in jobs.items()}
        raise _malformed(f"its task {json.dumps(task)} is not in the cluster, whose task counts are {counts}")
    return on_hosts("TF_CONFIG", addresses, rank)


def _check_address(address: object, earlier: list[str]) -> None:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise _malformed(f"{address!r} is not host:port")
    if address in earlier:
        raise _malformed(f"{address!r} is listed twice; give each worker its own port")


def _malformed(cause: str) -> SetupError:
    return SetupError(f"TF_CONFIG cannot be used: {cause}. A valid one is {_EXAMPLE}")
