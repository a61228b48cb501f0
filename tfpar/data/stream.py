"""Cuts passes over a source into epochs, as Keras does."""

import dataclasses
import warnings

from tfpar.data.source import Cursor, Source


@dataclasses.dataclass
class Position:
    """How far the data has been read: all that is needed to go on from here."""

    seed: int = 0
    passes: int = 0
    offset: int = 0  # batches used of the current pass


class Stream:
    """With `steps`, an epoch is that many batches and the next one goes on where it stopped."""

    def __init__(self, source: Source, steps: int | None, position: Position) -> None:
        if source.endless and steps is None:
            raise ValueError(
                "The data never ends, so an epoch needs a length. Pass `steps_per_epoch`, `validation_steps` "
                "or `steps`, or remove `.repeat()`."
            )
        self.source, self.position, self._steps = source, position, steps
        self._cursor: Cursor | None = None
        self.has_yielded = False

    @property
    def epoch_length(self) -> int | None:
        return self._steps or self.source.length

    def reopen_like_keras(self) -> None:
        """After an epoch of known length Keras opens an iterator that it never reads, which moves a shuffle on."""
        if self._steps is None and self.source.length is not None:
            self.source.skip_pass(0)

    def resume(self, position: Position, first_pass: int, epochs: int) -> None:
        """Catches up with `position`, which `epochs` epochs, from pass `first_pass` on, reached before a restart."""
        for _ in range(epochs):
            self.source.begin_epoch()
            self.source.end_epoch()
        for _ in range(first_pass, position.passes):
            self.source.skip_pass(0)
            self.reopen_like_keras()
        self.position, self.has_yielded = position, True

    def begin_epoch(self, done: int = 0) -> Cursor:
        """The cursor for an epoch, of which `done` steps were made before a restart."""
        self.source.begin_epoch()
        if self._cursor is None:
            self._cursor = self.source.open(self.position.passes, self.position.seed, self.position.offset)
        self._cursor.allow(self._steps and self._steps - done)
        return self._cursor

    def steps_left(self, done: int) -> int | None:
        """How many more steps this epoch can have, after `done`; None if only reading will tell."""
        limits = [] if self._steps is None else [self._steps - done]
        if self.source.length is not None:
            limits.append(self.source.length - self.position.offset)
        return min(limits, default=None)

    def end_epoch(self, done: int, stopped: bool) -> None:
        short = self._steps is not None and done < self._steps and not stopped
        self.has_yielded |= done > 0
        if short and done:
            advice = "Call `.repeat()` on the dataset, or ask for fewer steps."
            warnings.warn(f"The data ran out after {done} of {self._steps} steps. {advice}", stacklevel=2)
        if short or self._steps is None or self.position.offset == self.source.length:
            self.close()
            self.position.passes += 1
            self.position.offset = 0
        if not stopped:  # Keras leaves such an epoch without telling the data
            self.source.end_epoch()

    def close(self) -> None:
        if self._cursor is not None:
            self._cursor.close()
            self._cursor = None
