"""Takes the results that only read variables, such as a metric's, out of a step, to be computed when wanted."""

import itertools

from tfpar.compiler.ir import effects
from tfpar.compiler.ir.graph import Effect, Graph, Value
from tfpar.compiler.passes import dead_code
from tfpar.compiler.unit import Result, Unit


def sort_results(unit: Unit) -> None:
    """Leaves those in the graph that every step must give."""
    graph, is_reading = unit.graph, [False] * len(unit.graph.results)
    if unit.step.returns == "logs":  # by the time that logs are wanted, a sharded variable may have been gathered
        unit.readings, is_reading = _split_readings(graph, set(unit.specs))
    is_kept = [unit.step.returns != "means" or not value.shape.rank for value in graph.results]
    if not all(is_kept):
        graph.results = list(itertools.compress(graph.results, is_kept))
        dead_code.remove_dead_code(graph)
    others = (Result.STEP if kept else Result.DROPPED for kept in is_kept)
    unit.results = [Result.READING if each else next(others) for each in is_reading]


def _split_readings(graph: Graph, left_in: set[Value]) -> tuple[Graph, list[bool]]:
    """The graph of those results, which are removed from `graph`; and for each former result, whether it moved.

    What reads one of the variables `left_in` stays.
    """
    changed = set(left_in)  # and by the nodes from here on
    sources = list(graph.params)
    for node in reversed(graph.nodes):
        accessed = list(effects.accesses(node))
        is_hidden = any(not effects.is_captured(handle) for handle, _ in accessed) or effects.is_python_call(node)
        if is_hidden:
            return Graph(), [False] * len(graph.results)
        if effects.strongest(node) in (Effect.WRITE, Effect.ONCE) or any(handle in changed for handle, _ in accessed):
            sources += node.outputs
        changed.update(handle for handle, changes in accessed if changes)
    of_the_step = set(sources)
    for node in graph.nodes:
        if not of_the_step.isdisjoint(node.operands()):
            of_the_step.update(node.outputs)
    moved = [value not in of_the_step for value in graph.results]
    results = [value for value in graph.results if value not in of_the_step]
    nodes, _ = dead_code.needed(graph, results, lambda _: False)
    readings = Graph([], [node for node in graph.nodes if node in nodes], results).copy()
    readings.cut_control_inputs("the assertions stay in the step")
    graph.results = [value for value in graph.results if value in of_the_step]
    for each in readings, graph:
        dead_code.remove_dead_code(each)
    return readings, moved
