"""Two network namespaces, and a switch between them that can be made to lose packets."""

import functools
import os
import re
import subprocess
from typing import NamedTuple

from driver import poll

SWITCH = 2  # in place of a side
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # of the mainland and the island
PATH = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
AS_THAT_ROOT = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]


class Queues(NamedTuple):
    unread: int
    unacknowledged: int
    segments: int


@functools.cache
def obstacle():
    """Why this machine cannot do it, or nothing."""
    script = "ip link add switch type bridge && ip link add wire type veth && tc qdisc add dev wire root pfifo limit 0"
    trial = subprocess.run(["unshare", "--net", *AS_ROOT, "sh", "-c", script], env=PATH, capture_output=True, text=True)
    return trial.returncode and f"cannot make a link between network namespaces: {trial.stderr.strip()}"


class Island:
    """A side is 0 for the mainland or 1 for the island."""

    def __init__(self):
        self.keepers = []
        self.keep("unshare", "--net", *AS_ROOT)
        for _ in range(2):
            self.keep(*self.within(0), "unshare", "--net")
        self.run(SWITCH, "ip link add switch up type bridge")
        for side, address in enumerate(ADDRESSES):
            peer = f"peer name wire netns {self.keepers[side].pid}"
            self.run(SWITCH, f"ip link add port{side} up master switch type veth {peer}")
            self.run(side, f"ip link set lo up && ip address add {address}/30 dev wire && ip link set wire up")
        for side in range(2):
            poll(lambda side=side: "state UP" in self.run(side, "ip link show wire") or None)
        poll(lambda: self.run(SWITCH, "bridge link").count("state forwarding") == 2 or None)

    def keep(self, *command):
        """A namespace lasts as long as its keeper's input."""
        pipe = subprocess.PIPE
        self.keepers.append(subprocess.Popen([*command, "sh", "-c", "echo; exec cat"], stdin=pipe, stdout=pipe))
        assert self.keepers[-1].stdout.readline()

    def within(self, side):
        """What to put in front of a command."""
        return ["nsenter", "--target", str(self.keepers[side].pid), "--net", *AS_THAT_ROOT]

    def run(self, side, script):
        return subprocess.check_output([*self.within(side), "sh", "-c", script], env=PATH, text=True)

    def cut(self):
        """With the links still up, so that nobody is told, and TCP backs off."""
        self.run(SWITCH, "for side in 0 1; do tc qdisc add dev port$side root pfifo limit 0; done")

    def mend(self):
        self.run(SWITCH, "for side in 0 1; do tc qdisc delete dev port$side root; done")
        for side in range(2):
            self.run(side, "ip neighbour flush dev wire")

    def size_buffers(self, **sizes):
        """Fixes the bytes of every TCP socket's `rmem` or `wmem`."""
        for side in range(2):
            for name, size in sizes.items():
                self.run(side, f"echo {size} {size} {size} > /proc/sys/net/ipv4/tcp_{name}")

    def sockets(self, side):
        """For the ends of each TCP connection there, its unread bytes, unacknowledged bytes and segments received."""
        listing = self.run(side, "ss --tcp --info --numeric --no-header state established")
        entries = re.findall(r"^(\d+) +(\d+) +(\S+) +(\S+).*\n.*\bsegs_in:(\d+)", listing, re.MULTILINE)
        return {
            (ours, theirs): Queues(int(unread), int(unacknowledged), int(segments))
            for unread, unacknowledged, ours, theirs, segments in entries
        }

    def close(self):
        for keeper in self.keepers:
            keeper.communicate()
