"""Every backend gives the result of one device. Each job is launched once, and runs many cases.

The jobs divide the cases among them, and some also run with XLA or native kernels. With FULL=1 all run all, in
every way.
"""

import concurrent.futures
import dataclasses
import os
import sys

import methods
import pytest
import stand_in
from exactness import CASES, JOB_SECONDS, Job, compiled, each_name, on_one_device
from processes import launch
from promises import every

pytestmark = [pytest.mark.timeout(JOB_SECONDS + 60), pytest.mark.filterwarnings("ignore")]
JOBS = {
    "single": Job("single", 1, 1, [sys.executable], []),
    "mirrored": Job("mirrored", 3, 1, launch("mirrored", 3), []),
    "multiworker": Job("multiworker", 2, 2, launch("multiworker", 2), []),
    "horovod": Job("horovod", 2, 2, ["horovodrun", "--gloo", "-np", 2, sys.executable], []),
}
TIMED = "profile_names_what_was_planted"
# These depend on how a backend fails, sends or times its collectives.
ON_EVERY_BACKEND = (
    "collectives",
    "a_failure_on_one_worker_ends_the_call_on_all",
    "unlike_workers_are_refused_with_each_value",
    "compressed_gradients_are_rounded_but_agreed",
    "a_python_call_runs_once_on_the_global_batch",
    "a_loop_shards_its_optimizer",
    "fused_batch_norm",
    "loss_that_pairs_rows",
)


def deal(names, turns):
    """A job of one process costs half as much as one of two, and only `mirrored` has three replicas."""
    for index, name in enumerate(names):
        _, replicas, workers = every.ALL.get(name, (None, 1 + (name.split(":")[0] in methods.CASES), 1))
        fitting = [label for label in turns if JOBS[label].replicas >= replicas and JOBS[label].workers >= workers]
        everywhere = [label for label, job in JOBS.items() if job.replicas >= replicas and job.workers >= workers]
        for label in (
            everywhere if name in ON_EVERY_BACKEND or os.environ.get("FULL") else [fitting[index % len(fitting)]]
        ):
            JOBS[label].names.append(name)


deal(CASES, ["mirrored", "multiworker", "mirrored", "horovod"])
deal(
    compiled(CASES)[:: 1 if os.environ.get("FULL") else 3],
    ["single", "mirrored", "single", "multiworker", "single", "horovod", "single"],
)
deal(
    [name + stand_in.NATIVE for name in CASES][:: 1 if os.environ.get("FULL") else 6],
    ["single", "multiworker", "mirrored", "horovod"],
)
for job in JOBS.values():  # each replica defers the updates of its own copy
    job.names += {"large_table_with_few_rows_used" + stand_in.NATIVE} - set(job.names)
deal([name for name in every.ALL if name != TIMED], ["multiworker", "mirrored", "horovod", "multiworker", "single"])


@pytest.fixture(scope="module")
def jobs_of_one_process():
    """They run side by side, and the shorter one leaves a core for stock Keras."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        shorter, longer = (pool.submit(Job.result.func, JOBS[label]) for label in ("single", "mirrored"))
        JOBS["single"].result = shorter.result()
        for name in CASES:
            on_one_device(name)
        JOBS["mirrored"].result = longer.result()


@pytest.mark.parametrize(("backend", "name"), each_name(JOBS))
def test_case(backend, name, request):
    if JOBS[backend].workers == 1:
        request.getfixturevalue("jobs_of_one_process")
    JOBS[backend].check(name)


@pytest.mark.alone
def test_the_profile_names_what_was_planted():
    for backend in "mirrored", "multiworker", "horovod":
        dataclasses.replace(JOBS[backend], names=[TIMED]).check(TIMED)
