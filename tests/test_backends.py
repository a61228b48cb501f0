"""Every backend gives the result of one device. Each job is launched once, and runs all cases."""

import concurrent.futures
import functools
import pickle
import sys
import tempfile
from pathlib import Path

import bottlenecks  # noqa: F401 - it adds checks
import keras
import loops
import methods
import numpy as np
import parity
import promises
import pytest
import shard_promises  # noqa: F401 - it adds checks
import share_promises  # noqa: F401 - it adds checks
import step_promises  # noqa: F401 - it adds checks
import worker_promises  # noqa: F401 - it adds checks
from processes import PROGRAMS, launch, run

JOB_SECONDS = 900
# The test that launches a job waits for all of its cases.
pytestmark = pytest.mark.timeout(JOB_SECONDS + 60)
PROGRAM = PROGRAMS / "run_cases.py"
CASES = [*parity.CASES, *methods.CASES, *loops.CASES]
# Horovod differs from multiworker in its collectives alone, which whole programs use in no new way.
ON_HOROVOD = [name for name in CASES if not name.startswith("program_") and name not in methods.CASES]
# The methods are about dividing a step, which one replica does not do.
ON_ONE_REPLICA = [name for name in CASES if name not in methods.CASES]
SUBSETS = {"horovod": ON_HOROVOD, "single": ON_ONE_REPLICA}
ALONE = [name for name, (_, replicas, workers) in promises.CHECKS.items() if replicas == workers == 1]
# By backend: replicas, workers and the command.
JOBS = {
    "single": (1, 1, [sys.executable, PROGRAM, *ON_ONE_REPLICA, *ALONE]),
    "mirrored": (3, 1, launch("mirrored", 3, PROGRAM)),
    "multiworker": (2, 2, launch("multiworker", 2, PROGRAM)),
    "horovod": (2, 2, ["horovodrun", "--gloo", "-np", 2, sys.executable, PROGRAM, *ON_HOROVOD, *promises.CHECKS]),
}


@functools.cache
def launched(backend):
    """The two jobs of one process each run side by side, and the shorter one leaves a core for stock Keras."""
    together = ("single", "mirrored") if JOBS[backend][1] == 1 else (backend,)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = {name: pool.submit(run_job, name) for name in together}
        for name in CASES if "single" in jobs and jobs["single"].result() else ():
            on_one_device(name)
        return jobs[backend].result()


@functools.cache
def run_job(backend):
    with tempfile.TemporaryDirectory() as folder:
        try:
            code, output = run(JOBS[backend][2], timeout=JOB_SECONDS, env={"RESULTS": folder})
        except AssertionError as error:  # remembered, so that the other cases do not launch it again
            code, output = None, str(error)
        return (
            code,
            output,
            [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).glob("*.pickle"))],
        )


def outcomes(backend, name):
    code, output, workers = launched(backend)
    assert code == 0, output[-6000:]
    assert [each["job"] for each in workers] == [(backend, JOBS[backend][0])] * JOBS[backend][1]
    for each in workers:
        assert not isinstance(each[name], str), each[name]
    return [each[name] for each in workers]


@functools.cache
def on_one_device(name):
    if name in loops.CASES:
        return loops.outcome(name, distributed=False)
    return (parity if name in parity.CASES else methods).outcome(name, keras.Model.fit)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("backend", "name"),
    [(backend, name) for backend in JOBS for name in SUBSETS.get(backend, CASES)],
)
def test_result_equals_one_device(backend, name):
    for actual in outcomes(backend, name):
        expected = on_one_device(name)
        assert actual["history"].keys() == expected["history"].keys()
        for key, values in expected["history"].items():
            np.testing.assert_allclose(actual["history"][key], values, rtol=2e-4, atol=1e-5, err_msg=key)
        for got, wanted in zip(actual["weights"], expected["weights"], strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        (backend, name)
        for backend, (replicas, workers, _) in JOBS.items()
        for name, (_, least_replicas, least_workers) in promises.CHECKS.items()
        if replicas >= least_replicas and workers >= least_workers
    ],
)
def test_promise(backend, name):
    assert outcomes(backend, name) == [None] * JOBS[backend][1]
