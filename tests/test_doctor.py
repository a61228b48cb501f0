import json

import pytest
from processes import run

from tfpar.cli import main
from tfpar.cluster import probe
from tfpar.cluster.hosts import Host
from tfpar.diagnostics import doctor, findings
from tfpar.errors import SetupError

NVIDIA_SMI = """#!/bin/sh
case $1 in
  --query-gpu=index,uuid,memory.total,name) printf '0, GPU-aa, 81559, NVIDIA H100\\n1, GPU-bb, 15360, Tesla T4\\n';;
  --query-compute-apps=pid,gpu_uuid) printf '71, GPU-aa\\n71, GPU-bb\\n72, GPU-aa\\n72, GPU-bb\\n73, GPU-aa\\n';;
  *) exit 2;;
esac
"""
GOOD = {"usable": True, "replicas": 2, "devices": ["CPU"], "transports": [], "difference": 0.0, "gpu_processes": {}}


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
    assert outcome["replicas"] == 2 and outcome["difference"] < 1e-5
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
    (_, shared), (_, unlike) = said(findings.of_hosts({Host("a", 2): facts}, {}))
    assert "processes 71, 72 have" in shared and "H100 (86 GB) on a, Tesla T4" in unlike
    assert "trains on the CPU" in said(findings.of_check_up("mirrored", GOOD, {Host("a", 2): facts}))[0][1]
    for visible, names in ("1", ["Tesla T4"]), ("GPU-a", ["NVIDIA H100"]), ("", []):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert [gpu["name"] for gpu in probe.gpus()] == names


@pytest.mark.parametrize(("value", "slots", "levels"), [("32", 16, ["warning"]), ("32", 2, ["note"]), ("16", 16, [])])
def test_too_many_connections(facts, value, slots, levels):
    found = findings.of_hosts({Host("a", slots): facts | {"max_connections": value}}, {})
    assert [each.level for each in found] == levels and all("=16" in each.fix for each in found)


def test_a_host_name_on_loopback_and_a_silent_host(facts):
    ((level, text),) = said(findings.of_hosts({Host("a", 1): facts | {"addresses": {"node": "127.0.1.1"}}}, {}))
    assert level == "warning" and "127.0.1.1" in text and "/etc/hosts" in text
    assert said(findings.of_hosts({Host("a", 1): "a is off. Start it."}, {})) == [("failure", "a is off. Start it.")]


def test_horovod_must_match_tensorflow(facts):
    host = Host("localhost", 2)
    assert findings.against("horovod", {host: facts}, required=False) == []
    ((level, text),) = said(findings.against("horovod", {host: facts | {"horovod_built_for": "2.1"}}, required=False))
    assert level == "failure" and "for TensorFlow 2.1," in text and "install-horovod" in text
    facts["versions"]["horovod"] = "none"
    assert [findings.against("horovod", {host: facts}, each)[0].level for each in (False, True)] == ["note", "failure"]


@pytest.mark.parametrize("difference", [0.01, float("nan")])
def test_other_weights_are_a_failure(difference):
    assert [each.level for each in findings.of_check_up("horovod", GOOD | {"difference": difference}, {})] == [
        "failure"
    ]
