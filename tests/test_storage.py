"""Object stores, and file systems that lack `flock`, rename, seek and append."""

import builtins
import concurrent.futures
import errno
import fcntl
import io
import json
import os
import re
import sys
import time
import uuid
import warnings

import fsspec
import numpy as np
import pytest
import resumable
import stores
import tensorflow as tf
import uploading
from parity import dense
from PIL import Image
from processes import PROGRAMS, Started, launch, run
from resumable import Crash, at_step, crash

import tfpar
from tfpar.checkpoints import files
from tfpar.storage import copies, locks, paths


@pytest.fixture(scope="module")
def server():
    with stores.serving() as s3:
        yield s3


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setenv("TFPAR_TIMEOUT", "6")


@pytest.fixture
def s3(server):
    yield f"s3://{stores.BUCKET}/{uuid.uuid4().hex} run"
    server.interfere = lambda *_: None


@pytest.fixture(params=["s3", "gs"])
def url(request, s3):
    return request.param + s3[2:]


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """As Mountpoint for S3: a file is written once, from its start to its end."""
    root, plain_open = tmp_path / "mount", io.open
    root.mkdir()

    def lacking(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    class Forward(io.BufferedWriter):
        seek = truncate = lacking

    def strict_open(file, mode="r", *args, **kwargs):
        if str(file).startswith(str(root)) and set(mode) & set("wax+"):
            if set(mode) & set("a+") or os.path.exists(file):
                raise PermissionError(errno.EPERM, "Operation not permitted", str(file))
            if "b" in mode:
                return Forward(io.FileIO(file, "w"))
        return plain_open(file, mode, *args, **kwargs)

    for module, name in (fcntl, "flock"), (os, "rename"), (os, "replace"), (os, "link"):
        monkeypatch.setattr(module, name, lacking)
    for module in builtins, io:
        monkeypatch.setattr(module, "open", strict_open)
    return root


@pytest.fixture(params=["s3", "gs", "mount"])
def place(request):
    return (
        str(request.getfixturevalue("mount"))
        if request.param == "mount"
        else request.param + request.getfixturevalue("s3")[2:]
    )


@pytest.fixture(scope="module")
def undisturbed():
    return resumable.train()


def put(url, data):
    with fsspec.open(url, "wb") as file:
        file.write(data)


def picture(shade):
    Image.new("RGB", (8, 8), (shade,) * 3).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_a_job_resumes_to_the_same_bits(place, undisturbed):
    options = {"checkpoint_dir": place, "checkpoint_every": 1}
    with warnings.catch_warnings(action="error", category=UserWarning):
        with pytest.raises(Crash):
            resumable.train(at_step(5, crash), **options)
        assert resumable.train(at_step(4, crash), **options) == undisturbed
    assert sorted(paths.names_in(paths.as_path(place))) == [f"checkpoint-0000{n}.zip" for n in (11, 12, 13)]


def test_a_model_is_saved_and_loaded(place):
    for model in dense(), dense(outputs=2):  # the second replaces the first
        tfpar.save(model, f"{place}/new/model.keras")
        np.testing.assert_equal(tfpar.load(f"{place}/new/model.keras").get_weights(), model.get_weights())
    with pytest.raises(FileNotFoundError, match=re.escape(f"There is no {place}/other.keras")):
        tfpar.load(f"{place}/other.keras")


def test_a_running_job_keeps_its_folder_and_a_killed_one_does_not(place):
    folder = paths.as_path(place)
    with files.Folder(place).held(), pytest.raises(ValueError, match="Another running job"), files.Folder(place).held():
        pass
    (folder / f"lock-{'0' * 16}-1-7").write_bytes(b"")
    with files.Folder(place).held():
        assert all("0" * 16 not in name for name in paths.names_in(folder))
    assert paths.names_in(folder) == []


def test_a_job_that_has_lost_its_lease_writes_no_more(mount):
    folder = files.Folder(mount)
    with folder.held(), pytest.raises(OSError, match="another has taken the folder over"):
        for _ in range(200):
            for lease in mount.glob("lock-*"):
                lease.unlink(missing_ok=True)
            folder.add({"steps": 1})
            time.sleep(0.05)


def test_a_lease_lets_one_in_at_a_time(mount):
    inside = []

    def visit(number):
        with locks.holding(mount / "lock"):
            inside.append(number)
            time.sleep(0.05)
            inside.append(number)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(visit, range(4)))
    assert inside[::2] == inside[1::2] and sorted(inside[::2]) == [0, 1, 2, 3]


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_write_that_was_cut_short_without_rename_is_passed_over(mount, earlier):
    for _ in range(earlier):
        files.Folder(mount).add({"steps": 1})
    for suffix, data in ("partial", b""), ("zip", b"PK\3\4 as a kill leaves it"):
        (mount / f"checkpoint-{earlier + 1:06d}.{suffix}").write_bytes(data)
    folder = files.Folder(mount)
    with warnings.catch_warnings(action="error"):
        assert folder.newest() == ({"steps": 1} if earlier else None)
    folder.add({"steps": 2})
    assert files.Folder(mount).newest() == {"steps": 2} and len(list(mount.iterdir())) == earlier + 1


def test_the_cache_works_on_such_a_file_system(mount):
    def batches():
        data = tfpar.data.pipeline(np.arange(9.0), 4, lambda x: (2 * x, tf.as_string(x)), cache=mount, shuffle=False)
        return [numbers.numpy().tolist() for numbers, _ in data]

    assert batches() == [[0, 2, 4, 6], [8, 10, 12, 14], [16]]
    written = {path: path.stat().st_mtime_ns for path in mount.glob("*/*")}
    assert batches()[-1] == [16] and written == {path: path.stat().st_mtime_ns for path in mount.glob("*/*")} != {}


def test_a_failed_upload_leaves_nothing(url):
    with pytest.raises(KeyboardInterrupt), paths.writing(paths.as_path(f"{url}/file")) as file:
        file.write(bytes(6 * 2**20 if url.startswith("s3") else 99))  # the other server cannot abort an upload
        raise KeyboardInterrupt
    del file
    assert paths.names_in(paths.as_path(url)) == []


def test_a_store_that_refuses_costs_no_training_and_no_checkpoint(server, s3, undisturbed):
    options = {"checkpoint_dir": s3, "checkpoint_every": 2}
    with pytest.raises(Crash):
        resumable.train(at_step(5, crash), **options)
    before = paths.names_in(paths.as_path(s3))
    server.interfere = lambda method, path, _: method == "GET" and before[-1] in path and "400 Bad Request"
    with pytest.raises(OSError):  # not taken for a damaged one, which would be removed
        resumable.train(**options)
    server.interfere = lambda method, path, _: method == "PUT" and ".zip" in path and "403 Forbidden"
    with pytest.warns(UserWarning, match="could not be written"):
        assert resumable.train(**options) == undisturbed
    assert paths.names_in(paths.as_path(s3)) == before


def test_jobs_that_are_killed_in_mid_upload_resume(server, s3):
    command, options = launch("multiworker", 2, PROGRAMS / "uploading.py", s3), {"env": {"TFPAR_TIMEOUT": 15}}
    for request, left in (r"PUT .*-000002-.*/1\.zip\?.*partNumber=2", 1), (r"PUT .*/checkpoint-000003\.zip", 2):
        with Started(command, **options) as job:

            def kill(method, path, body, request=request, job=job):
                if re.match(request, f"{method} {path}"):
                    body.read(100)
                    for process in job.members():
                        process.kill()
                    return "400 Bad Request"

            server.interfere = kill
            assert job.finish() == -9, job.output
        assert len([name for name in paths.names_in(paths.as_path(f"{s3}/checkpoints")) if ".zip" in name]) == left
    server.interfere = lambda *_: None
    code, output = run(command, **options)
    assert code == 0 and "Warning" not in output, output
    model, expected = uploading.train()
    np.testing.assert_allclose(json.loads(re.search(r"result (.*)", output)[1]), expected, rtol=1e-4)
    np.testing.assert_allclose(tfpar.load(f"{s3}/model.keras").get_weights()[2], model.get_weights()[2], atol=2e-5)
    assert len(paths.names_in(paths.as_path(f"{s3}/checkpoints"))) == 2 * files.KEEP


def test_an_image_folder_follows_its_objects(url):
    objects = {"cat/é 1.png": picture(10), "cat/.DS_Store": b"x", "dog/a/2.png": picture(20)}
    for name, data in (objects | ({"cat": b""} if url.startswith("s3") else {})).items():
        put(f"{url}/{name}", data)
    put(f"{url}s/bird/3.png", picture(99))  # only its name begins alike

    def shades():
        data = tfpar.data.image_folder(f"{url}/", 4, 8, shuffle=False, cache="disk")
        return data.class_names, next(iter(data))[0][:, 0, 0, 0].numpy().tolist()

    assert shades() == (["cat", "dog"], [10, 20])
    put(f"{url}/cat/é 1.png", picture(11))
    put(f"{url}/fox/4.png", picture(40))
    paths.remove(paths.as_path(f"{url}/dog"))
    with warnings.catch_warnings(action="error"):
        assert shades() == (["cat", "fox"], [11, 40])
    with pytest.raises(ValueError, match=re.escape(f"{url}/none is not a folder")):
        tfpar.data.image_folder(f"{url}/none")


def test_only_what_has_changed_is_fetched_and_only_if_it_fits(server, s3, monkeypatch):
    for name in "ab":
        put(f"{s3}/{name}", b"1")
    copies.local(s3)
    put(f"{s3}/b", b"2")
    fetched = []
    server.interfere = lambda method, path, _: fetched.append(path[-2]) if method == "GET" and path[-1] == "?" else None
    assert (copies.local(s3) / "b").read_bytes() == b"2" and fetched == ["b"]
    put(f"{s3}/c", b"3")
    monkeypatch.setattr(copies, "_DISK_SHARE", 0)
    with pytest.raises(OSError, match="Set TFPAR_CACHE to a larger disk"):
        copies.local(s3)


def test_an_objects_name_cannot_lead_out_of_the_copy(s3):
    objects = {"bucket/x/../../../y": {"type": "file", "size": 1}}
    with pytest.raises(ValueError, match="a name that no file can have"):
        copies._copy(paths.as_path(s3), objects)


def test_tfrecords(url, tmp_path):
    for shard in range(3):
        with tf.io.TFRecordWriter(str(tmp_path / "file"), "GZIP") as writer:
            writer.write(str(shard).encode())
        put(f"{url}/train-{shard}.tfrecord", (tmp_path / "file").read_bytes())
    for source, expected in (
        (f"{url}/train-?.*", [0, 1, 2]),
        ([f"{url}/train-2.tfrecord", f"{url}/*0.tfrecord"], [2, 0]),
    ):
        data = tfpar.data.pipeline(source, 8, tf.strings.to_number, shuffle=False)
        assert next(iter(data)).numpy().tolist() == expected
    with pytest.raises(ValueError, match="No TFRecord file matches"):
        tfpar.data.pipeline(f"{url}/test-*")


def test_any_kind_of_local_path_is_taken(tmp_path):
    class Location:
        def __init__(self, name):
            self.path = tmp_path / name

        def __fspath__(self):
            return str(self.path)

    tfpar.save(model := dense(), Location("model.keras"))
    np.testing.assert_equal(tfpar.load(Location("model.keras")).get_weights(), model.get_weights())
    with tf.io.TFRecordWriter(str(tmp_path / "records")) as writer:
        writer.write(b"7")
    assert next(iter(tfpar.data.pipeline(Location("records")))).numpy().tolist() == [b"7"]


def test_the_recipes_read_and_write_a_bucket(s3):
    for number in range(24):
        put(f"{s3}/photos/{'ab'[number % 2]}/{number}.png", picture(number % 2 * 200 + number))
    train = [
        "-m",
        "tfpar.recipes.image_classification",
        f"--dataset={s3}/photos",
        f"--output_dir={s3}/run",
        "--epochs=1",
    ]
    code, output = run([sys.executable, *train])
    assert code == 0 and f"The results are in {s3}/run" in output, output
    written = {"run.json", "model.keras", "metrics.json", "curves.png", "tensorboard", "checkpoints"}
    assert written <= set(paths.names_in(paths.as_path(f"{s3}/run")))
    flags = [f"--run_dir={s3}/run", f"--images={s3}/photos", f"--output={s3}/found.csv"]
    code, output = run([sys.executable, "-m", "tfpar.recipes.predict", *flags])
    assert code == 0 and paths.as_path(f"{s3}/found.csv").read_text().splitlines()[1].startswith("a/0.png,"), output


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("ftp://host/run", "s3://bucket/path or gs://"),
        ("s3://", "s3://bucket/path"),
        ("s3://bucket/run", r'"\.\[s3\]"'),
    ],
)
def test_what_cannot_be_used_is_named(location, message, monkeypatch):
    monkeypatch.setitem(paths._CLIENTS, "s3", "not_installed")
    with pytest.raises(ValueError, match=message):
        resumable.train(checkpoint_dir=location)
    with pytest.raises(ValueError, match="a folder on a disk"):
        tfpar.data.pipeline(np.arange(4), cache=location)
