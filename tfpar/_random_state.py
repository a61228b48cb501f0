"""Lets tfpar try the user's code without moving Python's and NumPy's global generators on."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """A layer that is built takes its seeds from Python's generator."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
