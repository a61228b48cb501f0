"""Finds the lines that a program written for tf.distribute or Horovod must lose, for an error message.

What is refused is decided by the objects that tfpar is given. The source only shows where they came from.
"""

import ast
import contextlib
import inspect
import linecache
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator

_STRATEGIES = ("MirroredStrategy", "MultiWorkerMirroredStrategy", "CentralStorageStrategy", "OneDeviceStrategy")
_PLAIN_DATASET = "Pass the plain dataset of global batches: tfpar shards each batch itself."
_BY_NAME = {
    **dict.fromkeys(_STRATEGIES, "Delete it: tfpar joins the devices and workers itself."),
    "scope": "Delete it and unindent its block: tfpar trains an ordinary model, and a scope makes mirrored variables.",
    "experimental_distribute_dataset": _PLAIN_DATASET,
    "distribute_datasets_from_function": _PLAIN_DATASET,
    "DistributedOptimizer": "Use the plain optimizer: tfpar sums the gradients, which this never does on Keras 3.",
    "DistributedGradientTape": "Use the plain tape: tfpar sums the gradients itself.",
    "BroadcastGlobalVariablesCallback": "Delete it: tfpar starts every worker from the chief's weights.",
    "MetricAverageCallback": "Delete it: tfpar's metrics are those of the global batch already.",
    "LearningRateWarmupCallback": "Delete it: it fails on Keras 3. CosineDecay(warmup_steps=...) does the same.",
    "LearningRateScheduleCallback": "Use keras.callbacks.LearningRateScheduler: this one fails on Keras 3.",
    "shard": "Delete the shard: each worker gets the whole dataset, and tfpar splits each batch. Or keep it, and pass "
    "tfpar.data.per_worker(dataset).",
    "num_replicas_in_sync": "Write tfpar.init().num_replicas, or better a fixed number.",
}
_BY_NAME["PartialDistributedOptimizer"] = _BY_NAME["DistributedOptimizer"]
_SCALING = (
    "In tfpar batch_size, and a dataset's batch, is the global batch. To train as before, make it the batch of one "
    "worker or replica times their number, and leave the learning rate as it was scaled."
)
_PACKAGES = (site.getusersitepackages(), *site.getsitepackages())
_INSTALLED = (os.path.dirname(__file__), sysconfig.get_path("stdlib"), *_PACKAGES)


def refusal(cause: str) -> ValueError:
    return ValueError(cause + (advice() or f"\n{_SCALING}"))


def advice(**more: str) -> str:
    """Text to append to an error: each such line of the program with what to do, or nothing if it has none."""
    found = [
        f"\n  {path}, line {line}: {linecache.getline(path, line).strip()}\n    {fix}"
        for path in _programs_files()
        for line, fix in sorted(_find(path, _BY_NAME | more), key=lambda each: each[0])
    ]
    if not found:
        return ""
    return f"\nThese lines distribute the training in another way:{''.join(dict.fromkeys(found))}\n{_SCALING}"


def _find(path: str, fixes: dict[str, str]) -> Iterator[tuple[int, str]]:
    nodes: list[ast.AST] = []
    with contextlib.suppress(SyntaxError, ValueError):
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(path)))))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    entered = [node.context_expr for node in nodes if isinstance(node, ast.withitem)]
    keeps_shards = any(_name(call.func) == "per_worker" for call in calls)
    for call in calls:
        name = _name(call.func)
        if name == "scope" and (call.args or call not in entered):
            continue
        if name == "shard" and (keeps_shards or all(isinstance(each, ast.Constant) for each in call.args or [call])):
            continue
        if name in fixes and not ast.unparse(call.func).startswith("tfpar."):
            yield _line_of(call.func), fixes[name]
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr == "num_replicas_in_sync":
            yield _line_of(node), fixes[node.attr]


def _name(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def _line_of(node: ast.expr) -> int:
    """In a chain of calls over several lines, the name stands on the last."""
    return node.end_lineno or node.lineno


def _programs_files() -> list[str]:
    """The files that are running, such as a notebook's cell, and the program's other modules."""
    paths = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())][::-1]
    paths += [vars(each).get("__file__") or "" for each in list(sys.modules.values()) if inspect.ismodule(each)]
    by_place = {os.path.abspath(path): path for path in paths[::-1] if path.endswith((".py", ">"))}
    return [path for place, path in by_place.items() if not place.startswith(tuple(f"{each}/" for each in _INSTALLED))]
