"""Histograms that are counted one bin at a time, as Keras 3.16's `Equalization` and so its `RandAugment` do."""

from tfpar.compiler.ir.graph import Node, Value
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.ir.patterns import Const, Op, rewrite

_VALUES = Op("Reshape", Op("Maximum", "_", 0), [-1], name="values")  # Bincount takes no negative ones
_COUNT = Op("Sum", Op("Cast", Op("Equal", _VALUES, Const("index"))), [0])
_ONE_HOT = Op("Cast", Op("Equal", Op("Range", 0, Const("bins"), 1), Const("index")))
_ADDING_A_BIN = Op("AddV2", "before", Op("Mul", _COUNT, _ONE_HOT))


@rewrite(_ADDING_A_BIN)
def count_bins_at_once(new: NewOps, node: Node, values: Node, index: int, bins: int) -> Value | None:
    """Matches the sum for the last bin, and follows the chain of sums back to the first."""
    if index != bins - 1 or not node.output.dtype.is_integer or values.output.dtype != node.output.dtype:
        return None
    total = node.output
    for expected in reversed(range(bins)):
        found = _ADDING_A_BIN.match(total.node)
        if not found or (found["values"], found["index"], found["bins"]) != (values, expected, bins):
            return None
        total = found["before"]
    size, weights = new.constant(bins, total.dtype), new.constant([], total.dtype)
    counts = new("DenseBincount", values.output, size, weights, like=Value(total.dtype, [bins]))
    return new("AddV2", total, counts, like=node.output)
