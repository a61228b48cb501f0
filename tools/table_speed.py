"""Trains for one epoch on a large table: tfpar on Parquet and CSV, against make_csv_dataset with Keras's fit.

Each contestant is a new process, and its time runs from opening the file to the end of the epoch.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

NUMBERS = [f"x{index}" for index in range(8)]
ONE_CORE, TWO_WORKERS = (
    ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable],
    ["tfpar", "launch", "-n", "2"],
)
CONTESTANTS = {
    "Keras, make_csv_dataset": ([sys.executable], "keras", "csv"),
    "tfpar, Parquet": ([sys.executable], "tfpar", "parquet"),
    "tfpar, Parquet, one core": (ONE_CORE, "tfpar", "parquet"),
    "tfpar, Parquet, two workers": (TWO_WORKERS, "tfpar", "parquet"),
    "tfpar, CSV, first run": ([sys.executable], "tfpar", "csv"),
}


def write(folder: Path, rows: int) -> None:
    generator, cities = np.random.default_rng(0), pa.array([f"city {index}" for index in range(100)])

    def part(count: int) -> pa.Table:
        columns = {name: generator.normal(size=count).round(4) for name in NUMBERS}
        label = (columns["x0"] * columns["x1"] > 0).astype(int)
        return pa.table(columns | {"city": cities.take(generator.integers(100, size=count)), "label": label})

    schema = part(1).schema
    with pq.ParquetWriter(folder / "t.parquet", schema) as one, pyarrow.csv.CSVWriter(folder / "t.csv", schema) as two:
        for start in range(0, rows, 2**20):
            one.write_table(table := part(min(2**20, rows - start)))
            two.write_table(table)


def train(library: str, path: str, batch_size: int, width: int) -> None:
    import tfpar  # isort: skip
    import keras
    import tensorflow as tf

    def features(row: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.stack([row[name] for name in NUMBERS], -1), tf.strings.to_hash_bucket_fast(row["city"], 1000)

    keras.utils.set_random_seed(0)
    numbers, city = keras.Input([len(NUMBERS)]), keras.Input([], dtype="int64")
    hidden = keras.layers.concatenate([numbers, keras.layers.Embedding(1000, 8)(city)])
    hidden = keras.layers.Dense(width // 2, "relu")(keras.layers.Dense(width, "relu")(hidden))
    model = keras.Model([numbers, city], keras.layers.Dense(1, "sigmoid")(hidden))
    model.compile("adam", "binary_crossentropy")
    started = time.perf_counter()
    if library == "keras":
        data = tf.data.experimental.make_csv_dataset(path, batch_size, label_name="label", num_epochs=1)
        history = model.fit(data.map(lambda row, label: (features(row), label)), verbose=0)
    else:
        data = tfpar.data.pipeline(path, batch_size, lambda row: (features(row), row["label"]))
        history = tfpar.fit(model, data, verbose=0)
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    tfpar.init().print("RESULT", json.dumps([seconds, peak, history.history["loss"][0]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000_000])
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--width", type=int, default=256, help="of the first hidden layer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the names of the contestants to run")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(*options.train, options.batch_size, options.width)
    for rows in options.rows:
        results: dict[str, list[list[float]]] = {name: [] for name in CONTESTANTS if options.only in name}
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), rows)
            for number, name in enumerate([*results] * options.rounds):
                launcher, library, suffix = CONTESTANTS[name]
                command = [
                    *launcher,
                    __file__,
                    f"--batch-size={options.batch_size}",
                    f"--width={options.width}",
                    "--train",
                    library,
                ]
                variables = os.environ | {"TFPAR_CACHE": f"{folder}/cache{number}"}
                done = subprocess.run([*command, f"{folder}/t.{suffix}"], env=variables, capture_output=True, text=True)
                assert "RESULT" in done.stdout, done.stderr
                results[name].append(json.loads(done.stdout.split("RESULT")[1].splitlines()[0]))
        for name, runs in results.items():
            seconds, peak, loss = map(statistics.median, zip(*runs, strict=True))
            print(f"{rows:,} rows, {name}: {seconds:.1f} s, peak {peak:.0f} MB, loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
