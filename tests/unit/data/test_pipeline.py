"""`tfpar.data.pipeline`: order, sources, caching and augmentation."""

import concurrent.futures
import types

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from parity import batched, dense

import tfpar
from tfpar.cluster import memory
from tfpar.data import pipeline
from tfpar.data.pipelines import caching
from tfpar.data.pipelines.lanes import Lanes

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 16, 16, 3), np.uint8)
IMAGES[0], IMAGES[1] = 0, 255  # as in photos, all levels are used


def rows(data):
    return np.concatenate([tf.nest.flatten(batch)[0] for batch in data])


def shrink(image):
    return tf.image.resize(image, (5, 5)) / 255


@given(st.integers(1, 50), st.integers(1, 12), st.integers(1, 5), st.booleans())
def test_lanes_give_the_same_batches_on_any_number_of_workers(size, batch_size, workers, shuffle):
    def batches(count, rank):
        lanes = Lanes(size, batch_size, count, rank)
        order = lanes.members()[lanes.order(np.random.default_rng(1) if shuffle else None)]
        shards = [order[start : start + lanes.width] for start in range(0, len(order), lanes.width)]
        return [shard[: rows[rank]].tolist() for shard, rows in zip(shards, lanes.rows(), strict=True)]

    expected = batches(1, 0)
    flat = [index for batch in expected for index in batch]
    assert (sorted(flat) if shuffle else flat) == list(range(size))
    by_batch = zip(*(batches(workers, rank) for rank in range(workers)), strict=True)
    assert [[index for shard in batch for index in shard] for batch in by_batch] == expected


@pytest.mark.parametrize("cache", ["memory", "disk", None])
@pytest.mark.parametrize("kind", ["arrays", "dataset", "records"])
def test_each_pass_has_every_example_in_a_new_order(tmp_path, kind, cache):
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord"), "GZIP") as writer:
        for number in range(30):
            writer.write(str(number).encode())
    texts = np.arange(30).astype(str)
    source = {
        "arrays": texts,
        "dataset": tf.data.Dataset.from_tensor_slices(texts),
        "records": str(tmp_path / "*.tfrecord"),
    }
    data = pipeline(source[kind], 4, lambda text: (tf.strings.to_number(text), text), cache=cache)
    first, second = rows(data), rows(data)
    assert len(data) == 8 and sorted(first) == sorted(second) == list(range(30)) and (first != second).any()


def test_images_are_cached_as_bytes_and_other_floats_as_they_are(tmp_path):
    data = pipeline(IMAGES, 12, lambda image: (shrink(image), tf.sin(shrink(image))), cache=tmp_path, shuffle=False)
    ((pixels, sines),) = data
    assert [np.load(path).dtype for path in sorted(tmp_path.glob("*/*.npy"))] == [np.uint8, np.float32]
    np.testing.assert_allclose(pixels, shrink(IMAGES), atol=0.501 / 255)
    np.testing.assert_allclose(sines, tf.sin(shrink(IMAGES)), atol=1e-6)


@pytest.mark.parametrize(
    ("images", "change"),
    [
        (IMAGES, lambda x: tf.cast(tf.cast(shrink(x) * 3, tf.int32), tf.float32)),
        (IMAGES, lambda x: tf.cast(x, tf.bfloat16) / 255),
        (IMAGES, lambda x: tf.image.resize(x, (9, 9), "lanczos3")),
        (IMAGES, lambda x: tf.image.resize(x, (9, 9), "bicubic", antialias=True)),
        (IMAGES // 20, shrink),
    ],
    ids=["truncated", "bfloat16", "lanczos", "cubic", "dim"],
)
@pytest.mark.parametrize("cache", ["memory", "disk"])
def test_other_images_are_cached_exactly(images, change, cache):
    cached, plain = (rows(pipeline(images, 12, change, cache=each, shuffle=False)) for each in (cache, None))
    np.testing.assert_array_equal(cached, plain, strict=True)


def test_a_changed_byte_in_the_cache_is_found(tmp_path):
    def read():
        return rows(pipeline(IMAGES, 12, shrink, cache=tmp_path, shuffle=False))

    expected, (path,) = read(), tmp_path.glob("*/0.npy")
    path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    with pytest.warns(UserWarning, match="damaged"):
        np.testing.assert_array_equal(read(), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: pipeline(
            np.zeros(4), 4, lambda x: tf.ensure_shape(tf.numpy_function(np.random.normal, [x], tf.float64), [])
        ),
        lambda: pipeline(tf.data.Dataset.range(4).map(lambda _: tf.random.normal([])), 4, shuffle=False),
    ],
    ids=["python", "source"],
)
def test_randomness_outside_the_traced_preprocess_is_not_frozen(make):
    tf.random.set_seed(None)
    with pytest.warns(UserWarning, match="a cache would freeze"):
        data = make()
        assert len(np.unique([rows(data), rows(data)])) == 8


def test_a_disk_cache_is_reused_but_never_stale(tmp_path):
    paths = np.array([str(tmp_path / name) for name in "ab"])

    def read(factor=1.0):
        def preprocess(path):
            return tf.cond(tf.strings.length(path) > 0, lambda: factor, lambda: 0.0) * tf.strings.to_number(
                tf.io.read_file(path)
            )

        return rows(pipeline(paths, 2, preprocess, cache=tmp_path / "store", shuffle=False)).tolist()

    (tmp_path / "a").write_text("1")
    (tmp_path / "b").write_text("2")
    assert read() == read() == [1, 2]
    (entry,) = tmp_path.glob("store/*/0.npy")
    entry.write_bytes(entry.read_bytes()[:-3])
    assert read() == [1, 2] and read(3.0) == [3, 6]
    (tmp_path / "b").write_text("5")
    assert read() == [1, 5]


def test_an_interrupted_cache_is_not_served_and_rivals_fill_it_once(tmp_path):
    passes = []

    def numbers(fail):
        passes.append(fail)
        yield from ((number,) for number in range(100))
        if fail:
            raise OSError

    def fill(fail=False):
        examples = tf.data.Dataset.from_generator(
            lambda: numbers(fail), output_signature=(tf.TensorSpec([], tf.int32),)
        )
        return caching.in_named_files(examples, 100, tmp_path / "entry")[0].tolist()

    with pytest.raises(tf.errors.OpError):
        fill(fail=True)
    assert caching.stored(tmp_path / "entry") is None
    (tmp_path / "entry").mkdir()
    (tmp_path / "entry" / "0.npy").write_bytes(b"as a kill leaves it")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(fill, [False] * 3)) == [list(range(100))] * 3
    assert passes == [True, False]


@pytest.mark.parametrize(("free", "on_disk"), [(10**9, False), (1000, True)])
def test_auto_uses_the_disk_when_memory_is_short(tmp_path, monkeypatch, free, on_disk):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: types.SimpleNamespace(available=free))
    assert len(rows(pipeline(IMAGES, 4, shrink))) == 12
    assert bool(list(tmp_path.glob("cache/data/*/0.npy"))) == on_disk
    assert caching.fits_in_memory(free // 8, 1) and not caching.fits_in_memory(free // 8, 8)


def test_a_parent_cgroups_limit_counts(tmp_path):
    files = {"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/step/memory.max": "max"}
    files |= {
        f"sys/fs/cgroup/job/memory.{name}": text
        for name, text in {"max": "900", "current": "500", "stat": "inactive_file 100"}.items()
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available(tmp_path) == 500


def test_randomness_before_a_cache_gets_a_warning():
    with pytest.warns(UserWarning, match="move them to `augment`"):
        pipeline(IMAGES, 4, tf.image.random_flip_left_right)
    for data in batched().shuffle(3), batched().map(lambda x, y: (x + tf.random.normal([]), y)):
        with pytest.warns(UserWarning, match=r"cache\(\) after"):
            tfpar.fit(dense(), data.cache(), verbose=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"source": "./nothing-*.tfrecord"}, "No file matches"),
        (lambda: {"source": IMAGES, "cache": "memroy"}, '"memory"'),
        (lambda: {"source": tf.data.Dataset.range(2).repeat()}, "never ends"),
        (lambda: {"source": (IMAGES, np.zeros(3))}, "differ in length"),
        (lambda: {"source": "fashon_mnist"}, "Did you mean fashion_mnist"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        pipeline(**arguments())
