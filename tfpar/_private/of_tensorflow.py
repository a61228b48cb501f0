"""Private names of TensorFlow."""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.data.util import structure
from tensorflow.python.distribute import collective_all_reduce_strategy, distribute_lib
from tensorflow.python.eager import cancellation, context, record
from tensorflow.python.framework import config, function_def_to_graph, op_def_registry, tensor_util
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.saved_model import save_context

T = TypeVar("T")

# Runtime and cluster


def runtime_has_started() -> bool:
    """Devices and clusters can only be configured before this; the public calls fail obscurely after."""
    return context.context()._context_handle is not None


def has_looked_for_devices() -> bool:
    """That starts CUDA, which does not work in a fork afterwards."""
    return context.context()._physical_devices is not None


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


# Tracing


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


def with_autograph(function: Callable[..., T]) -> Callable[..., T]:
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


def create_op(
    graph: tf.Graph, kind: str, inputs: list[tf.Tensor], types: list[tf.DType], attrs: object, name: str | None
) -> tf.Operation:
    """`Graph.create_op`, without the search for a deprecated argument that doubles its cost."""
    return graph._create_op_internal(kind, inputs, types, name=name, attrs=attrs)


def evaluated(tensor: tf.Tensor) -> "np.ndarray | None":
    """Runs the ops that lead to a traced tensor from constants. `tf.get_static_value` knows only a few of them."""
    return tensor_util.try_evaluate_constant(tensor)


def op_definition(kind: str) -> op_def_pb2.OpDef | None:
    """None for a type that TensorFlow does not have. The public way needs an op of that type."""
    return op_def_registry.get(kind)


def asks_for_xla(function: tf.types.experimental.PolymorphicFunction) -> bool:
    """Whether a tf.function was made with jit_compile=True."""
    return bool(function._jit_compile)


def never_inlined(function: Callable[..., object]) -> tf.types.experimental.PolymorphicFunction:
    """A tf.function that stays a call, and so runs outside the frame of any loop that calls it."""
    return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})


def create_eagerly(**arguments: object) -> tf.Variable:
    """A variable that tf.function does not see being made, which saves it tracing a second time."""
    with tf.init_scope():
        return resource_variable_ops.default_variable_creator_v2(None, **arguments)


def variable_without_value(**arguments: object) -> tf.Variable:
    """It takes no memory until it is assigned. `tf.Variable` insists on a first value."""
    variable = resource_variable_ops.UninitializedVariable(**arguments)
    variable.__class__ = PlainVariable
    return variable


PlainVariable = resource_variable_ops.ResourceVariable  # what `tf.Variable` makes


class GuardedVariable(resource_variable_ops.ResourceVariable):
    """Every way of reading all of a variable leads through one of two methods."""

    def before_tracing(self) -> None:
        raise NotImplementedError

    def eager_value(self) -> tf.Tensor:
        raise NotImplementedError

    def _read_variable_op(self, *args: object, **kwargs: object) -> tf.Tensor:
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
    def _handle(self) -> object:
        """Eager ops read a variable in C++ if they find a tensor here. tf.function needs only its number."""
        return types.SimpleNamespace(_id=self.handle._id)


def replace_input(op: tf.Operation, position: int, tensor: tf.Tensor) -> None:
    """Rewires a traced op, so that it can take a tensor that is traced after it."""
    op._update_input(position, tensor)


def move(op: tf.Operation, device: str) -> None:
    """Places a traced op again, once its use is known."""
    op._set_device(device)


def table_default(table: tf.lookup.StaticHashTable | tf.lookup.experimental.MutableHashTable) -> tf.Tensor:
    """What a lookup table answers for a key that it lacks."""
    return table._default_value


# tf.data has no public way to look inside a dataset, which sharding one safely needs.


def dataset_kind(dataset: tf.data.Dataset) -> str:
    """The last transformation's name: "Map", "Shuffle", "Batch" and so on."""
    return type(dataset).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")


def dataset_inputs(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return list(dataset._inputs())


def dataset_functions(dataset: tf.data.Dataset) -> list[tf.types.experimental.ConcreteFunction]:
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


def dataset_padding(dataset: tf.data.Dataset) -> tuple[object, object]:
    return dataset._padded_shapes, dataset._padding_values


def restructured_like(dataset: tf.data.Dataset, source: tf.data.Dataset) -> tf.data.Dataset:
    """The stage that `unbatch` puts before itself."""
    return type(dataset)(source, dataset.element_spec)


def zipped_like(dataset: tf.data.Dataset, inputs: list[tf.data.Dataset]) -> tf.data.Dataset:
    return tf.data.Dataset.zip(tf.nest.pack_sequence_as(dataset._datasets, inputs))


def mapped_function(dataset: tf.data.Dataset) -> Callable[[object], object]:
    """The function of a map, filter or interleave as it was traced. Tracing it again could see other closures."""
    (wrapper,), before = dataset._functions(), dataset._input_dataset.element_spec

    def apply(element: object) -> object:
        outputs = wrapper.function(*structure.to_tensor_list(before, element))
        return structure.from_compatible_tensor_list(wrapper.output_structure, tf.nest.flatten(outputs))

    return apply


# tf.vectorized_map

Converted: TypeAlias = pfor._PforInput  # an op that it is converting, with its inputs for all rows


@contextlib.contextmanager
def converting(converters: Mapping[str, Callable[[Converted], list[tuple[tf.Tensor, bool]]]]) -> Iterator[None]:
    """In the block it converts these ops too, and logs no failure. Each output says whether it has an axis of rows."""
    registry, logger = pfor._pfor_converter_registry, tf.get_logger()
    added, was_disabled = converters.keys() - registry.keys(), logger.disabled
    for name in added:
        registry[name] = lambda op, name=name: [pfor.wrap(*each) for each in converters[name](op)]
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
        for name in added:
            del registry[name]
