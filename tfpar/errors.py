"""The exceptions that tfpar raises beyond Python's own."""

from collections.abc import Sequence

OUT_OF_MEMORY_ADVICE = (
    'To train in less memory with the same result, pass micro_batch_size="auto" (or a number of rows) or '
    'recompute=True. If the weights are what is large, pass shard="all" or shard=[layers], and build the model in '
    "`with tfpar.sharded():`. `tfpar plan` shows what needs the memory."
)


class SetupError(ValueError, RuntimeError):
    """The job cannot start with this environment, backend, devices or hosts. The message names the fix."""


class WorkerError(RuntimeError):
    """Another worker failed, or was lost.

    Attributes:
        ranks: The ranks of the workers at fault; empty if they are not known.
    """

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class VerificationError(RuntimeError):
    """`tfpar.verify` has found that tfpar's step differs from plain Keras's.

    Attributes:
        layers: The names of the layers that differ.
        difference: The largest difference, relative to the change that Keras made to that variable; infinite for a NaN.
    """

    def __init__(self, message: str, layers: Sequence[str] = (), difference: float = 0.0) -> None:
        super().__init__(message)
        self.layers, self.difference = tuple(layers), difference


class Interrupted(SystemExit):
    """A job with a `checkpoint_dir` has saved and stopped for a signal. `code` is 128 plus the signal's number."""
