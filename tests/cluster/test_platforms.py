"""Cloud platforms and other launchers: their variables, a container's first process, and the shipped manifests."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
import tomllib
from pathlib import Path

import kubernetes_validate
import psutil
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob
from processes import PROGRAMS, Started, run
from test_hosts import assert_trained

from tfpar import SetupError
from tfpar.cluster.environments import launchers
from tfpar.cluster.environments.detection import detect
from tfpar.cluster.launcher.probe import free_ports

ROOT = Path(__file__).parents[2]
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
TORCHRUN |= {"MASTER_ADDR": "node-0", "MASTER_PORT": "400"}
TRAINER = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_NPROC_PER_NODE": "auto", "JOB_COMPLETION_INDEX": "1"}
TRAINER |= {"PET_MASTER_ADDR": "run-node-0-0.run", "PET_MASTER_PORT": "29500"}
SAGEMAKER = {"SM_HOSTS": '["algo-1","algo-2"]', "SM_CURRENT_HOST": "algo-2"}
PMI = {"PMI_RANK": "1", "PMI_SIZE": "2"}
FIRST_PROCESS = ["unshare", "--pid", "--fork", "--kill-child", "--map-root-user"]


def tf_config(kind, **cluster):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": 0}, "environment": "cloud"})}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (TORCHRUN, ("multiworker", 5, 8, "node-0:401")),
        (TORCHRUN | {"MASTER_ADDR": "fd00::1", "TFPAR_PORT": "77"}, ("multiworker", 5, 8, "[fd00::1]:77")),
        (TRAINER, ("multiworker", 1, 2, "run-node-0-0.run:29501")),
        (TRAINER | TORCHRUN, ("multiworker", 5, 8, "node-0:401")),
        (TRAINER | {"RANK": "1", "WORLD_SIZE": "8"}, ("multiworker", 1, 2, "run-node-0-0.run:29501")),  # PyTorchJob
        ({"JOB_COMPLETION_INDEX": "2", "WORLD_SIZE": "3", "MASTER_ADDR": "a"}, ("multiworker", 2, 3, "a:29501")),
        (SAGEMAKER, ("multiworker", 1, 2, None)),
        (SAGEMAKER | {"SM_HOSTS": '["algo-2"]'}, (None, 0, 1, None)),
        (tf_config("master", master=["a:1"]) | TORCHRUN, ("multiworker", 5, 8, "node-0:401")),
        (tf_config("worker", chief=["a:1"], worker=["b:1"], evaluator=["c:1"], ps=[]), ("multiworker", 1, 2, None)),
        (PMI, ("horovod", 1, 2, None)),
        (PMI | {"TFPAR_BACKEND": "multiworker", "MASTER_ADDR": "a"}, ("multiworker", 1, 2, "a:29501")),
        (TORCHRUN | {"TFPAR_BACKEND": "single"}, ("single", 0, 1, None)),
    ],
)
def test_a_launchers_variables(environment, expected):
    place = detect(environment)
    assert (place.backend, place.rank, place.size, place.rendezvous) == expected and not place.warning


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (tf_config("evaluator", worker=["a:1"], evaluator=["b:1"]), "type 'evaluator'.*validation_data"),
        (tf_config("ps", worker=["a:1"], ps=["b:1"]), "type 'ps'.*parameter servers"),
        (tf_config("worker", worker=["a:1"], tensorboard=["b:1"]), "'tensorboard'"),
        ({"TF_CONFIG": '{"sparseCluster": {}, "task": {}}'}, "enableDynamicWorker"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "Set MASTER_ADDR"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "Ranks count from 0"),
        (TRAINER | {"PET_NNODES": "1:4"}, "PET_NNODES is '1:4'"),
        ({"PMIX_RANK": "3"}, "PMIX_RANK=3 shows that this process is one of several"),
        (SAGEMAKER | {"SM_CURRENT_HOST": "other"}, "SM_HOSTS must be"),
        (TORCHRUN | {"TFPAR_BACKEND": "mirrored"}, "would train apart"),
    ],
)
def test_what_cannot_be_joined_is_refused_by_name(environment, message):
    with pytest.raises(SetupError, match=message):
        detect(environment)


EVERYTHING = TORCHRUN | TRAINER | SAGEMAKER | PMI | dict.fromkeys(launchers.SIGNS_OF_PEERS, "8")


@given(st.sets(st.sampled_from(sorted(EVERYTHING))), st.sampled_from([None, "multiworker", "horovod"]))
def test_one_of_several_never_trains_alone_in_silence(names, backend):
    with contextlib.suppress(SetupError):
        place = detect({name: EVERYTHING[name] for name in names}, backend)
        is_one_of_several = names & {*launchers.SIGNS_OF_PEERS, "SM_HOSTS", "JOB_COMPLETION_INDEX"}
        assert place.size > 1 or place.warning or not is_one_of_several


def test_tfpar_launch_says_when_it_is_one_of_several(tmp_path):
    (tmp_path / "job.py").write_text("import os; print(os.environ.get('WORLD_SIZE'))")
    code, output = run(["tfpar", "launch", "-n", 2, tmp_path / "job.py"], env=TORCHRUN)
    assert code == 0 and "one of 8 processes (torchrun)" in output and output.count("None") == 2, output


def test_mpich(tmp_path):
    if not os.environ.get("CI") and not shutil.which("mpiexec.mpich"):
        pytest.skip("needs MPICH")
    command = ["mpiexec.mpich", "-n", 2, sys.executable, PROGRAMS / "resumable.py", "--results", tmp_path]
    code, output = run(command)  # the tests' Horovod is built with Open MPI
    assert code != 0 and "built against another MPI" in output and not list(tmp_path.glob("*.json")), output
    meeting = {"MASTER_ADDR": "localhost", "TFPAR_PORT": free_ports(1)[0]}
    code, output = run(command, env={"TFPAR_BACKEND": "multiworker"} | meeting)
    assert code == 0, output
    assert_trained(tmp_path, "multiworker", 2)


@pytest.fixture
def first_process():
    if not os.environ.get("CI") and run([*FIRST_PROCESS, "true"])[0]:
        pytest.skip("needs the right to make a PID namespace")
    with contextlib.ExitStack() as stack:
        yield lambda program, **variables: stack.enter_context(
            Started([*FIRST_PROCESS, sys.executable, "-c", f"import os; assert os.getpid() == 1; {program}"], variables)
        )


def test_a_containers_first_process_ends_when_it_should(first_process):
    ports = free_ports(2)
    lonely = tf_config("chief", chief=[f"localhost:{ports[0]}"], worker=[f"localhost:{ports[1]}"])
    idle = first_process("import tfpar, time; print('ready', flush=True); time.sleep(600)")
    forsaken = first_process("import tfpar", **lonely, TFPAR_TIMEOUT=3)
    unmet = first_process(
        "import tfpar", RANK=1, WORLD_SIZE=2, MASTER_ADDR="localhost", TFPAR_PORT=ports[1], TFPAR_TIMEOUT=3
    )
    idle.await_output("ready")
    psutil.Process(idle.process.pid).children()[0].send_signal(signal.SIGTERM)
    assert idle.finish(30) == 128 + signal.SIGTERM
    assert forsaken.finish() == 128 + signal.SIGALRM and "rank 1 (on localhost" in forsaken.output, forsaken.output
    assert unmet.finish() == 128 + signal.SIGALRM and "rank 0 has not started" in unmet.output, unmet.output


def test_the_kubernetes_manifest_fits_its_schema_and_makes_a_job():
    service, job = yaml.safe_load_all((ROOT / "recipes/kubernetes.yaml").read_text())
    for version in "1.34", kubernetes_validate.latest_version():
        for each in service, job:
            kubernetes_validate.validate(each, version, strict=True)
    pod = job["spec"]["template"]["spec"]
    place = detect(
        {each["name"]: each["value"] for each in pod["containers"][0]["env"]} | {"JOB_COMPLETION_INDEX": "1"}
    )
    assert (place.rank, place.size) == (1, job["spec"]["completions"])
    assert pod["subdomain"] == service["metadata"]["name"]
    assert place.rendezvous.startswith(f"{job['metadata']['name']}-0.{pod['subdomain']}:")


def test_the_trainjob_fits_kubeflows_schema():
    manifest = yaml.safe_load((ROOT / "recipes/trainjob.yaml").read_text())
    assert TrainerV1alpha1TrainJob.from_dict(manifest).to_dict() == manifest  # it drops what it does not know


@pytest.mark.parametrize("name", ["kubernetes", "trainjob", "tfjob"])
def test_each_pod_has_shared_memory_for_nccl(name):
    def pods(value):
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return [value] if members and "containers" in value else [pod for each in members for pod in pods(each)]

    (pod,) = pods(list(yaml.safe_load_all((ROOT / f"recipes/{name}.yaml").read_text())))
    mounts = {each["mountPath"]: each["name"] for each in pod["containers"][0]["volumeMounts"]}
    assert {"name": mounts["/dev/shm"], "emptyDir": {"medium": "Memory"}} in pod["volumes"]


def test_the_dockerfile_copies_what_the_package_needs():
    text, project = (ROOT / "Dockerfile").read_text(), tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    copied = {name for line in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE) for name in line.split()}
    assert copied == {"pyproject.toml", "setup.py", "tfpar", "recipes", project["readme"], *project["license-files"]}
    assert set(re.search(r"EXTRAS=(.*)", text)[1].split(",")) <= project["optional-dependencies"].keys()
