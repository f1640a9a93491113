"""demo.py BUILD_FOLDER: one allreduce between two "nodes" on this machine, first in clear, then through Hushring.

A tap records all that the nodes send. A marker in the data must show on the wire in the first run only.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

MARKER = "these gradients are confidential"
PAYLOAD = 1 << 20  # bytes in each node's buffer, and bytes that each node sends
NODES = ("node0", "node1")
TIME_LIMIT = 240  # seconds for one run


@dataclass
class Node:
    name: str
    log: str
    wire: list[bytes]  # what it wrote to each of its TCP sockets

    @property
    def bytes_sent(self) -> int:
        return sum(map(len, self.wire))

    @property
    def markers(self) -> int:
        return sum(stream.count(MARKER.encode()) for stream in self.wire)

    def says(self, words: str) -> str:
        """The first line of the log that has the words, from there on."""
        require(words in self.log, f"{self.name} did not say {words!r}:\n{self.log}")
        return self.log[self.log.index(words) :].partition("\n")[0]


def require(condition: bool, failure: str) -> None:
    if not condition:
        sys.exit(f"demo FAILED: {failure}")


def wait_for(processes: list[subprocess.Popen[bytes]]) -> bool:
    """Whether all succeed in time. When one fails, the other would wait for it forever."""
    deadline = time.monotonic() + TIME_LIMIT
    try:
        while None in (statuses := [p.poll() for p in processes]) and not any(statuses) and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
    return all(process.wait() == 0 for process in processes)


def allreduce(build: Path, folder: Path, launcher: list[str], settings: dict[str, str]) -> list[Node]:
    """Runs both nodes under the tap, each as `LAUNCHER allreduce ...`."""
    processes = []
    for rank, name in enumerate(NODES):
        (folder / name / "wire").mkdir(parents=True)
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("NCCL_", "HUSHRING_"))}
        environment |= settings | {
            "NCCL_HOSTID": name,  # NCCL takes each process for a machine of its own
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            "NCCL_RAS_ENABLE": "0",
            "NCCL_CONF_FILE": os.devnull,
            "NCCL_PROTO": "Simple",  # LL would cut the marker up with its flags, and so hide it even in clear
            "NCCL_DEBUG": "INFO",
            "LD_PRELOAD": str(build / "tests/lib/libdemo_tap.so"),
            "TAP_FOLDER": str(folder / name / "wire"),
        }
        program = [str(build / "tests/bin/demo_allreduce"), str(rank), str(folder / "id"), str(PAYLOAD), MARKER]
        with (folder / name / "log").open("wb") as log:
            command = [*launcher, str(build / "tests/bin/on-gpu"), "--", *program]
            processes.append(subprocess.Popen(command, cwd=folder / name, env=environment, stdout=log, stderr=log))
    succeeded = wait_for(processes)

    nodes = []
    for name in NODES:
        wire = [stream.read_bytes() for stream in (folder / name / "wire").iterdir()]
        nodes.append(Node(name, (folder / name / "log").read_text(errors="replace"), wire))
    require(succeeded, "the allreduce did not succeed\n" + "\n".join(node.log for node in nodes))
    print(f"   {nodes[0].says('NCCL version')}, {nodes[0].says('running on')}")
    for node in nodes:
        print(f"   {node.name}: {node.says('checked: ')}; sent {node.bytes_sent:,} bytes with {node.markers} markers")
        require(node.bytes_sent >= PAYLOAD, "the tap saw less than the payload, so it proves nothing")
    return nodes


def in_clear(build: Path, folder: Path) -> None:
    print("\n1. The control, on NCCL's own sockets", flush=True)
    for node in allreduce(build, folder / "clear", [], {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none"}):
        require(node.markers > 0, "the tap missed a marker that was sent in clear")


def encrypted(build: Path, folder: Path) -> None:
    print("\n2. The same program under `hushring run`, with HUSHRING_ENGINE=device", flush=True)
    hushring, key = str(build / "bin/hushring"), str(folder / "job.key")
    subprocess.run([hushring, "keygen", key], check=True, stderr=subprocess.PIPE)
    settings = {"HUSHRING_KEY_FILE": key, "HUSHRING_ENGINE": "device", "HUSHRING_STATS_FILE": "stats.json"}
    for node in allreduce(build, folder / "sealed", [hushring, "run", "--"], settings):
        stats = json.loads((folder / "sealed" / node.name / "stats.json").read_text())
        sealed, opened = stats["sealed_bytes_device"], stats["opened_bytes_device"]
        print(f"   {node.name}: CUDA kernels sealed {sealed:,} bytes and opened {opened:,}", end="")
        print(f"; the CPU sealed {stats['sealed_bytes_host']:,}")
        require(min(sealed, opened) >= PAYLOAD, "the kernels did not handle the whole payload")
        require(node.bytes_sent >= stats["wire_bytes_sent"], "the tap saw less than the plugin sent")
        require(node.markers == 0, "the marker was on the wire")


def main() -> None:
    require(len(sys.argv) == 2, "expected the build folder")
    build = Path(sys.argv[1]).resolve()
    print(f'Two nodes sum {PAYLOAD:,} bytes each. Every KiB starts with the marker "{MARKER}".')
    with tempfile.TemporaryDirectory() as folder:
        in_clear(build, Path(folder))
        encrypted(build, Path(folder))
    print("\nThe marker is on the wire without Hushring, and absent with it.")


if __name__ == "__main__":
    main()
