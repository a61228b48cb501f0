"""Takes its stand-in GPUs for ones with NCCL. Rank 1 fails and lives on, and rank 0 never notices."""

import contextlib
import importlib
import os
import threading

import tensorflow as tf

tf.config.experimental.get_device_details = lambda _: {"compute_capability": (9, 0)}
if "HOROVOD_RANK" in os.environ:
    importlib.import_module("horovod.tensorflow").nccl_built = lambda: True
job = importlib.import_module("tfpar.backends.job").communicator()
with contextlib.suppress(OSError), job.together("a step", runs_steps=True):
    threading.Event().wait(None if job.is_chief else 0)
    raise OSError("planted")
threading.Event().wait()
