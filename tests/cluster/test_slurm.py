"""Jobs under a real Slurm, on two hosts. Making them needs root; outside CI, others skip these tests."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import slurm_cluster
import stand_in
from exactness import Job
from namespaces import Cluster
from processes import PROGRAMS, run, wait_until
from test_hosts import AWKWARD, CLOSED, assert_trained
from test_recipes import FIT, photos

SBATCH = Path(__file__).parents[2] / "recipes" / "slurm.sbatch"
JOB = [sys.executable, CLOSED, PROGRAMS / "resumable.py"]
# It needs no TensorFlow, and so starts at once.
WHO = "from tfpar.cluster.environments.detection import detect; import os; print('found', detect(os.environ))"
WHO = f"import sys; sys.argv[0] = 'tfpar'; {WHO}"


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    tools = (*slurm_cluster.PROGRAMS, "ip", "sshd")
    if not os.environ.get("CI") and (
        os.geteuid() or not all(shutil.which(t, path="/usr/bin:/usr/sbin") for t in tools)
    ):
        pytest.skip("needs root, iproute2, sshd, munge and Slurm")
    with contextlib.ExitStack() as stack:
        cluster = Cluster(tmp_path_factory.mktemp("slurm"), stack)
        yield slurm_cluster.Slurm(cluster, stack)
        assert wait_until(lambda: not tasks_on(cluster), 30), tasks_on(cluster)


def tasks_on(cluster):
    pids = cluster.processes("a") | cluster.processes("b")
    names = (each.info["name"] for each in psutil.process_iter(["name"]) if each.pid in pids)
    return set(names) - {"munged", "slurmctld", "slurmscriptd", "slurmd"}


def state(slurm, job):
    return re.findall(r"JobState=(\w+)", slurm.ask("scontrol", "show", "job", job))


def in_terminal(command, typed=""):
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal, "wb", 0):
        keys.write(typed.encode())
        subprocess.run(command, stdin=terminal, stdout=terminal, stderr=terminal, check=True, timeout=120)


def test_srun_trains_as_one_device_does(slurm, tmp_path):
    srun = slurm.command("srun", "--nodes=2", "--ntasks=3", "--distribution=cyclic")
    code, output = run([*srun, *JOB, "--results", tmp_path, *AWKWARD])
    assert code == 0, output
    assert_trained(tmp_path, "multiworker", 3, AWKWARD)


def test_one_task_on_each_node_uses_all_of_its_gpus(slurm):
    srun = slurm.command("srun", "--nodes=2", "--gpus-per-node=2", sys.executable)
    name = "seeded_shuffle_before_maps"
    Job("multiworker", 4, 2, srun, [name], lambda: [stand_in.environment(4)]).check(name)


def test_the_shipped_script_is_requeued_after_sigterm_and_resumes(slurm, tmp_path):
    flags = [f"--dataset={photos(tmp_path / 'photos')}", "--epochs=8", "--batch_size=8", "--precision=float32"]
    flags += ["--learning_rate=0.0003"]
    options = ["--parsable", "--ntasks-per-node=1", "--array=7", f"--output={tmp_path}/log"]
    job = slurm.ask("sbatch", *options, SBATCH, *flags, f"--output_dir={tmp_path}/run%a", "--checkpoint_every=2")
    assert wait_until(lambda: list(tmp_path.glob("run7/checkpoints/*.zip")), 120), (tmp_path / "log").read_text()
    slurm.ask("scancel", "--signal=TERM", job)  # as before the time limit: to the steps, and not to the script
    code, output = run([sys.executable, *FIT, *flags, f"--output_dir={tmp_path}/alone"])
    assert code == 0, output
    assert wait_until(lambda: state(slurm, job) in (["COMPLETED"], ["FAILED"]), 180)
    log = (tmp_path / "log").read_text()
    assert state(slurm, job) == ["COMPLETED"] and "Restarts=1" in slurm.ask("scontrol", "show", "job", job), log
    saved = int(re.search(r"Stopped by SIGTERM, and saved step (\d+)", log)[1])
    steps = json.loads((tmp_path / "alone/run.json").read_text())["steps_per_epoch"]
    assert 0 < saved < 8 * steps and log.count("2 replica(s)") == 2 and log.count("Epoch 8/8") == 1, log
    resumed, alone = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("run7", "alone"))
    assert resumed["images_per_second"] is None  # which marks a resumed run
    np.testing.assert_allclose(resumed["history"]["loss"], alone["history"]["loss"], rtol=2e-3)
    models = [keras.saving.load_model(tmp_path / name / "model.keras") for name in ("run7", "alone")]
    np.testing.assert_allclose(*(model.get_weights()[-2] for model in models), atol=2e-4)


def test_the_jobs_of_an_array_share_a_node_and_no_port(slurm, tmp_path):
    step = shlex.join(["srun", sys.executable, "-c", WHO])
    options = ["--array=1-4", "--nodelist=b", "--ntasks=2", f"--output={tmp_path}/%a", "--wait"]
    code, output = run(slurm.command("sbatch", *options, "--wrap", "; ".join([step] * 5)))
    assert code == 0, output
    steps = [re.findall(r"addresses=\((.*?)\)", (tmp_path / str(task)).read_text()) for task in range(1, 5)]
    assert all(len(each) == 10 and each[::2] == each[1::2] for each in steps), steps
    addresses = [address for each in steps for pair in each[::2] for address in pair.split(", ")]
    assert len(set(addresses)) == 40


def test_an_interactive_step_trains_alone_and_says_so(slurm, tmp_path):
    who = shlex.join([sys.executable, "-c", WHO])
    alone = shlex.join([sys.executable, "-c", "import tfpar; print(tfpar.init())"])
    typed = f"{alone} > {tmp_path}/alone 2>&1; srun --overlap {who} > {tmp_path}/step; exit\n"
    in_terminal(slurm.command("srun", "--ntasks=3", "--pty", "bash", "--norc"), typed)
    in_terminal(slurm.command("srun", "--ntasks=3", "--pty", "sh", "-c", f"{who} >> {tmp_path}/all"))
    said = (tmp_path / "alone").read_text()
    assert "single: rank 0 of 1" in said and "interactive Slurm step of 3 tasks" in said, said
    for name in "step", "all":
        assert sorted(re.findall(r"rank=(\d), size=3", (tmp_path / name).read_text())) == ["0", "1", "2"], name
