"""Keeps what layers derive from their variables, such as Normalization's statistics, in step with them."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np

from tfpar.backends.communicator import Communicator
from tfpar.data.batch_shards import checksum
from tfpar.runtime.sessions import JobState
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.inventory import Inventory, variables_of


@contextlib.contextmanager
def following(job: Communicator, inventory: Inventory) -> Iterator[None]:
    """Layers whose variables are overwritten in the block then do what they do when Keras has loaded them."""
    layers = [each for each in filter(derives, inventory.layers) if not _is_sharded(each)]
    before = [checksum(variables_of(layer)) for layer in layers]
    yield
    changed = [layer for layer, old in zip(layers, before, strict=True) if checksum(variables_of(layer)) != old]
    _refresh(job, inventory, changed)


def follow_shards(job: Communicator, inventory: Inventory) -> None:
    """The same for layers whose sharded variables were overwritten. All workers call it together."""
    with sharding.accessing(sharding.GATHERING):
        _refresh(job, inventory, [each for each in filter(derives, inventory.layers) if _is_sharded(each)])


def _is_sharded(layer: keras.Layer) -> bool:
    return any(map(sharding.is_sharded, variables_of(layer)))


def _refresh(job: Communicator, inventory: Inventory, changed: list[keras.Layer]) -> None:
    for layer in changed[::-1]:  # inner layers first
        if _loads_itself(layer):
            held = (sharding.local_shards(v) if sharding.is_sharded(v) else [v] for v in variables_of(layer))
            values = [(each, each.value()) for holders in held for each in holders]
            layer.save_own_variables(store := dict[str, object]())
            layer.load_own_variables({name: np.asarray(value) for name, value in store.items()})
            for variable, value in values:  # saving may round them, or merge LoRA's factors
                variable.assign(value)
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()
    if changed:
        JobState.of(job).derived_changes += 1
        for model in (each for each in inventory.layers if isinstance(each, keras.Model)):
            for mode in "train", "test", "predict":
                if getattr(model, f"{mode}_function") is not None:
                    getattr(model, f"make_{mode}_function")(force=True)


def derives(layer: keras.Layer) -> bool:
    return hasattr(layer, "finalize_state") or _loads_itself(layer)


def _loads_itself(layer: keras.Layer) -> bool:
    """Keras's own methods may lose something on the way, as Dense merges its LoRA weights."""
    methods = type(layer).load_own_variables, type(layer).save_own_variables
    own_load, own_save = (not method.__module__.startswith(("keras.", "keras_hub.")) for method in methods)
    return own_load and (own_save or methods[1] is keras.Layer.save_own_variables)
