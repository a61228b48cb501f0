"""Each private name of Keras and TensorFlow still does what tfpar relies on."""

import inspect
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from parity import dense, table

import tfpar
from tfpar import _private

PACKAGE = Path(tfpar.__file__).parent
LAYERS = ["cli", "diagnostics", "training", "engine", "data", "backends", "cluster"]


def test_private_imports_are_in_one_module():
    pattern = re.compile(r"keras\.src|tensorflow\.python|tf\.__internal__")
    assert [path.name for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text())] == ["_private.py"]


def test_imports_point_down_the_layout():
    for index, layer in enumerate(LAYERS):
        for path in (PACKAGE / layer).glob("*.py"):
            imported = set(re.findall(r"^\s*(?:from|import) (?:tfpar\.)?(\w+)", path.read_text(), re.MULTILINE))
            assert not imported & {*LAYERS[:index], *(["tensorflow", "keras"] * (layer == "cluster"))}, path


@pytest.mark.parametrize(
    ("name", "caller"),
    [
        (_private.BATCH_NORM_MOMENTS, keras.layers.BatchNormalization.call),
        (_private.TOTAL_LOSS_OF_STOCK_STEP, keras.Model.train_step),
        (_private.ADDED_LOSS, keras.Model.compute_loss),
    ],
)
def test_keras_calls_the_hooked_method(name, caller):
    assert f"self.{name}(" in inspect.getsource(caller)


def test_callbacks_keep_their_counters():
    callbacks = (
        keras.callbacks.ModelCheckpoint("x.keras"),
        keras.callbacks.SwapEMAWeights(),
        keras.callbacks.TensorBoard(),
    )
    assert set(_private.CALLBACK_COUNTERS) <= {name for callback in callbacks for name in vars(callback)}


def test_runtime_and_cluster():
    tf.ones(1)
    assert _private.runtime_has_started() and not _private.op_determinism_enabled()
    scope, cancel = _private.cancellation_scope()
    function = tf.function(lambda: tf.raw_ops.QueueDequeueV2(handle=queue.queue_ref, component_types=[tf.int32]))
    queue = tf.queue.FIFOQueue(1, [tf.int32])
    cancel()
    with scope, pytest.raises(tf.errors.CancelledError):
        function()
    for call in lambda: _private.post_notice("key", "text"), lambda: _private.await_notice("key"):
        with pytest.raises(tf.errors.OpError, match="oordination"):  # there is no cluster here
            call()


def test_a_strategy_can_be_hidden_and_shown():
    def look():
        context = tf.distribute.get_replica_context()
        with _private.outside_strategy():
            hidden = not tf.distribute.has_strategy()
            with _private.inside_strategy(context):
                return hidden and tf.distribute.get_replica_context() is context

    assert tf.distribute.MirroredStrategy(["CPU:0"]).run(look)


def test_tracing():
    traces = []
    inner = tf.function(lambda: traces.append(1), jit_compile=True)
    for _ in range(2):
        with _private.fresh_traces():
            inner()
    assert len(traces) == 2 and _private.asks_for_xla(inner)

    def magnitude(x):
        traces.append(_private.create_eagerly(initial_value=1.0))
        return x if x > 0 else -x

    assert tf.function(_private.with_autograph(magnitude), autograph=False)(tf.constant(-2)) == 2
    assert len(traces) == 3


def test_an_input_can_be_replaced():
    @tf.function
    def negated(x):
        result = -x
        _private.replace_input(result.op, 0, 2 * x)
        return result

    assert negated(tf.constant(3)) == -6


def test_writes_are_told_from_reads():
    variable = tf.Variable(0)
    for use, writes in (variable.read_value, 0), (lambda: variable.assign_add(1), 1):
        graph = tf.function(lambda: tf.function(use)()).get_concrete_function().graph  # noqa: B023
        assert sum(len(_private.written_resources(op)) for op in graph.get_operations()) == writes


def test_storage_can_be_swapped():
    first, second = tf.Variable(1.0), tf.Variable(2.0)
    _private.set_storage(first, second.handle)
    assert first.assign_add(1.0) == second == 3.0


def test_masks_losses_and_seeds():
    layer = keras.layers.Embedding(3, 1, mask_zero=True, activity_regularizer="l2")
    output = layer(np.array([[1, 0]]))
    assert _private.keras_mask(output).numpy().tolist() == [[True, False]]
    _private.set_keras_mask(output, tf.constant([[False, True]]))
    assert keras.layers.GlobalAveragePooling1D()(output) == output[:, 1]
    assert layer.losses
    layer.__dict__.update(_private.attributes_for_replica(layer))
    assert not layer.losses
    generator = keras.random.SeedGenerator(1)
    _private.use_global_seed_generator(generator)
    keras.random.normal([1])
    assert _private.global_seed_generator() is generator and generator.state.numpy().tolist() != [1, 0]


def test_training_state():
    model = dense(optimizer=keras.optimizers.SGD(gradient_accumulation_steps=4), metrics=["mae"])
    model.train_on_batch(*table())
    calls, accumulators = _private.accumulation_state(model.optimizer)
    assert calls == 1 and np.any(accumulators[id(model.weights[0])])
    assert [*map(id, _private.optimized_variables(model.optimizer))] == [*map(id, model.weights)]
    assert _private.output_loss_trackers(model) == []
    assert _private.logs_as_list(model, {"mae": 1, "loss": 2}) == [2, 1]
    assert _private.restored_epoch(model) is None
    assert _private.wrapped_metric_function(keras.metrics.MeanMetricWrapper(max, key=1)) == (max, {"key": 1})
    assert not _private.profiles_batches(keras.callbacks.TensorBoard())


def test_datasets_can_be_inspected():
    shuffled = tf.data.Dataset.range(9).shuffle(5, seed=2)
    mapped = shuffled.map(lambda x: {"twice": 2 * x}, num_parallel_calls=2, deterministic=False)
    stages = [shuffled, mapped, mapped.batch(3), mapped.shard(2, 1), mapped.repeat(4)]
    assert [*map(_private.dataset_kind, stages)] == ["Shuffle", "ParallelMap", "Batch", "Shard", "Repeat"]
    expected = [
        {"buffer_size": 5, "seed2": 2, "reshuffle_each_iteration": True},
        {"num_parallel_calls": 2, "deterministic": "false"},
        {"batch_size": 3, "drop_remainder": False},
        {"index": 1},
        {"count": 4},
    ]
    for stage, arguments in zip(stages, expected, strict=True):
        assert {name: _private.dataset_argument(stage, name) for name in arguments} == arguments
    assert _private.dataset_inputs(mapped) == [shuffled] and len(_private.dataset_functions(mapped)) == 1
    assert _private.mapped_function(mapped)(tf.constant(4, tf.int64)) == {"twice": 8}
