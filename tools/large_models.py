"""Measures what `shard=` saves and costs. Run it with nothing else running.

    python tools/large_models.py head        # a classifier of 300,000 classes on four workers
    python tools/large_models.py lora        # DistilBERT with LoRA on two; needs the extra `hub`
    python tools/large_models.py generate    # GPT-2's memory on several workers, and its speed; needs `hub` too
    python tools/large_models.py optimizer   # the benchmark's transformer on two
    python tools/large_models.py limit       # a model whose weights no worker may hold; needs 15 GB of memory and disk

Memory is the high-water mark of a process's resident set.
"""

import argparse
import contextlib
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
    used = max(job.all_gather(peak() - imports))
    explained = tfpar.explain(model, x, y, batch, replicas=job.num_replicas)
    return used, seconds, explained.choices[2 if shard else 0].memory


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


def lora_job(folder: Path, shard: Any, is_built_sharded: bool, batch: int, length: int) -> Any:
    import keras
    import keras_hub

    import tfpar

    job, fit = tfpar.init(), tfpar.fit
    imports, texts = peak(), [f"This is sentence number {index}." for index in range(4 * batch)]
    with tfpar.sharded() if is_built_sharded else contextlib.nullcontext():
        model = keras_hub.models.TextClassifier.from_preset("hf://distilbert/distilbert-base-uncased", num_classes=2)
        model.backbone.enable_lora(8)
    model.preprocessor.sequence_length, labels = length, [index % 2 for index in range(len(texts))]
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)
    fit(model, texts, labels, batch, verbose=0, shard=shard)
    started = time.perf_counter()
    fit(model, texts, labels, batch, verbose=0, shard=shard)
    seconds, used = time.perf_counter() - started, max(job.all_gather(peak() - imports))
    explained = tfpar.explain(model, texts, labels, batch, replicas=job.num_replicas)
    return used, seconds, explained.choices[-1 if shard else 0].memory


def lora(options: argparse.Namespace, folder: str) -> None:
    for batch, length in (8, 64), (32, 128):
        for shard, is_built_sharded in (None, False), ("all", False), ("all", True):
            job = "lora", shard, is_built_sharded, batch, length
            runs = [launch(options, options.workers or 2, folder, *job) for _ in range(options.rounds)]
            used, seconds, estimate = map(statistics.median, zip(*runs, strict=True))
            print(
                f"{batch} x {length} tokens, shard={shard}{', in tfpar.sharded()' * is_built_sharded}: "
                f"{used / 1e6:.0f} MB, {seconds:.1f} s; explain estimates {estimate / 1e6:.0f} MB",
                flush=True,
            )


def generate_job(_: Path, way: str) -> Any:
    import keras_hub

    import tfpar

    job, generate = tfpar.init(), tfpar.generate
    imports, prompts = peak(), ["The capital of France is", "Once upon a time there was a"] * 2
    with tfpar.sharded() if way == "sharded" else contextlib.nullcontext():
        model = keras_hub.models.CausalLM.from_preset("hf://openai-community/gpt2")
    model.compile(sampler="greedy", jit_compile=way == "keras-hub with XLA")
    call = model.generate if way.startswith("keras-hub") else functools.partial(generate, model)
    seconds = []
    for _round in range(4):
        started = time.perf_counter()
        texts = call(prompts, max_length=48)
        seconds.append(time.perf_counter() - started)
    used = max(job.all_gather(peak() - imports))
    return used, 4 * model.count_params(), seconds[0], statistics.median(seconds[1:]), texts


def generate(options: argparse.Namespace, folder: str) -> None:
    ways = [("keras-hub", 1), ("keras-hub with XLA", 1), ("whole", 1), ("whole", 2), *(("sharded", n) for n in (2, 4))]
    wanted = None
    for way, workers in [("sharded", options.workers)] if options.workers else ways:
        used, weights, first, later, texts = launch(options, workers, folder, "generate", way)
        wanted = wanted or texts
        print(
            f"{way}, {workers} worker(s): {used / 1e6:.0f} MB ({used / weights:.0%} of the weights), {first:.1f} s at "
            f"first and then {later:.2f} s{'' if texts == wanted else '; THE TEXT DIFFERS'}",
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
    parser.add_argument("what", nargs="?", choices=["head", "lora", "generate", "optimizer", "limit"], default="head")
    parser.add_argument("--backend", default="multiworker")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, help="for lora and generate")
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
