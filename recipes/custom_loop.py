"""The training of `image_classification`, with the same flags, as a custom loop on `tfpar.Loop`.

tfpar launch -n 2 -m tfpar.recipes.custom_loop
"""

import time

import numpy as np
import tensorflow as tf
from keras import metrics
from tfpar.recipes import command, results, sweeping, training

import tfpar

CURVES = ("loss", "accuracy", "val_loss", "val_accuracy")


def main(on_epoch_end: results.Listener | None = None) -> None:
    data, settings, model = training.prepare()
    run = results.Run("custom_loop", settings, data, on_epoch_end)
    optimizer, loss_of = training.make_optimizer(settings, data), training.make_loss(settings)

    def score(batch: tuple[tf.Tensor, tf.Tensor], training: bool = False) -> dict[str, tf.Tensor]:
        images, labels = batch
        probabilities = model(images, training=training)
        return {
            "loss": tf.reduce_mean(loss_of(labels, probabilities)),
            "accuracy": tf.reduce_mean(metrics.sparse_categorical_accuracy(labels, probabilities)),
        }

    def step(batch: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            logs = score(batch, training=True)
            loss = optimizer.scale_loss(logs["loss"])
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return logs

    # What is in `state` is in the checkpoints, so the curves outlast a restart too.
    curves = tf.Variable(np.full((settings.epochs, len(CURVES)), np.nan))
    train = tfpar.Loop(step, state=[model, optimizer, curves], batch_norm=settings.batch_norm, **run.checkpoints)
    validate = tfpar.Loop(score, state=[model])

    started = time.perf_counter()
    for epoch in range(settings.epochs):
        command.say(f"Epoch {epoch + 1}/{settings.epochs}")
        logs = train.run(data.train, verbose=1)  # after a restart, returns at once for the epochs that are done
        if np.isnan(curves[epoch, 0]):
            logs |= {f"val_{name}": value for name, value in validate.run(data.validation).items()}
            curves[epoch].assign([logs[name] for name in CURVES])
            run.log_epoch(epoch, logs)
        command.say(f"val_loss: {curves[epoch, 2]:.4f} - val_accuracy: {curves[epoch, 3]:.4f}")
    run.finish(model, dict(zip(CURVES, curves.numpy().T.tolist(), strict=True)), time.perf_counter() - started)


if __name__ == "__main__":
    sweeping.run(main, "custom_loop")
