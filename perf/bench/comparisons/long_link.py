"""HEAR's allreduce beside the sealed one, in the same communicator, where a round trip is long."""

from collections.abc import Iterator

from bench.comparisons.masked_allreduce import rates
from bench.harness import MIB, Bench
from bench.results import Row, Target
from bench.two_nodes import Nodes

ORDER = 45
SIZE = 32 * MIB


def distant_nodes(bench: Bench, **settings: str) -> Nodes:
    return Nodes(
        bench, 0, 1, settings={"HUSHRING_ALLREDUCE": "hear", "HUSHRING_VERIFY": "on"} | settings, round_trip=50
    )


def run(bench: Bench) -> Iterator[Row]:
    nodes = distant_nodes(bench)
    times = nodes.allreduce(["hushring", "sealed"], [SIZE], min(bench.rounds, 7), bench.seconds)
    row = Row(f"Masked float32 allreduce of 32 MiB, verified, {nodes}", "sealed", Target("at least", 0.7), "GB/s")
    yield rates(times, SIZE).fill(row, "sealed")
