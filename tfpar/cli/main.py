"""The `tfpar` command. No module that it imports at the start may import TensorFlow."""

import argparse
import sys
from collections.abc import Sequence

import tfpar
from tfpar.cli import doctor, explain, install_horovod, launch, plan


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tfpar", description=tfpar.__doc__)
    parser.add_argument("--version", action="version", version=f"tfpar {tfpar.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in launch, install_horovod, doctor, plan, explain:
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except tfpar.SetupError as error:
        print(f"tfpar: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
