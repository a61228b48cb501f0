"""The time that a step waits at its collectives, whatever their size, and whether local BatchNorm would save much."""

import dataclasses

from tfpar.diagnostics.tables import time_text

_WORTH_ANOTHER_RESULT = 0.1  # of a step's time


@dataclasses.dataclass(frozen=True)
class Waits:
    """`seconds` is for each wait: the link's latency, and on GPUs the host's."""

    count: int  # of the collectives that the step cannot go on without
    of_batch_norm: int  # those that batch_norm="local" removes
    seconds: float
    link: str
    compute_seconds: float  # of the step without them
    is_compute_estimated: bool

    @property
    def saving(self) -> float:
        """The part of the step's time that batch_norm="local" saves."""
        return self.of_batch_norm * self.seconds / (self.compute_seconds + self.count * self.seconds)

    @property
    def advice(self) -> str | None:
        if self.saving < _WORTH_ANOTHER_RESULT:
            return None
        return (
            f'batch_norm="local" would remove {self.of_batch_norm} of these waits, and save about {self.saving:.0%} of '
            "the step. It gives up the result of one device: each replica normalises its own rows."
        )

    def lines(self) -> list[str]:
        compute = "a rough estimate of " * self.is_compute_estimated + time_text(self.compute_seconds)
        summary = (
            f"The step waits at {self.count} collective(s), {time_text(self.seconds)} each ({self.link}): "
            f"{time_text(self.count * self.seconds)}, beside {compute} of computing."
        )
        return [summary, *filter(None, [self.advice])]
