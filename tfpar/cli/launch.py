"""Run a script or module on several replicas, here or on other hosts."""

import argparse
import contextlib
import os

from tfpar.cli import arguments
from tfpar.cli.arguments import count
from tfpar.cluster.environments import detection, timeouts
from tfpar.cluster.launcher import jobs, output
from tfpar.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tfpar launch [options] (script.py | -m module) [its arguments]"
    arguments.add_job_arguments(parser)
    parser.add_argument("--max-restarts", type=count(0), metavar="K", help="start again after up to K failures")
    parser.add_argument("--min-workers", type=count(1), metavar="M", help="go on without lost hosts, down to M workers")
    patience = "to wait for a silent worker (default: 60, and 300 at the start)"
    parser.add_argument("--timeout", metavar="SECONDS", help=patience)
    parser.add_argument("-m", dest="module", action="store_true", help="the program is a module, not a script")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    program = options.program[options.program[:1] == ["--"] :]
    if not program:
        raise SetupError("Nothing to run. For example: tfpar launch -n 2 train.py")
    if not options.module and not os.path.exists(program[0]):
        hint = "Leave out `python`." if program[0].startswith("python") else "For a module, put -m before it."
        raise SetupError(f"There is no script {program[0]!r}. {hint}")
    if options.timeout:
        os.environ["TFPAR_TIMEOUT"] = options.timeout
    launch, hosts = arguments.read_job(options, ["-m"] * options.module + program, timeouts.silence())
    if options.min_workers and options.min_workers > launch.replicas:
        raise SetupError(f"--min-workers is {options.min_workers}, more than the job's {launch.replicas} workers.")
    _mention_enclosing_job()
    restarts = options.max_restarts
    if restarts is None:
        restarts = len(hosts) if options.min_workers else 0
    return jobs.run(launch, hosts, restarts, options.min_workers)


def _mention_enclosing_job() -> None:
    with contextlib.suppress(SetupError):
        outer = detection.detect({name: value for name, value in os.environ.items() if name != "TFPAR_BACKEND"})
        if outer.size > 1:
            output.say(
                f"This is one of {outer.size} processes ({outer.launcher}), and it starts a job of its own. For one "
                "job on all of them, run the program with `python` instead of `tfpar launch`."
            )
