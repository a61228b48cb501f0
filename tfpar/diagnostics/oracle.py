"""Runs a step as plain, uncompiled Keras does on one device, from any values of its variables."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfpar import _private
from tfpar._random_state import keeping_random_state
from tfpar.diagnostics.comparing import Run
from tfpar.runtime.results import Logs
from tfpar.runtime.tracing import hooks
from tfpar.runtime.variables.inventory import Inventory, is_finite, storage, walk

Values = list[np.ndarray]
_MOST_IDLE_STEPS = 4  # besides those that accumulate gradients
_LOSS_SCALE_HEADROOM = 8


class UnfitError(ValueError):
    """The step cannot be compared with one device's. The message says what to do."""


class Oracle:
    """Its runs have the values of `variables`, and then the scalars that the step returned, as `log_names` lists.

    `weights` are the indices of the variables that it trains.
    A step with stateful random ops, as from `tf.random`, is traced for each run, since their kernels keep the state.
    """

    def __init__(
        self,
        step: Callable[[object], object],
        batch: object,
        variables: Sequence[tf.Variable],
        weights: Iterable[int],
        inventory: Inventory,
        has_stateful_random_ops: bool,
    ) -> None:
        self._step, self._batch, self._variables = step, batch, variables
        self._layers, self._optimizers = inventory.layers, inventory.optimizers
        self._retraces = has_stateful_random_ops
        self._function: Callable[[object], list[tf.Tensor]] | None = None
        self._weights = list(weights)
        self.log_names: list[str] = []

    def read(self) -> Values:
        return [np.asarray(each.numpy()) for each in self._variables]

    def write(self, values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self._variables, values, strict=False):
            variable.assign(value)

    def with_logs(self, before: Sequence[np.ndarray], logs: Sequence[object]) -> Run:
        """The run that has led from `before` to the present values."""
        scalars = [np.asarray(each, np.float32) for each in logs]
        return Run([*before[: len(self._variables)], *map(np.zeros_like, scalars)], [*self.read(), *scalars])

    def runs_to_compare(self) -> list[Run]:
        """The next step, and the first that trains every weight if that comes soon after.

        A step may train nothing because it accumulates, or has a learning rate of zero in a warm-up; and it trains
        nothing before a layer that starts at zero.
        """
        accumulated = max((each.gradient_accumulation_steps or 1 for each in self._optimizers), default=0)
        first = last = self._without_overflow(self.read())
        if self._diverges(first):
            raise UnfitError(
                "Plain Keras's own step leaves NaN or infinity in the weights, so there is nothing to compare with. "
                "Check the first batch, the loss and the learning rate."
            )
        runs, updates = [first], 0
        for _ in range(accumulated * _MOST_IDLE_STEPS):
            moved = [not np.array_equal(last.before[index], last.after[index]) for index in self._weights]
            if any(moved) and not self._diverges(last):
                runs, updates = [first, last][: 1 + (last is not first)], updates + 1
            if all(moved) or updates == 2:
                break
            last = self._without_overflow(last.after, has_headroom=True)
        return runs

    def probes(self, start: Sequence[np.ndarray], rounding: float) -> Iterator[Run]:
        """Runs that differ from the plain one by rounding alone.

        Under mixed precision, the first computes each layer in float32. That shows the errors that do not average out,
        such as those of a CPU's long sums in bfloat16. The others start from weights that are off by about `rounding`
        of their size, each once up and once down.
        """
        if mixed := list(filter(_can_widen, self._layers)):
            with contextlib.suppress(TypeError, ValueError):  # a layer may insist on its type
                with contextlib.ExitStack() as stack:
                    for layer in mixed:
                        stack.enter_context(_widened(layer))
                    run = self._run(start, has_own_trace=True)
                yield run
        generator = np.random.default_rng(0)
        while True:
            offsets = {i: rounding * generator.standard_normal(start[i].shape, np.float32) for i in self._weights}
            for sign in 1, -1:
                moved = {i: np.asarray(start[i] * (1 + sign * each), start[i].dtype) for i, each in offsets.items()}
                yield self._run([moved.get(index, value) for index, value in enumerate(start)])

    def _diverges(self, run: Run) -> bool:
        return not all(is_finite(run.after[index]) for index in self._weights)

    def _without_overflow(self, start: Sequence[np.ndarray], has_headroom: bool = False) -> Run:
        """Lowers each loss scale until no step comes near to overflowing, where rounding would decide about it."""
        scalers = (each for each in self._optimizers if isinstance(each, keras.optimizers.LossScaleOptimizer))
        scales = {id(storage(each.dynamic_scale)) for each in scalers if each.built}
        places, values = [index for index, each in enumerate(self._variables) if id(each) in scales], list(start)
        while True:
            run = self._run(values)
            overflown = [index for index in places if run.after[index] < values[index]]
            if not overflown and (has_headroom or not places):
                return run
            has_headroom = not overflown
            for index in overflown or places:
                values[index] = np.asarray(values[index] / np.float32(_LOSS_SCALE_HEADROOM))
                if values[index] < 2.0**-24:
                    raise UnfitError(
                        "Plain Keras's own gradients overflow at every loss scale, so there is nothing to compare "
                        "with. Check the first batch and the loss for NaN, or train in mixed_bfloat16."
                    )

    def _run(self, start: Sequence[np.ndarray], has_own_trace: bool = False) -> Run:
        self.write(start)
        try:
            with keeping_random_state():
                function = None if has_own_trace else self._function
                function = function or tf.function(self._traced, autograph=False).get_concrete_function(self._batch)
                self._function = self._function if has_own_trace or self._retraces else function
                return self.with_logs(start, function(self._batch))
        except tf.errors.ResourceExhaustedError as error:
            raise UnfitError(
                "tfpar.verify runs plain Keras on one device with the entire global batch, which does not fit in its "
                "memory. Pass a smaller batch_size, or a smaller model of the same layers."
            ) from error

    def _traced(self, batch: object) -> list[tf.Tensor]:
        with _private.fresh_traces():  # a nested tf.function must not keep variables that will be undone
            logs = Logs(self._step(batch), "means")
        scalars = named_scalars(logs.pack([each if each.shape.rank == 0 else None for each in logs.tensors]))
        self.log_names = list(scalars)
        return [tf.cast(each, tf.float32) for each in scalars.values()]


def named_scalars(logs: object) -> dict[str, object]:
    leaves = keras.tree.flatten_with_path(logs)
    return {"/".join(map(str, ("logs", *path))): leaf for path, leaf in leaves if leaf is not None}


def _can_widen(layer: keras.Layer) -> bool:
    """A layer with random ops cannot be widened, since they give other numbers in another type."""
    is_leaf = not any(isinstance(each, keras.Layer | keras.random.SeedGenerator) for each in list(walk([layer]))[1:])
    return is_leaf and layer.dtype_policy.name.startswith("mixed_")


@contextlib.contextmanager
def _widened(layer: keras.Layer) -> Iterator[None]:
    policy = layer.dtype_policy

    def narrowed(value: object) -> object:
        return tf.cast(value, policy.compute_dtype) if getattr(value, "dtype", None) == tf.float32 else value

    def call(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        return keras.tree.map_structure(narrowed, original(*args, **kwargs))

    layer.dtype_policy = "float32"
    try:
        with hooks.wrapping(layer, "call", call):
            yield
    finally:
        layer.dtype_policy = policy
