"""What acts between graph calls: callbacks, progress, checkpoints and profiling."""

from tfpar.runtime.results import Totals


class Observer:
    """Is called between graph calls, at the same steps on every worker."""

    stride: int | None = None  # the most steps that may pass between calls; None leaves it to the engine

    def before(self, totals: Totals) -> None:
        pass

    def after(self, totals: Totals) -> bool:
        """Returns True, on every worker alike, to end the pass."""
        return False

    def steps_until_due(self) -> int | None:
        """How soon `after` must be called, for an observer that acts at certain steps."""
        return None


class Observers(Observer):
    """Several, in order. Once one ends the pass, the later ones are not called."""

    def __init__(self, *members: Observer | None) -> None:
        self._members = [member for member in members if member]
        self.stride = min(filter(None, (member.stride for member in self._members)), default=None)

    def before(self, totals: Totals) -> None:
        for member in self._members:
            member.before(totals)

    def after(self, totals: Totals) -> bool:
        return any(member.after(totals) for member in self._members)

    def steps_until_due(self) -> int | None:
        return min(filter(None, (member.steps_until_due() for member in self._members)), default=None)
