"""Jobs that run many cases in one launch, and what their results must equal. The cases are in programs/."""

import contextlib
import dataclasses
import functools
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import loops
import methods
import numpy as np
import parity
import stand_in
from processes import PROGRAMS, Started

JOB_SECONDS = 3000 if os.environ.get("FULL") else 1500
PROGRAM = PROGRAMS / "run_cases.py"
CASES = [*parity.CASES, *methods.CASES, *loops.CASES]
# The oracle is uncompiled, since XLA draws other numbers. But it also turns infinity times a mask's zero into zero.
CHANGED_BY_XLA = ("overflow_in_one_row",)


def compiled(names):
    """As with Keras's default on a GPU, jit_compile=True. A Loop has no such default."""
    return [f"{name}{stand_in.COMPILED}" for name in names if name not in loops.CASES and name not in methods.STEPS]


@dataclasses.dataclass(eq=False)
class Job:
    backend: str
    replicas: int
    workers: int
    launcher: list
    names: list[str]
    environments: Callable[[], list[dict]] = lambda: [{}]  # one for each time that the launcher is started

    @functools.cached_property
    def result(self):
        """A failure is remembered too, so that the other cases do not launch the job again."""
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            command = [*self.launcher, PROGRAM, *self.names]
            started = [
                stack.enter_context(Started(command, each | {"RESULTS": folder})) for each in self.environments()
            ]
            try:
                codes, output = [each.finish(JOB_SECONDS) for each in started], "".join(each.output for each in started)
            except AssertionError as error:
                codes, output = [None], str(error)
            print(output)  # with -s, it shows what each case took
            return codes, output, [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).glob("*.pickle"))]

    def outcomes(self, name):
        codes, output, workers = self.result
        assert set(codes) == {0}, output[-6000:]
        assert [each["job"] for each in workers] == [(self.backend, self.replicas)] * self.workers
        for each in workers:
            assert not isinstance(each[name], str), each[name]
        return [each[name] for each in workers]

    def check(self, name):
        """A case must equal one device. Any other name is that of a check, which has raised if it failed."""
        outcomes, name = self.outcomes(name), name.removesuffix(stand_in.NATIVE)
        for actual in outcomes:
            if name.removesuffix(stand_in.COMPILED) not in CASES:
                assert actual is None
                continue
            expected = on_one_device(name)
            assert actual["history"].keys() == expected["history"].keys()
            for key, values in expected["history"].items():
                np.testing.assert_allclose(actual["history"][key], values, rtol=2e-4, atol=1e-5, err_msg=key)
            for got, wanted in zip(actual["weights"], expected["weights"], strict=True):
                np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5, equal_nan=False)


@functools.cache
def on_one_device(name):
    plain = name.removesuffix(stand_in.COMPILED)
    if plain != name and plain not in CHANGED_BY_XLA:
        return on_one_device(plain)
    if plain in loops.CASES:
        return loops.outcome(plain, distributed=False)
    with stand_in.compiling_by_default(plain != name):
        return (parity if plain in parity.CASES else methods).outcome(plain, keras.Model.fit)


def each_name(jobs):
    return [(label, name) for label, job in jobs.items() for name in job.names]
