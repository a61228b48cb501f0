"""Each private name of Keras and TensorFlow still does what tfpar relies on."""

import contextlib
import graphlib
import re
import zipfile
from pathlib import Path

import grimp
import keras
import numpy as np
import pytest
import tensorflow as tf
from parity import dense, table

import tfpar
from tfpar import _private
from tfpar.runtime.tracing import hooks

PACKAGE = Path(tfpar.__file__).parent


def test_private_imports_are_in_one_package():
    pattern = re.compile(r"keras\.src|tensorflow\.python|tf\.__internal__")
    assert {path.parent.name for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text())} == {"_private"}


def test_imports_make_no_circle():
    """`.importlinter` has the order of the packages."""
    graph = grimp.build_graph("tfpar", exclude_type_checking_imports=True, cache_dir=None)
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    assert set(imports) == set(graphlib.TopologicalSorter(imports).static_order())


def test_no_module_imports_anothers_underscore_members():
    pattern = re.compile(r"^from tfpar\.\S+ import .*\b_[a-z]", re.MULTILINE)
    assert [path.name for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text())] == []


def test_callbacks_keep_their_counters():
    callbacks = (
        keras.callbacks.ModelCheckpoint("x.keras"),
        keras.callbacks.SwapEMAWeights(),
        keras.callbacks.TensorBoard(),
    )
    assert set(_private.CALLBACK_COUNTERS) <= {name for callback in callbacks for name in vars(callback)}


def test_runtime_and_cluster():
    tf.ones(1)
    assert _private.runtime_has_started() and _private.has_looked_for_devices()
    assert not _private.op_determinism_enabled()
    scope, cancel = _private.cancellation_scope()
    function = tf.function(lambda: tf.raw_ops.QueueDequeueV2(handle=queue.queue_ref, component_types=[tf.int32]))
    queue = tf.queue.FIFOQueue(1, [tf.int32])
    cancel()
    with scope, pytest.raises(tf.errors.CancelledError):
        function()
    for call in lambda: _private.post_notice("key", "text"), lambda: _private.await_notice("key"):
        with pytest.raises(tf.errors.OpError, match="oordination"):  # there is no cluster here
            call()


def test_a_strategy_can_be_hidden():
    def look():
        with _private.outside_strategy():
            hidden = not tf.distribute.has_strategy()
        return hidden and tf.distribute.has_strategy()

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


def test_a_function_can_be_kept_from_inlining():
    assert _private.never_inlined(lambda: tf.ones(1)).get_concrete_function().function_def.attr["_noinline"].b


def test_an_input_can_be_replaced():
    @tf.function
    def negated(x):
        result = -x
        _private.replace_input(result.op, 0, 2 * x)
        return result

    assert negated(tf.constant(3)) == -6


def test_an_op_can_be_moved():
    with tf.Graph().as_default():
        _private.move((constant := tf.constant(1)).op, "/device:CPU:1")
    assert constant.device == "/device:CPU:1"


def test_side_effects_can_be_freed_from_their_order():
    def awaited_by_second_check(scope):
        @tf.function
        def checks():
            tf.raw_ops.Assert(condition=True, data=[0], name="first")
            with scope():
                tf.raw_ops.Assert(condition=True, data=[0], name="second")

        return [op.name for op in checks.get_concrete_function().graph.get_operation_by_name("second").control_inputs]

    assert awaited_by_second_check(contextlib.nullcontext) == ["first"]
    assert awaited_by_second_check(_private.independent_of_other_replicas) == []


def test_ops_can_be_made_and_called_functions_read():
    @tf.function
    def negated(x):
        types = {"T": tf.compat.v1.AttrValue(type=tf.int32.as_datatype_enum)}
        return _private.create_op(tf.compat.v1.get_default_graph(), "Neg", [x], [tf.int32], types, "own").outputs[0]

    outer = tf.function(lambda: negated(tf.constant(2))).get_concrete_function()
    (call,) = (op for op in outer.graph.get_operations() if op.type == "PartitionedCall")
    assert outer() == -2
    assert _private.function_graph(outer.graph, call.get_attr("f").name).get_operation_by_name("own").type == "Neg"


def test_draws_without_a_seed_use_the_global_generator():
    before = _private.global_seed_generator().state.numpy()
    keras.random.normal([1])
    assert _private.global_seed_generator().state.numpy().tolist() != before.tolist()


def test_training_state():
    model = dense(metrics=["mae"])
    model.train_on_batch(*table())
    assert _private.logs_as_list(model, {"mae": 1, "loss": 2}) == [2, 1]
    assert _private.restored_epoch(model) is None
    assert not _private.profiles_batches(keras.callbacks.TensorBoard())


def test_which_shapes_keras_shows_a_step():
    model, x, rows = keras.Sequential([keras.Input((1,)), keras.layers.Identity()]), np.ones((3, 1)), []
    model.compile(loss=lambda y, output: rows.append(y.shape[0]) or output)
    model.evaluate(x, x, 2, verbose=0)
    assert rows[0] == (None if _private.STEPS_SEE_DECLARED_SHAPES else 2)


def test_an_optimizer_tells_what_it_trains():
    optimizer, variable = keras.optimizers.SGD(), tf.Variable(1.0)
    optimizer.build([variable])
    assert _private.trained_by([optimizer, keras.optimizers.SGD()]) == [variable]


def test_seeds_names_and_table_defaults_can_be_read():
    keras.utils.set_random_seed(3)
    tf.random.set_seed(4)
    before = _private.name_counts()["dense"]
    keras.layers.Dense(1)
    assert _private.global_seeds() == (3, 4) and _private.name_counts()["dense"] == before + 1
    assert _private.table_default(tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 7)) == 7


def test_what_a_copy_of_a_model_must_renew():
    """test_pickling.py shows that there is no more, and test_moving_over.py tests `close_cluster`."""
    model = dense()
    model.optimizer.build(model.trainable_weights)
    assert set(_private.TRACED_ATTRIBUTES) <= set(vars(model.layers[0]))
    assert _private.variable_key(model.weights[0].value) in model.optimizer._trainable_variables_indices
    functional = keras.Model(model.inputs, model.outputs)
    before = functional._nodes, functional._tracker.stored_ids
    for each in functional, functional._tracker:
        _private.renew_ids(each)
    after = functional._nodes, functional._tracker.stored_ids
    assert before == after and before[0] is not after[0] and before[1] is not after[1]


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
    assert "buffer_size" in _private.dataset_settings(shuffled)
    calling = tf.function(lambda: tf.numpy_function(lambda: 0, [], tf.int64)).get_concrete_function()
    assert [each() for each in _private.python_calls(calling.graph)] == [0]
    assert _private.mapped_function(mapped)(tf.constant(4, tf.int64)) == {"twice": 8}


def test_sources_and_joins_can_be_inspected():
    held = tf.data.Dataset.from_tensor_slices([3, 4])
    assert _private.dataset_tensors(held)[0].numpy().tolist() == [3, 4] and _private.dataset_behind(held) is None
    (names,) = _private.dataset_inputs(_private.dataset_behind(tf.data.TFRecordDataset(["a.tfrecord"])))
    assert _private.dataset_tensors(names)[0].numpy().tolist() == [b"a.tfrecord"]
    assert _private.dataset_padding(held.map(tf.range).padded_batch(2, 9, 7))[1] == 7
    (restructured,) = _private.dataset_inputs(held.batch(2).unbatch())
    assert len(list(_private.restructured_like(restructured, *_private.dataset_inputs(restructured)))) == 1
    assert _private.zipped_like(tf.data.Dataset.zip({"a": held}), [names]).element_spec["a"].dtype == tf.string


def test_fit_hands_evaluate_its_cached_data():
    class Watching(keras.Sequential):
        def evaluate(self, **arguments):
            assert arguments[_private.CACHED_VALIDATION_FLAG] and getattr(self, _private.CACHED_VALIDATION_DATA)
            return {"batches": _private.keras_validation_iterator(self, **arguments).num_batches}

    model, x = Watching([keras.layers.Dense(1)]), np.ones((4, 1))
    model.compile("sgd", "mse", run_eagerly=True)
    assert model.fit(x, x, 2, validation_data=(x, x), verbose=0).history["val_batches"] == [2]


def test_a_variable_without_a_value_and_a_guarded_one():
    class Guarded(_private.GuardedVariable):
        def before_tracing(self):
            raise PermissionError

        def eager_value(self):
            return tf.constant([3.0, 4.0])

    variable = _private.variable_without_value(shape=[2], dtype=tf.float32)
    assert type(variable) is type(tf.Variable(0.0)) and not variable.is_initialized()
    variable.assign([1, 2])
    variable.__class__ = Guarded
    for read in Guarded.value, lambda v: v + 0, lambda v: v[:], lambda v: tf.raw_ops.Abs(x=v), tf.identity:
        assert read(variable).numpy().tolist() == np.asarray(variable).tolist() == [3, 4]
        with pytest.raises(PermissionError):
            tf.function(read, autograph=False)(variable)
    with tf.GradientTape() as tape:
        square = variable * variable
    assert tape.gradient(square, variable).numpy().tolist() == [6, 8]


def test_keras_tells_a_new_variables_owner_and_shape_and_why_it_calls_a_layer():
    seen = []

    def note(create, **arguments):
        seen.extend([_private.variable_owner(), _private.initial_shape(arguments["initial_value"])])
        return create(**arguments)

    with tf.variable_creator_scope(note):
        metric = keras.metrics.Sum()
    keras.layers.Lambda(lambda x: seen.append(_private.is_finding_shapes()) or x)(keras.Input((1,)))
    assert seen == [metric, [], True] and not _private.is_finding_shapes()


def test_a_model_is_loaded_in_two_halves_and_its_arrays_by_rows(tmp_path):
    def save(store):
        assert _private.is_file_store(store) and not _private.is_file_store({})
        _private.new_dataset(store, "0", [2, 3], np.dtype("float32"))[1:] = 7
        store["1"] = np.ones(3)

    model, seen = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)]), []
    model.layers[0].save_own_variables = save
    model.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        loaded = _private.model_from_config(archive.read("config.json"), None, True, True)
        _private.load_weights(loaded, archive, None)
        loaded.layers[0].load_own_variables = lambda store: seen.append(_private.stored_dataset(store, "0")[1])
        _private.load_weights(loaded, archive, None)
    np.testing.assert_equal([*loaded.get_weights(), *seen], [[[0] * 3, [7] * 3], np.ones(3), [7] * 3])


def test_ops_on_constants_are_evaluated_while_tracing():
    with tf.Graph().as_default():
        assert _private.evaluated(tf.cumsum(tf.constant([1, 2]))).tolist() == [1, 3]
        assert _private.evaluated(tf.compat.v1.placeholder(tf.int32) + 1) is None


def test_keras_einsum_can_be_wrapped():
    with hooks.with_one_einsum():
        traced = tf.function(lambda x: keras.ops.einsum("abc,cd->abd", x, x[0])).get_concrete_function(tf.ones([2] * 3))
    assert "Einsum" in {op.type for op in traced.graph.get_operations()}


def test_vectorized_map_takes_more_converters():
    def lower(op):
        return [(tf.strings.lower(op.stacked_input(0)), True)]

    def lowered():
        return tf.vectorized_map(tf.strings.lower, tf.constant(["A", "B"]), fallback_to_while_loop=False)

    with _private.converting({"StringLower": lower}):
        assert lowered().numpy().tolist() == [b"a", b"b"]
    with pytest.raises(ValueError, match="No pfor vectorization"):
        lowered()
