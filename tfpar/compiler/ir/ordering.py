"""Which nodes must run before which, for the passes that reorder or merge them."""

import heapq
from collections.abc import Sequence

from tfpar.compiler.ir import effects
from tfpar.compiler.ir.graph import Effect, Node, Value

Predecessors = dict[Node, list[Node]]


def predecessors(nodes: Sequence[Node]) -> Predecessors:
    """For each node, those among `nodes` that it takes a value from, or whose effect must come first."""
    found: Predecessors = {}
    may_alias = any(not effects.is_captured(handle) for node in nodes for handle, _ in effects.accesses(node))
    writer: dict[Value | str, Node] = {}
    readers: dict[Value | str, list[Node]] = {}
    for node in nodes:
        before = [value.node for value in node.operands()]
        before += [check for each in node.walk() for check in each.control_inputs]
        touched: dict[Value | str, bool] = {}
        for handle, changes in effects.accesses(node):
            key = "any" if may_alias else handle
            touched[key] = changes or touched.get(key, False)
        if effects.strongest(node) is Effect.ONCE:
            touched["outside"] = True
        for key, changes in touched.items():
            before.append(writer.get(key))
            if changes:
                before += readers.pop(key, ())
                writer[key] = node
            else:
                readers.setdefault(key, []).append(node)
        found[node] = [each for each in dict.fromkeys(before) if each in found]
    return found


def merged_order(before: Predecessors, merged_into: dict[Node, Node]) -> list[Node]:
    """The nodes, with some merged into new ones, in an order that keeps to the old one where it can."""
    position: dict[Node, int] = {}
    waits_for: dict[Node, set[Node]] = {}
    for index, (node, earlier) in enumerate(before.items()):
        own = merged_into.get(node, node)
        position[own] = index
        waits_for.setdefault(own, set()).update(merged_into.get(each, each) for each in earlier)
    followers: dict[Node, list[Node]] = {node: [] for node in waits_for}
    for node, awaited in waits_for.items():
        awaited.discard(node)
        for each in awaited:
            followers[each].append(node)
    ready = sorted((position[node], node) for node, awaited in waits_for.items() if not awaited)
    order = []
    while ready:
        _, node = heapq.heappop(ready)
        order.append(node)
        for follower in followers[node]:
            waits_for[follower].remove(node)
            if not waits_for[follower]:
                heapq.heappush(ready, (position[follower], follower))
    assert len(order) == len(waits_for), "merging made a cycle"
    return order


def can_merge(before: Predecessors, members: set[Node]) -> bool:
    """Whether no other node must run between two of `members`."""
    later: set[Node] = set()
    for node, earlier in before.items():
        if node in members and not later.isdisjoint(earlier):
            return False
        if node not in members and any(each in members or each in later for each in earlier):
            later.add(node)
    return True


def heights(before: Predecessors, counted: set[Node]) -> dict[Node, int]:
    """For each node, the most `counted` nodes on any path to it."""
    found: dict[Node, int] = {}
    for node, earlier in before.items():
        found[node] = max((found[each] + (each in counted) for each in earlier), default=0)
    return found
