"""`import tfpar` spares the import of TensorFlow its garbage collections, and leaves the collector as it was."""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, tfpar
{before}
state = gc.isenabled(), gc.get_freeze_count() > 0
try:
    import tensorflow
except ZeroDivisionError as error:
    print(error)
assert (gc.isenabled(), gc.get_freeze_count() > 0) == state
"""


@pytest.mark.parametrize("before", ["", "gc.disable()", "gc.freeze()"])
@pytest.mark.parametrize(("end", "output"), [("", "False\n"), ("1 / 0", "False\ndivision by zero\n")])
def test_the_collector_rests_during_the_import_only(tmp_path, before, end, output):
    (tmp_path / "tensorflow.py").write_text(f"import gc; print(gc.isenabled()); {end}")
    (script := tmp_path / "program.py").write_text(PROGRAM.format(before=before))
    assert subprocess.check_output([sys.executable, script], text=True, timeout=60) == output
