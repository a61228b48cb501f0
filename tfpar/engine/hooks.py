"""Replaces a method on one object for the length of a trace. Keras's classes are never changed."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfpar.engine.replica import current

Hook = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def replacing(target: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    attributes = vars(target)
    had, before = name in attributes, attributes.get(name)
    attributes[name] = tf.autograph.experimental.do_not_convert(method)
    try:
        yield
    finally:
        if had:
            attributes[name] = before
        else:
            del attributes[name]


def on_replicas(target: Any, name: str, hook: Callable[..., Any]) -> Hook:
    """Within a step, `target.name(...)` becomes `hook(replica, original, ...)`."""
    original = getattr(target, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        replica = current()
        return original(*args, **kwargs) if replica is None else hook(replica, original, *args, **kwargs)

    return replacing(target, name, method)
