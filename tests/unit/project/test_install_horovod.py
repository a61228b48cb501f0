"""The Horovod build's checks. The build itself runs before the tests, and test_backends uses it."""

import functools
import http.server
import threading

import pytest

from tfpar import SetupError
from tfpar.cluster import horovod_build


def test_a_missing_tool_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(SetupError, match=r"C\+\+ compiler.*CMake"):
        horovod_build.install(rebuild=True, say=print)


def test_a_download_with_another_checksum_is_refused(monkeypatch, tmp_path):
    (tmp_path / "horovod").mkdir()
    (tmp_path / "horovod" / "horovod-0.28.1.tar.gz").write_bytes(b"something else")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
        monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}/")
        with pytest.raises(SetupError, match=r"(?s)could not be downloaded and verified.*DO NOT MATCH"):
            horovod_build.download(tmp_path)
        server.shutdown()


def test_nccl_is_built_in_where_it_is_found(monkeypatch, tmp_path):
    for name in "bin/nvcc", "include/nccl.h":
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("HOROVOD_NCCL_HOME", raising=False)
    settings = horovod_build.Target.here().build_settings()
    assert (settings["HOROVOD_GPU_OPERATIONS"], settings["HOROVOD_NCCL_HOME"]) == ("NCCL", str(tmp_path))
    assert settings["PATH"].startswith(f"{tmp_path}/bin:")
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(tmp_path / "bin"))
    with pytest.raises(SetupError, match=r"has no include/nccl\.h"):
        horovod_build.Target.here()


def test_a_wheel_is_not_reused_for_another_tensorflow():
    labels = {horovod_build.Target(version, "cpython-311", None, None).label for version in ("2.21.0", "2.22.0")}
    assert len(labels) == 2
