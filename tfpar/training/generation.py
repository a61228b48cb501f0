"""`generate`."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar.backends.communicator import Communicator
from tfpar.backends.job import communicator
from tfpar.data.adapters.arrays import common_length
from tfpar.data.adapters.iterables import SingleBatch, as_tensors, widened
from tfpar.data.batch_shards import Batch, Spec, spec_of
from tfpar.data.stream import Position, Stream
from tfpar.options import Options, Shard, require_count
from tfpar.runtime.driver import Driver, Observer
from tfpar.runtime.sessions import session
from tfpar.runtime.tracing import hooks
from tfpar.runtime.tracing.batch_types import BatchTypes
from tfpar.runtime.tracing.trace import StepSpec
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.inventory import storage
from tfpar.training import models, saving


@dataclasses.dataclass
class _Compiled:
    driver: Driver
    spec: Spec = None  # of the batches so far. A length that has varied is open, so one more graph serves all.


def generate(
    model: keras.Model,
    prompts: object,
    max_length: int | None = None,
    stop_token_ids: Sequence[int] | str | None = "auto",
    strip_prompt: bool = False,
    *,
    batch_size: int | None = None,
) -> Any:
    """A keras-hub model's `generate` on all replicas, with its key-value cache. Every worker returns all results.

    If the weights are whole, the replicas divide the prompts. If the model was built in `tfpar.sharded()`, its layers
    are tensor-parallel, and no weight of theirs is gathered. `model.compile(sampler=...)` chooses the sampler.

    Args:
        model: A keras-hub `CausalLM` or `Seq2SeqLM`.
        prompts: What its `generate` takes: a string, a list of them or a dataset of batches; without a preprocessor,
            a dict of arrays. Every worker passes the same.
        max_length: The most tokens of a prompt and its continuation together. By default the preprocessor's length.
        stop_token_ids: The tokens that end a text. "auto" takes the tokenizer's, and None goes on to `max_length`.
        strip_prompt: Returns only the new text.
        batch_size: How many prompts to continue at a time, which bounds the cache's memory. By default all.

    Returns:
        What the model's `generate` returns.
    """
    job = communicator()
    with session(job, "tfpar.generate"):
        models.require_model(model, "generate", compiled=False)
        if not hasattr(model, "make_generate_function"):
            raise TypeError(
                f"A {type(model).__name__} cannot generate. Pass a keras-hub CausalLM, or use tfpar.predict."
            )
        require_count("max_length", max_length)
        require_count("batch_size", batch_size)
        if isinstance(prompts, list | tuple) and not prompts:
            return []
        saving.make_saves_atomic(job, [model])
        run = functools.partial(_run, job, model, _drivers(model), batch_size)
        with hooks.wrapping(model, "make_generate_function", lambda _: run):
            return model.generate(prompts, max_length, stop_token_ids=stop_token_ids, strip_prompt=strip_prompt)


def _drivers(model: keras.Model) -> dict[object, _Compiled]:
    """Kept on keras-hub's own function, so that `compile` discards both."""
    function = model.make_generate_function()
    return {} if hasattr(function, "__self__") else vars(function).setdefault("tfpar_drivers", {})


def _run(
    job: Communicator,
    model: keras.Model,
    drivers: dict[object, _Compiled],
    batch_size: int | None,
    inputs: Batch,
    stop_token_ids: Sequence[int] | None = None,
) -> Batch:
    """In the place of keras-hub's compiled step."""
    stops = None if stop_token_ids is None else tuple(map(int, stop_token_ids))
    job.require_same("the arguments", {"stop_token_ids": stops})
    is_sharded = any(sharding.stays_sharded(storage(each)) for each in model.weights)
    if stops not in drivers:
        step_spec = _step_spec(model, stops, is_sharded)
        drivers[stops] = _Compiled(Driver(job, lambda: step_spec))
    arrays, compiled, outputs = _map(np.asarray, inputs), drivers[stops], []
    count = common_length(arrays)
    for start in range(0, count, batch_size or count):
        span = slice(start, start + (batch_size or count))
        # Where layers are tensor-parallel, a batch is one row, which the step gathers.
        batch = as_tensors(_map(operator.itemgetter((None, span) if is_sharded else span), arrays))
        own = spec_of(batch, any_rows=True)
        compiled.spec = widened(compiled.spec or own, own)
        compiled.driver.prepare(source := SingleBatch(job, batch, compiled.spec))
        with contextlib.closing(Stream(source, None, Position())) as stream:
            outputs += compiled.driver.run(stream, Observer(), planned=0).outputs
    return _map(lambda *each: tf.concat(each, 0), *outputs)


def _step_spec(model: keras.Model, stops: tuple[int, ...] | None, is_sharded: bool) -> StepSpec:
    """Tensor-parallel layers want all prompts on every replica, and then need two all-reduces for each block."""

    def generate_step(batch: Batch) -> Batch:
        return model.generate_step(_map(lambda each: each[0], batch) if is_sharded else batch, stop_token_ids=stops)

    options = Options(
        run_eagerly=bool(model.run_eagerly),
        steps_per_call=1,
        xla="model" if model.jit_compile else "off",
        shard=Shard.TENSOR_PARALLEL if is_sharded else None,
    )
    types = BatchTypes(relaxes=True, is_declared=True, is_general=True)
    return StepSpec(generate_step, (model, *model.sampler.variables), options, "outputs", types, "generate_step")


def _map(function: Callable[..., object], *batches: Batch) -> Batch:
    return tf.nest.map_structure(lambda *each: None if each[0] is None else function(*each), *batches)
