"""The list of passes, the verifier that runs after each, and the dumps."""

import dataclasses
import logging
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from simulated import Simulation

import tfpar
from tfpar import _private
from tfpar.compiler import pipeline
from tfpar.compiler.ir import op_types, ops, verifier
from tfpar.compiler.ir.graph import Node, Origin, Value
from tfpar.compiler.ir.verifier import InvalidGraph
from tfpar.compiler.lowering import emit
from tfpar.compiler.pass_manager import Pass, on_graph

ROWS = np.random.RandomState(0).rand(6, 4).astype("float32")


def make_step():
    kernel, seen = tf.Variable(np.float32(np.eye(4))), tf.Variable(0.0)

    def step(x):
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_min(x) > -1, ["negative"])]):
            with tf.GradientTape() as tape:
                hidden = tf.tanh(tf.tanh(x @ kernel) @ kernel)
                hidden = tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, tf.sin(h)), (0, hidden))[1]
                loss = tf.reduce_mean(hidden * tf.random.stateless_uniform(tf.shape(x), [1, 2]))
            kernel.assign_sub(tape.gradient(loss, kernel))
            seen.assign_add(loss)
            return loss, seen * 2

    return step


def first(graph, kind):
    return next(node for node in graph.walk() if node.type == kind)


def with_planted(monkeypatch, after, fault, **declared):
    def planted(graph):
        fault(graph)

    added = Pass(on_graph(planted), **{"needs": verifier.NONE, "keeps": verifier.ALL} | declared)
    at = [each.name for each in pipeline.PASSES].index(after) + 1
    monkeypatch.setattr(pipeline, "PASSES", (*pipeline.PASSES[:at], added, *pipeline.PASSES[at:]))


def skip_all_reduce(graph):
    node = first(graph, "AllReduce")
    graph.nodes.remove(node)
    graph.substitute({node.output: node.inputs[0]})


def leak_from_loop(graph):
    graph.results.append(first(graph, "Sin").output)


def add_node(kind, inputs=0):
    return lambda graph: graph.nodes.append(Node(kind, graph.params[:1] * inputs, [Value(tf.float32, [])]))


FAULTS = {
    "is used where it is not defined": lambda graph: graph.nodes.remove(first(graph, "Tanh")),
    "is returned where it is not defined": leak_from_loop,
    "is defined by two ops": lambda graph: dataclasses.replace(first(graph, "Tanh")),
    "waits for a Assert that does not come before": lambda graph: graph.nodes.remove(first(graph, "Assert")),
    "`op_types.py` does not declare it": add_node("Fancy"),
    "Tanh has 2 inputs": add_node("Tanh", 2),
    "has int32 where it needs float32": lambda graph: setattr(first(graph, "Tanh").output, "dtype", tf.int32),
    "do not take and give the types": lambda graph: first(graph, "While").inputs.pop(),
    "a function hides an op from patterns": lambda graph: setattr(first(graph, "Tanh"), "function", tf.tanh),
    "an op is dead": add_node("Tanh", 1),
    "becomes replicated without a collective": skip_all_reduce,
    "a result is not replicated": lambda graph: graph.results.append(graph.params[0]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_verifier_names_the_pass_and_the_fault(message, monkeypatch):
    with_planted(monkeypatch, "partition", FAULTS[message])
    with pytest.raises(InvalidGraph, match=f"after the pass 'planted': .*{re.escape(message)}"):
        Simulation(make_step(), [ROWS], autograph=False)


@pytest.mark.parametrize(
    ("kind", "attrs", "message"),
    [
        ("Sum", {}, r"Sum gives float32 of shape \(4,\)"),
        ("Sum", {"keepdims": True}, "Sum has no attribute keepdims, only .*keep_dims"),
        ("Transpose", {}, "TensorFlow refuses"),
    ],
)
def test_tensorflow_must_agree_with_a_new_op(kind, attrs, message, monkeypatch):
    def add(graph):
        new = ops.NewOps(Origin())
        new(kind, graph.params[0], 0, **attrs)
        graph.nodes += new.nodes

    with_planted(monkeypatch, "partition", add, keeps=verifier.PER_REPLICA)
    with pytest.raises(InvalidGraph, match=message):
        Simulation(make_step(), [ROWS], autograph=False)


@pytest.mark.parametrize(("skipped", "applies"), [("", True), ("all", False), ("other,flatten_products", False)])
def test_a_speedup_can_be_skipped(skipped, applies, monkeypatch):
    monkeypatch.setenv("TFPAR_SKIP_SPEEDUPS", skipped)
    simulation = Simulation(lambda x: x @ tf.eye(2), [ROWS.reshape(6, 2, 2)], autograph=False)
    assert ("FlatMatMul" in simulation.op_types) == applies


def test_a_new_op_needs_its_shape_before_partitioning(monkeypatch):
    with_planted(monkeypatch, "infer_shapes", add_node("Tanh", 1), keeps=verifier.ONE_DEVICE | verifier.SHAPES)
    with pytest.raises(InvalidGraph, match="no symbolic shape"):
        Simulation(make_step(), [ROWS], autograph=False)


def test_a_pass_in_the_wrong_place_is_refused_also_without_the_verifier(monkeypatch):
    monkeypatch.delenv("TFPAR_VERIFY_PASSES")
    with_planted(monkeypatch, "partition", lambda graph: None, needs=verifier.SHAPES)
    with pytest.raises(InvalidGraph, match="'planted' needs SHAPES"):
        Simulation(make_step(), [ROWS], autograph=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"xla": "model"},
        {"xla": "model", "is_on_cpu": False},
        {"returns": "logs"},
        {"micro_batch_rows": 1},
        {"recompute": True, "xla": "elementwise"},
        {"native": {}},
    ],
    ids=str,
)
def test_no_pass_leaves_a_dangling_control_input(settings, caplog):
    simulation = Simulation(make_step(), [ROWS], autograph=False, **settings)
    simulation.check([ROWS], [3, 2, 1])
    assert not [record for record in caplog.records if record.name.startswith("tfpar")]


def test_emit_reports_a_dangling_control_input(caplog):
    graph = Simulation(tf.tanh, [ROWS], replicas=1).partitioned.lowered("off")
    first(graph, "Tanh").control_inputs = (ops.constant(0, tf.int32, graph.nodes[0].origin),)
    alone = emit.Replica(type("Peers", (), {"rank": 0, "size": 1}))
    tf.function(lambda: emit.emit(graph, [tf.constant(ROWS), tf.constant([[6]])], alone, "step"), autograph=False)()
    assert "Tanh does not wait for" in caplog.text


def test_own_op_types_are_not_tensorflows():
    assert _private.op_definition("MatMul").name == "MatMul"
    assert [name for name in op_types.OWN if _private.op_definition(name)] == []


def test_a_dump_has_a_numbered_file_for_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("TFPAR_DUMP", str(tmp_path / "new"))
    Simulation(make_step(), [ROWS], autograph=False, name="../<step>")
    files = sorted((tmp_path / "new").iterdir())
    assert [int(each.name[:4]) for each in files] == list(range(1, len(files) + 1))
    assert files[0].name == "0001-step-import.txt"
    texts = {each.stem[5:]: each.read_text() for each in files}
    assert "sharded" not in texts["step-infer_shapes"]
    assert re.search(r"float32\[n0,4\] sharded\(0\) = Tanh\(%\d+\)", texts["step-partition"])
    assert re.search(
        r"float32\[4,4\] partial\(sum\) = MatMul\(.*transpose_a=True\).*# backward", texts["step-partition"]
    )
    assert re.search(r"= Greater\(%\d+, -1.0\)", texts["step-partition"])
    assert texts["step-find_partial_sums"].startswith("# ../<step> after find_partial_sums, which changed nothing")


def test_a_dump_of_fit_names_layers_and_variables(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TFPAR_DUMP", str(tmp_path))
    (kept := tmp_path / "0041-notes.txt").write_text("mine")
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2, name="head")], name="net")
    model.compile("sgd", "mse")
    with caplog.at_level(logging.DEBUG, "tfpar"):
        tfpar.fit(model, ROWS, ROWS[:, :2], verbose=0, xla="off")
    text = (tmp_path / "0042-train_step-import.txt").read_text()
    assert re.search(r"= MatMul\(.*\)  # head\n", text)
    assert "Captured('net/head/kernel')" in text
    assert kept.read_text() == "mine"
    assert "train_step: partition took" in caplog.text


def test_a_dump_that_cannot_be_written_says_why(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TFPAR_DUMP", str(tmp_path / "file"))
    with pytest.raises(tfpar.SetupError, match="TFPAR_DUMP cannot be written"):
        Simulation(tf.tanh, [ROWS])
