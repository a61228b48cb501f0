"""Variables of which each replica holds only a part.

The user's variable stays what steps are traced on, but has no value. A step's graph gets each replica's part in its
place. Values move between layouts a few rows at a time, so nothing is whole on the way.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfpar import _buffers, _private
from tfpar.backends.communicator import Communicator
from tfpar.data.shares import Replicas
from tfpar.engine import memory, mirrors, row_blocks
from tfpar.engine.inventory import storage
from tfpar.engine.row_blocks import Block

Rows = Callable[[int, int], Any]  # gives a value's rows from the first number up to the second
LEAST_ELEMENTS = 4096  # of a variable that is worth dividing
_WORTH_RETURNING_BYTES = 32 << 20
_MOST_IMBALANCE = 1.125  # the largest part over an even one


@dataclasses.dataclass
class _Storage:
    is_lasting: bool = False  # whether it stays in parts between calls
    axis: int | None = None
    source: Rows | None = None  # of a variable that has not been given its memory yet
    job: Any = None
    parts: dict[int, list[tf.Variable]] = dataclasses.field(default_factory=dict)  # by axis; graphs keep their handles


_storages: dict[int, _Storage] = {}  # by the id of the user's variable
# What `settle` has to put back: variables that steps have moved, in an order that all workers share; and new ones.
_moved: dict[int, tf.Variable] = {}
_new: dict[int, tf.Variable] = {}
_traces = 0  # that tfpar has under way


class _InParts(_private.GuardedVariable):
    """The class of the user's variable while it has no value."""

    def before_use(self) -> None:
        if tf.executing_eagerly() or not (_traces or _private.is_finding_shapes()):
            raise ValueError(
                f"The variable {self.name} of shape {self.shape} is in parts, and no worker holds all of it. Use the "
                "model through tfpar.fit, evaluate, predict, Loop and save, and build it by calling it on a "
                "keras.Input. For an ordinary model, call tfpar.save(model, path) and then tfpar.load(path)."
            )

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        """Every worker has the whole of a new value, as in `set_weights`, or parts of it."""
        if not tf.executing_eagerly() or not is_lasting(self):
            self.before_use()
            return super().assign(value, *args, **kwargs)
        value, job, axis = storage(value), _storage(self).job, axis_of(self)
        value = value if is_in_parts(value) else tf.convert_to_tensor(value, self.dtype)
        self.shape.assert_is_compatible_with(value.shape)
        if not is_in_parts(value):
            fill(job, self, axis, functools.partial(_slice, value))
        elif axis is not None and axis == axis_of(value):
            for part, other in zip(own(self), own(value), strict=True):
                part.assign(other)
        else:
            _store(job, self, longest_axis(self.shape) if axis is None else axis, blocks(job, value))
        return self


def _guarded(name: str) -> Callable[..., Any]:
    def method(self: _InParts, *args: Any, **kwargs: Any) -> Any:
        self.before_use()
        return getattr(_private.PlainVariable, name)(self, *args, **kwargs)

    return method


for _name in dir(tf.Variable):
    if _name.startswith(("assign_", "scatter_", "sparse_read", "gather_nd")):
        setattr(_InParts, _name, _guarded(_name))


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Lets a graph use variables in parts, because tfpar will divide it."""
    global _traces
    _traces += 1
    try:
        yield
    finally:
        _traces -= 1


def is_in_parts(variable: Any) -> bool:
    return isinstance(variable, _InParts)


def is_lasting(variable: tf.Variable) -> bool:
    return id(variable) in _storages and _storages[id(variable)].is_lasting


def any_lasting() -> bool:
    return any(held.is_lasting for held in _storages.values())


def is_large(variable: Any) -> bool:
    return bool(variable.dtype.is_floating and (variable.shape.num_elements() or 0) >= LEAST_ELEMENTS)


def can_be_in_parts(variable: tf.Variable) -> bool:
    is_plain = type(variable) in (_private.PlainVariable, _InParts)
    return is_plain and variable.dtype.is_floating and bool(variable.shape.rank and variable.shape.num_elements())


def axis_of(variable: tf.Variable) -> int | None:
    return _storages[id(variable)].axis if is_in_parts(variable) else None


def longest_axis(shape: Iterable[int]) -> int:
    """That of a head's classes and of a table's rows."""
    return int(np.argmax(list(shape)))


def first_even_axis(shape: Iterable[int], replicas: int) -> int:
    """Parts along the first axis are joined without a copy, but it may be too short to divide."""
    is_even = [math.ceil(length / replicas) * replicas <= _MOST_IMBALANCE * length for length in shape]
    return is_even.index(True) if any(is_even) else longest_axis(shape)


def own(variable: tf.Variable) -> list[tf.Variable]:
    """The part of each local replica; none while the variable has no memory."""
    held = _storage(variable)
    return [] if held.axis is None else held.parts[held.axis]


def local_variables(job: Communicator, variable: tf.Variable, axis: int | None) -> list[tf.Variable]:
    """Where each local replica keeps its part along `axis` when the variable is divided so, or else its copy."""
    if axis is None:
        return mirrors.replicas_of(variable, job.backend.devices)
    parts = _storage(variable).parts
    if axis not in parts:
        parts[axis] = []
        for device, span in zip(job.backend.devices, _spans(job, variable, axis), strict=True):
            with tf.init_scope(), tf.device(device):
                shape = _shape_of(variable, axis, span)
                parts[axis].append(_private.variable_without_value(shape=shape, dtype=variable.dtype, trainable=False))
    return parts[axis]


def without_memory(source: Rows, lasting_in: Communicator | None, **arguments: Any) -> tf.Variable:
    """A variable that gets its value from `source` once a step has said how it is divided."""
    variable = _private.variable_without_value(**arguments)
    held = _storage(variable)
    variable.__class__, held.source, held.is_lasting, held.job = _InParts, source, bool(lasting_in), lasting_in
    if not lasting_in:
        _new[id(variable)] = variable
    return variable


def job_of(variable: tf.Variable) -> Communicator | None:
    """The job in whose parts a lasting variable lives."""
    return _storage(variable).job if is_lasting(variable) else None


def arrange(job: Communicator, axes: Iterable[tuple[tf.Variable, int | None]]) -> None:
    """Divides each variable along its axis, or makes it whole for None. All workers call it together."""
    changes = [(each, axis) for each, axis in axes if axis != axis_of(each) or (is_in_parts(each) and axis is None)]
    _moved.update({id(each): each for each, axis in changes if axis is None or not is_lasting(each)})
    for variable, axis in changes:
        _move(job, variable, axis)


def settle(job: Communicator, after_failure: bool = False) -> bool:
    """Makes an ordinary model whole again, and divides a lasting one. False if there was nothing to do."""
    if not (_moved or _new or after_failure):
        return False
    # An interruption may have left some workers further on than others.
    everyones = job.exchange("the variables in parts", [axis_of(each) for each in _moved.values()])
    divided = []
    for variable, *axes in zip(_moved.values(), *everyones, strict=False):
        if not is_lasting(variable):
            divided += [(variable, axis) for axis in axes if axis is not None][:1]
        elif not is_in_parts(variable):
            _move(job, variable, longest_axis(variable.shape))
    _make_whole(job, divided)
    _moved.clear()
    settle_new(job, keeps=True)
    return True


def settle_new(job: Communicator, keeps: bool, but: Iterable[int] = ()) -> None:
    """Makes whole the new variables that no step has used, if it `keeps` them. It needs no other worker."""
    for key in set(_new).difference(but):
        variable = _new.pop(key)
        if keeps and _storage(variable).source:
            _move(job, variable, None)


def unsettled() -> list[int]:
    return list(_new)


def fill(job: Communicator, variable: tf.Variable, axis: int | None, rows: Rows, is_collective: bool = False) -> None:
    """Gives a variable in parts a new value. A worker asks only for the rows that it needs, unless `is_collective`."""
    if not is_lasting(variable):
        _moved[id(variable)] = variable
    axis = longest_axis(variable.shape) if axis is None else axis
    _store(job, variable, axis, _read(job, variable, None if is_collective else axis, rows))


def blocks(job: Communicator, variable: tf.Variable) -> Iterator[Block]:
    """The whole value. All workers read it to its end."""
    if source := _storage(variable).source:
        return _read(job, variable, None, source)
    return row_blocks.gathered(job, [_as_held(job, variable, axis_of(variable))])


def _move(job: Communicator, variable: tf.Variable, axis: int | None) -> None:
    if axis_of(variable) is not None:
        return _store(job, variable, axis, blocks(job, variable))
    rows = _storage(variable).source or functools.partial(_slice, np.asarray(variable.value()))
    return _store(job, variable, axis, _read(job, variable, axis, rows))


def _make_whole(job: Communicator, divided: list[tuple[tf.Variable, int]]) -> None:
    """Small variables travel together."""
    stream = row_blocks.gathered(job, (_as_held(job, variable, axis) for variable, axis in divided))
    for variable, _ in divided:
        _store(job, variable, None, itertools.islice(stream, len(row_blocks.cuts(variable, range(variable.shape[0])))))


def _as_held(job: Communicator, variable: tf.Variable, axis: Any) -> row_blocks.Divided:
    if is_in_parts(variable):
        arrays = [np.asarray(part.value()) for part in own(variable)]
    else:  # this worker has made it whole already, and another has not
        arrays = [np.asarray(variable.value())[row_blocks.along(axis, span)] for span in _spans(job, variable, axis)]
    return row_blocks.Divided(variable, axis, arrays)


def _read(job: Communicator, variable: tf.Variable, axis: int | None, rows: Rows) -> Iterator[Block]:
    """The blocks that this worker's parts along `axis` need."""
    spans = _spans(job, variable, 0) if axis == 0 else [range(variable.shape[0])]
    cuts = row_blocks.cuts(variable, range(spans[0].start, spans[-1].stop))
    return ((each.start, np.asarray(rows(each.start, each.stop))) for each in cuts)


def _store(job: Communicator, variable: tf.Variable, axis: int | None, value: Iterable[Block]) -> None:
    is_huge = variable.shape.num_elements() * variable.dtype.size >= _WORTH_RETURNING_BYTES
    if is_huge and job.backend.is_on_cpu and not is_lasting(variable):
        memory.return_unused()
    spans = [range(variable.shape[0])] if axis is None else _spans(job, variable, axis)
    buffers = [_buffers.unwritten_tensor(_shape_of(variable, axis or 0, span), variable.dtype) for span in spans]
    for start, block in value:
        for span, (_, array) in zip(spans, buffers, strict=True):
            if axis:
                array[start : start + len(block)] = block[row_blocks.along(axis, span)]
            elif (first := max(start, span.start)) < (last := min(start + len(block), span.stop)):
                array[first - span.start : last - span.start] = block[first - start : last - start]
    former, holders = _holders(job, variable), local_variables(job, variable, axis)
    for holder, (tensor, _) in zip(holders, itertools.cycle(buffers), strict=False):
        tf.raw_ops.AssignVariableOp(resource=holder.handle, value=tensor)
    held = _storage(variable)
    held.axis, held.source, held.job = axis, None, job
    variable.__class__ = _private.PlainVariable if axis is None else _InParts
    _release(each for each in former if all(each is not holder for holder in holders))


def _holders(job: Communicator, variable: tf.Variable) -> list[tf.Variable]:
    return own(variable) if is_in_parts(variable) else local_variables(job, variable, None)


def _release(holders: Iterable[tf.Variable]) -> None:
    for holder in holders:
        tf.raw_ops.AssignVariableOp(resource=holder.handle, value=tf.zeros([0], holder.dtype))


def _storage(variable: tf.Variable) -> _Storage:
    if id(variable) not in _storages:
        _storages[id(variable)] = _Storage()
        weakref.finalize(variable, _storages.pop, id(variable))
    return _storages[id(variable)]


def _spans(job: Communicator, variable: tf.Variable, axis: int) -> list[range]:
    everyones = row_blocks.spans(variable.shape[axis], job.num_replicas)
    return [everyones[replica] for replica in Replicas.of(job).local]


def _shape_of(variable: tf.Variable, axis: int, span: range) -> list[int]:
    return [len(span) if each == axis else length for each, length in enumerate(variable.shape)]


def _slice(array: Any, start: int, stop: int) -> Any:
    return array[start:stop]
