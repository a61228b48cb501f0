"""Says what each variable of a step is: a layer's weight, an optimizer's state for one, or something else."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tfpar import _private
from tfpar.diagnostics.comparing import Quantity
from tfpar.runtime.variables.inventory import Inventory, storage

_AVERAGE = "average"  # the state of `use_ema`, which follows the weight and not its gradient


def describe(variables: Sequence[tf.Variable], inventory: Inventory, root: str | None) -> list[Quantity]:
    """`root` is the name of the step's only model, which is left out of the layers' names."""
    paths = {id(entry.variable): entry.name for entry in inventory.entries}
    of_layers = {id(storage(each)) for layer in inventory.layers for each in layer.variables}
    of_metrics = {id(storage(each)) for metric in inventory.metrics for each in metric.variables}
    trained = {id(storage(each)) for layer in inventory.layers for each in layer.trainable_weights}
    trained |= {id(storage(each)) for each in _private.trained_by(inventory.optimizers)}
    of_optimizers = {id(storage(each)): each for optimizer in inventory.optimizers for each in optimizer.variables}
    weights = {id(each): paths[id(each)] for each in variables if id(each) in trained and each.dtype.is_floating}
    by_prefix = {path.replace("/", "_").replace(":", "_"): path for path in weights.values()}
    slots = {key: slot for key, each in of_optimizers.items() if (slot := _slot(each, by_prefix))}
    with_slots = {path for path, kind in slots.values() if kind != _AVERAGE}

    def described(key: int) -> Quantity:
        path, kind = slots.get(key) or (paths[key], "weights" if key in weights else "state")
        name = path.removeprefix(f"{root}/")
        owner = name.rpartition("/")[0] or name
        if key in slots:
            name = f"{name}'s {kind}"
            return Quantity(name, owner, kind, is_layers=True, is_learned=True, shows_scale=kind != _AVERAGE)
        is_layers = key in weights or (key in of_layers and key not in of_metrics)
        return Quantity(name, owner, kind, is_layers, key in weights, shows_scale=path not in with_slots)

    return [described(id(each)) for each in variables]


def _slot(variable: keras.Variable, by_prefix: dict[str, str]) -> tuple[str, str] | None:
    """The weight and the kind of an optimizer's state, which Keras names as in "dense_kernel_momentum"."""
    prefix = variable.name
    while prefix := prefix.rpartition("_")[0]:
        if prefix in by_prefix:
            return by_prefix[prefix], variable.name[len(prefix) + 1 :]
    return None
