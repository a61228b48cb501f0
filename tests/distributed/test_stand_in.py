"""The stand-in GPU behaves as a real one, where TensorFlow's source says that a CPU does not. tfpar has no part."""

import contextlib
import functools
import json
import sys
import tempfile
from pathlib import Path

import pytest
import stand_in
from processes import PROGRAMS, Started
from stand_in_facts import GROUPS

from tfpar.cluster.launcher.probe import free_ports


@functools.cache
def results(group):
    """Each process's exit code, output and outcomes."""
    ports = free_ports(2)
    places = [[0, *ports], [1, *ports]] if group == "workers" else [[]]
    environment = stand_in.environment(2, nccl=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        paths = [Path(folder, f"{number}.json") for number in range(len(places))]
        started = [
            stack.enter_context(
                Started([sys.executable, PROGRAMS / "stand_in_facts.py", path, group, *place], environment)
            )
            for path, place in zip(paths, places, strict=True)
        ]
        return [
            (each.finish(), each.output, path.exists() and json.loads(path.read_text()))
            for each, path in zip(started, paths, strict=True)
        ]


@pytest.mark.parametrize(("group", "name"), [(group, name) for group in GROUPS for name in GROUPS[group]])
def test_fact(group, name):
    for code, output, outcomes in results(group):
        assert code == 0, output[-6000:]
        assert outcomes[name] is None, outcomes[name]
