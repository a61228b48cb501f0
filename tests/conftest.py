import fcntl
import os
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("REAL_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))  # for on_gpus.py
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TFPAR_VERIFY_PASSES"] = "1"  # in the jobs that tests start, too
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["PYTHONPATH"] = os.pathsep.join(  # jobs import the packages that the tests do, such as an older Keras
    filter(None, [str(Path(__file__).parent / "quick_start"), os.environ.get("PYTHONPATH")])
)

import added_ops
import hypothesis
import pytest
import simulated

simulated.claim_devices()
added_ops.watch()
if sys.modules.get("scipy.signal", True) is None:  # quick_start hides it, but Keras's STFTSpectrogram needs it
    del sys.modules["scipy.signal"]

hypothesis.settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")

# These files have timeouts or judge where time went, so they never run beside each other, only beside the lane with all
# other files. The two lanes take about equally long.
IN_TURN = ("test_faults", "test_hosts", "test_doctor", "test_profile", "test_collectives", "test_backends")
# Only to balance the lanes:
IN_TURN += ("test_calls", "test_sweeps", "test_gpu_graphs", "test_gpu_replay", "test_stand_in", "test_verify")
IN_TURN += ("test_ray", "test_trackers", "test_launch")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Unless tests are named, only unit tests that are not slow.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.quick and config.args_source is not config.ArgsSource.ARGS:
        unit = Path(__file__).with_name("unit")
        items[:] = [item for item in items if item.path.is_relative_to(unit) and not item.get_closest_marker("slow")]
    turns = {name: turn for turn, name in enumerate(IN_TURN)}
    items.sort(key=lambda item: -2 if item.get_closest_marker("alone") else turns.get(item.path.stem, -1))
    for item in items:
        item.add_marker(pytest.mark.xdist_group("in_turn" if item.path.stem in turns else "beside"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """The other lane waits for a test that is marked `alone`."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        return (yield)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TFPAR_CACHE", str(tmp_path / "cache"))
