"""Groups the stretches of a graph that XLA may compile. Collectives and side effects stay outside."""

import math
import re
from collections.abc import Callable

import tensorflow as tf

from tfpar.graph import contents, draws, effects, lengths, loops, ordering, reserves, tags
from tfpar.graph.ir import COLLECTIVES, Effect, Graph, Node, Origin, Value, ancestors, compiled_nodes, descendants

_FEWEST_NODES = 8  # that repay the call
# XLA would draw other numbers, lacks the op, or would have to guess the size of its output.
_LEFT_OUT = re.compile(
    r".*(Random|TruncatedNormal|Multinomial|Sample|Ragged|Optional|CTC|Cudnn|LookupTable|NonMaxSuppression|ImageProjective)"
    r"|Sparse(?!SoftmaxCross)|Where|Unique|Dynamic(Partition|Stitch)|ListDiff|(Dense)?Bincount|Segment|Crop|Dilation"
    r"|Resize(Area|Bicubic)|ScaleAndTranslate|Rng|Stateful|Pieces|Collect$"
)
_SLOWER_ON_A_CPU = re.compile(r"ResourceScatter|DisableCopyOnRead|ResourceApply")
_SIZED_BY_DATA = re.compile(r"Where|Unique|DynamicPartition|ListDiff")  # XLA would compile again for each size
# oneDNN and cuDNN have kernels for these, and the `_EPILOGUES` that follow are fused with them or work in place.
_KERNELS = re.compile(r"(Depthwise)?Conv[23]|(Max|Avg)Pool|FusedBatchNorm|Normalize|BatchMoments|LRN")
_PRODUCTS = re.compile(r"(Batch)?MatMul|Einsum")
_EPILOGUES = {"BiasAdd", "AddV2", "AddN", "Relu", "Relu6", "ReluGrad", "Relu6Grad", "BiasAddGrad"}
_LARGE_PRODUCT = 1 << 22  # multiplications
_NEVER_INSIDE = {"Captured", "Const", "Replica", "Dims"}  # a length must be known when XLA compiles


def compile_stretches(graph: Graph, mode: str, is_on_cpu: bool) -> None:
    """`mode` is "model", "elementwise", "optimizer" or "off". What the user has asked XLA for is compiled in any."""
    if mode == "off" and not _is_asked_for(graph):
        return
    kernels = library_kernels(graph) if mode == "elementwise" else set()
    is_greedy = mode == "model" and not is_on_cpu
    kept_out = _sized_by_values(graph)

    def is_wanted(node: Node) -> bool:
        if is_on_cpu and _SLOWER_ON_A_CPU.match(node.type):
            return False
        if mode == "optimizer" and tags.OPTIMIZER in node.origin.tags:
            return all(v.shape.is_fully_defined() or v.has_fixed_dims for v in (*node.inputs, *node.outputs))
        return mode in ("model", "elementwise") and node not in kernels

    def is_compiled(node: Node) -> bool:
        if is_greedy and _is_branch_of_optimizer(node):
            return all(map(_may_be_compiled, node.walk()))
        if not kept_out.isdisjoint(node.walk()):
            return False
        if tags.COMPILED in node.origin.tags:
            return node.type not in _NEVER_INSIDE and all(map(_may_be_compiled, node.walk()))
        inner = (each for each in node.walk() if each is node or each.type not in _NEVER_INSIDE)
        return all(each.type not in _NEVER_INSIDE and is_wanted(each) and _compiles_alike(each) for each in inner)

    uncompiled = {each: each.nodes for each in graph.graphs()}
    while True:
        _compile(graph, is_compiled, is_greedy)
        split = {node for pair in reserves.split_pairs(graph) for node in pair}
        if split <= kept_out:  # if any is left, `emit` refuses the graph
            break
        kept_out |= split
        for each, nodes in uncompiled.items():
            each.nodes = nodes
    for node in compiled_nodes(graph):
        if draws.compiles_alike(node) and tags.COMPILED not in node.origin.tags:
            draws.keep_numbers(node)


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


def _is_asked_for(graph: Graph) -> bool:
    return any(tags.COMPILED in node.origin.tags for node in graph.walk())


def _may_be_compiled(node: Node) -> bool:
    has_text = any(value.dtype == tf.string for value in (*node.inputs, *node.outputs))
    return node.effect <= Effect.WRITE and node.type not in COLLECTIVES and not has_text


def _compiles_alike(node: Node) -> bool:
    return _may_be_compiled(node) and not (
        _is_left_out(node) or _is_open_list(node) or _may_reshape(node) or _is_sized_by_data(node)
    )


def _is_left_out(node: Node) -> bool:
    picks_own_rows = node.type.startswith("ResourceScatter") and node.function is not None  # of a sharded table
    return picks_own_rows or bool(_LEFT_OUT.match(node.type) and not draws.compiles_alike(node))


def _is_sized_by_data(node: Node) -> bool:
    dims = [length for value in (*node.inputs, *node.outputs) for length in value.dims or ()]
    return any(each.source.node and _SIZED_BY_DATA.match(each.source.node.type) for each in lengths.symbols(dims))


def _sized_by_values(graph: Graph) -> set[Node]:
    """Ops whose output's shape follows from values that XLA cannot know as it compiles, such as a random crop's corner.

    It would pad their outputs, and some ops, as a resize, take the padding for data.
    """
    sources = (node for node in graph.walk() if node.effect or draws.compiles_alike(node))
    varying = descendants(
        graph, [*graph.params, *(v for node in sources for v in node.outputs)], lambda node: not loops.measures(node)
    )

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
    """Keras divides a sparse gradient in one, as for RMSprop. Its sizes depend on the data, but XLA bounds them."""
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
        limit = node.inputs[1].node
        return limit is not None and limit.type == "Const" and tf.make_ndarray(limit.attrs["value"].tensor) < 0
    return loops.keeps_measure(node)


def _compile(graph: Graph, is_compiled: Callable[[Node], bool], is_greedy: bool = False) -> None:
    """With `is_greedy`, no stretch is too short, and an assertion runs after a stretch instead of cutting it."""
    before = ordering.predecessors(graph.nodes)
    inside = set(filter(is_compiled, graph.nodes))
    for node in graph.nodes:
        if _measures_inside(node, inside):
            inside.add(node)
    of_batch = _of_batch(graph, inside)
    # The few ops that prepare an input of one outside, such as a seed, would cut the step in two.
    for node in reversed(graph.nodes):
        if node not in inside and node.type not in COLLECTIVES and not node.bodies and node not in of_batch:
            inside.difference_update(each for each in before[node] if tags.COMPILED not in each.origin.tags)
    # Strands are compiled apart, so that they run side by side. What they share, such as weights, is passed to each.
    shared = ancestors(v for node in graph.nodes if node.origin.strand is not None for v in node.operands())
    inside -= {node for node in shared if node.origin.strand is None and node not in of_batch}
    for node in inside if is_greedy else ():
        givers = {value.node for value in node.operands()}
        before[node] = [each for each in before[node] if each in givers or not effects.only_checks(each)]
    level = _levels(before, inside, of_batch)
    with_lists = {node for node in graph.nodes if any(v.dtype == tf.variant for v in (*node.operands(), *node.outputs))}
    shares_lists = any(value.dtype == tf.variant for value in (*graph.params, *graph.captures(), *graph.results))
    if shares_lists or len({level[node] for node in with_lists}) > 1:  # a list cannot pass into or out of XLA
        inside -= with_lists
        level = _levels(before, inside, of_batch)
    stretches: dict[tuple[int, int | None], list[Node]] = {}
    for node in graph.nodes:
        if node in inside:
            stretches.setdefault((level[node], node.origin.strand), []).append(node)
    worthwhile = [nodes for nodes in stretches.values() if is_greedy or _is_worthwhile(nodes)]
    stretch_of = {node: index for index, nodes in enumerate(worthwhile) for node in nodes}
    leaving = {v for node in graph.nodes for v in node.operands() if stretch_of.get(v.node) != stretch_of.get(node)}
    leaving.update(graph.results)
    merged: dict[Node, Node] = {}
    for nodes in worthwhile:
        results = [value for node in nodes for value in node.outputs if value in leaving]
        call = Node("Compiled", [], [], origin=Origin("xla"), bodies=[Graph([], nodes, results)])
        merged.update(dict.fromkeys(nodes, call))
    for node in graph.nodes:
        for body in node.bodies if node not in merged else ():
            _compile(body, is_compiled)
    graph.nodes = ordering.merged_order(before, merged)


def _measures_inside(node: Node, inside: set[Node]) -> bool:
    """XLA knows the shapes of what it computes. A length that is read from a tensor's values must be passed to it."""
    sources = [value.node for value in node.inputs if value.node in inside] if node.type == "Dims" else []
    return bool(sources) and (node.attr("measures_shape") or all(each.type == "Dims" for each in sources))


def _of_batch(graph: Graph, inside: set[Node]) -> set[Node]:
    def follows(node: Node) -> bool:
        return node.type != "Dims" or node in inside

    sources: list[Value] = [value for value in (*graph.params, *graph.captures()) if value.dtype != tf.resource]
    values = descendants(graph, (v for v in sources if not v.node or v.node.type not in _NEVER_INSIDE), follows)
    return {node for node in graph.nodes if follows(node) and not values.isdisjoint(node.operands())}


def _levels(before: ordering.Predecessors, inside: set[Node], of_batch: set[Node]) -> dict[Node, int]:
    """Never lower than a predecessor's, so those of one level can be merged.

    Levels take turns: for the nodes outside, for those inside that belong to a strand, and for the others inside.
    """
    turn = {node: 0 if node not in inside else 2 if node.origin.strand is None else 1 for node in before}
    level: dict[Node, int] = {}
    floor = 0
    for node, earlier in before.items():
        least = max((level[each] for each in earlier), default=0)
        least = max(least, floor) if node in inside else least
        level[node] = least + (turn[node] - least) % 3
        if node.type == "AllReduce" and node.attr("overlaps"):  # the rest of the backward pass runs while it travels
            floor = max(floor, level[node])
    latest: dict[Node, int] = {}
    for node in reversed(before):
        if node in inside and node not in of_batch and node in latest:  # such as a moment's decay, before the gradient
            level[node] = latest[node] - (latest[node] - turn[node]) % 3
        for each in before[node]:
            latest[each] = min(latest.get(each, level[node]), level[node])
    return level


def _is_worthwhile(nodes: list[Node]) -> bool:
    return sum(1 for node in nodes for _ in node.walk()) >= _FEWEST_NODES or any(
        tags.COMPILED in node.origin.tags for node in nodes
    )
