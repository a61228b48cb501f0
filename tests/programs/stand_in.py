"""Builds the GPU of stand_in_gpu/, gives it to a process, and reads its counters."""

import contextlib
import ctypes
import fcntl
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
NATIVE = ":native"  # and of one that runs with native kernels
_SOURCES = Path(__file__).with_name("stand_in_gpu")
_PLUGIN = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"


def environment(gpus, nccl=False):
    """The variables with which a process has so many. With `nccl` they claim to be CUDA's, so that tfpar uses NCCL."""
    claim = {"STAND_IN_COMPUTE_CAPABILITY": "8.0" if nccl else None}
    return {_PLUGIN: str(_library()), "STAND_IN_GPUS": str(gpus), "CUDA_VISIBLE_DEVICES": None} | claim


@contextlib.contextmanager
def compiling_by_default(compiles):
    """What jit_compile="auto" means. Keras itself says yes wherever it sees a GPU, if the model supports XLA."""
    supports_xla = keras.src.trainers.trainer.model_supports_jit
    with mock.patch.object(keras.Model, "_resolve_auto_jit_compile", lambda model: compiles and supports_xla(model)):
        yield


def traffic():
    """By source and destination, the bytes and the number of copies so far."""
    return _counters("traffic", HOST + 1, HOST + 1, 2)


def launches():
    """By GPU, how often it has run an XLA cluster so far."""
    return _counters("launches", HOST)


def nccl_calls():
    """By GPU, how many of its collectives have gone to NCCL so far. Their bytes are not in `traffic`."""
    return _counters("nccl_calls", HOST)


def _counters(name, *shape):
    counters = (ctypes.c_int64 * int(np.prod(shape))).in_dll(ctypes.CDLL(os.environ[_PLUGIN]), name)
    return np.array(counters).reshape(shape)


@functools.cache
def _library():
    sources = sorted(_SOURCES.iterdir())
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + tf.__version__.encode()).hexdigest()[:16]
    library = Path.home() / ".cache" / "tfpar" / "stand-in" / f"{digest}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            # As one unit, since TensorFlow's headers take most of the time.
            unit = "".join(f'#include "{each}"\n' for each in sources if each.suffix == ".cc")
            draft = library.with_suffix(".draft")
            flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags(), "-l:libtensorflow_cc.so.2"]
            command = ["g++", "-shared", "-fPIC", "-w", "-DNDEBUG", "-xc++", "-", "-o", draft, *flags]
            subprocess.run(command, input=unit, text=True, check=True)
            draft.replace(library)
    return library
