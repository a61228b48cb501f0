"""Sharded weights, on simulated replicas. tests/programs/promises/weight_shards.py has the checks in real jobs."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers
from keras_cases import CASES, ROWS
from random_graphs import programs, run
from rule_cases import w
from simulated import Simulation

import tfpar
from tfpar.checkpoints import files
from tfpar.cli.main import main
from tfpar.compiler.analysis import costs
from tfpar.compiler.weight_sharding import fsdp_schedule, initial_values
from tfpar.compiler.weight_sharding.plan import Strategy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = np.random.default_rng(0).integers(-16, 17, (5, 4)).astype("float32") / 8


def sent(simulation, kind):
    return [each.bytes for each in costs.list_costs(simulation.partitioned.step) if each.kind == kind]


@pytest.mark.slow
@settings(max_examples=5, phases=[Phase.generate])
@given(programs(depth=1), st.sampled_from([Strategy.TENSOR_PARALLEL, Strategy.FSDP]), st.integers(0, 1))
def test_random_graphs_with_a_sharded_weight(program, strategy, axis):
    weights = tf.Variable(w(4, 4) / 2)

    def step(x):
        *results, gradient = run(program, x, weights.read_value())
        weights.assign_sub(gradient / (1 + tf.norm(gradient)))
        return results

    simulation = Simulation(step, [X], autograph=False, strategy=strategy, axis=axis)
    assert simulation.partitioned.axes
    simulation.check([X], [2, 0, 3], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("optimizers/Lamb, with an embedding", {"strategy": Strategy.TENSOR_PARALLEL}),
        ("optimizers/momentum, with an embedding", {"strategy": Strategy.FSDP, "axis": 1}),
        ("optimizers/mixed_float16", {"strategy": Strategy.TENSOR_PARALLEL, "micro_batch_rows": 2}),
        ("optimizers/gradient_accumulation_steps", {"strategy": Strategy.FSDP, "recompute": True}),
    ],
)
def test_optimizers_update_shards(name, options):
    step = CASES[name]()
    simulation = step.partitioned(**options)
    assert len(simulation.partitioned.axes) > len(step.model.trainable_weights) - 2
    simulation.check(step.arrays, [ROWS - 2, 0, 2], 1e-4 if step.model.compute_dtype == "float32" else 2e-2)


def test_a_head_never_gathers_its_logits():
    kernel = tf.Variable(np.tile(np.round(8 * w(4, 50)) / 8, 20))  # scores that tie exactly
    labels = np.int32([3, 999, 0, 400, 53])

    def step(x, y):
        logits, smoothed = x @ kernel, 0.9 * tf.one_hot(y, 1000) + 1e-4
        return [
            *(tf.reduce_sum(tf.sin(each), 1) for each in (tf.nn.softmax(logits), tf.nn.log_softmax(logits) / 99)),
            *(tf.argmax(logits, 1), tf.argmin(logits, -1, tf.int32), tf.math.in_top_k(y, logits, 500)),
            tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits),
            tf.nn.softmax_cross_entropy_with_logits(smoothed, logits),
        ]

    simulation = Simulation(step, [X, labels], autograph=False, strategy=Strategy.TENSOR_PARALLEL)
    assert list(simulation.partitioned.axes.values()) == [1]
    assert max(sent(simulation, "gather") + sent(simulation, "sum")) <= X.nbytes
    simulation.check([X, labels], [1, 4, 0])


@pytest.mark.parametrize("rows", [2, 20_000])
def test_only_the_used_rows_of_a_table_travel(rows):
    table, picks = tf.Variable(w(rows, 4)), np.int32([1, 0, 1, rows - 1, rows // 2])

    def step(picks, x):
        found = tf.gather(table, picks)
        table.scatter_sub(tf.IndexedSlices(found * x, picks))
        table.assign_add(tf.math.unsorted_segment_sum(x, picks - 1, rows))  # which skips a negative index
        return found

    simulation = Simulation(step, [picks, X], autograph=False, strategy=Strategy.TENSOR_PARALLEL)
    assert max(sent(simulation, "gather") + sent(simulation, "sum")) <= X.nbytes
    simulation.check([picks, X], [1, 4, 0])
    for wrong in -1, rows:
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            Simulation(lambda picks: tf.gather(table, picks), [picks], 2, strategy=Strategy.TENSOR_PARALLEL)(
                [picks * 0 + wrong], [2, 3]
            )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [Strategy.FSDP, Strategy.AUTO])
@pytest.mark.parametrize(
    ("rows", "width", "is_gathered"), [(19, 4, True), (20, 4, False), (200_000, 4, False), (19, 80_000, False)]
)
def test_a_table_is_gathered_only_if_its_lookup_saves_little(strategy, rows, width, is_gathered):
    table, picks = tf.Variable(w(rows, width)), np.int32([1, 0, 1, rows - 1, rows // 2])
    x = np.tile(X, width // 4)

    def step(picks, x):
        found = tf.gather(table, picks)
        table.scatter_sub(tf.IndexedSlices(found * x, picks))
        return found

    simulation = Simulation(step, [picks, x], autograph=False, strategy=strategy, axis=0)
    assert simulation.partitioned.axes and (max(sent(simulation, "gather")) == 4 * rows * width) == is_gathered
    simulation.check([picks, x], [1, 4, 0])


def test_a_weight_with_fewer_rows_than_replicas():
    step = CASES["losses/MeanSquaredError"]()
    step.model = keras.Sequential(
        [keras.Input(step.arrays[0].shape[1:]), layers.Dense(2, "relu"), layers.Dense(step.arrays[1].shape[-1])]
    )
    step.model.compile("adam", "mse")
    simulation = step.partitioned(strategy=Strategy.TENSOR_PARALLEL)
    simulation.check(step.arrays, [ROWS - 2, 0, 2], 1e-4)


def test_a_variable_that_an_op_without_a_rule_uses_stays_replicated():
    known, other = tf.Variable(w(4, 4)), tf.Variable(w(4, 4))

    def step(x):
        other[0].assign(tf.reduce_sum(x @ known, 0))
        return x @ other

    simulation = Simulation(step, [X], autograph=False, strategy=Strategy.FSDP)
    assert list(simulation.partitioned.axes) == [id(known.handle)]
    simulation.check([X], [1, 4, 0])


def test_all_holds_few_gathered_weights_at_a_time(monkeypatch):
    kernels = [tf.Variable(w(32, 32) / 5) for _ in range(12)]
    size, x = 4 * 32 * 32, np.tile(X, 8)
    monkeypatch.setattr(fsdp_schedule, "_BUCKET_BYTES", size)

    def step(x):
        with tf.GradientTape() as tape:
            for kernel in kernels:
                x = tf.tanh(x @ kernel)
        for kernel, gradient in zip(kernels, tape.gradient(x, kernels), strict=True):
            kernel.assign_sub(gradient)
        return 0.0

    kept, dropped = (
        Simulation(step, [x], autograph=False, strategy=Strategy.FSDP, regathers=each) for each in (False, True)
    )
    assert sum(sent(kept, "gather")) == sum(sent(kept, "sum")) == 12 * size and "AllReduce" not in kept.collectives
    dropped_peak, kept_peak = (costs.peak_bytes(each.partitioned.step, 3) for each in (dropped, kept))
    assert dropped_peak < 9 * size < 12 * size < kept_peak
    gathers = [node for node in dropped.partitioned.step.nodes if node.type == "AllGather"]
    assert len(gathers) == 23 and all(len(node.inputs) > 1 for node in gathers[1:])  # each waits for its turn
    dropped.check([x], [1, 4, 0], 1e-4)


def lora_step(depth):
    kernels = [tf.Variable(w(32, 32) / 5) for _ in range(depth)]
    factors = [(tf.Variable(w(32, 2) / 5), tf.Variable(w(2, 32) / 5)) for _ in kernels]

    def step(x):
        with tf.GradientTape() as tape:
            for kernel, (a, b) in zip(kernels, factors, strict=True):
                x = tf.tanh(x @ (kernel + a @ b))
        for factor, gradient in zip(*map(tf.nest.flatten, (factors, tape.gradient(x, factors))), strict=True):
            factor.assign_sub(gradient / 9)
        return 0.0

    return step


def test_lora_sends_its_factors_gradients_and_not_the_kernels():
    simulation = Simulation(lora_step(2), [np.tile(X, 8)], autograph=False)
    assert sum(sent(simulation, "sum")) == 4 * 4 * 2 * 32
    simulation.check([np.tile(X, 8)], [1, 4, 0], 1e-4)


def test_all_holds_few_gathered_weights_at_a_time_with_lora(monkeypatch):
    size, x = 4 * 32 * 32, np.tile(X, 8)
    monkeypatch.setattr(fsdp_schedule, "_BUCKET_BYTES", 2 * size)
    simulation = Simulation(lora_step(8), [x], autograph=False, strategy=Strategy.FSDP, regathers=True)
    order = [node.type for node in simulation.partitioned.step.nodes if node.type in ("AllGather", "Tanh")]
    assert order.index("Tanh") <= 2  # the first layer does not wait for the weights of all
    simulation.check([x], [1, 4, 0], 1e-4)


@pytest.mark.parametrize("name", ["glorot_uniform", "he_normal", "ones", "orthogonal"])
def test_initial_values_by_rows(name):
    initializer, shape = keras.initializers.get(name), tf.TensorShape([11, 103])
    rows = initial_values.by_rows(lambda: initializer(shape), shape, 0, lambda _, value: [value])
    assert (rows is None) == (name == "orthogonal")
    for start, stop in [(0, 3), (3, 4), (5, 11)] if rows else []:
        np.testing.assert_array_equal(rows(start, stop), initializer(shape)[start:stop])


@given(st.integers(1, 9), st.integers(0, 1), st.integers(1, 4), st.integers(0, 9), st.integers(0, 9))
def test_saved_shards_are_read_by_any_rows(tmp_path_factory, rows, axis, workers, start, stop):
    folder, array = files.Folder(tmp_path_factory.mktemp("shards")), np.arange(rows * 700.0).reshape(rows, 700)
    name = folder.new_shards()
    for rank, shard in enumerate(np.array_split(array, workers, axis)):
        files.write(folder.path / name / f"{rank}.zip", {"parts": {0: [shard]}})
    assert folder.newest() is None
    folder.add({"engine": {"variables": [None], "parts": {"folder": name, "workers": workers, "axes": {0: axis}}}})
    np.testing.assert_array_equal(folder.newest()["engine"]["variables"][0][start:stop], array[start:stop])


def test_a_checkpoint_that_lacks_a_shard_is_skipped(tmp_path):
    folder = files.Folder(tmp_path)
    for number in range(5):
        folder.new_shards()  # as a job leaves it that was killed while it wrote
        name = folder.new_shards()
        files.write(tmp_path / name / "0.zip", {"parts": {0: [np.full(1, number)]}})
        folder.add({"engine": {"variables": [None], "parts": {"folder": name, "workers": 1, "axes": {0: 0}}}})
    assert len(list(tmp_path.glob("*.parts"))) == files.KEEP
    (tmp_path / name / "0.zip").unlink()
    with pytest.warns(UserWarning, match="is damaged"):
        assert np.asarray(folder.newest()["engine"]["variables"][0]) == [3]


def classifier():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(16), layers.Flatten(name="flat"), layers.Dense(50_000, name="head")]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def test_explain_names_the_cheapest_choice_that_fits(tmp_path, capsys, monkeypatch):
    model, size = classifier(), 4 * 17 * 50_000
    with_runtime = tfpar.explain(model, X, np.zeros(5), 5, replicas=4, device="8MB")
    assert with_runtime.cheapest is None and all(each.memory > each.runtime > 1e8 for each in with_runtime.choices)
    assert not any(each.runtime for each in tfpar.explain(model, X, np.zeros(5), 5, device="A100").choices)
    monkeypatch.setattr(costs, "host_bytes", lambda graph: 0)
    explained = tfpar.explain(model, X, np.zeros(5), 5, replicas=4, device="8MB")
    plain, optimizer, head, everything = explained.choices
    assert (plain.shard, optimizer.shard, head.shard, everything.shard) == (None, "optimizer", ["head"], "all")
    assert plain.optimizer == pytest.approx(2 * size, 0.01) and head.optimizer == pytest.approx(size / 2, 0.01)
    assert plain.sent == pytest.approx(1.5 * size, 0.01) and optimizer.sent == pytest.approx(plain.sent, 0.01)
    assert head.sent < 5000 and explained.cheapest is head and not model.optimizer.built
    assert "fits a device of 8.0 MB is shard=['head']" in str(explained) and "tfpar.sharded()" in str(explained)
    model.save(tmp_path / "model.keras")
    assert main(["explain", str(tmp_path / "model.keras"), "--shard", "head", "--device", "1MB", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["gathered_bytes"] < 5000 and not any(each["is_cheapest"] for each in printed["choices"])


def test_a_transformer_block_needs_one_all_reduce_for_each_pair():
    inputs = keras.Input((16, 64))
    x = layers.LayerNormalization()(inputs + layers.MultiHeadAttention(4, 16, name="heads")(inputs, inputs))
    model = keras.Model(inputs, x + layers.Dense(64, name="down")(layers.Dense(256, "gelu", name="up")(x)))
    model.compile("sgd", "mse")
    rows = np.ones((32, 16, 64), "float32")
    explained = tfpar.explain(model, rows, rows, 32, replicas=4, shard=["heads", "up", "down"])
    forward = {(each.kind, each.layer): each.bytes for each in explained.entries if each.phase == "forward"}
    assert [size for (kind, _), size in forward.items() if kind == "sum"] == [rows.nbytes] * 2
    assert explained.gathered_bytes == 4 * rows.nbytes and explained.summed_bytes < 3.1 * rows.nbytes


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        (["haed"], "no such layer. The nearest: head"),
        (["flat"], "have no weights"),
        ("head", r"for a layer of that name, \['head'\]"),
        (True, 'Pass "optimizer", "all", or a list'),
    ],
)
def test_a_wrong_shard_is_refused(shard, message):
    with pytest.raises(ValueError, match=message):
        tfpar.fit(classifier(), X, np.zeros(5), verbose=0, shard=shard)


def test_a_named_layers_metric_stays_replicated():
    class Counting(layers.Dense):
        def __init__(self):
            super().__init__(5000, name="counting")
            self.hits = keras.metrics.TruePositives(np.linspace(0, 1, 5000).tolist())

        def call(self, x):
            self.hits.update_state(x > 0, tf.sigmoid(x))
            return super().call(x)

    model = keras.Sequential([keras.Input((4,)), Counting()])
    model.compile("sgd", "mse")
    named = tfpar.explain(model, X, X[:, :1], 5, shard=["counting"]).choices[2]
    assert named.weights == pytest.approx(4 * (5 * 5000 / 2 + 5000), abs=100)


def test_load_refuses_what_is_no_model(tmp_path):
    with pytest.raises(FileNotFoundError, match="Every worker needs the file"):
        tfpar.load(tmp_path / "model.keras")
    (tmp_path / "model.keras").write_text("cut off")
    with pytest.raises(ValueError, match=r"not a whole \.keras file"):
        tfpar.load(tmp_path / "model.keras", shard=True)
