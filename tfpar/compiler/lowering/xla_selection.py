"""Which of a graph's ops XLA gets, out of those that `xla_ops.py` lists. `xla_clusters.py` groups them."""

import math
import re
from collections.abc import Callable

import tensorflow as tf

from tfpar import _buffers
from tfpar.compiler.ir import contents, effects, lengths, ops, tags
from tfpar.compiler.ir.graph import Effect, Graph, Node, Value, ancestors, descendants
from tfpar.compiler.ir.op_types import COLLECTIVES
from tfpar.compiler.lowering import xla_ops
from tfpar.compiler.lowering.kernels import xla_spellings
from tfpar.compiler.passes import invariants
from tfpar.options import Xla

_SLOWER_ON_A_CPU = re.compile(r"ResourceScatter|DisableCopyOnRead|ResourceApply")
_SIZED_BY_DATA = re.compile(r"Where|Unique|DynamicPartition|ListDiff")  # XLA would compile again for each size
# oneDNN and cuDNN have kernels for these, and the `_EPILOGUES` that follow are fused with them or work in place.
_KERNELS = re.compile(r"(Depthwise)?Conv[23]|(Max|Avg)Pool|FusedBatchNorm|Normalize|BatchMoments|LRN")
_PRODUCTS = re.compile(r"(Batch|Flat)?MatMul|Einsum")
_EPILOGUES = {"BiasAdd", "AddV2", "AddN", "Relu", "Relu6", "ReluGrad", "Relu6Grad", "BiasAddGrad", "FlatBiasAddGrad"}
_LARGE_PRODUCT = 1 << 22  # multiplications
NEVER_INSIDE = {"Captured", "Const", "Replica", "Dims"}  # a length must be known when XLA compiles


def choose(graph: Graph, mode: Xla, is_on_cpu: bool) -> Callable[[Node], bool]:
    """Tells whether a node of the graph is compiled, with all that is in its bodies.

    On a CPU, the graph gains the checks of ids that its compiled ops need.
    """
    kernels = library_kernels(graph) if mode == "elementwise" else set()
    varying = _varying(graph)
    sized_by_values = _sized_by_values(graph, varying)
    checking: set[Node] = set()

    def is_wanted(node: Node) -> bool:
        if node in checking or (is_on_cpu and (_SLOWER_ON_A_CPU.match(node.type) or xla_ops.differs_on_a_cpu(node))):
            return False
        if mode == "optimizer" and tags.OPTIMIZER in node.origin.tags:
            return all(v.shape.is_fully_defined() or v.has_fixed_dims for v in (*node.inputs, *node.outputs))
        if mode == "elementwise":  # its many small clusters leave a core free for the random ops' own kernels
            return node not in kernels and not (is_on_cpu and xla_spellings.is_known_random_op(node))
        return mode == "model"

    def is_compiled(node: Node) -> bool:
        if mode == "model" and not is_on_cpu and _is_branch_of_optimizer(node):
            return all(map(_may_be_compiled, node.walk()))
        if not sized_by_values.isdisjoint(node.walk()):
            return False
        if tags.COMPILED in node.origin.tags:
            return node.type not in NEVER_INSIDE and all(map(_may_be_compiled, node.walk()))
        inner = (each for each in node.walk() if each is node or each.type not in NEVER_INSIDE)
        return all(each.type not in NEVER_INSIDE and is_wanted(each) and _compiles_alike(each) for each in inner)

    if is_on_cpu:
        doubtful = {node for node in graph.walk() if _may_get_invalid_input(node, varying) and is_compiled(node)}
        checking.update(node for node in doubtful if not _id_limit(node))
        checking.update(*(_preparing(xla_ops.unchecked_input(node)) for node in graph.nodes if node in doubtful))
        graph.rewrite(lambda node: _with_checked_ids(node) if node in doubtful and node not in checking else None)
    return is_compiled


def library_kernels(graph: Graph) -> set[Node]:
    """What "elementwise" leaves out: convolutions and their like, and large products outside loops."""
    found = {node for node in graph.nodes if _PRODUCTS.match(node.type) and _is_large(node)}
    for node in graph.walk():
        if _KERNELS.match(node.type) or (node.type in _EPILOGUES and any(v.node in found for v in node.inputs)):
            found.add(node)
    return found


def has_convolutions(graph: Graph) -> bool:
    return any("Conv" in node.type and _KERNELS.match(node.type) for node in graph.walk())


def _is_large(product: Node) -> bool:
    """The sizes of the three matrices multiply to the square of the work."""
    return math.prod(value.size for value in (*product.inputs, product.output)) >= _LARGE_PRODUCT**2


def _may_be_compiled(node: Node) -> bool:
    has_text = any(value.dtype == tf.string for value in (*node.inputs, *node.outputs))
    return node.effect <= Effect.WRITE and node.type not in COLLECTIVES and not has_text


def _compiles_alike(node: Node) -> bool:
    obstacles = _is_left_out, _is_open_list, _may_reshape, _is_sized_by_data
    return _may_be_compiled(node) and not any(obstacle(node) for obstacle in obstacles)


def _is_left_out(node: Node) -> bool:
    picks_own_rows = node.type.startswith("ResourceScatter") and node.function is not None  # of a sharded table
    return picks_own_rows or not (node.type in NEVER_INSIDE or xla_ops.means_the_same(node))


def _may_get_invalid_input(node: Node, varying: set[Value]) -> bool:
    """The backward pass and the update use ids that the forward pass has used before them."""
    is_later = node.origin.is_backward or tags.OPTIMIZER in node.origin.tags
    return not is_later and tags.COMPILED not in node.origin.tags and xla_ops.unchecked_input(node) in varying


def _id_limit(node: Node) -> int | None:
    """The number that the node's ids must be below, if they can be checked."""
    is_gather = node.type == "GatherV2" and node.function is None
    if not is_gather and node.type != "SparseSoftmaxCrossEntropyWithLogits":
        return None
    (table, ids, *_), axis = node.inputs, ops.constant_of(node.inputs[2]) if is_gather else -1
    limit = table.dims[axis] if table.dims and isinstance(axis, int) and ids.dtype.size >= 4 else None
    return limit if isinstance(limit, int) else None


def _with_checked_ids(node: Node) -> list[Node]:
    """On a CPU, an id or a label that is out of range raises. XLA would take the nearest row, or train on NaN."""
    new = ops.NewOps(node.origin)
    node.inputs = [node.inputs[0], new("CheckedIds", node.inputs[1], limit=_id_limit(node)), *node.inputs[2:]]
    return [*new.nodes, node]


@ops.kernel("CheckedIds")
def _checked_ids(node: Node, ids: tf.Tensor) -> tf.Tensor:
    """TensorFlow's optimizer would drop a lookup that nothing reads."""
    with tf.init_scope():  # the zeros are never written, so they take no memory
        zeros = _buffers.as_tensor(_buffers.zeros([node.attr("limit")], ids.dtype.name))
    return ids + tf.gather(zeros, ids)


def _preparing(value: Value | None) -> set[Node]:
    """The ops that lead to a value from the batch alone. Outside XLA, they and their check run before the cluster."""
    nodes = ancestors([value] if value else [])
    return set() if any(node.bodies or effects.is_variable_op(node) for node in nodes) else nodes


def _is_sized_by_data(node: Node) -> bool:
    dims = [length for value in (*node.inputs, *node.outputs) for length in value.dims or ()]
    return any(each.source.node and _SIZED_BY_DATA.match(each.source.node.type) for each in lengths.symbols(dims))


def _varying(graph: Graph) -> set[Value]:
    """The values that follow from the contents of the batch, of variables or of random ops."""
    sources = (node for node in graph.walk() if node.effect or xla_spellings.is_known_random_op(node))
    values = [*graph.params, *(value for node in sources for value in node.outputs)]
    return descendants(graph, values, lambda node: not invariants.measures(node))


def _sized_by_values(graph: Graph, varying: set[Value]) -> set[Node]:
    """Ops whose output's shape follows from values that XLA cannot know as it compiles, such as a random crop's corner.

    It would pad their outputs, and some ops, as a resize, take the padding for data.
    """

    def may_be_length(value: Value) -> bool:
        return value.dims is not None and contents.is_followed(value)

    def unknowns(values: list[Value]) -> set[lengths.Symbol]:
        return set(lengths.symbols(length for value in values for length in value.dims or ()))

    return {
        node
        for node in graph.walk()
        if not node.bodies
        and tags.COMPILED not in node.origin.tags
        and any(value in varying and may_be_length(value) for value in node.inputs)
        and not unknowns(node.outputs) <= unknowns(node.inputs)
    }


def _is_branch_of_optimizer(node: Node) -> bool:
    """Keras has one for a sparse gradient, as in RMSprop. Its sizes depend on the data, but XLA bounds them."""
    if node.type != "If" or tags.OPTIMIZER not in node.origin.tags:
        return False
    return {each.type for each in node.walk() if _is_left_out(each)} == {"Where"}


def _may_reshape(node: Node) -> bool:
    """In XLA, the variables of a loop keep their shapes."""
    pairs = zip(node.inputs, node.outputs, strict=True) if node.type == "While" else ()
    return any(first.dims != last.dims and not last.shape.is_fully_defined() for first, last in pairs)


def _is_open_list(node: Node) -> bool:
    """A loop that was not traced for XLA may keep a list without a limit for its gradient, or one of shapes."""
    if node.type == "EmptyTensorList":
        return (ops.constant_of(node.inputs[1]) or 0) < 0
    return invariants.keeps_measure(node)
