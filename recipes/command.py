"""Runs a recipe as a command: flags in, and a mistake in them explained without a traceback."""

import sys
from collections.abc import Callable

from absl import app, flags, logging

import tfpar


def run(main: Callable[[], None]) -> None:
    def checked(leftover: list[str]) -> None:
        logging.set_verbosity(logging.ERROR)
        try:
            if leftover[1:]:
                raise ValueError(f"{leftover[1]!r} is not a flag. Write each as --name=value, also in a flag file.")
            main()
        except (ValueError, OSError) as error:
            raise SystemExit(f"Error: {error}") from None

    tfpar.init()
    app.run(checked, flags_parser=_parse)


def say(text: str) -> None:
    if tfpar.init().is_chief:
        print(text, flush=True)


def _parse(arguments: list[str]) -> list[str]:
    try:
        expanded = flags.FLAGS.read_flags_from_files(arguments[1:])
    except (flags.Error, UnicodeError) as error:
        sys.exit(f"Error: the flag file cannot be read as UTF-8 text: {error}")
    # Windows editors put a byte order mark before a flag file's first line.
    unmarked = [each.removeprefix("\ufeff").strip() if each.startswith("\ufeff") else each for each in expanded]
    wanted = [each for each, raw in zip(unmarked, expanded, strict=True) if each == raw or each.startswith("-")]
    return app.parse_flags_with_usage([arguments[0], *wanted])
