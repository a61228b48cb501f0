"""The training of `image_classification`, with the same flags, as a custom loop on `tfpar.Loop`.

tfpar launch -n 2 -m tfpar.recipes.custom_loop
"""

import numpy as np
import tensorflow as tf
from keras import metrics
from tfpar.recipes import command
from tfpar.recipes.classifier import sweeping
from tfpar.recipes.classifier.training import Listener, Training

import tfpar

CURVES = ("loss", "accuracy", "val_loss", "val_accuracy")


def main(listener: Listener | None = None) -> None:
    training = Training("custom_loop", listener)
    model, optimizer = training.model, training.optimizer

    def step(batch: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        images, labels = batch
        with tf.GradientTape() as tape:
            probabilities = model(images, training=True)
            loss = tf.reduce_mean(training.loss(labels, probabilities))
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
        one_label = metrics.sparse_categorical_accuracy if labels.shape.rank == 1 else metrics.categorical_accuracy
        is_right = (metrics.binary_accuracy if training.is_multi_label else one_label)(labels, probabilities)
        return {"loss": loss, "accuracy": tf.reduce_mean(is_right)}

    # What is in `state` is in the checkpoints, so the curves outlast a restart too.
    curves = tf.Variable(np.full((len(training.epochs), len(CURVES)), np.nan))
    loop = tfpar.Loop(step, state=[model, optimizer, curves], **training.options)
    for row, epoch in enumerate(training.epochs):
        command.say(f"Epoch {epoch + 1}/{training.epochs.stop}")
        logs = loop.run(training.batches, verbose=1)  # after a restart, returns at once for the epochs that are done
        if np.isnan(curves[row, 0]):
            logs |= training.validate(epoch, logs)
            curves[row].assign([logs[name] for name in CURVES])
        command.say(f"val_loss: {curves[row, 2]:.4f} - val_accuracy: {curves[row, 3]:.4f}")
        if training.should_stop(epoch):
            break
    training.finish(dict(zip(CURVES, curves.numpy()[: row + 1].T.tolist(), strict=True)))


if __name__ == "__main__":
    sweeping.run(main, "custom_loop")
