"""Predict a model's memory on one device, and its speed on 1 to 512."""

import argparse
import json
import math
import os
from pathlib import Path

from tfpar.backends import imports
from tfpar.cli.arguments import add_device, count
from tfpar.cluster import cores
from tfpar.diagnostics import doctor
from tfpar.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .keras file, or a keras.applications name")
    parser.add_argument("--batch-size", type=count(1), required=True, metavar="B", help="the batch of one device")
    parser.add_argument("--divide-batch", action="store_true", help="B is the global batch, sharded over workers")
    add_device(parser)
    parser.add_argument("-n", "--replicas", type=count(2), default=8, metavar="N", help="for shard= (default: 8)")
    parser.add_argument("--step-ms", type=_positive, help="one step's time on that device (default: measured here)")
    parser.add_argument("--link", type=Path, metavar="FILE", help="adds the links that `tfpar doctor --json` measured")
    parser.add_argument("--lengths", type=count(1), nargs="+", default=[], help="of input axes that have none")
    parser.add_argument("--plot", type=Path, default=Path("plan.png"), metavar="FILE", help="default: plan.png")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(options: argparse.Namespace) -> int:
    plot = options.plot
    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not os.access(plot.parent, os.W_OK):
        raise SetupError(f"The plot cannot go to {plot}. Pass a .png, .svg or .pdf in a folder you can write to.")
    threads = doctor.read_links(options.link)[1] if options.link else None
    cores.configure(max(1, cores.available() // threads) if threads else 1)  # compute as one of those workers would
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")  # the CPU allocator that counts every tensor
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    imports.import_tensorflow_quietly()
    from tfpar.diagnostics import plans

    plan = plans.make(
        options.model,
        options.batch_size,
        device=options.device,
        replicas=options.replicas,
        link=options.link,
        is_global_batch=options.divide_batch,
        step_seconds=options.step_ms and options.step_ms / 1000,
        open_lengths=options.lengths,
    )
    plans.draw(plan, plot)
    print(json.dumps(plan, indent=2) if options.json else f"{plans.as_text(plan)}\nThe plot is {plot}")
    return 0


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)
