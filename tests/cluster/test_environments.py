"""Reading the job from the environment, and choosing devices."""

import json
import os
import sys
import warnings

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from processes import run

from tfpar import SetupError, _private
from tfpar.backends import devices, horovod
from tfpar.cluster.environments import slurm
from tfpar.cluster.environments.detection import detect
from tfpar.cluster.environments.worker_info import WorkerInfo

HOROVODRUN = {"HOROVOD_RANK": "3", "HOROVOD_SIZE": "4", "HOROVOD_LOCAL_RANK": "1", "HOROVOD_LOCAL_SIZE": "2"}
JSON = st.recursive(
    st.none() | st.integers(-1, 3) | st.sampled_from(["worker", "chief", "a:1", "b:2", "c", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["cluster", "task", "worker", "chief", "type", "index", "ps"]), inner)
    ),
)


def tf_config(cluster, kind="worker", index=0):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


def test_nothing_set_leaves_the_choice_to_the_devices():
    assert detect({}) == detect({"TF_CONFIG": "{}"}) == WorkerInfo()


def test_horovodrun():
    assert detect(HOROVODRUN) == WorkerInfo("horovod", "horovodrun", 3, 4, 1, 2)


def test_a_chief_comes_first_and_loopback_is_one_host():
    place = detect(tf_config({"worker": ["b:1", "127.0.0.1:2"], "chief": ["localhost:1"]}, index=1))
    assert (place.rank, place.size, place.local_rank, place.local_size) == (2, 3, 1, 2)


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=8))
def test_local_ranks_count_each_hosts_workers(hosts):
    cluster = {"worker": [f"{host}:{1 + index}" for index, host in enumerate(hosts)]}
    places = [detect(tf_config(cluster, index=index)) for index in range(len(hosts))]
    for host in set(hosts):
        here = [place for place, other in zip(places, hosts, strict=True) if other == host]
        assert [(place.local_rank, place.local_size) for place in here] == [(i, len(here)) for i in range(len(here))]


@given(st.text() | JSON.map(json.dumps) | st.builds(lambda c, t: json.dumps({"cluster": c, "task": t}), JSON, JSON))
def test_any_tf_config_is_read_or_refused(text):
    try:
        place = detect({"TF_CONFIG": text})
    except SetupError as error:
        assert "A valid one is" in str(error)
    else:
        assert 0 <= place.rank < place.size


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"TF_CONFIG": "{'cluster': 1}"}, "not JSON"),
        ({"TF_CONFIG": '{"cluster": {"worker": ["a:1"]}}'}, '"task"'),
        (tf_config({"worker": ["a:1"]}, index=1), "not in the cluster"),
        (tf_config({"worker": ["a"]}), "not host:port"),
        (tf_config({"worker": ["a:1", "a:1"]}), "listed twice"),
        (tf_config({"worker": ["a:1"], "ps": ["b:1"]}), "'ps'"),
        ({"TFPAR_BACKEND": "nccl"}, "single, mirrored, multiworker, horovod"),
        (HOROVODRUN | {"TFPAR_BACKEND": "multiworker"}, "would train apart"),
    ],
)
def test_bad_environment(environment, message):
    with pytest.raises(SetupError, match=message):
        detect(environment)


def test_missing_horovod_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod", None)
    with pytest.raises(SetupError, match="tfpar install-horovod"):
        horovod.Horovod(WorkerInfo("horovod"))


def test_another_keras_backend_is_refused():
    code, output = run([sys.executable, "-c", "import tfpar; tfpar.init()"], env={"KERAS_BACKEND": "jax"})
    assert code == 1 and "KERAS_BACKEND=tensorflow" in output


def test_a_tensor_made_before_the_import_is_explained():
    program = "import tensorflow as tf; tf.ones(1); import tfpar; tfpar.init()"
    code, output = run([sys.executable, "-c", program], env=tf_config({"worker": ["localhost:1", "localhost:2"]}))
    assert code == 1 and "above the first tensor" in output


@pytest.fixture
def four_gpus(monkeypatch):
    """TensorFlow's device configuration, as on a machine with GPUs whose runtime has not started."""
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(4)]
    machine = {"visible": gpus, "growing": []}
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(_private, "runtime_has_started", lambda: False)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: gpus)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: machine["visible"])
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda _: machine["visible"])
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda chosen, _: machine.update(visible=chosen))
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: None)
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda gpu, _: machine["growing"].append(gpu))
    return gpus, machine


@pytest.mark.parametrize(
    ("local_rank", "local_size", "count", "taken"),
    [(2, 4, 1, [2]), (0, 1, None, [0, 1, 2, 3]), (1, 2, None, [2, 3]), (0, 1, 2, [0, 1])],
)
def test_a_worker_takes_its_own_gpus(four_gpus, local_rank, local_size, count, taken):
    gpus, machine = four_gpus
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = devices.claim_own_gpus(WorkerInfo(local_rank=local_rank, local_size=local_size), count)
    assert machine == {"visible": [gpus[i] for i in taken], "growing": gpus}
    assert len(found) == len(taken) and bool(caught) == (local_size * len(taken) < 4)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_GPUS_PER_TASK": "4"},
        {"SLURM_GPUS_PER_TASK": "a100:4", "SLURM_TRES_PER_TASK": "cpu=8"},
        {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=4", "SLURM_STEP_TASKS_PER_NODE": "2(x3)"},
        {"SLURM_TRES_PER_TASK": "gres/gpu:a100=4"},
        {"SLURM_TRES_PER_TASK": "cpu:8,gres:gpu:3090:4"},
    ],
)
def test_gpus_that_slurm_gives_to_one_task_are_its_own_and_talk_through_the_host(four_gpus, monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(variables))
    with pytest.warns(UserWarning, match="--gpus-per-node"):
        assert len(devices.claim_own_gpus(WorkerInfo(local_rank=1, local_size=2), None)) == 4
    assert os.environ["NCCL_P2P_DISABLE"] == "1"


def test_workers_inside_a_nodes_only_task_share_its_gpus(four_gpus, monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_TRES_PER_TASK": "gres/gpu=4", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"})
    assert len(devices.claim_own_gpus(WorkerInfo(local_rank=1, local_size=2), None)) == 2
    assert "NCCL_P2P_DISABLE" not in os.environ


@given(
    st.lists(st.tuples(st.sampled_from(["", ":a100", ":3090", ":1g.5gb"]), st.integers(1, 16)), max_size=3),
    st.sampled_from(["gres/gpu{}={}", "gres/gpu{}:{}", "gres:gpu{}:{}"]),
    st.lists(st.sampled_from(["cpu=4", "cpu:4", "gres/gpumem=16", "gres/shard=2"]), unique=True),
)
def test_gpus_per_task_in_any_spelling(gpus, spelling, others):
    text = ",".join([*others, *(spelling.format(*each) for each in gpus)])
    assert slurm.gpus_bound_to_task({"SLURM_TRES_PER_TASK": text}) == sum(count for _, count in gpus)


def test_more_workers_than_gpus(four_gpus):
    with pytest.raises(SetupError, match=r"5 workers.*4 GPU"):
        devices.claim_own_gpus(WorkerInfo("horovod", local_size=5), 1)
    with pytest.raises(SetupError, match=r"5 workers or replicas.*4 GPU"):
        devices.claim_local_devices(5)
