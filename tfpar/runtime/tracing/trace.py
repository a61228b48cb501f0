"""Traces a step as it runs on one device, for the whole batch."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfpar import _private
from tfpar.compiler.unit import Returns
from tfpar.options import Options
from tfpar.runtime.results import Logs, template_of
from tfpar.runtime.tracing import batch_norm, hooks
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
    roots: tuple[Any, ...]
    options: Options
    returns: Returns
    batch_types: BatchTypes = dataclasses.field(default_factory=BatchTypes)
    name: str = "step"  # in dumps and logs


class Trace:
    """`function` takes a batch's components. Variables that the step makes on first use exist afterwards.

    A draft serves only to be compared with other traces, until it is made `final`.
    """

    def __init__(
        self, step_spec: StepSpec, components: Components, replicas: int, is_on_cpu: bool = True, is_draft: bool = False
    ) -> None:
        self._step_spec, self._components, self.spec = step_spec, components, components.spec
        self._is_divided = replicas > 1 or bool(step_spec.options.micro_batch_size)
        self._replicas, self._is_on_cpu = replicas, is_on_cpu
        self._reference: Any = None  # the weight for which an optimizer is making a variable
        self.logs = Logs(None, step_spec.returns)
        self.calls: dict[str, keras.Layer] = {}  # by tag
        self.inventory = Inventory(step_spec.roots)
        self._has_made_variables = self._has_updates = False
        layers = len(self.inventory.layers)
        self._leaves_out_updates = is_draft
        self._trace(self._lifted)
        self.has_built = self._has_made_variables or layers != len(self.inventory.layers)
        if not is_draft:
            self.final()

    def final(self) -> "Trace":
        """As with tf.function, a trace that builds something is not the one that runs: code may ask what is built."""
        if self.has_built or (self._leaves_out_updates and self._has_updates):
            self.calls, self._leaves_out_updates = {}, False
            self._trace(lambda create, **arguments: create(**arguments))
            self.has_built = False
        return self

    def returns_alike(self, other: "Trace") -> bool:
        return self._form == other._form

    @property
    def _form(self) -> str:
        return repr(
            self.logs.template
            if self._step_spec.returns != "outputs"
            else template_of(self.function.structured_outputs)
        )

    @property
    def variables(self) -> list[tf.Variable]:
        """TensorFlow keeps them in a set. The order of their first use is the same in every process."""
        order = {id(handle): position for position, handle in enumerate(self.function.captured_inputs)}
        return sorted(self.function.variables, key=lambda variable: order.get(id(variable.handle), len(order)))

    def _trace(self, creator: Callable[..., tf.Variable]) -> None:
        def step(*tensors: tf.Tensor) -> Any:
            with tf.variable_creator_scope(creator):
                return self._run(tensors)

        specs, _ = self._components.inputs(1)
        self.function = tf.function(step, autograph=False).get_concrete_function(*specs)
        self.inventory = Inventory(self._step_spec.roots)

    def _lifted(self, create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        self._has_made_variables = True
        if tf.is_symbolic_tensor(arguments["initial_value"]):
            return create(**arguments)
        if (
            self._reference is not None
            and (slot := self._slot_in_parts(storage(self._reference), arguments)) is not None
        ):
            return slot
        return _private.create_eagerly(**arguments)

    def _slot_in_parts(self, weight: tf.Variable, arguments: dict[str, Any]) -> tf.Variable | None:
        """An optimizer's state is not made whole only to be divided."""
        is_wanted = sharding.is_lasting(weight) or (self._step_spec.options.shard and self._replicas > 1)
        return creation.put_off(arguments, sharding.job_of(weight)) if is_wanted and sharding.is_large(weight) else None

    def _note_update(self) -> bool:
        """Whether to trace it."""
        self._has_updates = True
        return not self._leaves_out_updates

    def _noting_reference(self, add: Callable[..., Any], reference_variable: Any, *args: Any, **kwargs: Any) -> Any:
        self._reference = reference_variable
        try:
            return add(reference_variable, *args, **kwargs)
        finally:
            self._reference = None

    def _run(self, tensors: Sequence[tf.Tensor]) -> Any:
        options, layers, batch = self._step_spec.options, self.inventory.layers, self._components.assemble(tensors)
        wanted = itertools.chain(
            batch_norm.fusing(layers, self._is_divided, options.batch_norm, bool(options.micro_batch_size))
            if self._is_divided or self._is_on_cpu
            else (),
            (hooks.tagging_layer(layer, self.calls) for layer in layers),
            map(hooks.tagging_optimizer, self.inventory.optimizers),
            (hooks.marking_updates(each, self._note_update) for each in self.inventory.optimizers),
            (
                hooks.wrapping(optimizer, "add_variable_from_reference", self._noting_reference)
                for optimizer in self.inventory.optimizers
            ),
            [_private.fresh_traces(), sharding.tracing()],
        )
        with contextlib.ExitStack() as stack:
            for hook in wanted:
                stack.enter_context(hook)
            value = self._step_spec.step(batch)
        if self._step_spec.returns == "outputs":
            return value
        self.logs = Logs(value, self._step_spec.returns)
        return self.logs.tensors
