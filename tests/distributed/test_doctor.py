import json
import types

import keras
import pytest
import tensorflow as tf
from processes import run

import tfpar
from tfpar.cli import main
from tfpar.cluster.launcher import probe
from tfpar.cluster.launcher.hosts import Host
from tfpar.diagnostics import checkup, doctor
from tfpar.errors import SetupError

NVIDIA_SMI = """#!/bin/sh
case $1 in
  --query-gpu=index,uuid,memory.total,name) printf '0, GPU-aa, 81559, NVIDIA H100\\n1, GPU-bb, 15360, Tesla T4\\n';;
  --query-compute-apps=pid,gpu_uuid) printf '71, GPU-aa\\n71, GPU-bb\\n72, GPU-aa\\n72, GPU-bb\\n73, GPU-aa\\n';;
  *) exit 2;;
esac
"""
GOOD = {"usable": True, "replicas": 2, "devices": ["CPU"], "transports": [], "checks": [], "gpu_processes": {}}


@pytest.fixture
def facts():
    found = probe.describe(["localhost"], [], 0, details=True)
    return found | {"hostname": "node", "addresses": {"node": "10.0.0.1"}, "gpus": [], "gpu_processes": []}


def said(found):
    return [(each.level, f"{each.problem} {each.fix}") for each in found]


def test_a_real_check_up_gives_a_link_that_plan_reads(tmp_path):
    saved, backend = tmp_path / "doctor.json", "horovod"
    code, output = run(["sh", "-c", 'tfpar doctor -n 2 --backend "$0" --json > "$1"', backend, saved], timeout=240)
    result = json.loads(saved.read_text())
    assert code == 0 and result["ok"], (output, result)
    outcome = result["backends"][backend]
    assert outcome["replicas"] == 2 and outcome["difference"] < 1e-2
    assert [(each["shard"], each["sharded_bytes"] > 0) for each in outcome["checks"]] == [(None, False), ("all", True)]
    assert "Gloo" in outcome["transports"]
    saved.write_text(saved.read_text().replace("\n", "\r\n"), "utf-16")  # as PowerShell redirects
    links, cores = doctor.read_links(saved)
    assert links[f"measured, {backend}"].bandwidth == outcome["link"]["bandwidth"] and cores >= 1


def test_a_job_that_fails_is_a_failure(capsys):
    assert main.main(["doctor", "-n", "1", "-x", "KERAS_BACKEND=jax"]) == 1
    output = capsys.readouterr().out
    assert "FAILURE: The check-up of single" in output and "jax" in output and "1 failure" in output


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 1, "backends": {}}', '{"format": 2}'])
def test_a_file_without_a_link_is_refused(text, tmp_path):
    (tmp_path / "link.json").write_text(text)
    with pytest.raises(SetupError, match="tfpar doctor"):
        doctor.read_links(tmp_path / "link.json")


def test_gpu_traps(facts, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    facts |= {"gpus": probe.gpus(), "gpu_processes": probe.gpu_processes()}
    (_, shared), (_, unlike) = said(doctor.host_findings({Host("a", 2): facts}, {}))
    assert "processes 71, 72 have" in shared and "H100 (86 GB) on a, Tesla T4" in unlike
    assert "trains on the CPU" in said(doctor.check_up_findings("mirrored", GOOD, {Host("a", 2): facts}))[0][1]
    for visible, names in ("1", ["Tesla T4"]), ("GPU-a", ["NVIDIA H100"]), ("", []):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert [gpu["name"] for gpu in probe.gpus()] == names


@pytest.mark.parametrize(("value", "slots", "levels"), [("32", 16, ["warning"]), ("32", 2, ["note"]), ("16", 16, [])])
def test_too_many_connections(facts, value, slots, levels):
    found = doctor.host_findings({Host("a", slots): facts | {"max_connections": value}}, {})
    assert [each.level for each in found] == levels and all("=16" in each.fix for each in found)


def test_a_host_name_on_loopback_and_a_silent_host(facts):
    ((level, text),) = said(doctor.host_findings({Host("a", 1): facts | {"addresses": {"node": "127.0.1.1"}}}, {}))
    assert level == "warning" and "127.0.1.1" in text and "/etc/hosts" in text
    assert said(doctor.host_findings({Host("a", 1): "a is off. Start it."}, {})) == [("failure", "a is off. Start it.")]


def test_horovod_must_match_tensorflow(facts):
    host = Host("localhost", 2)
    assert doctor.obstacles("horovod", {host: facts}, required=False) == []
    ((level, text),) = said(doctor.obstacles("horovod", {host: facts | {"horovod_built_for": "2.1"}}, required=False))
    assert level == "failure" and "for TensorFlow 2.1," in text and "install-horovod" in text
    facts["versions"]["horovod"] = "none"
    assert [doctor.obstacles("horovod", {host: facts}, each)[0].level for each in (False, True)] == ["note", "failure"]


def test_a_step_that_differs_is_a_failure_and_a_gpus_compiled_step_is_verified_too(monkeypatch):
    def verify(net, x, y, rows, shares, shard):
        assert shares[-1] == 1 and sum(shares) == rows == len(y)
        if net.jit_compile and shard:
            raise tfpar.VerificationError("It differs in convolution.\nAdvice.", ["convolution"], 0.4)
        return types.SimpleNamespace(difference=0.0, unchecked=(), sharded_bytes=1)

    def as_on_a_gpu(net):
        return not any(isinstance(each, keras.layers.LSTM) for each in net.layers)

    monkeypatch.setattr(checkup, "verify", verify)
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", as_on_a_gpu)
    monkeypatch.setattr(tf.config.experimental, "enable_tensor_float_32_execution", lambda _: None)
    checks = checkup.verify_training(types.SimpleNamespace(num_replicas=3))
    assert [each["is_compiled"] for each in checks] == [False, False, True, True]
    ((level, text),) = said(doctor.check_up_findings("mirrored", GOOD | {"checks": checks}, {}))
    assert level == "failure" and "(compiled by XLA, with shard='all') failed:\nIt differs in convolution." in text
