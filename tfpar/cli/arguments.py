"""Arguments that several commands share."""

import argparse
import os
from collections.abc import Callable

from tfpar.cluster.environments import worker_info
from tfpar.cluster.launcher import commands, hosts
from tfpar.cluster.launcher.commands import Launch
from tfpar.cluster.launcher.preflight import Ssh
from tfpar.diagnostics import capacities
from tfpar.errors import SetupError


def count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return parse


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=count(1), metavar="N", help="replicas: devices for mirrored, else processes")
    parser.add_argument("--backend", choices=worker_info.BACKENDS, help="default: TFPAR_BACKEND, else multiworker")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-H", "--hosts", metavar="a:1,b:1", help="hosts, each with its number of workers")
    where.add_argument("--hostfile", metavar="FILE", help="one host a line, as `name slots=2`")
    parser.add_argument("--ssh-port", type=count(1), metavar="PORT")
    parser.add_argument("--ssh-identity-file", metavar="FILE")
    parser.add_argument("-x", action="append", default=[], metavar="NAME[=VALUE]", help="a variable for every worker")


def read_job(
    options: argparse.Namespace, program: list[str], timeout: float, default_replicas: int = 0
) -> tuple[Launch, list[hosts.Host]]:
    listed = []
    if options.hosts is not None or options.hostfile is not None:
        listed = hosts.from_file(options.hostfile) if options.hosts is None else hosts.from_list(options.hosts)
    replicas = options.n or sum(host.slots for host in listed) or default_replicas
    if not replicas:
        raise SetupError("Say how many replicas to start, with -n N, or name hosts with -H.")
    backend = commands.choose_backend(options.backend, replicas, bool(listed))
    pairs = (text.partition("=") for text in options.x)
    exported = {name: value if given else os.environ.get(name, "") for name, given, value in pairs}
    ssh = Ssh(options.ssh_port, options.ssh_identity_file)
    return Launch(backend, replicas, program, timeout, ssh, exported), listed


def add_device(parser: argparse.ArgumentParser) -> None:
    def checked(text: str) -> str:
        try:
            capacities.parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    names = ", ".join(capacities.GIGABYTES)
    parser.add_argument("--device", type=checked, help=f"its memory, as in 24GB, or one of {names} (default: here)")
