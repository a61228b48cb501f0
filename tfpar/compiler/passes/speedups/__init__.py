"""Rewrites patterns of ops in a replica's graph into equal ones that run faster. None needs a measurement.

They were timed on CPUs, and apply only there.
"""

from tfpar.compiler.ir.graph import Graph
from tfpar.compiler.passes import common_subexpressions, dead_code, invariants
from tfpar.compiler.passes.speedups import convolutions, products, slices, sparse_updates


def speed_up(graph: Graph) -> None:
    invariants.hoist(graph)
    common_subexpressions.compute_once(graph)
    products.with_flat_rows(graph)
    products.without_transposes(graph)
    slices.join_gradients(graph)
    convolutions.with_pooled_gradients(graph)
    convolutions.with_separate_bias_gradients(graph)
    dead_code.prune(graph)
    sparse_updates.without_dense_gradients(graph)
    sparse_updates.without_copies_on_read(graph)
    dead_code.prune(graph)
