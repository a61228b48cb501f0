"""Builds the GPU of stand_in_gpu.cc, and prepares a process for it."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

HOST = 8  # its place in `traffic`
COMPILED = ":compiled"  # ends the name of a case that runs with `compiling_by_default`
_SOURCE = Path(__file__).with_name("stand_in_gpu.cc")
_PLUGIN = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"


def environment(gpus):
    """The variables with which a process has so many."""
    return {_PLUGIN: str(_library()), "STAND_IN_GPUS": str(gpus), "CUDA_VISIBLE_DEVICES": None}


@contextlib.contextmanager
def compiling_by_default(compiles):
    """What jit_compile="auto" means. Keras itself says yes wherever it sees a GPU, if the model supports XLA."""
    supports_xla = keras.src.trainers.trainer.model_supports_jit
    with mock.patch.object(keras.Model, "_resolve_auto_jit_compile", lambda model: compiles and supports_xla(model)):
        yield


def prepare_process():
    if _PLUGIN in os.environ:  # these would bring in kernels that exist only for CUDA
        tf.config.optimizer.set_experimental_options({"remapping": False, "layout_optimizer": False})
        keras.Model._resolve_auto_jit_compile = lambda model: False
        keras.src.backend.tensorflow.rnn.cudnn_ok = lambda *args, **kwargs: False


def traffic():
    """By source and destination, the bytes and the number of copies so far."""
    counters = (ctypes.c_int64 * 162).in_dll(ctypes.CDLL(os.environ[_PLUGIN]), "traffic")
    return np.array(counters).reshape(HOST + 1, HOST + 1, 2)


@functools.cache
def _library():
    digest = hashlib.sha256(_SOURCE.read_bytes() + tf.__version__.encode()).hexdigest()[:16]
    library = Path.home() / ".cache" / "tfpar" / "stand-in" / f"{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
        subprocess.run(["g++", "-shared", "-fPIC", "-w", "-DNDEBUG", _SOURCE, "-o", draft, *flags], check=True)
        draft.replace(library)
    return library
