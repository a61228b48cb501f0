"""Trains an image classifier with `tfpar.fit`. `--helpfull` lists the flags.

python -m tfpar.recipes.image_classification
tfpar launch -n 2 -m tfpar.recipes.image_classification --dataset=photos --pretrained=timm/resnet18.a1_in1k
"""

import time

import keras
from tfpar.recipes import results, sweeping, training

import tfpar


def main(on_epoch_end: results.Listener | None = None) -> None:
    data, settings, model = training.prepare()
    run = results.Run("fit", settings, data, on_epoch_end)
    model.compile(training.make_optimizer(settings, data), training.make_loss(settings), metrics=["accuracy"])
    started = time.perf_counter()
    history = tfpar.fit(
        model,
        data.train,
        epochs=settings.epochs,
        validation_data=data.validation,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=run.log_epoch)],
        batch_norm=settings.batch_norm,
        **run.checkpoints,
    )
    run.finish(model, history.history, time.perf_counter() - started)


if __name__ == "__main__":
    sweeping.run(main, "fit")
