"""A job's ports are closed to strangers and to other jobs."""

import concurrent.futures
import contextlib
import ipaddress
import json
import multiprocessing
import os
import signal
import socket
import sys
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from namespaces import ADDRESSES, TOWARDS_STRANGER
from processes import PROGRAMS, Started, run, wait_until
from test_hosts import cluster, two_hosts  # noqa: F401

from tfpar import SetupError
from tfpar.backends import rendezvous
from tfpar.cluster import cache
from tfpar.cluster.environments import worker_info
from tfpar.cluster.environments.worker_info import WorkerInfo
from tfpar.cluster.launcher import supervisor
from tfpar.cluster.launcher.probe import free_ports
from tfpar.cluster.network import listeners, peers
from tfpar.cluster.network.firewall import Gate

# With this name `import tfpar` joins no job, and needs no TensorFlow.
QUICK = f"""
import os, socket, sys; sys.argv[0] = "tfpar"; sys.path.append({str(PROGRAMS)!r})
import closed
from tfpar.backends import rendezvous
from tfpar.cluster.environments import detection
from tfpar.cluster.network import firewall, listeners, peers
"""
WITHOUT_PRIVILEGES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
LOOPBACK = st.integers(1, 2**24 - 2).map(lambda number: ipaddress.ip_address("127.0.0.0") + number)


def accepts(port, source):
    try:
        socket.create_connection(("127.0.0.1", port), 0.02, (str(source), 0)).close()
    except TimeoutError:
        return False
    return True


def tf_config(index, *addresses):
    return {"TF_CONFIG": json.dumps({"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}})}


@given(st.lists(st.tuples(LOOPBACK, st.integers(9, 32)), min_size=1, max_size=5), LOOPBACK)
def test_a_gate_admits_exactly_its_networks(listed, other):
    admitted = [ipaddress.ip_network(each, strict=False) for each in listed]
    with contextlib.closing(Gate.reserve(0, admitted)) as gate, gate.listen():
        for source in other, listed[-1][0]:
            assert accepts(gate.port, source) == any(source in each for each in admitted)


def test_a_list_that_is_too_long_for_the_kernel_keeps_every_host():
    hosts = [ipaddress.ip_address("127.1.0.1") + 5 * number for number in range(3000)]
    with contextlib.closing(Gate.reserve(0, list(map(ipaddress.ip_network, hosts)))) as gate, gate.listen():
        assert all(accepts(gate.port, each) for each in hosts[::100]) and not accepts(gate.port, "127.2.0.1")


def test_a_gate_outlasts_its_object():
    """Python drops every object as it shuts down, while TensorFlow's server still runs."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        Gate(server, [ipaddress.ip_network("127.0.0.2")])
        assert accepts(server.getsockname()[1], "127.0.0.2") and not accepts(server.getsockname()[1], "127.0.0.3")


def test_a_bad_list_of_networks_is_refused(monkeypatch):
    monkeypatch.setenv("TFPAR_ALLOW", "10.0.0.0/8,my-laptop")
    with pytest.raises(SetupError, match=r"TFPAR_ALLOW.*my-laptop"):
        peers.networks()


def test_a_server_that_the_program_starts_meanwhile_is_left_alone():
    with contextlib.ExitStack() as stack:
        with listeners.OfLibrary().starting(peers.networks()):
            own = stack.enter_context(socket.socket())
            own.listen()
        assert not own.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT) and os.get_blocking(own.fileno())


def test_a_job_on_one_machine(cluster, tmp_path):  # noqa: F811
    """It has no privileges, no home folder and a proxy that is down. A second job wants its chief's port."""
    first, second, third = (f"localhost:{port}" for port in (7001, 7002, 7003))
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy", "ALL_PROXY"), "http://127.0.0.1:9")
    hardships = proxies | {"no_proxy": None, "NO_PROXY": None, "TFPAR_TIMEOUT": 60}
    hardships |= {"HOME": "/proc", "TFPAR_CACHE": None, "XDG_CACHE_HOME": None, "TMPDIR": tmp_path}
    python = [*cluster.on("a"), sys.executable, "-c"]
    worker = [*cluster.on("a"), *WITHOUT_PRIVILEGES, sys.executable, PROGRAMS / "one_machine.py"]

    def assert_closed(count):
        check = f"{QUICK}ports = closed.listening(); print(len(ports), closed.reached(ports))"
        assert run([*python, check]) == (0, f"{count} set()\n")

    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Started(worker, hardships | tf_config(0, first, second)))]
        jobs.append(stack.enter_context(Started(worker, hardships | tf_config(1, first, second))))
        for each in jobs:
            each.await_output("running")
        assert_closed(2)
        for rank in 0, 1:
            code, output = run(
                [*python, f"{QUICK}rendezvous.attend(detection.detect(os.environ))"], env=tf_config(rank, first, third)
            )
            assert code == 1 and "ort 7001 of" in output, output
        (cluster.folder / "end").touch()
        assert [each.process.wait(60) for each in jobs] == [0, 0], [each.output for each in jobs]
        assert all(each.members() for each in jobs)  # the forked children
        assert_closed(0)


@pytest.mark.parametrize(
    "launcher",
    [
        ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2],
        ["mpiexec.mpich", "-n", 2],
    ],
    ids=["open-mpi", "mpich"],
)
def test_the_launchers_own_ports_are_closed_on_one_machine(cluster, launcher):  # noqa: F811
    check = f"""{QUICK}
ports = closed.listening()
listeners.close_launcher(detection.detect(os.environ))
assert ports and not closed.reached(ports) and closed.reached([22])
"""
    code, output = run([*cluster.on("a"), *launcher, sys.executable, "-c", check])
    assert code == 0, output


def test_hosts_with_other_addresses_than_their_names_have(cluster):  # noqa: F811
    """Each takes its own name for 127.0.1.1, and a knows b by another address than b's route to a has."""
    check = f"""{QUICK}
meeting = rendezvous.attend(detection.detect(os.environ))
with meeting.gate.listen() as server:
    assert not closed.reached([7001])
    socket.create_connection(("b" if socket.gethostname() == "a" else "a", 7001), 20).close()
    server.accept()
    meeting.gate.admit(peers.networks([sys.argv[1]]))
    assert closed.reached([7001], 6) and not closed.reached([7001], 4)
"""
    cluster.write_hosts("a", {"a": "127.0.1.1", "b": "10.77.0.12"})
    cluster.write_hosts("b", ADDRESSES | {"b": "127.0.1.1"})
    address = [*cluster.on("b"), "ip", "address"]
    with contextlib.ExitStack() as stack:
        for name in ADDRESSES:
            stack.callback(cluster.write_hosts, name)
        assert run([*address, "add", "10.77.0.12/24", "dev", "eth0"])[0] == 0
        stack.callback(run, [*address, "delete", "10.77.0.12/24", "dev", "eth0"])
        jobs = [
            stack.enter_context(
                Started(
                    [*cluster.on(name), sys.executable, "-c", check, f"{TOWARDS_STRANGER[name][1]}2"],
                    tf_config(rank, "a:7001", "b:7001"),
                )
            )
            for rank, name in enumerate(ADDRESSES)
        ]
        assert [each.finish(60) for each in jobs] == [0, 0], [each.output for each in jobs]


@pytest.fixture
def attend(monkeypatch):
    """Starts a worker's meeting on a thread."""
    monkeypatch.setattr(rendezvous, "_GRACE_SECONDS", 0.3)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        yield lambda place: pool.submit(rendezvous._Worker(place).attend)


def on_ports(rank, *ports):
    return worker_info.on_hosts("TF_CONFIG", [f"localhost:{port}" for port in ports], rank)


def test_a_second_job_cannot_enter_one_that_is_starting_or_running(attend):
    (port,) = free_ports(1)

    def place(rank, size):
        return WorkerInfo("multiworker", "RANK and WORLD_SIZE", rank, size, rendezvous=f"localhost:{port}")

    def assert_refused(rank, size):
        with pytest.raises(SetupError, match=rf"ort {port} of .*TFPAR_PORT"):
            attend(place(rank, size)).result(30)

    first = [attend(place(0, 2))]
    assert_refused(1, 3)
    first.append(attend(place(1, 2)))
    chief, worker = (each.result(30).place for each in first)
    assert chief.addresses == worker.addresses and (worker.local_rank, worker.local_size) == (1, 2)
    assert_refused(0, 2)
    assert_refused(1, 2)


def test_a_worker_whose_port_is_taken_tells_its_job(attend, monkeypatch):
    sent, send = [], rendezvous._send
    monkeypatch.setattr(rendezvous, "_send", lambda to, message: (sent.append(message), send(to, message)))
    with socket.create_server(("127.0.0.1", 0)) as other:
        ports = [*free_ports(2), other.getsockname()[1]]
        early = [attend(on_ports(rank, *ports)) for rank in range(2)]
        assert wait_until(lambda: {"absent": [2]} in sent, 30)  # a worker that comes after the grace finds nobody
        for worker in *early, attend(on_ports(2, *ports)):
            with pytest.raises(SetupError, match=f"Rank 2 cannot listen on port {ports[2]}"):
                worker.result(30)


def test_a_child_that_is_forked_during_a_launch_ends_on_sigterm():
    with supervisor.catching_signals():
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=(signal.SIGTERM,))
        child.start()
    assert wait_until(lambda: child.exitcode is not None, 20) and child.exitcode == -signal.SIGTERM


def test_the_cache_is_where_linux_keeps_a_users_caches(tmp_path, monkeypatch):
    for name in "TFPAR_CACHE", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    for name, below in ("HOME", ".cache/tfpar"), ("XDG_CACHE_HOME", "tfpar"), ("TFPAR_CACHE", ""):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
        assert cache.folder("data") == tmp_path / name / below / "data"


@pytest.mark.parametrize("home", ["missing", "/proc", None])
def test_the_cache_needs_no_home_folder(home, tmp_path, monkeypatch):
    for name in "TFPAR_CACHE", "XDG_CACHE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    if home:
        monkeypatch.setenv("HOME", str(tmp_path / home))
    monkeypatch.setattr(os, "getuid", lambda: 2**30)  # it has no entry in passwd
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (folder := cache.folder("data")).mkdir()
    assert folder.parent.parent == tmp_path and folder.parent.stat().st_mode & 0o077 == 0
    folder.parent.rename(tmp_path / "anothers")
    folder.parent.symlink_to(tmp_path / "anothers")
    with pytest.raises(SetupError, match="Set TFPAR_CACHE"):
        cache.folder("data")
