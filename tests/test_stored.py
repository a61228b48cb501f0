"""Checkpoints of every format still resume."""

import shutil

import pytest
import stored


@pytest.mark.parametrize("name", stored.JOBS)
@pytest.mark.parametrize("version", stored.FIXTURES)
def test_a_stored_checkpoint_resumes_on_one_device(tmp_path, version, name):
    stored.check(name, shutil.copytree(stored.FIXTURES[version] / name, tmp_path / name), version)
