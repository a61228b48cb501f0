"""Traces a step as it runs on one device, for the global batch."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfpar import _private
from tfpar.compiler.ir import tags
from tfpar.compiler.unit import Returns
from tfpar.options import Options
from tfpar.runtime.results import Logs, template_of
from tfpar.runtime.tracing import hooks
from tfpar.runtime.tracing.batch_types import BatchTypes
from tfpar.runtime.tracing.components import Components
from tfpar.runtime.variables import creation, sharding
from tfpar.runtime.variables.inventory import Inventory, storage


@dataclasses.dataclass(frozen=True)
class StepSpec:
    """What to run, and what becomes of its return value.

    `returns` is "means" for every scalar's mean over a pass, "logs" for what the latest step returned, or
    "outputs" for every step's value.
    """

    step: Callable[[Any], Any]
    roots: tuple[object, ...]
    options: Options
    returns: Returns
    batch_types: BatchTypes = dataclasses.field(default_factory=BatchTypes)
    name: str = "step"  # in dumps and logs


class Trace:
    """`function` takes a batch's components. Variables that the step makes on first use exist afterwards.

    A draft can only be compared with other traces. `final` turns it into one that can run.
    """

    def __init__(
        self,
        step_spec: StepSpec,
        components: Components,
        replicas: int,
        is_on_cpu: bool = True,
        is_draft: bool = False,
        lengths_vary: bool = False,
    ) -> None:
        self._step_spec, self._components, self.spec = step_spec, components, components.spec
        self._replicas, self._is_on_cpu, self.lengths_vary = replicas, is_on_cpu, lengths_vary
        self._reference: keras.Variable | None = None  # the weight for which an optimizer is making a variable
        self.logs = Logs(None, step_spec.returns)
        self.calls: dict[str, keras.Layer] = {}  # by tag
        self.inventory = Inventory(step_spec.roots)
        self._has_made_variables = self._has_updates = False
        layers = len(self.inventory.layers)
        self._leaves_out_updates = is_draft
        self._trace(self._create_variable)
        self.has_built = self._has_made_variables or layers != len(self.inventory.layers)
        if not is_draft:
            self.final()

    def final(self) -> "Trace":
        """Traces again after a trace that built something, as tf.function does: the step may ask what is built."""
        if self.has_built or (self._leaves_out_updates and self._has_updates):
            self.calls, self._leaves_out_updates = {}, False
            del self.function
            gc.collect(0)  # the next trace can use its memory
            self._trace(lambda create, **arguments: create(**arguments))
            self.has_built = False
        return self

    def returns_alike(self, other: "Trace") -> bool:
        return self._returned_structure() == other._returned_structure()

    def _returned_structure(self) -> str:
        returns_outputs = self._step_spec.returns == "outputs"
        return repr(template_of(self.function.structured_outputs) if returns_outputs else self.logs.template)

    @property
    def variables(self) -> list[tf.Variable]:
        """TensorFlow keeps them in a set. The order of their first use is the same in every process."""
        order = {id(handle): position for position, handle in enumerate(self.function.captured_inputs)}
        return sorted(self.function.variables, key=lambda variable: order.get(id(variable.handle), len(order)))

    def _trace(self, creator: Callable[..., tf.Variable]) -> None:
        def step(*tensors: tf.Tensor) -> object:
            with tf.variable_creator_scope(creator):
                return self._run(tensors)

        specs, _ = self._components.inputs(1)
        self.function = tf.function(step, autograph=False).get_concrete_function(*specs)
        self.inventory = Inventory(self._step_spec.roots)

    def _create_variable(self, create: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
        self._has_made_variables = True
        if tf.is_symbolic_tensor(arguments["initial_value"]):
            return create(**arguments)
        slot = None if self._reference is None else self._sharded_slot(storage(self._reference), arguments)
        return _private.create_eagerly(**arguments) if slot is None else slot

    def _sharded_slot(self, weight: tf.Variable, arguments: creation.Arguments) -> tf.Variable | None:
        """Optimizer state that will be sharded gets no memory until the step has chosen its axis."""
        is_wanted = sharding.stays_sharded(weight) or (self._step_spec.options.shard and self._replicas > 1)
        return creation.defer(arguments, sharding.job_of(weight)) if is_wanted and sharding.is_large(weight) else None

    def _note_call(self, layer: keras.Layer) -> str:
        """Each call of a layer gets a tag of its own."""
        self.calls[tag := f"call{len(self.calls)}"] = layer
        return tag

    def _note_update(self) -> bool:
        """Whether to trace the optimizer's update."""
        self._has_updates = True
        return not self._leaves_out_updates

    def _add_slot(self, add: hooks.Method, reference_variable: object, *args: object, **kwargs: object) -> object:
        self._reference = reference_variable
        try:
            return add(reference_variable, *args, **kwargs)
        finally:
            self._reference = None

    def _hooks(self) -> Iterator[hooks.Hook]:
        options = self._step_spec.options
        is_partitioned = self._replicas > 1 or bool(options.micro_batch_size)
        has_local_statistics = bool(options.micro_batch_size) or options.batch_norm == "local"
        if self.lengths_vary:
            yield hooks.with_one_einsum()
        for layer in self.inventory.layers:
            if is_partitioned or self._is_on_cpu:
                yield hooks.fusing_batch_norm(layer, is_partitioned, has_local_statistics)
            yield hooks.tagging(layer, "call", functools.partial(self._note_call, layer))
        for optimizer in self.inventory.optimizers:
            yield hooks.tagging(optimizer, "apply", lambda: tags.OPTIMIZER)
            yield hooks.marking_updates(optimizer, self._note_update)
            yield hooks.wrapping(optimizer, "add_variable_from_reference", self._add_slot)

    def _run(self, tensors: Sequence[tf.Tensor]) -> object:
        batch = self._components.assemble(tensors)
        with contextlib.ExitStack() as stack, _private.fresh_traces(), sharding.tracing():
            for hook in self._hooks():
                stack.enter_context(hook)
            value = self._step_spec.step(batch)
        if self._step_spec.returns == "outputs":
            return value
        self.logs = Logs(value, self._step_spec.returns)
        return self.logs.tensors
