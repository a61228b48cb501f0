"""Compares training speeds, interleaved, and draws the plot. docs/contributing/measuring.md has the method.

    python tools/benchmark.py --peers PYTHON --photos cifar10/train --plot docs/reference/speed.png

PYTHON is that of an environment with torch, jax and keras. Every contestant is a process of its own. After two untimed
epochs they take turns, one epoch each, while the others are stopped. Run it with nothing else running.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from contests.workloads import WORKLOADS
from matplotlib.figure import Figure
from PIL import Image

from tfpar.cluster.launcher import probe

CONTESTANT = str(Path(__file__).with_name("contests") / "contestants.py")
BACKENDS = ("multiworker", "horovod")
# A contest is a workload, and after a colon what is compared on it, if that is not one device.
CONTESTS = (
    *(name for name in WORKLOADS if "jpeg" not in name),
    *(f"{name}:workers" for name in ("cnn", "transformer", "recommender")),
    "cnn:shares",
    "cnn:options",
    *(f"{name}:gpus" for name in WORKLOADS if "jpeg" not in name),
    "jpeg",
    "jpeg-light",
)
UNTIMED_EPOCHS = 2
Speeds = dict[str, list[float]]  # each contestant's examples a second, in each round


@dataclasses.dataclass
class Entry:
    kind: str
    flags: str = ""
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    backend: str | None = None  # on two workers
    is_peer: bool = False  # whether it needs the other environment

    @property
    def workers(self) -> int:
        return 2 if self.backend or "--pair" in self.flags else 1


def entries(contest: str) -> dict[str, Entry]:
    """The first is the one that the others are measured against."""
    workload, _, topic = contest.partition(":")
    if topic == "workers":
        torch = {"environment": {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}, "is_peer": True}
        return {
            "tfpar, not talking": Entry("tfpar.fit", "--pinned --pair"),
            **{f"tfpar, {name}": Entry("tfpar.fit", "--pinned", backend=name) for name in BACKENDS},
            "PyTorch, not talking": Entry("torch", "--pinned --pair", **torch),
            "PyTorch DDP": Entry("ddp", "--pinned --pair", **torch),
        }
    if topic == "gpus":  # each replica has the batch of one device
        shared = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}  # the contestants hold their memory at the same time
        one = shared | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        found = {"Keras, one GPU": Entry("fit", "", one), "tfpar, one GPU": Entry("tfpar.fit", "", one)}
        if len(probe.gpus()) > 1:
            found["tfpar, all GPUs"] = Entry("tfpar.fit", "", shared)
            installed = [name for name in BACKENDS if name != "horovod" or probe.installed_version(name)]
            found |= {f"tfpar, two GPUs, {name}": Entry("tfpar.fit", "", shared, name) for name in installed}
        return found
    if topic == "shares":
        return {
            f"tfpar, {name}, {label}": Entry("tfpar.fit", f"--pinned --slowed {flag}", backend=name)
            for name in BACKENDS
            for label, flag in (("equal", ""), ("auto", "--shares=auto"))
        }
    if topic == "options":
        return {f"tfpar.fit {flag}".strip(): Entry("tfpar.fit", flag) for flag in ("", "--profile", "--checkpoints")}
    found = {"Keras": Entry("fit"), "tfpar.fit": Entry("tfpar.fit"), "tfpar.Loop": Entry("tfpar.Loop")}
    if "jpeg" in workload:
        return found | {"tfpar.fit, no cache": Entry("tfpar.fit", "--no-cache")}
    return found | {
        "Keras, hand-tuned": Entry("tuned", environment={"TF_ENABLE_ONEDNN_OPTS": "1"}),
        "Keras, XLA": Entry("xla"),
        "Keras on JAX": Entry("fit", environment={"KERAS_BACKEND": "jax"}, is_peer=True),
        "PyTorch": Entry("torch", is_peer=True),
    }


@contextlib.contextmanager
def started(entry: Entry, workload: str, turns: Path, peers: str) -> Iterator[psutil.Popen]:
    launcher = ["-m", "tfpar", "launch", "-n", "2", "--backend", entry.backend] if entry.backend else []
    arguments = [entry.kind, workload, str(turns), f"--photos={turns.parent / 'jpeg'}", *entry.flags.split()]
    command = [peers if entry.is_peer else sys.executable, *launcher, CONTESTANT, *arguments]
    own = {"TFPAR_TIMEOUT": "9999", "TFPAR_CACHE": str(turns / "cache")}  # so each tunes for itself
    with open(turns / "log", "w") as log:
        process = psutil.Popen(command, env=os.environ | own | entry.environment, stdout=log, stderr=log)
    try:
        yield process
    finally:
        for member in family(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def family(process: psutil.Popen) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)] if process.poll() is None else []


def one_epoch(process: psutil.Popen, turns: Path, workers: int, epoch: int) -> float:
    for member in family(process):
        member.resume()
    time.sleep(0.1)
    (turns / f"go{epoch}").touch()
    while len(reports := list(turns.glob(f"speed{epoch}.*"))) < workers:
        if process.poll() is not None:
            sys.exit((turns / "log").read_text())
        time.sleep(0.05)
    time.sleep(0.1)  # it finishes the epoch and waits for its next turn
    for member in family(process):
        member.suspend()
    return sum(float(each.read_text()) for each in reports)


def race(contest: str, folder: Path, options: argparse.Namespace) -> Speeds:
    chosen = {name: entry for name, entry in entries(contest).items() if options.peers or not entry.is_peer}
    speeds: Speeds = {name: [] for name in chosen if not options.only or name in options.only}
    with contextlib.ExitStack() as stack:
        running = {}
        for name in speeds:
            entry, turns = chosen[name], Path(tempfile.mkdtemp(dir=folder))
            process = stack.enter_context(started(entry, contest.partition(":")[0], turns, options.peers))
            running[name] = process, turns, entry.workers
            for epoch in range(UNTIMED_EPOCHS):
                one_epoch(*running[name], epoch)
        for epoch in range(UNTIMED_EPOCHS, UNTIMED_EPOCHS + options.rounds):
            for name in list(speeds)[:: 1 if epoch % 2 else -1]:
                speeds[name].append(one_epoch(*running[name], epoch))
    return speeds


def enlarge(photos: Path, folder: Path) -> None:
    files, count = sorted(photos.glob("*/*.jpg")), WORKLOADS["jpeg"].batch * WORKLOADS["jpeg"].steps
    grain = np.random.default_rng(0).normal(0, 6, (375, 500, 3)).astype(np.int16)  # or they would decode too easily
    for number in range(count):
        source = files[number * len(files) // count]
        target = folder / source.parent.name / f"{number}.jpg"
        target.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(source) as image:
            pixels = np.asarray(image.convert("RGB").resize((500, 375), Image.Resampling.BILINEAR)) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(target, quality=90)


def report(contest: str, speeds: Speeds) -> None:
    first = max(next(iter(speeds.values())))
    print(f"\n{contest}: examples a second in the best round, the median, and the best over the first's")
    for name, values in speeds.items():
        print(f"  {name:32}{max(values):10,.0f}{statistics.median(values):10,.0f}{max(values) / first:8.2f}")
    others = [max(values) for name, values in speeds.items() if "tfpar" not in name]
    if others and "tfpar.fit" in speeds:
        print(f"  tfpar.fit over the best other: {max(speeds['tfpar.fit']) / max(others):.2f}")
    sys.stdout.flush()


def plot(results: dict[str, Speeds], path: Path) -> None:
    rows = -(-len(results) // 3)
    figure = Figure((12, 0.4 + 1.8 * rows), layout="constrained")
    for number, (contest, speeds) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, 3, number)
        worst, best = np.percentile(list(speeds.values()), [0, 100], axis=1)
        colours = ["tab:blue" if "tfpar" in name else "silver" for name in speeds]
        axes.barh(list(speeds), best, xerr=[best - worst, 0 * best], color=colours, error_kw={"linewidth": 0.8})
        axes.invert_yaxis()
        axes.set_title(contest.replace(":", ": "), loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(labelsize=8)
        axes.locator_params("x", nbins=4)
    figure.supxlabel("Examples a second in the best round. The line reaches to the worst round.", fontsize=10)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contests", nargs="*", help=f"default: all of {', '.join(CONTESTS)}")
    parser.add_argument("--only", nargs="+", default=[], help="the contestants to run, by name")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", help="without it, JAX and PyTorch are left out")
    parser.add_argument("--photos", type=Path, help="JPEGs in ten class folders, enlarged for the jpeg contests")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each contest's latest speeds")
    parser.add_argument("--plot", type=Path, default=Path("speed.png"))
    options = parser.parse_args()
    contests = options.contests or [
        name for name in CONTESTS if ("jpeg" not in name or options.photos) and ("gpus" not in name or probe.gpus())
    ]
    needs_photos = any("jpeg" in name for name in contests)
    if set(contests) - set(CONTESTS) or (needs_photos and not options.photos):
        parser.error(f"choose contests from {', '.join(CONTESTS)}; jpeg needs --photos")
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        if needs_photos:
            enlarge(options.photos, Path(folder, "jpeg"))
        for contest in contests:
            results[contest] = race(contest, Path(folder), options)
            report(contest, results[contest])
            if options.results:
                options.results.write_text(json.dumps(results))
    plot({name: results[name] for name in CONTESTS if name in results}, options.plot)


if __name__ == "__main__":
    main()
