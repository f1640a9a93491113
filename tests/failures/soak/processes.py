"""The processes of the soak and stranger tests: what they hold, and limits on it."""

import os
import re
import resource
import socket
import sys
from pathlib import Path

import pytest

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("plugin", "api")]
from driver import poll

LONG = os.environ.get("SOAK") == "1"
OWN_NETWORK = os.environ.get("OWN_NETWORK") == "1"  # see own-network.sh
DRIVER = Path(__file__).with_name("soak_driver.py")
KIB, MIB = 1 << 10, 1 << 20

in_own_network = pytest.mark.skipif(
    not OWN_NETWORK, reason="making namespaces takes ip, and CAP_SYS_ADMIN or user namespaces"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def status(process, field):
    """A field of /proc/PID/status, in bytes if it is a size."""
    number, unit = re.search(rf"{field}:\s*(\d+)( kB)?", Path(f"/proc/{process.pid}/status").read_text()).groups()
    return int(number) * (KIB if unit else 1)


def descriptors(process):
    return len(os.listdir(f"/proc/{process.pid}/fd"))


def limit_descriptors(process, most):
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (most, most))


def cap_memory(process, room):
    """From now on an allocation fails unless it fits in `room` bytes beyond what the process has, touched or not."""
    most = status(process, "VmData") + room
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (most, most))


def together(nodes, method, arguments_of):
    """Calls a method on all nodes at once. `arguments_of` is given a node's number."""
    return [call.result() for call in [node.begin(method, *arguments_of(i)) for i, node in enumerate(nodes)]]


def join_all(nodes, hosts=None):
    """Makes a communicator of the C API, in which each is a node of its own unless `hosts` says otherwise."""
    address, hosts = f"127.0.0.1:{free_port()}", hosts or [str(rank) for rank in range(len(nodes))]
    return together(nodes, "join", lambda rank: (address, rank, hosts))


def until(condition):
    poll(lambda: condition() or None)
