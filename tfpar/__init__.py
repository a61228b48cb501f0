"""Keras 3 training on many devices and machines, with the result of one device."""

import importlib
from typing import TYPE_CHECKING, Any

from tfpar import _startup
from tfpar._version import __version__ as __version__
from tfpar.backends.imports import require_tensorflow_keras
from tfpar.errors import Interrupted, SetupError, VerificationError, WorkerError

if TYPE_CHECKING:
    from tfpar import data
    from tfpar.backends.job import Job, init
    from tfpar.diagnostics.explaining import explain
    from tfpar.diagnostics.explanation import Explanation
    from tfpar.diagnostics.verification import Verification
    from tfpar.diagnostics.verifying import verify
    from tfpar.launching.calling import launch
    from tfpar.runtime.variables.creation import sharded
    from tfpar.sweeps.pruning import PruningCallback
    from tfpar.sweeps.sweeping import sweep
    from tfpar.training.fitting import fit
    from tfpar.training.inference import evaluate, predict
    from tfpar.training.loop import Loop
    from tfpar.training.report import Report
    from tfpar.training.saving import load, save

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
    "data",
    "evaluate",
    "explain",
    "fit",
    "init",
    "launch",
    "load",
    "predict",
    "save",
    "sharded",
    "sweep",
    "verify",
]

# Imported on first use, so that the command line does not wait for TensorFlow.
_HOMES = {
    "Job": "tfpar.backends.job",
    "init": "tfpar.backends.job",
    "fit": "tfpar.training.fitting",
    "evaluate": "tfpar.training.inference",
    "predict": "tfpar.training.inference",
    "save": "tfpar.training.saving",
    "load": "tfpar.training.saving",
    "sharded": "tfpar.runtime.variables.creation",
    "Loop": "tfpar.training.loop",
    "Report": "tfpar.training.report",
    "explain": "tfpar.diagnostics.explaining",
    "Explanation": "tfpar.diagnostics.explanation",
    "verify": "tfpar.diagnostics.verifying",
    "Verification": "tfpar.diagnostics.verification",
    "launch": "tfpar.launching.calling",
    "sweep": "tfpar.sweeps.sweeping",
    "PruningCallback": "tfpar.sweeps.pruning",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tfpar' has no attribute {name!r}")
    if name not in ("launch", "sweep"):  # only their workers need TensorFlow
        require_tensorflow_keras()
    if name == "data":
        return importlib.import_module("tfpar.data")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)


_startup.prepare_process()
