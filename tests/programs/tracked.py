"""A user's script with real trackers, as every worker runs it. Its argument is a folder for their stores."""

import sys
from pathlib import Path

import keras
import mlflow
import numpy as np
import tensorflow as tf
import wandb
from parity import dense, table
from wandb.integration.keras import WandbMetricsLogger

import tfpar
from tfpar.training.callbacks import Callbacks

folder, job = Path(sys.argv[1]), tfpar.init()
mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
QUIET = {"epochs": 2, "verbose": 0}


def experiment(name):
    with job.chief_first():
        mlflow.set_experiment(name)


def shuffled():
    keras.utils.set_random_seed(1)
    return dense(), tf.data.Dataset.from_tensor_slices(table()).shuffle(99, seed=3).batch(8)


experiment("callback")
wandb.init(project="made-up", dir=folder)
loggers = [mlflow.keras.MlflowCallback(), WandbMetricsLogger()]
assert not any(Callbacks(job._communicator, dense(), loggers, verbose=0).needs.values())  # they cost no speed
expected = tfpar.fit(*shuffled(), callbacks=loggers, **QUIET).history["loss"]
np.save(folder / "loss.npy", expected) if job.is_chief else None
wandb.finish()
mlflow.end_run()

experiment("opened everywhere")
with mlflow.start_run():
    mlflow.log_param("own", 1)
    tfpar.fit(*shuffled(), callbacks=[mlflow.keras.MlflowCallback(False, log_every_n_steps=2)], **QUIET)

experiment("keeps data")
with mlflow.start_run():
    tfpar.fit(*shuffled(), **QUIET)
    mlflow.log_metric("rank", job.rank)

experiment("keras autolog")
mlflow.keras.autolog(save_model_kwargs={}, log_models=True)
assert tfpar.fit(*shuffled(), xla="off", **QUIET).history["loss"] == expected
mlflow.keras.autolog(disable=True)

experiment("any autolog")
mlflow.autolog(log_models=False)
assert tfpar.fit(*shuffled(), **QUIET).history["loss"] == expected
