"""Rewrites patterns of ops in a replica's graph into equal ones that run faster. None needs a measurement."""

from tfpar.graph import pruning
from tfpar.graph.ir import Graph
from tfpar.graph.speedups import convolutions, invariants, products, scalars, slices, sparse_updates


def speed_up(graph: Graph, is_on_cpu: bool) -> None:
    invariants.hoist(graph)
    scalars.compute_once(graph)
    products.with_flat_rows(graph)
    products.without_transposes(graph)
    slices.join_gradients(graph)
    convolutions.with_pooled_gradients(graph)
    if is_on_cpu:
        convolutions.with_separate_bias_gradients(graph)
    pruning.prune(graph)
    sparse_updates.without_dense_gradients(graph, is_on_cpu)
    sparse_updates.without_copies_on_read(graph)
    pruning.prune(graph)
