"""Kills workers at seeded random moments, and checks that each job still ends with the very same result.

    python tools/chaos.py --kills 50

A job is started again after each kill until it finishes. Its weights and History must then equal, bit for
bit, those of a job that was left alone. No start may hang, and none may leave a process behind.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil

FAULTS = ("SIGKILL", "SIGTERM", "mid-write")
LIMIT_SECONDS = 120


def train(folder: Path, shard: str | None) -> None:
    """The job: shuffling, dropout, BatchNorm, validation, and callbacks with a memory."""
    import keras
    import numpy as np
    import tensorflow as tf

    import tfpar

    job = tfpar.init()
    (folder / f"pid{job.rank}").write_text(str(os.getpid()))
    keras.utils.set_random_seed(1)
    tf.config.experimental.enable_op_determinism()
    x = np.random.default_rng(0).normal(size=(2605, 200)).astype("float32")
    stack = [keras.layers.Dense(400, "relu"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    with tfpar.sharded() if shard == "built" else contextlib.nullcontext():
        model = keras.Sequential([keras.Input((200,)), *stack, keras.layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"])
    plateau = keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=9)
    history = tfpar.fit(
        model,
        x,
        x[:, :3].sum(1),
        epochs=4,
        validation_split=0.2,
        callbacks=[plateau],
        verbose=0,
        checkpoint_dir=folder / "checkpoints",
        checkpoint_every=7,
        shard=None if shard == "built" else shard,
    )
    if shard == "built":
        tfpar.save(model, folder / "model.keras")
        model = tfpar.load(folder / "model.keras")
    weights = [zlib.crc32(weight.tobytes()) for weight in model.get_weights()]
    (folder / f"result{job.rank}").write_text(json.dumps([weights, history.epoch, history.history]))


def start(backend: str, shard: str | None, folder: Path, fault: str | None, generator: random.Random) -> str | None:
    """Runs the job once. Returns the fault that hit it, or None if it finished first."""
    command = [
        sys.executable,
        "-m",
        "tfpar",
        "launch",
        "-n",
        "2",
        "--backend",
        backend,
        __file__,
        "--job",
        str(folder),
        *(["--shard", shard] if shard else []),
    ]
    deadline = time.monotonic() + LIMIT_SECONDS
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as launcher:

        def until(condition: Callable[[], bool], pause: float) -> bool:
            while launcher.poll() is None and not condition() and time.monotonic() < deadline:
                time.sleep(pause)
            return launcher.poll() is None

        def fail(problem: str) -> None:
            launcher.terminate()
            sys.exit(f"{backend}, {fault}: {problem}\n{os.pread(log.fileno(), 10**6, 0).decode()}")

        hit = None
        target = newest(folder) + generator.randint(1, 4)
        if fault and until(lambda: newest(folder) >= target, 0.005):
            rank = 0 if fault == "mid-write" and not shard else generator.randrange(2)
            victim = int((folder / f"pid{rank}").read_text())
            time.sleep(generator.uniform(0, 0.05))
            if fault != "mid-write" or until(lambda: is_writing(folder), 0.0002):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(victim, signal.SIGTERM if fault == "SIGTERM" else signal.SIGKILL)
                    hit = f"{fault} on rank {rank}"
        if until(lambda: False, 0.05):
            fail("the job hangs")
        if launcher.returncode not in ((0, 143 if fault == "SIGTERM" else 137) if hit else (0,)):
            fail(f"exit code {launcher.returncode}")
        if left := [each for each in psutil.process_iter(["cmdline"]) if str(folder) in (each.info["cmdline"] or ())]:
            fail(f"processes are left: {left}")
        return hit if launcher.returncode else None


def newest(folder: Path) -> int:
    return max((int(path.stem.split("-")[1]) for path in folder.glob("checkpoints/*.zip")), default=0)


def is_writing(folder: Path) -> bool:
    """The next checkpoint's own file is begun, or the folder of its parts."""
    return any(folder.glob(f"checkpoints/checkpoint-{newest(folder) + 1:06d}*.part*"))


def results(folder: Path) -> list[str]:
    return [(folder / f"result{rank}").read_text() for rank in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50, help="in all, divided among the backends")
    parser.add_argument("--backends", nargs="+", default=["multiworker", "horovod"])
    parser.add_argument("--shard", choices=["optimizer", "all", "built"], help="built: in tfpar.sharded()")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return train(options.job, options.shard)
    generator, faults = random.Random(options.seed), itertools.cycle(FAULTS)
    for backend in options.backends:
        wanted, hits, jobs = -(-options.kills // len(options.backends)), Counter[str](), 0
        with tempfile.TemporaryDirectory() as root:
            start(backend, options.shard, Path(root), None, generator)
            expected = results(Path(root))[:1] * 2
            while hits.total() < wanted:
                folder, jobs = Path(tempfile.mkdtemp(dir=root)), jobs + 1
                while hit := start(
                    backend, options.shard, folder, next(faults) if hits.total() < wanted else None, generator
                ):
                    hits[hit] += 1
                if results(folder) != expected:
                    sys.exit(f"{backend}: wrong result after {dict(hits)}:\n{results(folder)}\n{expected}")
        print(f"{backend}: {hits.total()} kills in {jobs} job(s), every result identical. {dict(sorted(hits.items()))}")


if __name__ == "__main__":
    main()
