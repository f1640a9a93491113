"""CUDA calls on NCCL's proxy threads while the device engine transfers, from softgpu's trace of real NCCL."""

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


def run(bench: Bench) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "ON_GPU": "softgpu",
            "HUSHRING_ENGINE": "device",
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
    if not counters or not all(rank["sealed_bytes_device"] and rank["opened_bytes_device"] for rank in counters):
        raise RuntimeError("the device engine did not carry the transfers")
    what = "CUDA calls on NCCL's proxy threads during transfers"
    yield Row(what, target=Target("at most", 0), ours=[len(calls_during_transfers(log))])
