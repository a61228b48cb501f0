"""What `verify` returns, and what it says of a step that differs."""

import dataclasses
import math
from collections.abc import Sequence

from tfpar._tables import size_text, table
from tfpar.errors import VerificationError

_MOST_ROWS = 12
_COARSE = 0.1


@dataclasses.dataclass(frozen=True)
class Difference:
    """Between what tfpar's step and Keras's did to one variable, as fractions of the length of Keras's change."""

    name: str
    layer: str | None  # None for a metric, a log or an optimizer's counter
    distance: float  # infinite for a NaN, and where Keras changed nothing
    ratio: float  # the length of tfpar's change


@dataclasses.dataclass(frozen=True, repr=False)
class Verification:
    """What `tfpar.verify` returns for a step that equals plain Keras's to rounding. Print it for a summary.

    Attributes:
        difference: The largest difference, as a fraction of the change that Keras made to that variable.
        variable: The name of the variable with that difference, or None if no variable was checked.
        layers: The layers whose training was checked.
        unchecked: The trainable layers that Keras left as they were, or changed by no more than rounding.
        replicas: The number of replicas that ran the step.
        device: "CPU" or "GPU".
        batch_size: The rows of the global batch.
        xla: What XLA compiled: "model", "elementwise", "optimizer" or "off".
        precision: The coarsest type in which the step computes or sends.
        sharded_bytes: The global size of the variables that were sharded.
    """

    difference: float
    variable: str | None
    layers: tuple[str, ...]
    unchecked: tuple[str, ...]
    replicas: int
    device: str
    batch_size: int
    xla: str
    precision: str
    sharded_bytes: int

    def __repr__(self) -> str:
        sharded = f", {size_text(self.sharded_bytes)} sharded" * bool(self.sharded_bytes)
        where = f", in {self.variable}" * bool(self.difference)
        lines = [
            f"tfpar's step equals plain Keras's to {self.precision}'s rounding, on {self.replicas} {self.device} "
            f"replica(s) with a batch of {self.batch_size} (xla={self.xla!r}{sharded}).",
            f"{len(self.layers)} layer(s) were checked. The largest difference is {self.difference:.1e} of the "
            f"change{where}.",
        ]
        if self.difference > _COARSE:
            lines.append("Rounding alone changes Keras's own step about that much, so this check is a coarse one.")
        return "\n".join([*lines, *[self.caveat] * bool(self.unchecked)])

    @property
    def caveat(self) -> str:
        """The sentence with which `verify` warns of the unchecked layers."""
        return (
            f"The training of {_listed(self.unchecked)} was not checked, because Keras's own step changes nothing "
            "there, or no more than rounding does."
        )


def failure(differences: Sequence[Difference]) -> VerificationError:
    """One row for each layer, with the variable that differs most."""
    layers = list(dict.fromkeys(each.layer for each in differences if each.layer))
    worst = {each.layer or each.name: each for each in sorted(differences, key=lambda each: each.distance)}
    shown = [worst[key] for key in dict.fromkeys([*layers, *worst])]
    rows = [[f"  {each.layer or '(no layer)'}", each.name, *_figures(each)] for each in shown[:_MOST_ROWS]]
    lines = [
        f"tfpar's step differs from plain Keras's by more than rounding, in {_listed(layers or list(worst))}.",
        *table([["", "variable", "difference", "size beside Keras's"], *rows], text_columns=2),
        "Do not train this way. To find the cause, verify again with xla='off', without shard=, or on one replica. A "
        "Python call in the step must give the same result each time.",
    ]
    return VerificationError("\n".join(lines), layers, max(each.distance for each in differences))


def _figures(difference: Difference) -> list[str]:
    if math.isinf(difference.distance):
        return ["Keras changes nothing" if math.isinf(difference.ratio) else "NaN or infinite", ""]
    return [f"{difference.distance:.2%}", f"{difference.ratio:.3g}"]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_ROWS]) + f" and {len(names) - _MOST_ROWS} more" * (len(names) > _MOST_ROWS)
