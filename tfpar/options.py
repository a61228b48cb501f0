"""How a step is compiled and combined."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import keras

from tfpar.data import batch_shards
from tfpar.data.source import require_count

_CHOICES = {
    "reduction": ("mean", "sum"),
    "batch_norm": ("global", "local"),
    "xla": ("auto", "model", "elementwise", "optimizer", "off"),
    "compression": (None, "float16", "bfloat16"),
}


@dataclasses.dataclass(frozen=True)
class Options:
    """See `tfpar.Loop` for the meaning of each."""

    reduction: str = "mean"  # has no effect: the traced step says how it combines its rows
    run_eagerly: bool = False
    xla: str = "auto"
    steps_per_call: int | None = None
    compression: str | None = None
    profile: bool = False
    recompute: Any = False  # becomes a bool, or a tuple of layers' names
    micro_batch_size: int | str | None = None
    batch_norm: str = "global"
    shares: Any = None  # becomes None, "auto", or a tuple of weights
    shard: Any = None  # becomes None, "optimizer", "all", or a tuple of layers' names

    def __post_init__(self) -> None:
        object.__setattr__(self, "recompute", _recompute(self.recompute))
        object.__setattr__(self, "shard", _shard(self.shard))
        object.__setattr__(self, "shares", batch_shards.read_option(self.shares))
        if self.profile not in (True, False):
            raise ValueError(f"profile is {self.profile!r}. Pass True, and then call `report.save(folder)`.")
        if self.micro_batch_size is True or (isinstance(self.micro_batch_size, str) and not self.sizes_micro_batches):
            raise ValueError(f'micro_batch_size is {self.micro_batch_size!r}. Pass a number of rows, or "auto".')
        require_count("micro_batch_size", None if self.sizes_micro_batches else self.micro_batch_size)
        require_count("steps_per_call", self.steps_per_call)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}. Choose one of {choices}.")

    @property
    def sizes_micro_batches(self) -> bool:
        return self.micro_batch_size == "auto"


def _recompute(value: Any) -> bool | tuple[str, ...]:
    return bool(value) if value is None or isinstance(value, bool) else _layer_names("recompute", value, "True")


def _shard(value: Any) -> str | tuple[str, ...] | None:
    if value is None or value is False or (isinstance(value, str) and value in ("optimizer", "all")):
        return value or None
    if isinstance(value, str):
        raise ValueError(f'shard is {value!r}. Pass "optimizer" or "all"; or for a layer of that name, [{value!r}].')
    return _layer_names("shard", value, '"optimizer", "all"') or None


def _layer_names(option: str, value: Any, others: str) -> tuple[str, ...]:
    layers = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(each, str | keras.Layer) for each in layers):
        raise ValueError(f"{option} is {value!r}. Pass {others}, or a list of layers or of their names.")
    return tuple(each if isinstance(each, str) else each.name for each in layers)
