"""Both halves of tools/gpu_replay, with small models and on JAX's CPU backend."""

import dataclasses
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from processes import run
from simulated import Simulation

TOOLS = Path(__file__).parents[2] / "tools"
sys.path.append(str(TOOLS))

from replay import archive, lowering  # noqa: E402

CASES = RESNET, VIT, GPT = "resnet50-float32", "vit-bfloat16", "gpt-bfloat16"
COMMAND = [sys.executable, TOOLS / "gpu_replay"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    code, output = run([*COMMAND, "export", folder, *CASES, "--small"], timeout=400)
    assert code == 0, output
    return folder


@pytest.fixture
def replay(tmp_path):
    """Runs the other half as on a machine without TensorFlow and tfpar."""
    for name in "tensorflow", "tfpar":
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    env = {"PYTHONPATH": tmp_path, "JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    return lambda *arguments: run([*COMMAND, "run", *arguments, "--without=torch"], timeout=400, env=env)


def verdicts(output):
    return re.findall(r"^  (.*) against (.*): (matches|MISMATCH)", output, re.MULTILINE)


@pytest.mark.parametrize("name", CASES)
def test_one_gpu_gets_one_cluster_that_updates_in_place(exported, name):
    case = archive.read(exported, name)
    (cluster,) = case.programs[archive.ONE].step
    assert set(cluster.inputs) <= {*archive.BATCH, *(each.name for each in case.variables)}  # so no mask is among them
    assert {each.name for each in case.variables if each.spread} < set(cluster.outputs)
    assert case.modules[cluster.modules[0]].count("tf.aliasing_output") == len(cluster.outputs)
    assert any(each.combines for each in case.programs[archive.TWO].step)


def test_the_clusters_give_keras_results(exported, replay):
    code, output = replay(exported, RESNET, GPT, "--rounds=0")
    assert code == 0 and [verdict for *_, verdict in verdicts(output)] == ["matches"] * 10, output


def test_contestants_are_timed_or_reported_as_not_run(exported, replay):
    code, output = replay(exported, VIT, "cudnn", "--rounds=2")
    assert code == 0 and len(verdicts(output)) == 5, output
    assert re.findall(r"^  (.*): [\d.]+ ms .* times as fast", output, re.MULTILINE) == ["stock Keras", "Keras on JAX"]
    assert "torch.compile: not run" in output and "cuDNN, through PyTorch\n  not run" in output


def test_a_wrong_cluster_and_a_wrong_collective_are_caught(exported, replay, tmp_path):
    """In bfloat16, whose tolerance is the widest."""
    case = archive.read(exported, VIT)
    (cluster,) = case.programs[archive.ONE].step
    # Adam's momentum takes a tenth of the gradient, and now 0.6 of that.
    case.modules["wrong.mlir"], count = re.subn(r"<1\.0+e-01>", "<6.0e-02>", case.modules[cluster.modules[0]])
    assert count
    case.programs[archive.ONE].step[0] = dataclasses.replace(cluster, modules=["wrong.mlir"])
    collective = next(each for each in case.programs[archive.TWO].step if each.combines)
    collective.combines[0] = "max"
    case.write(tmp_path)
    code, output = replay(tmp_path, VIT, "--rounds=0")
    found = {title: verdict for title, other, verdict in verdicts(output) if other == "uncompiled Keras"}
    assert code == 1 and found == {archive.ONE: "MISMATCH", archive.TWO: "MISMATCH", archive.STOCK: "matches"}, output


def test_an_op_outside_the_clusters_is_an_error():
    rows = np.ones([4, 3], np.float32)
    graph = Simulation(tf.tanh, [rows], replicas=1, is_on_cpu=False).partitioned.lowered("off")
    with pytest.raises(lowering.ExportError, match="Tanh"):
        lowering.Lowering(lowering.Modules({}), 1).instructions(graph, {"x": tf.TensorSpec([4, 3])}, np.int32([[4]]))


def test_a_case_that_was_not_exported_is_refused(exported, replay):
    code, output = replay(exported, "gpt-float32")
    assert code == 2 and "has no gpt-float32" in output
