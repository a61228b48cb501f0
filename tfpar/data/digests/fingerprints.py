"""Tells whether two sources hold the same data: on two workers, or before and after a restart.

Workers compare samples, which is quick. A checkpoint has a larger sample, and the digests of all contents.
"""

import contextlib
import dataclasses
import inspect
import os
import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar._digests import repr_digest
from tfpar.compiler.analysis import function_digests, functions
from tfpar.data.adapters import columns, inspection
from tfpar.data.batch_shards import Leaf, checksum
from tfpar.data.digests.contents import Digests, by_length

EXAMPLES, ORDER = "other data", "another order"
CONTENTS = f"{EXAMPLES}/all rows and files"
FUNCTIONS = f"{EXAMPLES}/stages in TensorFlow {tf.__version__}, Keras {keras.__version__}"
THOROUGH, QUICK = 64 * 2**20, 2 * 2**20  # the most bytes to read of each array
_PROBED_FILES, _PROBED_BYTES, _PROBED_ELEMENTS = 16, 2**16, 2**20
_SELECTING = ("count", "index", "num_shards", "start", "stop", "step")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, tf.random.Generator, keras.Layer)


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Digests by key. A key is the words that report a difference, with any further detail after a slash.

    A difference in `facts` proves that this is another run. One in `hints` only suggests it.
    """

    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    hints: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __or__(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint(self.facts | other.facts, self.hints | other.hints)

    def differences(self, saved: Mapping[str, object], hints: bool = False) -> list[str]:
        """What only one side knows is no difference."""
        own = self.hints if hints else self.facts
        return list(dict.fromkeys(key.partition("/")[0] for key in own if saved.get(key, own[key]) != own[key]))


def completed(sample: Fingerprint, found: Digests) -> Fingerprint:
    """Adds the digests of all contents to a sample, and drops its fact `EXAMPLES` if some data could not be seen.

    Training may change a variable, and Python code its own numbers, so those are only hints.
    """
    facts = {name: each for name, each in sample.facts.items() if found.is_complete or name != EXAMPLES}
    facts |= {CONTENTS: found.examples} | ({FUNCTIONS: found.functions} if found.functions else {})
    hints = {f"{ORDER}/all rows": found.order} | ({f"{FUNCTIONS}/state": found.state} if found.state else {})
    return Fingerprint(facts, sample.hints | hints)


def of_function(function: functions.Function) -> int:
    """Equal on workers whose functions have the same ops, constants, tables and variables, in whichever folder."""

    def sampled(value: np.ndarray) -> int:
        flat = value.ravel()[:: max(1, value.size // _PROBED_ELEMENTS)]
        if value.dtype == object:
            return repr_digest([each for each in flat if not (each[:1] == b"/" != each and os.path.exists(each))])
        return checksum(flat.copy())

    return repr_digest(function_digests.describe(function, sampled))


def of_columns(data: object, budget: int) -> Fingerprint:
    """The same rows in another order are the same data, as far as the arrays fit in `budget` bytes each."""
    contents: list[object] = []
    order = 0
    for length, group in by_length(tf.nest.flatten(data)).items():
        hashes = []
        for column in group:
            rows = min(length, max(16, int(budget / max(8, columns.bytes_per_row(column)))))
            taken, probe = _without_folder(columns.take(column, np.linspace(0, length - 1, rows).round().astype(int)))
            if rows == length and isinstance(taken, tf.Tensor) and taken.shape.num_elements():
                hashes.append(tf.fingerprint(tf.reshape(taken, [length, -1])))
            else:
                probe = checksum(taken, probe)
            contents.append((tuple(column.shape), probe))
        if hashes:
            joint = tf.fingerprint(tf.concat(hashes, 1)).numpy().view(np.uint64)
            contents.append(int(joint.sum()))
            order = checksum(joint, order)
    return Fingerprint({EXAMPLES: repr_digest(contents)}, {ORDER: order})


def of_dataset(dataset: tf.data.Dataset, budget: int) -> Fingerprint:
    """Taken from the stages, since reading the dataset would move its shuffles on, and may give random values."""
    tensors, selection, shuffles = [], [], []
    for stage in inspection.stages(dataset, into_readers=True):
        kind = inspection.kind(stage)
        plain = (each for each in _private.dataset_tensors(stage) if each.dtype not in (tf.variant, tf.resource))
        tensors += [each if kind == "TensorSlice" else each[None] for each in plain]
        if kind in ("Take", "Skip", "Shard", "Range"):
            selection.append([inspection.argument(stage, name) for name in _SELECTING])
        elif kind == "Shuffle":
            shuffles.append([inspection.argument(stage, name) for name in ("buffer_size", "seed", "seed2")])
    held = of_columns(tensors, budget)
    facts = {} if inspection.has_python_source(dataset) else {EXAMPLES: repr_digest((held.facts, selection))}
    return Fingerprint(facts, {ORDER: repr_digest((held.hints, shuffles))})


class RandomnessWatch:
    """Looks for signs that Python code uses random numbers, and so need not give the same batches again."""

    has_used_generator = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = _global_random_state()
        yield
        self.has_used_generator |= _global_random_state() != before

    def may_be_random(self, owner: object) -> bool:
        """Also true if `owner` is, or reads from, something that cannot be looked into, such as a data loader."""
        if frame := getattr(owner, "gi_frame", None):
            held = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
        else:
            held = [*vars(owner).values()] if isinstance(owner, keras.utils.PyDataset) else [owner]
        return self.has_used_generator or any(isinstance(each, _GENERATORS) or _is_opaque(each) for each in held)


def _global_random_state() -> object:
    return random.getstate(), checksum(np.random.get_state(legacy=False)["state"])


def _is_opaque(value: object) -> bool:
    is_plain = type(value).__module__ == "builtins" and not inspect.isgenerator(value)
    return isinstance(value, Iterable) and not is_plain and not columns.is_array(value)


def _without_folder(rows: Leaf) -> tuple[Leaf, int]:
    """Files may lie in another folder after a restart, so their names below it and their first bytes count."""
    if not isinstance(rows, tf.Tensor) or rows.dtype != tf.string or not rows.shape.num_elements():
        return rows, 0
    names = rows.numpy().ravel().tolist()
    if not os.path.isfile(names[0]):
        return rows, 0
    probe, folder = 0, os.path.commonpath([os.path.dirname(os.path.abspath(name)) for name in names])
    for name in filter(os.path.isfile, sorted(names)[:: max(1, len(names) // _PROBED_FILES)]):
        with open(name, "rb") as file:
            probe = zlib.crc32(file.read(_PROBED_BYTES), probe ^ os.path.getsize(name) % 2**32)
    return tf.constant([os.path.abspath(name)[len(folder) :] for name in names], shape=rows.shape), probe
