"""These tests run in machine.py's guest, and change only its own devices."""

import subprocess
import time
from pathlib import Path

import pytest

from harness import transports
from harness.waiting import until

DEVICES = Path("/sys/class/infiniband")


def state(device):
    return (DEVICES / device / "ports/1/state").read_text()


class Cable:
    """What lies between rxe0 and rxe1. Each change is undone after the test."""

    def __init__(self):
        self.undo = []
        self.start = {device: self.counters(device) for device in transports.RDMA_DEVICES}

    @staticmethod
    def counters(device):
        return {path.name: int(path.read_text()) for path in (DEVICES / device / "ports/1/hw_counters").iterdir()}

    def grown(self, device, counter="sent_pkts"):
        time.sleep(0.05)  # the kernel caches them for 10 ms
        return self.counters(device)[counter] - self.start[device][counter]

    def change(self, command, undo):
        subprocess.run(command.split(), check=True)
        self.undo.append(undo)

    def lose(self, percent):
        for end in ("roce0", "roce1"):
            self.change(f"tc qdisc add dev {end} root netem loss {percent}%", f"tc qdisc del dev {end} root")

    def unplug(self):
        self.change("ip link set roce0 down", "ip link set roce0 up")
        until(lambda: "ACTIVE" not in state("rxe0"))

    def restore(self):
        while self.undo:
            subprocess.run(self.undo.pop().split(), check=True)
        until(lambda: all("ACTIVE" in state(device) for device in self.start))


@pytest.fixture
def cable():
    if transports.RDMA_DEVICES != ["rxe0", "rxe1"]:
        pytest.skip("needs the virtual machine of `make test-rdma`")
    yield (made := Cable())
    made.restore()
    assert not any(made.grown(device, "send_rnr_err") for device in made.start), "a send found no receive posted"
