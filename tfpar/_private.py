"""Every private name of Keras and TensorFlow that tfpar uses, each with its reason.

tests/unit/project/test_private.py exercises each one, so an upgrade that moves a name fails there first.
"""

import collections
import contextlib
import inspect
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.ops import function as graph_function
from keras.src.ops import node
from keras.src.random import seed_generator
from keras.src.saving import keras_saveable, saving_lib
from keras.src.utils import rng_utils, tracking
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import collective_all_reduce_strategy, distribute_lib
from tensorflow.python.eager import cancellation, context, record
from tensorflow.python.framework import config, function_def_to_graph, op_def_registry
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save_context

# What ModelCheckpoint, SwapEMAWeights and TensorBoard count; a resumed job must go on with the counts.
CALLBACK_COUNTERS = (
    "_batches_seen_since_last_saving",
    "_last_batch_seen",
    "_ema_weights_in_model",
    "_global_train_batch",
    "_previous_epoch_iterations",
)

# `fit` passes the flag to the model's own `evaluate`, and Keras's `evaluate` then reads the attribute.
CACHED_VALIDATION_FLAG, CACHED_VALIDATION_DATA = "_use_cached_eval_dataset", "_eval_epoch_iterator"

# Before 3.16, `fit` and `evaluate` read the data inside a graph, so a step sees the data's type, not a batch's shapes.
STEPS_SEE_DECLARED_SHAPES = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)

# TensorFlow: runtime and cluster


def runtime_has_started() -> bool:
    """Devices and clusters can only be configured before this; the public calls fail obscurely after."""
    return context.context()._context_handle is not None


def op_determinism_enabled() -> bool:
    """TensorFlow has a public setter only."""
    return bool(config.is_op_determinism_enabled())


def set_cluster_timeouts(workers: int, silence: float, start: float) -> None:
    """Configures the coordination service as the strategy would, which offers no way to set its timeouts."""
    context.context().configure_coordination_service(
        "standalone",
        "/job:worker/replica:0/task:0",
        cluster_register_timeout_in_ms=int(1000 * start),
        heartbeat_timeout_in_ms=int(1000 * silence),
        coordinated_jobs=[
            collective_all_reduce_strategy.coordination_config_pb2.CoordinatedJob(name="worker", num_tasks=workers)
        ],
    )


def close_cluster(refuse: Callable[..., None]) -> None:
    """Keeps a program's own strategies out of the cluster that this process has joined.

    A MirroredStrategy would take the other workers' devices, and TensorFlow segfaults on the first tensor there. A
    second MultiWorkerMirroredStrategy would replace the cluster's runtime under the job; it calls `refuse` instead.
    """
    runtime = context.context()
    own = runtime.list_logical_devices()[0].name.partition("/device:")[0]
    runtime._logical_devices = [each for each in runtime._logical_devices if each.name.startswith(f"{own}/")]
    runtime.configure_collective_ops = refuse


def post_notice(key: str, text: str) -> None:
    """Writes to the coordination service's store: the one channel that works during a collective."""
    context.context().set_config_key_value(key, text)


def await_notice(key: str) -> str:
    """Blocks until some worker has posted `key`."""
    return str(context.context().get_config_key_value(key))


def cancellation_scope() -> tuple[contextlib.AbstractContextManager[None], Callable[[], None]]:
    """A scope and a function that ends the graph calls made in it; nothing public frees a collective."""
    manager = cancellation.CancellationManager()
    return cancellation.CancellationManagerContext(manager), manager.start_cancel


# TensorFlow: tracing


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Hides the replica context, in which Keras would rescale losses and run its own all-reduce."""
    distribute_lib._push_per_thread_mode(distribute_lib._DefaultReplicaThreadMode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


@contextlib.contextmanager
def independent_of_other_replicas() -> Iterator[None]:
    """tf.function runs stateful ops that use no variable in the order of their creation, across all devices.

    A replica that is traced after another would then wait for the other's end, while that waits in a collective.
    """
    graph = tf.compat.v1.get_default_graph()
    first = graph.version
    yield
    for op in graph.get_operations()[first:]:
        if op._is_stateful and not any(each.dtype == tf.resource for each in op.inputs):
            graph.experimental_acd_manager.run_independently(op)


@contextlib.contextmanager
def fresh_traces() -> Iterator[None]:
    """Makes the user's nested tf.functions trace again, so that they see the hooks, and keep none.

    The save policy is the only part of tf.function's cache key that changes nothing else.
    """
    with save_context.save_context(types.SimpleNamespace(experimental_variable_policy=object())):
        yield


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Converts Python control flow as tf.function does; `to_graph` fails where there is no source."""
    autograph = tf.__internal__.autograph
    status = autograph.control_status_ctx()
    return autograph.tf_convert(function, type(status)(type(status.status).ENABLED))


def function_graph(graph: tf.Graph, name: str) -> tf.Graph:
    """The traced body of a call, loop or branch in `graph`. Its GraphDef would lose shapes and stack traces."""
    function = graph._get_function(name)
    if getattr(function, "graph", None) is not None:
        return function.graph
    with graph.as_default():  # one of TensorFlow 1's functions, as in the CTC loss, has only a definition
        definition = getattr(function, "cached_definition", None) or function.definition
        return function_def_to_graph.function_def_to_graph(definition, include_library_functions=True)


def calls_by_type(op: tf.Operation) -> bool:
    """A call of one of TensorFlow 1's functions is an op whose type is the function's name."""
    return bool(op.graph._is_function(op.type))


def create_op(graph: tf.Graph, kind: str, inputs: list[Any], types: list[Any], attrs: Any, name: str | None) -> Any:
    """`Graph.create_op`, without the search for a deprecated argument that doubles its cost."""
    return graph._create_op_internal(kind, inputs, types, name=name, attrs=attrs)


def op_definition(kind: str) -> op_def_pb2.OpDef | None:
    """None for a type that TensorFlow does not have. The public way needs an op of that type."""
    return op_def_registry.get(kind)


def asks_for_xla(function: Any) -> bool:
    """Whether a tf.function was made with jit_compile=True."""
    return bool(function._jit_compile)


def never_inlined(function: Callable[..., Any]) -> Any:
    """A tf.function that stays a call, and so runs outside the frame of any loop that calls it."""
    return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})


def create_eagerly(**arguments: Any) -> tf.Variable:
    """A variable that tf.function does not see being made, which saves it tracing a second time."""
    with tf.init_scope():
        return resource_variable_ops.default_variable_creator_v2(None, **arguments)


def variable_without_value(**arguments: Any) -> tf.Variable:
    """It takes no memory until it is assigned. `tf.Variable` insists on a first value."""
    variable = resource_variable_ops.UninitializedVariable(**arguments)
    variable.__class__ = PlainVariable
    return variable


PlainVariable = resource_variable_ops.ResourceVariable  # what `tf.Variable` makes


class GuardedVariable(resource_variable_ops.ResourceVariable):
    """Every way of reading a whole variable leads through one of two methods."""

    def before_tracing(self) -> None:
        raise NotImplementedError

    def eager_value(self) -> tf.Tensor:
        raise NotImplementedError

    def _read_variable_op(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        if not tf.executing_eagerly():
            self.before_tracing()
            return super()._read_variable_op(*args, **kwargs)
        resource_variable_ops.variable_accessed(self)
        value = self.eager_value()
        record.record_operation("ReadVariableOp", [value], [self.handle], lambda gradient: [gradient])
        return value

    @property
    def handle(self) -> tf.Tensor:
        return vars(self)["_handle"]

    @property
    def _handle(self) -> Any:
        """Eager ops read a variable in C++ if they find a tensor here. tf.function needs only its number."""
        return types.SimpleNamespace(_id=self.handle._id)


def replace_input(op: tf.Operation, position: int, tensor: tf.Tensor) -> None:
    """Rewires a traced op, so that it can take a tensor that is traced after it."""
    op._update_input(position, tensor)


def move(op: tf.Operation, device: str) -> None:
    """Places a traced op again, once its use is known."""
    op._set_device(device)


# Keras


def global_seed_generator() -> keras.random.SeedGenerator:
    """The source of `keras.random` draws that name no seed."""
    before = random.getstate()  # creating it draws from Python's generator, which is the user's
    generator = seed_generator.global_seed_generator()
    random.setstate(before)
    return generator


def keras_globals() -> dict[str, Any]:
    """Holds that generator and the counts behind automatic names, which `explain` must put back."""
    return vars(global_state.GLOBAL_STATE_TRACKER)


def variable_owner() -> Any:
    """The layer, optimizer or metric that is creating a variable; None for a weight whose creation was put off."""
    scopes = global_state.get_global_attribute("name_scope_stack")
    return scopes[-1].caller if scopes else None


def initial_shape(initial_value: Callable[[], Any]) -> tf.TensorShape | None:
    """Keras 3.15 does not tell TensorFlow a variable's shape, but the function that it passes holds the variable."""
    held = inspect.getclosurevars(initial_value).nonlocals.get("self") if inspect.isfunction(initial_value) else None
    is_being_made = isinstance(held, keras.Variable) and getattr(held, "_value", None) is None
    return held.shape if held is not None and is_being_made else None


def is_finding_shapes() -> bool:
    """Whether Keras is calling a layer only to build it, in a graph that never runs."""
    return global_state.get_global_attribute("symbolic_scope") is not None


def model_from_config(text: bytes, custom_objects: Any, compile: bool, safe_mode: bool) -> keras.Model:
    """The first half of `load_model`, whose second half reads all weights into memory at once."""
    return saving_lib._model_from_config(text, custom_objects, compile, safe_mode)


def load_weights(model: keras.Model, weights: Any, assets: Any) -> None:
    """The second half, from two archives."""
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(contextlib.closing(saving_lib.H5IOStore("model.weights.h5", weights, "r")))
        files = assets and stack.enter_context(contextlib.closing(saving_lib.DiskIOStore("assets", assets, "r")))
        saving_lib._load_state(model, store, files, "", visited_saveables=set())


def is_file_store(store: object) -> bool:
    """Whether what `save_own_variables` or `load_own_variables` was given is a group in one HDF5 file."""
    return type(store) is saving_lib.H5IOStore


def stored_dataset(store: Any, key: str) -> h5py.Dataset:
    """`store[key]`, not read yet."""
    return saving_lib.safe_get_h5_dataset(store._h5_entry_group, key)


def new_dataset(store: Any, key: str, shape: list[int], dtype: np.dtype) -> h5py.Dataset:
    """`store[key] = ...`, not written yet. An empty array shows how Keras stores the type."""
    store[key] = np.zeros(0, dtype)
    group = store._h5_entry_group
    stored_type, attributes = group[key].dtype, dict(group[key].attrs)
    del group[key]
    dataset = group.create_dataset(key, shape, stored_type)
    dataset.attrs.update(attributes)
    return dataset


def trained_by(optimizers: list[keras.Optimizer]) -> list[keras.Variable | tf.Variable]:
    """The variables that they were built for, which may belong to no layer."""
    return [variable for optimizer in optimizers for variable in optimizer._trainable_variables]


def restored_epoch(model: keras.Model) -> int | None:
    """Where BackupAndRestore leaves the epoch to go on from."""
    return model._initial_epoch


def profiles_batches(callback: keras.callbacks.TensorBoard) -> bool:
    """Whether `profile_batch` was given, which the callback does not keep."""
    return bool(callback._should_trace)


def keras_validation_iterator(model: keras.Model, steps: int | None, **arguments: Any) -> Any:
    """The value of `CACHED_VALIDATION_DATA`, for an override that calls `keras.Model.evaluate` by name."""
    data = {name: arguments[name] for name in ("x", "y", "sample_weight", "batch_size")}
    strategy, stride = model.distribute_strategy, model.steps_per_execution
    return TFEpochIterator(strategy, **data, steps_per_epoch=steps, steps_per_execution=stride)


def logs_as_list(model: keras.Model, logs: dict[str, Any]) -> Any:
    """The order of `evaluate`'s return value, which is not that of `metrics_names`."""
    return model._flatten_metrics_in_order(logs)


# Keras's own pickle goes through a model's config, which loses what `get_config` leaves out. These let
# tfpar/launching/ copy an object attribute by attribute instead.

Saveable, GraphNode, Tracker = keras_saveable.KerasSaveable, node.Node, tracking.Tracker
TRACKED_CONTAINERS = (tracking.TrackedList, tracking.TrackedDict, tracking.TrackedOrderedDict, tracking.TrackedSet)
# What a layer keeps of the graphs that it was traced in, and a maker of the value that it has before.
TRACED_ATTRIBUTES: dict[str, Callable[[], Any]] = {"_losses": list, "_loss_ids": set, "_losses_override": list}


def variable_key(variable: tf.Variable) -> str:
    """By which an optimizer's dicts and sets know a variable. It is unique only within a process."""
    return str(variable._unique_id)


def renew_ids(copy: Any) -> None:
    """Trackers and functional models know their members by `id`."""
    if isinstance(copy, Tracker):
        copy.stored_ids = {name: set(map(id, store)) for name, (_, store) in copy.config.items()}
    elif "_nodes_by_depth" in vars(copy):
        nodes = [(each.operation, each) for depth in copy._nodes_by_depth.values() for each in depth]
        keys = {graph_function.make_node_key(op, op._inbound_nodes.index(each)) for op, each in nodes}
        vars(copy)["_nodes"] = keys


def name_counts() -> dict[str, int]:
    """How many automatic names of each kind, such as dense_3, have been given."""
    return global_state.get_global_attribute("object_name_uids", collections.defaultdict(int), set_to_default=True)


def global_seeds() -> tuple[int | None, int | None]:
    """Keras's and TensorFlow's, which have public setters only."""
    return rng_utils.get_random_seed(), context.global_seed()


def table_default(table: Any) -> tf.Tensor:
    """What a lookup table answers for a key that it lacks."""
    return table._default_value


# tf.data has no public way to look inside a dataset, which sharding one safely needs.


def dataset_kind(dataset: tf.data.Dataset) -> str:
    """The last transformation's name: "Map", "Shuffle", "Batch" and so on."""
    return type(dataset).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")


def dataset_inputs(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return list(dataset._inputs())


def dataset_functions(dataset: tf.data.Dataset) -> list[Any]:
    """The traced functions that the last transformation applies."""
    return [wrapper.function for wrapper in dataset._functions()]


def dataset_settings(dataset: tf.data.Dataset) -> dict[str, object]:
    """What the last transformation keeps, by the names that `dataset_argument` takes."""
    return {name[1:]: value for name, value in vars(dataset).items() if name.startswith("_")}


def python_calls(graph: tf.Graph) -> list[object]:
    """The functions behind a graph's `numpy_function` and `py_function` ops."""
    return list(getattr(graph, "_py_funcs_used_in_graph", ()))


def dataset_argument(dataset: tf.data.Dataset, name: str) -> Any:
    """An argument of the last transformation, such as "batch_size" or "seed"; None if it has none."""
    value: Any = getattr(dataset, f"_{name}", None)
    return value.numpy().item() if tf.is_tensor(value) else value


def dataset_tensors(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """What a source holds in memory: its examples, or the names of its files."""
    return list(getattr(dataset, "_tensors", ()))


def dataset_behind(dataset: tf.data.Dataset) -> tf.data.Dataset | None:
    """The pipeline that a reader of files stands for."""
    return getattr(dataset, "_impl", None)


def dataset_padding(dataset: tf.data.Dataset) -> tuple[Any, Any]:
    return dataset._padded_shapes, dataset._padding_values


def restructured_like(dataset: tf.data.Dataset, source: tf.data.Dataset) -> tf.data.Dataset:
    """The stage that `unbatch` puts before itself."""
    return type(dataset)(source, dataset.element_spec)


def zipped_like(dataset: tf.data.Dataset, inputs: list[tf.data.Dataset]) -> tf.data.Dataset:
    return tf.data.Dataset.zip(tf.nest.pack_sequence_as(dataset._datasets, inputs))


def mapped_function(dataset: tf.data.Dataset) -> Callable[[Any], Any]:
    """The function of a map, filter or interleave as it was traced. Tracing it again could see other closures."""
    (wrapper,), before = dataset._functions(), dataset._input_dataset.element_spec

    def apply(element: Any) -> Any:
        outputs = wrapper.function(*structure.to_tensor_list(before, element))
        return structure.from_compatible_tensor_list(wrapper.output_structure, tf.nest.flatten(outputs))

    return apply
