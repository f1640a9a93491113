"""Nodes in network namespaces, each with its own interfaces and hosts file, around a switch that can lose packets."""

import itertools
import os
import subprocess
from pathlib import Path

from driver import poll
from island import AS_ROOT, AS_THAT_ROOT, PATH
from node import Node

FULL = os.environ.get("FULL") == "1"
DRIVER = Path(__file__).with_name("rank.py")
SWITCH = -1  # in place of a node

_numbers = itertools.count()


class Cluster:
    """An interface is "NAME ADDRESS[,ADDRESS...] [NETWORK]", where {n} is the node's number from 1. With no network it
    leads nowhere. It has a link-local address only if one is listed. `script` then runs on each node."""

    def __init__(self, folder, count, *interfaces, script=":"):
        self.folder = folder / f"cluster{next(_numbers)}"
        self.folder.mkdir()
        self.keepers, self.processes, self.ports = {}, [], {node: [] for node in range(count)}
        self.keep(SWITCH, "unshare", "--net", "--mount", *AS_ROOT)
        networks = {words[2] for words in map(str.split, interfaces) if words[2:]}
        self.run(SWITCH, *(f"ip link add name {network} up type bridge mcast_snooping 0" for network in networks))
        for node in range(count):
            self.keep(node, *self.within(SWITCH), "unshare", "--net", "--mount")
            self.name(node, "")
            outside = []
            inside = [f"mount --bind {self.folder}/hosts{node} /etc/hosts", "mount -t sysfs sysfs /sys"]
            for number, interface in enumerate(interfaces):
                name, addresses, *network = interface.format(n=node + 1).split()
                self.ports[node].append(port := f"port{node}.{number}")
                master, pid = "".join(f"master {each}" for each in network), self.keepers[node].pid
                outside.append(f"ip link add name {port} up {master} type veth peer name {name} netns {pid}")
                inside.append(f"ip link set {name} addrgenmode none")
                inside += [
                    f"ip address add {each} dev {name} {'nodad' * (':' in each)}" for each in addresses.split(",")
                ]
                inside.append(f"ip link set {name} up")
            self.run(SWITCH, *outside)
            self.run(node, *inside, "ip link set lo up", script.format(n=node + 1))
        for node in range(count):
            poll(lambda node=node: self.run(node, "ip link").count("state UP") == len(interfaces) or None)
        poll(lambda: "state disabled" not in self.run(SWITCH, "bridge link") or None)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for process in self.processes:
            process.kill()
            if kind:
                print(f"{process.log_file}:\n{process.log()}")
        for keeper in self.keepers.values():
            keeper.communicate()

    def keep(self, node, *command):
        """A namespace lasts as long as its keeper's input."""
        pipe = subprocess.PIPE
        self.keepers[node] = subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], stdin=pipe, stdout=pipe)
        assert self.keepers[node].stdout.readline()

    def within(self, node):
        """What to put in front of a command."""
        return ["nsenter", "--target", str(self.keepers[node].pid), "--net", "--mount", *AS_THAT_ROOT]

    def run(self, node, *commands):
        return subprocess.check_output([*self.within(node), "sh", "-ec", "\n".join(commands)], env=PATH, text=True)

    def name(self, node, lines):
        (self.folder / f"hosts{node}").write_text(f"127.0.0.1 localhost\n::1 localhost\n{lines}\n")

    def start(self, node, comm_id=None, **variables):
        """A process of rank.py, for which no interface is named unless the variables do."""
        variables = {"NCCL_SOCKET_IFNAME": None, "HUSHRING_THREADS": 1, "HUSHRING_TRANSPORT": "tcp"} | variables
        home = self.folder / f"process{next(_numbers)}"
        self.processes.append(new := Node(home, comm_id=comm_id, driver=DRIVER, within=self.within(node), **variables))
        return new

    def cut(self, *nodes):
        """The switch drops all that goes to them, so no sender is told."""
        self.run(SWITCH, *(f"tc qdisc replace dev {port} root pfifo limit 0" for n in nodes for port in self.ports[n]))

    def mend(self, *nodes):
        self.run(SWITCH, *(f"tc qdisc delete dev {port} root" for n in nodes for port in self.ports[n]))

    def received(self, node, interface):
        return int(self.run(node, f"cat /sys/class/net/{interface}/statistics/rx_bytes"))
