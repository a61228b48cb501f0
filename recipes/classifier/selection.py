"""Keeps the weights of the epoch that validated best, in a file that outlasts a restart."""

from pathlib import Path

import numpy as np
from tfpar.recipes import locations

import tfpar


class Selection:
    """The best epoch is the latest whose score is within one validation image of the highest.

    A rare class may have a single validation image, on which an early epoch can be right by luck.

    Attributes:
        scores: Each epoch's; NaN if it was not validated here.
    """

    def __init__(self, file: Path, epochs: int, patience: int, labels: np.ndarray) -> None:
        counts = labels.sum(0) if labels.ndim == 2 else np.bincount(labels)
        self._tie = 1.001 / (np.count_nonzero(counts) * counts[counts > 0].min())
        self._file, self._patience, job = file, patience, tfpar.init()
        self.scores, self.weights = np.full(epochs, np.nan), list[np.ndarray]()
        self.best_epoch: int | None = None
        if stored := job.broadcast(locations.read_arrays(file) if job.is_chief else None):
            scores, best_epoch, *self.weights = stored
            self.scores[: len(scores)], self.best_epoch = scores, int(best_epoch)

    def add(self, epoch: int, score: float, weights: list[np.ndarray]) -> None:
        self.scores[epoch] = score
        if score >= np.nanmax(self.scores) - self._tie:
            self.best_epoch, self.weights = epoch, weights
        if tfpar.init().is_chief:
            locations.write_arrays(self._file, [self.scores, np.array(self.best_epoch), *self.weights])

    def has_given_up(self, epoch: int) -> bool:
        return self.best_epoch is not None and 0 < self._patience <= epoch - self.best_epoch
