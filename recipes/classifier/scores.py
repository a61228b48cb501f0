"""Figures for a model's probabilities. Labels are class indices, or rows with a 0 or 1 for each class."""

import dataclasses
import functools

import numpy as np

THRESHOLD = 0.5  # from which a probability counts as a yes, if an image can have several labels


@dataclasses.dataclass(frozen=True)
class Scores:
    """Means over the classes leave out those that have no image."""

    labels: np.ndarray
    probabilities: np.ndarray

    @property
    def is_multi_label(self) -> bool:
        return self.labels.ndim == 2

    @functools.cached_property
    def truth(self) -> np.ndarray:
        return self.labels > 0 if self.is_multi_label else self._as_rows(self.labels)

    @functools.cached_property
    def answers(self) -> np.ndarray:
        return self.probabilities >= THRESHOLD if self.is_multi_label else self._as_rows(self.probabilities.argmax(1))

    @property
    def accuracy(self) -> float:
        """With several labels, that of all answers of yes or no."""
        is_right = self.truth == self.answers
        return float(np.mean(is_right if self.is_multi_label else is_right.all(1)))

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes. With several labels, of each class's yes and no."""
        recalls = [_ratio(self.truth & self.answers, self.truth)]
        recalls += [_ratio(~self.truth & ~self.answers, ~self.truth)] * self.is_multi_label
        return float(np.nanmean(np.array(recalls)[:, self.truth.any(0)]))

    @property
    def mean_average_precision(self) -> float:
        return float(np.nanmean(self._average_precisions))

    @property
    def score(self) -> float:
        """What chooses the best epoch. A constant answer gets no more than chance."""
        return self.mean_average_precision if self.is_multi_label else self.balanced_accuracy

    def per_class(self, names: list[str]) -> dict[str, dict[str, float | None]]:
        """A figure that would divide by zero is None."""
        hits, truth, answers = self.truth & self.answers, self.truth, self.answers
        columns = {"images": truth.sum(0), "recall": _ratio(hits, truth), "precision": _ratio(hits, answers)}
        columns["f1"] = 2 * _ratio(hits, np.concatenate([truth, answers]))
        columns |= {"average_precision": self._average_precisions} if self.is_multi_label else {}
        return {
            name: {key: None if np.isnan(each[index]) else each[index].item() for key, each in columns.items()}
            for index, name in enumerate(names)
        }

    def confusions(self) -> np.ndarray:
        """How many images of each class got each answer. With several labels, only the answers that are wrong."""
        answers = self.answers & ~self.truth if self.is_multi_label else self.answers
        return (self.truth.T.astype(np.float32) @ answers.astype(np.float32)).astype(int)

    def worst_mistakes(self, count: int) -> np.ndarray:
        """The images that were wrong with the most confidence, the worst first."""
        is_wrong = self.truth != self.answers if self.is_multi_label else self.answers & ~self.truth
        confidence = np.where(is_wrong, np.abs(self.probabilities - self.truth), 0).max(1)
        return np.argsort(-confidence, kind="stable")[: min(count, is_wrong.any(1).sum())]

    @functools.cached_property
    def _average_precisions(self) -> np.ndarray:
        """For each class, the mean over its images of the precision among all images that rank at least as high."""
        found = np.full(self.truth.shape[1], np.nan)
        for index in np.flatnonzero(self.truth.any(0)):
            ranked = np.sort(-self.probabilities[:, index])
            own = np.sort(-self.probabilities[self.truth[:, index], index])
            found[index] = np.mean(np.searchsorted(own, own, "right") / np.searchsorted(ranked, own, "right"))
        return found

    def _as_rows(self, indices: np.ndarray) -> np.ndarray:
        return indices[:, None] == np.arange(self.probabilities.shape[1])


def _ratio(counted: np.ndarray, among: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return counted.sum(0) / among.sum(0)
