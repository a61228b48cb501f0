"""Object stores, and file systems that lack `flock`, rename, seek and append."""

import builtins
import concurrent.futures
import contextlib
import errno
import fcntl
import io
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
import warnings
from pathlib import Path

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
from tfpar.storage import copies, locks, outputs, paths
from tfpar.training.saving import _atomically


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
    paths.as_path(url).write_bytes(data)


def open_uploads(url):
    uploads = fsspec.filesystem("s3").list_multipart_uploads(stores.BUCKET)
    keys = (f"s3://{stores.BUCKET}/{each['Key']}" for each in uploads)
    return sorted(key.removeprefix(f"{url}/") for key in keys if key.startswith(url))


def filled(place, *steps):
    folder = files.Folder(place)
    with folder.held():
        for step in steps:
            folder.add({"steps": step})
    return folder


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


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
    assert open_uploads(s3) == []


@pytest.mark.parametrize("status", ["403 Forbidden", "404 Not Found"])
@pytest.mark.parametrize("refused", ["list-type", "000002.zip"])
def test_a_refused_request_is_not_a_missing_checkpoint(server, s3, status, refused):
    folder = filled(s3, 1, 2)
    server.interfere = lambda _, path, __: refused in path and status
    with warnings.catch_warnings(action="error", category=UserWarning), pytest.raises(OSError):
        folder.newest()


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
@pytest.mark.parametrize("call", ["open", "read", "seek"])
def test_a_disk_that_fails_is_not_a_damaged_file(tmp_path, monkeypatch, number, call):
    folder, plain_open = filled(tmp_path, 1, 2), io.open
    shutil.copy(newest := tmp_path / "checkpoint-000002.zip", model := tmp_path / "model.keras")
    broken = type("Broken", (io.BufferedReader,), {call.replace("open", "__init__"): failing(number)})

    def failing_open(file, *args, **kwargs):
        return broken(io.FileIO(file)) if str(file) in (str(newest), str(model)) else plain_open(file, *args, **kwargs)

    for module in builtins, io:
        monkeypatch.setattr(module, "open", failing_open)
    for read in folder.newest, lambda: tfpar.load(model):
        with pytest.raises(OSError, match=os.strerror(number)):
            read()
    folder.add({"steps": 3})
    assert newest.exists()


def test_any_wrong_byte_is_damage_and_no_error_of_the_disk(tmp_path):
    files.write(path := tmp_path / "file.zip", {"values": np.arange(3)})
    intact = path.read_bytes()
    for index, byte in itertools.product(range(len(intact)), (12, 14, 255)):  # two are kinds of compression
        path.write_bytes(intact[:index] + bytes([byte]) + intact[index + 1 :])
        with contextlib.suppress(files.Damaged):
            assert np.asarray(files.read(path)["values"]).tolist() == [0, 1, 2]


def test_a_lock_that_fails_is_not_a_free_one(tmp_path, monkeypatch):
    with locks.holding(tmp_path / "lock"):
        monkeypatch.setattr(fcntl, "flock", failing(errno.EIO))
        with pytest.raises(OSError, match="Input/output"), locks.holding(tmp_path / "lock", 1):
            pass


def test_another_users_lock_file_can_be_held(tmp_path):
    (lock := tmp_path / "lock").touch(0o444)
    program = (
        f"import pathlib; from tfpar.storage import locks\nwith locks.holding(pathlib.Path({str(lock)!r}), 0.1): 0"
    )
    as_a_user = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    with locks.holding(lock):
        assert "Taken" in run([*as_a_user, sys.executable, "-c", program])[1]
    assert run([*as_a_user, sys.executable, "-c", program]) == (0, "")


def test_a_lease_is_checked_before_each_save_and_not_only_at_its_beats(s3, monkeypatch):
    monkeypatch.setenv("TFPAR_TIMEOUT", "600")
    with (folder := files.Folder(s3)).held():
        (lease,) = folder.path.iterdir()
        lease.unlink()
        with pytest.raises(OSError, match="another has taken the folder over"):
            folder.add({"steps": 1})


@pytest.mark.parametrize("name", ["s*d?", "seed[1]", "seed1::%31 #2"])
def test_a_path_is_no_pattern(url, name):
    filled(f"{url}/seed1", -1)
    filled(f"{url}/{name}", *range(files.KEEP + 1))
    kept = [f"{name}/checkpoint-00000{number}.zip" for number in (2, 3, 4)]
    found = fsspec.filesystem(url[:2]).find(url)
    assert {key.split("/", 2)[2] for key in found} == {"seed1/checkpoint-000001.zip", *kept}
    assert files.Folder(f"{url}/{name}").newest() == {"steps": 3}
    assert len(paths.names_in(copies.local(f"{url}/{name}"))) == files.KEEP


@pytest.mark.parametrize("is_url", [False, True])
def test_only_a_name_that_does_not_exist_is_a_pattern(s3, tmp_path, is_url):
    root = paths.as_path(s3 if is_url else tmp_path)
    for name in "seed1/a1", "seed[1]/a1", "seed[1]/a[1]", "seed[1]/b/a2":
        paths.make_folder((root / name).parent)
        (root / name).write_bytes(name.encode())
    for pattern, expected in {
        "seed[1]/*": ["seed[1]/a1", "seed[1]/a[1]"],
        "seed[1]/a[1]": ["seed[1]/a[1]"],
        "seed[0-9]/a?": ["seed1/a1"],
        "seed[1]/**/a?": ["seed[1]/a1", "seed[1]/b/a2"],
        "seed[1]/b": [],
        "none/*": [],
    }.items():
        assert [each.read_text() for each in copies.matching(f"{root}/{pattern}")] == expected, pattern


FORKING = """
import errno, fcntl, os, sys, time
from pathlib import Path
from tfpar.storage import locks

def lacking(*_):
    raise OSError(errno.ENOSYS, "no flock")

if sys.argv[2] == "lease":
    fcntl.flock = lacking
with locks.holding(lock := Path(sys.argv[1])) as is_held:
    if not os.fork():
        sys.exit(is_held())  # through the end of the block
    assert os.wait()[1] == 0 and is_held()
    try:
        with locks.holding(lock, 0.1):
            sys.exit("the child's end has released it")
    except locks.Taken:
        pass
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.01)
    with locks.holding(lock, 0.5):
        print("free while the child lives", flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize("kind", ["flock", "lease"])
def test_a_forked_child_neither_holds_nor_releases_a_lock(tmp_path, kind):
    command = [sys.executable, "-c", FORKING, tmp_path / "lock", kind]
    ended = subprocess.run(command, env=os.environ | {"TFPAR_TIMEOUT": "3"}, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (0, "free while the child lives\n"), ended.stderr


KILLED = """
import os, sys
from pathlib import Path
from tfpar.storage import outputs

if sys.argv[2] == "renaming":
    os.replace = lambda *_: os.kill(os.getpid(), 9)
with outputs.drafting(Path(sys.argv[1])) as draft:
    draft.write_bytes(b"half")
    os.kill(os.getpid(), 9)
"""


def test_a_save_removes_what_killed_ones_have_left_and_spares_running_ones(tmp_path, monkeypatch):
    for moment in "renaming", "writing":
        killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "epoch-1.keras", moment], timeout=60)
        assert killed.returncode == -signal.SIGKILL and os.listdir(tmp_path)
    for age in 0, 100:  # of other hosts
        (left := tmp_path / f".partial-{'0' * 8}-1-{age}-{'0' * 8}").mkdir()
        os.utime(left, (time.time() - age,) * 2)
    with outputs.drafting(tmp_path / "slow.keras") as draft:
        draft.write_bytes(b"whole")
        tfpar.save(dense(), tmp_path / "epoch-2.keras")
        monkeypatch.setattr(outputs, "_has_ended", lambda folder, *_: folder in draft.parents)  # in another container
        tfpar.save(dense(), tmp_path / "epoch-2.keras")
    assert sorted(os.listdir(tmp_path)) == [f".partial-{'0' * 8}-1-0-{'0' * 8}", "epoch-2.keras", "slow.keras"]


def test_a_save_aborts_the_uploads_of_killed_ones(s3):
    others = ["checkpoint-other/checkpoint-000001.zip", "model.keras.old"]
    for name in "model.keras", "checkpoint-000001.zip", "checkpoint-000001-ab.parts/1.zip", *others:
        key = f"{s3.split('/', 3)[3]}/{name}"
        fsspec.filesystem("s3").call_s3("create_multipart_upload", Bucket=stores.BUCKET, Key=key)
    tfpar.save(dense(), f"{s3}/model.keras")
    filled(s3, 1)
    assert open_uploads(s3) == others


def test_a_save_removes_a_torn_checkpoint_that_was_never_read(mount):
    filled(mount, 1, 2, 3)
    (mount / "checkpoint-000002.zip").unlink()
    for name in "checkpoint-000002.zip", "checkpoint-000002.partial", "probe-0123abcd":
        (mount / name).write_bytes(b"")
    filled(mount, 4)
    assert sorted(os.listdir(mount)) == [f"checkpoint-00000{number}.zip" for number in (1, 3, 4)]


def test_a_save_that_fails_without_rename_loses_no_model(mount, monkeypatch):
    tfpar.save(model := dense(), path := mount / "model.keras")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        is_it = lambda file: os.readlink(f"/proc/self/fd/{file}") == str(path)  # noqa: E731
        patch.setattr(os, "fsync", lambda file: is_it(file) and failing(errno.ENOSPC)())
        tfpar.save(model, path)
    with pytest.raises(FileNotFoundError, match="was cut short") as caught:
        tfpar.load(path)
    np.testing.assert_equal(
        tfpar.load(re.search(r"Load (\S+),", str(caught.value))[1]).get_weights(), model.get_weights()
    )
    tfpar.save(model, path)
    assert os.listdir(mount) == ["model.keras"]


@pytest.fixture
def other_disk(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert os.stat(folder).st_dev != tmp_path.stat().st_dev
        yield Path(folder)


def test_outputs_go_through_links_and_keep_permissions(tmp_path, other_disk):
    def plain(path):
        with paths.writing(path) as file:
            file.write(b"new")

    model = dense()
    for name, write in {
        "model.keras": lambda path: tfpar.save(model, path),
        "model.weights.h5": lambda path: _atomically(model, "save_weights", path),
        "plain.csv": plain,
    }.items():
        (link := tmp_path / name).symlink_to(os.path.relpath(target := other_disk / f"real-{name}", tmp_path))
        write(link)  # it dangles
        target.write_bytes(b"")
        target.chmod(0o640)
        write(link)
        assert link.is_symlink() and target.stat().st_size and target.stat().st_mode & 0o777 == 0o640, name
    assert len(os.listdir(tmp_path)) == len(os.listdir(other_disk)) == 3


def test_a_file_beside_the_output_may_be_a_link_to_another_disk(tmp_path, other_disk):
    (link := tmp_path / "model_00000.weights.h5").symlink_to(other_disk / "shard")
    _atomically(model := dense(), "save_weights", tmp_path / "model.weights.json", max_shard_size=1)
    (loaded := dense()).set_weights([0 * each for each in model.get_weights()])
    loaded.load_weights(tmp_path / "model.weights.json")
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    assert link.is_symlink() and os.listdir(other_disk) == ["shard"]


def test_a_folder_may_be_a_dangling_link_and_no_link_is_followed_to_delete(tmp_path):
    (tmp_path / "run").symlink_to("disk/run")
    filled(tmp_path / "run", 1)
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/0.zip").write_bytes(b"")
    (tmp_path / "disk/run/checkpoint-000009-ab.parts").symlink_to(tmp_path / "kept")
    assert filled(tmp_path / "run", 2).newest() == {"steps": 2} and os.listdir(tmp_path / "kept") == ["0.zip"]


@pytest.mark.parametrize("stranger", ["another run's", "another rank's", "an unlabelled"])
def test_a_shard_of_another_checkpoint_is_refused(tmp_path, stranger):
    def save(home):
        name = (folder := files.Folder(home)).new_shards()
        for rank in range(2):
            files.write_shards(home / name, rank, {0: [np.full(1, rank)]})
        listed = {"folder": name, "workers": 2, "axes": {0: 0}, "labelled": True}
        folder.add({"engine": {"variables": [None], "parts": listed}})
        return home / name

    own, other = save(tmp_path / "own"), save(tmp_path / "other")
    assert np.asarray(files.Folder(own.parent).newest()["engine"]["variables"][0]).tolist() == [0, 1]
    if stranger == "an unlabelled":
        files.write(own / "1.zip", {"parts": {0: [np.full(1, 1)]}})
    else:
        shutil.copy(other / "1.zip" if stranger == "another run's" else own / "0.zip", own / "1.zip")
    with pytest.warns(UserWarning, match="a shard of another"), pytest.raises(ValueError, match="Every checkpoint"):
        files.Folder(own.parent).newest()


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
    monkeypatch.setattr(copies, "_DISK_FRACTION", 0)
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
    with pytest.raises(ValueError, match="No file matches"):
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
