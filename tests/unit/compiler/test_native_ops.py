"""Native kernels give what TensorFlow's do, for any shape, any number of threads and either width of vector."""

import collections
import functools
import math
import os

import numpy as np
import pytest
import random_graphs
import rule_cases
import tensorflow as tf
import xla_cases
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from keras_cases import CASES, ROWS
from rule_cases import Batch, call
from simulated import Simulation

from tfpar.compiler.analysis import costs
from tfpar.compiler.native import products, rules
from tfpar.compiler.native.machine import runtime
from tfpar.compiler.native.rules import convolutions

FULL = bool(os.environ.get("FULL"))
# LLVM splits vectors that are wider than this processor's, so the code for AVX-512 runs anywhere.
MACHINES = st.fixed_dictionaries({"threads": st.sampled_from([1, 2, 3, 64]), "lanes": st.sampled_from([8, 16])})
examples = settings(
    max_examples=200 if FULL else 12, phases=[Phase.explicit, Phase.generate]
)  # shrinking takes minutes
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True, scope="module")
def without_large_teams():
    """The thread that runs the op then does the tasks of all 64."""
    with pytest.MonkeyPatch.context() as patch:
        team = runtime.team
        patch.setattr(runtime, "team", lambda number, threads, folder: threads < 64 and team(number, threads, folder))
        yield


def numbers(*shape):
    return np.random.RandomState(sum(shape)).randn(*shape).astype("float32")


def gradient(function, *sources):
    with tf.GradientTape() as tape:
        tape.watch(sources)
        total = tf.tanh(function(*sources) / 2)
    return [tf.convert_to_tensor(each) for each in tape.gradient(total, sources)]


def alone(function, arrays, native=None):
    return Simulation(function, arrays, 1, rows=(), autograph=False, native=native or {}, shares_process=False)


def check(function, arrays, native=None, tolerance=1e-5):
    """All of it must be kernels."""
    simulation = alone(function, arrays, native)
    simulation.check(arrays, [1], tolerance)
    assert costs.computing_ops(simulation.native_graphs[0]) == 0
    return simulation


def differing(function, arrays, tolerance, native):
    """The keys of `function`'s dict whose values differ."""
    owners = []

    def flat(*tensors):
        found = {name: tf.nest.flatten(each) for name, each in function(*tensors).items()}
        owners[:] = [name for name, own in found.items() for _ in own]
        return [each for own in found.values() for each in own]

    def is_close(first, second):
        if first.shape != second.shape or first.dtype.kind not in "fcV":
            return np.array_equal(first, second)
        return np.allclose(first.astype(np.complex128), second.astype(np.complex128), tolerance, tolerance, True)

    pairs = alone(flat, arrays, native).pairs(arrays, [1])
    return {
        name
        for name, ((got,), wanted) in zip(owners, pairs, strict=False)
        if not is_close(np.asarray(got), np.asarray(wanted))
    }


def _batch_norm(b):
    return gradient(lambda x: call("FusedBatchNormV3", x, b.p[0, :3], b.x[0, :3], [], [])[0], b.image)


def _random(b):
    seed = tf.stack([b.i[0, 0], b.i[1, 0] - 9])
    shapes, counter = ([1], [7, 3], [130, 5]), tf.constant([2**64 - 3, 5], tf.uint64) + tf.cast(b.i[0, :2], tf.uint64)
    carried = call("StatelessRandomUniformV2", [50], counter[:1], counter, 1)
    return [carried, *(tf.random.stateless_uniform(shape, seed) for shape in shapes)]


def _with_lists(b):
    def run(x):
        return tf.while_loop(lambda n, _: n < 3, lambda n, x: (n + 1, tf.tanh(x) * b.p), (0, x))[1]

    return gradient(run, b.x)


MORE = {
    "Depthwise": lambda b: gradient(
        lambda *x: tf.nn.depthwise_conv2d(*x, [1] * 4, "SAME"), b.image, b.m[:2, :2, :3, None]
    ),
    "BatchNorm": _batch_norm,
    "Random": _random,
    "Lists": _with_lists,
    "Views": lambda b: [b.m[::-2, None, ..., 1:][:, 0, -1], tf.ensure_shape(b.x, [None, 4]), tf.ones_like(b.x)],
    "Select": lambda b: [call("Select", each > 0, b.x, b.p) for each in (b.x, b.x[:, 0], b.x[0, 0])],
    "Gather": lambda b: [tf.gather(b.m, b.i, axis=axis, batch_dims=1) for axis in (1, 2)] + [tf.gather(b.m, 2, axis=1)],
    "Pow": lambda b: [b.x**3, b.p[0, 0] ** b.p[0, 1]],
    "Modulo": lambda b: [(b.i - 2) % 3, (b.i - 2) // 3],
    "Flags": lambda b: [call(op, b.x > 0, b.p > 0.5) for op in ("LogicalAnd", "LogicalOr")] + [~(b.x > 0)],
    "Einsum": lambda b: [tf.einsum(each, b.m, b.m[::-1]) for each in ("bij,bkj->kbi", "...ij,...jk->...ik", "abc,dbc")],
}
# Only tfpar's own passes make these, and the Keras steps below have them.
FROM_PASSES = {"Shape", "ShapeN", "Rank", "TouchedRows", "ResourceApplyAdamDecay", "FlatBiasAddGrad"}


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [8, 16] if FULL else [8])
def test_each_rule_gives_what_tensorflows_kernel_does(monkeypatch, lanes):
    def counted(name, function, *arguments):
        outputs = function(*arguments)
        used[name] += 1
        return outputs

    def on_batch(cases, *tensors):
        return {name: case(Batch(*tensors, text=None)) for name, case in cases.items()}

    used, native = collections.Counter(), {"lanes": lanes}
    for name, rule in rules.RULES.items():
        monkeypatch.setitem(rules.RULES, name, rule._replace(function=functools.partial(counted, name, rule.function)))
    xla_cases.variables()
    cases = {name: case for name, case in xla_cases.CASES.items() if name.split("/")[0] in rules.RULES}
    lists = xla_cases.WITH_LISTS | {"TensorListLength": rule_cases.CONTAINERS["TensorListLength"]}
    lists.pop("TensorListElementShape")
    wrong = differing(functools.partial(on_batch, cases | MORE | lists), xla_cases.batch_arrays(), 2e-5, native)
    for dtype in [tf.float32, tf.int32, *[tf.float64, tf.int64, tf.uint8] * FULL]:
        found = differing(xla_cases.on_grid, xla_cases.grid_arrays(dtype), 2e-6 * dtype.is_floating, native)
        wrong |= {f"{name}, {dtype.name}" for name in found}
    assert wrong == set()
    assert set(rules.RULES) - set(used) - FROM_PASSES == set()


FUNCTIONS = {
    "Exp": (math.exp, -87, 88),
    "Expm1": (math.expm1, -20, 20),
    "Log": (math.log, 1e-30, 1e30),
    "Log1p": (math.log1p, -0.999, 1e9),
    "Tanh": (math.tanh, -12, 12),
    "Sigmoid": (lambda x: 1 / (1 + math.exp(-x)), -80, 80),
    "Erf": (math.erf, -6, 6),
    "Erfc": (math.erfc, -6, 3),
}


@pytest.mark.parametrize("op", FUNCTIONS)
def test_an_elementary_function_is_right_to_a_few_roundings(op):
    exact, low, high = FUNCTIONS[op]
    small = np.geomspace(1e-20, 1e20, 2000)
    x = np.concatenate([np.linspace(low, high, 5000), small, -small]).astype("float32")
    x = x[(x >= low) & (x <= high)]
    ((got,),) = alone(lambda x: call(op, x), [x])([x], [1])
    np.testing.assert_allclose(got, list(map(exact, x.tolist())), rtol=1.5e-6 if op == "Erfc" else 6e-7)


LENGTHS = st.sampled_from([1, 2, 3, 5, 8, 13, 16, 17, 33, 64, 130, 300])


@examples
@given(LENGTHS, LENGTHS, LENGTHS, st.sampled_from([(), (1,), (3,), (2, 3)]), st.booleans(), st.booleans(), MACHINES)
def test_products(rows, terms, columns, batch, flips, is_shared, native):
    def function(a, b):
        return gradient(lambda a, b: tf.matmul(a, b, transpose_b=flips) * 0.5, a, b), tf.matmul(a, b, transpose_b=flips)

    b = numbers(*batch * (not is_shared), *[terms, columns][:: -1 if flips else 1])
    check(function, [numbers(*batch, rows, terms) / terms**0.5, b], native, 1e-4)


@pytest.mark.parametrize("shape", [(600, 1100, 520), (8, 1024, 700), (3000, 128, 24), (40, 75, 130)])
def test_products_that_take_several_blocks(shape):
    rows, terms, columns = shape
    arrays = [numbers(rows, terms) / terms**0.5, numbers(terms, columns)]
    check(lambda a, b: [a @ b, gradient(tf.matmul, a, b)], arrays, tolerance=1e-4)


@examples
@given(st.lists(LENGTHS, min_size=2, max_size=4), LENGTHS, st.sampled_from([1, 5, 70]), MACHINES)
@example([9, 300], 5, 1, {})
def test_a_weight_that_serves_several_batches(lengths, terms, columns, native):
    def function(weight, *batches):
        return gradient(lambda w: tf.add_n([tf.reduce_mean(tf.tanh(each @ w)) for each in batches]), weight)

    check(function, [numbers(terms, columns) / terms, *(numbers(each, terms) for each in lengths)], native)


@examples
@given(*[st.sampled_from([7, 48, 50, 130])] * 3, st.sampled_from([(), (2,)]), st.booleans(), st.booleans())
def test_products_in_bfloat16_are_those_of_the_rounded_factors(rows, terms, columns, batch, flips_a, flips_b):
    """Processors that have the instruction multiply pairs."""

    def product(a, b):
        a, b = (tf.cast(each, tf.bfloat16) for each in (a, b))
        wide = tf.matmul(tf.cast(a, tf.float32), tf.cast(b, tf.float32), flips_a, flips_b)
        return tf.cast(tf.matmul(a, b, flips_a, flips_b), tf.float32), wide

    a = numbers(*batch, *[rows, terms][:: -1 if flips_a else 1])
    arrays = [a, numbers(*batch, *[terms, columns][:: -1 if flips_b else 1])]
    ((narrow, wide),) = alone(product, arrays)(arrays, [1])
    np.testing.assert_allclose(narrow, wide, atol=1e-4)


def test_bfloat16_crosses_the_border_to_tensorflow_bit_for_bit():
    def function(x, seed):
        narrow = tf.cast(x, tf.bfloat16)
        drawn = tf.random.stateless_uniform([33], seed, dtype=tf.bfloat16)
        return narrow, tf.cast(tf.roll(narrow, 1, 0), tf.float32), drawn, tf.constant([0.1, 3], tf.bfloat16) * 2

    ties = (1 + np.arange(9) / 256).tolist()
    arrays = [np.float32([*ties, *numbers(40), np.inf, -np.inf, np.nan, 3.4e38, -0.0]), np.int32([4, 5])]
    for (got,), wanted in alone(function, arrays).pairs(arrays, [1]):
        np.testing.assert_array_equal(got.astype("float32"), wanted.astype("float32"), strict=True)


@examples
@given(st.lists(LENGTHS.filter(lambda n: n < 100), min_size=1, max_size=4), st.randoms(), MACHINES)
def test_reductions_of_any_view(shape, random, native):
    order, axes = random.sample(range(len(shape)), len(shape)), [n for n in range(len(shape)) if random.random() < 0.5]
    key = tuple(slice(None, None, random.choice([1, 1, 2, -1])) for _ in shape)

    def function(x):
        view = tf.transpose(x[key], order)
        sums = [reduce(view * view, axes, keepdims=True) for reduce in (tf.reduce_mean, tf.reduce_max)]
        return view - sums[0], sums[1], tf.reduce_any(view > 2, axes), tf.argmin(view, -1), tf.reshape(view, [-1])

    check(
        function, [numbers(*shape[: 4 if math.prod(shape) < 1e6 else 2], *[1] * 2 * (math.prod(shape) >= 1e6))], native
    )


SIDES, WINDOWS = st.tuples(*[st.integers(1, 11)] * 2), st.tuples(*[st.integers(1, 4)] * 2)
PADDINGS = st.sampled_from(["SAME", "VALID"])


def with_gradients(function):
    return lambda *inputs: [function(*inputs), gradient(function, *inputs)]


def images(sides, window, channels, dilation=1):
    return numbers(3, *(side + (taps - 1) * dilation for side, taps in zip(sides, window, strict=True)), channels)


@examples
@given(SIDES, WINDOWS, st.integers(1, 3), st.booleans(), PADDINGS, st.sampled_from([0, 1]), LENGTHS, MACHINES)
def test_convolutions(sides, window, step, dilates, padding, method, filters, native):
    stride, dilation = (1, step) if dilates else (step, 1)
    x = images(sides, window if padding == "VALID" else (1, 1), 5, dilation)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolutions, "_method", lambda *_: method)
        function = functools.partial(tf.nn.conv2d, strides=stride, padding=padding, dilations=dilation)
        check(with_gradients(function), [x, numbers(*window, 5, filters) / 9], native, 1e-4)


@examples
@given(SIDES, st.sampled_from(["SAME", "VALID", [[0, 0], [2, 0], [1, 2], [0, 0]]]), st.sampled_from([2, 4]), MACHINES)
def test_winograds_convolutions(sides, padding, tile, native):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolutions, "_method", lambda *_: tile)
        x = images(sides, (3, 3) if padding == "VALID" else (1, 1), 9)
        function = functools.partial(tf.nn.conv2d, strides=1, padding=padding)
        check(with_gradients(function), [x, numbers(3, 3, 9, 20) / 9], native, 5e-5)


def test_a_background_of_zeros_passes_no_gradient_through_a_relu():
    def function(x, kernel, bias):
        with tf.GradientTape() as tape:
            tape.watch(bias)
            loss = tf.reduce_sum(tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME") + bias))
        return tape.gradient(loss, bias)

    x = np.pad(numbers(8, 7, 7, 64), [(0, 0), (5, 4), (3, 6), (0, 0)])
    check(function, [x, numbers(3, 3, 64, 64), np.zeros(64, "float32")], tolerance=5e-3)


@examples
@given(SIDES, WINDOWS, st.integers(1, 3), PADDINGS, LENGTHS.filter(lambda n: n < 100), MACHINES)
def test_depthwise_convolutions_and_pooling(sides, window, stride, padding, channels, native):
    def function(x, kernel):
        pools = (
            functools.partial(f, ksize=window, strides=stride, padding=padding)
            for f in (tf.nn.max_pool2d, tf.nn.avg_pool2d)
        )
        depthwise = functools.partial(tf.nn.depthwise_conv2d, strides=[1, stride, stride, 1], padding=padding)
        return [with_gradients(depthwise)(x, kernel), *(with_gradients(pool)(tf.round(x)) for pool in pools)]

    x = images(sides, window if padding == "VALID" else (1, 1), channels)
    check(function, [x, numbers(*window, channels, 1)], native, 1e-4)


@pytest.mark.parametrize(
    ("part", "is_precomputed"),
    [
        (lambda rows: rows, True),
        (lambda rows: rows[:, 2], True),
        (lambda rows: rows[::-2, 1], True),
        (lambda rows: tf.reshape(rows, [-1, 6]), True),
        (lambda rows: rows[:, :, 0], False),
        (lambda rows: rows[..., ::-1], False),
        (lambda rows: tf.reshape(tf.reshape(rows, [-1])[3:-3], [-1, 6]), False),
        (tf.tanh, False),
    ],
)
@pytest.mark.parametrize("lanes", [8, 16])
def test_a_product_of_gathered_rows_is_gathered_from_that_of_the_table(monkeypatch, part, is_precomputed, lanes):
    def function(ids):
        rows = part(tf.gather(table, ids))
        return rows @ weights, rows @ weights + tf.exp(rows) @ other + rows @ other

    table, weights, other = (tf.Variable(numbers(*shape) / n) for n, shape in enumerate([(9, 6), (6, 21), (6, 21)], 1))
    found, real = [], products._looked_up
    monkeypatch.setattr(products, "_looked_up", lambda *given: found.append(real(*given)) or found[-1])
    check(function, [np.random.RandomState(0).randint(0, 9, (5, 6))], {"lanes": lanes})
    assert any(found) == is_precomputed


@pytest.mark.slow
@examples
@given(random_graphs.programs(), st.sampled_from([[6], [3, 1, 2]]), MACHINES)
def test_random_programs(program, counts, native):
    x = numbers(6, 4)
    function = functools.partial(random_graphs.run, program)
    Simulation(function, [x], len(counts), autograph=False, native=native).check([x], counts, 2e-4)


SAMPLE = [
    "layers/GRU",
    "layers/LSTM, with dropout, masked, any length",
    "layers/MultiHeadAttention, masked, any length",
    "layers/BatchNormalization",
    "metrics/AUC, masked",
]
LEFT_OUT = "applications", "layers/Conv2D, in groups"  # Keras gives the second to XLA, and such a step gets no kernels


@pytest.mark.slow
@pytest.mark.parametrize("name", [each for each in CASES if not each.startswith(LEFT_OUT)] if FULL else SAMPLE)
def test_a_keras_step(name):
    step = CASES[name]()
    counts = [[ROWS], [ROWS - 3, 1, 2]][len(name) % 2]
    tolerance = 3e-2 if "float16" in name else 1e-4
    step.partitioned(replicas=len(counts), native={}).check(step.arrays, counts, tolerance)
