"""Each backend's collectives, in real jobs. The cases are in programs/collectives.py."""

import os
import re
import signal
import sys

import pytest
from collectives import CASES, WORKER_CASES, WORKER_SECONDS
from processes import PROGRAMS, run

ON_WORKERS = ("multiworker", "horovod")
# Types take longest to trace, and behave alike on any number of replicas.
ON_TWO = ("other_types_and_reductions", "failure_in_broadcast")
ON_THREE = tuple(name for name in CASES if name != "other_types_and_reductions")
# A job is a backend, a number of replicas, and the cases that it runs. One of several workers ends in a kill, which
# names the collective, the victim, and how often the collective has run before. Rank 1 is the root of a broadcast.
WORKER_JOBS = (
    (3, (*ON_THREE, *WORKER_CASES, "kill_in,all_reduce,2,1")),
    (2, (*ON_TWO, "kill_in,broadcast,1,0")),
    (2, ("kill_in,all_gather,0,1",)),
    (2, ("kill_in,reduce_scatter,1,0",)),
    (2, ("kill_in,all_to_all,1,1",)),
)
KILLED_JOBS = tuple((backend, *job) for backend in ON_WORKERS for job in WORKER_JOBS)
JOBS = (("mirrored", 2, ON_TWO), ("mirrored", 3, ON_THREE), *KILLED_JOBS)
TRAFFIC_JOBS = tuple((backend, 3, ("traffic",)) for backend in ON_WORKERS)
# The jobs of a round run side by side. Those that count bytes need the loopback device to themselves.
ROUNDS = (JOBS, *((job,) for job in TRAFFIC_JOBS))
OWN_LOOPBACK = ("unshare", "--net", "--map-root-user", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh")


@pytest.fixture(scope="module")
def has_own_loopback():
    return bool(os.environ.get("CI")) or run(["env", *OWN_LOOPBACK, "true"], timeout=30)[0] == 0


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, has_own_loopback):
    """What each job's workers printed, by rank."""
    folder, prefix = tmp_path_factory.mktemp("collectives"), OWN_LOOPBACK if has_own_loopback else ()
    rounds = [";".join(f"{backend} {count} {' '.join(names)}" for backend, count, names in jobs) for jobs in ROUNDS]
    command = [*prefix, sys.executable, PROGRAMS / "collectives.py", "--fork", folder, *rounds]
    # No timeout may be what frees a worker from a collective.
    code, output = run(command, timeout=WORKER_SECONDS + 120, env={"TFPAR_TIMEOUT": str(10 * WORKER_SECONDS)})
    assert code == 0, output[-6000:]
    return {
        job: [
            (folder / f"{number}.{index}.{rank}").read_text() for rank in range(job[1] if job[0] in ON_WORKERS else 1)
        ]
        for number, jobs in enumerate(ROUNDS)
        for index, job in enumerate(jobs)
    }


def exit_code(output):
    return int(output.rpartition("exit code ")[2])


@pytest.mark.parametrize(
    ("job", "name"),
    [pytest.param(job, name, id=f"{job[0]}-{job[1]}-{name}") for job in JOBS for name in job[2] if "kill" not in name],
)
def test_case(outputs, job, name):
    for output in outputs[job]:
        assert f"{name} passed" in output, output


@pytest.mark.parametrize("job", KILLED_JOBS, ids=lambda job: f"{job[0]}-{job[1]}-{job[2][-1]}")
def test_a_killed_worker_ends_the_job(outputs, job):
    name = job[2][-1]
    for rank, output in enumerate(outputs[job]):
        if rank == int(name.split(",")[2]):
            assert exit_code(output) == -signal.SIGKILL, output
        else:  # an alarm ends a survivor that is slow to shut its runtime down
            assert f"{name} passed" in output and exit_code(output) in (0, -signal.SIGALRM), output


def test_other_jobs_end_well(outputs):
    for job in outputs.keys() - KILLED_JOBS:
        assert all(exit_code(output) == 0 for output in outputs[job]), outputs[job]


@pytest.mark.parametrize("job", TRAFFIC_JOBS, ids=ON_WORKERS)
def test_the_jobs_calls_send_what_a_ring_needs(outputs, has_own_loopback, job):
    """A sum over zeros would send twice that for a broadcast or a gather."""
    if not has_own_loopback:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    chief = outputs[job][0]
    ratios = dict(re.findall(r"job\.(\w+) sent (\S+) times", chief))
    assert ratios.keys() == {"all_reduce", "all_gather", "broadcast"}, chief
    assert all(0.95 < float(ratio) <= 1.2 for ratio in ratios.values()), ratios
