"""What the tuner remembers between runs."""

import pytest

from tfpar.runtime.program import CompileConfig
from tfpar.runtime.tuning.autotuner import Record, Winner

WINNER = Winner(CompileConfig(is_native=True), 0.01, 3.0, [CompileConfig(is_native=True), CompileConfig("model")])


def test_a_winner_is_found_only_for_its_step_and_devices():
    Record("a step", ["CPU:0"]).write(WINNER)
    assert Record("a step", ["CPU:0"]).read() == WINNER
    assert Record("another", ["CPU:0"]).read() is None and Record("a step", ["GPU:0"]).read() is None


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b"\xff", b'{"config": 1, "saving": 1, "start_up": 1, "tried": []}'])
def test_a_damaged_record_counts_as_none(tmp_path, text):
    Record("a step", []).write(WINNER)
    (path,) = tmp_path.glob("cache/tuning/*")
    path.write_bytes(text)
    assert Record("a step", []).read() is None


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "cache").touch()
    Record("a step", []).write(WINNER)
    assert Record("a step", []).read() is None
