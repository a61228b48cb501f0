"""Private names of Keras."""

import collections
import contextlib
import inspect
import random
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import h5py
import keras
import numpy as np
import tensorflow as tf
from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.ops import function as graph_function
from keras.src.ops import node
from keras.src.random import seed_generator
from keras.src.saving import keras_saveable, saving_lib
from keras.src.utils import rng_utils, tracking
from tensorflow.python.eager import context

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

# Its `einsum` is spelled with products where lengths are known, and with TensorFlow's op where they are not.
backend_numpy = getattr(backend, "ops", backend).numpy

FileStore: TypeAlias = saving_lib.H5IOStore  # a group in one HDF5 file


def global_seed_generator() -> keras.random.SeedGenerator:
    """The source of `keras.random` ops that name no seed."""
    before = random.getstate()  # creating it takes a seed from Python's generator, which is the user's
    generator = seed_generator.global_seed_generator()
    random.setstate(before)
    return generator


def keras_globals() -> dict[str, object]:
    """Holds that generator and the counts behind automatic names, which `explain` must put back."""
    return vars(global_state.GLOBAL_STATE_TRACKER)


def variable_owner() -> object:
    """The layer, optimizer or metric that is creating a variable; None for a weight whose creation was deferred."""
    scopes = global_state.get_global_attribute("name_scope_stack")
    return scopes[-1].caller if scopes else None


def initial_shape(initial_value: Callable[[], object]) -> tf.TensorShape | None:
    """Keras 3.15 does not tell TensorFlow a variable's shape, but the function that it passes holds the variable."""
    held = inspect.getclosurevars(initial_value).nonlocals.get("self") if inspect.isfunction(initial_value) else None
    is_being_made = isinstance(held, keras.Variable) and getattr(held, "_value", None) is None
    return held.shape if held is not None and is_being_made else None


def is_finding_shapes() -> bool:
    """Whether Keras is calling a layer only to build it, in a graph that never runs."""
    return global_state.get_global_attribute("symbolic_scope") is not None


def model_from_config(text: bytes, custom_objects: object, compile: bool, safe_mode: bool) -> keras.Model:
    """The first half of `load_model`, whose second half reads all weights into memory at once."""
    return saving_lib._model_from_config(text, custom_objects, compile, safe_mode)


def load_weights(model: keras.Model, weights: object, assets: object) -> None:
    """The second half, from two archives."""
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(contextlib.closing(saving_lib.H5IOStore("model.weights.h5", weights, "r")))
        files = assets and stack.enter_context(contextlib.closing(saving_lib.DiskIOStore("assets", assets, "r")))
        saving_lib._load_state(model, store, files, "", visited_saveables=set())


def is_file_store(store: object) -> bool:
    """Whether what `save_own_variables` or `load_own_variables` was given is a `FileStore`."""
    return type(store) is FileStore


def stored_dataset(store: FileStore, key: str) -> h5py.Dataset:
    """`store[key]`, not read yet."""
    return saving_lib.safe_get_h5_dataset(store._h5_entry_group, key)


def new_dataset(store: FileStore, key: str, shape: list[int], dtype: np.dtype) -> h5py.Dataset:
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


def keras_validation_iterator(model: keras.Model, steps: int | None, **arguments: object) -> TFEpochIterator:
    """The value of `CACHED_VALIDATION_DATA`, for an override that calls `keras.Model.evaluate` by name."""
    data = {name: arguments[name] for name in ("x", "y", "sample_weight", "batch_size")}
    strategy, stride = model.distribute_strategy, model.steps_per_execution
    return TFEpochIterator(strategy, **data, steps_per_epoch=steps, steps_per_execution=stride)


def logs_as_list(model: keras.Model, logs: Mapping[str, object]) -> Any:
    """The order of `evaluate`'s return value, which is not that of `metrics_names`."""
    return model._flatten_metrics_in_order(logs)


# Keras's own pickle goes through a model's config, which loses what `get_config` leaves out. These let
# tfpar/launching/ copy an object attribute by attribute instead.

Saveable, GraphNode, Tracker = keras_saveable.KerasSaveable, node.Node, tracking.Tracker
TRACKED_CONTAINERS = (tracking.TrackedList, tracking.TrackedDict, tracking.TrackedOrderedDict, tracking.TrackedSet)
# What a layer keeps of the graphs that it was traced in, and a maker of the value that it has before.
TRACED_ATTRIBUTES: dict[str, Callable[[], object]] = {"_losses": list, "_loss_ids": set, "_losses_override": list}


def variable_key(variable: tf.Variable) -> str:
    """By which an optimizer's dicts and sets know a variable. It is unique only within a process."""
    return str(variable._unique_id)


def renew_ids(copy: tracking.Tracker | keras_saveable.KerasSaveable) -> None:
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
