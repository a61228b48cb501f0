"""Sharded variables at run time: each replica holds one shard of the value.

Steps are still traced on the user's variable, but it has no value, and the compiled step gets each replica's shard in
its place. A value changes placement a few rows at a time, so no worker holds all of it on the way. Eager code that
uses a sharded variable is refused, or gets a gathered copy, as the current `Access` says.

A *lasting* variable was built or loaded sharded, and stays so. Any other is replicated again by `settle`.
"""

import contextlib
import contextvars
import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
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

Rows = Callable[[int, int], np.ndarray | tf.Tensor]  # gives value[start:stop]
LEAST_ELEMENTS = 4096  # of a variable that is worth sharding
_WORTH_RETURNING_BYTES = 32 << 20
_MOST_IMBALANCE = 1.125  # the largest shard over an even one
_STORAGE = "_tfpar_storage"
_KEPT_ARGUMENTS = ("trainable", "name", "dtype", "shape", "synchronization", "aggregation", "constraint")
_LOOKUPS = {"sparse_read": tf.gather, "gather_nd": tf.gather_nd}


@dataclasses.dataclass(eq=False)
class _Storage:
    """Where a variable's value is. It is an attribute of the variable, since `source` may refer back to that."""

    axis: int | None = None
    source: Rows | None = None  # of a variable that has not been given its memory yet
    job: Communicator | None = None
    shards: dict[int, list[tf.Variable]] = dataclasses.field(default_factory=dict)  # by axis; graphs keep the handles
    number: int | None = None  # among the variables that were created with it


class Access(NamedTuple):
    """How eager code reads and assigns a sharded variable."""

    read: Callable[[tf.Variable], tf.Tensor]
    write: Callable[[tf.Variable, tf.Tensor | tf.Variable], None]


class _Scope(NamedTuple):
    """What the enclosing `with` blocks have set."""

    access: Access
    is_tracing: bool = False
    records: tuple[set[str], ...] = ()  # one for each `recording`; `tfpar.sharded` checks that its block did something


_lasting: weakref.WeakSet[_Storage] = weakref.WeakSet()
# What `settle` has to put back: variables that steps have moved, in an order that all workers share; and new ones.
_moved: dict[int, tf.Variable] = {}
_new: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()


class _Sharded(_private.GuardedVariable):
    """The class of the user's variable while it has no value."""

    def before_tracing(self) -> None:
        if not (_scope.get().is_tracing or _private.is_finding_shapes()):
            refuse(self)

    def eager_value(self) -> tf.Tensor:
        return _scope.get().access.read(self)

    def assign(self, value: tf.Tensor, *args: object, **kwargs: object) -> object:
        if not tf.executing_eagerly():
            self.before_tracing()
            return super().assign(value, *args, **kwargs)
        value = storage(value)
        value = value if is_sharded(value) and value.dtype == self.dtype else tf.convert_to_tensor(value, self.dtype)
        self.shape.assert_is_compatible_with(value.shape)
        _scope.get().access.write(self, value)
        return self


def _guarded(name: str) -> Callable[..., object]:
    """In eager code, a lookup or an update in place works on a gathered copy."""

    def method(self: _Sharded, *args: object, **kwargs: object) -> object:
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
        f"The variable {variable.name} of shape {variable.shape} is sharded, and no worker holds all of it. Use the "
        "model through tfpar.fit, evaluate, predict, generate, Loop and save. Eager code that needs the weights may "
        "run in `with tfpar.sharded():` on every worker. For an ordinary model, call tfpar.save(model, path) and then "
        "tfpar.load(path)."
    )


def gather(variable: tf.Variable) -> tf.Tensor:
    """The global value. All workers call it together."""
    held = _storage(variable)
    if not held.job:
        assert held.source
        return tf.convert_to_tensor(held.source(0, variable.shape[0]))
    _meet(held.job, variable, "reading")
    if held.source:  # it may differ between workers, and may keep the global value in memory
        _move(held.job, variable, longest_axis(variable.shape))
    return row_blocks.joined(variable, blocks(held.job, variable))


def scatter(variable: tf.Variable, value: tf.Tensor | tf.Variable | None) -> None:
    """Assigns the chief's `value`, which may be sharded too. All workers call it together."""
    held = _storage(variable)
    job, axis = held.job, held.axis
    if not job:
        held.source = _rows_of(tf.convert_to_tensor(value))
    elif not is_sharded(value):
        assign_rows(variable, None if value is None else _rows_of(value))
    else:
        _meet(job, variable, "copying to")
        if axis is not None and axis == axis_of(value):
            for shard, other in zip(local_shards(variable), local_shards(value), strict=True):
                shard.assign(other)
        else:
            _store(job, variable, longest_axis(variable.shape) if axis is None else axis, blocks(job, value))


def assign_rows(variable: tf.Variable, rows: Rows | None) -> None:
    """`scatter`, for a value that is never in memory at once. A worker with the chief's value reads its own rows."""
    job, axis, digest = _storage(variable).job, _storage(variable).axis, 0
    assert job
    for _, block in _read(job, variable, None, rows) if rows else ():
        digest = checksum(block, digest)
    is_alike = len(set(_meet(job, variable, "assigning", digest if rows else None))) == 1
    given = rows or _rows_of(None)  # only the chief's are asked for then
    fill(job, variable, axis, given if is_alike else from_chief(job, given), is_collective=not is_alike)


def from_chief(job: Communicator, rows: Rows) -> Rows:
    """All workers must ask for the same rows."""
    return lambda start, stop: job.exchange("a weight", np.asarray(rows(start, stop)) if job.is_chief else None)[0]


def _meet(job: Communicator, variable: tf.Variable, action: str, value: int | None = None) -> list[int | None]:
    """All-gathers `value`. Raises unless every worker does the same to the same variable."""
    note("sharded variable")
    number = "" if _storage(variable).number is None else f" number {_storage(variable).number}"
    return job.exchange(f"{action} the sharded weight{number} of shape {variable.shape}", value)


REFUSING = Access(refuse, lambda target, value: scatter(target, value) if stays_sharded(target) else refuse(target))
GATHERING = Access(gather, scatter)  # for code that all workers run alike
_OUTSIDE = _Scope(REFUSING)
_scope = contextvars.ContextVar("scope", default=_OUTSIDE)


@contextlib.contextmanager
def _within(**changes: Any) -> Iterator[None]:
    outer = _scope.set(_scope.get()._replace(**changes))
    try:
        yield
    finally:
        _scope.reset(outer)


def accessing(access: Access) -> contextlib.AbstractContextManager[None]:
    return _within(access=access)


def current_access() -> Access:
    return _scope.get().access


def tracing() -> contextlib.AbstractContextManager[None]:
    """Lets a graph use sharded variables, as tfpar will partition it. An optimizer's build may use them eagerly."""
    note("trace")
    return _within(access=GATHERING, is_tracing=True)


def recording(events: set[str]) -> contextlib.AbstractContextManager[None]:
    """Collects in `events` what is noted in the block."""
    return _within(records=(*_scope.get().records, events))


def note(event: str) -> None:
    for events in _scope.get().records:
        events.add(event)


def is_sharded(variable: object) -> bool:
    return isinstance(variable, _Sharded)


def stays_sharded(variable: tf.Variable) -> bool:
    return getattr(variable, _STORAGE, None) in _lasting


def any_stays_sharded() -> bool:
    return bool(_lasting)


def is_large(variable: tf.Variable) -> bool:
    return bool(variable.dtype.is_floating and (variable.shape.num_elements() or 0) >= LEAST_ELEMENTS)


def can_be_sharded(variable: tf.Variable) -> bool:
    is_plain = type(variable) in (_private.PlainVariable, _Sharded)
    return is_plain and variable.dtype.is_floating and bool(variable.shape.rank and variable.shape.num_elements())


def axis_of(variable: tf.Variable) -> int | None:
    return _storage(variable).axis if is_sharded(variable) else None


def longest_axis(shape: Iterable[int]) -> int:
    """The default axis to shard: a classifier's classes, or an embedding table's rows."""
    return int(np.argmax(list(shape)))


def first_even_axis(shape: Iterable[int], replicas: int) -> int:
    """Shards along the first axis are joined without a copy, but that axis may be too short to shard evenly."""
    is_even = [math.ceil(length / replicas) * replicas <= _MOST_IMBALANCE * length for length in shape]
    return is_even.index(True) if any(is_even) else longest_axis(shape)


def local_shards(variable: tf.Variable) -> list[tf.Variable]:
    """The shard of each local replica; none while the variable has no memory."""
    held = _storage(variable)
    return [] if held.axis is None else held.shards[held.axis]


def local_variables(job: Communicator, variable: tf.Variable, axis: int | None) -> list[tf.Variable]:
    """The variables that hold each local replica's shard along `axis`, or its copy if `axis` is None."""
    if axis is None:
        return mirrors.replicas_of(variable, job.backend.devices)
    shards = _storage(variable).shards
    if axis not in shards:
        shards[axis] = []
        for device, span in zip(job.backend.devices, _spans(job, variable, axis), strict=True):
            with tf.init_scope(), tf.device(device):
                shape = _shape_of(variable, axis, span)
                shards[axis].append(_private.variable_without_value(shape=shape, dtype=variable.dtype, trainable=False))
    return shards[axis]


def without_memory(
    arguments: Mapping[str, object], source: Rows, lasting_in: Communicator | None, number: int | None
) -> tf.Variable:
    """A variable that gets its value from `source` once a step has chosen its placement."""
    variable = _private.variable_without_value(**{name: arguments[name] for name in _KEPT_ARGUMENTS})
    held = _storage(variable)
    variable.__class__, held.source, held.job, held.number = _Sharded, source, lasting_in, number
    if lasting_in:
        _lasting.add(held)
        note("sharded variable")
    else:
        _new[id(variable)] = variable
    return variable


def job_of(variable: tf.Variable) -> Communicator | None:
    """The job whose replicas hold a lasting variable."""
    return _storage(variable).job if stays_sharded(variable) else None


def arrange(job: Communicator, axes: Iterable[tuple[tf.Variable, int | None]]) -> None:
    """Shards each variable along its axis, or replicates it if that is None. All workers call it together."""
    changes = [(each, axis) for each, axis in axes if axis != axis_of(each) or (is_sharded(each) and axis is None)]
    _moved.update({id(each): each for each, axis in changes if axis is None or not stays_sharded(each)})
    for variable, axis in changes:
        _move(job, variable, axis)
    _return_unused(job, [variable for variable, _ in changes])


def _return_unused(job: Communicator, moved: list[tf.Variable]) -> None:
    if job.backend.is_on_cpu and sum(v.shape.num_elements() * v.dtype.size for v in moved) >= _WORTH_RETURNING_BYTES:
        memory.return_unused()


def give_memory(job: Communicator, variables: Iterable[tf.Variable]) -> None:
    """To the sharded ones that no step has placed yet. All workers call it together."""
    unplaced = [each for each in variables if is_sharded(each) and not local_shards(each)]
    arrange(job, [(each, longest_axis(each.shape)) for each in unplaced])


def settle(job: Communicator, after_failure: bool = False) -> bool:
    """Replicates ordinary variables again, and shards lasting ones. False if no worker had to send anything."""
    if not (_moved or after_failure):
        settle_new(job, keeps=True)
        return False
    # An interruption may have left some workers further on than others.
    everyones = job.exchange("the sharded variables", [axis_of(each) for each in _moved.values()])
    sharded = []
    for variable, *axes in zip(_moved.values(), *everyones, strict=False):
        if not stays_sharded(variable):
            sharded += [(variable, axis) for axis in axes if axis is not None][:1]
        elif not is_sharded(variable):
            _move(job, variable, longest_axis(variable.shape))
    _replicate(job, sharded)
    _moved.clear()
    settle_new(job, keeps=True)
    return True


def settle_new(job: Communicator, keeps: bool, but: Iterable[int] = ()) -> None:
    """Forgets the new variables. With `keeps`, those that no step has used get their values. It sends nothing."""
    for key in set(_new).difference(but):
        variable = _new.pop(key, None)
        if keeps and variable is not None and _storage(variable).source:
            _move(job, variable, None)


def unsettled() -> list[int]:
    return list(_new)


def fill(job: Communicator, variable: tf.Variable, axis: int | None, rows: Rows, is_collective: bool = False) -> None:
    """Gives a sharded variable a new value. A worker asks only for the rows that it needs, unless `is_collective`."""
    if not stays_sharded(variable):
        _moved[id(variable)] = variable
    axis = longest_axis(variable.shape) if axis is None else axis
    _store(job, variable, axis, _read(job, variable, None if is_collective else axis, rows))


def blocks(job: Communicator, variable: tf.Variable) -> Iterator[Block]:
    """The global value, in blocks of rows. All workers read it to its end."""
    if source := _storage(variable).source:
        return _read(job, variable, None, source)
    return row_blocks.gathered(job, [_local_shards(job, variable, axis_of(variable))])


def _move(job: Communicator, variable: tf.Variable, axis: int | None) -> None:
    if axis_of(variable) is not None:
        return _store(job, variable, axis, blocks(job, variable))
    rows = _storage(variable).source or _rows_of(np.asarray(variable.value()))
    return _store(job, variable, axis, _read(job, variable, axis, rows))


def _replicate(job: Communicator, sharded: list[tuple[tf.Variable, int]]) -> None:
    """Small variables share a message."""
    stream = row_blocks.gathered(job, (_local_shards(job, variable, axis) for variable, axis in sharded))
    for variable, _ in sharded:
        _store(job, variable, None, itertools.islice(stream, len(row_blocks.cuts(variable, range(variable.shape[0])))))


def _local_shards(job: Communicator, variable: tf.Variable, axis: int | None) -> row_blocks.Shards:
    assert axis is not None
    if is_sharded(variable):
        return variable, axis, [np.asarray(shard.value()) for shard in local_shards(variable)]
    value = np.asarray(variable.value())  # this worker has replicated it already, and another has not
    return variable, axis, [value[row_blocks.along(axis, span)] for span in _spans(job, variable, axis)]


def _read(job: Communicator, variable: tf.Variable, axis: int | None, rows: Rows) -> Iterator[Block]:
    """The blocks that this worker's shards along `axis` need."""
    spans = _spans(job, variable, 0) if axis == 0 else [range(variable.shape[0])]
    cuts = row_blocks.cuts(variable, range(spans[0].start, spans[-1].stop))
    return ((each.start, np.asarray(rows(each.start, each.stop))) for each in cuts)


def _store(job: Communicator, variable: tf.Variable, axis: int | None, value: Iterable[Block]) -> None:
    """Writes `value` as shards along `axis`, or replicated if that is None, and frees the former placement."""
    if not stays_sharded(variable):
        _return_unused(job, [variable])
    spans = [range(variable.shape[0])] if axis is None else _spans(job, variable, axis)
    buffers = [_buffers.unwritten_tensor(_shape_of(variable, axis or 0, span), variable.dtype) for span in spans]
    for start, block in value:
        for span, (_, array) in zip(spans, buffers, strict=True):
            if axis:
                array[start : start + len(block)] = block[row_blocks.along(axis, span)]
            elif (first := max(start, span.start)) < (last := min(start + len(block), span.stop)):
                array[first - span.start : last - span.start] = block[first - start : last - start]
    former = local_shards(variable) if is_sharded(variable) else local_variables(job, variable, None)
    holders = local_variables(job, variable, axis)
    for holder, (tensor, _) in zip(holders, itertools.cycle(buffers), strict=False):
        tf.raw_ops.AssignVariableOp(resource=holder.handle, value=tensor)
    held = _storage(variable)
    held.axis, held.source, held.job = axis, None, job
    variable.__class__ = _private.PlainVariable if axis is None else _Sharded
    for unused in (each for each in former if all(each is not holder for holder in holders)):
        tf.raw_ops.AssignVariableOp(resource=unused.handle, value=tf.zeros([0], unused.dtype))


def _storage(variable: tf.Variable) -> _Storage:
    if _STORAGE not in vars(variable):
        setattr(variable, _STORAGE, _Storage())
    return getattr(variable, _STORAGE)


def _spans(job: Communicator, variable: tf.Variable, axis: int) -> list[range]:
    everyones = row_blocks.spans(variable.shape[axis], job.num_replicas)
    return [everyones[replica] for replica in Replicas.of(job).local]


def _shape_of(variable: tf.Variable, axis: int, span: range) -> list[int]:
    return [len(span) if each == axis else length for each, length in enumerate(variable.shape)]


def _rows_of(array: np.ndarray | tf.Tensor) -> Rows:
    return lambda start, stop: array[start:stop]
