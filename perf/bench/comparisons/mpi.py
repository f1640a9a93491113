"""One unmodified MPI program under `hushring run --mpi`, beside itself without the command."""

import json
from collections.abc import Iterator

from bench.harness import Bench, Unavailable
from bench.results import Row, Target
from bench.two_nodes import Nodes

ORDER = 44
PATTERNS = {
    "large": ("MPI_Allreduce of 4 MiB", 0.85),
    "small": ("MPI_Allreduce of 4 B", 1.3),
    "pingpong": ("MPI ping-pong at 4 MiB", 1.05),
}


def run(bench: Bench) -> Iterator[Row]:
    nodes = Nodes(bench, gigabits=1, ranks_per_node=2)
    program = [bench.build / "perf/mpi_program", 2 * bench.seconds]
    commands = [[bench.build / "bin/hushring", "run", "--mpi", "--", *program], program]
    jobs: list[list[dict[str, float]]] = [[], []]
    skipped = ""
    try:
        if not any(bench.build.glob("lib/libhushring-openmpi-*.so")):
            raise Unavailable("the build has no profiling library for Open MPI")
        for turn in range(min(bench.rounds, 7)):
            for which in (turn % 2, 1 - turn % 2):
                jobs[which].append(json.loads(nodes.launch(*commands[which])))
    except Unavailable as reason:
        skipped = str(reason)
    for pattern, (what, bound) in PATTERNS.items():
        ours, theirs = ([job[pattern] for job in each] for each in jobs)
        yield Row(f"{what}, {nodes}", "the program in clear", Target("at most", bound), "us", ours, theirs, skipped)
