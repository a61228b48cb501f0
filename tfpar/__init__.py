"""Keras 3 training on many devices and machines, with the result of one device."""

import importlib
from typing import TYPE_CHECKING

from tfpar import _startup
from tfpar._version import __version__ as __version__
from tfpar.backends.imports import require_tensorflow_keras
from tfpar.errors import Interrupted, SetupError, VerificationError, WorkerError

if TYPE_CHECKING:  # `__getattr__` imports each on first use, so that the command line does not wait for TensorFlow
    from tfpar import data
    from tfpar.backends.job import Job, init
    from tfpar.diagnostics.explaining import explain
    from tfpar.diagnostics.explanation import Explanation
    from tfpar.diagnostics.verification import Verification
    from tfpar.diagnostics.verifying import verify
    from tfpar.launching.calling import launch
    from tfpar.sweeps.pruning import PruningCallback
    from tfpar.sweeps.sweeping import sweep
    from tfpar.training.fitting import fit
    from tfpar.training.generation import generate
    from tfpar.training.inference import evaluate, predict
    from tfpar.training.loop import Loop
    from tfpar.training.report import Report
    from tfpar.training.saving import load, save
    from tfpar.training.sharded_models import sharded
    from tfpar.training.trackers import chief_only

__all__ = [
    "Explanation",
    "Interrupted",
    "Job",
    "Loop",
    "PruningCallback",
    "Report",
    "SetupError",
    "Verification",
    "VerificationError",
    "WorkerError",
    "chief_only",
    "data",
    "evaluate",
    "explain",
    "fit",
    "generate",
    "init",
    "launch",
    "load",
    "predict",
    "save",
    "sharded",
    "sweep",
    "verify",
]

_NAMES_BY_MODULE = {
    "backends.job": ["Job", "init"],
    "diagnostics.explaining": ["explain"],
    "diagnostics.explanation": ["Explanation"],
    "diagnostics.verification": ["Verification"],
    "diagnostics.verifying": ["verify"],
    "launching.calling": ["launch"],
    "sweeps.pruning": ["PruningCallback"],
    "sweeps.sweeping": ["sweep"],
    "training.fitting": ["fit"],
    "training.generation": ["generate"],
    "training.inference": ["evaluate", "predict"],
    "training.loop": ["Loop"],
    "training.report": ["Report"],
    "training.saving": ["load", "save"],
    "training.sharded_models": ["sharded"],
    "training.trackers": ["chief_only"],
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'tfpar' has no attribute {name!r}")
    if name not in ("launch", "sweep"):  # only their workers need TensorFlow
        require_tensorflow_keras()
    if name == "data":
        return importlib.import_module("tfpar.data")
    module = next(module for module, names in _NAMES_BY_MODULE.items() if name in names)
    return getattr(importlib.import_module(f"tfpar.{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)


_startup.prepare_process()
