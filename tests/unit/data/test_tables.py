"""Tables as a pipeline's source: what a row holds, in which order rows come, and what is refused."""

import datetime
import decimal
import gzip
import os

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import resumable
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from test_batch_shards import assert_same, feature_space, joined

import tfpar
from tfpar.data import pipeline
from tfpar.data.pipelines.lanes import Lanes
from tfpar.data.tables import csv_files, csv_text, streams, table

os.environ |= {"HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
FRAME = pd.DataFrame(
    {"id": range(50), "size": np.arange(50) / 4, "city": ["Zürich", "NA", 'a "b", c', "two\nlines", "x"] * 10}
).assign(is_new=lambda frame: frame.id % 3 == 0)


def columns(source, preprocess=None, **options):
    batches = list(pipeline(source, 16, preprocess, shuffle=False, **options))
    return tf.nest.map_structure(lambda *each: np.concatenate(each).tolist(), *batches)


def as_read(frame):
    return {name: [each.encode() if isinstance(each, str) else each for each in frame[name]] for name in frame}


def saved(folder, name, write):
    write(folder / name)
    return folder / name


def hugging_face(_):
    import datasets

    reversed_twice = datasets.Dataset.from_pandas(FRAME[::-1], preserve_index=False).select(range(49, -1, -1))
    return datasets.DatasetDict(train=reversed_twice)


def in_parts(folder):
    for number in range(2):
        FRAME[number * 25 :][:25].to_parquet(folder / f"part-{number}.parquet", row_group_size=7, index=False)
    (folder / "_SUCCESS").touch()
    return folder


SOURCES = {
    "frame": lambda _: FRAME.astype({"city": "category"}),
    "csv": lambda folder: saved(folder, "a.csv", lambda path: FRAME.to_csv(path, index=False)),
    "gzip": lambda folder: saved(folder, "a.csv.gz", lambda path: FRAME.to_csv(path, index=False)),
    "index and no suffix": lambda folder: saved(folder, "a.data", FRAME.to_csv),
    "european": lambda f: saved(f, "a.csv", lambda p: FRAME.to_csv(p, sep=";", decimal=",", encoding="cp1252")),
    "utf-16": lambda folder: saved(folder, "a.txt", lambda path: FRAME.to_csv(path, sep="\t", encoding="utf-16")),
    "parquet folder": in_parts,
    "parquet pattern": lambda folder: f"{in_parts(folder)}/part-*",
    "hugging face": hugging_face,
    "hugging face stream": lambda folder: hugging_face(folder)["train"].to_iterable_dataset(),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_the_same_rows(name, tmp_path):
    assert columns(SOURCES[name](tmp_path)) == as_read(FRAME)


def of_text(folder, text, **options):
    return columns(saved(folder, "a.csv", lambda path: path.write_text(text, newline="")), **options)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffa,b\r\n1,x\r\n2,y\r\n",
        "Sales,\n\na,b\n1,x\n,\n2,y\n\n",
        'a, "b"\n1, "x"\n+2, y',
        "sep=;\na;b;\n1;x;\na;b;\n2;y;\n",
        "a|b\r1|x\r2|y\r",
    ],
)
def test_csv_as_people_save_it(text, tmp_path):
    assert of_text(tmp_path, text) == {"a": [1, 2], "b": [b"x", b"y"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,x\n2,y\nsoon,z\n", "'a' has 'soon' in row 3 below the header"),
        ("a,b\n1,x\n2,y\n0x1F,z\n", "no plain number"),
        ('a,b\n"1,234",x\n5,y\n', "decimals or a thousands separator"),
        ("a;b\n1.234;x\n5;y\n", "decimals or a thousands separator"),
        ("a,b\n$5,x\n$6,y\n", "no plain number"),
        ("a,b\n99999999999999999999,x\n", "too large"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "starts with 'Total'"),
        ("a,b\n-,-\n1,2\n3,4\n", "has no number"),
        ("a,b\n1,x\n2\n3,y\n", r"Row 3 .* has 1 cell"),
        ("a,a\n1,2\n", "several columns named 'a'"),
        ("a,b\n", "has no rows"),
        ("", "is empty"),
        ('{"a": 1}\n{"a": 2}\n', "JSON"),
        ("PK\x03\x04....", "workbook"),
        ("PAR1 and no more", "cut off or damaged"),
    ],
)
def test_what_could_be_misread_is_refused(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        of_text(tmp_path, text)


def test_dates_are_text(tmp_path):
    assert of_text(tmp_path, "a;b\n15.01.2024;2024-01-15\n") == {"a": [b"15.01.2024"], "b": [b"2024-01-15"]}


def test_a_doubtful_column_can_be_left_out_or_read_as_text(tmp_path):
    text = "zip,n\n02134,1\n10115,\nK1A 0B1,3\n"
    np.testing.assert_equal(of_text(tmp_path, text, preprocess=lambda row: row["n"]), [1, np.nan, 3])
    assert of_text(tmp_path, text, text_columns=["zip"])["zip"] == [b"02134", b"10115", b"K1A 0B1"]
    with pytest.raises(KeyError) as caught:
        of_text(tmp_path, text, preprocess=lambda row: row["label"])
    assert "with the columns 'zip' (string), 'n' (float32)" in caught.value.__notes__[0]


def test_a_large_csv_file_is_parsed_once_and_its_last_row_can_widen_a_type(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_files, "_MOST_IN_MEMORY", 0)
    monkeypatch.setattr(csv_text, "_BLOCK_BYTES", 64)
    text = "a,b\n" + "".join(f"{n},\n" for n in range(99)) + "0.5,x\n"
    assert of_text(tmp_path, text) == {"a": [*range(99), 0.5], "b": [b""] * 99 + [b"x"]}
    with monkeypatch.context() as patch:
        patch.delattr(csv_files, "_convert")
        assert columns(tmp_path / "a.csv")["a"][-1] == 0.5
    assert of_text(tmp_path, text.replace("0.5", "1.5"))["a"][-1] == 1.5
    assert len(list(tmp_path.glob("cache/tables/*.arrow"))) == 1


def test_the_types_of_parquet(tmp_path):
    data = {
        "gaps": pa.array([1, None]),
        "text": pa.array([None, "é"]),
        "when": pa.array([datetime.datetime(1970, 1, 2), datetime.datetime(1970, 1, 1, 0, 1)]),
        "price": pa.array([decimal.Decimal("1.5"), decimal.Decimal(2)]),
        "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2)),
        "ids": pa.array([[5], [6, 7]]),
        "image": pa.array([{"bytes": b"\0\1", "path": None}, {"bytes": b"", "path": "a"}]),
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int64())),
    }
    pq.write_table(pa.table(data), tmp_path / "a.parquet")
    found = columns(tmp_path / "a.parquet", lambda row: row | {"map": 0, "ids": tf.reduce_sum(row["ids"])})
    expected = {"gaps": [1, np.nan], "text": [b"", "é".encode()], "when": [86400, 60], "price": [1.5, 2], "map": [0, 0]}
    expected |= {"pair": [[1, 2], [3, 4]], "ids": [5, 13], "image": {"bytes": [b"\0\1", b""], "path": [b"", b"a"]}}
    np.testing.assert_equal(found, expected)
    with pytest.raises(ValueError, match="'map' has the type map"):
        columns(tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="'a' has values of several types"):
        columns(pd.DataFrame({"a": [1, "x"]}))


class Numbered(table.Table):
    """Notes which rows are read."""

    def __init__(self, parts):
        self.parts, self.schema, self.read_parts = parts, pa.schema({"n": pa.int64()}), set()
        assert self.sample
        self.read_parts.clear()

    def read(self, part, columns):
        self.read_parts.add(part)
        rows = pa.table({"n": pa.array(sum(self.parts[:part]) + np.arange(self.parts[part]))})
        return (rows[start : start + 3] for start in range(0, len(rows), 3))


def batches_of(source, batch, workers, seeds, skip=0):
    """By step, each worker's rows."""
    lanes = [Lanes(sum(source.parts), batch, workers, rank) for rank in range(workers)]
    passes, counts = [streams.Pass(source, ["n"], each, seeds) for each in lanes], lanes[0].rows()
    steps = [[each.rows(n, n + 1, borrows=True)["n"].to_pylist() for each in passes] for n in range(skip, len(counts))]
    assert all(map(len, sum(steps, [])))  # noqa: RUF017
    return [
        [x for own, count in zip(*each, strict=True) for x in own[:count]]
        for each in zip(steps, counts[skip:], strict=True)
    ]


@settings(max_examples=150)
@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=12).filter(any), st.integers(1, 20), st.integers(1, 5), st.data()
)
def test_a_pass_has_each_row_once_whatever_the_workers_and_wherever_it_starts(parts, batch, workers, data):
    source, skip = Numbered(parts), data.draw(st.integers(0, (sum(parts) - 1) // batch))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "_WINDOW_BYTES", data.draw(st.sampled_from([8, 400, 10**6])))
        alone = batches_of(source, batch, 1, [3, 1])
        assert sorted(np.concatenate(alone)) == [*range(sum(parts))] and {len(each) for each in alone[:-1]} <= {batch}
        assert batches_of(source, batch, workers, [3, 1], skip) == alone[skip:]
        assert np.concatenate(batches_of(source, batch, workers, None)).tolist() == [*range(sum(parts))]


def test_a_batch_has_rows_from_all_over_and_a_worker_reads_only_its_own_parts(monkeypatch):
    monkeypatch.setattr(streams, "_WINDOW_BYTES", 8 * 64)
    source, lanes = Numbered([20] * 64), Lanes(1280, 32, 2, 1)
    first, second = batches_of(source, 32, 1, [3, 0]), batches_of(source, 32, 1, [3, 1])
    assert first != second and all(len({row // 80 for row in batch}) == 16 for batch in first)
    source.read_parts.clear()
    order = streams.Pass(source, ["n"], lanes, [3, 0])
    order.rows(39, 40, borrows=True)
    assert len(source.read_parts) == 8  # as after a resume
    for step in range(40):
        order.rows(step, step + 1, borrows=True)
    assert source.read_parts == {*range(32, 64)}


LOOKUP = keras.layers.StringLookup(vocabulary=["x", "NA"], output_mode="one_hot")
PREPROCESSING = {  # and whether each takes whole blocks
    "columns": (lambda row: ({"a": row["size"], "b": row["city"]}, row["id"]), True),
    "stack": (lambda row: tf.stack([row["size"], tf.cast(row["id"], "float32")]) / 2, True),
    "within a row": (lambda row: row["size"] / (1 + tf.reduce_max(row["size"])), True),
    "lookup": (lambda row: LOOKUP(tf.strings.lower(row["city"] + "")), True),
    "feature space": (lambda row: feature_space()({"a": row["size"], "b": row["id"]}), True),
    "branch": (lambda row: tf.cond(row["is_new"], lambda: row["size"], lambda: -1.0), True),
    "words": (lambda row: tf.size(tf.strings.split(row["city"])), False),
    "python": (lambda row: tf.ensure_shape(tf.numpy_function(np.negative, [row["id"]], tf.int64), []), False),
}


@pytest.mark.parametrize("name", PREPROCESSING)
def test_preprocess_gives_what_it_does_row_by_row(name):
    function, is_vectorized = PREPROCESSING[name]
    rows = tf.data.Dataset.from_tensor_slices({k: FRAME[k].to_numpy("f" if k == "size" else None) for k in FRAME})
    expected = list(rows.map(function).batch(16))
    data = pipeline(FRAME, 16, function, shuffle=False)
    assert_same(list(data), expected)
    assert (data._records._vectorized(data._preprocessing) is not None, not data._cache) == (is_vectorized,) * 2


@pytest.mark.parametrize("name", ["columns", "words"])
@pytest.mark.parametrize("cache", [None, "memory"])
def test_workers_shards_make_up_the_batches_of_one(name, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_WINDOW_BYTES", 600)

    def make():
        return pipeline(in_parts(tmp_path), 8, PREPROCESSING[name][0], cache=cache, seed=1)

    expected = joined(make, 1)
    assert_same(joined(make, 3, skip=3), expected[3:])


def test_a_run_resumes_in_mid_file_and_refuses_other_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_WINDOW_BYTES", 600)

    def train(frame, *callbacks, **options):
        frame.to_parquet(tmp_path / "a.parquet", row_group_size=9)
        model = resumable.make_model()
        data = pipeline(
            tmp_path / "a.parquet", 8, lambda row: (tf.sin(row["size"] + tf.range(5.0)), row["size"]), seed=1
        )
        tfpar.fit(model, data, epochs=2, verbose=0, callbacks=list(callbacks), xla="off", **options)
        return model.get_weights()

    options = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 1}
    with pytest.raises(resumable.Crash):
        train(FRAME, resumable.at_step(10, resumable.crash), **options)
    with pytest.raises(ValueError, match="other data"):
        train(FRAME.assign(size=FRAME["size"] + (FRAME.id == 49)), **options)
    assert_same(train(FRAME, **options), train(FRAME))


def test_only_the_columns_that_are_used_are_read():
    assert list(pipeline(FRAME, 4, lambda row: (row.pop("city"), row["id"])[1])._records.spec) == ["id"]


def test_an_unfinished_gzip_file_is_refused(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(FRAME.to_csv().encode())[:-20])
    with pytest.raises(ValueError, match="cannot be read"):
        pipeline(tmp_path / "a.csv.gz")
