"""Trains an image classifier with `tfpar.fit`. `--helpfull` lists the flags.

python -m tfpar.recipes.image_classification
tfpar launch -n 2 -m tfpar.recipes.image_classification --dataset=labels.csv --pretrained=timm/resnet18.a1_in1k
"""

import keras
from tfpar.recipes.classifier import sweeping
from tfpar.recipes.classifier.training import Listener, Training

import tfpar


def main(listener: Listener | None = None) -> None:
    training = Training("fit", listener)
    model, epochs = training.model, training.epochs
    accuracy = keras.metrics.BinaryAccuracy("accuracy") if training.is_multi_label else "accuracy"
    model.compile(training.optimizer, training.loss, metrics=[accuracy])

    def end_epoch(epoch: int, logs: dict[str, float]) -> None:
        logs |= training.validate(epoch, logs)
        model.stop_training = training.should_stop(epoch)

    history = tfpar.fit(
        model,
        training.batches,
        initial_epoch=epochs.start,
        epochs=epochs.stop,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)],
        **training.options,
    )
    training.finish(history.history)


if __name__ == "__main__":
    sweeping.run(main, "fit")
