"""Checkpoints of every format still resume."""

import shutil

import pytest
import stored


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "name"), [(each, name) for name, job in stored.JOBS.items() for each in job.formats]
)
def test_a_stored_checkpoint_resumes_on_one_device(tmp_path, version, name):
    stored.check(name, shutil.copytree(stored.FIXTURES[version] / name, tmp_path / name), version)
