"""Runs a model's own `fit`, `evaluate` or `predict`, so that its call of `super()` arrives in tfpar."""

import functools
import inspect
import traceback
import warnings
from typing import Any, TypeVar, cast

import keras

from tfpar import _private
from tfpar.backends.job import communicator
from tfpar.data.pipelines.pipeline import Pipeline
from tfpar.runtime.sessions import session
from tfpar.runtime.tracing.hooks import Method
from tfpar.runtime.variables.inventory import Inventory
from tfpar.runtime.variables.state import State
from tfpar.training import hub_tasks, models, trackers

Call = TypeVar("Call", bound=Method)
_set_class = vars(object)["__class__"].__set__


def overridable(call: Call) -> Call:
    """The override gets the arguments as the user wrote them, less tfpar's own, keyword-only options."""
    name, parameters = call.__name__, inspect.signature(call).parameters.values()
    option_names = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]

    @functools.wraps(call)
    def dispatch(model: keras.Model, *args: object, **kwargs: object) -> object:
        options = {key: kwargs.pop(key) for key in option_names if key in kwargs}
        inner = functools.partial(trackers.autologged, name, functools.partial(call, **options), model)
        if not is_overridden(model, name) or _is_running(model, name):
            return inner(*args, **kwargs)
        if hub_tasks.preprocesses(model, name) and any(isinstance(x, Pipeline) for x in (*args, *kwargs.values())):
            bound = inspect.signature(call).bind(model, *args, **kwargs)
            hub_tasks.preprocess_arguments(model, bound)
            return inner(*bound.args[1:], **bound.kwargs)
        with session(communicator(), f"the model's own {name}"):
            models.require_model(model, name, compiled=False)
            return run(model, name, inner, args, kwargs, bool(options))

    return cast(Call, dispatch)


def is_overridden(model: keras.Model, name: str) -> bool:
    return isinstance(model, keras.Model) and getattr(type(model), name) is not getattr(keras.Model, name)


def run(model: keras.Model, name: str, inner: Method, args: tuple, kwargs: dict[str, Any], has_options: bool) -> Any:
    """Calls the override with `inner` in the place of Keras's method.

    Meanwhile the model's class is a subclass with one more base, just before keras.Model, which `super()` finds first.
    """
    job, own_class = communicator(), model.__class__
    arrivals: list[bool] = []

    def arrive(_: keras.Model, *args: object, **kwargs: object) -> object:
        arrivals.append(True)
        _set_class(model, own_class)
        try:
            return inner(*args, **kwargs)
        finally:
            _set_class(model, routed)

    def cached_validation_data(_: keras.Model) -> object:
        return _private.keras_validation_iterator(model, **kwargs)

    base = type(own_class)("Routed", (keras.Model,), {name: arrive})
    members = {"__module__": own_class.__module__, "__class__": property(lambda _: own_class)}  # Keras saves that one
    if _private.CACHED_VALIDATION_FLAG in kwargs:
        members[_private.CACHED_VALIDATION_DATA] = property(functools.cache(cached_validation_data))
    routed = type(own_class)(own_class.__name__, (own_class, base), members)
    if job.num_workers > 1:  # the override may use the weights, or never arrive
        State.before_tracing(job, Inventory([model])).sync()
    outer_class = type(model)
    _set_class(model, routed)
    try:
        result = getattr(own_class, name)(model, *args, **kwargs)
    finally:
        _set_class(model, outer_class)
    if not arrivals and (job.num_replicas > 1 or has_options):
        warnings.warn(
            f"{own_class.__name__}.{name} did not call super().{name}(...), so it ran on one device of each "
            f"worker, without tfpar's options. Call super().{name}(...) in it to distribute it.",
            stacklevel=3,
        )
        State.before_tracing(job, Inventory([model])).sync()
    return result


def _is_running(model: keras.Model, name: str) -> bool:
    """Whether tfpar was called from inside the override, which must then not run again."""
    methods = [vars(each)[name] for each in type(model).__mro__ if name in vars(each)]
    codes = {getattr(each, "__code__", None) for method in methods for each in (method, inspect.unwrap(method))}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code in codes and frame.f_code.co_argcount + bool(frame.f_code.co_flags & inspect.CO_VARARGS):
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            if first is model or (isinstance(first, tuple) and first and first[0] is model):
                return True
    return False
