"""Measures what `shard=` saves and costs. Run it with nothing else running.

    python tools/large_models.py head        # a classifier of 300,000 classes on four workers
    python tools/large_models.py optimizer   # the benchmark's transformer on two
    python tools/large_models.py limit       # a model whose weights no worker may hold; needs 15 GB of memory and disk

Memory is the high-water mark of a process's resident set.
"""

import argparse
import functools
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

CLASSES = 300_000
LIMIT_BYTES = 2.4e9


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def launch(options: argparse.Namespace, workers: int, folder: str, *job: Any) -> Any:
    """What the chief returns; None if the job fails."""
    result = Path(folder, "result.json")
    result.unlink(missing_ok=True)
    launcher = ["-m", "tfpar", "launch", "-n", str(workers), "--backend", options.backend] if workers > 1 else []
    subprocess.run([sys.executable, *launcher, __file__, "--job", json.dumps([folder, *job])], check=False)
    return json.loads(result.read_text()) if result.exists() else None


def head_job(_: Path, width: int, shard: Any) -> Any:
    import keras
    import numpy as np

    import tfpar

    job, fit = tfpar.init(), tfpar.fit
    imports, generator, steps, batch = peak(), np.random.default_rng(0), 10, 256
    x, y = generator.random((steps * batch, 64), np.float32), generator.integers(CLASSES, size=steps * batch)
    stack = [keras.layers.Dense(width, "relu"), keras.layers.Dense(CLASSES, name="head")]
    model = keras.Sequential([keras.Input((64,)), *stack])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    started = time.perf_counter()
    fit(model, x, y, batch, epochs=2, verbose=0, shard=shard)
    seconds = time.perf_counter() - started
    estimate = tfpar.explain(model, x, y, batch, replicas=job.num_replicas).choices[2 if shard else 0].memory
    return max(job.all_gather(peak() - imports)), seconds, estimate


def head(options: argparse.Namespace, folder: str) -> None:
    for width in 128, 256:
        runs = [[launch(options, 4, folder, "head", width, s) for s in (None, ["head"])] for _ in range(options.rounds)]
        whole, parts = (
            [statistics.median(each) for each in zip(*side, strict=True)] for side in zip(*runs, strict=True)
        )
        print(
            f"width {width}: {parts[0] / 1e6:.0f} MB against {whole[0] / 1e6:.0f} MB ({parts[0] / whole[0]:.0%}), "
            f"{parts[1]:.1f} s against {whole[1]:.1f} s; "
            f"explain estimates {parts[2] / 1e6:.0f} and {whole[2] / 1e6:.0f} MB",
            flush=True,
        )


def optimizer_job(_: Path, rounds: int) -> Any:
    import keras
    from contests import workloads

    import tfpar

    batch = workloads.WORKLOADS["transformer"].batch * tfpar.init().num_workers
    data, fits = workloads.make_arrays("transformer", 20 * batch), {}
    for shard in None, "optimizer", "all":
        model = workloads.make_model("transformer")
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        fits[str(shard)] = functools.partial(tfpar.fit, model, *data, batch, verbose=0, shard=shard)
        fits[str(shard)](epochs=20)  # long enough to be tuned
    seconds: dict[str, list[float]] = {name: [] for name in fits}
    for name, fit in list(fits.items()) * rounds:
        started = time.perf_counter()
        fit(epochs=2)
        seconds[name].append(time.perf_counter() - started)
    return {name: sorted(a / b for a, b in zip(seconds["None"], own, strict=True)) for name, own in seconds.items()}


def optimizer(options: argparse.Namespace, folder: str) -> None:
    for name, ratios in launch(options, 2, folder, "optimizer", 3 * options.rounds).items():
        print(f"shard={name}: {statistics.median(ratios):.2f} of the speed ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def limit_job(folder: Path, phase: str, shard: Any) -> Any:
    import keras
    import numpy as np

    import tfpar

    def enforce() -> None:
        while peak() <= LIMIT_BYTES:
            time.sleep(0.01)
        print(f"Over the limit, at {peak() / 1e9:.2f} GB", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    def die(batch: int, logs: Any) -> None:
        if phase == "killed" and batch == 4 and job.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    job, generator = tfpar.init(), np.random.default_rng(0)
    if job.num_workers > 1:
        threading.Thread(target=enforce, daemon=True).start()
    x, y = generator.integers(1_000_000, size=(96, 8)), generator.integers(100_000, size=96)
    if phase == "served":
        model = tfpar.load(folder / "model.keras", shard=True)
    else:
        keras.utils.set_random_seed(1)
        with tfpar.sharded():
            stack = [keras.layers.Embedding(1_000_000, 256), keras.layers.Flatten()]
            stack += [keras.layers.Dense(width, "tanh") for width in [*[4096] * 20, 1024]]
            model = keras.Sequential([keras.Input((8,), dtype="int32"), *stack, keras.layers.Dense(100_000)])
        model.compile(keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=die)]
        saving = {"checkpoint_dir": folder / "checkpoints", "checkpoint_every": 3} if phase != "alone" else {}
        tfpar.fit(model, x, y, 16, shuffle=False, verbose=0, callbacks=callbacks, shard=shard, **saving)
    if phase == "resumed":
        tfpar.save(model, folder / "model.keras")
    outputs = tfpar.predict(model, x[:32], 16, verbose=0)
    if job.is_chief:
        np.save(folder / phase, outputs)
    return max(job.all_gather(peak())), 4 * model.count_params()


def limit(options: argparse.Namespace, folder: str) -> None:
    import numpy as np

    for phase in "alone", "killed", "resumed", "served":
        started = time.perf_counter()
        result = launch(options, 1 if phase == "alone" else 4, folder, "limit", phase, options.shard)
        if (result is None) != (phase == "killed") or (
            result is None and not [*Path(folder).glob("checkpoints/*.zip")]
        ):
            sys.exit(f"The phase {phase!r} did not end as it should.")
        if result:
            got, wanted = (np.load(f"{folder}/{name}.npy") for name in (phase, "alone"))
            print(
                f"{phase}: peak {result[0] / 1e9:.2f} GB for {result[1] / 1e9:.2f} GB of weights, in "
                f"{time.perf_counter() - started:.0f} s; outputs of up to {np.abs(wanted).max():.2g} differ by "
                f"{np.abs(got - wanted).max():.1g}",
                flush=True,
            )
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", nargs="?", choices=["head", "optimizer", "limit"], default="head")
    parser.add_argument("--backend", default="multiworker")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shard", choices=["all"], help="for limit")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        import tfpar

        folder, name, *arguments = options.job
        result = globals()[f"{name}_job"](Path(folder), *arguments)
        if tfpar.init().is_chief:
            Path(folder, "result.json").write_text(json.dumps(result))
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryDirectory() as folder:
        globals()[options.what](options, folder)


if __name__ == "__main__":
    main()
