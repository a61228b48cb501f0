"""Show what a model's training step all-reduces, gathers and computes replicated."""

import argparse
import json
import os
from pathlib import Path

from tfpar.backends import imports
from tfpar.cli.arguments import add_device, count
from tfpar.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .keras file, or a keras.applications name")
    parser.add_argument("-n", "--replicas", type=count(1), default=2, metavar="N", help="default: 2")
    parser.add_argument("--batch-size", type=count(1), default=32, metavar="B", help="the global batch (default: 32)")
    parser.add_argument("--lengths", type=count(1), nargs="+", default=[], help="of input axes that have none")
    parser.add_argument("--batch-norm", choices=("global", "local"), default="global", help="as for tfpar.fit")
    parser.add_argument("--compression", choices=("float16", "bfloat16"), help="as for tfpar.fit")
    parser.add_argument("--shard", nargs="+", metavar="WHAT", help="optimizer, all, or the names of layers")
    add_device(parser)
    parser.add_argument("--link", type=Path, metavar="FILE", help="the latency that `tfpar doctor --json` measured")
    parser.add_argument("--step-ms", type=float, help="one replica's step (default: a rough estimate, on GPUs)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(options: argparse.Namespace) -> int:
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    imports.import_tensorflow_quietly()
    from tfpar.backends.job import init
    from tfpar.diagnostics import explaining, model_files

    init("single")
    model = model_files.load(options.model, with_values=False)
    if not model.trainable_weights:
        raise SetupError(f"{options.model} has no trainable weights, so there is no training step to explain.")
    shard = options.shard[0] if options.shard in (["optimizer"], ["all"]) else options.shard
    names = "batch_size", "replicas", "batch_norm", "compression", "device", "link", "step_ms"
    try:
        loop = model_files.stand_in_loop(model, model_files.optimizer_for(model))
        batch = model_files.repeated(model_files.example(model, options.lengths), options.batch_size)
        explanation = explaining.explain(loop, batch, shard=shard, **{name: getattr(options, name) for name in names})
    except ValueError as error:
        raise SetupError(str(error)) from error
    if options.json:
        print(json.dumps(explanation.as_dict(), indent=2))
    else:
        print(f"{explanation}\nThe loss is a stand-in. For your own loss and metrics, call tfpar.explain in Python.")
    return 0
