"""Compares training speeds, interleaved, and draws the plot. docs/speed.md has the method and the results.

    python tools/benchmark.py --photos cifar10/train --plot docs/speed.png

Every contestant is a process of its own. After an untimed first epoch they take turns, one epoch each,
while the others are stopped. Run it with nothing else running.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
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
from contestants import WORKLOADS
from matplotlib.figure import Figure
from PIL import Image
from tfpar.recipes import idx

CONTESTANT = str(Path(__file__).with_name("contestants.py"))
CONTESTS = ("mlp", "cnn", "lstm", "batchnorm", "jpeg", "jpeg-light", "scaling")


@dataclasses.dataclass
class Entry:
    kind: str
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    backend: str | None = None  # on two workers
    flags: tuple[str, ...] = ()


def entries(contest: str) -> dict[str, Entry]:
    if contest == "scaling":
        backends = ["multiworker"] + ["horovod"] * bool(importlib.util.find_spec("horovod"))
        found = {"1 worker": Entry("tfpar.fit", flags=("--pinned",))}
        found["2 workers that do not talk"] = Entry("tfpar.fit", {}, "multiworker", ("--pinned", "--apart"))
        found |= {f"2 workers, {name}": Entry("tfpar.fit", {}, name, ("--pinned",)) for name in backends}
        return found | {"2 workers, profiled": Entry("tfpar.fit", {}, "multiworker", ("--pinned", "--profile"))}
    if contest == "jpeg-light":
        return {"model.fit": Entry("fit"), "tfpar.fit": Entry("tfpar.fit")}
    if contest == "jpeg":
        return {"model.fit": Entry("fit")} | {
            f"{kind}, {'cached' if cached else 'no cache'}, {1 + bool(backend)} worker(s)": Entry(
                kind, {}, backend, ("--no-cache",) * (not cached)
            )
            for cached in (True, False)
            for backend in (None, "multiworker")
            for kind in ("tfpar.fit", "tfpar.Loop")
        }
    # By hand, oneDNN is on for convolutions and off for the rest, whichever is faster.
    by_hand = {"TF_ENABLE_ONEDNN_OPTS": str(int(contest in ("cnn", "batchnorm")))}
    found = {"model.fit": Entry("fit"), "model.fit, hand-tuned": Entry("tuned", by_hand)}
    found |= {"tfpar.fit": Entry("tfpar.fit"), "tfpar.Loop": Entry("tfpar.Loop")}
    if contest in ("mlp", "cnn"):
        found["tfpar.fit, profiled"] = Entry("tfpar.fit", flags=("--profile",))
        found |= {"tf.function loop": Entry("loop"), "MirroredStrategy, 2 devices": Entry("mirrored")}
        others = {"jax": "JAX", "torch": "PyTorch"}
        found |= {
            f"Keras on {name}": Entry("fit", {"KERAS_BACKEND": key})
            for key, name in others.items()
            if importlib.util.find_spec(key)
        }
    if contest == "cnn":
        found["tfpar.fit, checkpoints"] = Entry("tfpar.fit", flags=("--checkpoints",))
    return found


def command(entry: Entry, workload: str, data: Path, turns: Path, *flags: str) -> list[str]:
    launcher = ["-m", "tfpar", "launch", "-n", "2", "--backend", entry.backend] if entry.backend else []
    return [
        sys.executable,
        *launcher,
        CONTESTANT,
        entry.kind,
        workload,
        str(data),
        str(turns),
        *entry.flags,
        *flags,
    ]


@contextlib.contextmanager
def started(arguments: list[str], environment: dict[str, str], turns: Path) -> Iterator[psutil.Popen]:
    with open(turns / "log", "w") as log:
        process = psutil.Popen(
            arguments, env=os.environ | {"TFPAR_TIMEOUT": "9999"} | environment, stdout=log, stderr=log
        )
    try:
        yield process
    finally:
        for member in family(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def family(process: psutil.Popen) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)] if process.poll() is None else []


def one_epoch(process: psutil.Popen, turns: Path, epoch: int) -> float:
    for member in family(process):
        member.resume()
    (turns / f"go{epoch}").touch()
    while not (turns / f"done{epoch}").exists():
        if process.poll() is not None:
            sys.exit((turns / "log").read_text())
        time.sleep(0.02)
    time.sleep(0.1)  # it finishes the epoch and waits for its next turn
    for member in family(process):
        member.suspend()
    return float((turns / f"done{epoch}").read_text())


def race(contest: str, data: Path, rounds: int, only: list[str]) -> dict[str, list[float]]:
    """Each contestant's images a second, in each round."""
    workload = "cnn" if contest == "scaling" else contest
    chosen = {name: entry for name, entry in entries(contest).items() if not only or name in only}
    speeds: dict[str, list[float]] = {name: [] for name in chosen}
    with contextlib.ExitStack() as stack:
        running = {}
        for name, entry in chosen.items():
            turns = Path(tempfile.mkdtemp(dir=data))
            arguments = command(entry, workload, data, turns, f"--epochs={rounds + 2}")
            running[name] = stack.enter_context(started(arguments, entry.environment, turns)), turns
            one_epoch(*running[name], 0)
        for epoch in range(1, rounds + 1):
            for name in list(chosen)[:: 1 if epoch % 2 else -1]:
                rows = WORKLOADS[workload][1] * (2 if contest == "scaling" and chosen[name].backend else 1)
                speeds[name].append(rows / one_epoch(*running[name], epoch))
    return speeds


def prepare(data: Path, fashion_mnist: Path, photos: Path | None) -> None:
    for name, array in zip(("images", "labels"), idx.load(fashion_mnist, "train"), strict=True):
        np.save(data / f"{name}.npy", array)
    files = sorted(photos.glob("*/*.jpg")) if photos else []
    generator = np.random.default_rng(0)
    grain = generator.normal(0, 6, (375, 500, 3)).astype(np.int16)  # or an enlarged picture would decode too easily
    for number in range(WORKLOADS["jpeg"][1] if files else 0):
        source = files[number * len(files) // WORKLOADS["jpeg"][1]]
        target = data / "jpeg" / source.parent.name / f"{number}.jpg"
        target.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(source) as image:
            pixels = np.asarray(image.convert("RGB").resize((500, 375), Image.Resampling.BILINEAR)) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(target, quality=90)


def report(contest: str, speeds: dict[str, list[float]]) -> None:
    """Ratios are medians of each round's ratio, which cancels the machine's drift."""
    references = "model.fit, hand-tuned", "tfpar.fit", "tfpar.fit, cached, 1 worker(s)", "2 workers, multiworker"
    bases = [name for index, name in enumerate(speeds) if not index or name in references]
    print(f"\n{contest}: images a second (least to most), and ratios to: {'; '.join(bases)}")
    for name, values in speeds.items():
        ratios = "".join(f"{np.median(np.divide(values, speeds[base])):7.2f}" for base in bases)
        print(
            f"  {name:36}{statistics.median(values):8,.0f} ({min(values):,.0f} to {max(values):,.0f})".ljust(68)
            + ratios,
            flush=True,
        )


def plot(results: dict[str, dict[str, list[float]]], path: Path) -> None:
    heights = [len(speeds) + 1 for speeds in results.values()]
    figure = Figure((8, 0.8 + 0.26 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(results), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (contest, speeds) in zip(panels, results.items(), strict=True):
        low, middle, high = np.percentile(list(speeds.values()), [0, 50, 100], axis=1) / 1000
        colours = ["tab:blue" if "tfpar" in name or "worker" in name else "silver" for name in speeds]
        axes.barh(
            list(speeds),
            middle,
            xerr=[middle - low, high - middle],
            color=colours,
            error_kw={"linewidth": 0.8},
        )
        axes.invert_yaxis()
        axes.set_title(contest, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(labelsize=8)
    panels[-1].set_xlabel("thousands of images a second: median, least and most")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contests", nargs="*", help=f"default: all of {', '.join(CONTESTS)}")
    parser.add_argument("--only", nargs="+", default=[], help="the contestants to run, by name")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--photos", type=Path, help="JPEGs in ten class folders, enlarged for the jpeg contest")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each contest's latest speeds")
    parser.add_argument("--plot", type=Path, default=Path("speed.png"))
    options = parser.parse_args()
    contests = options.contests or [name for name in CONTESTS if "jpeg" not in name or options.photos]
    needs_photos = any("jpeg" in name for name in contests)
    if set(contests) - set(CONTESTS) or (needs_photos and not options.photos):
        parser.error(f"choose contests from {', '.join(CONTESTS)}; jpeg needs --photos")
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), options.fashion_mnist, options.photos if needs_photos else None)
        for contest in contests:
            results[contest] = race(contest, Path(folder), options.rounds, options.only)
            report(contest, results[contest])
    if options.results:
        options.results.write_text(json.dumps(results))
    plot({name: results[name] for name in CONTESTS if name in results}, options.plot)


if __name__ == "__main__":
    main()
