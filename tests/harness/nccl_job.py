"""Runs nccl_rank (see fronts/nccl/rank.cc) as the ranks of a job whose nodes are all on this machine."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

from harness.environment import LOOPBACK, REAL_NCCL, scrubbed
from harness.paths import BUILD, HUSHRING, ON_GPU, TEST_BIN
from harness.processes import Processes, lines_with

NCCL_ERROR = 3  # nccl_rank's status
TIME_LIMIT = 270  # seconds, after which a job has hung; below ctest's, so that the logs are shown

BASE = (
    LOOPBACK
    | REAL_NCCL
    | {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV,TUNING,REG", "HUSHRING_SUMMARY": None}
)
RUN = (HUSHRING, "run", "--")
# For a rank that is not started by `hushring run`.
BY_HAND = {"NCCL_NET_PLUGIN": "hushring", "NCCL_NET": "hushring", "LD_LIBRARY_PATH": str(BUILD / "lib")}


# Every operation of operations.h that moves data in a way of its own.
COLLECTIVES = ["allreduce", "reduce", "reducescatter", "allgather", "broadcast", "sendrecv", "alltoall"]
GROUPS = ["broadcasts", "reduces", "alltoallv", "medley"]
FROM_2_28 = ["exchange", "gather", "scatter"]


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
        return lines_with(self.log, *words)


def run_commands(folder, commands, time_limit=TIME_LIMIT):
    """Runs ranks of real NCCL until all have ended. `commands` maps each one's number to its words and variables."""
    with Processes() as processes:
        for rank, (command, variables) in commands.items():
            own = {"HUSHRING_STATS_FILE": folder / f"stats{rank}"}
            processes.start_logged(command, scrubbed(BASE | own | variables), folder / f"log{rank}")
        deadline = time.monotonic() + time_limit
        while None in (statuses := [process.poll() for process in processes]) and time.monotonic() < deadline:
            if any(statuses):  # the others may wait for the failed rank for ever
                deadline = min(deadline, time.monotonic() + 60)
            time.sleep(0.05)
        hung = [rank for rank, status in zip(commands, statuses, strict=True) if status is None]
    ranks = [
        Rank(process.returncode, (folder / f"log{rank}").read_text(errors="replace"), folder / f"stats{rank}")
        for rank, process in zip(commands, processes, strict=True)
    ]
    for number, rank in zip(commands, ranks, strict=True):  # pytest shows this after a failure
        brief = [line for line in rank.log.splitlines() if "NCCL INFO" not in line and line.strip()]
        print(f"rank {number}, status {rank.status}, {folder}/log{number}:", *brief[-25:], sep="\n  ")
    assert not hung, f"ranks {hung} hung"
    return ranks


def launch(folder, nodes, steps, *, gpus=1, launcher=RUN, switches=(), overrides=None, threads=False):
    """Starts `gpus` ranks of nccl_rank for each node, given as its variables (None unsets one), and waits for them.

    `overrides` maps ranks to further variables. With `threads` a node's ranks are one process, and give one Rank.
    """
    count, commands = len(nodes) * gpus, {}
    for rank in range(0, count, gpus if threads else 1):
        node, device = divmod(rank, gpus)
        devices = ",".join(map(str, range(gpus))) if threads else device
        program = [TEST_BIN / "nccl_rank", folder, rank, count, devices, *steps]
        variables = {"NCCL_HOSTID": f"node{node}"} | nodes[node] | (overrides or {}).get(rank, {})
        commands[rank] = [*launcher, ON_GPU, "--gpus", gpus, *switches, "--", *program], variables
    return run_commands(folder, commands)


def run(folder, nodes, steps, **options):
    """As launch, for a job that must pass every step."""
    ranks = launch(folder, nodes, steps, **options)
    for rank in ranks:
        assert rank.status == 0
        assert [line.removeprefix("passed ") for line in rank.log.splitlines() if line.startswith("passed ")] == steps
    return ranks
