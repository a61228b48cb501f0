"""Runs passes: holds each to what it needs and keeps, logs its time, and under `TFPAR_DUMP` writes the graph."""

import dataclasses
import functools
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from tfpar.compiler.ir import verifier
from tfpar.compiler.ir.graph import Graph
from tfpar.compiler.ir.printer import Printer
from tfpar.compiler.ir.verifier import InvalidGraph, Property
from tfpar.compiler.unit import Unit
from tfpar.errors import SetupError

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Pass:
    """Of the properties that the graph had, those in `keeps` still hold afterwards, and so do those in `gives`."""

    run: Callable[[Unit], object]
    needs: Property
    keeps: Property
    gives: Property = Property.NONE
    when: Callable[[Unit], object] = lambda unit: True
    sets_functions: bool = False  # whether it may set `Node.function`, which hides an op from patterns

    @property
    def name(self) -> str:
        return self.run.__name__.lstrip("_")


def on_graph(function: Callable[[Graph], object]) -> Callable[[Unit], object]:
    """For a pass that needs nothing but the graph."""
    return functools.wraps(function)(lambda unit: function(unit.graph))


def run(passes: Iterable[Pass], unit: Unit, holds: Property) -> Property:
    """Takes the properties that the unit's graph has, and returns those that it has in the end."""
    folder = os.environ.get("TFPAR_DUMP")
    dump = _Dump(Path(folder).expanduser(), unit) if folder and unit.target.rank == 0 else None
    printer = dump.printer if dump else Printer()
    verifies = folder or os.environ.get("TFPAR_VERIFY_PASSES")
    for each in (each for each in passes if each.when(unit)):
        if missing := each.needs & ~holds:
            raise InvalidGraph(f"The pass {each.name!r} needs {missing.name}, which the passes before it do not leave.")
        before = verifier.before_pass(unit.graph) if verifies and holds and not each.sets_functions else None
        started = time.perf_counter()
        each.run(unit)
        holds = holds & each.keeps | each.gives
        _logger.debug("%s: %s took %.1f ms", unit.step.name, each.name, 1000 * (time.perf_counter() - started))
        if dump:
            dump.write(each.name)
        if verifies:
            verifier.verify(unit.graph, holds, f"after the pass {each.name!r}", printer, before)
    return holds


class _Dump:
    """The numbers go on from those in the folder, so no file is ever replaced."""

    def __init__(self, folder: Path, unit: Unit) -> None:
        self._folder, self._unit = folder, unit
        self.printer = Printer(unit.step.layer_name, unit.step.variables)
        self._previous = ""

    def write(self, name: str) -> None:
        step, text = self._unit.step.name, self.printer.graph(self._unit.graph)
        heading = f"# {step} after {name}{', which changed nothing' if text == self._previous else ''}\n"
        self._previous = text
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            numbers = (int(found[1]) for each in os.listdir(self._folder) if (found := re.match(r"(\d+)-", each)))
            stem = "-".join([f"{max(numbers, default=0) + 1:04}", *re.findall(r"\w+", f"{step[:80]} {name}")])
            (self._folder / f"{stem}.txt").write_text(heading + text, encoding="utf-8")
        except OSError as error:
            raise SetupError(f"TFPAR_DUMP cannot be written: {error}. Set it to a folder, or unset it.") from error
        _logger.info("Wrote %s", self._folder / f"{stem}.txt")
