"""Runs nccl_rank (see rank.cc) as the ranks of a job whose nodes are all on this machine."""

import json
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

BUILD = Path(os.environ.get("BUILD_DIR", Path(__file__).parents[2] / "build"))
HUSHRING = Path(os.environ.get("PRODUCT_DIR", BUILD)) / "bin/hushring"  # which finds the plugin of its own build
NCCL_ERROR = 3  # nccl_rank's status
TIME_LIMIT = 270  # seconds, after which a job has hung; below ctest's, so that the logs are shown

BASE = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_CONF_FILE": os.devnull,
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV,TUNING,REG",
}
# For a rank that is not started by `hushring run`.
BY_HAND = {"NCCL_NET_PLUGIN": "hushring", "NCCL_NET": "hushring", "LD_LIBRARY_PATH": str(BUILD / "lib")}


# Every operation of operations.h that moves data in a way of its own.
COLLECTIVES = ["allreduce", "reduce", "reducescatter", "allgather", "broadcast", "sendrecv", "alltoall"]
GROUPS = ["broadcasts", "reduces", "alltoallv", "medley"]
FROM_2_28 = ["exchange", "gather", "scatter"]


def keygen(path):
    subprocess.run([HUSHRING, "keygen", path], check=True, capture_output=True)
    return str(path)


@dataclass
class Rank:
    status: int
    log: str
    stats_file: Path

    def stats(self, mark=None):
        """The counters at the end, or at a mark."""
        return json.loads(Path(f"{self.stats_file}.{mark}" if mark else self.stats_file).read_text())

    def phase(self, mark):
        """The log and the growth of the counters, from the mark before this one."""
        *earlier, log = self.log.partition(f"\nmark {mark}\n")[0].split("\nmark ")
        before = self.stats(log.partition("\n")[0]) if earlier else {}
        return log, {name: n - before.get(name, 0) for name, n in self.stats(mark).items() if isinstance(n, int)}

    def lines(self, *words):
        return [line for line in self.log.splitlines() if all(word in line for word in words)]


def launch(folder, nodes, steps, *, gpus=1, launcher=(HUSHRING, "run", "--"), switches=(), odd=None, threads=False):
    """Starts `gpus` ranks for each node, given as its variables (None unsets one), and waits for all to end.

    `odd` maps ranks to further variables. With `threads` a node's ranks are one process, and give one Rank.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NCCL_", "HUSHRING_"))}
    count = len(nodes) * gpus
    processes = []
    firsts = range(0, count, gpus if threads else 1)
    for rank in firsts:
        node, device = divmod(rank, gpus)
        devices = ",".join(map(str, range(gpus))) if threads else device
        own = {"NCCL_HOSTID": f"node{node}", "HUSHRING_STATS_FILE": str(folder / f"stats{rank}")}
        given = inherited | BASE | own | nodes[node] | (odd or {}).get(rank, {})
        variables = {name: value for name, value in given.items() if value is not None}
        on_gpu = [BUILD / "tests/bin/on-gpu", "--gpus", gpus, *switches, "--"]
        command = [*launcher, *on_gpu, BUILD / "tests/bin/nccl_rank", folder, rank, count, devices, *steps]
        with open(folder / f"log{rank}", "wb") as log:
            processes.append(subprocess.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log))

    deadline = time.monotonic() + TIME_LIMIT
    try:
        while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
            if any(process.returncode for process in processes):
                deadline = min(deadline, time.monotonic() + 60)
            time.sleep(0.05)
        hung = [rank for rank, process in enumerate(processes) if process.poll() is None]
    finally:
        for process in processes:
            process.kill()
    ranks = [
        Rank(process.wait(), (folder / f"log{rank}").read_text(errors="replace"), folder / f"stats{rank}")
        for rank, process in zip(firsts, processes, strict=True)
    ]
    for number, rank in zip(firsts, ranks, strict=True):  # pytest shows this after a failure
        brief = [line for line in rank.log.splitlines() if "NCCL INFO" not in line and line.strip()]
        print(f"rank {number}, status {rank.status}, {folder}/log{number}:", *brief[-25:], sep="\n  ")
    assert not hung, f"ranks {hung} hung"
    return ranks


def run(folder, nodes, steps, **options):
    """As launch, for a job that must pass every step."""
    ranks = launch(folder, nodes, steps, **options)
    for rank in ranks:
        assert rank.status == 0
        assert [line.removeprefix("passed ") for line in rank.log.splitlines() if line.startswith("passed ")] == steps
    return ranks
