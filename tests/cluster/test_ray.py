"""A real Ray cluster of two nodes. They are network namespaces, so nothing that Ray looks up can leave this machine."""

import contextlib
import json
import os
import sys
import tempfile

import numpy as np
import pytest
import resumable
from namespaces import ADDRESSES, two_hosts
from processes import PROGRAMS, Started, run

CASES = ["launches", "sweeps", "ray_train"]


@pytest.fixture(scope="module")
def driven(tmp_path_factory):
    """The driver's folder and output."""
    folder = tmp_path_factory.mktemp("ray")
    variables = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_ADDRESS": f"{ADDRESSES['a']}:6379", "RAY_AUTH_MODE": "disabled"}
    variables |= {"PYTHONPATH": f"{PROGRAMS}{os.pathsep}{os.environ['PYTHONPATH']}", "TFPAR_CACHE": folder / "cache"}
    with contextlib.ExitStack() as stack:
        variables["RAY_TMPDIR"] = stack.enter_context(tempfile.TemporaryDirectory())  # a socket's path must be short
        cluster = stack.enter_context(two_hosts(folder))
        roles = {"a": ["--head", "--include-dashboard=false"], "b": [f"--address={variables['RAY_ADDRESS']}"]}
        for name, role in roles.items():
            options = [
                "--block",
                "--num-cpus=2",
                f"--node-ip-address={ADDRESSES[name]}",
                "--object-store-memory=99000000",
            ]
            node = Started([*cluster.on(name), "ray", "start", *role, *options], variables | {"PYTHONUNBUFFERED": 1})
            stack.enter_context(node).await_output("Ray runtime started")
        _, output = run([*cluster.on("a"), sys.executable, PROGRAMS / "on_ray.py", folder, *CASES], 500, env=variables)
    print(output)
    return folder, output


@pytest.mark.parametrize("case", CASES)
def test_case(driven, case):
    assert f"{case} has passed" in driven[1], driven[1][-8000:]


def test_output_is_labelled(driven):
    assert "[0] hello" in driven[1] and "[1] hello" in driven[1]


def test_under_ray_train_a_killed_job_resumes_and_ends_with_one_devices_weights(driven):
    reports = [json.loads(path.read_text()) for path in driven[0].glob("rank-*.json")]
    assert (driven[0] / "died").exists() and sorted(host for host, *_ in reports) == ["a", "b"]
    for _, resumed_at, result in reports:
        assert resumed_at in (5, 6)  # the last checkpoint may still have been on its way
        np.testing.assert_allclose(result, resumable.train(), atol=2e-5)
