"""Entire graphs on simulated replicas, against one device: random ones, and ones that are hard to partition."""

import functools
import math
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from random_graphs import programs, run
from rule_cases import gradient, w
from simulated import Simulation, assert_close

from tfpar.compiler.ir import lengths, ordering
from tfpar.compiler.ir.graph import Value
from tfpar.compiler.lowering import emit
from tfpar.compiler.spmd import partial_sums, partitioner
from tfpar.compiler.spmd.rules import RULES
from tfpar.compiler.spmd.rules.signatures import parse


def rows(count, *shape):
    return np.random.RandomState(count).randn(count, *shape).astype("float32")


def check(function, *counts, shape=(4,), **options):
    simulation = Simulation(function, [rows(5, *shape)], len(counts[0]), autograph=False, **options)
    for each in counts:
        simulation.check([rows(sum(each), *shape)], each, 1e-4)
    return simulation


@pytest.mark.slow
@settings(max_examples=10, phases=[Phase.generate])
@given(programs(), st.booleans())
def test_random_graphs_and_their_gradients(program, has_fixed_rows):
    if has_fixed_rows:
        check(functools.partial(run, program), [1, 3], [4, 0], shapes=[[4, 4]])
    else:
        check(functools.partial(run, program), [1, 3], [0, 2], [1, 0])


def test_three_replicas():
    program = [("loop", [("dense", 0, 0), ("centre", 1, 0)], 0), ("joined rows", 1, 0), ("similarities", 2, 1)]
    check(functools.partial(run, program), [2, 0, 3], [0, 0, 1], [1, 2, 1])


EXAMPLE = [("dense", 0, 0), ("softmax", 1, 0), ("centre", 2, 0), ("loop", [("product", 3, 1)], 3), ("noise", 4, 0)]


def test_without_rules_everything_is_gathered_and_still_exact():
    assert len(check(functools.partial(run, EXAMPLE), [3, 2]).gathers) == 2  # a result, and the input's gradient
    with mock.patch.dict(RULES, clear=True):
        simulation = check(functools.partial(run, EXAMPLE), [3, 2], [0, 4])
    assert set(simulation.collectives) == {"AllGather"}


@pytest.mark.parametrize(
    ("op", "signature", "function"),
    [
        ("Softmax", "... -> ...", lambda x: tf.nn.softmax(tf.transpose(x))),
        ("Cumsum", "... -> ...", tf.cumsum),
        ("Max", "bC -> C", lambda x: tf.reduce_max(x, 0)),
    ],
)
def test_a_wrong_rule_fails_the_check(op, signature, function):
    check(function, [3, 2])
    wrong = mock.patch.dict(RULES, {op: lambda node: parse(node, signature, combine="sum")})
    with wrong, pytest.raises(AssertionError, match="Not equal"):
        check(function, [3, 2])


def test_a_nonlinear_op_on_partial_sums_fails_the_check():
    def function(x):
        return tf.nn.relu(tf.reduce_sum(x, 0)) + tf.reduce_sum(x * x, 0)

    with (
        mock.patch.object(partial_sums, "_LINEAR_IN_FIRST", {"Relu"}),
        pytest.raises(AssertionError, match="Not equal"),
    ):
        check(function, [3, 2])


def test_shapes_that_depend_on_data():
    def function(x):
        kept = tf.boolean_mask(x, x[:, 0] > 0)
        values, places = tf.unique(tf.cast(x[:, 1] * 2, tf.int32))
        first = x[: tf.size(values)]
        found = [kept @ w(4, 2), tf.where(x > 1), values, places, tf.reduce_sum(first), tf.repeat(x, places, 0)]
        return found + gradient(lambda x: tf.boolean_mask(x, x[:, 0] > 0) ** 2, x)

    check(function, [3, 2], [0, 1], [4, 0])


def test_ops_across_rows():
    def function(x):
        picked = [x[0], x[-1], x[1:], x[:-1], x[::-1], x[::2], tf.roll(x, 1, 0), tf.sort(x, 0), tf.argmax(x, 0)]
        reshaped = [tf.reshape(x, [4, -1]), tf.reshape(x, [2, -1, 2]), tf.squeeze(x[:, :1]), tf.reduce_prod(x, 0)]
        return [*picked, *reshaped, tf.gather(x, tf.argsort(x[:, 0])), tf.pad(x, [[1, 0], [0, 0]], "SYMMETRIC")]

    check(function, [1, 3], [0, 1])


def test_strings_ragged_and_sparse_tensors():
    def function(x):
        words = tf.strings.split(tf.strings.reduce_join(tf.strings.as_string(x, 1), 1, separator=" "))
        ragged = tf.RaggedTensor.from_tensor(x, tf.reduce_sum(tf.cast(x > 0, tf.int32), 1))
        sparse = tf.sparse.from_dense(tf.nn.relu(x))
        return words.to_tensor(), tf.reduce_sum(ragged, 1), tf.sparse.sparse_dense_matmul(sparse, w(4, 2))

    check(function, [2, 3], [0, 1])


def test_seeded_random_ops_with_state_follow_one_device():
    def function(x):
        shape = tf.shape(x)
        random = [tf.random.uniform(shape, seed=1), tf.random.normal(shape, seed=2), tf.random.normal([3], seed=3)]
        integers = tf.random.uniform(shape, 0, 9, tf.int32, seed=4)
        return (
            x + random[0],
            x * random[1],
            random[2],
            x + tf.random.truncated_normal(shape, seed=5),
            x * tf.cast(integers, x.dtype),
        )

    assert set(check(function, [2, 3], [0, 1], [3, 3]).gathers) == {"the step's result"}


def test_unseeded_random_ops_do_not_let_replicas_drift():
    total = tf.Variable(tf.zeros(4))

    def function(x):
        noise = tf.random.normal(tf.shape(x))
        others = tf.random.shuffle(x)[0] + tf.random.gamma([4], 1.0) + tf.random.uniform([4])
        total.assign_add(others + tf.cast(tf.random.categorical(x, 4)[0], tf.float32))
        return x + noise

    tf.random.set_seed(None)
    simulation, zeros = Simulation(function, [rows(5, 4)]), np.zeros((6, 4), "float32")
    first, second = simulation([zeros], [2, 2, 2]), simulation([zeros], [2, 2, 2])
    for own in first[1:]:
        tf.nest.map_structure(np.testing.assert_array_equal, own, first[0])
    assert len(np.unique([first[0][0], second[0][0]])) == 48


def test_a_python_call_runs_once_on_the_global_batch():
    seen = []

    def function(x):
        return x + tf.numpy_function(lambda x: (seen.append(len(x)), x.max(0))[1], [x], tf.float32)

    results = Simulation(function, [rows(5, 4)])([rows(5, 4)], [1, 0, 4])
    assert seen == [5]
    assert_close(results[2][0], rows(5, 4) + rows(5, 4).max(0), 1e-6)


def _list_of_two_placements(x):
    array = tf.TensorArray(tf.float32, 2, infer_shape=False).write(0, x).write(1, tf.transpose(x))
    return array.read(0), array.read(1)


def _list_that_is_joined(x):
    return tf.TensorArray(tf.float32, 2).write(0, x).write(1, 2 * x).concat()


def _list_whose_elements_grow(x):
    def step(index, x, array):
        return index + 1, tf.concat([x, x[:1]], 0), array.write(index, x)

    first = 0, x, tf.TensorArray(tf.float32, 2, infer_shape=False).write(1, x)
    shapes = tuple(map(tf.TensorShape, [[], [None, 4], None]))
    return tf.while_loop(lambda index, *_: index < 2, step, first, shapes)[2].read(1)


@pytest.mark.parametrize("function", [_list_of_two_placements, _list_that_is_joined, _list_whose_elements_grow])
def test_a_list_that_cannot_stay_sharded_runs_replicated(function):
    with mock.patch.object(partitioner, "_linked_by_containers", wraps=partitioner._linked_by_containers) as stuck:
        check(function, [3, 2], [0, 4])
    assert stuck.called or function is not _list_that_is_joined


def test_a_loop_over_the_rows():
    def function(x):
        return tf.map_fn(tf.nn.softmax, x), tf.scan(tf.add, x), *gradient(lambda x: tf.map_fn(tf.exp, x), x)

    check(function, [1, 3], [2, 0])


def _loop_without_a_limit(x):
    return tf.while_loop(lambda turn, _: turn < 3, lambda turn, x: (turn + 1, tf.tanh(x @ w(3, 3)) * x), (0, x))[1]


def _loop_that_widens(x):
    def widen(turn, x):
        return turn + 1, tf.concat([x, tf.tanh(x[:, :1]) * x[:, -1:]], 1)

    shapes = tf.TensorShape([]), tf.TensorShape([None, None])
    return tf.while_loop(lambda turn, _: turn < 2, widen, (0, x), shapes, maximum_iterations=2)[1][:, :4]


def _branch(x):
    return tf.cond(tf.reduce_sum(x) > -99, lambda: tf.tanh(x @ w(3, 3)) * x + x[:, :1], lambda: x)


@pytest.mark.parametrize("function", [_loop_without_a_limit, _loop_that_widens, _branch])
def test_xla_leaves_out_what_it_cannot_compile(function):
    arrays = [rows(5, 3)]
    Simulation(lambda x: gradient(function, x), arrays, 2, xla="model", autograph=False).check(arrays, [3, 2])


def _flat(x):
    return tf.reshape(x, [-1])


def test_lengths_that_are_only_equal_at_run_time_gather_nothing():
    def function(x, y):
        labels = tf.cast(_flat(y) > 0, tf.int32)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, _flat(x)[:, None] * w(2))
        grads = gradient(lambda x, y: _flat(x) * _flat(y), x, y)
        return [tf.reduce_sum(each * each) for each in [loss, *grads]]

    simulation = Simulation(function, [rows(5, 3)] * 2, 2, shapes=[[None, None]] * 2, autograph=False)
    assert simulation.gathers == []
    for counts, length in ([2, 3], 3), ([0, 1], 1), ([1, 0], 5):
        simulation.check([rows(sum(counts), length), rows(sum(counts), length) + 1], counts)


@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (lambda x, y: _flat(x) * _flat(y), (1, 3)),
        (lambda x, y: tf.add_n([_flat(x), _flat(y)]), (2, 3)),
        (lambda x, y: tf.ensure_shape(x, [3, None]), (1, 1)),
        (lambda x, y: tf.concat([x, tf.ones([3, 1])], 1), (1, 1)),
    ],
)
def test_lengths_that_only_fit_in_the_shards_fail_as_on_one_device(function, lengths):
    arrays = [rows(2, length) for length in lengths]
    simulation = Simulation(lambda x, y: tf.reduce_sum(function(x, y)), arrays, 2, shapes=[[None, None]] * 2)
    with pytest.raises(tf.errors.InvalidArgumentError):
        simulation.one_device(*arrays)
    # A failure would break the collectives that other tests share.
    replica = emit.Replica(mock.Mock(rank=0, size=1))
    shards = [*(tf.constant(each[:1]) for each in arrays), tf.constant([[1, 1]])]
    step = simulation.partitioned.step
    function = tf.function(lambda *shards: emit.emit(step, shards, replica, "step"), autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="lengths_must_match"):
        function.get_concrete_function(*(tf.TensorSpec(each.shape, each.dtype) for each in step.params))(*shards)


def test_rows_of_a_table_are_summed_or_gathered_by_size():
    def function(table, x):
        return table.scatter_add(tf.IndexedSlices(x, tf.cast(abs(x[:, 0]) * 2, tf.int32)))[0]

    for length, collective in (10, "AllReduce"), (100_000, "AllGather"):
        simulation = check(functools.partial(function, tf.Variable(tf.zeros([length, 4]))), [2, 3])
        assert set(simulation.collectives) == {collective}


def test_a_variable_that_is_only_added_to_sends_nothing():
    total, reset = tf.Variable(tf.ones(4)), tf.Variable(1.0)

    def function(x):
        total.assign_add(2 * tf.reduce_sum(x, 0) + 1)
        reset.assign(tf.reduce_sum(x) * reset**2)
        return []

    simulation = check(function, [2, 3], [0, 1], keeps_partial=True)
    assert [id(each) for each in simulation.partitioned.partial] == [id(total.handle)]


def test_weight_gradients_keep_pace_with_the_backward_pass():
    weights = [tf.Variable(rows(64, 64) / 8) for _ in range(4)]

    def function(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(functools.reduce(lambda x, weight: tf.tanh(x @ weight), weights, x))
        return tape.gradient(loss, weights)

    def products_in_a_row(simulation):
        before = ordering.predecessors(simulation.partitioned.lowered("off").nodes)
        of_weights = {node for node in before if node.type == "MatMul" and node.attr("transpose_a")}
        return max(ordering.heights(before, of_weights).values())

    arrays = [rows(5000, 64)]
    paced = Simulation(function, arrays, 2, autograph=False)
    paced.check(arrays, [2000, 3000])
    assert products_in_a_row(paced) == 4
    assert products_in_a_row(Simulation(function, arrays, 2, autograph=False, shares_process=False)) == 1


def test_the_factors_of_a_length_have_an_order_that_no_address_decides():
    """Workers must build one graph, so that their collectives line up."""

    def order():
        first, second = (lengths.length_of(lengths.Symbol(Value(tf.float32), axis, is_axis=True)) for axis in (0, 1))
        factors = [lengths.LocalRows(first), lengths.LocalRows(second), lengths.Derived("max", first, second)]
        return [factors.index(each) for each in lengths.unknowns([math.prod(map(lengths.length_of, factors))])]

    assert len({tuple(order()) for _ in range(50)}) == 1
