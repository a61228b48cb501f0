"""Compares training speeds, interleaved, and draws the plot. docs/contributing/measuring.md has the method.

    python tools/benchmark.py --peers PYTHON --photos cifar10/train --plot docs/guides/speed.png

PYTHON is that of an environment with torch, jax and keras. Every contestant is a process of its own. After three
untimed epochs they take turns, one epoch each, while the others are stopped. Run it with nothing else running.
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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from contests.workloads import OTHERS, TUNED_ON, WORKLOADS
from matplotlib.figure import Figure
from PIL import Image

from tfpar.cluster.launcher import probe

CONTESTANT = str(Path(__file__).with_name("contests") / "contestants.py")
BACKENDS = ("multiworker", "horovod")
# A contest is a workload, and after a colon what is compared on it, if that is not one device.
CONTESTS = (
    *TUNED_ON,
    *OTHERS,
    *(f"{name}:{topic}" for topic in ("predict", "bfloat16") for name in TUNED_ON),
    *(f"{name}:workers" for name in ("mlp", "cnn", "resnet18", "mobilenet", "vit", "dlrm")),
    "cnn:shares",
    "cnn:options",
    *(f"{name}:gpus" for name in TUNED_ON | OTHERS),
    "jpeg",
    "jpeg-light",
)
COLUMNS = {"": "training", "bfloat16": "training in bfloat16", "predict": "predict", "workers": "two workers"}
SLOW_IN_XLA = "resnet18", "mobilenet", "unet", "senet", "convnext"  # whose convolutions lose by far on a CPU
UNTIMED_EPOCHS = 3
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
            "tfpar, not talking": Entry("tfpar", "--pinned --pair"),
            **{f"tfpar, {name}": Entry("tfpar", "--pinned", backend=name) for name in BACKENDS},
            "PyTorch, not talking": Entry("torch", "--pinned --pair", **torch),
            "PyTorch DDP": Entry("ddp", "--pinned --pair", **torch),
        }
    if topic == "gpus":  # each replica has the batch of one device
        shared = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}  # the contestants hold their memory at the same time
        one = shared | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        found = {"Keras, one GPU": Entry("keras", "", one), "tfpar, one GPU": Entry("tfpar", "", one)}
        if len(probe.gpus()) > 1:
            found["tfpar, all GPUs"] = Entry("tfpar", "", shared)
            installed = [name for name in BACKENDS if name != "horovod" or probe.installed_version(name)]
            found |= {f"tfpar, two GPUs, {name}": Entry("tfpar", "", shared, name) for name in installed}
        return found
    if topic == "shares":
        return {
            f"tfpar, {name}, {label}": Entry("tfpar", f"--pinned --slowed {flag}", backend=name)
            for name in BACKENDS
            for label, flag in (("equal", ""), ("auto", "--shares=auto"))
        }
    if topic == "options":
        return {f"tfpar {flag}".strip(): Entry("tfpar", flag) for flag in ("", "--profile", "--checkpoints")}
    found = {"Keras": Entry("keras"), "tfpar": Entry("tfpar")} | ({} if topic else {"tfpar.Loop": Entry("tfpar.Loop")})
    if "jpeg" in workload:
        return found | {"tfpar, no cache": Entry("tfpar", "--no-cache")}
    with_xla = {
        "Keras, XLA": Entry("xla"),
        "Keras on JAX": Entry("keras", environment={"KERAS_BACKEND": "jax"}, is_peer=True),
    }
    return found | {
        "Keras, hand-tuned": Entry("tuned", environment={"TF_ENABLE_ONEDNN_OPTS": "1"}),
        **({} if workload in SLOW_IN_XLA else with_xla),
        "PyTorch": Entry("torch", is_peer=True),
        "PyTorch, compiled": Entry("compiled", is_peer=True),
    }


@contextlib.contextmanager
def started(entry: Entry, contest: str, turns: Path, peers: str) -> Iterator[psutil.Popen]:
    launcher = ["-m", "tfpar", "launch", "-n", "2", "--backend", entry.backend] if entry.backend else []
    workload, _, topic = contest.partition(":")
    arguments = [entry.kind, workload, str(turns), f"--topic={topic}", f"--photos={turns.parent / 'jpeg'}"]
    command = [peers if entry.is_peer else sys.executable, *launcher, CONTESTANT, *arguments, *entry.flags.split()]
    own = {"TFPAR_TIMEOUT": "9999", "TFPAR_CACHE": str(turns / "cache")}  # so each tunes for itself
    own["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    own |= {"KERAS_BACKEND": "torch"} if entry.is_peer else {}  # in which a twin's original is built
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

        def warm_up(name: str) -> None:
            entry, turns = chosen[name], Path(tempfile.mkdtemp(dir=folder))
            running[name] = stack.enter_context(started(entry, contest, turns, options.peers)), turns, entry.workers
            for epoch in range(UNTIMED_EPOCHS):
                one_epoch(*running[name], epoch)

        with ThreadPoolExecutor(2) as pool:  # tfpar warms up alone, since it measures
            list(pool.map(warm_up, reversed([name for name in speeds if "tfpar" not in name])))
        for name in speeds.keys() - running.keys():
            warm_up(name)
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


def lead(speeds: Speeds) -> tuple[float, str] | None:
    """tfpar's median over that of the fastest other, and who that is. Of tfpar's backends, the slower one counts."""
    medians = {name: statistics.median(each) for name, each in speeds.items() if "not talking" not in name}
    own = [medians[name] for name in ("tfpar", *(f"tfpar, {each}" for each in BACKENDS)) if name in medians]
    best = max((name for name in medians if "tfpar" not in name), key=medians.__getitem__, default=None)
    return (min(own) / medians[best], best) if own and best else None


def report(contest: str, speeds: Speeds) -> None:
    first = statistics.median(next(iter(speeds.values())))
    print(f"\n{contest}: examples a second in the best round, the median, and the median over the first's")
    for name, values in speeds.items():
        median = statistics.median(values)
        print(f"  {name:32}{max(values):12,.1f}{median:12,.1f}{median / first:8.2f}")
    if found := lead(speeds):
        print(f"  tfpar over the best other: {found[0]:.2f} ({found[1]})")
    sys.stdout.flush()


def plot(results: dict[str, Speeds], path: Path) -> None:
    """A panel for each topic, with a bar for each workload."""
    leads = {contest.partition(":")[::2]: found[0] for contest, speeds in results.items() if (found := lead(speeds))}
    names, topics = (list(dict.fromkeys(key[place] for key in leads)) for place in (0, 1))
    figure = Figure((3 * len(topics) + 1, 0.9 + 0.22 * len(names)), layout="constrained")
    for axes, topic in zip(figure.subplots(1, len(topics), sharey=True, squeeze=False)[0], topics, strict=True):
        own = {names.index(name): ratio for (name, each), ratio in leads.items() if each == topic}
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in own.values()]
        axes.bar_label(axes.barh(list(own), list(own.values()), color=colours), fmt="%.2f", fontsize=8, padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.4, -0.6))
        axes.set(xlim=(0, 1.2 * max(leads.values())), title=COLUMNS.get(topic, topic))
    figure.supxlabel("tfpar's speed over that of the fastest other. At the line they are equal.", fontsize=10)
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
