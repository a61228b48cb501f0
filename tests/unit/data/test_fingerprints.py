"""Data is known by its contents: for a checkpoint, and for the cache. Looking at it changes nothing."""

import errno
import gc
import os
import shutil
import types
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tfpar
from tfpar.backends.job import communicator
from tfpar.data import pipeline
from tfpar.data.adapters import inspection
from tfpar.data.adapters.inputs import as_source
from tfpar.data.batch_shards import Replicas
from tfpar.data.digests import file_digests, fingerprints
from tfpar.data.pipelines.lanes import Lanes

Dataset = tf.data.Dataset
NUMBERS = np.arange(8, dtype="float32")
COUNT = 40  # files


def fingerprint(data, **options):
    return as_source(communicator(), data, None, None, False).fingerprint(**options)


def assert_tells_apart(first, again, other):
    assert again == first
    assert other.differences(first.facts) == ["other data"]


def static(keys, values):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, tf.constant(values, tf.int64)), -1)


def two_tables(make, call=lambda look_up: look_up):
    words, numbers = static(["a", "b"], [0, 1]), make()
    return Dataset.from_tensor_slices(["a", "b"]).map(call(lambda word: numbers.lookup(words.lookup(word))))


def filled(table, value):
    table.insert(tf.constant([0, 1], tf.int64), tf.constant([[1.0, 2.0], [3.0, value]]))
    return table


def from_file(folder, text):
    (path := folder / f"{len(os.listdir(folder))}.txt").write_text(text)
    return tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(str(path), tf.int64, -1, tf.string, -2), "")


def in_branch(look_up):
    inner = tf.function(look_up)
    return lambda word: tf.cond(word == "a", lambda: inner(word), lambda: tf.map_fn(inner, word[None], tf.int64)[0])


TABLES = {
    "static": lambda other, _: two_tables(lambda: static(np.arange(2), [5, 6 + other])),
    "nested": lambda other, _: two_tables(lambda: static(np.arange(2), [5, 6 + other]), in_branch),
    "mutable": lambda other, _: two_tables(
        lambda: filled(tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [0.0, 0.0]), other)
    ),
    "dense": lambda other, _: two_tables(
        lambda: filled(tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, [0.0, 0.0], -1, -2, 8), other)
    ),
    "file": lambda other, folder: two_tables(lambda: from_file(folder, f"x\n{other}")),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_of_two_types_count_by_their_entries(name, tmp_path):
    assert_tells_apart(*(fingerprint(TABLES[name](other, tmp_path).batch(2)) for other in (0, 0, 1)))


def test_a_pipeline_with_tables_is_cached_on_disk_by_their_entries(tmp_path):
    def read(last):
        words, numbers = static(["a", "b"], [0, 1]), static(np.arange(2), [5, last])
        data = pipeline(np.array(["a", "b"]), 2, lambda x: numbers[words[x]], cache=tmp_path, shuffle=False)
        assert fingerprint(data).facts
        return next(iter(data)).numpy().tolist()

    assert [read(6), read(6), read(7)] == [[5, 6], [5, 6], [5, 7]] and len([*tmp_path.glob("*/0.npy")]) == 2


def test_a_table_that_a_map_fills_is_no_data_and_keeps_the_map_from_being_sharded():
    seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)

    def number(key):
        seen.insert(key, seen.size())
        return seen.lookup(key)

    data = Dataset.range(4).map(number).batch(2)
    before = fingerprint(data)
    assert int(seen.size()) == 0 and len([*data]) == 2 and fingerprint(data) == before
    assert inspection.sharded(data, Replicas(2, (0,)), []) is None


@given(st.integers(0, 99), st.sampled_from(["arrays", "ragged", "sparse", "text"]))
def test_every_row_counts_and_not_only_a_sample(row, kind):
    def of(changed):
        x = np.arange(1.0, 201).reshape(100, 2) + changed * (np.arange(100) == row)[:, None]
        makers = {
            "ragged": tf.RaggedTensor.from_tensor,
            "sparse": tf.sparse.from_dense,
            "text": lambda x: x.astype(str),
        }
        return fingerprint(makers.get(kind, np.asarray)(x), budget=1)

    assert_tells_apart(of(0), of(0), of(1))


def test_the_sample_is_what_released_versions_stored():
    data = np.arange(12.0).reshape(6, 2), np.arange(6)
    sources = data, Dataset.from_tensor_slices(data).batch(2), pipeline(data, 2)
    assert [fingerprint(each).facts[fingerprints.EXAMPLES] for each in sources] == [1924761131, 2267659669, 1924761131]


def beyond_the_first_batch(other):
    return np.arange(40.0)[:, None] + other * (np.arange(40) == 39)[:, None]


class Batches(keras.utils.PyDataset):
    num_batches = 10

    def __init__(self, rows):
        super().__init__()
        self.rows, self.asked = rows, []

    def __getitem__(self, index):
        self.asked.append(index)
        return np.zeros((4, 1))


def generator(x):
    yield from np.split(x, 10)


def from_generator(x):
    return Dataset.from_generator(lambda: generator(x), output_signature=tf.TensorSpec([4, 1], tf.float64))


def by_python(x):
    return Dataset.range(40).map(lambda i: tf.numpy_function(lambda i: x[i], [i], tf.float64)).batch(4)


SOURCES = {
    "attribute": lambda other: (
        Dataset.from_tensor_slices(["ab"]).map(lambda text: tf.strings.regex_replace(text, "a", "xy"[other])).batch(1)
    ),
    "output": lambda other: Dataset.range(4).batch(2).map(lambda x: tf.split(x, 2)[other]),
    "crop": lambda other: Dataset.from_tensors(NUMBERS).map(lambda x: tf.image.random_crop(x, [2 + other])),
    "padding": lambda other: Dataset.range(4).map(tf.range).padded_batch(2, padding_values=np.int64(other)),
    "window": lambda other: Dataset.range(9).window(3, 1 + other).flat_map(lambda each: each.batch(3)),
    "ragged": lambda other: Dataset.from_tensor_slices(tf.ragged.constant([[1], [2, other]])).ragged_batch(2),
    "split": lambda other: Dataset.from_tensor_slices(np.roll(NUMBERS, other)).take(4).batch(2),
    "augment": lambda other: pipeline(NUMBERS, 4, augment=lambda x: x + tf.random.normal([], stddev=1.0 + other)),
    "PyDataset": lambda other: Batches(beyond_the_first_batch(other)),
    "generator": lambda other: generator(beyond_the_first_batch(other)),
    "from_generator": lambda other: from_generator(beyond_the_first_batch(other)),
    "Python call": lambda other: by_python(beyond_the_first_batch(other)),
}


@pytest.mark.parametrize("name", SOURCES)
def test_all_that_decides_the_batches_counts(name):
    assert_tells_apart(*(fingerprint(SOURCES[name](other)) for other in (0, 0, 1)))


def test_a_py_dataset_that_shuffles_is_still_known_by_the_rows_that_it_keeps():
    class Shuffling(Batches):
        def on_epoch_end(self):
            self.drawn = np.random.default_rng().random(40)
            np.random.shuffle(self.rows)

    def of(other):
        source = as_source(communicator(), Shuffling(beyond_the_first_batch(other)), None, None, False)
        source.restart()
        return source.fingerprint()

    first = of(0)
    assert (of(0).differences(first.facts), of(1).differences(first.facts)) == ([], ["other data"])


def test_data_that_cannot_be_seen_is_not_vouched_for():
    inner = Dataset.from_tensor_slices(NUMBERS)
    for data in Dataset.range(2).flat_map(lambda _: inner), tf.compat.v1.data.Dataset.from_tensor_slices(NUMBERS):
        assert fingerprints.EXAMPLES not in fingerprint(data.batch(2)).facts


def test_speed_settings_and_the_batch_size_are_not_the_data():
    plain = Dataset.from_tensor_slices(NUMBERS).map(tf.square).batch(2)
    tuned = Dataset.from_tensor_slices(NUMBERS).map(tf.square, tf.data.AUTOTUNE).cache().batch(4).prefetch(3)
    assert fingerprint(tuned).facts == fingerprint(plain).facts


@pytest.fixture(autouse=True)
def no_global_seed():
    """With one that an earlier test has left, each new dataset would get another order."""
    tf.random.set_seed(None)


@pytest.fixture
def folder(tmp_path):
    for number in range(COUNT):
        (path := tmp_path / "first" / "ab"[number % 2] / f"{number}.bmp").parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), number).save(path)
    (tmp_path / "first" / "names.txt").write_text("\n".join(names()))
    return tmp_path / "first"


def names():
    return [f"{'ab'[number % 2]}/{number}.bmp" for number in range(COUNT)]


def paths(root):
    return [f"{root}/{name}" for name in names()]


def change_in_secret(path):
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-3] + bytes([data[-3] ^ 1]) + data[-2:])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def joined(root):
    return tf.function(lambda name: tf.io.read_file(tf.strings.join([str(root), name], "/")))


FILES = {
    "image_folder": lambda root: tfpar.data.image_folder(root, 2),
    "list_files": lambda root: Dataset.list_files(f"{root}/*/*.bmp").map(tf.io.read_file).batch(4),
    "joined": lambda root: Dataset.from_tensor_slices(names()).shuffle(9).repeat().map(joined(root)).batch(4),
    "listed in a file": lambda root: tf.data.TextLineDataset(f"{root}/names.txt").map(joined(root)).batch(4),
    "records": lambda root: tf.data.FixedLengthRecordDataset(paths(root), 2, num_parallel_reads=2).batch(4),
    "in a loop": lambda root: (
        Dataset.from_tensor_slices(names()).batch(4).map(lambda batch: tf.map_fn(tf.io.read_file, f"{root}/" + batch))
    ),
    "pipeline": lambda root: pipeline(np.array(names()), 4, joined(root)),
    "PyDataset": lambda root: Batches([(path, 0) for path in paths(root)]),
}


@pytest.mark.parametrize("name", FILES)
def test_files_count_by_their_contents_wherever_they_are(name, folder):
    first = fingerprint(FILES[name](folder))
    copy = shutil.copytree(folder, folder.with_name("second copy"), copy_function=shutil.copyfile)
    again = fingerprint(FILES[name](copy))
    change_in_secret(copy / "b" / "13.bmp")
    assert_tells_apart(first, again, fingerprint(FILES[name](copy)))
    assert fingerprints.EXAMPLES in first.facts


def test_a_saved_dataset_and_a_csv_file_count_by_their_contents(tmp_path):
    def of(number):
        shutil.rmtree(tmp_path / "saved", ignore_errors=True)
        Dataset.from_tensors([number]).save(str(tmp_path / "saved"))
        (tmp_path / "a.csv").write_text(f"{number}\n")
        rows = tf.data.experimental.CsvDataset(str(tmp_path / "a.csv"), [tf.int32]).batch(1)
        return fingerprint(Dataset.load(str(tmp_path / "saved"))), fingerprint(rows)

    assert all(first.differences(other.facts) for first, other in zip(of(1), of(2), strict=True))


def test_looking_for_files_moves_no_shuffle_on_and_opens_no_pipe(folder):
    def make():
        return Dataset.from_tensor_slices(names()).shuffle(COUNT, 1).map(joined(folder)).batch(COUNT)

    fingerprint(looked_at := make())
    assert (next(iter(looked_at)) == next(iter(make()))).numpy().all()
    os.mkfifo(folder / "pipe")
    piped = tf.data.TextLineDataset(str(folder / "pipe")).map(tf.io.read_file).batch(2)
    assert fingerprints.EXAMPLES not in fingerprint(piped).facts


def test_digests_of_files_are_remembered_until_one_is_touched(folder, monkeypatch):
    reads, read, files = [], file_digests._read, [*map(os.fsencode, paths(folder))]
    monkeypatch.setattr(file_digests, "_read", lambda *arguments: reads.append(1) or read(*arguments))
    monkeypatch.setattr(file_digests, "_WORTH_REMEMBERING", 1)
    first = file_digests.of_files(files)  # the files are too new for their times to tell
    monkeypatch.setattr(file_digests, "_SETTLED_NS", 0)
    assert first == file_digests.of_files(files) == file_digests.of_files(files) and len(reads) == 2 * COUNT
    change_in_secret(folder / "a" / "0.bmp")
    assert [a != b for a, b in zip(first, file_digests.of_files(files), strict=True)] == [True] + [False] * (COUNT - 1)


def lines_of(path):
    return tf.data.TextLineDataset(path).reduce("", lambda text, line: text + line)


@pytest.mark.parametrize(
    "read",
    [lambda path: tf.io.read_file(tf.strings.join([path, ""])), lines_of, tf.io.read_file],
    ids=["computed", "reader", "url"],
)
def test_the_cache_follows_the_files_however_they_are_read(read, tmp_path):
    def cached(text):
        (tmp_path / "a").write_text(text)
        name = f"file://{tmp_path}/a" if read is tf.io.read_file else f"{tmp_path}/a"
        return next(iter(pipeline(np.array([name]), 1, read, cache=tmp_path / "store"))).numpy().tolist()

    assert [cached("1"), cached("2")] == [[b"1"], [b"2"]]


def test_a_killed_fill_leaves_nothing_after_the_next_one(tmp_path):
    (killed := tmp_path / ("0" * 32)).mkdir()
    (killed / "0.npy").write_bytes(b"begun"), killed.with_suffix(".lock").touch(), (tmp_path / "own").mkdir()
    assert len([*pipeline(NUMBERS, 8, tf.square, cache=tmp_path)]) == 1
    assert not killed.exists() and (tmp_path / "own").exists()


def test_an_error_of_the_disk_leaves_no_image_out(folder, monkeypatch):
    def failing(path, *arguments, **options):
        if path.name == "13.bmp":
            raise OSError(errno.EIO, "Input/output error")
        return opened(path, *arguments, **options)

    opened = Image.open
    monkeypatch.setattr(Image, "open", failing)
    with pytest.raises(OSError, match=r"Input/output error.*13\.bmp"):
        tfpar.data.image_folder(folder)


def test_a_class_on_a_disk_that_is_not_mounted_is_not_left_out(folder):
    (folder / "c").symlink_to(folder / "unmounted")
    with pytest.raises(ValueError, match="links to a folder that is not there"):
        tfpar.data.image_folder(folder)


def test_a_folder_with_brackets_is_no_pattern(tmp_path):
    for name in "seed[1]", "seed1":
        (tmp_path / name).mkdir()
        with tf.io.TFRecordWriter(str(tmp_path / name / "a.tfrecord")) as writer:
            writer.write(name.encode())
    assert next(iter(pipeline(f"{tmp_path}/seed[1]/*.tfrecord", 1))).numpy().tolist() == [b"seed[1]"]


def test_inspecting_augment_changes_no_state():
    counter = tf.Variable(0.0)
    data = pipeline(NUMBERS, 4, augment=lambda x: x + counter.assign_add(1.0) + tf.random.normal([]))
    assert not data._can_divide(Lanes(8, 4, 2, 0)) and float(counter) == 0


def test_arrays_that_differ_among_workers_give_the_chiefs_batches():
    def exchange(topic, value):
        return ["the chief's" if topic == "array contents" else (0, None), value]

    place = {"rank": 1, "num_workers": 2, "num_replicas": 2, "is_chief": False, "backend": communicator().backend}
    job = types.SimpleNamespace(**place, exchange=exchange, broadcast=lambda batch: tf.constant(NUMBERS[:4]))
    (source := as_source(job, -NUMBERS, 4, None, False)).sync()
    with pytest.warns(UserWarning):
        (cursor := source.open(0, 0, 0)).fill()
    assert cursor.peek().batches[0].numpy().tolist() == [2, 3]
    cursor.close()


def test_deleted_data_is_freed():
    x = np.ones((8, 2), "float32")
    for data in x, pipeline(x, 4, tf.square), Batches(x), generator(np.ones((40, 1))):
        source = as_source(communicator(), data, None, None, False)
        source.fingerprint()
        (cursor := source.open(0, 0, 0)).fill(), cursor.close()
    watched = weakref.ref(x)
    del x, data, source, cursor
    gc.collect()
    assert watched() is None
