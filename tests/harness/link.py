"""Two nodes in network namespaces, whose only link is wire.py."""

import pickle
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.environment import PYTHON_CHILD, scrubbed
from harness.namespaces import Cluster
from harness.processes import Processes

ADDRESSES = ["10.0.0.1", "10.0.0.2"]
SYN, ACK = 0x02, 0x10
TIME_LIMIT = 270  # seconds, after which a job has hung
ON_THE_LINK = {"NCCL_SOCKET_IFNAME": "eth0", "GLOO_SOCKET_IFNAME": "eth0", "TP_SOCKET_IFNAME": "eth0"}


class Stream:
    """One direction of a TCP connection."""

    def __init__(self, flow, first, dials):
        self.port, self.first, self.dials, self.data = int.from_bytes(flow[-2:], "big"), first, dials, bytearray()

    def add(self, sequence, payload):
        offset = (sequence - self.first) % (1 << 32)
        if payload and offset < 1 << 31:
            self.data += bytes(max(offset - len(self.data), 0))
            self.data[offset : offset + len(payload)] = payload


@dataclass
class Outcome:
    statuses: list
    logs: list
    streams: list
    swapped: str

    def shows(self, markers):
        """The names of those markers that crossed the link in clear."""
        return {name for name, marker in markers.items() if any(marker in each.data for each in self.streams)}

    def open_ports(self):
        """The ports to which a connection began with anything but Hushring's preamble."""
        dialled = [each for each in self.streams if each.dials and each.data]
        assert dialled, "nothing crossed the link"
        return {each.port for each in dialled if not each.data.startswith(b"hushring")}

    def bytes(self):
        return sum(len(each.data) for each in self.streams)


def read_streams(path):
    streams, latest = [], {}
    with open(path, "rb") as file, suppress(EOFError):
        while True:
            flow, sequence, flags, payload = pickle.load(file)
            if flags & SYN and (flow not in latest or latest[flow].first != sequence + 1):
                streams.append(stream := Stream(flow, sequence + 1, not flags & ACK))
                latest[flow] = stream
            if payload:
                latest[flow].add(sequence, payload)
    return streams


def run_on_two_nodes(folder, command, variables, swap=None):
    """Runs command(node) in `folder` on each node, until both have ended or one has failed."""
    folder.mkdir()
    logs = [folder / f"log{node}" for node in range(2)]
    with Cluster(folder, 2, "eth0 10.0.0.{n}/24") as cluster, Processes() as processes:
        words = [*cluster.within(-1), sys.executable, "-S", Path(__file__).with_name("wire.py"), folder / "capture"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        wire = processes.start(words + [swap] * bool(swap), scrubbed({}), **pipes)
        assert wire.stdout.readline() == "ready\n"
        nodes = []
        for node in range(2):
            cluster.name(node, f"{ADDRESSES[0]} node0\n{ADDRESSES[1]} node1")
            own = PYTHON_CHILD | ON_THE_LINK | {"NCCL_HOSTID": f"node{node}", "NCCL_CONF_FILE": "/dev/null"} | variables
            words = [*cluster.within(node), f"--wd={folder}", *command(node)]
            nodes.append(processes.start_logged(words, scrubbed(own), logs[node]))
        deadline = time.monotonic() + TIME_LIMIT
        while None in (statuses := [each.poll() for each in nodes]) and not any(statuses):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        for each in nodes:
            each.terminate()  # which torchrun passes on to its workers
            with suppress(subprocess.TimeoutExpired):
                each.wait(10)
        swapped = wire.communicate(timeout=60)[0].strip()
        texts = [log.read_text(errors="replace") for log in logs]
    for node, text in enumerate(texts):  # pytest shows this after a failure
        print(f"{logs[node]}, status {statuses[node]}:", *text.splitlines()[-40:], sep="\n  ")
    assert wire.returncode == 0
    return Outcome(statuses, texts, read_streams(folder / "capture"), swapped)
