"""Shape inference: proves what it can about each tensor's lengths. Any other length gets a new symbol."""

import functools

import numpy as np
import tensorflow as tf

from tfpar.compiler.ir import contents, lengths
from tfpar.compiler.ir.graph import Element, Facts, Graph, Node, Value
from tfpar.compiler.ir.lengths import Length, Symbol, length_of
from tfpar.compiler.spmd import rules
from tfpar.compiler.spmd.rules.containers import element_facts, meet


def infer(graph: Graph, depth: int = 0) -> None:
    """Sets the facts of every value. Those of the parameters must be set."""
    for node in graph.nodes:
        if node.type == "While":
            _infer_loop(node, depth)
        elif node.bodies:
            _infer_branches(node, depth)
        else:
            infer_op(node, depth)


def settle(value: Value, facts: Facts, depth: int) -> None:
    """Gives `value` these facts, completed by its static shape and by new symbols."""
    value.depth, value.element, value.content = depth, facts.element, None
    static, dims = value.shape, facts.dims
    if static.rank is not None and (dims is None or len(dims) != static.rank):
        dims = (None,) * static.rank
    if dims is not None and None in dims:
        fixed = static.as_list() if static.rank is not None else dims
        known = (length if proved is None else proved for proved, length in zip(dims, fixed, strict=True))
        dims = tuple(length_of(Symbol(value, i, is_axis=True)) if n is None else n for i, n in enumerate(known))
    value.dims = dims
    if dims is not None and contents.is_followed(value):
        content = facts.content
        content = np.full(value.dims, None, object) if content is None or content.shape != dims else content.copy()
        for index, element in enumerate(content.flat):
            if element is None:
                content.flat[index] = length_of(Symbol(value, index, is_axis=False))
        value.content = content


def infer_op(node: Node, depth: int) -> None:
    found = element_facts(node)
    if found is None and (arrays := contents.compute(node)):
        found = [Facts() if array is None else Facts(array.shape, array) for array in arrays]
    if found is None:
        found = [Facts(None if dims is None else tuple(dims)) for dims in rules.output_dims(node)]
    for index, value in enumerate(node.outputs):
        settle(value, found[index] if index < len(found) else Facts(), depth)


def _infer_branches(node: Node, depth: int) -> None:
    for body in node.bodies:
        infer(body, depth + 1)
    for index, value in enumerate(node.outputs):
        facts = (_outside(body.results[index].facts, depth) for body in node.bodies)
        settle(value, functools.reduce(meet, facts), depth)
        for symbol in lengths.symbols(value.dims or ()):
            if symbol.source is value:
                given = (body.results[index].dims for body in node.bodies)
                known = [lengths.estimate(dims[symbol.index]) for dims in given if len(dims or ()) == value.rank]
                symbol.example = max(known, default=symbol.example)


def _infer_loop(node: Node, depth: int) -> None:
    """Finds a fixed point: starts from the facts before the loop, and drops those that an iteration does not keep."""
    condition, step = node.bodies
    # A counter's content never lasts, and trying it would cost every loop one more round of inference.
    facts = [value.facts._replace(content=None) for value in node.inputs]
    while True:
        for param, each in zip(step.params, facts, strict=True):
            settle(param, each, depth + 1)
        infer(step, depth + 1)
        kept = [meet(each, _outside(value.facts, depth)) for each, value in zip(facts, step.results, strict=True)]
        if all(map(_are_equal, facts, kept)):
            break
        facts = kept
    for param, output, each in zip(condition.params, node.outputs, facts, strict=True):
        settle(param, each, depth + 1)
        settle(output, each, depth)
    infer(condition, depth + 1)


def _outside(facts: Facts, depth: int) -> Facts:
    """The facts without the symbols of deeper bodies."""

    def visible(length: Length | None) -> Length | None:
        return length if lengths.depth_of([length]) <= depth else None

    dims = None if facts.dims is None else tuple(map(visible, facts.dims))
    content = None if facts.content is None else contents.map_elements(visible, facts.content)
    return Facts(dims, content, _outside(facts.element, depth) if isinstance(facts.element, Facts) else facts.element)


def _are_equal(first: Element, second: Element) -> bool:
    if not isinstance(first, Facts) or not isinstance(second, Facts):
        return first is second
    same_content = np.array_equal(np.asarray(first.content), np.asarray(second.content))
    return first.dims == second.dims and same_content and _are_equal(first.element, second.element)


def static_shape(value: Value, sharded_axis: int | None, local_length: int | None = None) -> tf.TensorShape:
    """The static shape of a shard. `local_length` is that of the sharded axis, if it is equal on all replicas."""
    shape = value.shape if value.shape.rank is not None else value.like().shape
    if sharded_axis is None or value.dtype == tf.variant or shape.rank is None:
        return shape
    return tf.TensorShape([local_length if axis == sharded_axis else length for axis, length in enumerate(shape)])
