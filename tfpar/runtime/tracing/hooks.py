"""Marks the ops of layers and optimizers while a step is traced. Keras's classes are never changed."""

import contextlib
import difflib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfpar.compiler.analysis import equivalence
from tfpar.compiler.ir import tags

Hook = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def wrapping(target: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In the block, `target.name(...)` is `wrapper(original, ...)`."""
    attributes, original = vars(target), getattr(target, name)
    had, before = name in attributes, attributes.get(name)

    @tf.autograph.experimental.do_not_convert
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    attributes[name] = method
    try:
        yield
    finally:
        if had:
            attributes[name] = before
        else:
            del attributes[name]


def tagging_optimizer(optimizer: keras.Optimizer) -> Hook:
    def apply(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tags.tagged(tags.OPTIMIZER):
            return original(*args, **kwargs)

    return wrapping(optimizer, "apply", apply)


def marking_updates(optimizer: keras.Optimizer, is_wanted: Callable[[], bool]) -> Hook:
    """A trace that is only compared can leave out Keras's own update rules, which take half of its time."""

    def update_step(original: Callable[..., Any], gradient: object, variable: object, learning_rate: object) -> None:
        given = tf.nest.flatten((gradient, learning_rate), expand_composites=True)
        with equivalence.updating([tf.convert_to_tensor(each) for each in given if each is not None]):
            if is_wanted():
                original(gradient, variable, learning_rate)

    is_keras_own = getattr(optimizer.update_step, "__module__", "").startswith("keras.")
    return wrapping(optimizer, "update_step", update_step) if is_keras_own else contextlib.nullcontext()


def tagging_layer(layer: keras.Layer, calls: dict[str, keras.Layer]) -> Hook:
    """Each call gets a tag of its own, and `calls` notes whose it is."""

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tag = f"call{len(calls)}"
        calls[tag] = layer
        with tags.tagged(tag):
            return original(*args, **kwargs)

    return wrapping(layer, "call", call)


def layers_named(layers: list[keras.Layer], names: Sequence[str], option: str) -> list[keras.Layer]:
    """A name is a layer's own, or that of the attribute that holds it."""
    known: dict[str, list[keras.Layer]] = {}
    for layer in layers:
        known.setdefault(layer.name, []).append(layer)
    for name, value in (item for layer in layers for item in vars(layer).items() if not item[0].startswith("_")):
        members = value if isinstance(value, list | tuple) else [value]
        if held := [each for each in members if isinstance(each, keras.Layer)]:
            known.setdefault(name, held)
    for name in names:
        if name not in known:
            nearest = ", ".join(difflib.get_close_matches(name, known, 5, cutoff=0))
            raise ValueError(f"{option} names {name!r}, but the model has no such layer. The nearest: {nearest}.")
    return [layer for name in names for layer in known[name]]
