"""Chooses the trace that a batch runs. One trace serves all of the data wherever it is the same graph."""

import functools
from collections.abc import Callable

from tfpar.compiler.analysis.equivalence import Comparison
from tfpar.data.batch_shards import row_leaves
from tfpar.runtime.tracing.batch_types import Shapes, Spec, fits, shapes_of, with_shapes
from tfpar.runtime.tracing.components import Components
from tfpar.runtime.tracing.trace import StepSpec, Trace
from tfpar.runtime.tracing.undoing import Snapshot

_SHAPES_TO_COMPARE = 4  # for a Loop, which is owed each batch's own shapes; Keras shows None after the first


class TraceCache:
    """`on_all_workers` tells whether something holds for every worker: their steps may differ in assertions."""

    def __init__(
        self, step_spec: StepSpec, replicas: int, is_on_cpu: bool, on_all_workers: Callable[[bool], bool] = bool
    ):
        self._step_spec, self._on_all_workers = step_spec, on_all_workers
        self._make = functools.partial(Trace, step_spec, replicas=replicas, is_on_cpu=is_on_cpu)
        self._traces: dict[tuple[str, bool], Trace | None] = {}  # None where tracing has failed
        self._lengths_vary = False  # in the data that a Loop is being traced for
        self._alike: dict[str, set[Shapes]] = {}  # by the data's type, the shapes shown for which it is the same graph
        self._unlike: set[str] = set()

    def serves_all(self, spec: Spec) -> bool:
        """Whether every batch of this type runs the trace for that type."""
        enough = 1 if self._step_spec.batch_types.relaxes else _SHAPES_TO_COMPARE
        alike = self._alike.get(repr(spec), set())
        return repr(spec) not in self._unlike and (len(alike) >= enough or shapes_of(spec) in alike)

    def choose(self, spec: Spec, batch: Shapes, declared: Shapes | None = None, is_run: bool = False) -> Trace:
        """For a batch of data of the type `spec`, which Keras would declare with the shapes `declared`."""
        types, key = self._step_spec.batch_types, repr(spec)
        self._lengths_vary = not types.relaxes and any(each and None in each[1:] for each in shapes_of(spec))
        declared = None if types.is_general else declared
        shown = types.shown(spec, (declared or shapes_of(spec)) if types.is_declared else batch)
        is_known = self.serves_all(spec) or shown in self._alike.get(key, ())
        if not is_known and key not in self._unlike:
            if is_known := self._is_alike(spec, shown, batch):
                self._alike.setdefault(key, set()).add(shown)
            else:
                self._unlike.add(key)
        # Where Keras would fail on None, the step gets the batch's own shapes.
        if not is_known and shown != batch and self._attempt(with_shapes(spec, shown)) is None:
            shown = batch
        if is_run:
            types.note(spec, shown)
        return self._trace(spec if is_known else with_shapes(spec, shown))

    def _is_alike(self, spec: Spec, shown: Shapes, batch: Shapes) -> bool:
        """Whether the step is the same graph for the data's type as for the shapes that it is to be shown."""
        types, general = self._step_spec.batch_types, shapes_of(spec)
        first = types.first(spec) if types.relaxes else None
        known = shown if first is None else first if fits(first, general) else batch
        # What lies between two types with the same graph is taken to have that graph too.
        others = {general, *([] if fits(shown, general) else [shown])} - {known}
        if not others:
            return known == batch or self._attempt(spec) is not None
        # The step's real shapes come first, so that nothing is built for others, and so that its errors are the user's.
        own = with_shapes(spec, known)
        exact = self._trace(own, is_draft=True) if known == shown == batch else self._attempt(own, is_draft=True)
        if exact is None:
            return False
        before = Snapshot(self._step_spec.roots)
        traces = [self._attempt(with_shapes(spec, each)) for each in sorted(others, key=repr)]
        found = list(filter(None, traces))
        if len(found) == len(traces) and self._match(exact, found):
            return True
        before.restore()
        return len(found) == len(traces) and exact.has_built and self._match(exact.final(), found)

    def _match(self, exact: Trace, others: list[Trace]) -> bool:
        comparison = Comparison(exact.function)
        is_same = all(each.returns_alike(exact) and comparison.matches(each.function) for each in others)
        return self._on_all_workers(is_same)

    def _trace(self, spec: Spec, is_draft: bool = False) -> Trace:
        components = Components(spec, (0,) * len(row_leaves(spec)))
        key = repr(spec), self._lengths_vary
        trace = self._traces.get(key) or self._make(components, is_draft=is_draft, lengths_vary=self._lengths_vary)
        self._traces[key] = trace
        return trace if is_draft else trace.final()

    def _attempt(self, spec: Spec, is_draft: bool = False) -> Trace | None:
        """A trace that fails leaves nothing built."""
        if (key := (repr(spec), self._lengths_vary)) not in self._traces:
            before = Snapshot(self._step_spec.roots)
            try:
                self._trace(spec, is_draft)
            except Exception:  # of any type, since it comes from the user's code
                self._traces[key] = None
            if not self._on_all_workers(self._traces[key] is not None):
                self._traces[key] = None
                before.restore()
        return self._traces[key]
