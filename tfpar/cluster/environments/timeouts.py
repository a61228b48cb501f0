"""How long a job waits for a worker that gives no sign of life."""

import contextlib
import math
import os

from tfpar.errors import SetupError

_SILENCE_SECONDS = 60
_START_SECONDS = 300  # schedulers may start the workers minutes apart


def silence() -> float:
    return _from_environment(_SILENCE_SECONDS)


def start() -> float:
    return _from_environment(_START_SECONDS)


def _from_environment(default: float) -> float:
    text = os.environ.get("TFPAR_TIMEOUT") or str(default)
    with contextlib.suppress(ValueError):
        if 3 <= float(text) < math.inf:
            return float(text)
    raise SetupError(f"The timeout (TFPAR_TIMEOUT or --timeout) is {text!r}. Give a number of seconds from 3 up.")
