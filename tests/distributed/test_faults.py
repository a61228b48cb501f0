"""Jobs of two real workers on this host, under each launcher, with a worker that dies, freezes or is absent."""

import json
import signal
import sys
from pathlib import Path

import pytest
from processes import PROGRAMS, Started, launch, run

from tfpar.cluster.launcher.probe import free_ports

JOB = [sys.executable, PROGRAMS / "resumable.py"]
# The chief takes longer than the timeout once, which is no fault. Later the other worker freezes.
SLOW_THEN_FROZEN = ["--slow-chief", 10, "--freeze-at", 4]
TIMEOUT = {"TFPAR_TIMEOUT": "8"}


def tfjob(kind):
    """As Kubeflow writes it for a job with a Chief."""
    first, second = tfjob.ports
    cluster = {"chief": [f"localhost:{first}"], "worker": [f"localhost:{second}"]}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": 0}, "environment": "cloud"})}


@pytest.fixture(autouse=True)
def new_ports():
    tfjob.ports = free_ports(2)


@pytest.mark.parametrize("backend", ["multiworker", "horovod"])
def test_killed_jobs_resume_to_the_same_bits(backend):
    tool = Path(__file__).parents[2] / "tools" / "chaos.py"
    code, output = run([sys.executable, tool, "--kills", 3, "--backends", backend], timeout=400)
    assert code == 0 and "3 kills" in output, output
    assert all(fault in output for fault in ("SIGKILL", "SIGTERM", "mid-write"))


def test_a_failed_job_is_restarted_only_so_often(tmp_path):
    script = tmp_path / "flaky.py"
    script.write_text(
        "import pathlib, sys\ntries = pathlib.Path(__file__).with_name('tries')\n"
        "tries.open('a').write('x')\nsys.exit(0 if len(tries.read_text()) == 4 else 5)"
    )
    assert run(launch("single", 1, "--max-restarts", 1, script))[0] == 5
    assert run(launch("single", 1, "--max-restarts", 9, script))[0] == 0
    assert (tmp_path / "tries").read_text() == "xxxx"


def test_a_worker_that_never_starts_is_named():
    code, output = run(JOB, env=tfjob("chief") | {"TFPAR_TIMEOUT": "3"})
    assert code == 128 + signal.SIGALRM and f"rank 1 (on localhost:{tfjob.ports[1]}) has not started" in output, output


def test_a_frozen_worker_is_named_under_a_bare_tf_config():
    command = [*JOB, *SLOW_THEN_FROZEN]
    with Started(command, tfjob("chief") | TIMEOUT) as chief, Started(command, tfjob("worker") | TIMEOUT):
        assert chief.finish() != 0 and "survived the slow chief" in chief.output
        assert f"rank 1 (on localhost:{tfjob.ports[1]})" in chief.output, chief.output


def test_a_frozen_worker_is_named_under_horovodrun():
    """Both jobs mostly wait, so they run side by side."""
    command = ["-np", 2, *JOB, *SLOW_THEN_FROZEN]
    with (
        Started(["horovodrun", "--gloo", *command], TIMEOUT) as gloo,
        Started(["horovodrun", "--mpi", *command], TIMEOUT) as mpi,
    ):
        for job, name in (gloo, "rank 1 (on localhost)"), (mpi, "rank 1"):
            assert job.finish(180) != 0 and "survived the slow chief" in job.output, job.output
            assert f"The worker with {name}" in job.output, job.output


def test_the_launcher_names_a_frozen_worker(tmp_path):
    script = tmp_path / "frozen.py"
    script.write_text(
        "import os, signal, time\ntime.sleep(5)\nprint('slow is fine')\n"
        "os.kill(os.getpid(), signal.SIGSTOP) if '\"index\": 1' in os.environ['TF_CONFIG'] else time.sleep(99)"
    )
    code, output = run(launch("multiworker", 2, "--timeout", 3, script))
    assert code == 1 and output.count("slow is fine") == 2 and "rank 1 (on localhost) failed" in output, output
