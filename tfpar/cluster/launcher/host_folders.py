"""A private folder on each host of a job, through which files reach its workers and come back."""

import contextlib
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfpar.cluster.launcher.hosts import Host
from tfpar.cluster.launcher.preflight import Ssh
from tfpar.errors import SetupError

_START = "tfpar-file-follows"  # a login script may print before it


class LocalFolder:
    def __init__(self, path: str) -> None:
        self.path = path

    def write(self, name: str, data: bytes) -> None:
        Path(self.path, name).write_bytes(data)

    def read(self, name: str) -> bytes | None:
        file = Path(self.path, name)
        return file.read_bytes() if file.exists() else None


class RemoteFolder:
    def __init__(self, host: Host, ssh: Ssh) -> None:
        self.path, self._host, self._ssh = f"/tmp/tfpar-{secrets.token_hex(8)}", host, ssh

    def write(self, name: str, data: bytes) -> None:
        self.run('cat > "$1/$2"', name, data)

    def read(self, name: str) -> bytes | None:
        return self.run('[ ! -e "$1/$2" ] || cat "$1/$2"', name) or None

    def run(self, script: str, name: str = "", data: bytes = b"") -> bytes:
        """The script gets the folder and `name` as arguments."""
        arguments = ["sh", "-c", f"printf {_START}; {script}", "sh", self.path, name]
        command = self._ssh.command(self._host, arguments, "ServerAliveInterval=10")  # or a cut link is waited for
        done = subprocess.run(command, input=data, capture_output=True)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip()
            raise SetupError(f"The job's files cannot be kept in {self.path} on {self._host.name}: {cause}")
        return done.stdout.partition(_START.encode())[2]


@contextlib.contextmanager
def folder_on(host: Host, ssh: Ssh) -> Iterator[LocalFolder | RemoteFolder]:
    if host.is_local():
        with tempfile.TemporaryDirectory(prefix="tfpar-") as path:
            yield LocalFolder(path)
        return
    folder = RemoteFolder(host, ssh)
    folder.run('mkdir -m 700 "$1"')
    try:
        yield folder
    finally:
        with contextlib.suppress(SetupError):  # the host may be lost
            folder.run('rm -r "$1"')
