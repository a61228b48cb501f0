"""Runs one of horovodrun's programs with its servers closed to other hosts: `ADDRESSES -m MODULE [arguments]`."""

import codecs
import importlib
import runpy
import shlex
import socketserver
import sys
import types

from tfpar.cluster.network import peers
from tfpar.cluster.network.firewall import Gate


def main() -> None:
    addresses, _, *sys.argv = sys.argv[1:]
    admitted, listen = peers.networks(addresses.split(",")), socketserver.TCPServer.server_activate

    def listen_behind_a_gate(server: socketserver.TCPServer) -> None:
        listen(server)
        Gate(server.socket, admitted)

    socketserver.TCPServer.server_activate = listen_behind_a_gate  # type: ignore[method-assign, assignment]
    # It starts a server on each host to find their common interfaces, by a command that begins with this.
    python = shlex.join([sys.executable, "-m", "tfpar.cluster.launcher.horovod_services", addresses])
    _replace("horovod.runner.driver.driver_service", "sys", types.SimpleNamespace(executable=python))
    # To learn this it would import TensorFlow first. Without Gloo, the workers fail to find each other and say so.
    _replace("horovod.common.util", "gloo_built", lambda **_: True)
    # It decodes the workers' output strictly, and stops forwarding it at the first byte that is not UTF-8.
    codecs.register_error("strict", codecs.replace_errors)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _replace(module: str, name: str, value: object) -> None:
    setattr(importlib.import_module(module), name, value)


if __name__ == "__main__":
    main()
