"""What the guard costs Gloo, NCCL's start and every other process of a job."""

import base64
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from bench.comparisons import pytorch
from bench.harness import MIB, Bench
from bench.results import Row, Target
from bench.two_nodes import Nodes

ORDER = 49
PROBES = Path(__file__).parents[1] / "probes"
NCCL = pytorch.ROOT / ".deps/nccl/lib/libnccl.so.2"
RANKS, STARTS = 8, 20


def in_turns(rounds: int, ours: Callable[[], float], theirs: Callable[[], float]) -> tuple[list[float], list[float]]:
    """The first round warms up."""
    times: dict[Callable[[], float], list[float]] = {ours: [], theirs: []}
    for turn in range(rounds + 1):
        for each in (ours, theirs) if turn % 2 else (theirs, ours):
            times[each].append(each())
    return times[ours][1:], times[theirs][1:]


def starting(variables: Mapping[str, str]) -> Callable[[], float]:
    """A shell that does nothing, which is the least that a job starts."""

    def milliseconds() -> float:
        start = time.perf_counter()
        for _ in range(STARTS):
            os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", ":"], variables), 0)
        return 1e3 * (time.perf_counter() - start) / STARTS

    return milliseconds


def ask(rank: subprocess.Popen[str], line: str) -> Callable[[], str]:
    """Sends the line, and gives the function that waits for the answer."""
    print(line, file=rank.stdin, flush=True)

    def answer() -> str:
        if not rank.stdout or not (text := rank.stdout.readline().strip()):
            raise RuntimeError(f"a rank of NCCL ended with status {rank.wait()}")
        return text

    return answer


def creating(bench: Bench, jobs: ExitStack, variables: Mapping[str, str]) -> Callable[[], float]:
    """Eight nodes of one rank on loopback, under `hushring run`."""
    ranks = []
    for number in range(RANKS):
        command = [bench.build / "bin/hushring", "run", "--", bench.build / "tests/bin/on-gpu", "--", sys.executable]
        words = list(map(str, [*command, PROBES / "nccl_start.py", NCCL, number, RANKS]))
        own = {"NCCL_HOSTID": f"node{number}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ADDR": "localhost:0"}
        own |= {"ON_GPU": "softgpu", "HUSHRING_ENGINE": "host", "HUSHRING_POOL_BYTES": "8M"}
        pipe, environment = subprocess.PIPE, {**os.environ, **own, **variables}
        rank = subprocess.Popen(words, env=environment, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        jobs.callback(rank.wait)
        jobs.callback(rank.kill)
        ranks.append(rank)

    def milliseconds() -> float:
        unique = ask(ranks[0], "id")()
        taken = max(float(answer()) for answer in [ask(rank, unique) for rank in ranks])
        guarded = "hushring-guard-core" in Path(f"/proc/{ranks[0].pid}/maps").read_text()
        if guarded != (variables["HUSHRING_GUARD"] == "on"):
            raise RuntimeError("the guard is not where it was asked for")
        return 1e3 * taken

    return milliseconds


def run(bench: Bench) -> Iterator[Row]:
    preload = {"LD_PRELOAD": str(bench.build / "lib/libhushring-guard.so")}
    key = {"HUSHRING_KEY": base64.b64encode(os.urandom(32)).decode(), "HUSHRING_KEY_FILE": ""}

    what = "Starting a process that opens no covered socket"
    yield Row(
        what, "not preloaded", Target("at most", 1.3), "ms", *in_turns(bench.rounds, starting(preload), starting({}))
    )

    sealed = preload | key | {"HUSHRING_SEAL": "_socket,program"}
    many, few = (
        bench.execute(sys.executable, PROBES / "guarded_threads.py", count, variables=sealed).stdout.split()
        for count in (1000, 10)
    )
    if "hushring-guard" not in few:
        raise RuntimeError("the sockets were not guarded")
    yield Row("Threads for 1,000 guarded sockets", "10 sockets", Target("at most", 1), "", [len(many)], [len(few)])

    nodes = Nodes(bench, 10, 1)
    row = Row(f"Guarded Gloo's allreduce of 25 MiB, {nodes}", "Gloo, in clear", Target("at most", 1.2), "ms")
    yield pytorch.measure(nodes, "guarded", 25 * MIB, preload).fill(row, "gloo")

    with ExitStack() as jobs:
        guarded, unguarded = (creating(bench, jobs, key | {"HUSHRING_GUARD": each}) for each in ("on", "off"))
        times = in_turns(min(bench.rounds, 9), guarded, unguarded)
    yield Row(
        f"Creating an NCCL communicator of {RANKS} ranks, on softgpu", "unguarded", Target("at most", 1.2), "ms", *times
    )
