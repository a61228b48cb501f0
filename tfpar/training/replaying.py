"""The runs of a Loop with checkpoints. Those that were finished before a restart are only replayed."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfpar.checkpoints import descriptions, experiments
from tfpar.checkpoints.saving import Checkpoints
from tfpar.data.digests.fingerprints import CONTENTS, EXAMPLES, Fingerprint
from tfpar.data.stream import Stream
from tfpar.runtime.driver import Driver, Observer
from tfpar.runtime.results import Totals
from tfpar.runtime.variables.inventory import Inventory
from tfpar.storage import paths

MakePass = Callable[[Stream, Observer, Totals | None], tuple[int, object]]
_LONG_RUN_SECONDS = 1
_FINISHED = "whose program has ended"


class _Ending:
    """Only a Loop's end shows that it has no run left. Until then, the chief keeps a mark in the folder.

    A finalizer holds this, so it must lead to no model.
    """

    def __init__(self, folder: Path) -> None:
        self._mark = folder.resolve() / "unfinished"
        self._is_marked = False
        self._error = _last_error()
        self.unreplayed = 0  # runs that the checkpoint has made, and this program has not yet asked for

    def was_reached(self) -> bool:
        return self._mark.name not in paths.names_in(self._mark.parent)

    def note_training(self) -> None:
        if not self._is_marked:
            with contextlib.suppress(OSError):  # without the mark, a restart is only judged more strictly
                self._mark.write_bytes(b"")
                self._is_marked = True

    def note_run(self) -> None:
        self._error = _last_error()

    def __call__(self) -> None:
        if _last_error() != self._error:  # the program has crashed since the last run
            return
        if self.unreplayed:
            warnings.warn(
                f"This Loop made {self.unreplayed} run(s) fewer than the one in {self._mark.parent}, so its variables "
                "had the values from after those runs too. To train for less long, pass another checkpoint_dir.",
                stacklevel=1,
            )
            return
        self._is_marked = False
        with contextlib.suppress(OSError):
            self._mark.unlink(missing_ok=True)


def _last_error() -> int:
    return id(getattr(sys, "last_value", None))


class CheckpointedRuns:
    def __init__(self, driver: Driver, step: object, folder: str | os.PathLike[str], every: int | None) -> None:
        self._runner, self._step, self._every = driver.runner, step, every
        self._checkpoints = Checkpoints(driver, folder, every, "Loop")
        self._checkpoints.progress = lambda totals: {
            "runs": list(self._runs),
            "examples": list(self._examples),
            "contents": list(self._contents),
            "rates": list(self._rates),
            "arguments": dict(self._arguments),
            "means": totals and driver.runner.means(totals),
        }
        self._runs: list[tuple[int, object]] = []  # the steps and the result of each
        self._examples: list[int | None] = []  # the digest of a sample of each one's data
        self._contents: list[int | None] = []  # and of all of it
        self._rates: list[list[float]] = []  # the learning rates that each one left
        self._arguments: dict[int, dict[str, str]] = {}  # by the number of each run at which they changed
        self._saved: dict[str, Any] | None = None
        self._is_finished = False  # whether the program that made the checkpoint has ended
        self._of_losses: Fingerprint | None = None
        self._ending, self.end = _Ending(self._checkpoints.path), self._checkpoints.hold.end
        self._last_data: list[object] = []
        self._fingerprint = Fingerprint()

    def run(self, data: object, arguments: Mapping[str, object], stream: Stream, make_pass: MakePass) -> object:
        checkpoints = self._checkpoints
        with checkpoints.active(stream, self._ending):
            self._ending.note_run()
            self._identify(data, arguments, stream)
            saved = self._saved if self._runs else self._load()
            if saved and len(self._runs) < len(saved["progress"]["runs"]):
                return self._replay(saved, stream)
            totals = None
            if saved and saved["engine"]["totals"]:
                stream.position = checkpoints.position(saved, between_passes=False)
                checkpoints.warn_of_going_on(self._other_arguments(saved))
                totals = checkpoints.restore(saved, resuming=True)
            self._saved, self._ending.unreplayed = None, 0
            if self._runner.job.is_chief:
                self._ending.note_training()
            before, started = totals.steps if totals else 0, time.monotonic()
            steps, result = make_pass(stream, checkpoints, totals)
            self._note(steps, saved["progress"]["means"] if saved and steps == before else result)
            stream.position.offset = 0
            checkpoints.offer(None, wanted=self._is_worth_saving(steps, time.monotonic() - started))
        return self._runs[-1][1]

    def _is_worth_saving(self, steps: int, seconds: float) -> bool:
        """At the end of a run. Short ones are saved only as their steps or their time add up."""
        if self._every:
            return steps >= self._every
        return self._checkpoints.is_cheap() and (len(self._runs) == 1 or seconds > _LONG_RUN_SECONDS)

    def _identify(self, data: object, arguments: Mapping[str, object], stream: Stream) -> None:
        if self._of_losses is None:
            losses = descriptions.of_losses(Inventory(self._runner.step_spec.roots).layers)
            self._of_losses = Fingerprint({f"another loss/{descriptions.VERSIONS}": losses})
            self._checkpoints.experiment = experiments.Experiment(self._runner, self._step, {})
        given = {name: str(value) for name, value in arguments.items()}
        if given != next(reversed(self._arguments.values()), None):
            self._arguments[len(self._runs)] = given
        leaves, source = tf.nest.flatten(data), stream.source
        is_same = not source.runs_python and list(map(id, leaves)) == list(map(id, self._last_data))
        if not all(self._runner.job.exchange("the data", is_same)):  # a short run must not read all of it again
            self._fingerprint = self._checkpoints.identify(experiments.of_data(source) | self._of_losses)
            self._last_data = leaves

    def _load(self) -> dict[str, Any] | None:
        checkpoints, job = self._checkpoints, self._runner.job
        saved = checkpoints.load()
        if not saved or not saved["progress"]["runs"]:
            return saved
        # A program whose runs each had other data may well draw new data after a restart.
        examples, run = saved["progress"]["examples"], saved["run"]
        is_constant = set(examples) == {run.get(EXAMPLES)}
        if examples:
            now = self._fingerprint if is_constant else self._of_losses
            checkpoints.refuse_another_run(saved, "that has finished this pass", now)
        if saved["experiment"]["versions"] is None:  # then neither the step is known, nor whether the program ended
            if not saved["engine"]["totals"]:
                warnings.warn(f"tfpar cannot tell whether the runs in {checkpoints.path} had this step.", stacklevel=2)
        elif job.broadcast(job.is_chief and self._ending.was_reached()):
            self._is_finished = True
            checkpoints.answer_for(saved, _FINISHED, [], self._fingerprint.differences(run, hints=True) * is_constant)
        elif not saved["engine"]["totals"]:  # else `position` tells
            checkpoints.warn_of_going_on(checkpoints.experiment.other_arguments(saved["experiment"]))
        return saved

    def _note(self, steps: int, result: object) -> None:
        self._runs.append((steps, result))
        self._examples.append(self._fingerprint.facts.get(EXAMPLES))
        self._contents.append(self._fingerprint.facts.get(CONTENTS))
        self._rates.append(self._checkpoints.rates.now())

    def _replay(self, saved: dict[str, Any], stream: Stream) -> object:
        finished, checkpoints = saved["progress"]["runs"], self._checkpoints
        self._judge(saved)
        # At the last one too, since the program may have changed variables between its runs.
        if len(self._runs) in (0, len(finished) - 1):
            checkpoints.restore(saved, resuming=False)
        if len(self._runs) < len(finished) - 1 and saved["progress"]["rates"]:
            # The program may derive the next run's rates from these. The last `restore` reaches all replicas.
            checkpoints.rates.set(saved["progress"]["rates"][len(self._runs)])
        steps, result = finished[len(self._runs)]
        stream.source.begin_epoch()
        stream.source.skip_pass(steps)
        stream.source.end_epoch()
        stream.position.seed, self._saved = saved["position"]["seed"], saved
        self._note(steps, result)
        self._ending.unreplayed = len(finished) + bool(saved["engine"]["totals"]) - len(self._runs)
        return result

    def _judge(self, saved: dict[str, Any]) -> None:
        """Compares this run with the one whose result it is about to return."""
        checkpoints, progress, number = self._checkpoints, saved["progress"], len(self._runs)
        differences = self._other_arguments(saved)
        if self._is_finished:
            checkpoints.refuse(_FINISHED, differences)
            # They may follow from an evaluation, which sees other weights while runs are replayed.
            if number and progress["rates"][number] != checkpoints.rates.now():
                differences.append("other learning rates")
        for name, key in ("examples", EXAMPLES), ("contents", CONTENTS):
            before, now = progress[name][number] if progress[name] else None, self._fingerprint.facts.get(key)
            differences += [EXAMPLES] * (None not in (before, now) and before != now and EXAMPLES not in differences)
        checkpoints.warn_of_old_results(differences)

    def _other_arguments(self, saved: dict[str, Any]) -> list[str]:
        changes = [each for first, each in saved["progress"]["arguments"].items() if first <= len(self._runs)]
        return experiments.differences(changes[-1], next(reversed(self._arguments.values()))) if changes else []
