"""Reserves: tensors that an op hands to its own gradient, and whose meaning depends on who computed them.

cuDNN's BatchNorm reserves an inverse deviation where XLA's and the CPU's reserve a variance. So an op and its gradient
must both be TensorFlow's kernels, or both XLA's, or both tfpar's plain ops.
"""

from collections.abc import Iterator

from tfpar.compiler.ir.graph import Graph, Node, Value, compiled_nodes, descendants, uses

# By op, the first of its outputs that is a reserve; and by gradient, the first such input. All later ones are too.
_GIVEN_FROM = {
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", "LocalBatchNorm"), 3),
    **dict.fromkeys(("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"), 3),
    "BatchStatistics": 2,
}
_TAKEN_FROM = {
    **dict.fromkeys(("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3", "LocalBatchNormGrad"), 3),
    **dict.fromkeys(("CudnnRNNBackprop", "CudnnRNNBackpropV2"), 10),
    "CudnnRNNBackpropV3": 11,
    "NormalizeGrad": 3,
}
_OF_TFPAR = {"LocalBatchNorm", "LocalBatchNormGrad", "BatchStatistics", "NormalizeGrad"}


def other_inputs(node: Node) -> list[Value]:
    """The inputs that are no reserves."""
    return node.inputs[: _TAKEN_FROM.get(node.type)]


def split_pairs(graph: Graph) -> list[tuple[Node, Node]]:
    """Each op and gradient between which a reserve would pass from one implementation to another."""
    compiled = compiled_nodes(graph)

    def implementation(node: Node) -> str:
        return "tfpar" if node.type in _OF_TFPAR else "XLA" if node in compiled else "kernel"

    return [pair for pair in _pairs(graph) if len(set(map(implementation, pair))) > 1]


def refuse_split_pairs(graph: Graph) -> None:
    for op, gradient in split_pairs(graph):
        raise ValueError(
            f"{op.origin.name} and its gradient {gradient.origin.name} would be computed by different implementations, "
            'which would give a wrong gradient. Pass xla="off" and batch_norm="global", and report this fault in tfpar.'
        )


def _pairs(graph: Graph) -> Iterator[tuple[Node, Node]]:
    gradients = [node for node in graph.walk() if node.type in _TAKEN_FROM]
    if not gradients:
        return
    users = uses(graph)
    bodies = (body for node in graph.walk() if node.type != "Compiled" for body in node.bodies)
    returned = {value for body in bodies for value in body.results}
    for op in (node for node in graph.walk() if node.type in _GIVEN_FROM):
        reserves = set(op.outputs[_GIVEN_FROM[op.type] :])
        takers = [user for value in reserves for user in users.get(value, ())]
        if not returned.isdisjoint(reserves) or any(map(_carries, takers)):  # out of a loop or a branch
            reserves, takers = descendants(graph, reserves, _carries), gradients
        for node in dict.fromkeys(takers):
            if node.type in _TAKEN_FROM and not reserves.isdisjoint(node.inputs[_TAKEN_FROM[node.type] :]):
                yield op, node


def _carries(node: Node) -> bool:
    return node.type.startswith(("TensorList", "Optional"))
