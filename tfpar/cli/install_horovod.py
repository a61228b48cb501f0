"""Build Horovod for the installed TensorFlow, install it, and test it."""

import argparse

from tfpar.cluster import horovod_build
from tfpar.cluster.launcher import jobs
from tfpar.cluster.launcher.commands import Launch
from tfpar.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rebuild", action="store_true", help="build even if a matching wheel is cached")


def run(options: argparse.Namespace) -> int:
    horovod_build.install(options.rebuild, lambda text: print(text, flush=True))
    print("Testing an all-reduce between two processes", flush=True)
    # On the CPU, so that two workers are possible on a machine with one GPU.
    if jobs.run(Launch("horovod", 2, ["-m", "tfpar.backends.self_test"], exported={"CUDA_VISIBLE_DEVICES": ""})):
        horovod_build.require_import()
        raise SetupError("Horovod is installed, but its test failed as shown above. Try --rebuild.")
    print("Horovod works. Use it with: tfpar launch -n 2 --backend horovod train.py")
    return 0
