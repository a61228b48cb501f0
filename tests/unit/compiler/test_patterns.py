"""The pattern matcher, and the driver that rewrites its matches."""

import types

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tfpar.compiler import pipeline
from tfpar.compiler.ir import importer, verifier
from tfpar.compiler.ir.graph import Effect, Graph, Origin, Value
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.ir.patterns import Const, Op, rewrite
from tfpar.compiler.ir.printer import Printer
from tfpar.compiler.lowering import emit
from tfpar.compiler.passes import dead_code
from tfpar.compiler.unit import Input

X = np.arange(8, dtype="float32").reshape(2, 2, 2) - 3


@rewrite(Op("Neg", Op("Neg", "x"), plain=False))
def cancel_negations(x):
    return x


@rewrite(Op("Transpose", Op("Transpose", "x", Const("inner")), Const("outer")))
def merge_transposes(new, x, inner, outer):
    return new("Transpose", x, [inner[axis] for axis in outer])


@rewrite(Op("Add|AddV2", "x", Op("Neg", "y", single_use=True), commutes=True, plain=False))
def subtract(new, x, y):
    return new("Sub", x, y)


@rewrite(Op("Mul", "x", "x"))
def square_by_sum(new, x):
    """Roundabout, so that there is a value between two new ops."""
    return new("Sum", new("ExpandDims", new("Square", x), 0, like=Value(x.dtype)), 0, keep_dims=False)


def rewritten(function, *rewrites):
    """The graph afterwards, once the verifier has accepted it and it has given the function's result."""
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([None, None, None]))
    graph = importer.read(traced)
    pipeline.infer(graph, [Input()])
    for each in (*rewrites, dead_code.remove_dead_code):
        before = verifier.before_pass(graph)
        each(graph)
        verifier.verify(graph, verifier.ONE_DEVICE | verifier.SHAPES, "here", Printer(), before)
    replica = emit.Replica(types.SimpleNamespace(rank=0, size=1))
    got = tf.function(lambda x: emit.emit(graph, [x], replica, "step"), autograph=False)(X)
    np.testing.assert_array_equal(got, tf.nest.flatten(traced(tf.constant(X))))
    return graph


def kinds(graph):
    return [node.type for node in graph.walk() if node.type != "Const"]


def first(graph, kind):
    return next(node for node in graph.walk() if node.type == kind)


@pytest.fixture
def new():
    return NewOps(Origin())


def test_captures_values_nodes_and_constants(new):
    x = Value(tf.int32, [])
    node = new("Sub", product := new("Mul", x, 3), 1).node
    found = Op("Sub", Op("Div|Mul", "x", Const("factor"), name="product"), 1).match(node)
    assert (found["x"], found["factor"], found["product"]) == (x, 3, product.node)
    assert Op("Sub", (0, Op("Mul"))).match(node) and Op("Sub", 1, commutes=True).match(node)
    for other in Op("Mul"), Op("Sub", 1), Op("Sub", "_", 2), Op("Sub", Const("c")), Op("Sub", "x", "x"):
        assert other.match(node) is None
    assert Op("Sub", "_", "_", "_").match(node) is None and Op("Sub").match(x.node) is None


def test_a_misspelt_pattern_is_refused():
    with pytest.raises(ValueError, match="'SoftMax' is no op"):
        Op("Relu|SoftMax")
    with pytest.raises(ValueError, match=r"no attribute 'keepdims'.*keep_dims"):
        Op("Sum", keepdims=False)


def test_a_new_op_differs_among_replicas_if_any_input_does(new):
    weight, rows = Value(tf.float32, [2]), Value(tf.float32, [2])
    rows.is_uniform = False
    assert new("Neg", weight).is_uniform and not new("Mul", weight, rows).is_uniform


def test_conditions_on_attributes_know_tensorflows_defaults(new):
    x = Value(tf.float32, [2, 2])
    node = new("MatMul", x, x, transpose_a=True).node
    assert Op("MatMul", transpose_a=True, transpose_b=False).match(node)
    assert not Op("MatMul", transpose_b=True).match(node)
    assert not Op("MatMul", where=lambda node: node.output.dtype.is_integer).match(node)


def test_an_inner_op_stands_for_its_first_output(new):
    x = Value(tf.float32, [2])
    outputs = new.node("Unpack", [x], [x.like(), x.like()], num=2).outputs
    assert [bool(Op("Neg", Op("Unpack")).match(new("Neg", each).node)) for each in outputs] == [True, False]


@pytest.mark.parametrize("field", ["function", "control_inputs"])
def test_only_plain_ops_match_by_default(new, field):
    node = new("Neg", new("Abs", Value(tf.float32, []))).node
    setattr(node, field, abs if field == "function" else (new.nodes[0],))
    assert not Op("Neg").match(node) and Op("Neg", plain=False).match(node)


def test_new_ops_get_their_effects(new):
    handle = Value(tf.resource, [])
    new.node("AssignVariableOp", [handle, new("Neg", new("ReadVariableOp", handle))], [])
    assert [node.effect for node in new.nodes] == [Effect.READ, Effect.NONE, Effect.WRITE]


def test_chains_collapse_in_one_call():
    def function(x):
        for _ in range(3):
            x = tf.transpose(x, [1, 2, 0])
        for _ in range(5):
            x = -x
        return x

    assert kinds(rewritten(function, cancel_negations, merge_transposes)) == ["Transpose", "Neg"]


def test_bodies_are_rewritten_and_use_what_replaces_an_outer_value():
    def function(x):
        same, negative = tf.negative(-x), -tf.sin(x)
        return same, tf.cond(x[0, 0, 0] < 0, lambda: same * same, lambda: -negative)

    assert {"Neg", "Mul"}.isdisjoint(kinds(rewritten(function, cancel_negations, square_by_sum)))


def test_single_use_counts_results_and_other_ops():
    assert kinds(rewritten(lambda x: -x + x, subtract)) == ["Sub"]
    assert "Sub" not in kinds(rewritten(lambda x: (y := -x, x + y), subtract))
    assert "Sub" not in kinds(rewritten(lambda x: (y := -x) * (x + y), subtract))


def test_a_rewrite_may_decline_and_is_offered_the_other_order(new):
    @rewrite(Op("AddV2", "x", "y", commutes=True))
    def keep(new, node, x, wanted):
        new("Abs", x)
        return new("Neg", x) if x is wanted else None

    params = [Value(tf.float32, []) for _ in range(3)]
    graph = Graph(params, new.nodes, [result := new("AddV2", *params[:2])])
    keep(graph, wanted=params[2])
    assert kinds(graph) == ["AddV2"]
    keep(graph, wanted=params[1])
    assert kinds(graph) == ["Abs", "Neg"] and graph.results == [result] and result.node.inputs == [params[1]]


@pytest.mark.parametrize(("finish", "waiting"), [(lambda x, y: x + y, "Sub"), (lambda x, y: -y, "Sin")])
def test_control_inputs_are_handed_over(finish, waiting):
    def function(x):
        negative = -x
        with tf.control_dependencies([tf.raw_ops.Assert(condition=x[0, 0, 0] < 0, data=[0])]):
            result = finish(x, negative)
        return tf.sin(result)

    graph = rewritten(function, subtract, cancel_negations)
    assert "Neg" not in kinds(graph) and first(graph, waiting).control_inputs == (first(graph, "Assert"),)


def test_an_op_that_waited_for_a_replaced_one_waits_for_its_replacement(new):
    x = Value(tf.float32, [])
    total, waiting = new("AddV2", x, new("Neg", x)), new("Abs", x)
    waiting.node.control_inputs = (total.node,)
    subtract(graph := Graph([x], new.nodes, [total, waiting]))
    assert kinds(graph) == ["Sub", "Abs"] and waiting.node.control_inputs == (total.node,)


STEPS = [
    lambda a, b: -a,
    lambda a, b: tf.negative(-a),
    lambda a, b: a + b,
    lambda a, b: -a + b,
    lambda a, b: a * b,
    lambda a, b: tf.transpose(a, [1, 2, 0]),
    lambda a, b: tf.transpose(a, [0, 2, 1]),
    lambda a, b: tf.while_loop(lambda _: True, lambda c: [-c + tf.negative(-b)], [a], maximum_iterations=2)[0],
]
REWRITES = [cancel_negations, merge_transposes, subtract, square_by_sum]


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 2), st.integers(0, 2)), min_size=3, max_size=10),
    st.permutations(REWRITES),
)
def test_rewrites_in_any_order_keep_any_graph_valid_and_its_result(steps, rewrites):
    def function(x):
        values = [x, x, x]
        for step, a, b in steps:
            values.insert(0, step(values[a], values[b]))
        return values[:2]

    graph = rewritten(function, *rewrites, cancel_negations)
    assert not any(Op("Neg", Op("Neg")).match(node) for node in graph.walk())
