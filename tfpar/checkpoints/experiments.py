"""What decides a run's result besides its data, and how a checkpoint's run differs in that."""

import collections
import dataclasses
import random
import warnings
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfpar._digests import repr_digest
from tfpar._version import __version__
from tfpar.checkpoints import descriptions
from tfpar.compiler.analysis import digests
from tfpar.data.batch_shards import checksum, count_rows, row_leaves
from tfpar.data.digests.fingerprints import Fingerprint
from tfpar.data.source import Source
from tfpar.runtime.runner import Runner
from tfpar.runtime.tracing import batch_types
from tfpar.runtime.tracing.components import Components
from tfpar.runtime.tracing.trace import Trace
from tfpar.runtime.variables import sharding
from tfpar.runtime.variables.inventory import Inventory, storage

ANOTHER_STEP = "a step with other ops or constants"
BATCH_SIZE = "another batch size"
_MOST_NAMED = 3
_NO_SEED = 87654321  # what TensorFlow takes for the global seed where none was set
# For an optimizer that is used again in this process: the program's rate, and the one that training left.
_remembered: weakref.WeakKeyDictionary[keras.Optimizer, tuple[float, float]] = weakref.WeakKeyDictionary()


class Verdict(NamedTuple):
    """Words for what differs: `proved` makes another experiment, and `suspected` may."""

    proved: list[str]
    suspected: list[str]
    is_complete: bool = True  # whether all was compared


class Experiment:
    """It is made before training or a callback has changed anything. Only the chief's contents count."""

    def __init__(self, runner: Runner, step: object, arguments: Mapping[str, object]) -> None:
        self._runner, inventory, options = runner, Inventory(runner.step_spec.roots), runner.step_spec.options
        arguments = {**arguments, "compression": options.compression}
        if _has_batch_norm(inventory):
            arguments |= {"batch_norm": options.batch_norm, "micro_batch_size": options.micro_batch_size}
        self._arguments = {name: str(value) for name, value in arguments.items()}
        self._settings = _settings(inventory) if runner.job.is_chief else {}
        self._start = _start(inventory) if runner.job.is_chief else {}
        self._code = {f"step/{descriptions.VERSIONS}": str(descriptions.digest(step))}  # where no graph tells
        self.first_epoch = 0  # of the call, for `fit`
        self._traced: tuple[Trace, dict[str, Any]] | None = None
        self.callbacks_may_change_step = False  # so that a restart need not trace what the first run did

    def contents(self) -> dict[str, object]:
        """For a checkpoint."""
        return {
            "arguments": self._arguments,
            "settings": self._settings,
            "start": self._start,
            "step": self._step(),
            "code": self._code,
            "first epoch": self.first_epoch,
            "versions": descriptions.VERSIONS,
        }

    def other_arguments(self, saved: Mapping[str, Any]) -> list[str]:
        return differences(saved["arguments"], self._arguments)

    def go_on_from(self, saved: Mapping[str, Any]) -> list[str]:
        """The run keeps the start that it had. Returns how this program's differs."""
        before, now = saved["start"], self._start
        self._start = before or now
        return list(dict.fromkeys(key.partition("/")[0] for key in now if before.get(key, now[key]) != now[key]))

    def compare_step(self, saved: Mapping[str, Any], may_trace: bool) -> Verdict:
        """The graph decides where it can. The settings name the difference, and decide elsewhere.

        With `may_trace`, the step is traced again if the checkpoint's run had other shapes or replicas.
        """
        is_other, is_complete = self._compare_graphs(saved, may_trace)
        if is_complete and not is_other and not self.callbacks_may_change_step:
            return Verdict([], [])
        if named := self._other_settings(saved["settings"]):
            return Verdict(named[:_MOST_NAMED], [])
        if is_other:
            return Verdict([], [ANOTHER_STEP]) if self.callbacks_may_change_step else Verdict([ANOTHER_STEP], [])
        return Verdict([], [] if is_complete else differences(saved["code"], self._code), is_complete)

    def has_step_of(self, saved: Mapping[str, Any]) -> bool | None:
        """By the graph alone. None if that does not tell."""
        is_other, is_complete = self._compare_graphs(saved, may_trace=True)
        return False if is_other else is_complete or None

    def _compare_graphs(self, saved: Mapping[str, Any], may_trace: bool) -> tuple[bool, bool]:
        """Whether they differ, and whether all was compared."""
        before, now, trace = saved["step"], self._step(), self._runner.trace
        if not (before and now and before["traced with"] == now["traced with"]):
            return False, False
        if may_trace and before["form"] != now["form"]:
            now = self._traced_like(before, lengths_vary=bool(trace and trace.lengths_vary))
        if before["form"] == now["form"] and before["digest"] != now["digest"] and trace and trace.lengths_vary:
            now = self._traced_like(before, lengths_vary=False)  # as the checkpoint's step may have been
        return (before["digest"] != now["digest"], now["complete"]) if before["form"] == now["form"] else (False, False)

    def _other_settings(self, before: Mapping[str, Mapping[str, str]]) -> list[str]:
        if before.keys() != self._settings.keys():  # as when only one of the programs had built its layers
            return []
        return [f"{each} in {name}" for name, own in self._settings.items() for each in differences(before[name], own)]

    def _step(self) -> dict[str, Any] | None:
        runner, trace = self._runner, self._runner.trace
        if trace is None:
            return None
        if self._traced is None or self._traced[0] is not trace:
            # Only BatchNormalization is traced otherwise where the batch is sharded.
            is_sharded = runner.job.num_replicas > 1 or bool(runner.step_spec.options.micro_batch_size)
            variant = batch_types.shapes_of(trace.spec), is_sharded and _has_batch_norm(trace.inventory)
            device = "CPU" if runner.job.backend.is_on_cpu else "GPU"  # Keras chooses some ops by it
            versions = f"tfpar {__version__}, TensorFlow {tf.__version__}, Keras {keras.__version__}, {device}"
            self._traced = trace, {"traced with": versions, "form": variant} | self._digest(trace)
        return self._traced[1]

    def _traced_like(self, before: Mapping[str, Any], lengths_vary: bool) -> dict[str, Any]:
        runner, (shapes, is_sharded) = self._runner, before["form"]
        assert runner.trace
        options = dataclasses.replace(runner.step_spec.options, micro_batch_size=None)
        step_spec = dataclasses.replace(runner.step_spec, options=options)
        try:
            spec = batch_types.with_shapes(runner.trace.spec, shapes)
            components = Components(spec, (0,) * len(row_leaves(spec)))
            trace = Trace(step_spec, components, 1 + is_sharded, runner.job.backend.is_on_cpu, False, lengths_vary)
        except Exception:  # from the user's code. The checkpoint's step could be traced so, and this is another.
            return {**before, "digest": None}
        return {**before, **self._digest(trace)}

    def _digest(self, trace: Trace) -> dict[str, object]:
        entries = enumerate(self._runner.state.inventory.entries)
        digest = digests.of_step(trace.function, {id(entry.variable.handle): index for index, entry in entries})
        return {"digest": digest.text, "complete": digest.is_complete}


class LearningRates:
    """Tells a rate that the program has changed from one that callbacks changed before the checkpoint.

    A schedule is no variable, so a checkpoint never overwrites it.
    """

    def __init__(self, optimizers: list[keras.Optimizer]) -> None:
        self._optimizers = [each for each in optimizers if isinstance(each.learning_rate, keras.Variable)]
        self.given: list[float] = []
        self._is_new: list[bool] = []
        for optimizer in self._optimizers:
            now = float(optimizer.learning_rate)
            given, left = _remembered.get(optimizer, (now, now))
            self.given.append(given if now == left else now)
            self._is_new.append(now != left)

    def remember(self) -> None:
        for optimizer, given in zip(self._optimizers, self.given, strict=True):
            _remembered[optimizer] = given, float(optimizer.learning_rate)

    def now(self) -> list[float]:
        return [float(optimizer.learning_rate) for optimizer in self._optimizers]

    def set(self, rates: list[float]) -> None:
        for optimizer, rate in zip(self._optimizers, rates, strict=False):
            optimizer.learning_rate.assign(rate)

    def differences(self, given_before: list[float]) -> list[str]:
        pairs = zip(given_before, self.given, strict=False)
        return [f"learning_rate={before:g} (now {now:g})" for before, now in pairs if before != now]

    def honour(self, given_before: list[float]) -> None:
        """Call it when a checkpoint has set the rates. `given_before` is what the program gave then."""
        rates = zip(self._optimizers, self.given, self._is_new, given_before, strict=False)
        for optimizer, given, is_new, before in rates:
            if (is_new or given != before) and given != (saved := float(optimizer.learning_rate)):
                optimizer.learning_rate.assign(given)
                warnings.warn(
                    f"The program's learning rate has changed since the checkpoint, so training goes on with {given:g} "
                    f"in place of the saved {saved:g}.",
                    stacklevel=2,
                )


def of_data(source: Source) -> Fingerprint:
    """Python's batches have no batch size but the first one's, which may be chance. All workers call it."""
    sample = source.sample() if source.runs_python else None
    return source.fingerprint() | Fingerprint(hints={} if sample is None else {BATCH_SIZE: count_rows(sample)})


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """What only one side knows is no difference. After a slash in its name, a value is a digest."""
    return [
        f"another {name.partition('/')[0]}" if "/" in name else f"{name}={before[name]} (now {value})"
        for name, value in now.items()
        if before.get(name, value) != value
    ]


def _has_batch_norm(inventory: Inventory) -> bool:
    return any(isinstance(each, keras.layers.BatchNormalization) for each in inventory.layers)


def _settings(inventory: Inventory) -> dict[str, dict[str, str]]:
    """Each object goes by its class and its number among those, since Keras's names depend on what was made before."""
    found, counts = {}, collections.Counter[str]()
    for owner in (*inventory.layers, *inventory.optimizers, *inventory.metrics):
        kind = type(owner).__name__
        counts[kind] += 1
        found[f"{kind} {counts[kind]}"] = descriptions.settings(owner)
    return found


def _start(inventory: Inventory) -> dict[str, int | None]:
    """Digests of the seed, and of those first values that every start of one program repeats."""
    others = {id(storage(each)) for owner in (*inventory.optimizers, *inventory.metrics) for each in owner.variables}
    floats = (entry.variable for entry in inventory.entries if entry.variable.dtype.is_floating)
    variables = [each for each in floats if id(each) not in others]
    # Biases, scales and statistics start as constants, unless they were loaded.
    of_layers = {id(storage(each)) for layer in inventory.layers for each in layer.weights}
    repeated = [each for each in variables if each.shape.rank in ((0, 1) if id(each) in of_layers else (0,))]
    seed = tf.compat.v1.get_seed(0)[0]
    groups = {"unseeded": repeated}
    if seed != _NO_SEED:  # Keras's initializers take their seeds from Python's generator
        groups[str(repr_digest(random.getstate()))] = variables
    found: dict[str, int | None] = {"another seed": seed}
    for name, group in groups.items():
        checksums = [checksum(each.value()) for each in group if not sharding.is_sharded(each)]
        found[f"other starting values/{name}/{len(checksums)}"] = repr_digest(checksums)
    return found
