"""One contestant of tools/benchmark.py. It trains an epoch each time it is told to, and reports its speed."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from contests.workloads import WORKLOADS, make_arrays, make_model

PLANNED_EPOCHS = 2000  # a job that is long enough to repay tuning


class Turns:
    """Talks to the driver through files, which works under any launcher."""

    def __init__(self, folder: Path, rank: int, rows: int) -> None:
        self._folder, self._rank, self._rows = folder, rank, rows

    def begin(self, epoch: int, logs: Any = None) -> None:
        while not (self._folder / f"go{epoch}").exists():
            time.sleep(0.002)
        self._started = time.perf_counter()

    def end(self, epoch: int, logs: Any = None) -> None:
        draft = self._folder / f"draft{self._rank}"
        draft.write_text(str(self._rows / (time.perf_counter() - self._started)))
        draft.rename(self._folder / f"speed{epoch}.{self._rank}")

    def take(self, train: Callable[[], Any]) -> None:
        for epoch in itertools.count():
            self.begin(epoch)
            train()
            self.end(epoch)


def own_rank(options: argparse.Namespace) -> int:
    if options.pair and not options.second:
        subprocess.Popen([sys.executable, *sys.argv, "--second"])
    task = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {})
    return int(options.second or os.environ.get("HOROVOD_RANK") or task.get("index", 0))


def main(options: argparse.Namespace) -> None:
    kind, name, rank = options.kind, options.workload, own_rank(options)
    if options.pinned:
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    if options.slowed and rank:  # a busy process on the same core takes half of it
        subprocess.Popen([sys.executable, "-c", "while True: pass"])
    batch, steps = WORKLOADS[name][:2]
    turns = Turns(options.turns, rank, batch * steps)
    if kind in ("torch", "compiled", "ddp"):
        from contests import torch_twins

        group = ((options.turns / "group").as_uri(), rank) if kind == "ddp" else None
        given = make_model(name), make_arrays(name, batch * steps), batch, options.topic
        return turns.take(torch_twins.one_pass(*given, kind == "compiled", group))
    if kind.startswith("tfpar"):
        import tfpar

        job = tfpar.init()
        batch *= job.num_replicas
        turns = Turns(options.turns, rank, batch * steps // job.num_workers)
    import keras

    if "jpeg" not in name:
        data: Any = make_arrays(name, batch * steps)
    elif kind.startswith("tfpar"):
        data = (tfpar.data.image_folder(options.photos, 64, batch, cache=not options.no_cache),)
    else:
        data = (keras.utils.image_dataset_from_directory(options.photos, image_size=(64, 64), batch_size=batch),)
    keras.mixed_precision.set_global_policy("mixed_bfloat16" if options.topic == "bfloat16" else "float32")
    model = make_model(name)
    by_hand = {"steps_per_execution": min(steps, 30), "jit_compile": kind == "xla"} if kind in ("tuned", "xla") else {}
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"], **by_hand)
    if options.topic == "predict":
        predict = tfpar.predict if kind == "tfpar" else keras.Model.predict
        return turns.take(lambda: predict(model, data[0], batch, verbose=0))
    if kind == "tfpar.Loop":
        loop = tfpar.Loop(model.train_step, [model])
        return turns.take(lambda: loop.run(data if len(data) > 1 else data[0], batch, shuffle=True))
    hook = keras.callbacks.LambdaCallback(on_epoch_begin=turns.begin, on_epoch_end=turns.end)
    arguments = {"batch_size": batch if len(data) > 1 else None, "epochs": PLANNED_EPOCHS, "verbose": 0}
    if kind != "tfpar":
        return model.fit(*data, **arguments, callbacks=[hook])
    if options.checkpoints:  # in mid-epoch, so that the write overlaps with timed steps
        arguments |= {"checkpoint_dir": options.turns / "checkpoints", "checkpoint_every": steps - 5}
    return tfpar.fit(model, *data, **arguments, callbacks=[hook], profile=options.profile, shares=options.shares)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["keras", "tuned", "xla", "torch", "compiled", "ddp", "tfpar", "tfpar.Loop"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("turns", type=Path)
    parser.add_argument("--topic", default="")
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--shares")
    parser.add_argument("--no-cache", action="store_true")
    parser.add_argument("--checkpoints", action="store_true", help="saves once in every epoch")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--pinned", action="store_true", help="each worker on one core of its own")
    parser.add_argument("--slowed", action="store_true", help="the second worker gets half of its core")
    parser.add_argument("--pair", action="store_true", help="starts a second worker without a launcher")
    parser.add_argument("--second", action="store_true", help=argparse.SUPPRESS)
    main(parser.parse_args())
