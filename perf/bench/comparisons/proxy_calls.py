"""CUDA calls that the device engine adds to a collective and to a transfer, from softgpu's trace of real NCCL."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.harness import Bench
from bench.results import Row, Target

ORDER = 80
ITERATIONS = 4


def calls_during_transfers(log: str) -> list[str]:
    """From the end of each rank's warm-up, in which NCCL connects, until its last wait for a kernel."""
    proxies: dict[str, set[str]] = {}
    for process, thread in re.findall(r":(\d+):(\d+) \[\d+\] NCCL INFO \[Proxy (?:Progress|Service)\]", log):
        proxies.setdefault(process, set()).add(thread)
    if [len(threads) for threads in proxies.values()] != [2, 2]:
        raise RuntimeError("NCCL's log does not name the proxy threads of two ranks")
    found = []
    for process, threads in proxies.items():
        calls = re.findall(rf"softgpu\[{process}\]: thread (\d+): (\w+)", log)
        launches = [i for i, call in enumerate(calls) if call == (process, "cuLaunchKernelEx")]
        waits = [i for i, call in enumerate(calls) if call == (process, "cudaStreamQuery")]
        if len(launches) <= ITERATIONS or not waits or not any(thread in threads for thread, _ in calls):
            raise RuntimeError("the trace lacks NCCL's launches, or its proxies' calls at set-up")
        found += [name for thread, name in calls[launches[-ITERATIONS] : waits[-1]] if thread in threads]
    return found


def calls_between_launches(log: str) -> int:
    """The fewest that a rank makes from one of NCCL's launches to the next."""
    counts = []
    for process in set(re.findall(r"softgpu\[(\d+)\]", log)):
        calls = " ".join(re.findall(rf"softgpu\[{process}\]: thread {process}: (\w+)", log))
        counts += [len(each.split()) for each in calls.split("cuLaunchKernelEx")[1:-1]]
    return min(counts)


def trace(bench: Bench, engine: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "ON_GPU": "softgpu",
            "HUSHRING_ENGINE": engine,
            "HUSHRING_POOL_BYTES": "16M",
            "HUSHRING_STATS_FILE": f"{folder}/%p",
            "NCCL_PROTO": "Simple",
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT",
            "NCCL_DEBUG_FILE": f"{folder}/%p.log",
        }
        traced = [bench.build / "tests/bin/on-gpu", "--trace", "--", bench.build / "bin/hushring-perf"]
        options = [
            "--nodes",
            2,
            "--net",
            "hushring",
            "--collective",
            "sendrecv",
            "-e",
            "64K",
            "-n",
            ITERATIONS,
            "-c",
            0,
        ]
        log = bench.execute(*traced, "nccl", *options, variables=variables).stderr
        log += "".join(path.read_text() for path in Path(folder).glob("*.log"))
        counters = [json.loads(path.read_text()) for path in Path(folder).iterdir() if path.suffix != ".log"]
    if not counters or not all(rank[f"sealed_bytes_{engine}"] and rank[f"opened_bytes_{engine}"] for rank in counters):
        raise RuntimeError(f"the {engine} engine did not carry the transfers")
    return log


def run(bench: Bench) -> Iterator[Row]:
    log = trace(bench, "device")
    what = "CUDA calls on NCCL's proxy threads during transfers"
    yield Row(what, target=Target("at most", 0), ours=[len(calls_during_transfers(log))])
    added = calls_between_launches(log) - calls_between_launches(trace(bench, "host"))
    yield Row("CUDA calls that the escort adds to a collective", target=Target("at most", 4), ours=[added])
