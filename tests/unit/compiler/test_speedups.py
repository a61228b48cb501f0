"""Each rewrite for speed gives the result of the graph before it, and happens where it should."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, optimizers
from keras_cases import ROWS, Step
from simulated import Simulation

from tfpar.compiler.ir.graph import compiled_nodes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ALONE = {"replicas": 1, "shares_process": False}


def numbers(*shape):
    return np.random.RandomState(sum(shape)).randn(*shape).astype("float32")


def with_gradients(function, *weights):
    """The function's result, and the gradients of a loss in which every element counts differently."""

    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = function(x, *variables)
            loss = tf.reduce_sum(tf.sin(result))
        return result, tape.gradient(loss, [x, *variables])

    variables = [tf.Variable(each) for each in weights]
    return run


def check(function, x, counts=None, **options):
    counts = counts or [len(x)]
    simulation = Simulation(function, [x], len(counts), autograph=False, **options)
    simulation.check([x], counts, 1e-4)
    return simulation


def nodes(simulation, kind):
    return [node for node in simulation.partitioned.step.walk() if node.type == kind]


@pytest.mark.parametrize("counts", [[5], [5, 0], [2, 3]])
@pytest.mark.parametrize("shape", [(5, 3, 4), (5, 2, 3, 4)])
def test_a_product_with_one_matrix_is_flat(shape, counts):
    simulation = check(with_gradients(tf.matmul, numbers(4, 6)), numbers(*shape), counts)
    assert len(nodes(simulation, "FlatMatMulGrad")) == 1 and not nodes(simulation, "Sum")
    assert [node.attr("transpose_b") for node in nodes(simulation, "FlatMatMul")] == [False, True]
    assert not nodes(simulation, "BatchMatMulV2")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: tf.matmul(x, w, transpose_b=True),
        lambda x, w: tf.matmul(x, w, transpose_a=True),
        lambda x, w: tf.matmul(w, x),
        lambda x, w: tf.matmul(x, w[None]),
        lambda x, w: tf.transpose(tf.matmul(tf.transpose(x, [1, 0, 2]), w), [1, 0, 2]),
        lambda x, w: tf.reduce_sum(tf.matmul(x, x[:1] * w, transpose_a=True), 0),
        lambda x, w: tf.reduce_sum(tf.matmul(x, x * w, transpose_a=True), [0], keepdims=True),
        lambda x, w: tf.matmul(x[:, :0], w),
    ],
)
def test_other_products(function):
    check(with_gradients(function, numbers(4, 4)), numbers(5, 4, 4), [2, 3], shapes=[[None, None, 4]])


@settings(max_examples=12)
@given(st.lists(st.permutations(range(4)), min_size=3, max_size=3), st.booleans(), st.booleans())
def test_transposes_around_a_product(orders, adj_x, adj_y):
    def function(x):
        factors = tf.transpose(x, orders[0]), tf.transpose(x + 1, orders[1])
        return tf.transpose(tf.matmul(*factors, adjoint_a=adj_x, adjoint_b=adj_y), orders[2])

    simulation = check(function, numbers(3, 3, 3, 3))
    first, second, result = (tf.make_ndarray(n.inputs[1].node.attr("value")) for n in nodes(simulation, "Transpose"))
    assert first[-2] != 3 and second[-2] != 3 and result[-1] != 2


@pytest.mark.parametrize(
    ("cuts", "is_joined"),
    [
        ([np.s_[:, :, :2], np.s_[:, :, 2:4], np.s_[:, :, 4:]], True),
        ([np.s_[..., -2:], np.s_[..., :2], np.s_[..., 2:-2]], True),
        ([np.s_[:, 2:], np.s_[:, :2]], True),
        ([np.s_[..., :2], np.s_[..., 1:3], np.s_[..., 4:]], False),
        ([np.s_[..., :2], np.s_[..., 2:4]], False),
        ([np.s_[..., ::2], np.s_[..., 1::2]], False),
        ([np.s_[:, :2, :3], np.s_[:, 2:, 3:]], False),
    ],
)
def test_gradients_of_slices_that_cover_an_axis_are_joined(cuts, is_joined):
    def function(x):
        return sum((index + 1) * x[cut] for index, cut in enumerate(cuts))

    for counts in [5], [2, 3]:
        simulation = check(with_gradients(function), numbers(5, 4, 6), counts)
        assert counts != [5] or ("StridedSliceGrad" in simulation.op_types) != is_joined


@pytest.mark.parametrize("counts", [[4], [4, 0]])
@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, "VALID"), (3, 2, "SAME")])
def test_gradients_are_taken_before_pooling_spreads_them(size, stride, padding, counts):
    def function(x, kernel, bias):
        activations = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "VALID"), bias))
        return tf.nn.max_pool2d(activations, size, stride, padding)

    simulation = check(with_gradients(function, numbers(3, 3, 2, 4), numbers(4)), numbers(4, 9, 9, 2).round(), counts)
    assert [
        node.inputs[0].shape[1] < 7 for kind in ("ReluGrad", "BiasAddGrad") for node in nodes(simulation, kind)
    ] == [True] * 2


def test_activations_with_a_second_use_keep_their_gradient():
    def function(x, kernel, bias):
        activations = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias))
        return tf.nn.max_pool2d(activations, 2, 1, "SAME") + activations

    check(with_gradients(function, numbers(3, 3, 2, 4), numbers(4)), numbers(4, 5, 5, 2))


def test_scalars_are_read_once_between_writes():
    counter, other = tf.Variable(1.0), tf.Variable(2.0)

    def function(x):
        first = x * tf.exp(counter) + tf.exp(counter)
        other.assign_add(1)
        second = tf.exp(counter)
        tf.cond(x[0, 0] > -9, lambda: counter.assign_add(1), lambda: counter.assign_add(2))
        return first, second, tf.exp(counter)

    assert len(nodes(check(function, numbers(2, 3)), "Exp")) == 2


@pytest.mark.parametrize("passes", [0, 3])
@pytest.mark.parametrize("is_changed", [False, True])
def test_a_loop_reads_outside_what_it_does_not_change(is_changed, passes):
    def function(x, weight):
        def step(index, state):
            if is_changed:
                weight.assign(weight / 2)
            return index + 1, tf.tanh(state @ tf.transpose(weight))

        return tf.while_loop(lambda index, _: index < passes, step, (0, x))[1]

    simulation = check(with_gradients(function, numbers(3, 3)), numbers(2, 3))
    inside = [each.type for each in nodes(simulation, "While")[0].walk()]
    assert ("ReadVariableOp" in inside) == ("Transpose" in inside) == is_changed


def table_step(optimizer, rows=40_000):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(rows, 4), layers.Flatten()])
    model.compile(optimizer, "mse")
    optimizer.build(model.trainable_weights)
    return Step(model, (indices(0), numbers(ROWS, 12)), [[3], [12]])


def indices(seed):
    """With repeats, in a batch and between batches."""
    return np.random.RandomState(seed).randint(-5, 12, (ROWS, 3)).astype("int32") * 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "is_adam", "counts", "xla"),
    [
        (lambda: optimizers.Adam(0.1), True, [ROWS], "off"),
        (lambda: optimizers.AdamW(0.1, 0.2, clipvalue=0.01), True, [ROWS - 2, 0, 2], "model"),
        (lambda: optimizers.Adam(0.1, amsgrad=True), False, [ROWS], "optimizer"),
        (lambda: optimizers.Nadam(0.1), False, [3, 4], "off"),
        (lambda: optimizers.Lion(0.1), False, [ROWS], "off"),
    ],
)
def test_a_large_table_gets_no_dense_gradient(make, is_adam, counts, xla):
    step = table_step(make())
    simulation = step.partitioned(xla=xla, replicas=len(counts))
    assert "UnsortedSegmentSum" not in simulation.op_types
    assert ("ResourceApplyAdamDecay" in simulation.op_types) == is_adam
    assert len(simulation.gathers) == 2 * (len(counts) > 1)  # the rows and their indices
    for seed in range(3):  # later steps decay the moments of rows that they do not touch
        for everyones, wanted in simulation.pairs([indices(seed), step.arrays[1]], counts):
            for got in everyones:
                np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-6 * np.abs(wanted).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.SGD(0.1, 0.9),
        lambda: optimizers.RMSprop(0.1, momentum=0.5),
        lambda: optimizers.Adagrad(0.1),
        lambda: optimizers.Adadelta(0.1),
        lambda: optimizers.Adamax(0.1),
        lambda: optimizers.Lamb(0.1),
        lambda: optimizers.Adam(0.1, global_clipnorm=0.01, use_ema=True),
        lambda: optimizers.Adam(0.1, gradient_accumulation_steps=2),
        lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.1)),
    ],
)
def test_other_updates_of_a_large_table(make):
    step = table_step(make())
    simulation = step.partitioned(**ALONE)
    for seed in range(3):
        simulation.check([indices(seed), step.arrays[1]], [ROWS])


@pytest.mark.slow
@pytest.mark.parametrize(("make", "counts"), [(optimizers.Adagrad, [3, 4]), (optimizers.RMSprop, [ROWS])])
def test_an_optimizer_takes_the_roots_of_the_used_rows_only(make, counts):
    step = table_step(make(0.1))
    simulation = step.partitioned(replicas=len(counts))
    assert "If" not in simulation.op_types and [node.output.shape[0] for node in nodes(simulation, "Sqrt")] == [None]
    for seed in range(2):
        simulation.check([indices(seed), step.arrays[1]], counts)


def test_a_users_own_check_of_a_table_stays():
    table = tf.Variable(numbers(40_000, 4))

    def function(x):
        root = tf.sqrt(table + 1e-7)
        is_special = tf.reduce_any(tf.reduce_any(tf.equal(root, 0) | tf.math.is_nan(root), 1))
        return tf.cond(is_special, lambda: x, lambda: -x), tf.gather(tf.cast(1 - 2 * table > 0, tf.int32), [[3], [9]])

    simulation = check(function, numbers(3, 2))
    assert nodes(simulation, "If") and [node.output.shape for node in nodes(simulation, "Greater")] == [[2, 1, 4]]


@pytest.mark.parametrize("is_looked_at", [False, True])
def test_an_update_by_hand_drops_negative_indices_and_may_be_looked_at(is_looked_at):
    table, last = (tf.Variable(numbers(40_000, 4)) for _ in range(2))

    def function(x):
        total = tf.math.unsorted_segment_sum(x, tf.cast(x[:, 0] * 2, tf.int64), 40_000)
        last.assign(tf.exp(total))
        table.assign(tf.add_n([table * 0.5, total]))
        seen = tf.reduce_max(table) if is_looked_at else 1.0
        table.assign_sub(last * seen)
        return []

    assert ("UnsortedSegmentSum" in check(function, numbers(9, 4)).op_types) == is_looked_at


def test_small_gathers_travel_with_a_sum_and_keep_every_bit():
    def function(x):
        integers = tf.cast(x[:, 0] * 1e9, tf.int64) * 2**31 + 1, tf.cast(x[:, 1] * 1e9, tf.int32)
        return *integers, x * -0.0, tf.reduce_sum(x)

    x = np.tanh(numbers(5, 2))
    simulation = check(function, x, [2, 0, 3])
    assert simulation.collectives == ["AllReduce"] and len(simulation.gathers) == 3
    np.testing.assert_array_equal(np.signbit(simulation([x], [2, 0, 3])[0][2]), x > 0)


def test_elementwise_leaves_convolutions_and_large_products_to_their_libraries():
    def function(x, kernel, weight):
        images = tf.nn.gelu(tf.nn.conv2d(x, kernel, 1, "SAME"), approximate=True)
        return tf.nn.gelu(tf.reshape(images, [-1, 512]) @ weight, approximate=True)

    run = with_gradients(function, numbers(3, 3, 2, 8) / 4, numbers(512, 256) / 20)
    graph = check(run, numbers(64, 8, 8, 2), xla="elementwise").partitioned.lowered("elementwise")
    inside = {each.type for node in graph.nodes if node.type == "Compiled" for each in node.walk()}
    assert "Tanh" in inside and inside.isdisjoint({"Conv2D", "Conv2DBackpropFilter", "MatMul"})


def test_xla_leaves_out_what_the_data_gives_a_size():
    def function(x):
        chosen = tf.boolean_mask(x, x[:, 0] > 0)
        return tf.reduce_sum(tf.nn.gelu(tf.nn.gelu(chosen, approximate=True), approximate=True))

    graph = check(function, numbers(9, 4), xla="model").partitioned.lowered("model")
    assert [node.type for node in graph.nodes].count("Tanh") == 2


@pytest.mark.parametrize("xla", ["off", "model"])
def test_buckets_can_travel_during_the_backward_pass(xla):
    def function(x, *weights):
        for weight in weights:
            x = tf.nn.gelu(x @ weight, approximate=True)
        return tf.reduce_mean(x)

    def gradients(x):
        return run(x)[1][1:]

    run = with_gradients(function, *[numbers(400, 400) / 20] * 4)
    graph = check(gradients, numbers(6, 400), [4, 2], can_overlap=True, xla=xla).partitioned.lowered(xla)
    kinds = ({each.type for each in node.walk()} for node in graph.nodes)
    order = "".join("p" if "MatMul" in each else "s" * ("AllReduce" in each) for each in kinds)
    assert order.count("ps") >= 4, order  # products and sums take turns


@pytest.mark.parametrize("counts", [[4096], [4096, 0], [1000, 3096]])
@pytest.mark.parametrize(
    "total",
    [
        lambda x: tf.raw_ops.BiasAddGrad(out_backprop=x),
        lambda x: tf.math.unsorted_segment_sum(x, tf.zeros(tf.shape(x)[:1], tf.int32), 1)[0],
    ],
)
def test_a_long_sum_of_bfloat16_keeps_growing(total, counts):
    x = np.ones((4096, 3), "float32")
    simulation = Simulation(lambda x: total(tf.cast(x, tf.bfloat16)), [x], len(counts), autograph=False)
    np.testing.assert_allclose(np.asarray(simulation([x], counts), "float32"), 4096, rtol=2**-7)


@settings(max_examples=8)
@given(st.lists(st.integers(-2, 5), min_size=3, max_size=3), st.sampled_from([[5], [2, 3], [5, 0]]))
def test_a_slice_is_updated_as_xla_does_it(start, counts):
    def update(x):
        return keras.ops.slice_update(x, tf.constant(start), -x[:, :2, :])

    (node,) = nodes(check(update, numbers(5, 4, 3), counts), "UpdateSlice")
    assert len(counts) == 1 or node.output.is_sharded


@pytest.mark.parametrize("counts", [[5], [5, 0]])
def test_xla_updates_a_slice_at_any_start(counts):
    def step(i, x):
        return i + 1, keras.ops.slice_update(x, tf.stack([0, i, 0]), tf.sin(x[:, :1] + tf.cos(x[:, 1:2])))

    simulation = check(
        lambda x: tf.while_loop(lambda i, _: i < 3, step, (0, x))[1], numbers(5, 4, 3), counts, xla="model"
    )
    assert "XlaDynamicUpdateSlice" in {node.type for node in compiled_nodes(simulation.partitioned.lowered("model"))}


def test_an_update_of_some_rows_gets_the_global_batch():
    check(lambda x: keras.ops.slice_update(x, tf.constant([2, 0]), -x[:2]), numbers(5, 3), [2, 3])


CACHE_USES = {  # how a loop reads the parts of its cache, and whether that lets it be split
    "each part": (lambda cache: [cache[:, 1, ...], cache[:, 0]], True),
    "from the end": (lambda cache: [cache[:, -1], cache[:, 0]], False),
    "a part of a part": (lambda cache: [cache[:, 1, ::-1], cache[:, 0]], False),
    "another axis": (lambda cache: [cache[..., 1], cache[..., 0]], False),
    "as a whole too": (lambda cache: [cache[:, 1], tf.reduce_sum(cache, 1)], False),
}


@pytest.mark.parametrize("name", CACHE_USES)
@pytest.mark.parametrize("returns_cache", [False, True])
def test_a_loops_stacked_cache_is_split(name, returns_cache):
    read, is_split = CACHE_USES[name]

    def step(i, cache, total):
        first, second = read(cache)
        return i + 1, tf.stack([first + total, tf.sin(second)], 1), total + first * second

    def generate(x):
        return tf.while_loop(lambda i, *_: i < 3, step, (0, x, x[:, 0]))[1 if returns_cache else 2]

    (loop,) = nodes(check(generate, numbers(5, 2, 2), [2, 3]), "While")
    assert all(value.shape.rank != 3 for value in loop.inputs) == (is_split and not returns_cache)


@pytest.mark.parametrize("transposes", [False, True])
def test_a_tied_embedding_is_not_transposed_to_predict(transposes):
    table = tf.Variable(numbers(4, 4))
    product = check(
        lambda x: tf.matmul(x, tf.transpose(table), transpose_b=transposes), numbers(5, 4), returns="outputs"
    )
    assert not nodes(product, "Transpose")
