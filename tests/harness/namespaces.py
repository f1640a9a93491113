"""Nodes in network namespaces, each with its own interfaces and hosts file, around a switch that can lose packets."""

import functools
import itertools
import os
import re
import subprocess
from typing import NamedTuple

import pytest

from harness.node import Node
from harness.waiting import until

OWN_NETWORK = os.environ.get("OWN_NETWORK") == "1"  # whether own-network.sh has given this process a namespace
in_own_network = pytest.mark.skipif(
    not OWN_NETWORK, reason="making namespaces takes ip, and CAP_SYS_ADMIN or user namespaces"
)

SWITCH = -1  # in place of a node's number
PATH = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
AS_THAT_ROOT = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]

_numbers = itertools.count()


@functools.cache
def _try_namespaces():
    script = "ip link add switch type bridge && ip link add wire type veth && tc qdisc add dev wire root pfifo limit 0"
    command = ["unshare", "--net", "--mount", *AS_ROOT, "sh", "-c", script]
    return subprocess.run(command, env=PATH, capture_output=True, text=True)


def require_namespaces():
    """Skips the test on a machine that cannot make a Cluster."""
    if (attempt := _try_namespaces()).returncode:
        pytest.skip(f"cannot make a link between network namespaces: {attempt.stderr.strip()}")


class Queues(NamedTuple):
    unread: int  # bytes
    unacknowledged: int  # bytes
    segments: int  # received


class Cluster:
    """An interface is "NAME ADDRESS[,ADDRESS...] [NETWORK]", where {n} is the node's number from 1. With no network it
    leads nowhere. It has a link-local address only if one is listed. `script` then runs on each node."""

    def __init__(self, folder, count, *interfaces, script=":", driver="soak"):
        self.driver = driver
        self.folder = folder / f"cluster{next(_numbers)}"
        self.folder.mkdir()
        self.holders, self.processes, self.ports = {}, [], {node: [] for node in range(count)}
        self.hold(SWITCH, "unshare", "--net", "--mount", *AS_ROOT)
        networks = {words[2] for words in map(str.split, interfaces) if words[2:]}
        self.run(SWITCH, *(f"ip link add name {network} up type bridge mcast_snooping 0" for network in networks))
        for node in range(count):
            self.hold(node, *self.within(SWITCH), "unshare", "--net", "--mount")
            self.name(node, "")
            outside = []
            inside = [f"mount --bind {self.folder}/hosts{node} /etc/hosts", "mount -t sysfs sysfs /sys"]
            for number, interface in enumerate(interfaces):
                name, addresses, *network = interface.format(n=node + 1).split()
                self.ports[node].append(port := f"port{node}.{number}")
                master, pid = "".join(f"master {each}" for each in network), self.holders[node].pid
                outside.append(f"ip link add name {port} up {master} type veth peer name {name} netns {pid}")
                inside.append(f"ip link set {name} addrgenmode none")
                inside += [
                    f"ip address add {each} dev {name} {'nodad' * (':' in each)}" for each in addresses.split(",")
                ]
                inside.append(f"ip link set {name} up")
            self.run(SWITCH, *outside)
            self.run(node, *inside, "ip link set lo up", script.format(n=node + 1))
        for node in range(count):
            until(lambda node=node: self.run(node, "ip link").count("state UP") == len(interfaces))
        until(lambda: "state disabled" not in self.run(SWITCH, "bridge link"))

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for process in self.processes:
            process.kill()
            if kind:
                print(f"{process.log_file}:\n{process.log()}")
        for holder in self.holders.values():
            holder.communicate()

    def hold(self, node, *command):
        """Starts a process that keeps a namespace alive until its input is closed."""
        pipe = subprocess.PIPE
        self.holders[node] = subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], stdin=pipe, stdout=pipe)
        assert self.holders[node].stdout.readline()

    def within(self, node):
        """What to put in front of a command."""
        return ["nsenter", "--target", str(self.holders[node].pid), "--net", "--mount", *AS_THAT_ROOT]

    def run(self, node, *commands):
        return subprocess.check_output([*self.within(node), "sh", "-ec", "\n".join(commands)], env=PATH, text=True)

    def name(self, node, lines):
        """Sets the node's /etc/hosts."""
        (self.folder / f"hosts{node}").write_text(f"127.0.0.1 localhost\n::1 localhost\n{lines}\n")

    def start(self, node, comm_id=None, **variables):
        """Starts a driver on the node. No interface is named to it, unless the variables do so."""
        variables = {"NCCL_SOCKET_IFNAME": None, "HUSHRING_THREADS": 1, "HUSHRING_TRANSPORT": "tcp"} | variables
        home = self.folder / f"process{next(_numbers)}"
        self.processes.append(
            new := Node(home, comm_id=comm_id, driver=self.driver, within=self.within(node), **variables)
        )
        return new

    def cut(self, *nodes):
        """The switch drops every packet to these nodes. The links stay up, so no sender is told and TCP backs off."""
        self.run(SWITCH, *(f"tc qdisc replace dev {port} root pfifo limit 0" for n in nodes for port in self.ports[n]))

    def mend(self, *nodes):
        self.run(SWITCH, *(f"tc qdisc delete dev {port} root" for n in nodes for port in self.ports[n]))

    def received(self, node, interface):
        return int(self.run(node, f"cat /sys/class/net/{interface}/statistics/rx_bytes"))

    def size_buffers(self, **sizes):
        """Fixes the bytes of every TCP socket's `rmem` or `wmem`, on all nodes."""
        for node, (name, size) in itertools.product(self.ports, sizes.items()):
            self.run(node, f"echo {size} {size} {size} > /proc/sys/net/ipv4/tcp_{name}")

    def sockets(self, node):
        """The Queues of each TCP connection on the node, by its two addresses."""
        listing = self.run(node, "ss --tcp --info --numeric --no-header state established")
        entries = re.findall(r"^(\d+) +(\d+) +(\S+) +(\S+).*\n.*\bsegs_in:(\d+)", listing, re.MULTILINE)
        return {
            (ours, theirs): Queues(int(unread), int(unacknowledged), int(segments))
            for unread, unacknowledged, ours, theirs, segments in entries
        }
