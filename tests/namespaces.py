"""Two hosts on this machine: network namespaces, each with its own name, /etc/hosts and sshd.

A third, the stranger, has a link of its own to each. The file `stranger` in the hosts' folder is its namespace.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess

import pytest
from processes import wait_until

ADDRESSES = {"a": "10.77.0.1", "b": "10.77.0.2"}
TOWARDS_STRANGER = {
    "a": ("10.78.1.", "fd78:1::"),
    "b": ("10.78.2.", "fd78:2::"),
}  # the host ends in 1, the stranger in 2


def shell(*command):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True, timeout=30).stdout


@contextlib.contextmanager
def two_hosts(folder):
    """For a test, which is skipped outside CI if they cannot be made."""
    tools = all(shutil.which(tool, path=os.environ["PATH"] + ":/usr/sbin") for tool in ("ip", "nft", "sshd", "mpirun"))
    if not os.environ.get("CI") and (os.geteuid() or not tools):
        pytest.skip("needs root, iproute2, nftables, sshd and Open MPI")
    with contextlib.ExitStack() as stack:
        yield Cluster(folder, stack)


class Cluster:
    def __init__(self, folder, stack):
        self.folder = folder
        self._spaces = {name: f"tfpar{os.getpid()}{name}" for name in ADDRESSES}
        self._servers = {}
        for space in self._spaces.values():
            shell("ip", "netns", "add", space)
            stack.callback(shell, "ip", "netns", "delete", space)
        first, second = self._spaces.values()
        shell("ip", "-n", first, "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second)
        self._add_stranger(stack)
        shell("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
        (folder / "ssh_config").write_text(
            f"IdentityFile {folder}/key\nUserKnownHostsFile /dev/null\nStrictHostKeyChecking no\nLogLevel ERROR\n"
        )
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\nUsePAM no\nPidFile none\n"
        )
        os.makedirs("/run/sshd", exist_ok=True)
        for name in ADDRESSES:
            self._boot(name, stack)
        assert wait_until(lambda: subprocess.run([*self.on("a"), "ssh", "b", "true"], timeout=30).returncode == 0, 20)

    def on(self, name):
        """The start of a command line that runs on that host."""
        return [
            "nsenter",
            "--target",
            str(self._servers[name].pid),
            "--net",
            "--mount",
            "--uts",
            f"--wd={self.folder}",
        ]

    def processes(self, name):
        """Those on a host, other than its sshd."""
        return set(map(int, shell("ip", "netns", "pids", self._spaces[name]).split())) - {self._servers[name].pid}

    def write_hosts(self, name, addresses=ADDRESSES):
        lines = ["127.0.0.1 localhost", *(f"{address} {host}" for host, address in addresses.items())]
        (self.folder / f"hosts_{name}").write_text("\n".join(lines) + "\n")

    def slow_down(self, rate):
        for space in self._spaces.values():
            shell(
                "tc",
                "-n",
                space,
                "qdisc",
                "add",
                "dev",
                "eth0",
                "root",
                "tbf",
                "rate",
                rate,
                "burst",
                "16kb",
                "latency",
                "500ms",
            )

    @contextlib.contextmanager
    def cut(self):
        rules = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {side} eth0 drop; }};"
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        shell(*self.on("b"), "nft", f"table inet cut {{ {rules} }}")
        try:
            yield
        finally:
            shell(*self.on("b"), "nft", "delete table inet cut")

    def _add_stranger(self, stack):
        stranger = f"tfpar{os.getpid()}stranger"
        shell("ip", "netns", "add", stranger)
        stack.callback(shell, "ip", "netns", "delete", stranger)
        (self.folder / "stranger").symlink_to(f"/run/netns/{stranger}")
        for name, (ipv4, ipv6) in TOWARDS_STRANGER.items():
            host = self._spaces[name]
            shell(
                "ip", "-n", host, "link", "add", "out", "type", "veth", "peer", "name", f"to_{name}", "netns", stranger
            )
            for space, link, end in (host, "out", 1), (stranger, f"to_{name}", 2):
                shell("ip", "-n", space, "address", "add", f"{ipv4}{end}/24", "dev", link)
                shell("ip", "-n", space, "address", "add", f"{ipv6}{end}/64", "dev", link, "nodad")
                shell("ip", "-n", space, "link", "set", link, "up")

    def _boot(self, name, stack):
        space = self._spaces[name]
        shell("ip", "-n", space, "address", "add", f"{ADDRESSES[name]}/24", "dev", "eth0")
        for link in "lo", "eth0":
            shell("ip", "-n", space, "link", "set", link, "up")
        self.write_hosts(name)
        folder = shlex.quote(str(self.folder))
        script = (
            f"hostname {name}; mount --bind {folder}/hosts_{name} /etc/hosts; "
            f"mount --bind {folder}/ssh_config /etc/ssh/ssh_config; touch {folder}/up_{name}; "
            f"exec /usr/sbin/sshd -D -f {folder}/sshd_config"
        )
        self._servers[name] = subprocess.Popen(
            ["ip", "netns", "exec", space, "unshare", "--mount", "--uts", "sh", "-ec", script]
        )
        stack.callback(self._shut_down, name)
        assert wait_until((self.folder / f"up_{name}").exists, 10)

    def _shut_down(self, name):
        for pid in (*self.processes(name), self._servers[name].pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._servers[name].wait()
