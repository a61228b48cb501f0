"""The options of `fit`, `evaluate`, `predict` and `Loop`, as one checked object that travels down to the compiler."""

import dataclasses
import enum
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Literal, Protocol, TypeAlias, get_args, runtime_checkable

BatchNorm: TypeAlias = Literal["global", "local"]
Compression: TypeAlias = Literal["float16", "bfloat16"]
Xla: TypeAlias = Literal["auto", "model", "elementwise", "optimizer", "off"]
Auto: TypeAlias = Literal["auto"]
ShardMode: TypeAlias = Literal["optimizer", "all"]
_CHOICES = {"batch_norm": get_args(BatchNorm), "xla": get_args(Xla), "compression": (None, *get_args(Compression))}


@runtime_checkable
class Layer(Protocol):
    """A Keras layer. The compiler reads the options, and imports no Keras."""

    name: str

    def compute_output_spec(self) -> object: ...


class Shard(enum.Enum):
    CHEAPEST = enum.auto()  # for `explain`: every large weight is sharded in the way that sends less
    TENSOR_PARALLEL = enum.auto()  # for `generate`: no weight that was built sharded is gathered, if that can be helped


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """`tfpar.fit` describes each. Layers are replaced by their names, and sequences by tuples."""

    run_eagerly: bool = False
    xla: Xla = "auto"
    steps_per_call: int | None = None
    compression: Compression | None = None
    profile: bool = False
    recompute: bool | Sequence[str] = False
    micro_batch_size: int | Auto | None = None
    batch_norm: BatchNorm = "global"
    shares: Auto | Sequence[float] | None = None
    shard: ShardMode | Sequence[str] | Shard | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "recompute", _recompute(self.recompute))
        object.__setattr__(self, "shard", _shard(self.shard))
        object.__setattr__(self, "shares", _shares(self.shares))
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


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuses anything but None or a whole number from `least` up."""
    if value is not None and (not isinstance(value, numbers.Integral) or int(value) < least):
        raise ValueError(f"{name} is {value!r}. Pass a whole number from {least} up.")


def _recompute(value: object) -> bool | tuple[str, ...]:
    return bool(value) if value is None or isinstance(value, bool) else _layer_names("recompute", value, "True")


def _shard(value: object) -> str | tuple[str, ...] | Shard | None:
    if value is None or value is False:
        return None
    if isinstance(value, Shard) or (isinstance(value, str) and value in get_args(ShardMode)):
        return value
    if isinstance(value, str):
        raise ValueError(f'shard is {value!r}. Pass "optimizer" or "all"; or for a layer of that name, [{value!r}].')
    return _layer_names("shard", value, '"optimizer", "all"') or None


def _shares(value: object) -> str | tuple[float, ...] | None:
    if value is None or (isinstance(value, str) and value == "auto"):
        return value
    ratios = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict | set) else []
    if not ratios or not all(isinstance(each, numbers.Real) and 0 < float(each) < math.inf for each in ratios):
        raise ValueError(f'shares is {value!r}. Pass a positive number for each replica, such as [2, 1], or "auto".')
    return tuple(map(float, ratios))


def _layer_names(option: str, value: object, others: str) -> tuple[str, ...]:
    layers = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    names = [each.name if isinstance(each, Layer) else each for each in layers]
    if not all(isinstance(each, str) for each in names):
        raise ValueError(f"{option} is {value!r}. Pass {others}, or a list of layers or of their names.")
    return tuple(map(str, names))
