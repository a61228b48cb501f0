"""Variables of which each replica holds only a part.

The user's variable stays what steps are traced on, but has no value. A step's graph gets each replica's part in its
place. Values move between layouts a few rows at a time, so nothing is whole on the way. Eager code that
computes on such a variable is refused, or gets it whole for the moment, as its `Access` says.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from tfpar import _buffers, _private
from tfpar.backends.communicator import Communicator
from tfpar.data.batch_shards import Replicas, checksum
from tfpar.runtime import memory
from tfpar.runtime.variables import mirrors, row_blocks
from tfpar.runtime.variables.inventory import storage
from tfpar.runtime.variables.row_blocks import Block

Rows = Callable[[int, int], Any]  # gives a value's rows from the first number up to the second
LEAST_ELEMENTS = 4096  # of a variable that is worth dividing
_WORTH_RETURNING_BYTES = 32 << 20
_MOST_IMBALANCE = 1.125  # the largest part over an even one


@dataclasses.dataclass(eq=False)
class _Storage:
    """The variable holds it, since `source` may lead back to the variable."""

    axis: int | None = None
    source: Rows | None = None  # of a variable that has not been given its memory yet
    job: Any = None
    parts: dict[int, list[tf.Variable]] = dataclasses.field(default_factory=dict)  # by axis; graphs keep their handles
    number: int | None = None  # among the variables that were created with it


class Access(NamedTuple):
    """How eager code reads and assigns the whole of a variable in parts."""

    read: Callable[[tf.Variable], tf.Tensor]
    write: Callable[[tf.Variable, tf.Tensor | tf.Variable], None]


_STORAGE = "_tfpar_storage"
_lasting: weakref.WeakSet[_Storage] = weakref.WeakSet()  # of the variables that stay in parts between calls
# What `settle` has to put back: variables that steps have moved, in an order that all workers share; and new ones.
_moved: dict[int, tf.Variable] = {}
_new: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()
_traces = 0  # that tfpar has under way
events: collections.Counter[str] = collections.Counter()  # by which a block tells whether it has sharded anything


class _Sharded(_private.GuardedVariable):
    """The class of the user's variable while it has no value."""

    def before_tracing(self) -> None:
        if not (_traces or _private.is_finding_shapes()):
            refuse(self)

    def eager_value(self) -> tf.Tensor:
        return _access.get().read(self)

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            self.before_tracing()
            return super().assign(value, *args, **kwargs)
        value = storage(value)
        value = value if is_sharded(value) and value.dtype == self.dtype else tf.convert_to_tensor(value, self.dtype)
        self.shape.assert_is_compatible_with(value.shape)
        _access.get().write(self, value)
        return self


_LOOKUPS = {"sparse_read": tf.gather, "gather_nd": tf.gather_nd}


def _guarded(name: str) -> Callable[..., Any]:
    def method(self: _Sharded, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            self.before_tracing()
            return getattr(_private.PlainVariable, name)(self, *args, **kwargs)
        if name in _LOOKUPS:
            return _LOOKUPS[name](self.value(), *args, **kwargs)
        copy = _private.create_eagerly(initial_value=self.value(), trainable=False)
        getattr(copy, name)(*args, **kwargs)
        return self.assign(copy)

    return method


for _name in dir(tf.Variable):
    if _name.startswith(("assign_", "scatter_", "batch_scatter_", *_LOOKUPS)):
        setattr(_Sharded, _name, _guarded(_name))


def refuse(variable: tf.Variable) -> NoReturn:
    raise ValueError(
        f"The variable {variable.name} of shape {variable.shape} is in parts, and no worker holds all of it. Use the "
        "model through tfpar.fit, evaluate, predict, Loop and save. Eager code that needs whole weights may run in "
        "`with tfpar.sharded():` on every worker. For an ordinary model, call tfpar.save(model, path) and then "
        "tfpar.load(path)."
    )


def gather(variable: tf.Variable) -> tf.Tensor:
    """The whole value. All workers call it together."""
    held = _storage(variable)
    if held.source and not held.job:
        return tf.convert_to_tensor(held.source(0, variable.shape[0]))
    _meet(variable, "reading")
    if held.source:  # which may differ between workers, and hold a whole value
        _move(held.job, variable, longest_axis(variable.shape))
    return row_blocks.joined(variable, blocks(held.job, variable))


def scatter(variable: tf.Variable, value: tf.Tensor | tf.Variable | None) -> None:
    """Assigns the chief's `value`, which may be in parts too. All workers call it together."""
    held = _storage(variable)
    job, axis, rows = held.job, held.axis, functools.partial(_slice, value)
    if not job:
        held.source = functools.partial(_slice, tf.convert_to_tensor(value))
    elif not is_sharded(value):
        is_alike = len(set(_meet(variable, "assigning", None if value is None else checksum(value)))) == 1
        fill(job, variable, axis, rows if is_alike else from_chief(job, rows), is_collective=not is_alike)
    else:
        _meet(variable, "copying to")
        if axis is not None and axis == axis_of(value):
            for part, other in zip(own(variable), own(value), strict=True):
                part.assign(other)
        else:
            _store(job, variable, longest_axis(variable.shape) if axis is None else axis, blocks(job, value))


def from_chief(job: Communicator, rows: Rows) -> Rows:
    """All workers must ask for the same rows."""
    return lambda start, stop: job.exchange("a weight", np.asarray(rows(start, stop)) if job.is_chief else None)[0]


def _meet(variable: tf.Variable, action: str, value: int | None = None) -> list[int | None]:
    """Raises unless every worker does the same to the same variable."""
    held = _storage(variable)
    events["uses"] += 1
    number = "" if held.number is None else f" number {held.number}"
    return list(held.job.exchange(f"{action} the sharded weight{number} of shape {variable.shape}", value))


REFUSING = Access(
    refuse, lambda variable, value: scatter(variable, value) if is_lasting(variable) else refuse(variable)
)
GATHERING = Access(gather, scatter)  # for code that all workers run alike
_access = contextvars.ContextVar("access", default=REFUSING)


@contextlib.contextmanager
def accessing(access: Access) -> Iterator[None]:
    outer = _access.set(access)
    try:
        yield
    finally:
        _access.reset(outer)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Lets a graph use variables in parts, because tfpar will divide it. An optimizer's build may use them eagerly."""
    global _traces
    _traces += 1
    events["traces"] += 1
    try:
        with accessing(GATHERING):
            yield
    finally:
        _traces -= 1


def is_sharded(variable: Any) -> bool:
    return isinstance(variable, _Sharded)


def is_lasting(variable: tf.Variable) -> bool:
    return getattr(variable, _STORAGE, None) in _lasting


def any_lasting() -> bool:
    return bool(_lasting)


def is_large(variable: Any) -> bool:
    return bool(variable.dtype.is_floating and (variable.shape.num_elements() or 0) >= LEAST_ELEMENTS)


def can_be_sharded(variable: tf.Variable) -> bool:
    is_plain = type(variable) in (_private.PlainVariable, _Sharded)
    return is_plain and variable.dtype.is_floating and bool(variable.shape.rank and variable.shape.num_elements())


def axis_of(variable: tf.Variable) -> int | None:
    return _storage(variable).axis if is_sharded(variable) else None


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


def without_memory(source: Rows, lasting_in: Communicator | None, number: int | None, **arguments: Any) -> tf.Variable:
    """A variable that gets its value from `source` once a step has said how it is divided."""
    variable = _private.variable_without_value(**arguments)
    held = _storage(variable)
    variable.__class__, held.source, held.job, held.number = _Sharded, source, lasting_in, number
    if lasting_in:
        _lasting.add(held)
        events["uses"] += 1
    else:
        _new[id(variable)] = variable
    return variable


def job_of(variable: tf.Variable) -> Communicator | None:
    """The job in whose parts a lasting variable lives."""
    return _storage(variable).job if is_lasting(variable) else None


def arrange(job: Communicator, axes: Iterable[tuple[tf.Variable, int | None]]) -> None:
    """Divides each variable along its axis, or makes it whole for None. All workers call it together."""
    changes = [(each, axis) for each, axis in axes if axis != axis_of(each) or (is_sharded(each) and axis is None)]
    _moved.update({id(each): each for each, axis in changes if axis is None or not is_lasting(each)})
    for variable, axis in changes:
        _move(job, variable, axis)


def settle(job: Communicator, after_failure: bool = False) -> bool:
    """Makes an ordinary model whole again, and divides a lasting one. False if no worker had to send anything."""
    if not (_moved or after_failure):
        settle_new(job, keeps=True)
        return False
    # An interruption may have left some workers further on than others.
    everyones = job.exchange("the variables in parts", [axis_of(each) for each in _moved.values()])
    divided = []
    for variable, *axes in zip(_moved.values(), *everyones, strict=False):
        if not is_lasting(variable):
            divided += [(variable, axis) for axis in axes if axis is not None][:1]
        elif not is_sharded(variable):
            _move(job, variable, longest_axis(variable.shape))
    _make_whole(job, divided)
    _moved.clear()
    settle_new(job, keeps=True)
    return True


def settle_new(job: Communicator, keeps: bool, but: Iterable[int] = ()) -> None:
    """Makes whole the new variables that no step has used, if it `keeps` them. It needs no other worker."""
    for key in set(_new).difference(but):
        variable = _new.pop(key, None)
        if keeps and variable is not None and _storage(variable).source:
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
    if is_sharded(variable):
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
    variable.__class__ = _private.PlainVariable if axis is None else _Sharded
    _release(each for each in former if all(each is not holder for holder in holders))


def _holders(job: Communicator, variable: tf.Variable) -> list[tf.Variable]:
    return own(variable) if is_sharded(variable) else local_variables(job, variable, None)


def _release(holders: Iterable[tf.Variable]) -> None:
    for holder in holders:
        tf.raw_ops.AssignVariableOp(resource=holder.handle, value=tf.zeros([0], holder.dtype))


def _storage(variable: tf.Variable) -> _Storage:
    if _STORAGE not in vars(variable):
        setattr(variable, _STORAGE, _Storage())
    return getattr(variable, _STORAGE)


def _spans(job: Communicator, variable: tf.Variable, axis: int) -> list[range]:
    everyones = row_blocks.spans(variable.shape[axis], job.num_replicas)
    return [everyones[replica] for replica in Replicas.of(job).local]


def _shape_of(variable: tf.Variable, axis: int, span: range) -> list[int]:
    return [len(span) if each == axis else length for each, length in enumerate(variable.shape)]


def _slice(array: Any, start: int, stop: int) -> Any:
    return array[start:stop]
