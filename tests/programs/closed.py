"""`closed.py PROGRAM [arguments]` checks that a stranger reaches none of the job's ports, and then runs the program.

It needs a host of namespaces.py, whose folder is the working directory.
"""

import concurrent.futures
import ctypes
import os
import runpy
import socket
import sys

import psutil

_NET = 0x40000000  # CLONE_NEWNET


def reached(ports, version=None):
    """Those that accept a connection from the stranger, at any of this host's addresses towards it."""
    families = {4: [socket.AF_INET], 6: [socket.AF_INET6], None: [socket.AF_INET, socket.AF_INET6]}[version]
    own = [each.address for each in psutil.net_if_addrs()["out"] if each.family in families and "%" not in each.address]

    def accepts(target):
        with open("stranger") as space:
            assert not ctypes.CDLL(None).setns(space.fileno(), _NET)  # for this thread
        try:
            socket.create_connection(target, timeout=0.3).close()
        except OSError:
            return None
        return target[1]

    with concurrent.futures.ThreadPoolExecutor(64) as pool:
        return set(pool.map(accepts, [(address, port) for address in own for port in ports])) - {None}


def listening():
    """Without the host's own services, and without the servers of other workers' programs."""
    found = (each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN and each.pid)
    services = ("sshd", "slurmd", "slurmctld", "srun")
    return {each.laddr.port for each in found if psutil.Process(each.pid).name() not in services}


if __name__ == "__main__":
    with socket.create_server(("", 0)) as before:
        import tfpar

        job = tfpar.init()
        with socket.create_server(("", 0)) as after:
            everyones = job.all_gather((socket.gethostname(), [each.getsockname()[1] for each in (before, after)]))
            users = {port for host, ports in everyones if host == socket.gethostname() for port in ports}
            found = reached(listening())
            assert found == users, f"the stranger reached {found}, and the program's own ports are {users}"
            job.barrier()
    del sys.argv[0]
    runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
