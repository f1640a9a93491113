"""The plugin over UCX beside ucx_perftest, and the C API over two rails beside one."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median

from bench.harness import KIB, Bench, Unavailable
from bench.results import Row, Target

ORDER = 35
SIZE = 512 * KIB
PERFTEST = Path(__file__).parents[1] / "probes/ucx-perftest.sh"
# ucx_perftest gets the segment sizes that Hushring chooses, where they serve it better than its defaults.
UCX = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "256K"}


def stream(bench: Bench, contender: str, *options: str, variables: Mapping[str, str]) -> float:
    words = ["stream", contender, f"--bytes={SIZE}", "--rounds=3", f"--seconds={bench.seconds}", *options]
    findings = json.loads(bench.execute(bench.build / "perf/probe", *words, variables=variables).stdout)
    return float(median(findings["samples"][str(SIZE)][contender]))


def perftest(bench: Bench) -> float:
    def once(variables: Mapping[str, str]) -> float:
        messages = max(int(4e9 * bench.seconds / SIZE), 8)
        fields = bench.execute(PERFTEST, SIZE, messages, variables=variables).stdout.split(",")
        return float(fields[5]) * 2**20 / 1e9  # the overall bandwidth, in MiB/s

    return max(once(UCX), once(UCX | SEGMENTS))


def in_turns(bench: Bench, row: Row, ours: Callable[[], float], theirs: Callable[[], float]) -> Row:
    """Settings are read once in a process, so each round starts new ones."""
    try:
        pairs = [(ours(), theirs()) for _ in range(min(bench.rounds, 5))]
    except Unavailable as reason:
        return replace(row, skipped=str(reason))
    return replace(row, ours=[pair[0] for pair in pairs], theirs=[pair[1] for pair in pairs])


def run(bench: Bench) -> Iterator[Row]:
    row = Row("Stream of 512 KiB messages over UCX's TCP, loopback", "ucx_perftest", unit="GB/s")
    if "ucx/absent.cc" in (bench.build / "build.ninja").read_text():
        yield replace(row, skipped="the build found no headers of UCX")
    else:
        choice = ":".join(filter(None, ["ucx", os.environ.get("TEST_UCX_LIBRARY")]))
        over_ucx = UCX | {"HUSHRING_TRANSPORT": choice}
        yield in_turns(bench, row, lambda: stream(bench, "hushring", variables=over_ucx), lambda: perftest(bench))

    def over(rails: int) -> float:
        return stream(bench, "c-api", "--gbit=5", f"--rails={rails}", variables={"HUSHRING_TRANSPORT": "tcp"})

    row = Row("Stream of 512 KiB messages, C API, two 5 Gbit/s rails", "one rail", Target("at least", 1.85), "GB/s")
    yield in_turns(bench, row, lambda: over(2), lambda: over(1))
