"""The Keras callback that ends a sweep's hopeless trials."""

import keras
import optuna

# Ends of the names of Keras's metrics.
_BETTER = {
    "maximize": ("accuracy", "acc", "auc", "precision", "recall", "f1_score", "io_u", "r2_score"),
    "minimize": ("loss", "error", "mae", "mse", "crossentropy"),
}


class PruningCallback(keras.callbacks.Callback):
    """Reports a metric to a sweep's pruner after each epoch, and ends the trial if the pruner says so.

    Args:
        trial: The trial that the objective was given.
        monitor: The name of a metric in the epoch's logs. It must get better in the sweep's direction.

    Raises:
        ValueError: The study has several values, or the metric is known to get better in the other direction.
    """

    def __init__(self, trial: optuna.Trial, monitor: str = "val_loss") -> None:
        super().__init__()
        direction, *others = (each.name.lower() for each in trial.study.directions)
        if others:
            raise ValueError("Optuna cannot prune a sweep with several values. Leave out the PruningCallback.")
        for wanted, endings in _BETTER.items():
            if wanted != direction and monitor.lower().endswith(endings):
                raise ValueError(
                    f"The sweep is to {direction}, so by {monitor!r} it would prune its best trials. Monitor another "
                    f"metric, or pass direction={wanted!r} to tfpar.sweep."
                )
        self._trial, self.monitor, self._has_reported = trial, monitor, False

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        logs = logs or {}
        if self.monitor not in logs:
            is_between_validations = self.monitor.removeprefix("val_") in logs and epoch + 1 < self.params["epochs"]
            if is_between_validations or self._has_reported:
                return
            raise ValueError(
                f"PruningCallback monitors {self.monitor!r}, and the logs have only {', '.join(logs)}. Monitor one of "
                "those, or pass validation_data."
            )
        self._has_reported = True
        self._trial.report(float(logs[self.monitor]), epoch)
        if self._trial.should_prune():
            raise optuna.TrialPruned(f"It was pruned after epoch {epoch + 1}.")
