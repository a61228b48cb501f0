"""What `profile=True` has found: where each worker's time went, and what would help most."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from tfpar._tables import table
from tfpar.runtime.driver import INPUT_ADVICE

FORMAT = 1
ACTIVITIES = ("input", "compute", "communication", "callbacks", "waiting")
_MATTERS = 0.5  # an overhead is the bottleneck from this fraction of the compute time


@dataclasses.dataclass(frozen=True)
class WorkerTimes:
    """One worker's seconds. `start_up` and `validation` do not count as training time."""

    rank: int
    host: str
    input: float
    compute: float
    communication: float
    callbacks: float
    waiting: float  # for a slower worker
    start_up: float
    validation: float
    retraces: int
    peak_memory: int  # bytes on the fullest GPU, or else of the process

    @property
    def seconds(self) -> float:
        return float(sum(getattr(self, name) for name in ACTIVITIES))


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `profile=True` leaves in `history.report` or `loop.report`, alike on every worker. Print it for a table.

    Attributes:
        backend: The name of the job's backend.
        replicas: The number of replicas in the job.
        steps: The number of steps that were measured, which leaves out the start-up.
        examples: The number of examples in those steps, over all workers.
        workers: For each worker, `rank`, `host`, `retraces`, `peak_memory`, and its seconds of `input`, `compute`,
            `communication`, `callbacks`, `waiting`, `start_up` and `validation`.
    """

    backend: str
    replicas: int
    steps: int
    examples: int
    workers: tuple[WorkerTimes, ...]
    _trace: dict[str, bytes] = dataclasses.field(compare=False)  # this worker's, by file name
    _rank: int = dataclasses.field(compare=False)

    @property
    def throughput(self) -> float:
        """Examples a second, over all workers."""
        return self.examples / max(self._idlest.seconds, 1e-9)

    @property
    def retraces(self) -> int:
        """The most times that any worker traced the step again."""
        return max(worker.retraces for worker in self.workers)

    @property
    def peak_memory(self) -> int:
        """The most bytes that any worker used: on its fullest GPU, or else in its process."""
        return max(worker.peak_memory for worker in self.workers)

    @property
    def bottleneck(self) -> str:
        """One of "input", "compute", "communication", "callbacks" and "straggler"."""
        name, seconds = max(self._overheads.items(), key=lambda item: item[1])
        return name if seconds > _MATTERS * self._idlest.compute else "compute"

    @property
    def expected_gain(self) -> float:
        """The most by which following the advice can multiply the throughput."""
        name, total = self.bottleneck, max(self._idlest.seconds, 1e-9)
        saved = self._idlest.compute / 2 if name == "compute" else self._overheads[name]
        return total / max(total - saved * (0.75 if name == "communication" else 1), total / 1000)

    @property
    def advice(self) -> str:
        """What to do about the bottleneck, and the gain to expect."""
        if not self.steps:
            return "No step came after the start-up. Profile a longer run."
        slowest = min(self.workers, key=lambda worker: worker.waiting)
        cause = max(ACTIVITIES[:-1], key=lambda name: getattr(slowest, name) - getattr(self._idlest, name))
        advice = {
            "input": f"The steps wait for their data. {INPUT_ADVICE}",
            "compute": "The devices are busy with the model, so twice as many would help; `tfpar plan` says how far "
            "that goes. On GPUs, try mixed precision too.",
            "communication": "All-reducing gradients takes long beside computing them. Do it a quarter as often, with "
            'four times the batch or gradient_accumulation_steps=4. On a slow link, compression="float16" helps too.',
            "callbacks": "Callbacks and checkpoints hold up the steps. Do their work once an epoch, or compile with "
            "steps_per_execution=32 so that batch hooks run less often.",
            "straggler": f"The others wait for rank {slowest.rank} (on {slowest.host}), which needs longer for "
            f"{cause}. Look for other work on that host or a slower device, or leave it out.",
        }
        return f"{advice[self.bottleneck]} Expected gain: up to {self.expected_gain:.1f} times the speed."

    def as_dict(self) -> dict[str, Any]:
        """Every attribute as plain data for JSON, with `"format": 1`."""
        names = "backend replicas steps examples throughput retraces peak_memory bottleneck advice expected_gain"
        workers = [dataclasses.asdict(worker) for worker in self.workers]
        return {"format": FORMAT} | {name: getattr(self, name) for name in names.split()} | {"workers": workers}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """The chief writes report.json and report.png, and each worker that calls it a trace for TensorBoard.

        Args:
            folder: The folder on a disk to write to. It is made if it is missing.
        """
        traces = Path(folder, "plugins", "profile", "tfpar")
        traces.mkdir(parents=True, exist_ok=True)
        for name, contents in self._trace.items():
            (traces / f"rank{self._rank}-{name}").write_bytes(contents)
        if self._rank == 0:
            Path(folder, "report.json").write_text(json.dumps(self.as_dict(), indent=2) + "\n")
            self._draw(Path(folder, "report.png"))

    def __repr__(self) -> str:
        rows = [["rank", *ACTIVITIES, "peak memory"]]
        shown = sorted(self.workers, key=lambda worker: worker.waiting)[:7]  # of many, the slowest
        for worker in (each for each in self.workers if each in shown or each is self._idlest):
            fractions = (f"{getattr(worker, name) / max(worker.seconds, 1e-9):.0%}" for name in ACTIVITIES)
            rows.append([str(worker.rank), *fractions, f"{worker.peak_memory / 1e6:,.0f} MB"])
        chief = self.workers[0]
        validation = f", and {chief.validation:.1f} s of validation" * bool(chief.validation)
        lines = [
            f"{self.steps:,} steps in {self._idlest.seconds:.1f} s on {self.replicas} replica(s): "
            f"{self.throughput:,.0f} examples a second, {self.retraces} retrace(s)",
            *table(rows, text_columns=0),
            f"Not counted: {chief.start_up:.1f} s of tracing and tuning{validation}.",
        ]
        return "\n".join([*lines, f"Bottleneck: {self.bottleneck}. {self.advice}"])

    @property
    def _idlest(self) -> WorkerTimes:
        """The worker that waits most. Its compute time is what all of them would need at best."""
        return max(self.workers, key=lambda worker: worker.waiting)

    @property
    def _overheads(self) -> dict[str, float]:
        view = self._idlest
        # The chief alone writes logs and checkpoints. Waiting for that does not make it a slow worker.
        for_chief = min(view.waiting, max(0.0, self.workers[0].callbacks - view.callbacks))
        return {
            "input": view.input,
            "communication": view.communication,
            "callbacks": view.callbacks + for_chief,
            "straggler": view.waiting - for_chief,
        }

    def _draw(self, path: Path) -> None:
        from matplotlib.figure import Figure  # slow to import

        figure = Figure((8, 1.8 + 0.3 * min(len(self.workers), 64)), layout="constrained")
        axes, left = figure.subplots(), [0.0] * len(self.workers)
        for name in ACTIVITIES:
            seconds = [getattr(worker, name) for worker in self.workers]
            axes.barh([f"rank {worker.rank}" for worker in self.workers], seconds, left=left, label=name)
            left = [before + own for before, own in zip(left, seconds, strict=True)]
        axes.set(xlabel="seconds", title=f"Bottleneck: {self.bottleneck} ({self.throughput:,.0f} examples a second)")
        axes.invert_yaxis()
        figure.legend(loc="outside lower center", ncols=len(ACTIVITIES), frameon=False)
        figure.savefig(path, dpi=100)
