"""A step that is not traced, and so cannot be partitioned: every worker runs the global batch."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfpar.backends.communicator import Communicator
from tfpar.data.batch_shards import BatchShards, join
from tfpar.runtime.results import Logs, as_vector
from tfpar.runtime.tracing.trace import StepSpec
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.inventory import Inventory
from tfpar.runtime.variables.state import State


class EagerStep:
    """Unseeded random ops differ between workers, so after each step all take the chief's variables and result."""

    def __init__(self, job: Communicator, step_spec: StepSpec, state: State) -> None:
        self._job, self._step_spec, self._state = job, step_spec, state
        self.logs, self._latest = Logs(None, step_spec.returns), list[tf.Tensor]()
        self._variables = [(each, None) for each in _reachable_variables(step_spec)]
        if job.num_workers > 1:
            state.track(each for each, _ in self._variables)

    def run_once(self, shards: BatchShards) -> object:
        job = self._job
        sharding.arrange(job, self._variables)
        batches = [shard for worker in job.exchange("the batch", shards.batches) for shard in worker]
        created: list[tf.Variable] = []
        with job.inside_step(), _noting_new_variables(created.append):
            value = self._step_spec.step(join(batches, shards.leaf_rows) if len(batches) > 1 else batches[0])
        if self._step_spec.returns != "outputs":
            self.logs = Logs(value, self._step_spec.returns)
            value = self.logs.tensors
        if job.num_workers > 1:
            self._state.track(created)
            self._state.sync()
        value = job.broadcast(value)
        if self._step_spec.returns == "outputs":
            return value
        self._latest = tf.nest.flatten(value)
        return as_vector(self._latest)

    def pack(self, scalars: Sequence[float]) -> object:
        return self.logs.pack(list(map(self.logs.value_of, self._latest, scalars)))


def build(job: Communicator, step_spec: StepSpec, batch: object) -> None:
    """Makes the variables that the step makes on first use: runs it once, then puts every value back."""
    sharding.arrange(job, [(each, None) for each in _reachable_variables(step_spec)])
    values: list[tuple[tf.Variable, np.ndarray]] = [(each, each.numpy()) for each in _reachable_variables(step_spec)]
    try:
        with _noting_new_variables(lambda variable: values.append((variable, variable.numpy()))):
            step_spec.step(batch)
    finally:
        for variable, value in values:
            variable.assign(value)


def _reachable_variables(step_spec: StepSpec) -> list[tf.Variable]:
    """Those of the listed state, and of the objects that the step itself names."""
    step = inspect.unwrap(step_spec.step)
    named = [getattr(step, "__self__", None)]
    if inspect.isfunction(step):
        closure = inspect.getclosurevars(step)
        named += [value for _, value in sorted((dict(closure.globals) | dict(closure.nonlocals)).items())]
    return [entry.variable for entry in Inventory([*step_spec.roots, *named]).entries]


@contextlib.contextmanager
def _noting_new_variables(note: Callable[[tf.Variable], object]) -> Iterator[None]:
    def create_and_note(create: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
        note(variable := create(**arguments))
        return variable

    with tf.variable_creator_scope(create_and_note):
        yield
