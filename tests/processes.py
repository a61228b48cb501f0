"""Starts real jobs for the tests, with a time limit, and checks that none leaves a process behind."""

import contextlib
import os
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psutil

PROGRAMS = Path(__file__).parent / "programs"
_MARK = "TFPAR_TEST_JOB"


class Started:
    """A command and everything it starts, recognised by a variable in their environment."""

    def __init__(self, command, env=None, cwd=None):
        self._mark = uuid.uuid4().hex
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed in __exit__
        variables = os.environ | {_MARK: self._mark} | (env or {})
        self.process = subprocess.Popen(
            [str(part) for part in command],
            env={name: str(value) for name, value in variables.items() if value is not None},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._log.close()

    @property
    def output(self):
        return os.pread(self._log.fileno(), 10**8, 0).decode(errors="replace")

    def members(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def await_output(self, text, count=1, timeout=120):
        wait_until(lambda: self.output.count(text) >= count or self.process.poll() is not None, timeout)
        assert self.output.count(text) >= count, self.output

    def finish(self, timeout=120):
        """The exit code, once the command and all that it started have ended."""
        try:
            code = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{self.output[-6000:]}") from None
        assert wait_until(lambda: not self.members(), 15), f"left behind: {[p.cmdline() for p in self.members()]}"
        return code


def wait_until(condition, timeout):
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def run(command, timeout=120, **options):
    """The exit code and output of a command."""
    with Started(command, **options) as job:
        return job.finish(timeout), job.output


def launch(backend, replicas, *arguments):
    return ["tfpar", "launch", "-n", replicas, "--backend", backend, *arguments]
