"""What decides a tf.data.Dataset's elements, found without moving its shuffles on or running its Python code."""

import os
import re
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar._digests import hashed
from tfpar.compiler.analysis import file_names, function_digests, functions
from tfpar.compiler.analysis.file_names import FileNames
from tfpar.compiler.analysis.functions import Function
from tfpar.data.adapters import inspection
from tfpar.data.adapters.columns import Column
from tfpar.data.adapters.inspection import kind, summary
from tfpar.data.digests import python_data
from tfpar.data.digests.contents import Contents, Digests

_KEEP_ALL = {"Shuffle", "Prefetch", "Options", "Cache", "AssertCardinality", "Name", "Snapshot"}
_SELECT_BY_PLACE = {"Take", "Skip", "Shard", "TakeWhile"}
_SOURCES = {"TensorSlice", "Tensor", "SparseTensorSlice"}
# Attributes of stages that are names, seeds, examples, or only matter for speed.
_NO_SETTINGS = re.compile(
    r"self_|name|metadata|seed|tensors|num_parallel|buffer_|prefetch_|deterministic|use_|force_|preserve_"
)
_MOST_ELEMENTS = 10**9


def of_dataset(dataset: tf.data.Dataset, seen: Contents) -> Digests:
    stages = list(inspection.stages(dataset, into_readers=True))
    applied = [(each, stage) for stage in stages for each in _private.dataset_functions(stage)]
    rows, order = seen.of_columns(column for stage in stages for column in _held_by(stage, seen))
    files = [_files_of(stage, seen) for stage in stages]
    files += [_files_read(function, stage, seen) for function, stage in reversed(applied)]
    last_batch = next((stage for stage in stages if "Batch" in kind(stage)), None)  # its size is not part of the data
    settings = [
        (kind(stage).removeprefix("Parallel"), [(name, [*map(seen.of_constant, values)]) for name, values in found])
        for stage in stages
        if kind(stage) not in _KEEP_ALL and _private.dataset_behind(stage) is None
        for found in [_settings(stage, *["batch_size"] * (stage is last_batch))]
    ]
    selection = None
    if any(kind(stage) in _SELECT_BY_PLACE for stage in stages):  # then the order tells which examples are used
        fixed = [each for each in stages if inspection.argument(each, "reshuffle_each_iteration") is False]
        selection = order, [[inspection.argument(each, name) for name in ("seed", "seed2")] for each in fixed]
    found = Digests(hashed((rows, selection, [*filter(None, files)])), order, hashed(settings))
    return with_functions(found, [function for function, _ in applied], seen)


def with_functions(found: Digests, applied: list[Function], seen: Contents) -> Digests:
    """Adds what these functions compute, and the examples that their Python calls hold."""
    calls = [call for function in applied for call in _python_calls(function)]
    held = [seen.of_arrays(columns).examples for columns in map(python_data.columns_of, calls) if columns]
    described = [function_digests.describe(function, seen.of_constant) for function in applied]
    return Digests(
        hashed((found.examples, held)),
        found.order,
        hashed((found.functions, [each.digest for each in described])),
        hashed((found.state, [each.variables for each in described], [*map(python_data.code_of, calls)])),
        seen.is_complete and not any(map(function_digests.holds_other_data, applied)),
    )


def of_files_read(function: Function, elements: tf.data.Dataset | None, seen: Contents) -> str | None:
    """The files that `function` reads for these elements, whose tensors are its arguments."""
    names, specs = FileNames(function), tf.nest.flatten(None if elements is None else elements.element_spec)
    is_dense = all(isinstance(each, tf.TensorSpec) for each in specs)
    if not names or elements is None or not is_dense or len(function.inputs) != len(specs + function.captured_inputs):
        return seen.of_files_read(names, None)
    return seen.of_files_read(names, elements.map(lambda *element: names(tf.nest.flatten(element))))


def unshuffled(stage: tf.data.Dataset, seen: Contents) -> tf.data.Dataset | None:
    """A dataset with at least the same elements, to read on the side. None if that may have an effect or never end."""
    found = _unshuffled(stage) if seen.is_complete else None  # a file that was not seen may be a pipe
    return found if found is not None and tf.data.INFINITE_CARDINALITY != found.cardinality() < _MOST_ELEMENTS else None


def _unshuffled(stage: tf.data.Dataset) -> tf.data.Dataset | None:
    name, behind = kind(stage), _private.dataset_behind(stage)
    if behind is not None:
        return _unshuffled(behind)
    inputs = _private.dataset_inputs(stage)
    sources = [each for each in map(_unshuffled, inputs) if each is not None]
    applied = _private.dataset_functions(stage)
    can_run_again = (function_digests.is_repeatable(f) and not function_digests.may_never_end(f) for f in applied)
    if len(sources) < len(inputs) or not all(can_run_again):
        return None
    if name == "Random":
        return tf.data.Dataset.range(1).repeat()
    if name in _KEEP_ALL or name == "Repeat":
        return sources[0]
    if all(new is old for new, old in zip(sources, inputs, strict=True)):
        return stage if name != "Variant" else None
    if name in _SELECT_BY_PLACE:
        return sources[0]
    if name == "Zip" and stage.cardinality() != tf.data.INFINITE_CARDINALITY:
        pairs = zip(sources, inputs, strict=True)
        sources = [new.repeat() if old.cardinality() == tf.data.INFINITE_CARDINALITY else new for new, old in pairs]
    return inspection.rebuilt(stage, sources)


def _files_read(function: Function, stage: tf.data.Dataset, seen: Contents) -> str | None:
    if not file_names.may_read_files(function):
        return None
    inputs = _private.dataset_inputs(stage)
    return of_files_read(function, unshuffled(inputs[0], seen) if len(inputs) == 1 else None, seen)


def _files_of(stage: tf.data.Dataset, seen: Contents) -> str | None:
    """The digest of the files that a source such as TFRecordDataset opens by itself."""
    if _private.dataset_inputs(stage) or _private.dataset_behind(stage) is not None:
        return None
    seen.is_complete &= kind(stage) in _SOURCES | {"Range", "Random", "Csv", "Load"}
    texts = [text for _, values in _settings(stage) for each in values if each.dtype == object for text in each.flat]
    if kind(stage) == "Load":
        folder = os.fsdecode(inspection.argument(stage, "path"))
        texts = [os.fsencode(os.path.join(at, name)) for at, _, names in tf.io.gfile.walk(folder) for name in names]
    return hashed(seen.of_files(sorted(texts))) if texts else None


def _held_by(stage: tf.data.Dataset, seen: Contents) -> list[Column]:
    if kind(stage) not in _SOURCES:
        return []
    specs = tf.nest.flatten(stage.element_spec)
    if all(isinstance(each, tf.TensorSpec) for each in specs) and kind(stage) != "SparseTensorSlice":
        return [each if kind(stage) == "TensorSlice" else each[None] for each in _private.dataset_tensors(stage)]
    if any(isinstance(each, tf.data.DatasetSpec) for each in specs):
        seen.is_complete = False
        return []
    return list(stage.map(summary).batch(max(1, len(stage))))  # ragged and sparse rows are held in opaque tensors


def _settings(stage: tf.data.Dataset, *left_out: str) -> Iterator[tuple[str, list[np.ndarray]]]:
    for name, value in sorted(_private.dataset_settings(stage).items()):
        if not _NO_SETTINGS.match(name) and name not in left_out:
            leaves = [each for each in tf.nest.flatten(value) if _is_plain(each)]
            if leaves:
                tensors = map(tf.convert_to_tensor, leaves)
                yield name, [np.asarray(each.numpy(), each.dtype.as_numpy_dtype) for each in tensors]


def _is_plain(value: object) -> bool:
    if isinstance(value, tf.Tensor):
        return value.dtype not in (tf.variant, tf.resource) and not tf.is_symbolic_tensor(value)
    return isinstance(value, int | float | str | bytes | np.ndarray | np.generic)


def _python_calls(function: Function) -> list[object]:
    graphs = dict.fromkeys(op.graph for op in functions.all_ops(function.graph))
    return [each for graph in graphs for each in _private.python_calls(graph)]
