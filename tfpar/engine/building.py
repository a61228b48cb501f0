"""Creates the variables that a step makes on first use, without training."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfpar import _private
from tfpar.engine import hooks
from tfpar.engine.inventory import Inventory

Step = Callable[[Any], Any]


def by_tracing(step: Step, roots: Sequence[Any], spec: Any) -> list[tf.Variable]:
    """Builds for batches of type `spec`, and returns the variables that the step uses."""
    inventory = Inventory(roots)

    def traced(batch: Any) -> None:
        with _without_updates(inventory), _private.fresh_traces(), tf.variable_creator_scope(_lifted):
            step(batch)

    function = tf.function(traced, autograph=False).get_concrete_function(spec)
    # TensorFlow keeps them in a set. The order of their first use is the same in every process.
    order = {id(handle): position for position, handle in enumerate(function.captured_inputs)}
    return sorted(function.variables, key=lambda variable: order.get(id(variable.handle), len(order)))


def by_running(step: Step, roots: Sequence[Any], batch: Any) -> list[tf.Variable]:
    """Builds a step that cannot be traced: runs it once, then puts every value back."""
    inventory = Inventory(roots)
    values = [(entry.variable, entry.variable.numpy()) for entry in inventory.entries]

    def noted(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        variable = create(**arguments)
        values.append((variable, variable.numpy()))
        return variable

    try:
        with _without_updates(inventory), functions_inlined(), tf.variable_creator_scope(noted):
            step(batch)
    finally:
        for variable, value in values:
            variable.assign(value)
    return []


@contextlib.contextmanager
def functions_inlined() -> Iterator[None]:
    """Runs the user's own tf.functions eagerly too, since a graph traced earlier would bypass the hooks."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


@contextlib.contextmanager
def _without_updates(inventory: Inventory) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for optimizer in inventory.optimizers:
            stack.enter_context(hooks.replacing(optimizer, "apply", functools.partial(_build_only, optimizer)))
        yield


def _build_only(optimizer: keras.Optimizer, grads: Sequence[Any], trainable_variables: Any = None) -> None:
    if not optimizer.built and trainable_variables is not None:
        with tf.init_scope(), keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(list(trainable_variables))
        optimizer.built = True


def _lifted(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
    if tf.is_symbolic_tensor(arguments["initial_value"]):
        return create(**arguments)
    return _private.create_eagerly(**arguments)
