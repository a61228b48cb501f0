"""Tells a learning rate that the program has changed from one that callbacks changed before the checkpoint."""

import warnings
import weakref

import keras

# For an optimizer that is used again in this process: the program's rate, and the one that training left.
_remembered: weakref.WeakKeyDictionary[keras.Optimizer, tuple[float, float]] = weakref.WeakKeyDictionary()


class LearningRates:
    """A schedule is no variable, so a checkpoint never overwrites it."""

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
        for optimizer, given, is_new, before in zip(
            self._optimizers, self.given, self._is_new, given_before, strict=False
        ):
            if (is_new or given != before) and given != (saved := float(optimizer.learning_rate)):
                optimizer.learning_rate.assign(given)
                warnings.warn(
                    f"The program's learning rate has changed since the checkpoint, so training goes on with {given:g} "
                    f"in place of the saved {saved:g}.",
                    stacklevel=2,
                )
