"""Whether a process stays the same size while it works."""

import time
from pathlib import Path

from harness.processes import KIB, MIB, descriptors, status
from harness.waiting import until

# How much each may grow, however long the run. The allocators' caches are the noise.
ALLOWANCES = {"descriptors": 0, "threads": 0, "mappings": 8, "resident bytes": 4 * MIB, "heap bytes": 48 * KIB}
# softgpu's own memory is in the same process, and goes up and down with its launches.
ON_THE_DEVICE = ALLOWANCES | {"resident bytes": 16 * MIB, "heap bytes": 192 * KIB}


class Footprint:
    """`heap` gives the process's bytes from malloc, where it can be asked."""

    def __init__(self, name, process, allowances, heap=lambda: 0):
        self.name, self.process, self.allowances, self.heap = name, process, allowances, heap
        # The least of a few samples, since a socket or thread that is about to close would hide later growth.
        samples = [time.sleep(0.01) or self.measure() for _ in range(5)]
        self.first = self.most = {what: min(sample[what] for sample in samples) for what in allowances}

    def measure(self):
        return {
            "descriptors": descriptors(self.process),
            "threads": status(self.process, "Threads"),
            "mappings": Path(f"/proc/{self.process.pid}/maps").read_text().count("\n"),
            "resident bytes": status(self.process, "VmRSS"),
            "heap bytes": self.heap(),
        }

    def excess(self):
        self.last = self.measure()
        return {
            what: (self.first[what], now)
            for what, now in self.last.items()
            if now > self.first[what] + self.allowances[what]
        }

    def check(self):
        """Waits for the process to shrink, since a thread or a socket may still be closing."""
        try:
            until(lambda: not self.excess())
        except AssertionError:
            raise AssertionError(f"{self.name} has grown: {self.excess()}") from None
        self.most = {what: max(most, self.last[what]) for what, most in self.most.items()}

    def __str__(self):
        growth = (f"{first} {what} {self.most[what] - first:+}" for what, first in self.first.items() if first)
        return f"{self.name}: {', '.join(growth)}"


def stays_flat(work, nodes, servers=(), parts=5, engine="host"):
    """Does `work` for each of the parts. The first fills the caches, and none after it may make a process grow."""
    work(0)
    allowances = ON_THE_DEVICE if engine == "device" else ALLOWANCES
    footprints = [Footprint(f"process {i}", node.process, allowances, node.heap) for i, node in enumerate(nodes)]
    footprints += [Footprint("server", server, allowances) for server in servers]
    for part in range(1, parts):
        work(part)
        for footprint in footprints:
            footprint.check()
    print(*footprints, sep="\n")
