"""The half that needs TensorFlow: traces a case as tfpar and as stock Keras would, and runs it uncompiled."""

import tfpar  # isort: skip  # noqa: F401 - it sets up the process, and must come before TensorFlow

import contextlib
import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from replay import archive, cases, comparing, keras_models, lowering
from replay.archive import Archive, Program, Summary, Variable
from tfpar.compiler.unit import Result, Target
from tfpar.options import Options
from tfpar.runtime.step import Compilation
from tfpar.runtime.tracing import hooks
from tfpar.runtime.tracing.components import Components
from tfpar.runtime.tracing.trace import Trace
from tfpar.runtime.variables.inventory import Inventory, storage
from tfpar.training import model_steps

_SPREAD_OF_CONSTANTS = 0.02  # so that a bias of 0 or a gain of 1 hides no mistake


def export(case: cases.Case) -> Archive:
    expected = _uncompiled(case.in_float32, has_bfloat16_masks=case.is_bfloat16 and case.sizes.dropout > 0)
    model = keras_models.make(case)
    variables = _variables(model)
    modules = lowering.Modules({id(storage(own).handle): each.name for each, own in variables})
    programs = {
        archive.ONE: _tfpar(case, model, modules, 1),
        archive.TWO: _tfpar(case, model, modules, 2),
        archive.STOCK: _stock(case, model, modules),
    }
    return Archive(case, [each for each, _ in variables], programs, modules.texts, expected)


def _variables(model: keras.Model) -> list[tuple[Variable, keras.Variable]]:
    groups = {"model": model.variables, "optimizer": model.optimizer.variables, "metrics": model.metrics_variables}
    owned = [(owner, each) for owner, group in groups.items() for each in group]
    return [(_described(each, seed, owner), each) for seed, (owner, each) in enumerate(owned)]


def _described(variable: keras.Variable, seed: int, owner: str) -> Variable:
    """A weight gets the mean and the deviation that its initializer gave it."""
    values = variable.numpy()
    center = float(values.mean(dtype=np.float64)) if variable.dtype == "float32" else values.tolist()
    spread = (float(values.std()) if np.ptp(values) else _SPREAD_OF_CONSTANTS) if variable.trainable else 0.0
    return Variable(f"{variable.path}:{seed}", owner, list(values.shape), variable.dtype, center, spread, seed)


def _specs(case: cases.Case, rows: int | None) -> dict[str, tf.TensorSpec]:
    pairs = zip(archive.BATCH, case.batch(0), strict=True)
    return {slot: tf.TensorSpec([rows, *each.shape[1:]], each.dtype) for slot, each in pairs}


def _tfpar(case: cases.Case, model: keras.Model, modules: lowering.Modules, replicas: int) -> Program:
    step_spec, rows = model_steps.step_spec_for(model, "train", Options(xla="model"), None), case.sizes.batch
    components = Components(tuple(_specs(case, None).values()), (0, 0))
    trace = Trace(step_spec, components, replicas, is_on_cpu=False)
    _, inputs = components.inputs(rows)
    target = Target(replicas, is_on_cpu=False, can_overlap=True)
    partitioned = Compilation(step_spec, trace, inputs, None, target).partitioned
    step, readings = partitioned.lowered("model", allows_empty_shards=False), lowering.in_clusters(partitioned.readings)
    lowered, counts = lowering.Lowering(modules, replicas), np.full([1, replicas], rows // replicas, np.int32)
    instructions = (
        lowered.instructions(step, _specs(case, rows // replicas), counts),
        lowered.instructions(readings, {}, counts),
    )
    results = {Result.STEP: iter(step.results), Result.READING: iter(readings.results)}
    logs = trace.logs.pack([lowered.slots[next(results[kind])] for kind in partitioned.results])
    return Program(replicas, *instructions, logs)


def _stock(case: cases.Case, model: keras.Model, modules: lowering.Modules) -> Program:
    """`fit` compiles `train_step` as one function."""
    call, _ = modules.add(lambda *batch: [model.train_step(batch)["loss"]], _specs(case, case.sizes.batch), ["loss"])
    return Program(1, [call], [], {"loss": "loss"})


@functools.cache
def _uncompiled(case: cases.Case, has_bfloat16_masks: bool) -> Summary:
    """It computes in float32, which is more exact than bfloat16, and on most CPUs many times faster."""
    model = keras_models.make(case)
    variables = _variables(model)
    for each, own in variables:
        own.assign(each.initial())
    with contextlib.ExitStack() as stack:
        for layer in Inventory((model,)).layers:
            if has_bfloat16_masks and isinstance(layer, keras.layers.Dropout):
                stack.enter_context(hooks.wrapping(layer, "call", _in_bfloat16))
        step = tf.function(model.train_step, autograph=False).get_concrete_function(tuple(_specs(case, None).values()))
    for index in range(cases.STEPS):
        logs = step(tuple(map(tf.constant, case.batch(index))))
    values, numbers = {each.name: own for each, own in variables}, {name: float(each) for name, each in logs.items()}
    return comparing.summary_of([each for each, _ in variables], lambda name: values[name].numpy(), numbers)


def _in_bfloat16(dropout: Callable[..., tf.Tensor], inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
    """A mask depends on the type in which it is sampled."""
    return tf.cast(dropout(tf.cast(inputs, tf.bfloat16), training=training), inputs.dtype)
