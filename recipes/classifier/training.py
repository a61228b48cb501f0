"""What the `fit` recipe and the custom loop share: all but the loop over the epochs."""

import dataclasses
import time
from collections.abc import Callable

import keras
import numpy as np
from tfpar.recipes import command, locations
from tfpar.recipes.classifier import backbones, datasets, models, networks, optimizing, results
from tfpar.recipes.classifier.datasets import Data
from tfpar.recipes.classifier.scores import Scores
from tfpar.recipes.classifier.selection import Selection
from tfpar.recipes.classifier.settings import Settings, requested

import tfpar

Listener = Callable[[int, dict[str, float]], None]  # gets each epoch's number and logs, as a sweep's pruner does
_SAMPLE = 500  # images from which a head gets its first weights


def prepare(given: dict[str, object]) -> tuple[Data, Settings, backbones.Backbone | None]:
    source, model = str(given.get("pretrained") or ""), str(given.get("model") or "")
    if not source or source == "imagenet":
        networks.require_known(model or "small_cnn")
    backbone = backbones.find(source, model) if source else None
    data, settings = datasets.load(given, backbone)
    if backbone and "precision" not in given and settings.precision != "float32":
        job = tfpar.init()
        if not job.broadcast(job.is_chief and models.bears_mixed_precision(settings, data, backbone)):
            settings = dataclasses.replace(settings, precision="float32")
    return data, settings, backbone


class Training:
    """The run that the flags ask for. If it has finished already, the program ends.

    Attributes:
        model: What the recipe trains on `batches`, with `loss` and `optimizer`. With --freeze, it is just the head.
        epochs: The epochs to train. They start after those of a finished run that was given more.
        options: For `tfpar.fit` or `tfpar.Loop`.
    """

    def __init__(self, recipe: str, listener: Listener | None = None) -> None:
        data, settings, self._backbone = prepare(requested())
        self._data, self._settings, self._listener = data, settings, listener
        # Built first, so that settings which the network refuses do not claim the folder.
        exact = models.features(settings, data, self._backbone, "float32")
        run = self._run = results.Run(recipe, settings, data, self._backbone)
        self.epochs, self.is_multi_label = range(run.first_epoch, settings.epochs), data.is_multi_label
        self.options = {**run.checkpoints, "batch_norm": settings.batch_norm}
        self._started = time.perf_counter()
        keras.utils.set_random_seed(settings.seed)
        if settings.freeze:
            self._prepare_head(exact)
        else:
            network = models.features(settings, data, self._backbone, settings.precision)
            self.model, self.batches = models.with_head(network, settings, data), data.train.batches
            self._twin = self._whole = models.with_head(exact, settings, data)  # which is validated and saved
            self._validation: object = data.validation.batches
            if self._backbone and not run.earlier:
                self._start_head_on_a_sample(exact)
        self._selection = Selection(
            run.folder / results.BEST, settings.epochs, settings.patience, data.validation.labels
        )
        if run.earlier:
            self._go_on_from_the_saved_model()
        self.loss = optimizing.make_loss(settings, data)
        self.optimizer = optimizing.make_optimizer(settings, self.model, len(self.epochs) * len(self.batches))

    def validate(self, epoch: int, logs: dict[str, float]) -> dict[str, float]:
        """Call it at the end of each epoch. Returns the figures to add to its logs."""
        self._twin.set_weights(self.model.get_weights())
        self.optimizer.finalize_variable_values(self._twin.trainable_weights)  # with --ema, writes the averages there
        scores = Scores(self._data.validation.labels, tfpar.predict(self._twin, self._validation, verbose=0))
        if not np.isfinite(scores.probabilities).all():
            raise ValueError(f"Training diverged in epoch {epoch + 1}. Start a run with a lower --learning_rate.")
        loss = float(np.mean(self.loss(scores.labels, scores.probabilities)))
        found = {"val_loss": loss, "val_accuracy": scores.accuracy, "val_score": scores.score}
        self._selection.add(epoch, scores.score, self._twin.get_weights())
        self._run.log_epoch(epoch, logs | found)
        if self._listener:
            self._listener(epoch, logs | found)
        return found

    def should_stop(self, epoch: int) -> bool:
        """A run that was given more epochs starts with all its patience."""
        return epoch - self.epochs.start >= self._settings.patience and self._selection.has_given_up(epoch)

    def finish(self, history: dict[str, list[float]]) -> None:
        """Scores the test set, once, with the best epoch's weights in float32, and writes the results."""
        seconds, selection = time.perf_counter() - self._started, self._selection
        self._twin.set_weights(selection.weights or self.model.get_weights())
        scores = Scores(self._data.test.labels, tfpar.predict(self._whole, self._data.test.batches, verbose=0))
        self._run.finish(self._whole, scores, history, selection, seconds)

    def _start_head_on_a_sample(self, exact: keras.Model) -> None:
        images, settings, classes = self._data.train.batches, self._settings, len(self._data.class_names)
        if self.is_multi_label or not isinstance(images, tfpar.data.ImageFolder):
            return
        order = np.random.default_rng(settings.seed).permutation(len(images.paths))
        labels = images.labels[order]
        chosen = np.concatenate([order[labels == label][: max(5, _SAMPLE // classes)] for label in range(classes)])
        sample = images.subset(chosen).with_options(image_size=settings.image_size, augment=None, cache=None)
        features = tfpar.predict(exact, sample, verbose=0)
        self.model.layers[-1].set_weights(models.discriminant(features, sample.labels, classes))

    def _prepare_head(self, exact: keras.Model) -> None:
        """The features are kept in a file, so that a resumed run has the very same ones."""
        settings, data, job, file = self._settings, self._data, tfpar.init(), self._run.folder / "features.npz"
        found = job.broadcast(locations.read_arrays(file) if job.is_chief else None)
        if found is None:
            command.say("Computing the features")
            network = models.features(settings, data, self._backbone, settings.precision)
            found = [tfpar.predict(network, each.batches).astype("float32") for each in (data.train, data.validation)]
            if job.is_chief:
                locations.write_arrays(file, found)
        mean, deviation = found[0].mean(0), np.sqrt(found[0].var(0).mean()) + 1e-6
        train, self._validation = ((each - mean) / deviation for each in found)
        self.batches = tfpar.data.pipeline((train, data.train.labels), settings.batch_size, seed=settings.seed)
        self.model, self._twin = (
            keras.Sequential([keras.Input(mean.shape), models.head(settings, data)]) for _ in range(2)
        )
        if not self.is_multi_label:
            self.model.set_weights(models.discriminant(train, data.train.labels, len(data.class_names)))
        standardized = networks.standardized(exact.output, mean, deviation)
        self._whole = keras.Model(exact.input, self._twin.layers[-1](standardized))

    def _go_on_from_the_saved_model(self) -> None:
        """It stays the result unless a later epoch does at least as well."""
        job, selection = tfpar.init(), self._selection
        saved = tfpar.load(self._run.folder / "model.keras", compile=False).get_weights() if job.is_chief else None
        self._whole.set_weights(job.broadcast(saved))
        self.model.set_weights(self._twin.get_weights())
        if selection.best_epoch is None:
            scores = Scores(self._data.validation.labels, tfpar.predict(self._twin, self._validation, verbose=0))
            selection.add(self._run.earlier["best_epoch"] - 1, scores.score, self._twin.get_weights())
