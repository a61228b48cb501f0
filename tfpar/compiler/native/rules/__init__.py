"""For each op that has kernels, a rule that spells it in lazy tensors. Importing a family registers its rules."""

from tfpar.compiler.native.rules import convolutions, indexing, lists, matrices, pointwise, reductions, variables, views  # noqa: F401
from tfpar.compiler.native.rules.base import RULES

__all__ = ["RULES"]
