"""What travels between a launched function's caller and its workers arrives as it was."""

import gc
import os
import pickle
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras_cases import CASES
from parity import dense, table

import tfpar
from tfpar.launching import calls, pickling

pytestmark = pytest.mark.filterwarnings("ignore")


def copied(value):
    packed = pickling.pack(value)
    assert packed.left_behind == []
    return pickling.unpack(packed.data)


def assert_train_alike(model, copy, batch):
    np.testing.assert_equal(*(keras.tree.map_structure(np.asarray, each.train_step(batch)) for each in (model, copy)))
    for first, second in zip(*([*each.variables, *each.optimizer.variables] for each in (model, copy)), strict=True):
        assert first is not second
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    "name",
    [name for name in CASES if not name.startswith("applications/")]
    if os.environ.get("FULL")
    else [
        "layers/LSTM, with dropout, masked, any length",
        "layers/MultiHeadAttention, masked, any length",
        "preprocessing/RandomHue",
        "preprocessing/StringLookup",
        "preprocessing/TextVectorization, int",
        "metrics/AUC, masked",
        "metrics/FalseNegatives",
        "optimizers/use_ema",
        "optimizers/mixed_float16",
    ],
)
def test_a_copy_trains_on_as_the_model_does(name):
    step = CASES[name]()
    batch = tf.nest.map_structure(tf.constant, step.batch)
    step.model.train_step(batch)
    assert_train_alike(step.model, copied(step.model), batch)


def test_lookup_layers_go_on_adapting():
    adapted, fresh = keras.layers.TextVectorization(output_mode="tf_idf"), keras.layers.IntegerLookup()
    adapted.adapt(["a b", "b c"])
    first, second = copied((adapted, fresh))
    second.adapt([4, 4, 9])
    np.testing.assert_array_equal(first(["a c d"]), adapted(["a c d"]))
    assert second([4, 9, 1]).numpy().tolist() == [1, 2, 0]


def test_a_copy_can_be_exported(tmp_path):
    model, (x, y) = dense(), table()
    model.fit(x, y, verbose=0)
    copied(model).export(tmp_path, verbose=False)
    exported = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(exported.serve(x), model(x), atol=1e-6)


def test_a_model_that_keras_cannot_save():
    @tf.function
    def doubled_if_positive(x):
        return 2 * x if tf.reduce_sum(x) > 0 else x

    class Unusual(keras.Model):
        def __init__(self, squash):
            super().__init__()
            self.blocks = {"stack": [keras.layers.Dense(3), keras.layers.Lambda(lambda x: keras.ops.sin(x))]}
            self.squash, self.scale = squash, tf.Variable(2.0, trainable=False)

        def call(self, x):
            for layer in self.blocks["stack"]:
                x = self.latest = layer(x)
            self.add_loss(tf.reduce_mean(x))
            return self.squash(doubled_if_positive(x))[:, :1] * self.scale * self.later

    model, (x, y) = Unusual(lambda x: x / 3), table()
    model.later = 0.5
    model.build((None, 5))
    optimizer = keras.optimizers.AdamW(weight_decay=5.0)
    optimizer.exclude_from_weight_decay(model.trainable_weights[:1])
    model.compile(optimizer, lambda y, output: keras.ops.abs(y - output))
    history = model.fit(x, y, verbose=0)
    copy, copied_history = copied((model, history))
    assert copied_history.model is copy and copied_history.history == history.history
    assert_train_alike(model, copy, (tf.constant(x), tf.constant(y)))
    assert copy.fit(x, y, verbose=0, shuffle=False).history == model.fit(x, y, verbose=0, shuffle=False).history


def test_a_deep_model_keeps_nothing_that_is_valid_only_where_it_was_made(tmp_path):
    shared = keras.layers.Dense(5)
    output = start = keras.Input((5,))
    for _ in range(300):
        output = keras.layers.Identity()(output)
    model = keras.Model(start, shared(shared(output)))
    model.compile("adam", "mse", metrics=["mae"])
    model.optimizer.build(model.trainable_weights)
    copy = copied(model)
    stale = {str(id(each)) for each in (*model.layers, *model.weights, *model.optimizer.variables)}
    stale |= {each.value._unique_id for each in model.weights}
    for each in reachable(copy):
        if isinstance(each, dict | set):
            assert not stale & {part for key in each if isinstance(key, int | str) for part in str(key).split("_ib")}
    copy.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(table()[0]), model(table()[0]))


def reachable(root):
    seen, pending = {}, [root]
    while pending:
        each = pending.pop()
        if id(each) not in seen and (type(each) in (dict, list, set, tuple) or "keras" in type(each).__module__):
            seen[id(each)] = each
            pending += gc.get_referents(each)
    return seen.values()


def test_a_new_layer_does_not_get_the_name_of_one_that_has_arrived():
    keras.backend.clear_session(free_memory=False)
    data = pickling.pack(keras.layers.Dense(1)).data
    keras.backend.clear_session(free_memory=False)
    assert (pickling.unpack(data).name, keras.layers.Dense(1).name) == ("dense", "dense_1")


class Particular(OSError):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


@given(st.sampled_from([KeyError, SystemExit, FileNotFoundError, StopIteration]), st.lists(st.text() | st.integers()))
def test_an_exception_keeps_its_type_and_message(kind, arguments):
    for error in kind(*arguments[:3]), Particular(code=arguments), tf.errors.ResourceExhaustedError(None, None, "OOM"):
        copy = copied(error)
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tf.data.Dataset.range(3), "`value`, which is a tf.data.Dataset"),
        (lambda: tfpar.data.pipeline(table(), 4), "`value`, which is a tfpar.data.pipelines.pipeline.Pipeline"),
        (lambda: {"lock": threading.Lock()}, "`value`, which holds a _thread.lock"),
        (lambda: (each for each in ()), "`value`, which is a generator"),
        (lambda: tfpar.Loop(print, [dense()]), "`value`, which is a tfpar.training.loop.Loop"),
    ],
)
def test_what_cannot_be_sent_is_named(make, message):
    value = make()
    with pytest.raises(pickle.PicklingError, match=f"{message}.*Make it inside the function"):
        calls.pack(lambda: value, ())
    with pytest.raises(pickle.PicklingError, match=r"`args\[1\]`"):
        calls.pack(print, (0, value))
