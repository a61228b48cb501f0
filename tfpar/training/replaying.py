"""The runs of a Loop with checkpoints. Those that were finished before a restart are only replayed."""

import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfpar.checkpoints import descriptions
from tfpar.checkpoints.saving import Checkpoints
from tfpar.data.fingerprints import EXAMPLES, Fingerprint
from tfpar.data.stream import Stream
from tfpar.engine.inventory import Inventory
from tfpar.engine.observers import Observer
from tfpar.engine.results import Totals
from tfpar.engine.runner import Runner

MakePass = Callable[[Stream, Observer, Totals | None], tuple[int, Any]]
_LONG_RUN_SECONDS = 1


class CheckpointedRuns:
    def __init__(self, runner: Runner, step: Any, folder: str | os.PathLike[str], every: int | None) -> None:
        self._runner, self._step, self._every = runner, step, every
        self._checkpoints = Checkpoints(runner, folder, every, "Loop")
        self._checkpoints.progress = lambda totals: {
            "runs": list(self._runs),
            "examples": list(self._examples),
            "means": totals and runner.means(totals),
        }
        self._runs: list[tuple[int, Any]] = []  # the steps and the result of each
        self._examples: list[int | None] = []  # the digest of each one's data
        self._saved: dict[str, Any] | None = None
        self._of_step: Fingerprint | None = None
        self._last_data: list[Any] = []
        self._fingerprint = Fingerprint()

    def run(self, data: Any, stream: Stream, make_pass: MakePass) -> Any:
        checkpoints = self._checkpoints
        with checkpoints.active(stream):
            self._identify(data, stream)
            saved = self._saved if self._runs else checkpoints.load()
            if saved and len(self._runs) < len(saved["progress"]["runs"]):
                return self._replay(saved, stream)
            totals = None
            if saved and saved["engine"]["totals"]:
                stream.position = checkpoints.position(saved, between_passes=False)
                totals = checkpoints.restore(saved, resuming=True)
            self._saved = None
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

    def _identify(self, data: Any, stream: Stream) -> None:
        if self._of_step is None:
            losses, versions = descriptions.of_losses(Inventory(self._runner.work.roots).layers), descriptions.VERSIONS
            # The step may have been mended after a crash, so another one is no reason to refuse.
            hints = {f"another step/{versions}": descriptions.digest(self._step)}
            self._of_step = Fingerprint({f"another loss/{versions}": losses}, hints)
        leaves, source = tf.nest.flatten(data), stream.source
        is_same = not source.runs_python and list(map(id, leaves)) == list(map(id, self._last_data))
        if not all(self._runner.job.exchange("the data", is_same)):  # a short run must not read all of it again
            self._fingerprint = self._checkpoints.identify(source.fingerprint() | self._of_step)
            self._last_data = leaves

    def _note(self, steps: int, result: Any) -> None:
        self._runs.append((steps, result))
        self._examples.append(self._fingerprint.facts.get(EXAMPLES))

    def _replay(self, saved: dict[str, Any], stream: Stream) -> Any:
        finished, checkpoints = saved["progress"]["runs"], self._checkpoints
        self._judge(saved)
        # At the last one too, since the program may have changed variables between its runs.
        if len(self._runs) in (0, len(finished) - 1):
            checkpoints.restore(saved, resuming=False)
        steps, result = finished[len(self._runs)]
        stream.source.begin_epoch()
        stream.source.skip_pass(steps)
        stream.source.end_epoch()
        stream.position.seed, self._saved = saved["position"]["seed"], saved
        self._note(steps, result)
        return result

    def _judge(self, saved: dict[str, Any]) -> None:
        """A program whose runs each had other data may well draw new data after a restart."""
        checkpoints, examples = self._checkpoints, saved["progress"].get("examples")
        if not examples:
            return
        if not self._runs:
            is_constant = set(examples) == {saved["run"].get(EXAMPLES)}
            assert self._of_step
            fingerprint = self._fingerprint if is_constant else self._of_step
            checkpoints.refuse_another_run(saved, "that has finished this pass", fingerprint)
            if hints := self._of_step.differences(saved["run"], hints=True):
                self._warn(hints[0])
        before, now = examples[len(self._runs)], self._fingerprint.facts.get(EXAMPLES)
        if None not in (before, now) and before != now:
            self._warn("other data")

    def _warn(self, difference: str) -> None:
        warnings.warn(
            f"This run was finished before the restart, with {difference}, and only returns its saved result. To start "
            f"afresh, pass another checkpoint_dir than {self._checkpoints.path}.",
            stacklevel=2,
        )
