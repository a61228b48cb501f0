"""Lets a sampler's loop update its key-value cache in place.

keras-hub takes the cache apart and stacks it again in each iteration, which copies it several times for a token.
"""

import tensorflow as tf

from tfpar.compiler.ir import ops
from tfpar.compiler.ir.graph import Graph, Node, Value, uses
from tfpar.compiler.ir.ops import NewOps
from tfpar.compiler.ir.patterns import Const, Op, is_plain, rewrite
from tfpar.compiler.ir.tags import COMPILED

_PICK = Op("StridedSlice", "_", Const("begin"), "_", Const("strides"), new_axis_mask=0)


def unstack_loop_variables(graph: Graph) -> None:
    """Each part of such a stack becomes a loop variable of its own."""
    for owner in graph.graphs():
        for loop in [node for node in owner.nodes if node.type == "While"]:
            while any(_unstack(graph, owner, loop, index) for index in range(len(loop.inputs))):
                pass


def _unstack(graph: Graph, owner: Graph, loop: Node, index: int) -> bool:
    condition, step = loop.bodies
    stack, param = step.results[index].node, step.params[index]
    if not stack or stack.type != "Pack" or not is_plain(stack) or not param.shape.rank:
        return False
    axis, users, results = stack.attr("axis", 0) % param.shape.rank, uses(graph), graph.all_results()
    is_used = any(each in users or each in results for each in (condition.params[index], loop.outputs[index]))
    picks = {node: _picked(node, axis) for node in users.get(param, ())}
    count, awaited = len(stack.inputs), {each for node in graph.walk() for each in node.control_inputs}
    if is_used or param in results or param.shape[axis] != count or not awaited.isdisjoint(picks):
        return False
    if not picks or not all(place in range(count) for place in picks.values()):
        return False

    def parts() -> list[Value]:
        return [Value(param.dtype, param.shape[:axis] + param.shape[axis + 1 :]) for _ in range(count)]

    new, first = NewOps(loop.origin), loop.inputs[index]
    if first.node and first.node.type == "Pack" and is_plain(first.node) and first.node.attr("axis", 0) == axis:
        firsts = first.node.inputs
    else:
        firsts = new.node("Unpack", [first], parts(), num=count, axis=axis).outputs
    owner.nodes[owner.nodes.index(loop) : owner.nodes.index(loop)] = new.nodes
    place = slice(index, index + 1)
    loop.inputs[place], loop.outputs[place], step.results[place] = firsts, parts(), stack.inputs
    condition.params[place], step.params[place] = parts(), (own := parts())
    for output in loop.outputs:
        output.node = loop
    for each in step.graphs():
        each.nodes = [node for node in each.nodes if node not in picks]
    step.substitute({node.output: own[number] for node, number in picks.items() if number is not None})
    return True


def _picked(node: Node, axis: int) -> int | None:
    """The `i` of `x[:, i, ...]`, if that stands for this axis and takes all of the others."""
    if not (found := _PICK.match(node)) or set(found["strides"]) != {1} or node.attr("shrink_axis_mask") != 1 << axis:
        return None
    ellipsis, is_open = node.attr("ellipsis_mask", 0), node.attr("begin_mask", 0) & node.attr("end_mask", 0)
    is_whole = (is_open | ellipsis | 1 << axis) == (1 << len(found["begin"])) - 1
    return found["begin"][axis] if is_whole and not ellipsis % (1 << axis) else None


@rewrite(Op("XlaDynamicUpdateSlice", where=lambda n: n.inputs[0].shape.rank and COMPILED not in n.origin.tags))
def update_slices_in_place(new: NewOps, node: Node) -> Value:
    """Outside a cluster, XLA would compile that op by itself for each shape, and copy the tensor."""
    return new("UpdateSlice", *node.inputs)


@ops.kernel("UpdateSlice")
def _update_slice(node: Node, whole: tf.Tensor, update: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    size = tf.shape(update, start.dtype)
    start = tf.maximum(tf.minimum(start, tf.shape(whole, start.dtype) - size), 0)
    ones = tf.ones(node.inputs[0].shape.rank, start.dtype)
    return tf.raw_ops.TensorStridedSliceUpdate(input=whole, begin=start, end=start + size, strides=ones, value=update)
