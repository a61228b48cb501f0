"""Build Horovod for the installed TensorFlow, install it, and test it."""

import argparse

import tfpar
from tfpar.cluster import horovod_build
from tfpar.cluster.launcher import jobs
from tfpar.cluster.launcher.commands import Launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rebuild", action="store_true", help="build even if a matching wheel is cached")


def run(options: argparse.Namespace) -> int:
    horovod_build.install(options.rebuild, lambda text: print(text, flush=True))
    print("Testing an all-reduce between two processes", flush=True)
    # On the CPU, so that two workers are possible on a machine with one GPU.
    if jobs.run(Launch("horovod", 2, ["-m", __name__], exported={"CUDA_VISIBLE_DEVICES": ""})):
        horovod_build.require_import()
        raise tfpar.SetupError("Horovod is installed, but its test failed as shown above. Try --rebuild.")
    print("Horovod works. Use it with: tfpar launch -n 2 --backend horovod train.py")
    return 0


if __name__ == "__main__":  # the test, on each worker
    job = tfpar.init()
    total, expected = job.all_reduce(job.rank + 1), job.num_workers * (job.num_workers + 1) // 2
    if job.num_workers < 2 or total != expected:
        raise SystemExit(f"{job.num_workers} worker(s) summed their numbers to {total}, not {expected}.")
    print(f"The sum over {job.num_workers} workers is right.")
