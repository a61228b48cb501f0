"""Partitions a training step for each of Keras's layers, losses, metrics, optimizers and applications.

It prints those that gather, with the ops that make them, and those that take more than one round of collectives.

python tools/op_coverage.py
python tools/op_coverage.py --exact 'layers/Conv'
"""

import argparse
import collections
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import simulated

simulated.claim_devices()

import keras  # noqa: E402
from keras_cases import CASES, ROWS, Step  # noqa: E402

from tfpar.compiler.analysis import costs  # noqa: E402
from tfpar.compiler.weight_sharding.plan import Strategy  # noqa: E402

STRATEGIES = {"fsdp": Strategy.FSDP, "tensor-parallel": Strategy.TENSOR_PARALLEL}


def findings(make: Callable[[], Step], options: argparse.Namespace) -> list[str]:
    step = make()
    sharding = {"strategy": STRATEGIES[options.shard], "axis": options.axis, "regathers": True} if options.shard else {}
    settings = {"micro_batch_rows": options.micro_batch_size, "is_on_cpu": not options.for_gpu, **sharding}
    simulation = step.partitioned(options.fixed_rows, options.xla, **settings)
    transfers = [each for each in costs.list_costs(simulation.partitioned.step) if each.kind != "whole"]
    found = []
    for place, in_branch in ("", False), (" in a branch", True):
        gathers = [each for each in transfers if each.kind == "gather" and (each.inside == "branch") == in_branch]
        if gathers:
            found.append(f"gathers{place} for {', '.join(dict.fromkeys(each.op or 'the result' for each in gathers))}")
    if any(each.inside == "loop" for each in transfers):
        found.append("talks inside a loop")
    if simulation.rounds > 1:
        found.append(f"{simulation.rounds} rounds")
    if options.verbose:
        found += [f"\n    {each.message} {each.kind} {each.bytes} B, {each.op}, {each.name}" for each in transfers]
    if options.exact:
        simulation.check(step.arrays, [ROWS - 2, 0, 2], 1e-4 if step.model.compute_dtype == "float32" else 2e-2)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects cases by name")
    parser.add_argument("--exact", action="store_true", help="also run each step, and compare it with one device")
    parser.add_argument("--xla", choices=["off", "optimizer", "model"], default="off", help="for --exact")
    parser.add_argument("--for-gpu", action="store_true", help="make the graph that a GPU gets, and run it on the CPU")
    parser.add_argument("--fixed-rows", action="store_true", help="trace for one batch size")
    parser.add_argument("--micro-batch-size", type=int, help="run each batch shard in micro-batches")
    parser.add_argument("--shard", choices=STRATEGIES, help="shard every weight, in this way")
    parser.add_argument("--axis", type=int, default=0, help="along which --shard shards, where the ops leave it open")
    parser.add_argument("--verbose", action="store_true", help="list every tensor that is sent")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # of Keras, about masks and weights that the cases leave unused
    cases = {name: make for name, make in CASES.items() if re.search(options.pattern, name)}
    counts: collections.Counter[str] = collections.Counter()
    for name, make in cases.items():
        keras.utils.clear_session(free_memory=False)
        try:
            found = findings(make, options)
        except Exception as error:
            counts["failed"] += 1
            found = [f"FAILS with {type(error).__name__}: {' '.join(str(error).split())[:400]}"]
        if found:
            print(f"{name}: {'; '.join(found)}", flush=True)
        counts["plain"] += not found
    print(f"Of {len(cases)} steps, {counts['plain']} take one round and gather nothing, and {counts['failed']} fail.")
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
