"""A step sees the lengths that Keras would show it, and has one trace wherever that is the same graph."""

import contextlib
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops
from keras_cases import CASES
from parity import BATCH, dense, table

import tfpar
from tfpar.compiler.analysis.equivalence import Comparison
from tfpar.options import Options
from tfpar.runtime import compile_cache
from tfpar.runtime.tracing import hooks
from tfpar.runtime.tracing.batch_types import BatchTypes, shapes_of
from tfpar.runtime.tracing.trace import StepSpec
from tfpar.runtime.tracing.trace_cache import TraceCache

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LENGTHS = st.lists(st.integers(1, 3), min_size=2, max_size=2).map(tuple)


@given(st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=6))
def test_the_shapes_shown_are_those_of_tensorflows_own_dispatch(batches):
    @tf.function(reduce_retracing=True, autograph=False)
    def shown(batch):
        return tf.constant(repr(shapes_of(batch)))

    types, spec = BatchTypes(relaxes=True), (tf.TensorSpec(None),) * 2
    for shapes in batches:
        types.note(spec, own := types.shown(spec, shapes))
        assert repr(own) == shown(tuple(map(tf.zeros, shapes))).numpy().decode()


def is_same_graph(function):
    exact, general = (
        tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([rows, 3])) for rows in (4, None)
    )
    return Comparison(exact).matches(general)


def in_a_loop(x, change):
    return tf.while_loop(lambda i, _: i < 5, lambda i, h: (i + 1, change(i, h)), (0, x))[1]


TOTAL = tf.Variable(0.0)
ALIKE = {
    "a length from either source": lambda x: x / ops.cast(ops.shape(x)[0], "float32"),
    "a reshape": lambda x: tf.reshape(x, [x.shape[0] or -1, 3, 1]),
    "zeros": lambda x: tf.concat([x, ops.zeros((ops.shape(x)[0], 2))], 1),
    "a branch that the length decides": lambda x: tf.cond(tf.shape(x)[0] > 2, lambda: x * 2, lambda: x),
    "an assertion that holds": lambda x: [tf.debugging.assert_equal(tf.shape(x), tf.shape(x + 1)), x][1],
}
UNLIKE = {
    "a slice": lambda x: tf.concat([x, -x], 0)[: x.shape[0]],
    "a default": lambda x: x / (x.shape[0] or 1),
    "a static value": lambda x: x * 2 if tf.get_static_value(tf.shape(x)) is None else x,
    "the type of a length": lambda x: x * 2 if isinstance(ops.shape(x)[0], int) else x,
    "another axis": lambda x: tf.reduce_sum(x @ tf.transpose(x), int(x.shape.is_fully_defined())),
    "another order": lambda x: tf.transpose(x @ tf.transpose(x * x), [1, 0] if x.shape[0] else [0, 1]),
    "a late pass of a loop": lambda x: in_a_loop(x, lambda i, h: tf.where(i < (x.shape[0] or 9), h * 2, h)),
    "a loop's length": lambda x: tf.while_loop(lambda i, _: i < (x.shape[0] or 3), lambda i, h: (i + 1, h * 2), (0, x)),
    "one branch": lambda x: tf.cond(x[0, 0] > 0, lambda: x, lambda: x + (x.shape[0] or 0)),
    "a variable": lambda x: [TOTAL.assign_add(x.shape[0] or 0.0), x][1],
    "what a read comes after": lambda x: [TOTAL + 0, TOTAL.assign_add(1.0), TOTAL + 0][2 * bool(x.shape[0])],
    "a Python call": lambda x: tf.numpy_function(lambda each: each[: x.shape[0]], [x], tf.float32),
    "a gradient": lambda x: tf.gradients(tf.custom_gradient(lambda h: (h, lambda g: g / (h.shape[0] or 1)))(x), x),
}


@pytest.mark.parametrize("name", ALIKE)
def test_other_spellings_of_a_length_are_the_same_graph(name):
    assert is_same_graph(ALIKE[name])


@pytest.mark.parametrize("name", UNLIKE)
def test_a_use_of_the_static_length_is_found(name):
    assert not is_same_graph(UNLIKE[name])


@pytest.mark.parametrize(
    "name",
    [
        "layers/LayerNormalization",
        "layers/MultiHeadAttention, masked, any length",
        "layers/LSTM, masked, any length",
        "optimizers/mixed_float16, with an embedding",
    ],
)
def test_keras_own_steps_have_one_trace(name):
    step = CASES[name]()
    exact = tf.nest.map_structure(lambda each: tf.TensorSpec.from_tensor(tf.constant(each)), step.batch)
    general = tf.nest.map_structure(lambda each: tf.TensorSpec([None, *each.shape[1:]], each.dtype), exact)
    step_spec = StepSpec(step.model.train_step, (step.model,), Options(), "logs", BatchTypes(relaxes=True))
    traces = TraceCache(step_spec, replicas=2, is_on_cpu=True)
    assert traces.choose(general, shapes_of(exact)).spec == general
    assert traces.serves_all(general)


def test_a_trace_that_fails_leaves_nothing_built():
    class Fussy(layers.Layer):
        def call(self, x):
            if x.shape[0] is None:
                self.spare = keras.random.SeedGenerator(1)
                raise KeyError("unknown length")
            return x

        def compute_output_shape(self, shape):
            return shape

    model = dense(fussy := Fussy())
    before = len(model.variables)
    tfpar.fit(model, *table(), BATCH, verbose=0)
    assert not hasattr(fussy, "spare") and len(model.variables) == before
    assert int(model.optimizer.iterations.numpy()) == 3


def test_a_loop_refuses_to_average_other_names():
    with pytest.raises(ValueError, match="other names for batches of another shape"):
        tfpar.Loop(lambda x: {f"of {x.shape[0]}": tf.reduce_mean(x)}).run(np.ones((5, 1), "float32"), 3)


def of_many_lengths(lengths):
    rows = [(np.sin(np.arange(4 * n * 3, dtype="float32")).reshape(4, n, 3), np.ones(4, "float32")) for n in lengths]
    spec = tf.TensorSpec([None, None, 3]), tf.TensorSpec([None])
    return tf.data.Dataset.from_generator(lambda: rows, output_signature=spec)


def attending():
    keras.utils.set_random_seed(1)
    x = keras.Input((None, 3))
    return keras.Model(x, layers.Dense(1)(ops.mean(layers.MultiHeadAttention(2, 2)(x, x), 1)))


def attention_step(model):
    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(batch[0])[:, 0] - batch[1]) ** 2)
        for weight, gradient in zip(model.weights, tape.gradient(loss, model.weights), strict=True):
            weight.assign_sub(gradient / 9)
        return {"loss": loss}

    return step


@pytest.mark.slow
def test_a_loop_with_attention_compiles_once_for_many_lengths():
    model, oracle, data = attending(), attending(), of_many_lengths(range(2, 9))
    with mock.patch.object(compile_cache, "DistributedStep", wraps=compile_cache.DistributedStep) as compiled:
        tfpar.Loop(attention_step(model), model).run(data)
    for batch in data:
        attention_step(oracle)(batch)
    assert compiled.call_count == 1
    for got, wanted in zip(model.get_weights(), oracle.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_checkpoint_of_keras_own_einsum_has_the_same_step(tmp_path):
    rows = [*of_many_lengths([2, 3])]
    data = tf.data.Dataset.from_tensors(rows[0]).concatenate(tf.data.Dataset.from_tensors(rows[1]))

    def run(scale=1):
        step = attention_step(model := attending())
        return tfpar.Loop(lambda batch: {"loss": step(batch)["loss"] * scale}, model, checkpoint_dir=tmp_path).run(data)

    with mock.patch.object(hooks, "with_one_einsum", contextlib.nullcontext):
        first = run()
    assert run() == first
    with pytest.raises(ValueError, match="other ops or constants"):
        run(scale=2)


@pytest.mark.slow
def test_xla_compiles_only_the_first_lengths_and_those_that_recur(monkeypatch):
    monkeypatch.setattr(compile_cache, "_STEPS_BEFORE_XLA", 2)
    model, oracle, data = attending(), attending(), of_many_lengths([2, 3, 4, 5, 2, 5, 5, 6])
    model.compile("sgd", "mse", jit_compile=True), oracle.compile("sgd", "mse", jit_compile=False)
    settings, program_for = [], compile_cache.CompileCache.for_next_batch

    def noting(*args, **kwargs):
        settings.append((found := program_for(*args, **kwargs)).config.xla)
        return found

    monkeypatch.setattr(compile_cache.CompileCache, "for_next_batch", noting)
    tfpar.fit(model, data, verbose=0), oracle.fit(data, verbose=0)
    assert [each == "model" for each in settings] == [True, True, True, False, True, False, True, False]
    for got, wanted in zip(model.get_weights(), oracle.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
