"""Training across two hosts over ssh. Making the hosts needs root; outside CI, others skip those tests."""

import contextlib
import functools
import json
import re
import signal
import sys

import namespaces
import numpy as np
import pytest
import resumable
from hypothesis import given
from hypothesis import strategies as st
from namespaces import ADDRESSES
from processes import PROGRAMS, Started, run, wait_until

from tfpar import SetupError
from tfpar.cluster.environments import slurm
from tfpar.cluster.environments.detection import detect
from tfpar.cluster.environments.worker_info import WorkerInfo
from tfpar.cluster.launcher import hosts, preflight
from tfpar.cluster.launcher.hosts import Host

JOB = PROGRAMS / "resumable.py"
CLOSED = PROGRAMS / "closed.py"
LAUNCH = ["tfpar", "launch", "-H", "a:1,b:1"]
AWKWARD = ["two words", 'it\'s "quoted" $HOME; `id`']
on_one_device = functools.cache(resumable.train)


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory):
    with namespaces.two_hosts(tmp_path_factory.mktemp("hosts")) as cluster:
        yield cluster


@pytest.fixture
def cluster(two_hosts):
    yield two_hosts
    assert wait_until(lambda: not two_hosts.processes("a") | two_hosts.processes("b"), 30), "a process is left"


def assert_trained(results, backend, workers, arguments=()):
    reports = sorted(json.loads(path.read_text()) for path in results.glob("*.json"))
    assert [each[:4] for each in reports] == [[backend, rank, workers, [*arguments]] for rank in range(workers)]
    for *_, result in reports:
        np.testing.assert_allclose(result, on_one_device(), atol=2e-5)


@pytest.mark.parametrize(
    ("backend", "command"),
    [
        ("horovod", ["horovodrun", "--gloo", "--disable-cache", "-np", 2, "-H", "a:1,b:1", sys.executable]),
        ("horovod", ["horovodrun", "--mpi", "--disable-cache", "-np", 2, "-H", "a:1,b:1", sys.executable]),
        ("multiworker", LAUNCH),
    ],
    ids=["gloo", "mpi", "multiworker"],
)
def test_training_across_hosts_with_ports_that_are_closed_to_a_third(cluster, backend, command, tmp_path):
    code, output = run([*cluster.on("a"), *command, CLOSED, JOB, "--results", tmp_path, *AWKWARD])
    assert code == 0, output
    assert_trained(tmp_path, backend, 2, AWKWARD)


@pytest.mark.parametrize("backend", ["multiworker", "horovod"])
def test_after_a_cut_link_the_job_goes_on_with_the_host_that_is_left(cluster, backend, tmp_path):
    options = ["--backend", backend, "--timeout", 8, "--min-workers", 1]
    arguments = ["--folder", tmp_path / "run", "--results", tmp_path, "--pause-at", 4, *AWKWARD]
    with Started([*cluster.on("a"), *LAUNCH, *options, CLOSED, JOB, *arguments]) as job:
        job.await_output("pausing")
        with cluster.cut():
            job.await_output("rank 1 (on b) failed", timeout=40)
            assert job.finish() == 0 and "without a host: b does not answer" in job.output, job.output
        assert_trained(tmp_path, backend, 1, AWKWARD)


@pytest.mark.parametrize(
    ("backend", "number"),
    [("multiworker", signal.SIGINT), ("multiworker", signal.SIGKILL), ("horovod", signal.SIGKILL)],
)
def test_remote_workers_end_with_the_launcher(cluster, backend, number, tmp_path):
    script = tmp_path / "idle.py"
    script.write_text("import subprocess, time; subprocess.Popen(['sleep', '600']); print('ready'); time.sleep(600)")
    with Started([*cluster.on("a"), *LAUNCH, "--backend", backend, script]) as job:
        job.await_output("ready", 2)
        assert cluster.processes("b")
        job.process.send_signal(number)
        assert job.finish() != 0


def test_a_function_is_launched_across_hosts(cluster):
    code, output = run([*cluster.on("a"), sys.executable, PROGRAMS / "callers.py", "on_hosts"], timeout=200)
    assert code == 0, output


def test_hosts_are_checked_first(cluster):
    code, output = run([*cluster.on("a"), "tfpar", "launch", "-H", "a,b", "--ssh-port", 2, JOB])
    assert code == 2 and "b does not answer" in output
    cluster.write_hosts("b", ADDRESSES | {"b": "127.0.1.1"})
    code, output = run([*cluster.on("a"), *LAUNCH, "--backend", "horovod", JOB])
    cluster.write_hosts("b")
    assert code == 2 and "On b, the name 'b' resolves to 127.0.1.1" in output


def test_unlike_versions_are_listed():
    answers = {Host(f"127.0.0.{n}", 1): {"versions": {"keras": f"3.{n}"}, "missing": []} for n in (1, 2)}
    assert "keras: 3.1 on 127.0.0.1, 3.2 on 127.0.0.2" in preflight.problems(answers, "multiworker")[0]


def test_a_host_file_as_people_save_it(tmp_path):
    (tmp_path / "hosts").write_bytes("\ufeff# größe\r\nA slots=2 max_slots=4\r\n\r\n b:3 # spare\r\nc\r\nc".encode())
    assert hosts.from_file(tmp_path / "hosts") == [Host("a", 2), Host("b", 3), Host("c", 2)]


@given(st.text() | st.text("ab-: ,=slot01;$"))
def test_any_host_list_is_read_or_refused(text):
    with contextlib.suppress(SetupError):
        assert all(re.fullmatch(r"\w[\w.-]*", host.name) and host.slots > 0 for host in hosts.from_list(text))


@given(st.lists(st.tuples(st.integers(0, 120), st.integers(0, 3)), min_size=1, max_size=4), st.integers(1, 3))
def test_slurm_host_lists(ranges, width):
    text = ",".join(f"{first:0{width}}" + f"-{first + more:0{width}}" * bool(more) for first, more in ranges)
    numbers = [f"{n:0{width}}" for first, more in ranges for n in range(first, first + more + 1)]
    assert slurm.expand_hosts(f"login,gpu-[{text}]x") == ["login", *(f"gpu-{n}x" for n in numbers)]


def test_a_slurm_host_list_keeps_its_order_its_repeats_and_its_padding():
    assert slurm.expand_hosts("n[5,1-2],a,n5,r[1-2]n[01]") == ["n5", "n1", "n2", "a", "n5", "r1n01", "r2n01"]
    assert slurm.expand_hosts("n[08-100]") == [f"n{number:02}" for number in range(8, 101)]


def test_srun_and_mpirun_are_detected_and_a_batch_script_is_not():
    batch = {"SLURM_PROCID": "0", "SLURM_NTASKS": "5", "SLURM_JOB_NODELIST": "n[1-3]"}
    assert detect(batch) == WorkerInfo()
    step = {
        "STEP_ID": "1",
        "STEP_NUM_TASKS": "5",
        "STEP_TASKS_PER_NODE": "2(x2),1",
        "NODEID": "1",
        "LOCALID": "1",
    }
    place = detect(batch | {f"SLURM_{name}": value for name, value in step.items()} | {"TFPAR_PORT": "9000"})
    assert (place.backend, place.rank, place.local_rank, place.local_size) == ("multiworker", 3, 1, 2)
    assert place.addresses == ("n1:9000", "n1:9001", "n2:9000", "n2:9001", "n3:9000")
    mpirun = {
        f"OMPI_COMM_WORLD_{name}": "1" if "RANK" in name else "2"
        for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    }
    assert detect(batch | mpirun) == WorkerInfo("horovod", "mpirun", 1, 2, 1, 2)
