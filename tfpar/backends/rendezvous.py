"""Tells the workers each other's addresses, where a launcher has given them only the host of rank 0.

They write them into a table on a TensorFlow server, which that rank runs.
"""

import contextlib
import dataclasses
import ipaddress
import socket
import time

import numpy as np
import tensorflow as tf

from tfpar.backends import watchdog
from tfpar.cluster import placement, probe, timeouts
from tfpar.cluster.placement import Placement
from tfpar.errors import SetupError

_POLL_SECONDS = 0.2
_CALL_MILLISECONDS = 5000
_servers: list[tf.distribute.Server] = []  # TensorFlow cannot stop one


def with_addresses(place: Placement) -> Placement:
    if place.addresses or place.size == 1:
        return place
    meeting = str(place.rendezvous)
    if place.rank == 0 and not _servers:
        _servers.append(_serve(meeting))
    known = [""] * place.size

    def explain() -> str:
        absent = [rank for rank, address in enumerate(known) if not address] if any(known) else [0]
        who = watchdog.naming(dict.fromkeys(absent))
        return f"{who} has not started, or cannot reach {meeting}, after {timeouts.start():.0f} s."

    (port,) = probe.free_ports(1)
    with watchdog.deadline(timeouts.start(), explain):
        while not all(known):
            # A pod's name resolves only some time after its start.
            with contextlib.suppress(OSError, tf.errors.UnavailableError, tf.errors.DeadlineExceededError):
                known = _report(meeting, place, placement.address_of(_own_host(meeting), port))
            time.sleep(0 if all(known) else _POLL_SECONDS)
    found = placement.on_hosts(place.launcher, known, place.rank)
    return dataclasses.replace(found, replicas=place.replicas)


def _serve(meeting: str) -> tf.distribute.Server:
    threads = tf.config.threading  # the process's first server makes the pools that training will use
    config = tf.compat.v1.ConfigProto(
        device_count={"GPU": 0},
        intra_op_parallelism_threads=threads.get_intra_op_parallelism_threads(),
        inter_op_parallelism_threads=threads.get_inter_op_parallelism_threads(),
    )
    try:
        return tf.distribute.Server({"rendezvous": [meeting]}, config=config)
    except tf.errors.OpError as error:
        raise SetupError(
            f"Rank 0 cannot listen on {meeting} ({error.message}). Set TFPAR_PORT to a free port."
        ) from None


def _report(meeting: str, place: Placement, address: str) -> list[str]:
    """Enters this worker's address, and returns all that have been entered, by rank."""
    with tf.Graph().as_default():
        table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.string, shared_name="addresses")
        entry = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=np.int64(place.rank), values=address)
        with tf.control_dependencies([entry]):
            found = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=np.arange(place.size), default_value="")
        config = tf.compat.v1.ConfigProto(operation_timeout_in_ms=_CALL_MILLISECONDS)
        with tf.compat.v1.Session(f"grpc://{meeting}", config=config) as session:
            return [each.decode() for each in session.run(found)]


def _own_host(meeting: str) -> str:
    """The address by which this host reaches rank 0's; or on that host, the name that all were given."""
    host, _, port = meeting.rpartition(":")
    family, *_, target = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(target)  # only looks up the route
        own = route.getsockname()[0]
    return host if own == target[0] or ipaddress.ip_address(own).is_loopback else own
