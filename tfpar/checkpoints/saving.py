"""Decides when to save, saves off the training thread, and turns a signal into a last checkpoint."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfpar import _signals
from tfpar.checkpoints import migrations, snapshots
from tfpar.checkpoints.experiments import BATCH_SIZE, Experiment, LearningRates, Verdict
from tfpar.checkpoints.files import Folder, StoredArray
from tfpar.checkpoints.frozen import Frozen
from tfpar.checkpoints.holding import Hold
from tfpar.data.digests.fingerprints import EXAMPLES, ORDER, Fingerprint
from tfpar.data.source import ANOTHER_ORDER
from tfpar.data.stream import Position, Stream
from tfpar.errors import Interrupted
from tfpar.options import require_count
from tfpar.runtime.driver import Driver, Observer
from tfpar.runtime.results import Totals
from tfpar.runtime.variables.inventory import Inventory

DEFAULT_SECONDS = 60
_TIME_PER_SAVE = 100  # by default, saving takes at most one second in this many


def require_folder(folder: object, every: int | None) -> None:
    require_count("checkpoint_every", every)
    if every and not folder:
        raise ValueError("checkpoint_every is set, but not where to save. Pass checkpoint_dir too.")


class _NotFinite(Exception):
    pass


class Checkpoints(Observer):
    """One folder's checkpoints. Only the chief touches the folder, except for weight shards.

    The caller sets `experiment`, and `progress`, which gives what it needs to go on: History, epoch, results and so on.
    """

    experiment: Experiment
    progress: Callable[[Totals | None], dict[str, object]]

    def __init__(self, driver: Driver, folder: str | os.PathLike[str], every: int | None, kind: str) -> None:
        self._driver, self.runner, self.job = driver, driver.runner, driver.runner.job
        self._folder, self._every, self._kind = Folder(folder), every, kind
        self.path, self.hold = self._folder.path, Hold(self._folder)
        self._frozen = Frozen(self.runner, self._folder)
        self._newest: int | None = None  # the steps of the last checkpoint that was read or written here
        self._other_start: list[str] = []
        self._is_judged = False  # whether the step was compared with the checkpoint's
        self._finished_as: str | None = None  # words for a run that may only be answered for, not trained
        self.misses_a_compile = False  # whether a callback made one before the restart that was not made again
        self._fingerprint = Fingerprint()
        self.late_hints: Callable[[], dict[str, int]] = dict  # digests that only training makes available
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "tfpar-checkpoints")
        self._writing: concurrent.futures.Future[None] | None = None
        self._is_shared = False  # known to be seen by every worker
        self._steps = self._seen = self._signal = 0
        self._saved_at, self._cost = time.monotonic(), 0.0

    @functools.cached_property
    def rates(self) -> LearningRates:
        """As the program had them at the first call."""
        return LearningRates(Inventory(self.runner.step_spec.roots).optimizers)

    @contextlib.contextmanager
    def active(self, stream: Stream, at_end: Callable[[], None] | None = None) -> Iterator[None]:
        """Holds the folder and catches SIGTERM and Ctrl-C. With `at_end`, the folder stays held until `hold.end`."""
        self._stream = stream
        with contextlib.ExitStack() as stack:
            stack.callback(self.rates.remember)
            if self.job.is_chief:
                stack.enter_context(self.hold.using(at_end, self._require_untouched))
            if not self._is_shared and snapshots.may_have_shards(self.runner):
                snapshots.require_shared(self.job, self.path)
                self._is_shared = True
            stack.callback(self._finish_writing)
            stack.enter_context(_signals.handling((signal.SIGTERM, signal.SIGINT), self._note_signal))
            yield
        late, self._signal = self._signal, 0
        if late:  # it came after the last look
            signal.raise_signal(late)

    def identify(self, fingerprint: Fingerprint) -> Fingerprint:
        """Says which run this is from now on. The chief's fingerprint counts, and is returned."""
        self._fingerprint = self.job.broadcast(fingerprint)
        return self._fingerprint

    def load(self) -> dict[str, Any] | None:
        """The newest checkpoint, on every worker. No variable is read yet."""
        saved = self.job.broadcast(self._folder.newest() if self.job.is_chief else None)
        if saved is None:
            return None
        if saved["kind"] != self._kind:
            raise ValueError(f"{self.path} holds checkpoints of a {saved['kind']}. Pass another checkpoint_dir.")
        saved = migrations.completed(saved)
        for_all = {"progress": saved["progress"], "order": saved["order"]}
        leaves = tf.nest.flatten(for_all)
        arrays = iter([*snapshots.fetched(self.job, [each for each in leaves if isinstance(each, StoredArray)])])
        leaves = [next(arrays) if isinstance(each, StoredArray) else each for each in leaves]
        self._steps = self._newest = saved["steps"]
        self._is_judged, self._finished_as = False, None
        self._other_start = self.job.broadcast(self.experiment.go_on_from(saved["experiment"]))
        return saved | tf.nest.pack_sequence_as(for_all, leaves)

    def refuse(self, when: str, differences: Sequence[str]) -> None:
        if differences:
            raise ValueError(
                f"{self.path} holds a run {when}, with {' and '.join(differences)}. Pass another checkpoint_dir, or "
                "remove that one. To go on with that run, give it what it had, and seed whatever is random in its data "
                "or in its step's constants."
            )

    def refuse_another_run(self, saved: dict[str, Any], when: str, now: Fingerprint | None = None) -> None:
        self.refuse(when, (now or self._fingerprint).differences(saved["run"]))
        if EXAMPLES not in saved["run"]:
            warnings.warn(f"{self.path} holds a run {when}. tfpar cannot tell whether it had this data.", stacklevel=2)

    def answer_for(self, saved: dict[str, Any], when: str, proved: Sequence[str], suspected: Sequence[str]) -> None:
        """The saved results are about to be returned, so another experiment is refused: here, or for its step in
        `restore`. The caller adds the differences that it has found.
        """
        rates = self.rates.differences(saved["learning rates"])
        arguments = self.experiment.other_arguments(saved["experiment"])
        if BATCH_SIZE in suspected and EXAMPLES in self._fingerprint.facts:  # then the first batch is no chance
            arguments.append(BATCH_SIZE)
        self.refuse(when, self.job.broadcast([*proved, *arguments, *rates]))
        self._finished_as = when
        self.warn_of_old_results([*suspected, *self._other_start])

    def warn_of_old_results(self, differences: Sequence[str]) -> None:
        self._warn_of_another_run(differences, ", and only returns its saved result. To")

    def warn_of_going_on(self, differences: Sequence[str]) -> None:
        self._warn_of_another_run(differences, ". This call goes on from its weights; to")

    def _warn_of_another_run(self, differences: Sequence[str], outcome: str) -> None:
        if differences:
            text = f"The run in {self.path} had {' and '.join(differences)}{outcome} start afresh"
            warnings.warn(f"{text}, pass another checkpoint_dir.", stacklevel=3)

    def position(self, saved: dict[str, Any], between_passes: bool) -> Position:
        """Where the data goes on. Within an epoch that needs the same run; between two, differences get a warning."""
        position, before = Position(**saved["position"]), saved["run"]
        is_cut_otherwise = bool(position.offset) and saved["data"] != self._data()
        if not between_passes:
            if is_cut_otherwise:
                raise ValueError(
                    f"The checkpoint in {self.path} was made in the middle of a pass over other data: {saved['data']}, "
                    f"and now {self._data()}. Use the same data and batch size, or another checkpoint_dir."
                )
            self.refuse_another_run(saved, "that stopped in the middle of an epoch")
        differences = self._fingerprint.differences(before) + ["other batches"] * is_cut_otherwise
        if position.offset and (is_cut_otherwise or "other data" in differences):
            position = Position(position.seed, position.passes + 1)
        hints = self._fingerprint.differences(before, hints=True)
        if not self._finished_as:
            arguments = self.experiment.other_arguments(saved["experiment"])
            self.warn_of_going_on(differences + [each for each in hints if each != ORDER] + arguments)
        if position.offset and (ORDER in hints or not self._stream.source.repeats_its_order()):
            warnings.warn(ANOTHER_ORDER, stacklevel=2)
        if position.offset and not differences:
            self._stream.source.restore_order(saved["order"])
        return position

    def restore(self, saved: dict[str, Any], resuming: bool) -> Totals | None:
        """Sets every variable. With `resuming`, an epoch that was under way goes on, and its totals are returned."""
        runner, snapshot, source = self.runner, saved["engine"], self._stream.source
        with self._driver.restoring(snapshots.run_state(snapshot, saved["data"] == self._data())):
            runner.build(source)
            snapshots.require_same_model(runner, snapshot, self.path)
            self._frozen.go_on_from(snapshot)
            if not self._is_judged:  # before the weights change, so that a refusal leaves the model as it was
                snapshots.restore_derived(runner, snapshot)
                runner.build(source)
                self._judge_step(saved)
            snapshots.restore(runner, snapshot)
            if "learning rates" in saved:
                self.rates.honour(saved["learning rates"])
                runner.state.sync()
            runner.build(source)  # again, if layers derive constants from what was restored
        return snapshots.resume_epoch(runner, snapshot) if resuming else None

    def steps_until_due(self) -> int | None:
        return self._every and self._every - self._steps % self._every

    def before(self, totals: Totals) -> None:
        self._seen = totals.steps

    def after(self, totals: Totals) -> bool:
        self._steps += totals.steps - self._seen
        if self._every:
            self.offer(totals, self._steps % self._every == 0)
        else:
            self.offer(totals, self.is_cheap() and time.monotonic() - self._saved_at > DEFAULT_SECONDS)
        return False

    def is_cheap(self) -> bool:
        """Whether enough has been trained since the last save to pay for another."""
        return time.monotonic() - self._saved_at > _TIME_PER_SAVE * self._cost

    def offer(self, totals: Totals | None, wanted: bool = False) -> None:
        """A point at which all workers can save. They do if the chief wants to, or if any has had a signal."""
        votes = self.job.exchange("a checkpoint", (wanted, self._signal))
        number = max(number for _, number in votes)
        has_begun = (votes[0][0] or number) and self._save(totals)
        if number:
            self._signal = 0
            saved = self.job.broadcast(self._finish_writing() and has_begun)
            outcome = f"saved step {self._steps}" if saved else "could not save"
            message = f"Stopped by {signal.Signals(number).name}, and {outcome} in {self.path}."
            if self.job.is_chief:
                print(f"\n{message} Run the same command to go on.", flush=True)
            raise Interrupted(128 + number)

    def _judge_step(self, saved: dict[str, Any]) -> None:
        """An unfinished run may have been mended after a crash, so there another step only gets a warning."""
        before, may_trace = saved["experiment"], self._finished_as is not None
        if self._finished_as is None and self.misses_a_compile:
            self._require_compiled_alike(self.job.broadcast(self.job.is_chief and self.experiment.has_step_of(before)))
        own = self.experiment.compare_step(before, may_trace) if self.job.is_chief else Verdict([], [])
        verdict = self.job.broadcast(own)
        if self._finished_as is None:
            self.warn_of_going_on(verdict.proved + verdict.suspected)
        else:
            self.refuse(self._finished_as, verdict.proved)
            self.warn_of_old_results(verdict.suspected)
            if not verdict.is_complete and not verdict.suspected:
                warnings.warn(
                    f"{self.path} holds a run {self._finished_as}, whose result is returned. tfpar cannot tell whether "
                    "it had this step: the step runs Python, or had other versions or another kind of device. If you "
                    "have changed it, pass another checkpoint_dir.",
                    stacklevel=2,
                )
        self._is_judged = True

    def _require_compiled_alike(self, is_same: bool | None) -> None:
        cause = (
            f"Before the checkpoint in {self.path}, a callback compiled the model again in the middle of an epoch, or "
            "from a state of its own, which a restart cannot repeat."
        )
        fix = "Put the model in that state before fit, or compile in on_epoch_begin, depending on the epoch alone."
        if is_same is None:
            warnings.warn(f"{cause} tfpar cannot tell whether this is the same step. {fix}", stacklevel=2)
        elif not is_same:
            raise ValueError(f"{cause} This is another step. {fix}")

    def _require_untouched(self) -> None:
        """When the folder is taken again, after an exception or after another call in this process had it."""
        newest = None if self._newest is None else self._folder.newest()
        if newest and newest["steps"] != self._newest:
            raise ValueError(
                f"Another job or Loop has saved in {self.path} since this Loop's last run. Make a new Loop to go on "
                "from there, and give each Loop a checkpoint_dir of its own."
            )

    def _save(self, totals: Totals | None) -> bool:
        """False if some worker could not write its weight shards."""
        started = time.monotonic()
        self._finish_writing()
        if totals is None:  # a callback may just have compiled the model again
            self.runner.build(self._stream.source)
        watched, listed = snapshots.watched(self.runner), None
        frozen, problem = self._frozen.save(watched)
        snapshot, progress = snapshots.take(self._driver, totals, frozen), self.progress(totals)
        order = self._stream.source.own_order() if self._stream.position.offset else {}
        late_hints = self.late_hints()
        if not problem and (sharded := snapshots.sharded_variables(self.runner, frozen)):
            listed, problem = snapshots.write_shards(self.job, sharded, self.path, self._folder.new_shards, watched)
        if problem and self.job.is_chief:
            self._warn_of(problem)
        elif snapshot:
            contents = {
                "kind": self._kind,
                "steps": self._steps,
                "engine": {**snapshot, "parts": listed},
                "progress": progress,
                "position": dataclasses.asdict(self._stream.position),
                "data": self._data(),
                "order": order,
                "run": self._fingerprint.facts | self._fingerprint.hints | late_hints,
                "experiment": self.experiment.contents(),
                "learning rates": self.rates.given,
            }
            self._writing = self._writer.submit(self._write, contents, watched)
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - started
        return not problem

    def _write(self, contents: dict[str, Any], watched: dict[int, str]) -> None:
        if name := snapshots.first_not_finite(contents["engine"], watched):
            raise _NotFinite(f"{name} is not finite")
        self._newest = None  # unknown, if the write fails on its way
        self._folder.add(contents)
        self._newest = contents["steps"]

    def _finish_writing(self) -> bool:
        """A save that fails costs no training: the job goes on, and the earlier checkpoints stay."""
        writing, self._writing, started = self._writing, None, time.monotonic()
        try:
            if writing:
                writing.result()
        except (OSError, _NotFinite) as error:
            self._warn_of(error)
            return False
        self._cost += time.monotonic() - started
        return True

    def _warn_of(self, problem: object) -> None:
        text = f"A checkpoint could not be written to {self.path}: {problem}. The earlier ones are intact."
        warnings.warn(text, stacklevel=2)

    def _data(self) -> dict[str, int | None]:
        source = self._stream.source
        return {"batches": source.length, "batch size": source.batch_size}

    def _note_signal(self, number: int, _: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signal = number


class Watching(Observer):
    """Lets a signal end a validation, which may take longer than a launcher waits."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints

    def after(self, totals: Totals) -> bool:
        self._checkpoints.offer(None)
        return False
