"""Compares the step time that `tfpar plan` predicts for two workers with the measured one.

    python tools/step_time.py

Each round runs doctor, plan and a real job: on loopback, and between two network namespaces whose link is slowed.
It needs root. Run it with nothing else running.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from contests.workloads import WORKLOADS, make_model

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from namespaces import Cluster

TFPAR = [sys.executable, "-m", "tfpar"]
ROWS = WORKLOADS["cnn"][0]


def train() -> None:
    import tfpar  # isort: skip - before TensorFlow
    import keras
    import numpy as np

    model, seconds = make_model("cnn"), []
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x = np.random.default_rng(0).random((40 * 2 * ROWS, 28, 28, 1), np.float32)
    for _ in range(5):
        report = tfpar.fit(model, x, np.arange(len(x)) % 10, 2 * ROWS, verbose=0, profile=True).report
        seconds.append(2 * ROWS / report.throughput)
    if tfpar.init().is_chief:
        Path("measured").write_text(str(statistics.median(seconds)))


def one_round(prefix: list[str], job: list[str], folder: Path) -> tuple[float, float]:
    def output(*command: str) -> bytes:
        return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout

    (folder / "link.json").write_bytes(output(*prefix, *TFPAR, "doctor", *job, "--json"))
    plan = json.loads(output(*TFPAR, "plan", "model.keras", f"--batch-size={ROWS}", "--link=link.json", "--json"))
    output(*prefix, *TFPAR, "launch", *job, str(Path(__file__).absolute()), "--job")
    return plan["scaling"][0]["step_seconds"][1], float((folder / "measured").read_text())


def compare(rounds: int, backend: str, rate: str) -> None:
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        make_model("cnn").save(folder / "model.keras")
        cluster = Cluster(folder, stack)
        cluster.slow_down(rate)
        for link, prefix, job in ("loopback", [], ["-n", "2"]), (rate, cluster.on("a"), ["-H", "a:1,b:1"]):
            pairs = [one_round(prefix, [*job, f"--backend={backend}"], folder) for _ in range(rounds)]
            listed = ", ".join(f"{1000 * predicted:.0f} for {1000 * measured:.0f} ms" for predicted, measured in pairs)
            error = statistics.median(predicted / measured - 1 for predicted, measured in pairs)
            print(f"{link}: predicted {listed}; median error {error:+.0%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--backend", default="multiworker")
    parser.add_argument("--rate", default="100mbit", help="of the slowed link, as tc spells it")
    parser.add_argument("--job", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        train()
    else:
        compare(options.rounds, options.backend, options.rate)
