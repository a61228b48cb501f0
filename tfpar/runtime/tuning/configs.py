"""The forms in which one step can run, and which of them won when it was last tuned on such a machine."""

import contextlib
import dataclasses
import json
import os
import platform
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from tfpar._digests import hashed
from tfpar._version import __version__
from tfpar.cluster import cache, cores


class CompileConfig(NamedTuple):
    """All forms of a step give the same result, to rounding."""

    xla: str = "off"
    thread_shards: int = 1


@dataclasses.dataclass(frozen=True)
class Winner:
    config: CompileConfig
    saving: float  # seconds in each step, against the plain form
    start_up: float  # seconds that it takes to compile
    tried: list[CompileConfig]
    compared: list[str] = dataclasses.field(default_factory=list)  # the digests of the steps whose results it kept


class Record:
    """The file that keeps the winner for steps with the same ops and shapes. Losing it costs only time."""

    def __init__(self, step: Any, devices: list[str]) -> None:
        names = [tf.config.experimental.get_device_details(each) for each in tf.config.get_visible_devices("GPU")]
        settings = [os.environ.get(name) for name in cores.settings(os.cpu_count() or 1)]
        machine = (_processor(), cores.available(), devices, names, settings, tf.__version__, __version__)
        self._path = cache.folder("tuning") / f"{hashed((step, machine))}.json"

    def read(self) -> Winner | None:
        try:
            found = json.loads(self._path.read_text())
            tried = [CompileConfig(*each) for each in found["tried"]]
            seconds = float(found["saving"]), float(found["start_up"])
            return Winner(CompileConfig(*found["config"]), *seconds, tried, list(found["compared"]))
        except (OSError, ValueError, TypeError, KeyError):
            return None

    def write(self, winner: Winner) -> None:
        with contextlib.suppress(OSError):  # a torn file reads as none
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(dataclasses.asdict(winner)))


def _processor() -> Any:
    """Its model and features, since hosts that share a home folder may differ."""
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))})
    return platform.processor()
